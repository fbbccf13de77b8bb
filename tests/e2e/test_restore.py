"""A history outlives its sandbox, and another sandbox starts from it."""

import json
import os
import random
import shutil
import time

import pytest

from rig import BACKENDS, CommandFailed, Mount, contents, kill, populate, wait_until
from rig.registry import listed

PROJECT = {"kept": "kept\n", "edited": "one\n", "pulled": "one\n", "gone": "gone\n", "a/b": "b\n", "a.txt": "a\n"}
WORK = "echo two >edited; rm gone; echo new >a/new; chmod +x a/new; ln -s ../kept a/link; echo held >.held.js"
on_ssh = pytest.mark.backends("ssh")


def histories(rig):
    return json.loads(rig.hermitfs("list", "--json").stdout)["histories"]


def unpulled(rig, folder, *options):
    return sorted(rig.hermitfs("diff", folder, "--name-status", *options).stdout.splitlines())


def project(rig):
    return populate(rig.folder("workspace"), PROJECT)


def lose_machine(sandbox):
    if sandbox.backend == "crabbox":
        with sandbox.provider.lease() as lease:
            lease["expires"] = time.time() - 1
    else:
        if sandbox.backend == "openshell":
            sandbox.provider.set(sandbox=None)
        shutil.rmtree(sandbox.root)


def test_a_fork_on_any_backend_has_exactly_the_unpulled_work(rig, sandbox, mount):
    host = project(rig)
    old = Mount(rig, BACKENDS["local"](rig), workspace=host)
    old.shell("echo two >pulled")
    rig.hermitfs("pull", old.path)
    populate(host, {"pulled": "three\n", "kept": "the host's\n"})
    old.shell(WORK + "; mkdir node_modules; touch node_modules/x; truncate -s 9M holes; echo end >>holes")

    new = mount("--restore", old.sandbox.source)
    assert f"restored {old.sandbox.source} as it was at step 3" in new.result.stderr
    assert "each side keeps its own: node_modules" in new.result.stderr
    files = contents(old.sandbox.root)
    del files["node_modules/x"]
    assert contents(sandbox.root) == files
    assert os.readlink(sandbox.root / "a/link") == "../kept" and os.access(sandbox.root / "a/new", os.X_OK)
    assert unpulled(rig, new.path) == ["A\ta/link", "A\ta/new", "A\tholes", "D\tgone", "M\tedited"]

    new.shell("echo fork >a/b")
    rig.hermitfs("pull", new.path)
    del files[".held.js"]
    assert contents(host) == files | {"pulled": b"three\n", "kept": b"the host's\n", "a/b": b"fork\n"}
    assert (old / "a/b").read_text() == "b\n"
    assert "echo two >edited" in rig.hermitfs("log", new.path).stdout


@on_ssh
@pytest.mark.parametrize("old_mode", ["remote", "mirror"])
def test_a_restore_works_from_either_mode_to_either(rig, sandbox, mount, old_mode, mode):
    host = project(rig)
    old = Mount(rig, BACKENDS["local"](rig), mode=old_mode, workspace=host)
    old.shell(WORK)
    old.unmount()
    rig.hermitfs("recreate", old.sandbox.source, "--discard")
    populate(host, {"kept": "the host's\n"})
    (host / "a.txt").unlink()

    new = mount("--restore", old.sandbox.source, mode=mode, workspace=host)
    new.shell("echo later >later")
    if mode == "remote":
        rig.hermitfs("pull", new.path)
        rig.hermitfs("push", new.path)
    both = {"kept": b"the host's\n", "edited": b"two\n", "pulled": b"one\n", "a/b": b"b\n", "a/new": b"new\n"}
    assert contents(host) == both | {"later": b"later\n"}
    assert contents(sandbox.root) == contents(host) | {".held.js": b"held\n"}
    rig.hermitfs("pull", new.path, "--", ".held.js")
    assert (host / ".held.js").read_text() == "held\n"


