"""A mount from its start to its end: refusals, the daemon, its death, and unmounting."""

import errno
import json
import os
import re
import select
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest

from rig import BACKENDS, Mount, SshServer, alive, contents, is_mounted, populate, wait_until

on_ssh = pytest.mark.backends("ssh")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def workspace(rig):
    return populate(rig.folder("workspace"), {"file": "text\n"})


def refused(rig, *argv, prefix=(), **options):
    """The one message of a `mount` that fails and leaves no mount or process of its own."""
    mounts, before = rig.mounts(), set(rig.processes())
    done = rig.run(*prefix, rig.binary, "mount", *argv, check=False, **options)
    assert (done.returncode, done.stdout, done.stderr.count("hermitfs: ")) == (1, "", 1), done.stderr
    assert rig.mounts() == mounts
    wait_until(lambda: set(rig.processes()) <= before)
    return done.stderr


def is_dead(path):
    try:
        (path / "written-to-a-dead-mount").touch()
    except OSError as error:
        return error.errno == errno.ENOTCONN
    return False


def kill_daemon(at, number=signal.SIGKILL):
    """Waits for its last thread, which holds the mount and the locks after the first is a zombie."""
    with open(os.pidfd_open(at.status()["pid"])) as daemon:
        signal.pidfd_send_signal(daemon.fileno(), number)
        select.select([daemon], [], [])


def test_bad_mountpoints(rig, workspace):
    assert "does not exist" in refused(rig, rig.root / "missing")
    assert "not a folder" in refused(rig, workspace / "file")
    at = Mount(rig, BACKENDS["local"](rig))
    (at / "inner").mkdir()
    assert "already mounted" in refused(rig, "local://other", at.path)
    assert "inside the hermitfs mount" in refused(rig, "local://other", at / "inner")
    assert at.exec("ls").stdout == "inner\n"


def test_overlapping_folders_are_refused_before_anything_is_made(rig, workspace, mode):
    at = rig.folder("mnt")
    for folder in workspace / "mnt", at / "inner":
        folder.mkdir()
    (rig.root / "alias").symlink_to(workspace)

    def message(mountpoint, folder, **variables):
        return refused(rig, mountpoint, "--mode", mode, "--workspace", folder, env=variables)

    assert re.search("mountpoint .* inside the workspace", message(workspace, workspace))
    assert re.search("mountpoint .* inside the workspace", message(rig.root / "alias/mnt", workspace))
    assert re.search("workspace .* inside the mountpoint", message(at, at / "inner"))
    assert re.search("state folder .* inside the workspace", message(at, workspace, XDG_STATE_HOME=f"{workspace}/s"))
    assert re.search("cache folder .* inside the workspace", message(at, workspace, XDG_CACHE_HOME=f"{workspace}/c"))
    assert re.search("state folder .* inside the mountpoint", message(at, workspace, XDG_STATE_HOME=f"{at}/s"))
    assert "is the root folder" in message(at, "/")
    assert "is the home folder" in message(at, rig.home)
    assert "holds the home folder" in message(at, rig.root)
    assert (sorted(os.listdir(workspace)), os.listdir(at), rig.state.exists()) == (["file", "mnt"], ["inner"], False)


@as_root
def test_an_overlap_through_a_bind_mount(rig, workspace):
    (workspace / "mnt").mkdir()
    rig.run("mount", "--bind", workspace, alias := rig.folder("alias"))
    assert "inside the workspace" in refused(rig, alias / "mnt", "--workspace", workspace)


def test_a_mountpoint_inside_a_sandbox_on_this_machine(rig):
    server, root = SshServer(rig), rig.folder("remote")
    (root / "mnt").mkdir()
    assert "overlaps the mountpoint" in refused(rig, f"box:{root}", root / "mnt", "-F", server.config)


def test_no_fuse_device(rig):
    without = ["bwrap", "--bind", "/", "/", "--dev", "/dev"]
    assert "/dev/fuse" in refused(rig, rig.folder("mnt"), prefix=without)


