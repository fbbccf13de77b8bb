"""Mirror mode and pull after a power cut of either machine, and with damaged state."""

import os
import sqlite3

import pytest

from rig import Mount, contents, populate, wait_until
from rig.history import spoil_chunks
from rig.mirroring import MirrorOnDisks, numbered, paths, together

pytestmark = pytest.mark.backends("ssh")
# Sync leaves so many new files in memory until its checkpoint.
CROWD = {f"crowd{n}": b"c" for n in range(20)}


@pytest.fixture
def pair(rig, sandbox):
    return MirrorOnDisks(rig, sandbox)


def baseline_of(rig):
    (path,) = rig.state.glob("sandboxes/*/mirror/baseline.db")
    return path


def is_checkpointed(rig):
    database = sqlite3.connect(f"file:{baseline_of(rig)}?mode=ro", uri=True)
    try:
        return database.execute("select count(*) from journal").fetchone() == (0,)
    finally:
        database.close()


@pytest.mark.parametrize("victim", ["host", "sandbox"])
@pytest.mark.parametrize("writer", ["host", "sandbox"])
def test_a_cut_just_after_a_sync_empties_nothing(pair, victim, writer):
    pair.mount(numbered(30, "old"))
    pair.at.unmount()
    pair.mount()
    root = pair.roots[writer]
    populate(root, numbered(30, "new") | {"old/f1": "edited", "old/f2": os.urandom(300_000)})
    with open(root / "old/f3", "a") as log:
        log.write(" and more")
    (root / "old/f4").rename(root / "renamed")
    wanted = contents(root)
    pair.at.sync()
    pair.cut_power(victim)
    pair.at.sync()
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted


@pytest.mark.parametrize(("writer", "mover"), [("host", "sandbox"), ("sandbox", "host")])
def test_a_flushed_file_survives_a_rename_on_the_other_side_and_a_cut_of_both(pair, writer, mover):
    pair.mount({"other": "other"})
    with together(pair.at):
        populate(pair.roots[writer], CROWD | {"file": "flushed"})
    pair.disks[writer].flush()
    pair.at.sync()
    (pair.roots[mover] / "file").rename(pair.roots[mover] / "renamed")
    pair.at.sync()
    pair.cut_power("host", "sandbox")
    wanted = CROWD | {"renamed": b"flushed", "other": b"other"}
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted


@pytest.mark.parametrize(("writer", "mover"), [("host", "sandbox"), ("sandbox", "host")])
def test_a_flushed_log_survives_its_rotation_on_the_other_side_and_a_cut_of_both(pair, writer, mover):
    at = pair.mount({"other": "other"})
    with together(at):
        populate(pair.roots[writer], CROWD | {"log": "flushed"})
    pair.disks[writer].flush()
    at.sync()
    with together(at):
        (pair.roots[mover] / "log").rename(pair.roots[mover] / "log.1")
        add_and_flush(pair.roots[mover] / "log", b"next")
    at.sync()
    pair.cut_power("host", "sandbox")
    wanted = CROWD | {"log": b"next", "log.1": b"flushed", "other": b"other"}
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted


@pytest.mark.parametrize(("writer", "mover"), [("host", "sandbox"), ("sandbox", "host")])
def test_a_flushed_file_survives_a_move_out_of_the_other_side_and_a_cut(pair, writer, mover):
    at, outside = pair.mount({"other": "other"}), pair.disks[mover].path / "outside"
    add_and_flush(pair.roots[writer] / "file", b"flushed")
    at.sync()
    (pair.roots[mover] / "file").rename(outside)
    at.sync()
    pair.cut_power("host", "sandbox", remount=False)
    assert outside.read_text() == "flushed"


def add_and_flush(path, data):
    with open(path, "ab", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())


@pytest.mark.parametrize("baseline", ["lost", "stored"])
@pytest.mark.parametrize("writer", ["host", "sandbox"])
def test_flushed_appends_survive_repeated_cuts_of_both(pair, writer, baseline):
    files = {"empty": b"", "page": b"x" * 4096, "short": b"one\n"}
    pair.mount(files)
    wait_until(lambda: is_checkpointed(pair.rig))
    files["new"] = b""
    for name in files:
        add_and_flush(pair.roots[writer] / name, b"precious\n")
    pair.at.sync()
    if baseline == "stored":
        add_and_flush(f"{baseline_of(pair.rig)}-wal", b"")
    for _ in range(3):
        pair.cut_power("host", "sandbox")
    pair.at.sync()
    wanted = {name: data + b"precious\n" for name, data in files.items()}
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted


