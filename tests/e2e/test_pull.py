"""`hermitfs pull`: an incremental copy of a remote-mode workspace."""

import os

import pytest

from rig import contents, populate

one_backend = pytest.mark.backends("ssh")


@pytest.fixture
def pull(rig, mount, sandbox):
    at = mount()

    def pulled(destination, *options, **more):
        return rig.hermitfs("pull", at.path, "--to", destination, *options, **more)

    pulled.at = at
    return pulled


def test_it_copies_only_what_is_new(rig, pull, sandbox):
    populate(pull.at.path, {"a": "a", "d/b": "b", "big": os.urandom(1 << 20)})
    copy = rig.folder("copies") / "copy"
    assert pull(copy, "--dry-run").stdout == "add a\nadd big\nadd d\nadd d/b\n"
    assert not copy.exists()
    assert pull(copy).stdout == "add a\nadd big\nadd d\nadd d/b\n"
    assert contents(copy) == contents(sandbox.root)

    pull.at.shell("echo more >> a; rm -r d")
    before, received = contents(copy), pull.at.link()["bytes_received"]
    assert pull(copy, "--dry-run").stdout == "update a\ndelete d\ndelete d/b\n"
    assert contents(copy) == before
    assert pull(copy).stdout == "update a\ndelete d\ndelete d/b\n"
    assert contents(copy) == contents(sandbox.root)
    assert pull(copy).stdout == ""
    assert pull.at.link()["bytes_received"] - received < 20_000


@one_backend
def test_it_replaces_only_what_it_put_there(rig, pull, sandbox):
    populate(sandbox.root, {"rival": "theirs", "alike": "alike", "edited": "1", "lost": "1", "shape/a": "a"})
    copy = populate(rig.folder("copy"), {"rival": "ours", "alike": "alike", "own": "own", "shape": "file"})
    first = pull(copy, check=False)
    assert first.returncode == 1 and "conflict: rival" in first.stderr and "conflict: shape" in first.stderr
    (copy / "shape").unlink()
    (copy / "lost").unlink()
    (copy / "edited").write_text("by the user")
    assert pull(copy).stdout == "add lost\nadd shape\nadd shape/a\n"

    pull.at.shell("rm alike; echo 2 > edited")
    assert pull(copy, check=False).returncode == 1
    found = contents(copy)
    copies = {name.partition(".")[0]: found.pop(name) for name in list(found) if ".conflict-" in name}
    assert copies == {"rival": b"theirs", "edited": b"2\n"}
    wanted = {"rival": "ours", "own": "own", "edited": "by the user", "lost": "1", "shape/a": "a"}
    assert found == {name: text.encode() for name, text in wanted.items()}
    assert sorted(contents(sandbox.root)) == ["edited", "lost", "rival", "shape/a"]


@one_backend
def test_a_merged_conflict_stays_merged(rig, pull, sandbox):
    populate(sandbox.root, {"file": "theirs"})
    copy = populate(rig.folder("copy"), {"file": "ours"})
    assert pull(copy, check=False).returncode == 1
    next(copy.glob("file.conflict-*")).unlink()
    (copy / "file").write_text("merged")
    assert pull(copy).stdout == ""

    pull.at.shell("echo newer > file")
    assert pull(copy, check=False).returncode == 1
    assert sorted(contents(copy).values()) == [b"merged", b"newer\n"]


@one_backend
def test_the_rules_and_the_guard_apply(rig, pull, sandbox):
    files = {f"src/f{n}": str(n) for n in range(30)}
    populate(sandbox.root, files | {".git/config": "x", ".env": "x", ".envrc": "x", "build/out": "x"})
    (sandbox.root / "escape").symlink_to("/etc")
    copy = populate(rig.folder("copy"), {".hermitignore": "build/\n"})
    told = pull(copy).stderr
    assert sorted(os.listdir(copy)) == [".hermitignore", "src"]
    assert all(f" {name}" in told for name in (".git", ".env", ".envrc", "build", "escape"))

    pull.at.shell("rm -r src")
    held = pull(copy, check=False)
    assert held.returncode == 1 and "--accept-deletes" in held.stderr and len(contents(copy)) == 31
    pull(copy, "--accept-deletes")
    assert os.listdir(copy) == [".hermitignore"]


@one_backend
def test_bad_destinations(rig, pull, sandbox):
    populate(sandbox.root, {"file": "x"})
    (plain := rig.folder("plain") / "file").touch()
    for destination, why in [
        (rig.home, "home folder"),
        ("/", "holds the mount"),
        (rig.root, "holds the mount"),
        (pull.at / "inside", "in a mount"),
        (sandbox.root / "inside", "one lies in the other"),
        (rig.state / "inside", "own folder"),
        (plain, "Not a directory"),
        (rig.root / "no/parent", "No such file"),
    ]:
        refused = pull(destination, check=False)
        assert refused.returncode == 1 and why in refused.stderr, destination
    assert os.listdir(sandbox.root) == ["file"]


@one_backend
def test_sync_and_undo_in_remote_mode(rig, pull):
    assert pull.at.sync().stderr == ""
    assert "nothing to undo" in rig.hermitfs("undo", pull.at.path, check=False).stderr