def test_an_unreachable_host_and_an_unknown_key(rig):
    server = SshServer(rig)
    argv = [f"box:{rig.folder('remote')}", rig.folder("mnt"), "-F", server.config]
    server.known_hosts.write_text("")
    assert "host key" in refused(rig, *argv, start_new_session=True).lower()
    server.relay.refuse()
    assert "box" in refused(rig, *argv)


@pytest.mark.parametrize(
    ("program", "script", "complaint"),
    [("uname", "echo vax", "vax"), ("mkdir", "exit 1", "agent")],
    ids=["unknown-cpu", "nowhere-to-run"],
)
def test_a_host_that_cannot_run_the_agent(rig, program, script, complaint):
    tools = populate(rig.folder("tools"), {program: f"#!/bin/sh\n{script}\n"})
    (tools / program).chmod(0o755)
    forced = f'ForceCommand PATH={tools}:$PATH TMPDIR={rig.folder()} exec sh -c "$SSH_ORIGINAL_COMMAND"'
    server = SshServer(rig, settings=forced)
    assert complaint in refused(rig, f"box:{rig.folder('remote')}", rig.folder("mnt"), "-F", server.config)


@on_ssh
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_mount_that_is_interrupted_leaves_nothing(rig, sandbox, workspace, number):
    sandbox.relay.freeze()
    command = rig.start(rig.binary, "mount", sandbox.source, rig.folder(), *sandbox.options, "--workspace", workspace)
    wait_until(lambda: any(argv[:1] == ["ssh"] for argv in rig.processes().values()))
    command.send_signal(number)
    assert command.wait(10) != 0
    wait_until(lambda: not [argv for argv in rig.processes().values() if argv[:1] in (["ssh"], [str(rig.binary)])], 10)
    assert rig.mounts() == []


def test_racing_mounts_make_one(rig):
    at = rig.folder("mnt")
    commands = [rig.start(rig.binary, "mount", at, stderr=subprocess.PIPE) for _ in range(4)]
    assert (sorted(command.wait() for command in commands), rig.mounts()) == ([0, 1, 1, 1], [at])


def test_the_daemon_holds_on_to_nothing_of_its_callers(rig, workspace):
    first, at = Mount(rig, BACKENDS["local"](rig), workspace=workspace), rig.folder("mnt")
    with open(first / "file") as inherited, open(first / "out", "w") as out:
        rig.hermitfs("mount", "local://second", at, cwd=first.path, stdout=out, pass_fds=[inherited.fileno()])
    first.unmount()
    pid = json.loads(rig.hermitfs("status", at, "--json").stdout)["pid"]
    soft, hard = re.search(r"Max open files +(\d+) +(\d+)", Path(f"/proc/{pid}/limits").read_text()).groups()
    assert (os.getsid(pid), soft) == (pid, hard)


def test_unmount_leaves_no_process(rig, mount, sandbox, workspace, mode):
    at = mount(mode=mode, workspace=workspace)
    pid = at.status()["pid"]
    (at / "last").write_text("word")
    at.unmount()
    assert (is_mounted(at.path), alive(pid), (sandbox.root / "last").read_text()) == (False, False, "word")
    wait_until(lambda: not [argv for argv in rig.processes().values() if "hermitfs-agent" in " ".join(argv)])
    assert not [path for path in rig.state.rglob("*") if path.is_socket()]


@on_ssh
def test_in_front_until_a_bare_fusermount(rig, sandbox, workspace, mode):
    at = rig.folder("mnt")
    options = [*sandbox.options, "--workspace", workspace, "--mode", mode]
    command = rig.start(rig.binary, "mount", "-f", sandbox.source, at, *options)
    wait_until(lambda: is_mounted(at))
    assert json.loads(rig.hermitfs("status", at, "--json").stdout)["pid"] == command.pid
    (at / "last").write_text("word")
    rig.run("fusermount3", "-u", at)
    assert (command.wait(20), (sandbox.root / "last").read_text()) == (0, "word")


