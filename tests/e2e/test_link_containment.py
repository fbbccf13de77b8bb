"""No symlink that a sandbox makes leads the host to a file outside the workspace."""

import contextlib
import os
import subprocess

import pytest

from rig import contents, populate

pytestmark = pytest.mark.backends("local", "ssh")
SECRET = "the host's own"


@pytest.fixture
def at(rig, mount, mode):
    """A mount with a canary beside it, and beside its workspace: `../canary` from the root of either."""
    (rig.root / "canary").write_text(SECRET)
    return mount(mode=mode)


def assert_contained(rig, at):
    """Follows every path, by the kernel and by realpath, on the mount and in a mirror's workspace."""
    for root in filter(None, (at.path, at.workspace)):
        for folder, folders, files in os.walk(root):
            for name in folders + files:
                for path in (os.path.join(folder, name), os.path.join(folder, name, "canary")):
                    assert SECRET not in rig.run("cat", path, check=False).stdout, path
                    resolved = rig.run("realpath", "-e", path, check=False).stdout
                    assert not resolved or resolved.startswith(str(root)), path


def test_absolute_climbing_and_chained_links(rig, at):
    at.shell(
        f"""mkdir -p a/b
        ln -s {rig.root}/canary absolute; ln -s {rig.root} absolute-folder; ln -s / top
        ln -s ../canary climbing; ln -s ../../.. a/b/climbing; ln -s a/../../canary through
        ln -s ../.. a/b/root; ln -s a/b/root/.. chained; ln -s chained/canary twice
        ln -s . here; ln -s here/../canary dotted; ln -s "$PWD/../canary" prefixed"""
    )
    assert os.readlink(at / "a/b/root") == "../.."
    assert_contained(rig, at)


def test_a_link_with_hard_links_at_two_depths(rig, at):
    at.shell("mkdir a; echo inside > canary; ln -s ../canary a/link")
    assert (at / "a/link").read_text() == "inside\n"
    at.shell("ln -P a/link link")
    for _ in range(2):
        assert (at / "a/link").read_text() == "inside\n"
        assert_contained(rig, at)


def test_a_harmless_link_whose_folder_the_sandbox_moves(rig, at):
    at.shell("mkdir -p a/b; echo inside > canary; ln -s ../../canary a/b/link")
    assert (at / "a/b/link").read_text() == "inside\n"
    at.shell("mv a/b b")
    assert_contained(rig, at)


@pytest.mark.parametrize("mover", ["host", "sandbox"])
def test_a_harmless_link_whose_folder_moves_under_a_process(rig, at, mover):
    at.shell("mkdir -p a/b; echo inside > canary; ln -s ../../canary a/b/link")
    script = 'cat link; read -r _; cat link; cat "$(realpath link)"; cat ../b/link'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    sitter = rig.start("sh", "-c", script, cwd=at / "a/b", text=True, **pipes)
    assert sitter.stdout.readline() == "inside\n"
    if mover == "host":
        with contextlib.suppress(PermissionError):
            (at / "a/b").rename(at / "b")
    else:
        at.shell("mv a/b b")
    with contextlib.suppress(OSError):  # so that the kernel learns of the new name
        assert (at / "b/link").read_text() != SECRET
    assert SECRET not in sitter.communicate("\n")[0]


def test_links_that_stay_inside_work(at):
    at.shell(
        """mkdir -p node_modules/.bin node_modules/pkg; echo tool > node_modules/pkg/x
        ln -s ../pkg/x node_modules/.bin/x; ln -s "$PWD/node_modules/pkg" absolute"""
    )
    assert (at / "node_modules/.bin/x").read_text() == "tool\n"
    assert os.readlink(at / "absolute") == "node_modules/pkg"


def test_the_seed_follows_no_link(rig, mount, sandbox):
    outside = populate(rig.folder("outside"), {"canary": SECRET})
    workspace = rig.folder("workspace")
    (workspace / "folder").symlink_to(outside)
    (workspace / "file").symlink_to(outside / "canary")
    mount(workspace=workspace)
    assert (sandbox.root / "folder").is_symlink()
    assert (sandbox.root / "file").is_symlink()


@pytest.mark.backends("local")
def test_what_a_held_name_links_to_is_held_too(rig, mount):
    workspace = populate(rig.folder(), {"env.sh": "host", "editor/notes": "host"})
    (workspace / ".envrc").symlink_to("env.sh")
    at = mount(mode="mirror", workspace=workspace)
    (workspace / ".vscode").symlink_to("editor")
    (workspace / ".mcp.json").symlink_to("not-there-yet")
    at.shell("for name in env.sh editor/notes editor/tasks.json not-there-yet; do printf sandbox > $name; done")
    assert contents(workspace) == {"env.sh": b"host", "editor/notes": b"sandbox"}
    assert {held["path"] for held in at.status()["sync"]["held"]} == {"env.sh", "editor/tasks.json", "not-there-yet"}
