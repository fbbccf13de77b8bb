"""Mirror mode: a wipe is held, and what came down can be taken back."""

import os

import pytest

from rig import Mount, contents, populate, wait_until
from rig.mirroring import numbered, paths, start

pytestmark = pytest.mark.backends("ssh")


def test_a_slow_wipe_is_held(mirror, sandbox):
    files = numbered(40)
    at = mirror(files)
    done = at.shell("for n in $(seq 2 39); do rm src/f$n; sleep 0.02; done")
    assert "--accept-deletes" in done.stderr
    assert len(contents(at.workspace)) == 40 and len(paths(at, "held")) == 38
    assert at.sync(check=False).returncode == 1
    populate(at.workspace, numbered(100, "more"))
    assert at.unmount(check=False).returncode == 1

    at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert len(contents(at.workspace)) == 140
    at.sync("--accept-deletes")
    assert contents(at.workspace) == contents(sandbox.root) and len(contents(at.workspace)) == 102
    assert paths(at, "held") == []
    at.rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == contents(sandbox.root) and len(contents(at.workspace)) == 140


def test_a_wipe_in_slices_adds_up_over_commands_and_mounts(mirror, sandbox):
    at = mirror(numbered(60))
    for first in range(0, 60, 15):
        at.shell(f"for n in $(seq {first} {first + 14}); do rm src/f$n; done")
        at.unmount(check=False)
        at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert len(contents(at.workspace)) == 30


@pytest.mark.parametrize("way_back", [["sync", "--accept-deletes"], ["undo"]], ids=["accepted", "undone"])
def test_the_count_starts_again(mirror, way_back):
    at = mirror(numbered(18, "a") | numbered(18, "b") | numbered(10, "c"))
    at.shell("rm -r a")
    at.rig.hermitfs(*way_back, at.path)
    assert at.shell("rm -r b").stderr == "" and not (at.workspace / "b").exists()


# The link is made outside the workspace, since sync could meet the temporary name of `ln -sf` and count that too.
@pytest.mark.parametrize(
    "ruin", [": > $f", "rm $f; mkdir $f; echo x > $f/x", "ln -s gone ../link; mv ../link $f", "mv $f node_modules"]
)
def test_every_way_to_lose_the_content_is_held(mirror, sandbox, ruin):
    at = mirror(numbered(30) | {"README": "text", ".hermitignore": "!node_modules"})
    before = contents(at.workspace / "src")
    for script in (f"mkdir node_modules; for f in src/*; do {ruin}; sleep 0.01; done", "true"):
        assert "held: the sandbox deleted or emptied 30 files" in at.shell(script).stderr
    assert contents(at.workspace / "src") == before
    at.sync("--accept-deletes")
    assert contents(at.workspace) == contents(sandbox.root)


def test_the_undo_that_a_later_command_advises_keeps_that_command_s_work(mirror, sandbox):
    at = mirror(numbered(30))
    wanted = contents(at.workspace) | {"result": b"work\n"}
    at.shell("rm -r src")
    assert "hermitfs undo" in at.shell("echo work > result").stderr
    at.rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == contents(sandbox.root) == wanted


def test_undo_fills_held_emptied_files_again(mirror, sandbox):
    at = mirror(numbered(30))
    before = contents(at.workspace)
    at.shell("for f in src/*; do : > $f; done")
    at.rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == contents(sandbox.root) == before


def test_all_of_a_small_project_is_held(mirror):
    at = mirror({"main.py": "main", "util.py": "util", "README": "text", ".gitignore": "*.pyc"})
    assert at.shell("rm README").stderr == ""
    assert "--accept-deletes" in at.shell("rm -r *").stderr
    assert sorted(os.listdir(at.workspace)) == [".gitignore", "main.py", "util.py"]


@pytest.mark.parametrize("folder", ["node_modules/p", "env"])
def test_dependencies_are_in_neither_sum(mirror, folder):
    files = numbered(25) | numbered(200, folder) | {"env/pyvenv.cfg": "home = /usr/bin", "README": "text"}
    at = mirror(files | {".hermitignore": "!node_modules\n!env\n!src"})
    assert "--accept-deletes" in at.shell("touch src/pyvenv.cfg; rm src/f*").stderr
    at.rig.hermitfs("undo", at.path)
    told = at.shell(f"rm {folder}/f*").stderr
    assert told == "hermitfs: 200 files were deleted or emptied on the host; `hermitfs undo` gives them back\n"


