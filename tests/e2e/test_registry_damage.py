"""A damaged registry is set aside and rebuilt, and nothing is deleted."""

import json
import os
import random

import pytest

from rig import Mount, contents, populate
from rig.registry import connection, listed, rewrite_as_first_release
from rig.sandboxes import local


def overwrite(rig):
    (rig.state / "registry.db").write_bytes(random.Random(1).randbytes(20000))


def truncate(rig):
    os.truncate(rig.state / "registry.db", 6000)


def empty(rig):
    os.truncate(rig.state / "registry.db", 0)


def delete(rig):
    (rig.state / "registry.db").unlink()


def cut_row(rig):
    with connection(rig) as database:
        database.execute("UPDATE sandboxes SET record = substr(record, 1, 40) WHERE rowid = 1")


def lose_row(rig):
    with connection(rig) as database:
        database.execute("DELETE FROM sandboxes")


def replace_bytes(rig, old, new):
    stored = (rig.state / "registry.db").read_bytes()
    assert old in stored
    (rig.state / "registry.db").write_bytes(stored.replace(old, new))


def change_row(rig):
    replace_bytes(rig, b"/sandbox", b"/sandbix")


def change_schema(rig):
    replace_bytes(rig, b"record BLOB", b"recard BLOB")


def set_aside(rig):
    return [path for path in rig.state.glob("registry.db.damaged-*") if not path.name.endswith(("-wal", "-shm"))]


def settle(rig):
    """Moves the rows from the write-ahead log into the file, where the damage is to meet them."""
    with connection(rig) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@pytest.mark.backends("local")
@pytest.mark.parametrize("damage", [overwrite, truncate, empty, delete, cut_row, lose_row, change_row, change_schema])
def test_a_mirror_goes_on_with_its_baseline_and_its_undo(rig, sandbox, mirror, mount, damage):
    at = mirror({"kept": "text", "edited": "old", "deleted": "text"})
    at.shell("echo new >edited")
    at.unmount()
    (before,) = listed(rig)
    settle(rig)
    damage(rig)
    (at.workspace / "deleted").unlink()
    assert "is damaged" in rig.hermitfs("doctor", check=False).stdout
    assert set_aside(rig) == []

    at = mount(mode="mirror", workspace=at.workspace)
    assert "holds the 1 record that could be recovered" in at.result.stderr
    assert [str(path) in at.result.stderr for path in set_aside(rig)] == ([] if damage is delete else [True])
    assert contents(sandbox.root) == {"kept": b"text", "edited": b"new\n"}
    rig.hermitfs("undo", at.path)
    assert (at.workspace / "edited").read_text() == "old"
    after = rig.hermitfs("list", "--json")
    assert (json.loads(after.stdout)["sandboxes"][0]["id"], after.stderr) == (before["id"], "")


@pytest.mark.backends("openshell", "crabbox")
def test_a_machine_is_still_ours_to_save_and_remove(rig, sandbox, mount):
    at = mount()
    (at / "work").write_text("text")
    at.unmount()
    settle(rig)
    overwrite(rig)
    assert "was damaged" in rig.hermitfs("prune").stderr
    assert len(sandbox.provider.machines()) == 1
    rig.hermitfs("recreate", sandbox.source)
    assert sandbox.provider.machines() == []

    overwrite(rig)
    (saved,) = json.loads(rig.hermitfs("list", "--json").stdout)["saved_work"]
    assert "work" in rig.run("tar", "-tf", saved["path"]).stdout


@pytest.mark.backends("local", "openshell", "crabbox")
def test_a_record_that_cannot_be_recovered_is_named_and_its_files_stay(rig, sandbox, mount):
    workspace = populate(rig.folder(), {"file": "seed"})
    at = mount(workspace=workspace)
    (at / "file").write_text("work")
    at.unmount()
    (lost,) = listed(rig)
    rewrite_as_first_release(rig)
    state = contents(rig.state / "sandboxes" / lost["id"])
    overwrite(rig)

    advice = {"local": "mount its source again", "openshell": "sandbox list", "crabbox": f"stop --id {lost['id']}"}
    assert advice[sandbox.backend] in rig.hermitfs("recreate", "--all").stderr
    if sandbox.backend == "crabbox":
        sandbox.source = f"crabbox://{lost['id']}"
        assert (mount("--attach-only", "--repository", workspace) / "file").read_text() == "work"
    else:
        assert (mount(workspace=workspace) / "file").read_text() == "work"
        assert f"{lost['id']} has lost its record" in rig.hermitfs("list").stderr
    assert contents(rig.state / "sandboxes" / lost["id"]).items() >= state.items()


def test_a_bad_row_costs_no_other_record_of_the_first_release(rig):
    bad, sound = local(rig), local(rig)
    for sandbox in (bad, sound):
        Mount(rig, sandbox).unmount()
    rewrite_as_first_release(rig)
    assert (rig.hermitfs("list").stderr, set_aside(rig)) == ("", [])
    cut_row(rig)
    assert f"the record of {bad.source} could not be recovered" in rig.hermitfs("list").stderr
    assert [entry["source"] for entry in listed(rig)] == [sound.source]


@pytest.mark.backends("local")
def test_racing_commands_rebuild_once_and_a_running_mount_follows(rig, sandbox, mount):
    at = mount()
    settle(rig)
    overwrite(rig)
    racers = [rig.start(rig.binary, "list", stdout=(rig.root / f"{n}").open("w")) for n in range(8)]
    assert [racer.wait() for racer in racers] == [0] * 8
    assert [str(at.path) in (rig.root / f"{n}").read_text() for n in range(8)] == [True] * 8
    with connection(rig) as database:
        database.execute("UPDATE sandboxes SET used = 1")
    assert at.unmount().stderr == ""
    assert not listed(rig)[0]["last_used"].startswith("1970")
    assert len(set_aside(rig)) == 1
