"""On an SSH host the agent workspace's folder is removed with the root, but only if it is the one that we made."""

import shutil

import pytest

from rig import CommandFailed, contents, populate

pytestmark = pytest.mark.backends("ssh")


@pytest.fixture
def seed(rig, mount):
    workspace, agent = rig.folder(), populate(rig.folder(), {"notes": "ours"})

    def mount_once(with_agent=True):
        mount(*["--agent-workspace", agent] * with_agent, workspace=workspace).unmount()

    return mount_once


def replace_agent_folder(sandbox):
    folder = sandbox.root.with_name("agent")
    folder.rename(folder.with_name("moved"))
    return populate(folder, {"theirs": "text"})


@pytest.mark.parametrize("root_replaced", [False, True])
def test_a_folder_in_its_place_is_not_removed(rig, sandbox, seed, root_replaced):
    seed()
    theirs = replace_agent_folder(sandbox)
    if root_replaced:
        shutil.rmtree(sandbox.root)
        seed(with_agent=False)
    rig.hermitfs("recreate", sandbox.source)
    assert (sandbox.root.exists(), contents(theirs)) == (False, {"theirs": b"text"})


def test_nor_is_it_filled_along_with_a_new_root(sandbox, seed):
    seed()
    theirs = replace_agent_folder(sandbox)
    shutil.rmtree(sandbox.root)
    with pytest.raises(CommandFailed, match="exists already"):
        seed()
    assert contents(theirs) == {"theirs": b"text"}


@pytest.mark.parametrize("deleted", [["workspace"], ["workspace", "agent"]], ids=["root", "both"])
def test_ours_serves_a_new_root_and_goes_with_it(rig, sandbox, seed, deleted):
    seed()
    for name in deleted:
        shutil.rmtree(sandbox.root.with_name(name))
    seed()
    assert contents(sandbox.root.with_name("agent")) == {"notes": b"ours"}
    rig.hermitfs("recreate", sandbox.source)
    assert list(sandbox.root.parent.iterdir()) == []
