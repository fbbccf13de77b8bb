"""Remote mode when a write is lost after it was accepted: to a full disk, or to a restart of the sandbox."""

import concurrent.futures
import mmap
import os
import sys

import pytest

from rig import Mount, contents, populate, wait_until
from rig.disks import fill_up, small_disk
from rig.reboots import Machine
from rig.sandboxes import ssh
from rig.syscalls import RENAME_EXCHANGE, outcome, rename


@pytest.fixture
def full(rig):
    """A mount whose sandbox has no room for another byte, until `filler` is removed."""
    sandbox = ssh(rig, rtt_ms=10)
    sandbox.server.install_agent()
    sandbox.root = populate(small_disk(rig, 256), {"good": "precious"})
    sandbox.source = f"box:{sandbox.root}"
    fill_up(sandbox.root)
    return Mount(rig, sandbox)


def lost(at):
    return [entry["path"] for entry in at.status()["lost_writes"]]


def test_a_file_with_a_lost_write_replaces_no_other(rig, full):
    saved = rig.run("bash", "-c", "printf new > draft && mv draft good", cwd=full.path, check=False)
    assert saved.returncode and "No space left" in saved.stderr
    (full / "folder").mkdir()
    (full / "draft").rename(full / "folder/moved")
    (full / "folder").rename(full / "renamed")
    full.shell("mv renamed/moved again; rm filler")
    assert lost(full) == ["again"]
    assert outcome(os.rename, full / "again", full / "good") == "ENOSPC"
    assert outcome(rename, full / "good", full / "again", RENAME_EXCHANGE) == "ENOSPC"
    assert (full.sandbox.root / "good").read_text() == "precious"

    (full / "again").write_text("new")
    (full / "again").rename(full / "good")
    assert (full.sandbox.root / "good").read_text() == "new"
    assert full.exec("true").stderr == full.sync().stderr == full.unmount().stderr == ""


@pytest.mark.parametrize("copy", ["cp draft good", "mv draft other; cp other good", "cp draft ~/good"])
def test_a_file_with_a_lost_write_is_copied_over_no_other(rig, full, copy):
    populate(rig.home, {"good": "precious"})
    copied = rig.run("bash", "-ec", f"printf new > draft; {copy}", cwd=full.path, check=False)
    assert copied.returncode and "No space left" in copied.stderr
    assert (full.sandbox.root / "good").read_text() == (rig.home / "good").read_text() == "precious"
    (name,) = lost(full)
    full.shell(f"rm filler; printf a > {name}")
    assert (full / name).read_text() == "a"


def test_a_file_stays_readable_if_its_writer_was_told_or_only_added_to_it(full):
    told = os.open(full / "told", os.O_WRONLY | os.O_CREAT)
    added = os.open(full / "good", os.O_WRONLY)
    os.write(told, b"new")
    os.pwrite(added, b"new", 1 << 16)
    assert outcome(os.fsync, told) == outcome(os.close, told) == outcome(os.close, added) == "ENOSPC"
    assert [(full / name).read_text() for name in lost(full)] == ["precious", ""]


def test_a_rename_waits_for_the_writes_of_a_file_that_is_still_open(full):
    fd = os.open(full / "draft", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"new")
    assert outcome(os.rename, full / "draft", full / "good") == "ENOSPC"
    assert outcome(os.close, fd) == "ENOSPC"
    assert (full.sandbox.root / "good").read_text() == "precious"


def test_a_lost_write_is_said_everywhere_for_as_long_as_it_lasts(rig, full):
    rig.run("bash", "-c", "for name in notes removed_here removed_there; do printf new > $name; done", cwd=full.path)
    assert lost(full) == ["notes", "removed_here", "removed_there"]
    (full / "removed_here").unlink()
    full.exec("rm", "removed_there")
    assert lost(full) == ["notes"]

    commands = [full.exec("true"), full.exec("true")]
    status = rig.hermitfs("status", full.path).stdout
    failures = [full.sync(check=False), full.unmount(check=False)]
    assert [failure.returncode for failure in failures] == [1, 1]
    for text in [status, rig.logs(), *(done.stderr for done in commands + failures)]:
        assert sum("notes" in line and "No space left" in line for line in text.splitlines()) >= 1, text


