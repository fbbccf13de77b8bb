"""A restore brings all the work, however the sandbox began, behaved and ended."""

import json
import shutil

import pytest

from rig import BACKENDS, Mount, contents, populate

pytestmark = pytest.mark.backends("ssh")

PROJECT = {"readme": "one\n", "src/a.ts": "a\n", "src/deep/b.ts": "b\n", "gone": "gone\n", ".gitignore": "dist\n"}
IDENTITY = "git config user.name Me; git config user.email me@example.org"
INIT = f"git init -qb main; {IDENTITY}; git add .; git commit -qm first"


def repository(rig):
    host = populate(rig.folder("workspace"), PROJECT)
    rig.run("sh", "-ec", INIT, cwd=host)
    return host


def files_in(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".git/")}


def lose(at):
    """Returns the files that the sandbox had."""
    at.unmount()
    files = files_in(at.sandbox.root)
    shutil.rmtree(at.sandbox.root)
    return files


def test_tracked_files_are_recorded_whatever_the_sandbox_ignores(rig, sandbox, mount, mode):
    host = repository(rig)
    at = mount(mode=mode, workspace=host)
    at.shell("printf 'src\\nread*\\n' >>.gitignore; echo two >>src/deep/b.ts; echo two >>readme; echo x >src/own")
    at.sync()
    changed = rig.hermitfs("diff", at.path, "--step", "1", "--name-status").stdout
    assert "M\tsrc/deep/b.ts" in changed and "M\treadme" in changed and "src/own" not in changed
    at.unmount()
    at = mount(mode=mode, workspace=host)
    at.shell("echo three >>src/a.ts")
    files = lose(at)

    at = mount(mode=mode, workspace=host)
    assert "each side keeps its own: src/own" in at.result.stderr
    del files["src/own"]
    assert files_in(sandbox.root) == files
    rig.hermitfs("pull", at.path)
    assert files_in(host) == files


def test_what_the_sandbox_ignores_later_is_restored_but_not_pulled(rig, sandbox, mount):
    host = populate(rig.folder("workspace"), PROJECT)
    at = mount(workspace=host)
    at.shell("echo 1 >report; mkdir out; echo 1 >out/x")
    at.sync()
    at.shell(
        "printf 'report\\nout\\nbuild\\n' >>.gitignore; echo 2 | tee report out/x out/y; mkdir build; touch build/o"
    )
    files = lose(at)

    at = mount(workspace=host)
    assert "may lack their latest changes: out, report" in at.result.stderr
    assert "each side keeps its own: build" in at.result.stderr
    del files["build/o"]
    assert files_in(sandbox.root) == files
    rig.hermitfs("pull", at.path)
    assert sorted(files_in(host)) == sorted(PROJECT)


@pytest.mark.parametrize("workspace", ["clone", "empty"])
def test_an_adopted_repository_is_restored_and_forked(rig, sandbox, mount, workspace):
    origin = repository(rig)
    rig.run("git", "clone", "-q", origin, sandbox.root)
    rig.run("sh", "-ec", f"{IDENTITY}; git commit -q --allow-empty -m second; git branch side", cwd=sandbox.root)
    host = origin if workspace == "clone" else rig.folder("empty")
    at = mount("--adopt", mode="mirror", workspace=host)
    at.shell("echo two >readme; git commit -qam third")
    show = "git log --format=%s; git log -1 --format=%s side; git branch --show-current; git status --short"
    expected = ["third", "second", "first", "second", "main"]
    fork = Mount(rig, BACKENDS["local"](rig), "--restore", sandbox.source)
    assert fork.shell(show).stdout.splitlines() == expected

    at.shell("git commit -q --allow-empty -m fourth")
    lose(at)
    assert mount(mode="mirror", workspace=host).shell(show).stdout.splitlines() == ["fourth", *expected]