@pytest.mark.parametrize("name", ["a", "gone"])
def test_undo_refuses_a_file(mirror, name):
    at = mirror({"a": "old", "gone": "old"})
    at.shell("echo new > a; rm gone")
    refused = at.rig.hermitfs("undo", at / name, check=False)
    assert refused.returncode == 2 and f" -- {name}" in refused.stderr
    assert contents(at.workspace) == {"a": b"new\n"}


def test_undo_gives_a_folder_and_a_link_their_owners_back(mirror):
    at = mirror({"d/file": "x", "other": "x"})
    (at.workspace / "d/link").symlink_to("file")
    for name in ("d", "d/file", "d/link"):
        os.lchown(at.workspace / name, 33, 44)
    at.shell("rm -r d")
    at.rig.hermitfs("undo", at.path)
    assert {
        (facts.st_uid, facts.st_gid) for facts in (os.lstat(at.workspace / name) for name in ("d", "d/file", "d/link"))
    } == {(33, 44)}


def test_undo_skips_a_hold_that_was_accepted(mirror):
    at = mirror(numbered(30))
    before = contents(at.workspace)
    at.shell("echo new > new")
    at.shell("rm -r src")
    at.sync("--accept-deletes")
    for _ in range(2):
        at.rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == before


def test_undo_gives_held_files_back_to_the_sandbox(mirror, sandbox):
    at = mirror(numbered(30))
    at.shell("echo kept > earlier")
    at.shell("rm -r src")
    at.rig.hermitfs("undo", at.path)
    assert contents(sandbox.root) == contents(at.workspace) and len(contents(at.workspace)) == 31
    at.sync()


def test_tidying_up_and_moving_need_no_consent(mirror):
    at = mirror(numbered(30))
    at.shell("mkdir scratch; for n in $(seq 200); do echo $n > scratch/m$n; done")
    assert "held" not in at.shell("rm -r scratch; mv src lib").stderr
    assert contents(at.workspace) == {name: text.encode() for name, text in numbered(30, "lib").items()}
    assert "held" in at.shell("rm -r lib").stderr


def test_undo_covers_a_whole_command_and_repeats(mirror, sandbox):
    at = mirror({"edited": "0", "deleted/file": "x", "shape": "file", "newer": "0"})
    (at.workspace / "link").symlink_to("edited")
    original = contents(at.workspace)
    at.shell("echo 1 > edited")
    after_first = contents(at.workspace)
    command = start(
        at,
        "echo 2 > edited; echo 2 > newer; until [ -e go ]; do sleep 0.05; done; echo 3 > edited; rm -r deleted shape;"
        "mkdir shape; echo new > shape/new; ln -sf newer link",
    )
    wait_until(lambda: contents(at.workspace).get("newer") == b"2\n")
    at.shell("touch go")
    assert command.wait(30) == 0
    at.shell("true")
    (at / "newer").write_text("the host's")

    told = at.rig.hermitfs("undo", at.path, check=False)
    assert contents(at.workspace) == contents(sandbox.root) == after_first | {"newer": b"the host's"}
    assert os.readlink(at.workspace / "link") == "edited"
    assert told.returncode == 1 and f"undo {at.path} --step" in told.stderr and "newer" in told.stderr

    at.unmount()
    at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    at.rig.hermitfs("undo", at.path)
    assert contents(at.workspace) == original | {"newer": b"the host's"}
    assert "nothing to undo" in at.rig.hermitfs("undo", at.path, check=False).stderr


def test_the_host_s_own_version_stays_and_what_cannot_be_kept_is_held(mirror):
    at = mirror({"a": os.urandom(600_000), "b": os.urandom(600_000), "big": os.urandom(2_000_000)}, "--undo-quota", 1)
    at.shell("echo new > a")
    assert "--undo-quota" in at.shell("echo new | tee b big").stderr
    assert paths(at, "held") == ["b", "big"] and (at.workspace / "big").stat().st_size == 2_000_000
    assert at.sync(check=False).returncode == 1
    at.rig.hermitfs("undo", at.path, "--", "a", check=False)
    assert (at.workspace / "a").stat().st_size == 600_000