def waiting(rig, *argv):
    """A command that has said that it waits for an ending daemon."""
    command = rig.start(rig.binary, *argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "waiting for the earlier mount" in command.stderr.readline()
    return command


@on_ssh
@pytest.mark.parametrize(("ending", "place"), [("fusermount3", "same"), ("SIGTERM", "same"), ("SIGTERM", "other")])
def test_a_mount_waits_for_a_daemon_that_is_ending(rig, mount, sandbox, workspace, ending, place):
    at = mount(mode="mirror", workspace=workspace)
    status = at.status()
    sandbox.relay.freeze()
    (at / "last").write_text("word")
    if ending == "SIGTERM":
        os.kill(status["pid"], signal.SIGTERM)
        wait_until(lambda: ": ending." in Path(status["log"]).read_text())
    else:
        rig.run("fusermount3", "-u", at.path)
    if place == "other":
        at.path = rig.folder("mnt")
    command = waiting(
        rig, "mount", sandbox.source, at.path, *sandbox.options, "--mode=mirror", "--workspace", workspace
    )
    sandbox.relay.thaw()
    assert (command.wait(), at.exec("cat", "last").stdout) == (0, "word")


@pytest.mark.backends("local")
@pytest.mark.parametrize("verb", ["recreate", "prune"])
def test_a_removal_waits_for_a_daemon_that_has_yet_to_learn_of_its_unmount(rig, mount, sandbox, verb):
    at = mount("--prune-age", "1ms")
    if verb == "prune":  # a record's age counts in whole seconds
        made = int(time.time())
        wait_until(lambda: int(time.time()) > made)
    with open(at / "held", "w"):
        rig.run("fusermount3", "-uz", at.path)
        command = waiting(rig, verb, *([sandbox.source] if verb == "recreate" else []))
    assert (command.wait(), command.stdout.read().split()[0]) == (0, "Removed")


@pytest.mark.backends("local")
def test_a_second_mirror_is_refused_at_once_and_the_wait_for_an_ending_one_can_be_interrupted(rig, mount, sandbox):
    at = mount(mode="mirror")
    argv = [sandbox.source, rig.folder("mnt"), "--mode=mirror", "--workspace", at.workspace]
    assert "another hermitfs is syncing" in refused(rig, *argv)
    with open(at / "held", "w"):
        rig.run("fusermount3", "-uz", at.path)
        command = waiting(rig, "mount", *argv)
        command.send_signal(signal.SIGINT)
        assert (command.wait(), command.stderr.read()) == (1, "hermitfs: interrupted\n")


@pytest.mark.backends("local")
def test_an_unmount_whose_daemon_is_killed_before_it_answers(rig, mount):
    at = mount()
    pid = at.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)
    command = rig.start(rig.binary, "unmount", at.path, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: not is_mounted(at.path))
    os.kill(pid, signal.SIGKILL)
    assert (command.wait(), "daemon was gone" in command.stderr.read()) == (0, True)


@pytest.mark.backends("local")
def test_a_busy_mount_stays_unless_the_unmount_is_lazy(rig, mount, workspace):
    at = mount(workspace=workspace)
    pid = at.status()["pid"]
    with open(at / "file") as held:
        done = at.unmount(check=False)
        assert (done.returncode, "is busy" in done.stderr, at.exec("ls").stdout) == (1, True, "file\n")
        rig.hermitfs("unmount", "--lazy", at.path)
        # The two daemons must not fence one another's agents.
        again = mount(at=at.path)
        assert (held.read(), again.exec("ls").stdout) == ("text\n", "file\n")
    wait_until(lambda: not alive(pid))
    assert again.link()["connections"] == 1
    assert rig.hermitfs("unmount", ".", cwd=at.path).returncode == 0
    assert "not a hermitfs mount" in at.unmount(check=False).stderr


@on_ssh
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_dead_mount_stays_until_it_is_taken_over(rig, mount, workspace, mode, number):
    at = mount(mode=mode, workspace=workspace)
    (at / "kept").write_text("work")
    kill_daemon(at, number)
    assert is_mounted(at.path) and is_dead(at.path)
    status, command = rig.hermitfs("status", at.path, check=False), at.exec("true", check=False)
    assert (status.returncode, command.returncode, "take the mount over" in status.stderr) == (1, 125, True)

    again = mount(mode=mode, workspace=workspace, at=at.path)
    assert (rig.mounts(), again.exec("cat", "kept").stdout) == ([at.path], "work")
    kill_daemon(again)
    again.unmount()
    assert (rig.mounts(), os.listdir(at.path)) == ([], [])


