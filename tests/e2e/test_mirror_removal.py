"""Removing a mirror's sandbox keeps whatever only the sandbox has, and what undo holds."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from rig import CommandFailed, contents, populate, wait_until
from rig.history import history_file

local = pytest.mark.backends("local")


def recreate(at, *flags):
    (result,) = json.loads(at.rig.hermitfs("recreate", at.sandbox.source, "--json", *flags).stdout)["sandboxes"]
    return result


def unpack(rig, archive):
    folder = rig.folder()
    rig.run("tar", "-xf", archive, "-C", folder)
    return folder / "workspace"


def state_of(rig):
    (folder,) = rig.state.glob("sandboxes/*/mirror")
    return folder


def test_recreate_saves_what_only_the_sandbox_has(rig, sandbox, mirror):
    at = mirror({"same": "seed", "synced": "seed", "package.json": "{}", ".envrc": "seed"})
    at.shell(
        """echo down >synced; echo held >.envrc; echo secret >.env
        git init -q; git -c user.name=a -c user.email=a@b commit -q --allow-empty -m 'only here'"""
    )
    at.unmount()
    populate(sandbox.root, {"late": "never synced"})
    before = contents(at.workspace)

    saved = unpack(rig, recreate(at)["saved_work"])
    assert not sandbox.root.exists()
    files = contents(saved)
    assert (files[".envrc"], files[".env"], files["late"]) == (b"held\n", b"secret\n", b"never synced")
    assert not {"same", "synced", "package.json"} & files.keys()
    assert rig.run("git", "-C", saved, "log", "--format=%s").stdout == "only here\n"
    assert contents(at.workspace) == before


@local
def test_a_mirror_that_is_in_step_leaves_only_its_history(rig, mirror):
    at = mirror({f"src/{n % 7}/{n}": str(n) for n in range(600)} | {"large": os.urandom(1 << 20), "empty": ""})
    at.shell("ln -s src/0/0 link; mkdir -m 750 new; echo text >new/file; chmod 755 new/file")
    at.unmount()
    removal = recreate(at)
    assert (removal["outcome"], removal["saved_work"], removal["kept_undo"]) == ("removed", None, None)
    assert [path.name for path in rig.state.glob("saved/*")] == [f"{removal['history']}.history"]


@local
def test_what_the_host_has_lost_since_the_last_sync_is_saved(rig, mirror):
    names = ["kept", "deleted", "edited", "zeroed", "folder/file", "linked"]
    at = mirror(dict.fromkeys(names, "agreed"))
    at.unmount()
    times = (at.workspace / "zeroed").stat()
    populate(at.workspace, {"edited": "other", "zeroed": bytes(6)})
    os.utime(at.workspace / "zeroed", ns=(times.st_atime_ns, times.st_mtime_ns))
    shutil.rmtree(at.workspace / "folder")
    for name in "deleted", "linked":
        (at.workspace / name).unlink()
    (at.workspace / "linked").symlink_to(at.sandbox.root / "linked")
    assert contents(unpack(rig, recreate(at)["saved_work"])) == dict.fromkeys(names[1:], b"agreed")


@local
@pytest.mark.parametrize("loss", ["workspace", "baseline", "damage"])
def test_without_the_workspace_or_the_baseline_everything_is_saved(rig, mirror, loss):
    at = mirror({"a": "one", "folder/b": "two"})
    at.unmount()
    if loss == "workspace":
        shutil.rmtree(at.workspace)
    else:
        for file in state_of(rig).glob("baseline.db*"):
            file.unlink()
    if loss == "damage":
        populate(state_of(rig), {"baseline.db": "not a database" * 100})
    assert contents(unpack(rig, recreate(at)["saved_work"])) == {"a": b"one", "folder/b": b"two"}


@pytest.mark.backends("ssh")
def test_a_mirror_is_not_removed_if_saving_fails(sandbox, mirror):
    at = mirror({"a": "text"})
    at.unmount()
    sandbox.relay.refuse()
    with pytest.raises(CommandFailed, match="could not be saved.*--discard"):
        recreate(at)
    assert contents(sandbox.root) == {"a": b"text"}


@pytest.mark.backends("ssh")
@pytest.mark.parametrize("how", ["removed", "discarded", "forgotten"])
def test_what_undo_holds_can_be_copied_back(rig, sandbox, mirror, how):
    if how == "forgotten":
        sandbox.root.mkdir()
    odd = os.fsdecode(b"deep/er/\xff\n")
    at = mirror({"run": "first", odd: "deleted"})
    (at.workspace / "run").chmod(0o750)
    (at.workspace / "link").symlink_to("run")
    at.shell("printf second >run; rm -r deep link")
    at.shell("printf third >run")
    at.unmount()

    kept = Path(recreate(at, *["--discard"] * (how == "discarded"))["kept_undo"])
    assert list(rig.state.glob("sandboxes/*")) == []
    steps = sorted(kept.iterdir(), key=lambda step: float(step.name), reverse=True)
    assert contents(steps[0]) == {"run": b"second"}
    for step in steps:
        rig.run("cp", "-a", *step.iterdir(), at.workspace)
    assert contents(at.workspace) == {"run": b"first", odd: b"deleted"}
    assert ((at.workspace / "run").stat().st_mode & 0o777, os.readlink(at.workspace / "link")) == (0o750, "run")


@local
def test_a_damaged_history_is_kept_too(rig, mirror):
    at = mirror({"a": "precious"})
    at.shell("echo ruined >a")
    at.unmount()
    damaged = b"?" + history_file(rig).read_bytes()[1:]
    history_file(rig).write_bytes(damaged)
    rig.hermitfs("recreate", at.sandbox.source)
    assert damaged in contents(rig.state / "saved").values()


@local
def test_prune_saves_a_mirror_s_work_and_says_where(rig, mirror):
    at = mirror({"a": "first"}, "--prune-age", "1ms")
    at.shell("echo second >a; echo held >.envrc")
    at.unmount()
    wait_until(lambda: "Would prune" in rig.hermitfs("prune", "--dry-run").stdout)
    said = rig.hermitfs("prune").stdout
    listed = json.loads(rig.hermitfs("list", "--json").stdout)
    (archive,), (undo,) = ([entry["path"] for entry in listed[key]] for key in ("saved_work", "kept_undo"))
    assert archive in said and undo in said
    assert contents(unpack(rig, archive)) == {".envrc": b"held\n"}
    assert list(contents(Path(undo)).values()) == [b"first"]


@pytest.mark.backends("crabbox")
def test_a_mirror_s_work_and_undo_outlive_its_lease(rig, sandbox, mount, mirror):
    at = mirror({"a": "first"}, "--ttl", "1h")
    at.shell("echo second >a; echo secret >.env")
    said = at.unmount().stderr
    (archive,) = rig.state.glob("saved/*.tar.zst")
    assert str(archive) in said
    assert contents(unpack(rig, archive)) == {".env": b"secret\n"}

    with sandbox.provider.lease() as lease:
        lease["expires"] = time.time() - 1
    said = mount(mode="mirror", workspace=at.workspace).result.stderr
    (kept,) = rig.state.glob("saved/*.history/files")
    assert str(archive) in said and str(kept) in said
    assert list(contents(kept).values()) == [b"first"]


@pytest.mark.backends("local")
def test_a_removal_stops_at_a_bind_mount_and_names_the_saved_work(rig, mirror, sandbox):
    mirror({"file": "text"}).unmount()
    outside = populate(rig.folder(), {"precious": "the host's"})
    (sandbox.root / "bound").mkdir()
    rig.run("mount", "--bind", outside, sandbox.root / "bound")
    try:
        refused = rig.hermitfs("recreate", sandbox.source, "--force", check=False)
    finally:
        rig.run("umount", sandbox.root / "bound")
    (archive,) = rig.state.glob("saved/*.tar.zst")
    assert refused.returncode == 1 and "is a mount point" in refused.stderr and str(archive) in refused.stderr
    assert contents(outside) == {"precious": b"the host's"}
    rig.hermitfs("recreate", sandbox.source, "--force")