@pytest.mark.parametrize(("writer", "victim"), [("host", "sandbox"), ("sandbox", "host")])
def test_a_torn_append_gives_way_to_the_log_that_went_on(pair, writer, victim):
    pair.mount({"log": "one\n"})
    wait_until(lambda: is_checkpointed(pair.rig))
    add_and_flush(pair.roots[writer] / "log", b"two\n")
    pair.at.sync()
    pair.cut_power(victim, remount=False)
    add_and_flush(pair.roots[writer] / "log", b"three\n")
    pair.mount()
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == {"log": b"one\ntwo\nthree\n"}


@pytest.mark.parametrize("files", [pytest.param(200, id="merged"), pytest.param(4200, id="seeded")])
def test_a_cut_of_the_sandbox_just_after_the_first_sync(pair, files):
    pair.mount(numbered(files, "folder"))
    wanted = contents(pair.roots["host"])
    pair.cut_power("sandbox")
    pair.at.sync()
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted


@pytest.mark.parametrize("files", [3, 300])
@pytest.mark.parametrize("wait", ["idle", "unmount"])
def test_what_was_synced_reaches_both_disks_by_itself(pair, files, wait):
    pair.mount({"edited": "old"})
    populate(pair.roots["host"], numbered(files, "up"))
    pair.at.shell("cp -r up down; echo new > edited")
    wanted = contents(pair.roots["host"])
    pair.at.unmount() if wait == "unmount" else wait_until(lambda: is_checkpointed(pair.rig))
    pair.cut_power("host", "sandbox", remount=False)
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == wanted
    pair.mount()
    pair.rig.hermitfs("undo", pair.at.path)
    assert (pair.at / "edited").read_text() == "old"


@pytest.mark.parametrize("victim", ["host", "sandbox"])
def test_a_save_that_the_cut_emptied_is_no_edit(pair, victim):
    pair.mount({"file": "good", "other": "other"})
    wait_until(lambda: is_checkpointed(pair.rig))
    pair.sandbox.relay.freeze()
    (pair.roots[victim] / "file").unlink()
    (pair.roots[victim] / "file").write_text("never flushed")
    pair.cut_power(victim, remount=False)
    assert (pair.roots[victim] / "file").read_text() == ""
    assert "went down" in pair.mount().result.stderr
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == {"file": b"good", "other": b"other"}


def test_a_reboot_after_an_unmount_undoes_no_edit(pair):
    pair.mount({"emptied": "old", "deleted": "old", "other": "other"})
    pair.at.unmount()
    (pair.roots["host"] / "emptied").write_text("")
    (pair.roots["host"] / "deleted").unlink()
    pair.cut_power("host", remount=False)
    pair.mount()
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"]) == {"emptied": b"", "other": b"other"}


def test_a_pull_is_on_the_disk_when_it_returns(pair):
    populate(pair.roots["sandbox"], numbered(20))
    at = Mount(pair.rig, pair.sandbox)
    pair.rig.hermitfs("pull", at.path, "--to", pair.roots["host"])
    pair.cut_power("host", remount=False)
    assert contents(pair.roots["host"]) == contents(pair.roots["sandbox"])


@pytest.mark.parametrize("damage", ["all", "a page", "a record"])
def test_a_damaged_baseline_is_set_aside(rig, mirror, sandbox, damage):
    at = mirror(numbered(200))
    daemon = at.status()["pid"]
    at.unmount()
    wait_until(lambda: daemon not in rig.processes())
    populate(sandbox.root, {"new": "the sandbox's", "src/f1": "the sandbox's"})
    (sandbox.root / "src/f2").unlink()
    path, before = baseline_of(rig), contents(at.workspace)
    if damage == "a record":
        database = sqlite3.connect(path, isolation_level=None)
        database.execute("update agreements set record = x'0aff' where path = cast('src/f9' as blob)")
        database.close()
    else:
        with open(path, "r+b") as file:
            file.seek(0 if damage == "all" else 2 * 4096)
            file.write(b"\xa5" * 8192)

    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace)
    (aside,) = path.parent.glob("baseline.db.damaged-*[0-9]")
    assert "damaged" in at.result.stderr and str(aside) in at.result.stderr
    assert contents(at.workspace) == before
    assert [contents(sandbox.root)[name] for name in paths(at, "left_alone")] == 2 * [b"the sandbox's"]


def test_a_damaged_version_is_not_given_back(rig, mirror):
    at = mirror({"a": "old a"})
    at.shell("echo new > a")
    spoil_chunks(rig)
    refused = rig.hermitfs("undo", at.path, check=False)
    assert refused.returncode == 1 and "damaged" in refused.stderr
    assert (at / "a").read_text() == "new\n"
