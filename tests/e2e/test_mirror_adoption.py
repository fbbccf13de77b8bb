"""A mirror of a sandbox that holds the project already."""

import pytest

from rig import BACKENDS, CommandFailed, Mount, contents, populate
from rig.registry import listed

pytestmark = pytest.mark.backends("ssh")


def test_an_empty_workspace_gets_the_project_under_the_rules(rig, sandbox, mirror):
    project = {"src/a": b"a", ".gitignore": b"out\n"}
    populate(sandbox.root, project | {"out/b": "b", ".held.js": "held", "node_modules/c": "c"})
    before = contents(sandbox.root)
    with pytest.raises(CommandFailed, match=r"holds a project already.*src/a.*--adopt"):
        mirror()
    assert listed(rig) == []

    at = mirror({}, "--adopt")
    assert contents(at.workspace) == project and contents(sandbox.root) == before
    assert ".held.js" in at.result.stderr
    at.shell("echo changed > src/a")
    rig.hermitfs("undo", at.path, "--to", 0)
    assert "nothing to undo" in rig.hermitfs("undo", at.path, check=False).stderr
    assert contents(at.workspace) == project and contents(sandbox.root) == before


def test_a_clone_takes_the_sandbox_s_edits_and_undo_gives_its_own_back(rig, sandbox, mount):
    clone = {"same": b"same", "edited": b"the host's", "only/here": b"here", ".held.js": b"the host's"}
    theirs = {"same": b"same", "edited": b"the sandbox's", "new": b"new", ".held.js": b"the sandbox's"}
    host = populate(rig.folder("workspace"), clone)
    populate(sandbox.root, theirs)
    with pytest.raises(CommandFailed, match="differ from the workspace's.*nothing was changed.*--adopt"):
        mount(mode="mirror", workspace=host)
    assert (contents(host), contents(sandbox.root)) == (clone, theirs)

    at = mount("--adopt", mode="mirror", workspace=host)
    assert contents(sandbox.root) == clone | theirs
    assert contents(host) == clone | theirs | {".held.js": b"the host's"}
    assert "hermitfs undo" in at.result.stderr and "only/here" in at.result.stderr
    for options in ([], ["--to", 0]):
        assert "nothing to undo" in rig.hermitfs("undo", at.path, *options, check=False).stderr
    rig.hermitfs("undo", at.path, "--", ".")
    assert contents(host) == clone | {"new": b"new"}
    assert contents(sandbox.root) == clone | theirs | {"edited": clone["edited"]}
    rig.hermitfs("redo", at.path)
    assert (host / "edited").read_bytes() == theirs["edited"]


def test_what_was_left_alone_can_be_adopted_later(rig, sandbox, mount, mirror):
    populate(sandbox.root, {"theirs/file": "theirs"})
    at = mirror({"ours": "ours"}, "--no-adopt")
    assert "--adopt brings it" in at.result.stderr
    at.unmount()
    at = mount("--adopt", mode="mirror", workspace=at.workspace)
    assert "nothing to undo" in rig.hermitfs("undo", at.path, check=False).stderr
    assert contents(at.workspace) == contents(sandbox.root) == {"ours": b"ours", "theirs/file": b"theirs"}


def test_a_remote_sandbox_becomes_a_mirror_with_both_sides_work(rig, sandbox, mount):
    host = populate(rig.folder("workspace"), {"theirs": "1", "ours": "1", "gone": "1"})
    at = mount(workspace=host)
    at.shell("printf 2 >theirs; rm gone")
    with pytest.raises(CommandFailed, match="unmount it before --adopt"):
        mount("--adopt", mode="mirror", workspace=host)
    at.unmount()
    populate(host, {"ours": "2"})
    with pytest.raises(CommandFailed, match="its mode is remote, not mirror.*--adopt"):
        mount(mode="mirror", workspace=host)
    mount("--adopt", mode="mirror", workspace=host).unmount()
    assert contents(host) == contents(sandbox.root) == {"theirs": b"2", "ours": b"2"}

    refusal = rig.hermitfs("mount", sandbox.source, at.path, *sandbox.options, check=False).stderr
    assert f"add --mode mirror --workspace {host}" in refusal and "recreate" not in refusal
    first = mount(mode="mirror", workspace=host)
    assert "mirrored already" not in first.result.stderr
    second = Mount(rig, BACKENDS["local"](rig), mode="mirror", workspace=host)
    assert f"mirrored already, to {sandbox.source} at {first.path}" in second.result.stderr
