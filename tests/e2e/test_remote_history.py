"""Remote mode records in the background. No version may get lost on the way, whatever comes next."""

import json
import os
import random

import pytest

from rig import contents, kill, populate, wait_until
from rig.commands import AWAIT_GO
from rig.disks import fill_up, small_disk
from rig.mirroring import start

pytestmark = pytest.mark.backends("ssh")


@pytest.fixture
def project(rig, mount):
    return lambda files: mount(workspace=populate(rig.folder("workspace"), files))


def kinds(at):
    return [step["kind"] for step in json.loads(at.rig.hermitfs("log", at.path, "--json").stdout)["steps"]][::-1]


def test_undo_gives_back_the_writes_that_a_running_command_replaced(rig, project, sandbox):
    at = project(dict.fromkeys(["rewritten", "saved", "appended", "patched", "removed"], "old\n"))
    command = start(at, f"touch started; {AWAIT_GO}; rm -r new; for f in *; do echo theirs > $f; done; echo > removed")
    wait_until((sandbox.root / "started").exists)
    populate(at.path, {"rewritten": "mine\n", "draft": "mine\n", "new/file": "mine\n"})
    (at / "draft").rename(at / "saved")
    (at / "removed").unlink()
    for name, how in (("appended", "a"), ("patched", "r+")):
        with open(at / name, how) as file:
            file.write("M")
    mine = contents(at.path)
    del mine["started"]
    (sandbox.root / "go").touch()
    assert command.wait(60) == 0

    rig.hermitfs("undo", at.path, check=False)
    assert mine.items() <= contents(sandbox.root).items() and not (sandbox.root / "removed").exists()
    assert mine["appended"] == b"old\nM" and mine["patched"] == b"Mld\n"


@pytest.mark.plain_build
@pytest.mark.link(mbit=100)
def test_each_of_quick_commands_can_be_restored(rig, project, sandbox):
    """The small files are more than the agent keeps in memory, and the large one ends in a hole."""
    at = project({"a": "0\n"})
    fill = "for n in $(seq 20); do { echo $n $v; head -c 1000000 /dev/zero; } > small$n; done"
    states = []
    for version in (1, 2):
        at.shell(f"v={version}; head -c 3M /dev/urandom > large; truncate -s 9M large; {fill}")
        states.append(contents(sandbox.root))
    os.truncate(at / "large", 4)
    at.shell("rm large small*")
    at.sync()
    assert kinds(at) == ["command", "command", "mount", "command"]
    for step, state in enumerate(states, 1):
        rig.hermitfs("pull", at.path, "--at", step, "--to", copy := rig.folder())
        assert contents(copy) == state


def test_an_undo_goes_on_after_a_cut_or_a_kill(rig, project, mount, sandbox):
    generator = random.Random(1)
    at = project({f"f{n:02}": generator.randbytes(40_000) for n in range(40)})
    at.shell("echo earlier > earlier")
    before = contents(sandbox.root)
    at.shell("for f in f*; do echo ruined > $f; done")
    after = contents(sandbox.root)
    at.sync()
    sandbox.relay.cut_after(800_000)
    rig.hermitfs("undo", at.path)
    assert contents(sandbox.root) == before and at.link()["connections"] == 2
    rig.hermitfs("redo", at.path)
    assert contents(sandbox.root) == after and kinds(at) == ["command", "command", "undo", "redo"]

    daemon = at.status()["pid"]
    sandbox.relay.refuse()
    sandbox.relay.cut_after(800_000)
    undo = rig.start(rig.binary, "undo", at.path, "--step", 2)
    wait_until(lambda: (sandbox.root / "f00").stat().st_size == 40_000)
    kill([daemon])
    assert undo.wait(60) != 0
    sandbox.relay.thaw()
    at = mount(workspace=at.workspace, at=at.path)
    rig.hermitfs("undo", at.path)
    assert contents(sandbox.root) == before and "sync" not in kinds(at)


def test_a_pull_to_a_full_disk_loses_nothing_and_can_be_repeated(rig, mount, sandbox):
    disk = small_disk(rig)
    at = mount(workspace=populate(disk / "workspace", {"edited": "old\n", "gone": "old\n"}))
    at.shell("seq 20000 | tee edited > new")
    before, filler = contents(at.workspace), fill_up(disk)
    refused = rig.hermitfs("pull", at.path, check=False)
    assert refused.returncode == 1 and "No space left" in refused.stderr
    assert contents(at.workspace) == before
    filler.unlink()
    rig.hermitfs("pull", at.path)
    assert contents(at.workspace) == contents(sandbox.root)
    rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == before