def test_of_many_lost_writes_a_command_names_a_few(rig, full):
    rig.run("bash", "-c", "for name in {1..30}; do printf new > $name; done", cwd=full.path)
    *named, total = full.exec("true").stderr.splitlines()
    assert (len(lost(full)), len(named)) == (30, 10) and "30 files" in total
    pulled = rig.hermitfs("pull", full.path, "--to", rig.folder("copy"), check=False)
    assert pulled.returncode == 1 and total in pulled.stderr


def test_a_lost_write_through_a_memory_map_is_said(full):
    os.truncate(full / "good", 1 << 16)
    with open(full / "good", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    mapped[-1] = 1
    mapped.close()
    assert "a write to good was lost" in full.exec("true").stderr


def test_an_error_that_the_call_itself_gave_is_no_lost_write(full):
    with open(full / "good", "r+b") as file:
        assert outcome(os.posix_fallocate, file.fileno(), 0, 1 << 20) == "ENOSPC"
    assert lost(full) == []


@pytest.fixture
def machine(rig):
    return Machine(rig)


@pytest.fixture
def at(rig, machine):
    populate(machine.sandbox.root, {"good": "precious"})
    machine.disk.flush()
    return Mount(rig, machine.sandbox)


def sync_by_name(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        return outcome(os.fsync, fd)
    finally:
        os.close(fd)


def test_an_fsync_fails_if_a_restart_may_have_taken_earlier_writes(machine, at):
    held, flushed = (os.open(at / name, os.O_WRONLY | os.O_CREAT) for name in ["held", "flushed"])
    os.write(flushed, b"safe")
    os.fsync(flushed)
    os.write(held, b"gone")
    os.close(os.dup(held))
    (at / "closed").write_text("gone")
    machine.reboot()
    assert outcome(os.fsync, held) == outcome(os.close, held) == "EIO"
    assert outcome(os.fsync, flushed) is outcome(os.close, flushed) is None
    assert [sync_by_name(at / "closed"), sync_by_name(at.path)] == ["EIO", "EIO"]
    assert [sync_by_name(at / "closed"), sync_by_name(at.path), sync_by_name(at / "good")] == [None] * 3
    assert lost(at) == ["closed", "held"]
    assert (at / "flushed").read_text() == "safe"


def test_an_open_file_that_a_restart_took_altogether_gives_a_disks_error(machine, at):
    held = os.open(at / "held", os.O_RDWR | os.O_CREAT)
    os.close(os.dup(held))
    machine.power_off()
    machine.disk.restart()
    (machine.sandbox.root / "held").unlink()  # as if its name had not reached the disk
    machine.disk.flush()
    machine.power_on()
    assert outcome(os.fsync, held) == "EIO"
    for _ in range(2):
        assert outcome(os.pwrite, held, b"late", 0) in (4, "EIO")
        assert outcome(os.fsync, held) == "EIO"
    assert outcome(os.fstat, held) == outcome(os.close, held) == "EIO"
    assert lost(at) == ["held"]


def test_names_that_a_restart_took_back_are_said_until_they_are_written_again(rig, machine, at):
    rig.run("sh", "-ec", "mkdir folder; echo a > folder/file; echo a > new; echo a > draft; mv draft good", cwd=at.path)
    machine.power_off()
    machine.disk.restart()
    rig.run("sh", "-ec", "echo precious > old; mv old good; rm -r folder new", cwd=machine.sandbox.root)
    machine.disk.flush()
    machine.power_on()
    at.exec("true")
    assert list(contents(at.path)) == ["good"]
    assert lost(at) == ["folder/file", "good", "new"]
    (at / "good").write_text("again")
    at.shell("echo again > new")
    assert lost(at) == ["folder/file"]


def test_a_write_after_a_restart_is_not_blamed_for_an_earlier_loss(machine, at):
    (at / "log").write_text("gone")
    machine.reboot()
    assert at.sync(check=False).returncode == 1
    with open(at / "log", "a") as log:
        log.write("later")
    assert ((machine.sandbox.root / "log").read_text(), lost(at)) == ("later", ["log"])


def test_a_sync_that_waited_for_a_restart_reports_its_losses(machine, at):
    for number in range(100):
        (at / f"file{number}").write_text("gone")
    machine.power_off()
    requests = at.link()["requests"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(at.sync, check=False)
        wait_until(lambda: at.link()["requests"] > requests)
        machine.power_on()
        assert waiting.result().returncode == 1


def test_an_fsync_after_a_mere_reconnect_succeeds(machine, at):
    with open(at / "held", "wb", buffering=0) as file:
        file.write(b"kept")
        os.close(os.dup(file.fileno()))
        machine.relay.cut()
        os.fsync(file.fileno())
    assert (at.link()["connections"], lost(at)) == (2, [])


def test_a_file_that_a_restart_emptied_replaces_no_other(machine, at):
    (at / "draft").write_text("new")
    machine.power_off()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(outcome, os.rename, at / "draft", at / "good")
        machine.power_on()
        assert waiting.result() == "EIO"
    wait_until(lambda: lost(at) == ["draft"])
    assert outcome(os.rename, at / "draft", at / "good") == "EIO"
    assert (machine.sandbox.root / "good").read_text() == "precious"


@pytest.mark.parametrize("then", ["mv draft good", "cp draft good", "echo more >> draft; mv draft good"])
def test_nor_does_one_whose_creation_was_never_answered(rig, machine, at, then):
    contents(at.path)
    machine.relay.freeze()
    requests = at.link()["requests"]
    writer = "import os; os.write(os.open('draft', os.O_WRONLY | os.O_CREAT), b'new')"
    saver = rig.start("bash", "-c", f'"$0" -Ic "{writer}"; {then}', sys.executable, cwd=at.path)
    wait_until(lambda: at.link()["requests"] >= requests + 2)
    machine.power_off()
    machine.disk.restart()
    (machine.sandbox.root / "draft").touch()  # as if the request had arrived
    machine.disk.flush()
    machine.power_on()
    assert saver.wait() == 1
    assert ((machine.sandbox.root / "good").read_text(), lost(at)) == ("precious", ["draft"])
    rig.run("bash", "-ec", "printf new > draft; mv draft good", cwd=at.path)
    assert ((machine.sandbox.root / "good").read_text(), lost(at)) == ("new", [])


def test_a_lost_change_in_place_is_said_though_the_size_is_right(machine, at):
    populate(machine.sandbox.root, {"draft": "old", "flushed": "old"})
    machine.disk.flush()
    at.sync()
    for name in ["draft", "flushed"]:
        with open(at / name, "r+") as file:
            file.write("new")
    assert sync_by_name(at / "flushed") is None
    machine.reboot()
    assert outcome(os.rename, at / "draft", at / "good") == "EIO"
    wait_until(lambda: lost(at) == ["draft"])
    assert contents(machine.sandbox.root) == {"good": b"precious", "draft": b"old", "flushed": b"new"}


@pytest.mark.parametrize("orderly", [False, True])
def test_data_that_a_restart_took_is_said_though_the_size_arrived(rig, machine, at, orderly):
    rig.run("sh", "-ec", "echo more >> good; echo new > padded; truncate -s 9000 padded", cwd=at.path)
    written = contents(machine.sandbox.root)
    machine.reboot(orderly)
    at.exec("true")
    damaged = sorted(name for name, data in contents(machine.sandbox.root).items() if data != written[name])
    assert lost(at) == damaged == ([] if orderly else ["good", "padded"])


def test_an_orderly_restart_loses_nothing_and_says_nothing(machine, at):
    (at / "draft").write_text("new")
    machine.reboot(orderly=True)
    assert at.sync().stderr == ""
    (at / "draft").rename(at / "good")
    assert (machine.sandbox.root / "good").read_text() == "new"
    assert at.unmount().stderr == ""


@pytest.mark.parametrize("in_place", [False, True])
def test_a_seed_that_was_published_survives_a_power_cut(rig, machine, in_place):
    files = {f"folder{i % 5}/{i}": b"source" for i in range(200)}
    sandbox = machine.sandbox
    if in_place:  # a folder that is another's is not replaced by a rename
        sandbox.root.mkdir()
        os.chown(sandbox.root, 1234, 1234)
    Mount(rig, sandbox, workspace=populate(rig.folder("workspace"), files))
    machine.reboot()
    assert contents(sandbox.root) == files