@pytest.mark.backends("ssh", "crabbox")
def test_a_repository_that_the_sandbox_made_outlives_it(rig, sandbox, mount):
    host = populate(rig.folder("workspace"), PROJECT)
    at = mount(workspace=host)
    at.shell(INIT)
    at.unmount()
    said = rig.hermitfs("recreate", sandbox.source).stderr
    (saved,) = json.loads(rig.hermitfs("list", "--json").stdout)["saved_commits"]
    assert saved["path"] in said and saved["path"] in rig.hermitfs("list").stdout
    at = mount("--restore", sandbox.source)
    assert at.shell("git log --format=%s; git status --short").stdout == "first\n"

    at.unmount()
    for copy in rig.state.glob("sandboxes/*/git"):
        shutil.rmtree(copy)
    fork = Mount(rig, BACKENDS["local"](rig), "--restore", sandbox.source)
    assert "its git repository is not restored" in fork.result.stderr


def test_an_ignored_file_that_was_committed_is_restored(rig, sandbox, mount, mode):
    host = repository(rig)
    at = mount(mode=mode, workspace=host)
    at.shell("mkdir dist; echo built >dist/f.js; git add -f dist; git commit -qm built")
    lose(at)

    at = mount(mode=mode, workspace=host)
    assert at.shell("cat dist/f.js; git ls-files -t dist").stdout == "built\nH dist/f.js\n"
    assert not (host / "dist").exists()
    rig.hermitfs("pull", at.path, "--commits", "--", "dist")
    assert (host / "dist/f.js").read_text() == "built\n"
    assert rig.run("git", "status", "--short", cwd=host).stdout == ""


def test_a_fresh_clone_in_the_workspace_s_place_gets_the_work(rig, sandbox, mount, mode):
    origin = repository(rig)
    host = rig.folder("clones") / "project"
    rig.run("git", "clone", "-q", origin, host)
    at = mount(mode=mode, workspace=host)
    at.shell("echo two >>readme; echo new >notes")
    rig.hermitfs("pull", at.path)
    files = lose(at)
    host.rename(host.with_name("old"))
    rig.run("git", "clone", "-q", origin, host)

    at = mount(mode=mode, workspace=host)
    rig.hermitfs("pull", at.path)
    assert files_in(host) == files_in(sandbox.root) == files


def test_the_removal_of_the_root_is_not_taken_for_work(rig, sandbox, mount, mode):
    host = populate(rig.folder("workspace"), PROJECT)
    at = mount(mode=mode, workspace=host)
    at.shell("echo two >>readme; mkdir new; echo new >new/notes; echo a >.held.js; echo b >.other.js; rm gone")
    at.sync()
    files = contents(sandbox.root)
    rig.run("rm", "-r", "new", "readme", ".held.js", cwd=sandbox.root)
    at.sync()
    shutil.rmtree(sandbox.root)
    rig.hermitfs("sync", at.path, check=False)
    at.unmount(check=False)

    at = mount(mode=mode, workspace=host)
    assert contents(sandbox.root) == files
    assert "the removal of the sandbox's folder" in rig.hermitfs("log", at.path).stdout
    assert not (host / ".held.js").exists()
    rig.hermitfs("pull", at.path, "--", ".", ".held.js", ".other.js")
    assert contents(host) == files


def test_a_project_that_came_from_the_sandbox_is_guarded(rig, sandbox, mount, mode):
    populate(sandbox.root, PROJECT)
    host = rig.folder("workspace")
    at = mount(*["--adopt"] * (mode == "mirror"), mode=mode, workspace=host)
    rig.hermitfs("pull", at.path)
    files = contents(host)
    assert sorted(files) == sorted(PROJECT)

    said = at.shell("rm -r *").stderr + rig.hermitfs("pull", at.path, check=False).stderr
    assert "most of the workspace" in said and contents(host) == files
    rig.hermitfs("undo", at.path)
    assert contents(sandbox.root) == files
