"""What remote mode costs, counted in round trips and bytes."""

import concurrent.futures
import contextlib
import os
import random
import signal
import time
import types

import pytest

from rig import contents, populate, run, wait_until

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.link(rtt_ms=20)]

MIB = 1 << 20
EXPIRY = 1.2  # longer than an entry that is not watched may be trusted


@contextlib.contextmanager
def counting(at):
    cost, before, bytes_before = types.SimpleNamespace(), at.link(), at.sandbox.relay.bytes_carried()
    yield cost
    after = at.link()
    cost.round_trips = after["round_trips"] - before["round_trips"]
    cost.waited_ms = after["waited_ms"] - before["waited_ms"]
    cost.bytes = at.sandbox.relay.bytes_carried() - bytes_before


@pytest.fixture
def tree(sandbox):
    """1,000 small files in 110 folders."""
    chance = random.Random(1)
    files = {f"lib{i // 100}/mod{i // 10 % 10}/f{i}.h": chance.randbytes(4000) for i in range(1000)}
    populate(sandbox.root, files)
    return files


def test_listings_come_a_subtree_at_a_time(rig, mount, tree):
    at = mount()
    with counting(at) as cost:
        listed = rig.run("find", ".", "-type", "f", "-printf", r"%P %s\n", cwd=at.path).stdout
    assert sorted(listed.splitlines()) == sorted(f"{name} 4000" for name in tree)
    assert cost.round_trips <= 10


def test_small_files_are_fetched_ahead_and_once(mount, tree):
    at = mount()
    with counting(at) as cost:
        assert contents(at.path) == tree
    assert cost.round_trips <= 50
    assert cost.bytes < 1.2 * 4000 * len(tree)


def test_what_was_seen_needs_no_link(mount, sandbox, tree):
    at = mount()
    contents(at.path)
    time.sleep(EXPIRY)
    sandbox.relay.freeze()
    with counting(at) as cost:
        assert contents(at.path) == tree
        assert not any((at / f"lib{i}/mod{i}/missing").exists() for i in range(10))
    assert cost.round_trips == 0


@pytest.mark.parametrize("question", ["stat", "read"])
def test_the_kernel_answers_without_the_daemon(mount, sandbox, question):
    populate(sandbox.root, {"folder/file": "text"})
    at = mount()
    with open(at / "folder/file", "rb", buffering=0) as file, concurrent.futures.ThreadPoolExecutor() as pool:
        ask = {
            "stat": lambda: (at / "folder/file").stat().st_size == 4,
            "read": lambda: os.pread(file.fileno(), 4, 0) == b"text",
        }[question]
        assert ask() and ask()
        time.sleep(EXPIRY)
        daemon = at.status()["pid"]
        os.kill(daemon, signal.SIGSTOP)
        try:
            assert pool.submit(ask).result(timeout=5)
        finally:
            os.kill(daemon, signal.SIGCONT)


def test_one_change_does_not_drop_the_other_files(mount, sandbox, tree):
    at = mount()
    contents(at.path)
    with counting(at) as cost:
        at.shell("printf new > lib0/mod0/f0.h")
        assert contents(at.path) == tree | {"lib0/mod0/f0.h": b"new"}
    assert cost.bytes < 40_000