@on_ssh
def test_a_restore_overwrites_nothing_and_can_be_repeated(rig, sandbox, mount):
    old = Mount(rig, BACKENDS["local"](rig), workspace=project(rig))
    large = random.Random(1).randbytes(2 << 20)
    (old / "large").write_bytes(large)
    old.unmount()
    with pytest.raises(CommandFailed, match="no history of local://typo.*hermitfs list"):
        mount("--restore", "local://typo")
    populate(sandbox.root, {"theirs": "theirs"})
    with pytest.raises(CommandFailed, match="holds files already"):
        mount("--restore", old.sandbox.source)
    assert contents(sandbox.root) == {"theirs": b"theirs"} and len(listed(rig)) == 1

    (sandbox.root / "theirs").unlink()
    sandbox.relay.cut_after(1 << 20)
    with pytest.raises(CommandFailed, match="finish the restore"):
        mount("--restore", old.sandbox.source)
    assert contents(sandbox.root) == {}
    new = mount("--restore", old.sandbox.source)
    assert contents(sandbox.root) == contents(old.sandbox.root)
    new.shell("echo mine >large")
    new.unmount()
    assert "was restored from" in mount("--restore", old.sandbox.source).result.stderr
    assert (sandbox.root / "large").read_text() == "mine\n"


@on_ssh
def test_what_is_not_restored_is_named_and_is_no_deletion(rig, sandbox, mount):
    host = project(rig)
    old = Mount(rig, BACKENDS["local"](rig), "--undo-quota", "1", workspace=host)
    old.shell("head -c 2M /dev/urandom >edited; cp edited huge")
    old.unmount(check=False)
    populate(host, {".hermitignore": "kept\n"})

    new = mount("--restore", old.sandbox.source)
    assert "has not kept their content: edited, huge" in new.result.stderr
    assert not (sandbox.root / "kept").exists() and (sandbox.root / "edited").read_text() == "one\n"
    (host / ".hermitignore").unlink()
    rig.hermitfs("pull", new.path)
    assert contents(host) == {name: text.encode() for name, text in PROJECT.items()}


@on_ssh
def test_what_a_mirror_left_alone_is_restored_and_is_no_deletion(rig, sandbox, mount, mode):
    host, theirs = project(rig), {"theirs/file": b"theirs\n", "empty": b""}
    populate(sandbox.root, theirs)
    old = mount("--no-adopt", mode="mirror", workspace=host)
    old.shell("echo more >theirs/more")
    old.unmount()
    before = contents(host)

    new = Mount(rig, BACKENDS["local"](rig), "--restore", sandbox.source, mode=mode, workspace=host)
    rig.hermitfs("push" if mode == "remote" else "sync", new.path)
    assert contents(new.sandbox.root) == before | theirs | {"theirs/more": b"more\n"}
    assert contents(host) == before


@pytest.mark.backends("openshell")
def test_a_restored_mirror_leaves_its_image_s_files_alone(rig, sandbox, mount):
    host = project(rig)
    old = Mount(rig, BACKENDS["local"](rig), workspace=host)
    old.shell("echo two >edited")
    old.unmount()
    wanted = contents(old.sandbox.root)
    sandbox.provider.set(image={"image/readme": "the image's"})

    mount("--restore", old.sandbox.source, mode="mirror", workspace=host)
    assert contents(host) == wanted
    assert contents(sandbox.root).items() >= (wanted | {"image/readme": b"the image's"}).items()


def test_a_lost_sandbox_is_followed_by_a_restored_one(rig, sandbox, mount, mode):
    host = project(rig)
    at = mount(mode=mode, workspace=host)
    at.shell(WORK)
    at.sync()
    files = contents(sandbox.root)
    kill([at.status()["pid"]])
    lose_machine(sandbox)

    at = mount(mode=mode, workspace=host, at=at.path)
    assert f"restored {sandbox.source} as it was at step 1" in at.result.stderr
    assert contents(sandbox.root) == files
    rig.hermitfs("pull", at.path, "--", ".", ".held.js")
    assert contents(host) == files


