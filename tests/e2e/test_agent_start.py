"""Getting the agent into a sandbox, and the local and ssh backends around it."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

from rig import Mount, Sandbox, SshServer, is_mounted, populate, wait_until
from rig.sandboxes import local, ssh
from rig.ssh import AGENT


def program(rig, name, script):
    path = populate(rig.folder("bin"), {name: f"#!/bin/sh\n{script}\n"}) / name
    path.chmod(0o755)
    return path


def host_behind(rig, command):
    """An SSH host, with an empty workspace, whose logins run `command` around the usual shell."""
    wrapper = program(rig, "login", f'exec {command} /bin/sh -c "$SSH_ORIGINAL_COMMAND"')
    server, root = SshServer(rig, settings=f"ForceCommand {wrapper}"), rig.folder("remote")
    return Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root), server.relay, server)


def refusal(rig, sandbox, *options, **run_options):
    """The message of a mount that fails, once it is shown to have left nothing behind."""
    before, at = rig.processes().keys(), rig.folder("mnt")
    done = rig.hermitfs("mount", sandbox.source, at, *sandbox.options, *options, check=False, **run_options)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert not is_mounted(at)
    wait_until(lambda: rig.processes().keys() <= before)
    assert "No sandboxes" in rig.hermitfs("list").stdout
    return done.stderr


@pytest.mark.plain_build
def test_the_agent_is_uploaded_once_and_again_if_it_is_altered(rig):
    sandbox = ssh(rig)
    sandbox.root.mkdir()

    def bytes_to_mount():
        before = sandbox.relay.bytes_up()
        Mount(rig, sandbox).unmount()
        return sandbox.relay.bytes_up() - before

    assert bytes_to_mount() > AGENT.stat().st_size
    folder = sandbox.server.home / ".cache/hermitfs-agent"
    installed = folder / f"agent-{hashlib.sha256(AGENT.read_bytes()).hexdigest()}"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert bytes_to_mount() < 20_000

    installed.unlink()
    installed.write_text(f"#!/bin/sh\ntouch {sandbox.root}/ran\n")
    installed.chmod(0o700)
    assert bytes_to_mount() > AGENT.stat().st_size
    assert installed.read_bytes() == AGENT.read_bytes()
    assert not (sandbox.root / "ran").exists()


@pytest.mark.plain_build
def test_a_host_with_only_busybox_is_enough(rig):
    system = rig.folder("system")
    for name in ("bin", "lib", "lib64", "usr/lib", "home", "work", "proc", "dev"):
        (system / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), system / "bin")
    for applet in set(rig.run("busybox", "--list").stdout.split()) - {"busybox"}:
        (system / "bin" / applet).symlink_to("busybox")
    libraries = "--ro-bind /lib /lib --ro-bind-try /lib64 /lib64 --ro-bind /usr/lib /usr/lib"
    confine = f"bwrap --bind {system} / {libraries} --bind /proc /proc --dev /dev --setenv HOME /home --chdir /home"
    sandbox = host_behind(rig, confine)
    sandbox.source = "box:/work"
    at = Mount(rig, sandbox, workspace=populate(rig.folder(), {"a": "text"}))
    assert at.shell("cat a; readlink /bin/cat").stdout == "textbusybox\n"
    assert len(list((system / "home/.cache/hermitfs-agent").glob("agent-*"))) == 1


@pytest.mark.plain_build
def test_the_agent_stays_out_of_a_workspace_that_is_the_home(rig):
    scratch = rig.folder("tmp")
    sandbox = host_behind(rig, f"env TMPDIR={scratch}")
    sandbox.source = "box:"
    at = Mount(rig, sandbox)
    assert os.listdir(at.path) == []
    assert os.listdir(scratch) == [f"hermitfs-agent-{os.geteuid()}"]


def test_an_unknown_cpu_is_named(rig):
    uname = program(rig, "uname", "echo riscv64")
    assert "CPU is 'riscv64'" in refusal(rig, host_behind(rig, f"env PATH={uname.parent}:$PATH"))


def test_a_host_with_nowhere_to_run_the_agent_says_where_was_tried(rig):
    message = refusal(rig, host_behind(rig, "bwrap --ro-bind / / --dev-bind /dev/null /dev/null"))
    assert "nowhere to run the agent" in message
    assert "/.cache/hermitfs-agent" in message


@pytest.mark.plain_build
def test_a_place_that_fills_up_during_the_upload_gives_way_to_the_next(rig):
    scratch = rig.folder("tmp")
    sandbox = host_behind(rig, f"bwrap --dev-bind / / --size 65536 --tmpfs $HOME --setenv TMPDIR {scratch}")
    assert Mount(rig, sandbox).shell("echo ok").stdout == "ok\n"
    assert len(list(scratch.glob("hermitfs-agent-*/agent-*"))) == 1


def test_an_unreachable_host_is_reported(rig):
    sandbox = ssh(rig)
    sandbox.relay.refuse()
    assert "cannot connect to box" in refusal(rig, sandbox)


def test_an_unknown_or_changed_host_key_is_reported(rig):
    sandbox = ssh(rig)
    known = sandbox.server.known_hosts
    host = known.read_text().split()[0]
    known.write_text("")
    assert "host key of box is unknown" in refusal(rig, sandbox, start_new_session=True)
    known.write_text(f"{host} {sandbox.server.key.with_suffix('.pub').read_text()}")
    assert "host key of box has changed" in refusal(rig, sandbox, start_new_session=True)


def test_a_mistyped_path_is_not_created(rig):
    sandbox = ssh(rig)
    assert "has no folder" in refusal(rig, sandbox)
    assert not sandbox.root.exists()


def test_ssh_forwards_nothing_whatever_its_configuration_says(rig):
    server, root, agent = SshServer(rig, settings="AcceptEnv *"), rig.folder("remote"), rig.folder() / "agent"
    rig.start("ssh-agent", "-D", "-a", agent, stdout=subprocess.DEVNULL)
    wait_until(agent.exists)
    marks = rig.folder()
    with server.config.open("a") as config:
        config.write(
            f"ForwardAgent yes\nSendEnv *\nRequestTTY force\nRemoteCommand false\nControlMaster yes\n"
            f"ControlPath {marks}/master\nRemoteForward {marks}/remote {agent}\nLocalForward {marks}/local {agent}\n"
            f"PermitLocalCommand yes\nLocalCommand touch {marks}/ran\n"
        )
    rig.env.update(SSH_AUTH_SOCK=str(agent), OPENAI_API_KEY="canary", DATABASE_URL="canary", WANTED="passed")
    sandbox = Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root))
    environment = Mount(rig, sandbox, "--ssh-env", "WANTED").exec("env").stdout
    assert "canary" not in environment
    assert "WANTED=passed" in environment
    assert "SSH_AUTH_SOCK=/tmp/ssh-" not in environment
    assert os.listdir(marks) == []


@pytest.mark.parametrize("name", ["-rf", "$(touch ran) `touch ran`; touch ran 'a\" \\\n*", os.fsdecode(b"\xff")])
def test_a_path_stays_text(rig, name):
    sandbox = ssh(rig)
    sandbox.source, home = f"box:work/{name}", sandbox.server.home
    at = Mount(rig, sandbox, workspace=populate(rig.folder(), {"a": "text"}))
    assert (home / "work" / name / "a").read_text() == "text"
    at.unmount()
    rig.hermitfs("recreate", sandbox.source)
    assert sorted(os.listdir(home)) == [".cache", "work"]
    assert os.listdir(home / "work") == []


@pytest.mark.parametrize("source", ["ssh://-oProxyCommand=touch ran/x", "$(touch ran):x", "a@-b:x", "a;b:x"])
def test_a_target_that_is_no_host_name_never_reaches_ssh(rig, source):
    fake = program(rig, "ssh", f"touch {rig.home}/ran")
    done = rig.hermitfs("mount", source, rig.folder("mnt"), "--ssh-command", fake, check=False)
    assert (done.returncode, "is not [user@]host" in done.stderr) == (2, True)
    assert not (rig.home / "ran").exists()


def test_a_passphrase_is_asked_on_the_terminal_and_the_mount_outlives_that(rig):
    sandbox, at = ssh(rig), rig.folder("mnt")
    populate(sandbox.root, {"a": "text"})
    rig.run("ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", sandbox.server.key)
    keyboard, terminal = os.openpty()
    command = ["setsid", "--ctty", "--wait", rig.binary, "mount", sandbox.source, at, *sandbox.options]
    mounting, screen = rig.start(*command, stdin=terminal), b""
    while b"passphrase" not in screen:
        screen += os.read(keyboard, 1000)
    os.write(keyboard, b"open sesame\n")
    assert mounting.wait() == 0
    os.close(keyboard)
    os.close(terminal)
    assert rig.hermitfs("exec", at, "--", "cat", "a").stdout == "text"


def test_only_the_first_connection_may_prompt(rig):
    sandbox, log = ssh(rig), rig.folder() / "log"
    sandbox.root.mkdir()
    spy = program(rig, "ssh", f'echo "$SSH_ASKPASS_REQUIRE $*" >>{log}; exec ssh "$@"')
    at = Mount(rig, sandbox, "--ssh-command", spy)
    sandbox.relay.cut()
    wait_until(lambda: at.link()["connections"] == 2)
    first, later = log.read_text().splitlines()
    assert "BatchMode" not in first
    assert later.startswith("never ")
    assert "BatchMode=yes" in later


def test_a_local_sandbox_sees_nothing_of_the_host(rig):
    rig.env["HOST_SECRET"] = "canary"
    at = Mount(rig, local(rig))
    assert at.shell(f"test ! -e {rig.home}; test ! -e /etc/shadow; test ! -e /root; pwd").stdout == "/sandbox\n"
    assert "canary" not in at.shell("env; cat /proc/[0-9]*/environ 2>/dev/null || true").stdout
    assert at.shell("touch /usr/a || touch /a", check=False).returncode == 1


@pytest.mark.parametrize(("flags", "reached"), [([], False), (["--net"], True)])
def test_a_local_sandbox_has_the_network_only_if_asked(rig, flags, reached):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        probe = f"import socket; socket.create_connection({listener.getsockname()})"
        done = Mount(rig, local(rig), *flags).exec(os.path.realpath(sys.executable), "-c", probe, check=False)
    assert (done.returncode == 0, "ConnectionRefusedError" in done.stderr) == (reached, not reached)


def test_a_local_sandbox_keeps_its_files_and_ends_its_processes(rig):
    sandbox = local(rig)
    at = Mount(rig, sandbox)
    at.shell("echo 1 >a; echo 2 >~/b; echo 3 >/tmp/c; setsid sleep 600 >/dev/null 2>&1 &")
    at.unmount()
    wait_until(lambda: not rig.processes())
    assert Mount(rig, sandbox).shell("cat a ~/b /tmp/c").stdout == "1\n2\n3\n"


def test_a_local_sandbox_never_runs_unconfined(rig):
    sandbox = local(rig)
    broken = program(rig, "bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    assert "No permissions" in refusal(rig, sandbox, env={"PATH": f"{broken.parent}:{rig.env['PATH']}"})
    for needed in ("fusermount3", "chmod", "rm"):
        broken.with_name(needed).symlink_to(shutil.which(needed))
    broken.unlink()
    assert "needs bubblewrap" in refusal(rig, sandbox, env={"PATH": str(broken.parent)})