def store(path, flags):
    """As tar does it."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
    for _ in range(10):
        os.write(fd, b"x" * 1000)
    os.utime(fd, (1e9, 1e9))
    os.fchmod(fd, 0o644)
    os.close(fd)


@pytest.mark.parametrize(
    ("each", "change"),
    [
        pytest.param(1, lambda path: store(path.with_suffix(".new"), os.O_TRUNC), id="create"),
        pytest.param(1, lambda path: store(path, os.O_TRUNC), id="overwrite"),
        pytest.param(1, lambda path: store(path, os.O_APPEND), id="append"),
        pytest.param(1, lambda path: run("sh", "-c", 'echo line >> "$0"', path), id="shell-append"),
        pytest.param(2, lambda path: store(path.with_suffix(".new"), os.O_EXCL), id="exclusive"),
        pytest.param(1, lambda path: path.with_suffix(".new").mkdir(), id="mkdir"),
        pytest.param(1, lambda path: path.rename(path.with_suffix(".new")), id="rename"),
        pytest.param(1, lambda path: path.chmod(0o600), id="chmod"),
        pytest.param(1, lambda path: path.unlink(), id="unlink"),
    ],
)
def test_round_trips_for_each_change(mount, sandbox, each, change):
    files = {f"folder/{i}": b"old" for i in range(20)}
    populate(sandbox.root, files)
    at = mount()
    assert contents(at.path) == files
    with counting(at) as cost:
        for name in files:
            change(at / name)
        listed = {entry.name: entry.stat().st_size for entry in os.scandir(at / "folder")}
    assert listed == {entry.name: entry.stat().st_size for entry in os.scandir(sandbox.root / "folder")}
    assert 0 < cost.round_trips <= each * len(files) and cost.waited_ms > 0


def test_a_new_large_file_that_was_seen_whole_costs_no_round_trip(mount, sandbox):
    data = os.urandom(MIB)
    populate(sandbox.root, {"large": data})
    at = mount()
    assert (at / "large").read_bytes() == data
    with counting(at) as cost:
        assert (at / "large").read_bytes() == data
    assert cost.round_trips == 0


def test_the_end_of_an_archive_comes_with_its_start(mount, sandbox):
    data = random.Random(1).randbytes(4 * MIB)
    populate(sandbox.root, {"objects.pack": data})
    at = mount()
    with open(at / "objects.pack", "rb", buffering=0) as file, counting(at) as cost:
        assert os.pread(file.fileno(), 20, len(data) - 20) == data[-20:]
    assert cost.round_trips == 0


def test_what_was_written_is_not_fetched_back(mount):
    at, data = mount(), random.Random(2).randbytes(100_000)
    (at / "file").write_bytes(data)
    time.sleep(EXPIRY)
    with counting(at) as cost:
        assert (at / "file").read_bytes() == data
    assert cost.bytes < len(data) / 10


def test_a_large_file_is_read_ahead_and_crosses_once(mount, sandbox):
    data = random.Random(3).randbytes(24 * MIB)
    populate(sandbox.root, {"large": data})
    at, before = mount(), sandbox.relay.bytes_down()
    with counting(at) as cost, open(at / "large", "rb", buffering=0) as file:
        # Later on, a busy machine may shrink the window. The kernel's own read-ahead is less than this.
        start = file.read(MIB // 8)
        wait_until(lambda: sandbox.relay.bytes_down() - before > 4 * len(start))
        assert start + file.readall() == data
    assert cost.bytes < 1.1 * len(data)


def test_one_small_read_does_not_fetch_a_huge_workspace(mount, sandbox):
    noise = random.Random(4).randbytes(16 * MIB)
    populate(sandbox.root, {"small": "text", "a": noise, "b": noise})
    at = mount()
    with counting(at) as cost, open(at / "a", "rb", buffering=0) as file:
        assert (at / "small").read_text() == "text"
        assert os.pread(file.fileno(), 10, 9 * MIB) == noise[9 * MIB :][:10]
        time.sleep(0.3)
    assert cost.bytes < 4 * MIB


@pytest.mark.link(rtt_ms=20, mbit=50)
def test_text_is_compressed_both_ways(mount, sandbox):
    text = b"".join(b"line %d of a long log\n" % i for i in range(100_000))
    populate(sandbox.root, {"down": text})
    at = mount()
    with counting(at) as cost:
        (at / "up").write_bytes((at / "down").read_bytes())
    assert (sandbox.root / "up").read_bytes() == text
    assert cost.bytes < len(text) / 2


def test_a_reconnect_revalidates_and_does_not_refetch(mount, sandbox, tree):
    at = mount()
    contents(at.path)
    with counting(at) as cost:
        sandbox.relay.freeze()
        (sandbox.root / "lib0/mod0/f0.h").write_text("missed")
        sandbox.relay.cut()
        sandbox.relay.thaw()
        wait_until(lambda: at.link()["connections"] == 2)
        at.exec("true")
        assert contents(at.path) == tree | {"lib0/mod0/f0.h": b"missed"}
    assert cost.bytes < 0.05 * 4000 * len(tree)


def test_a_remount_rereads_from_the_disk_cache(mount, sandbox):
    chance = random.Random(5)
    files = {f"folder{i // 10}/{i}": chance.randbytes(30_000) for i in range(200)} | {
        "large": chance.randbytes(4 * MIB)
    }
    populate(sandbox.root, files)
    time.sleep(2 * EXPIRY)  # a file that has only just changed may change again unnoticed, so it is not kept
    first = mount()
    contents(first.path)
    first.unmount()
    (sandbox.root / "folder0/0").write_bytes(changed := chance.randbytes(30_000))
    second = mount()
    with counting(second) as cost:
        assert contents(second.path) == files | {"folder0/0": changed}
    assert cost.bytes < 0.02 * sum(map(len, files.values()))
