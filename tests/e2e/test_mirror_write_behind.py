"""A mirror mount with --write-behind, which covers the paths that the sandbox stores."""

import concurrent.futures
import os
from pathlib import Path

import pytest

from rig import Mount, contents, kill, populate, wait_until

pytestmark = pytest.mark.backends("ssh")
FLAG = "--write-behind"


def state(at):
    return at.status()["write_behind"]


@pytest.fixture
def behind(mirror):
    """The sandbox has two ignored files, and the mount has seen them."""
    at = mirror({".gitignore": "*.o\nout/\n", "src/a.c": "a", "keep.c": "keep"}, FLAG)
    at.shell("mkdir out; printf old > out/old; printf old > src/old.o")

    def goes_ahead():
        """Not for a second after the sandbox has changed a folder."""
        before = at.link()["round_trips"]
        for name in ["out/old", "src/old.o", "out"]:
            os.utime(at / name)
        return at.link()["round_trips"] == before

    contents(at.path)
    wait_until(goes_ahead)
    at.exec("true")
    return at


@pytest.mark.plain_build
@pytest.mark.link(rtt_ms=20)
def test_git_and_packages_do_not_wait_for_each_file(rig, mount, sandbox):
    workspace = populate(rig.folder("workspace"), {f"src/d{i // 10}/f{i}.h": f"N {i}\n" for i in range(100)})
    rig.run("sh", "-ec", "git init -q; git add .; git commit -qm first", cwd=workspace)
    at = mount(FLAG, mode="mirror", workspace=workspace)

    def round_trips(script):
        before = at.link()["round_trips"]
        rig.run("sh", "-ec", script, cwd=at.path)
        return at.link()["round_trips"] - before

    # Without the flag, these take over 200, 300 and 100.
    assert round_trips("mkdir node_modules; cp -r src node_modules/package") <= 20
    at.sync()
    assert contents(sandbox.root / "node_modules/package") == contents(workspace / "src")
    assert round_trips("git ls-files | xargs sed -i s/N/M/; git commit -qm edit src") <= 100
    assert round_trips("rm -r node_modules") <= 20
    assert at.shell("git fsck --strict; git status --short; git log -1 --format=%s; ls").stdout == "edit\nsrc\n"
    assert not (workspace / "node_modules").exists()


@pytest.mark.concurrent
def test_both_sides_changes_show_at_once_and_outlive_the_daemon(rig, behind, sandbox):
    at = behind
    sandbox.relay.freeze()
    populate(at.path, {"src/a.o": "new", "out/deep/file": "new", "src/b.c": "b"})
    (at / "src/old.o").rename(at / "out/moved")
    (at / "out/old").unlink()
    crossing = contents(at.workspace)
    expected = crossing | {"src/a.o": b"new", "out/deep/file": b"new", "out/moved": b"old"}
    assert sorted(crossing) == [".gitignore", "keep.c", "src/a.c", "src/b.c"]
    assert contents(at.path) == expected and state(at)["outstanding"] > 0

    kill([at.status()["pid"]])
    sandbox.relay.cut()
    sandbox.relay.thaw()
    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path)
    assert "delivering" in at.result.stderr and state(at)["on"]
    assert contents(sandbox.root) == contents(at.path) == expected


def test_a_refused_change_fails_the_barriers_and_keeps_its_bytes(behind, sandbox):
    at = behind
    sandbox.relay.freeze()
    (sandbox.root / "out/old").write_text("the rival's")
    (at / "out/old").write_text("ours")
    sandbox.relay.thaw()
    ran = at.shell("touch ran", check=False)
    assert ran.returncode == 125 and "refused a change to out/old" in ran.stderr
    assert at.sync(check=False).returncode == 1
    assert contents(Path(state(at)["copies"])) == {"out/old": b"ours"}
    assert (sandbox.root / "out/old").read_text() == "the rival's" and not (sandbox.root / "ran").exists()
    assert at.unmount(check=False).returncode == 1


def test_a_file_leaves_the_workspace_only_once_the_sandbox_has_it(behind, sandbox):
    at = behind
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sandbox.relay.freeze()
        requests = at.link()["requests"]
        moved = pool.submit(os.rename, at / "keep.c", at / "out/keep.c")
        wait_until(lambda: at.link()["requests"] > requests)
        waiting = (at.workspace / "keep.c").exists(), state(at)["outstanding"]
        sandbox.relay.thaw()
        moved.result()
    assert waiting == (True, 0)
    assert (sandbox.root / "out/keep.c").read_text() == "keep" and not (at.workspace / "keep.c").exists()