@pytest.mark.backends("ssh", "crabbox")
def test_a_fork_that_is_lost_goes_on_from_its_own_work(rig, sandbox, mount):
    old = Mount(rig, BACKENDS["local"](rig), workspace=project(rig))
    old.unmount()
    line = ("-o", f"restore={old.sandbox.source}")
    at = mount(*line)
    at.shell("echo later >later")
    at.unmount()
    lose_machine(sandbox)
    if sandbox.backend == "ssh":
        refused = rig.hermitfs("mount", sandbox.source, at.path, *sandbox.options, check=False)
        assert f"give --workspace {old.workspace}" in refused.stderr
    for _ in range(2):
        at = mount(*line, workspace=old.workspace)
        assert (at / "later").read_text() == "later\n"
        at.unmount()


@on_ssh
def test_a_moved_file_that_was_not_kept_is_no_deletion(rig, sandbox, mount):
    files = {name: random.Random(name).randbytes(1_500_000) for name in ("same", "d/changed")}
    host = populate(rig.folder("workspace"), files)
    old = Mount(rig, BACKENDS["local"](rig), "--undo-quota", "1", workspace=host)
    old.shell("mv same moved; mv d e; echo more >>e/changed")
    assert "e/changed" in old.unmount(check=False).stderr

    new = mount("--restore", old.sandbox.source)
    assert "the workspace keeps them: d/changed" in new.result.stderr
    rig.hermitfs("pull", new.path)
    assert contents(host) == {"moved": files["same"], "d/changed": files["d/changed"]}


@pytest.mark.backends("crabbox")
def test_only_recreate_starts_afresh_after_a_pruned_lease(rig, sandbox, mount):
    host = project(rig)
    sandbox.provider.set(grace=3600)
    at = mount("--ttl", "1s", workspace=host)
    at.shell(WORK)
    at.unmount()
    sandbox.provider.set(grace=0)
    wait_until(lambda: "it has expired" in rig.hermitfs("prune").stdout)
    assert [history["restored_by_next_mount"] for history in histories(rig)] == [True]
    assert "starts afresh" in rig.hermitfs("recreate", sandbox.source).stdout
    assert (mount(workspace=host) / "edited").read_text() == "one\n"


@pytest.mark.backends("local")
def test_a_history_is_kept_for_thirty_days(rig, sandbox, mount):
    host = project(rig)
    at = mount(workspace=host)
    at.shell("echo two >edited")
    at.unmount()
    said = rig.hermitfs("recreate", sandbox.source).stdout
    (kept,) = histories(rig)
    assert f"--restore {kept['id']}" in said and kept["id"] in rig.hermitfs("list").stdout
    assert (kept["source"], kept["step"], kept["workspace"]) == (sandbox.source, 1, str(host))
    assert "echo two" in rig.hermitfs("log", host).stdout and unpulled(rig, host) == ["M\tedited"]

    assert (mount(workspace=host) / "edited").read_text() == "one\n"
    assert unpulled(rig, host) == [] and unpulled(rig, "/", "--source", kept["id"]) == ["M\tedited"]
    assert (Mount(rig, BACKENDS["local"](rig), "--restore", kept["id"]) / "edited").read_text() == "two\n"

    (ending,) = rig.state.glob("saved/*.history/source")
    for days, left in ((29, 1), (31, 0)):
        os.utime(ending, 2 * (time.time() - days * 86400,))
        assert ("Would prune the history" in rig.hermitfs("prune", "--dry-run").stdout) == (not left)
        assert len(histories(rig)) == 1
        rig.hermitfs("prune")
        assert len(histories(rig)) == left
    assert list(rig.state.glob("saved/*.history")) == []


@on_ssh
def test_a_restored_sandbox_has_the_commits(rig, sandbox, mount, mode):
    host = project(rig)
    identity = "git config user.name Me; git config user.email me@example.org"
    rig.run("sh", "-ec", f"git init -qb main; {identity}; git add .; git commit -qm first", cwd=host)
    old = Mount(rig, BACKENDS["local"](rig), mode=mode, workspace=host)
    old.shell("git switch -qc work; echo two >edited; git commit -qam second; echo three >pulled")
    if mode == "mirror":
        old.unmount()
        rig.hermitfs("recreate", old.sandbox.source)
    new = mount("--restore", old.sandbox.source, mode=mode, workspace=host)
    assert new.shell("git branch --show-current; git log --format=%s; git status --short").stdout.splitlines() == [
        "work",
        "second",
        "first",
        " M pulled",
    ]