@on_ssh
def test_a_takeover_that_fails_leaves_the_dead_mount(rig, mount, sandbox, workspace):
    at = mount(workspace=workspace)
    kill_daemon(at)
    sandbox.relay.refuse()
    refused(rig, sandbox.source, at.path, *sandbox.options)
    assert is_dead(at.path)


@on_ssh
def test_a_takeover_fences_the_old_agent_and_no_other(rig, mount, sandbox, workspace):
    at = mount(workspace=workspace)
    argv = [rig.binary, "exec", at.path, "--", "sh", "-c", "echo $PPID; exec sleep 600"]
    old_agent = int(rig.start(*argv, stdout=subprocess.PIPE).stdout.readline())
    sandbox.relay.strand()
    kill_daemon(at)
    neighbour = mount()
    assert alive(old_agent)
    mount(at=at.path)
    wait_until(lambda: not alive(old_agent), 10)
    assert (neighbour.exec("ls").stdout, neighbour.link()["connections"]) == ("file\n", 1)


@on_ssh
def test_status_and_unmount_never_wait_for_the_sandbox(rig, mount, sandbox, workspace):
    at = mount(workspace=workspace)
    sandbox.relay.freeze()
    # Each would take the link's 15 s if it asked.
    assert "Mountpoint" in rig.hermitfs("status", at / "never/looked/at", timeout=8).stdout
    at.unmount(timeout=8)
    assert rig.mounts() == []


@on_ssh
def test_a_last_sync_that_fails_is_reported_and_loses_nothing(mount, sandbox, workspace):
    at = mount(mode="mirror", workspace=workspace)
    sandbox.relay.refuse()
    sandbox.relay.cut()
    (at / "late").write_text("work")
    done = at.unmount(check=False)
    assert (done.returncode, "last sync failed" in done.stderr, is_mounted(at.path)) == (1, True, False)
    sandbox.relay.thaw()
    mount(mode="mirror", workspace=workspace).unmount()
    assert contents(sandbox.root) == {"file": b"text\n", "late": b"work"}


@pytest.mark.backends("local")
def test_a_mount_is_found_under_any_name(rig, mount, workspace):
    parent = rig.folder("parent") / os.fsdecode(b"a b\\040\n\x1b[31m\xff")
    (parent / "mnt").mkdir(parents=True)
    at = mount(workspace=workspace, at=parent / "mnt")
    assert "\x1b" not in rig.hermitfs("status", at.path).stdout
    at.path = parent.rename(parent.with_name("renamed")) / "mnt"
    assert at.exec("ls").stdout == "file\n"
    at.unmount()


def test_a_state_folder_whose_path_is_too_long_for_a_socket(rig):
    rig.env["XDG_STATE_HOME"] += "/" + "long" * 50
    assert Mount(rig, BACKENDS["local"](rig)).exec("echo", "hi").stdout == "hi\n"


@on_ssh
def test_the_state_is_the_users_alone(rig, sandbox, workspace, mode):
    at = rig.folder("mnt")
    rig.hermitfs("mount", sandbox.source, at, *sandbox.options, "--mode", mode, "--workspace", workspace, umask=0)
    rig.hermitfs("exec", at, "--", "sh", "-c", "echo changed > file")
    log = Path(json.loads(rig.hermitfs("status", at, "--json").stdout)["log"])
    (socket,) = (path for path in rig.state.rglob("*") if path.is_socket())
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (rig.state, rig.cache, socket.parent, socket, log)]
    assert modes == [0o700, 0o700, 0o700, 0o600, 0o600]


@as_root
@pytest.mark.backends("local")
def test_the_daemon_hangs_up_on_another_user(rig, mount):
    at = mount()
    (socket,) = (path for path in rig.state.rglob("*") if path.is_socket())
    for path in socket, *(folder for folder in socket.parents if folder.is_relative_to(rig.root)):
        path.chmod(0o777)
    # The mounting user would be left waiting here, for want of a request.
    client = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); print(s.recv(1))"
    assert rig.run("/usr/bin/python3", "-c", client, socket, user="nobody", cwd="/", timeout=20).stdout == "b''\n"
    assert at.exec("echo", "hi").stdout == "hi\n"
