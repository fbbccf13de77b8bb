"""Mirror mode when the link, a process, a disk or inotify fails."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import Mount, Sandbox, SshServer, contents, disks, kill, populate, run, wait_until
from rig.mirroring import drafts, numbered, together

pytestmark = pytest.mark.backends("ssh")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")

# The limit is that of a user namespace of the session's own.
WITHOUT_WATCHES = """#!/bin/sh
exec unshare -Ur sh -c 'echo 0 > /proc/sys/user/max_inotify_watches && eval "$SSH_ORIGINAL_COMMAND"'
"""


def small_disk(folder):
    folder.mkdir(exist_ok=True)
    run("mount", "-t", "tmpfs", "-o", "size=4m", "small", folder)
    return folder


def test_cuts_and_kills_lose_nothing(rig, mount, sandbox):
    chance, wanted = random.Random(1), {}
    at = mount(mode="mirror")
    for turn in range(12):
        for side, root in (("host", at.workspace), ("box", sandbox.root)):
            files = {f"{side}/{turn}/{n}": chance.randbytes(chance.choice([10, 400_000])) for n in range(6)}
            populate(root, files)
            wanted |= files
        before, daemon = sandbox.relay.bytes_carried(), at.status()["pid"]
        sync = rig.start(rig.binary, "sync", at.path)
        moment = before + chance.randrange(300_000)
        wait_until(lambda: sandbox.relay.bytes_carried() >= moment or sync.poll() is not None)  # noqa: B023
        if turn % 3 == 0:
            sandbox.relay.cut()
        elif turn % 3 == 1:
            kill(rig.agents())
        else:
            kill([daemon])
            at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path)
        assert sync.wait(60) == 0 or turn % 3 == 2
    at.sync()
    assert contents(at.workspace) == contents(sandbox.root) == wanted


@pytest.mark.link(mbit=40)
def test_what_a_killed_transfer_left_is_reclaimed(rig, mirror, sandbox):
    at = mirror({"up": "old", "down": "old"})
    for name, source, target in (("up", at.workspace, sandbox.root), ("down", sandbox.root, at.workspace)):
        victims = [*rig.agents(), at.status()["pid"]]
        if name == "down":
            victims.reverse()  # a receiver that outlived its sender would tidy up
        (source / name).write_bytes(os.urandom(4 << 20))
        wait_until(lambda: drafts(target))  # noqa: B023
        kill(victims)
        assert drafts(target) and (target / name).read_text() == "old"
        at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path)
        assert contents(at.workspace) == contents(sandbox.root) and not drafts(at.workspace, sandbox.root)


@pytest.mark.link(rtt_ms=100)
def test_what_went_up_just_before_a_kill_counts_as_synced(rig, mirror, sandbox):
    at = mirror({"edited": "1", "restored": "r"})
    daemon, aside = at.status()["pid"], rig.folder()
    with together(at):
        populate(at.workspace, {"edited": "2", "deleted": "d", "renamed": "n"})
        (at.workspace / "restored").rename(aside / "restored")
    wait_until(lambda: contents(sandbox.root) == contents(at.workspace))
    kill([daemon])

    (at.workspace / "edited").write_text("3")
    (at.workspace / "deleted").unlink()
    (at.workspace / "renamed").rename(at.workspace / "moved")
    (aside / "restored").rename(at.workspace / "restored")
    Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path).sync()
    assert contents(at.workspace) == contents(sandbox.root) == {"edited": b"3", "moved": b"n", "restored": b"r"}


@pytest.mark.link(rtt_ms=100)
def test_a_change_that_is_taken_back_after_a_kill_is_not_made_again(rig, mirror, sandbox):
    at = mirror({"file": "one\n"})
    daemon = at.status()["pid"]
    (at.workspace / "file").write_text("one\noops\n")
    wait_until(lambda: contents(sandbox.root) == contents(at.workspace))
    kill([daemon])
    (sandbox.root / "file").write_text("one\n")
    Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path).sync(check=False)
    assert contents(at.workspace) == contents(sandbox.root) and b"one\n" in contents(at.workspace).values()


def test_a_mode_that_never_arrived_is_sent_again(rig, mirror, sandbox):
    at = mirror({"key": "k"})
    at.sync()
    daemon, requests = at.status()["pid"], at.link()["requests"]
    sandbox.relay.freeze()
    (at.workspace / "key").chmod(0o600)
    wait_until(lambda: at.link()["requests"] > requests)
    kill([daemon, *rig.agents()])
    sandbox.relay.cut()
    sandbox.relay.thaw()
    os.utime(sandbox.root / "key", (1, 1))
    Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path).sync()
    assert [(root / "key").stat().st_mode & 0o777 for root in (at.workspace, sandbox.root)] == [0o600, 0o600]


@pytest.mark.plain_build
@pytest.mark.link(rtt_ms=100)
def test_a_first_copy_that_was_killed_at_its_end_counts_as_synced(rig, mount, sandbox):
    folder, point = populate(rig.folder(), numbered(4200, "old") | {"a": "a"}), rig.folder("mnt")
    with ThreadPoolExecutor() as pool:
        pool.submit(mount, mode="mirror", workspace=folder, at=point)
        wait_until((sandbox.root / "old").exists)
        kill([pid for pid, argv in rig.processes().items() if "mount" in argv])
    shutil.rmtree(folder / "old")
    mount(mode="mirror", workspace=folder, at=point).sync()
    assert contents(folder) == contents(sandbox.root) == {"a": b"a"}


def test_changes_wait_out_an_outage(mount, sandbox):
    at = mount(mode="mirror")
    sandbox.relay.refuse()
    sandbox.relay.cut()
    (at / "up").write_text("up")
    (sandbox.root / "down").write_text("down")
    wait_until(lambda: at.status()["sync"]["pending"] == 1)
    sandbox.relay.thaw()
    wait_until(lambda: contents(at.workspace) == contents(sandbox.root) == {"up": b"up", "down": b"down"})


def test_a_sandbox_replaced_during_a_reconnect_is_noticed(rig, mirror, sandbox):
    at = mirror({"a": "new", "b": "b"})
    sandbox.relay.refuse()
    sandbox.relay.cut()
    wait_until(lambda: not rig.agents())
    sandbox.root.rename(sandbox.root.with_name("old"))
    populate(sandbox.root, {"a": "stale"})
    sandbox.relay.thaw()
    assert "seeded again" in at.sync().stderr
    assert contents(at.workspace) == {"a": b"new", "b": b"b"}
    assert contents(at.workspace).items() < contents(sandbox.root).items()


@needs_root
@pytest.mark.parametrize("full", ["on the host", "in the sandbox"])
def test_a_full_disk_damages_nothing(rig, mount, sandbox, full):
    host = rig.folder("workspace")
    small, roomy = (host, sandbox.root) if full == "on the host" else (sandbox.root, host)
    small_disk(small)
    at = mount(mode="mirror", workspace=populate(host, {"file": "old"}))
    (small / ".env").write_bytes(bytes(3 << 20))
    populate(roomy, {"file": os.urandom(2 << 20), "small": "fits"})

    failed = at.sync(check=False)
    assert failed.returncode == 1 and f"not stored {full}" in failed.stderr and "No space left" in failed.stderr
    assert [entry["path"] for entry in at.status()["sync"]["unreadable"]] == ["file"]
    for _ in range(2):
        assert "No space left" in at.shell("true").stderr
    ended = at.unmount(check=False)
    assert ended.returncode == 1 and "No space left" in ended.stderr
    at = mount(mode="mirror", workspace=host)
    (small / ".env").unlink()
    assert contents(small) == {"file": b"old", "small": b"fits"}
    at.sync()
    assert contents(small) == contents(roomy) and len(contents(small)["file"]) == 2 << 20


def test_without_watches_exec_is_still_a_barrier(rig, backend):
    (wrapper := rig.folder("wrapper") / "run").write_text(WITHOUT_WATCHES)
    wrapper.chmod(0o755)
    server, root = SshServer(rig, settings=f"ForceCommand {wrapper}"), rig.folder("remote") / "workspace"
    at = Mount(rig, Sandbox(backend, f"box:{root}", ["-F", str(server.config)], root, str(root)), mode="mirror")
    assert at.shell("cat /proc/sys/user/max_inotify_watches").stdout == "0\n"
    for turn in range(5):
        at.shell(f"mkdir -p d/e; echo {turn} > d/e/file; touch -d @1 d/e/file")
        assert contents(at.workspace) == {"d/e/file": b"%d\n" % turn}
    (root / "d/unasked").write_text("x")
    wait_until((at.workspace / "d/unasked").exists)

    at.sync()
    assert at.status()["sync"]["unwatched"] == {"host": 0, "sandbox": 3}
    for command in ("status", at.path), ("doctor",):
        assert "a scan of 3 folders in the sandbox" in rig.hermitfs(*command).stdout


@pytest.mark.plain_build
def test_an_idle_mirror_sleeps(rig, mirror):
    at = mirror({f"d{n}/f": "x" for n in range(200)})
    at.shell("echo x > new")
    pids = [at.status()["pid"], *rig.agents()]

    def wakeups():
        statuses = [path.read_text() for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status")]
        return sum(int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0]) for status in statuses)

    run("sleep", 1)
    before = wakeups()
    run("sleep", 2)
    assert len(pids) == 2 and wakeups() - before < 20


@pytest.mark.parametrize("move", ["mv src lib", "mv big renamed"])
def test_a_rename_that_the_host_has_no_room_for_keeps_the_old_name(rig, sandbox, move):
    disk = disks.small_disk(rig, 8192)
    files = numbered(10) | numbered(30, "other") | {"big": os.urandom(2 << 20)}
    at = Mount(rig, sandbox, mode="mirror", workspace=populate(disk / "workspace", files))
    before, filler = contents(at.workspace), disks.fill_up(disk)
    assert "not stored on the host" in at.shell(move).stderr
    assert at.sync(check=False).returncode == 1 and contents(at.workspace) == before
    filler.unlink()
    at.sync()
    assert contents(at.workspace) == contents(sandbox.root) != before
