"""The first copy of --workspace: whole or not at all, and without what stays home."""

import os
import random
import signal
import subprocess

import pytest

from rig import CommandFailed, contents, is_mounted, kill, populate, wait_until

SIZE = 6 << 20


@pytest.fixture
def workspace(rig):
    """Incompressible, so that bytes on the wire measure how far a seed has come."""
    noise = random.Random(1)
    return populate(rig.folder("workspace"), {f"d{n % 7}/f{n}": noise.randbytes(SIZE // 96) for n in range(96)})


def stages(sandbox):
    return [*sandbox.root.parent.glob(".hermitfs-seed-*"), *sandbox.root.glob(".hermitfs-seed-*")]


def start_seed(rig, sandbox, workspace, at):
    argv = ["mount", sandbox.source, at, *sandbox.options, "--mode", "remote", "--workspace", workspace]
    return rig.start(rig.binary, *argv, stderr=subprocess.PIPE, text=True)


def test_what_stays_home_is_named_with_the_line_that_allows_it(rig, mount, sandbox):
    crossing = {
        "a.c": "code",
        ".env.example": "KEY=",
        "hooks/x": "hook",
        ".hermitignore": "\ufeff*.O\r\n\r\n!.netrc\r\n",
    }
    crossing[".netrc"] = "allowed"
    staying = dict.fromkeys([".env", "sub/.ENV.local", ".git/HEAD", "sub/.ssh/key", "a.o"], "stays")
    workspace = populate(rig.folder("workspace"), crossing | staying)
    at = mount(workspace=workspace)
    there = contents(sandbox.root)
    assert {name: there.get(name) for name in crossing} == {name: text.encode() for name, text in crossing.items()}
    assert b"stays" not in there.values()
    at.unmount()
    later_status = rig.hermitfs("status", mount().path).stdout
    (told,) = (line for line in at.result.stderr.splitlines() if "left on the host" in line)
    assert ".env, a.o, sub/.ENV.local, sub/.ssh: " in told and "`!/.env`" in told and "hermitfs push" in told
    for line in ("!/.env", "!sub/.ENV.local", "!sub/.ssh", "!/a.o"):
        assert later_status.count(line) == 1


def test_a_workspace_is_seeded_only_once(rig, mount):
    workspace = populate(rig.folder("workspace"), {"a": "first"})
    at = mount(workspace=workspace)
    (at / "a").write_text("work")
    at.unmount()
    (workspace / "b").write_text("later")
    at = mount(workspace=workspace)
    assert (at / "a").read_text() == "work"
    assert not (at / "b").exists()


@pytest.mark.backends("ssh")
@pytest.mark.link(mbit=100)
@pytest.mark.parametrize("percent", [0, 50, 99])
def test_a_cut_seed_is_never_adopted_and_the_retry_is_exact(rig, mount, sandbox, workspace, percent):
    at = rig.folder("mnt")
    seeding = start_seed(rig, sandbox, workspace, at)
    wait_until(lambda: stages(sandbox))
    sandbox.relay.freeze()
    stored = sum(map(len, contents(stages(sandbox)[0]).values()))
    # Up to one piece of 128 KiB has arrived but is not yet stored.
    sandbox.relay.cut_after(max(1, SIZE * percent // 100 - stored - (128 << 10)))
    sandbox.relay.thaw()
    assert "mount again" in seeding.communicate()[1]
    assert seeding.returncode == 1
    assert not is_mounted(at)
    assert not sandbox.root.exists()

    (workspace / "d0/f0").unlink()
    (workspace / "d1/f1").write_text("edited meanwhile")
    assert contents(mount(workspace=workspace).path) == contents(workspace)
    wait_until(lambda: not stages(sandbox))


@pytest.mark.backends("ssh")
@pytest.mark.link(mbit=40)
def test_an_interrupted_seed_starts_afresh(rig, mount, sandbox, workspace):
    seeding = start_seed(rig, sandbox, workspace, rig.folder("mnt"))
    wait_until(lambda: any(contents(stage) for stage in stages(sandbox)))
    sandbox.relay.freeze()
    seeding.send_signal(signal.SIGINT)
    seeding.communicate()
    sandbox.relay.thaw()
    wait_until(lambda: not rig.agents())
    assert not sandbox.root.exists()

    (workspace / "d0/f0").unlink()
    assert contents(mount(workspace=workspace).path) == contents(workspace)


@pytest.mark.backends("ssh")
@pytest.mark.link(mbit=100)
@pytest.mark.parametrize("in_place", [False, True])
def test_what_a_killed_agent_left_is_reclaimed(rig, mount, sandbox, workspace, in_place):
    if in_place:
        if os.geteuid() != 0:
            pytest.skip("needs a root that belongs to another user")
        sandbox.root.mkdir()
        os.chown(sandbox.root, 65534, 65534)
    seeding = start_seed(rig, sandbox, workspace, rig.folder("mnt"))
    wait_until(lambda: any(contents(stage) for stage in stages(sandbox)))
    sandbox.relay.freeze()
    kill(rig.agents())
    sandbox.relay.thaw()
    seeding.communicate()
    assert seeding.returncode == 1
    assert stages(sandbox)
    assert rig.hermitfs("mount", sandbox.source, rig.folder("mnt"), *sandbox.options, check=False).returncode == 1

    (workspace / "d0/f0").unlink()
    assert contents(mount(workspace=workspace).path) == contents(workspace)
    assert not stages(sandbox)


@pytest.mark.backends("ssh")
def test_a_seed_is_compressed(rig, mount, sandbox):
    text = "".join(f"int function_{n}(void);\n" for n in range(1000))
    at = mount(workspace=populate(rig.folder("workspace"), {f"{n}.h": text for n in range(200)}))
    assert at.link()["bytes_sent"] < 200 * len(text) / 10
    assert len(contents(sandbox.root)) == 200


def test_an_ignore_file_that_cannot_be_read_stops_the_seed(rig, mount, sandbox):
    workspace = populate(rig.folder("workspace"), {"secret": "x", ".hermitignore": "secret\n".encode("utf-16")})
    with pytest.raises(CommandFailed, match="save it as UTF-8"):
        mount(workspace=workspace)
    assert not (sandbox.root / "secret").exists()


@pytest.mark.backends("ssh")
def test_folders_made_above_a_workspace_keep_other_users_out(rig, mount, sandbox, mode):
    sandbox.source += "/scope/workspace"
    mount(mode=mode, workspace=populate(rig.folder(), {"file": "private"}))
    assert (sandbox.root / "scope/workspace/file").read_text() == "private"
    assert (sandbox.root / "scope").stat().st_mode & 0o777 == 0o700
