"""Reading and walking in any order, and what the kernel keeps. Costs are counted in requests and bytes."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest

from rig import contents, populate, wait_until

pytestmark = pytest.mark.backends("ssh")
far_away = pytest.mark.link(rtt_ms=20)

MIB = 1 << 20
EXPIRY = 1.2  # longer than an entry that is not watched may be trusted


@contextlib.contextmanager
def counting(at):
    cost, before = {}, at.link()
    yield cost
    after = at.link()
    cost |= {name: after[name] - before[name] for name in ("requests", "round_trips", "bytes_received")}


@contextlib.contextmanager
def daemon_stopped(at):
    """Gives a way to make a call that the kernel must answer by itself."""
    daemon = at.status()["pid"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        os.kill(daemon, signal.SIGSTOP)
        try:
            yield lambda *call: pool.submit(*call).result(timeout=5)
        finally:
            os.kill(daemon, signal.SIGCONT)


def noise_tree(count, size):
    chance = random.Random(1)
    return {f"lib{i // 100:02}/mod{i // 10 % 10}/f{i:04}.h": chance.randbytes(size) for i in range(count)}


def read_all(at, names):
    return {name: (at / name).read_bytes() for name in names}


def backwards(rig, at, files):
    assert read_all(at, reversed(files)) == files


def shuffled(rig, at, files):
    assert read_all(at, random.Random(2).sample(list(files), len(files))) == files


def eight_threads(rig, at, files):
    names, each = list(files), len(files) // 8 + 1
    shares = [names[i * each :][:each][:: (-1) ** i] for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert {name: data for part in pool.map(read_all, [at] * 8, shares) for name, data in part.items()} == files


def ripgrep(rig, at, files):
    found = rig.run("rg", "-j2", "--text", "--files-without-match", "no file has this", ".", cwd=at.path).stdout
    assert sorted(found.split()) == [f"./{name}" for name in sorted(files)]


@far_away
@pytest.mark.parametrize("read", [backwards, shuffled, eight_threads, ripgrep])
def test_files_come_in_bulk_and_once_in_any_order(rig, mount, sandbox, read):
    files = noise_tree(1200, 4000) | {"lib05/larger": os.urandom(300_000)}
    populate(sandbox.root, files)
    at = mount()
    with counting(at) as cost:
        read(rig, at, files)
    assert cost["requests"] < len(files) / 6
    assert cost["bytes_received"] < 1.1 * sum(map(len, files.values()))


@far_away
def test_what_is_fetched_ahead_beyond_the_memory_cache_crosses_once(rig, mount, sandbox):
    files = noise_tree(400, 100_000)
    populate(sandbox.root, files)
    at = mount()
    with counting(at) as cost:
        shuffled(rig, at, files)
    assert cost["bytes_received"] < 1.1 * sum(map(len, files.values()))


@far_away
def test_modules_are_loaded_as_node_does_it_without_fetching_the_project(mount, sandbox):
    chance, packages = random.Random(3), [f"node_modules/package{i}" for i in range(100)]
    names, bundle = ["package.json", "index.js", "util.js"], chance.randbytes(100_000)
    populate(sandbox.root, {f"{package}/{name}": chance.randbytes(3000) for package in packages for name in names})
    populate(sandbox.root, {f"{package}/dist/{i}.js": bundle for package in packages for i in range(2)})
    populate(sandbox.root, noise_tree(30, 100_000))
    at = mount()
    with counting(at) as cost:
        for package in chance.sample(packages, 60):
            assert not any((at / f"{package}{absent}").exists() for absent in ("/node_modules", ".js", ".json"))
            assert [len((at / package / name).read_bytes()) for name in names] == [3000] * 3
    assert cost["requests"] < 100
    assert cost["bytes_received"] < 5 * MIB


def test_one_file_of_a_large_tree_moves_about_a_mib_and_a_change_is_never_missed(mount, sandbox):
    files = noise_tree(300, 30_000)
    populate(sandbox.root, files)
    at = mount()
    with counting(at) as cost:
        assert (at / "lib01/mod5/f0150.h").read_bytes() == files["lib01/mod5/f0150.h"]
        wait_until(lambda: at.link()["bytes_received"] > 0.7 * MIB)
        at.shell("for file in lib01/mod[45]/*; do printf new | dd of=$file conv=notrunc status=none; done")
    assert cost["bytes_received"] < 1.3 * MIB
    assert contents(at / "lib01") == contents(sandbox.root / "lib01")


@far_away
def test_hard_linked_files_stay_cached_until_they_change_under_any_name(rig, mount, sandbox):
    files, store = noise_tree(100, 100), rig.folder("store")
    populate(sandbox.root, files)
    rig.run("cp", "-al", sandbox.root / "lib00", store)
    at = mount()
    assert contents(at.path) == files
    time.sleep(EXPIRY)
    at.exec("true")
    with counting(at) as cost:
        assert contents(at.path) == files
    assert cost["requests"] == 0

    with open(at / "lib00/mod0/f0000.h", "rb", buffering=0) as reader:
        for text in b"one", b"two":
            assert os.pread(reader.fileno(), 3, 0) != text
            for name in files:
                with open(store / name, "r+b") as writer:
                    writer.write(text)
            at.sync()
            assert os.pread(reader.fileno(), 3, 0) == text
            assert contents(at.path) == contents(store)
    (store / "lib00/mod0/f0000.h").unlink()
    wait_until(lambda: (at / "lib00/mod0/f0000.h").stat().st_nlink == 1)


@far_away
def test_a_walk_gets_thousands_of_entries_for_each_request(mount, sandbox):
    """The first answer ends halfway, which leaves many small subtrees to list."""
    for a, b in itertools.product(range(60), range(5)):
        os.makedirs(sandbox.root / f"{a}/{b}")
        for c in range(30):
            os.mknod(sandbox.root / f"{a}/{b}/{c}")
    for backward in False, True:
        at, files = mount(), 0
        with counting(at) as cost:
            for _, subfolders, names in os.walk(at.path):
                subfolders.sort(reverse=backward)
                files += len(names)
        assert files == 9000
        assert cost["requests"] < 12
        at.unmount()


def test_the_kernel_keeps_listings_and_misses_until_they_change(mount, sandbox):
    populate(sandbox.root, {"folder/old": ""})
    at = mount()
    assert os.listdir(at / "folder") == ["old"] and not (at / "folder/new").exists()
    at.status()  # the kernel tells of a closed folder in the background
    (at / "folder").stat()
    folder = os.open(at / "folder", os.O_RDONLY)
    try:
        with daemon_stopped(at) as ask:
            assert not ask((at / "folder/new").exists)
            assert ask(lambda: [entry.name for entry in os.scandir(folder)]) == ["old"]
        at.shell("mv folder/old folder/new")
        assert (at / "folder/new").exists()
        assert os.listdir(folder) == os.listdir(at / "folder") == ["new"]
    finally:
        os.close(folder)

    assert os.listdir(at / "folder") == ["new"] and not (at / "folder/unseen").exists()
    sandbox.relay.freeze()
    (sandbox.root / "folder/unseen").touch()
    sandbox.relay.cut()
    sandbox.relay.thaw()
    wait_until(lambda: at.link()["connections"] == 2)
    at.sync()
    assert (at / "folder/unseen").exists()
    assert os.listdir(at / "folder") == ["new", "unseen"]


def test_a_kept_listing_that_is_dropped_halfway_skips_and_repeats_nothing(mount, sandbox):
    names = [f"a-name-that-fills-the-buffer-{i:04}" for i in range(1500)]
    populate(sandbox.root / "folder", dict.fromkeys(names, ""))
    at = mount()
    assert os.listdir(at / "folder") == names
    at.status()
    with os.scandir(at / "folder") as entries:
        seen = [next(entries).name]
        at.shell("rm folder/*-00??")
        assert os.listdir(at / "folder") == names[100:]
        seen += [entry.name for entry in entries]
    assert [name for name in seen if name >= names[100]] == names[100:]


@pytest.mark.concurrent
@pytest.mark.link(rtt_ms=2)
def test_a_name_shows_once_the_command_that_made_it_returns(mount, sandbox):
    populate(sandbox.root, {"folder/seed": ""})
    at, stop, chance = mount(), threading.Event(), random.Random(4)
    commands = [
        "touch folder/a",
        "rm -f folder/a folder/b",
        "ln -f folder/seed folder/b",
        "touch draft; mv draft folder/a",
        "rm -rf folder/b; mkdir folder/b; rmdir folder/b; ln -s a folder/b",
        "mkdir next; touch next/seed next/b; rm -r folder; mv next folder",
        "mv folder away; touch away/a; rm -f away/b; mv away folder",
    ]

    def view(root: Path):
        return sorted(os.listdir(root / "folder")), [os.path.lexists(root / "folder" / name) for name in "ab"]

    def keep_looking():
        while not stop.is_set():
            with contextlib.suppress(FileNotFoundError):
                view(at.path)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        lookers = [pool.submit(keep_looking) for _ in range(2)]
        try:
            for command in chance.choices(commands, k=int(os.environ.get("RANDOM_STEPS", 50))):
                at.shell(command)
                assert view(at.path) == view(sandbox.root), command
        finally:
            stop.set()
        for looker in lookers:
            looker.result()
