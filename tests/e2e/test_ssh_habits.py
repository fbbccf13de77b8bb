"""What users of ssh and sshfs bring along: their own ssh command, shared connections, passphrases and shells."""

import os
import pwd
import shlex
import shutil
import subprocess

import pytest

from rig import CommandFailed, populate, wait_until

pytestmark = pytest.mark.backends("ssh")


@pytest.fixture
def ssh_agent(rig):
    path = rig.folder() / "agent"
    rig.start("ssh-agent", "-D", "-a", path, stdout=subprocess.DEVNULL)
    wait_until(path.exists)
    rig.env["SSH_AUTH_SOCK"] = str(path)


def logins(server, outcome):
    return (server.folder / "log").read_text().count(outcome)


def type_passphrase(rig, argv, passphrase):
    """Runs hermitfs on a terminal, which is closed afterwards. Returns its status and its stderr."""
    keyboard, terminal = os.openpty()
    command = rig.start("setsid", "--ctty", "--wait", rig.binary, *argv, stdin=terminal, stderr=subprocess.PIPE)
    screen = b""
    while b"passphrase" not in screen:
        screen += os.read(keyboard, 1000)
    os.write(keyboard, passphrase + b"\n")
    said, status = command.stderr.read().decode(), command.wait()
    os.close(keyboard)
    os.close(terminal)
    return status, said


@pytest.mark.usefixtures("ssh_agent")
def test_ssh_command_takes_arguments_that_forward_nothing(rig, sandbox, mount):
    config, marks = sandbox.server.config, rig.folder()
    config.write_text(config.read_text().replace("Host box", "Host box gate"))
    forwarding = f"-A -tt -o ClearAllForwardings=no -R {marks}/remote:{rig.env['SSH_AUTH_SOCK']}"
    at = mount("-o", f"ssh_command=env ssh -J gate {forwarding}")
    assert logins(sandbox.server, "Accepted publickey") == 2
    assert ("SSH_AUTH_SOCK" in at.exec("env").stdout, os.listdir(marks)) == (False, [])
    at.unmount()

    (program := rig.folder("my tools") / "ssh").symlink_to(shutil.which("ssh"))
    for command in program, f"{shlex.quote(str(program))} -4":
        mount("--ssh-command", command).unmount()
    assert "OpenSSH" in rig.hermitfs("doctor", sandbox.source, *sandbox.options, "--ssh-command", "ssh -4").stdout


@pytest.mark.usefixtures("ssh_agent")
def test_a_shared_connection_is_used_when_asked_for(rig, sandbox, mount):
    server, shared = sandbox.server, rig.home / "shared"
    server.config.write_text(server.config.read_text() + f"ControlPath {shared}\nForwardAgent yes\n")
    master = rig.start("ssh", "-F", server.config, "-M", "box", "env; exec sleep 600", stdout=subprocess.PIPE)
    assert any(line.startswith(b"SSH_AUTH_SOCK=") for line in master.stdout)
    server.key.with_suffix(".pub").write_text("")  # the login is used up, as a one-time code is

    with pytest.raises(CommandFailed, match="refused the login"):
        mount()
    for flags in (
        ("-o", "ControlPath=shared"),
        ("--ssh-option", f"ControlPath={shared}"),
        ("-ossh_command=ssh -S shared",),
    ):
        at = mount(*flags)
        assert "SSH_AUTH_SOCK" not in at.exec("env").stdout
        at.unmount()
    assert (logins(server, "Accepted publickey"), master.poll()) == (1, None)


@pytest.mark.concurrent
def test_after_two_refused_logins_the_same_mount_command_asks_again(rig, sandbox, mount, mode):
    at, server = mount(mode=mode, workspace=populate(rig.folder(), {"a": "text"})), sandbox.server
    again = [*at.result.args[1:], "-o", "NumberOfPasswordPrompts=1"]
    assert "is busy" in rig.hermitfs(*again, check=False).stderr
    rig.run("ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", server.key)
    daemon = at.status()["pid"]

    with open(at / "a", "rb", buffering=0) as kept_open:
        sandbox.relay.cut()
        wait_until(lambda: (link := at.link())["needs_login"] and link["state"] == "down")
        assert "run the same `hermitfs mount` command again" in rig.hermitfs("status", at.path).stdout
        assert "is busy" in rig.hermitfs("mount", "box:other", at.path, *sandbox.options, check=False).stderr
        status, said = type_passphrase(rig, again, b"wrong")
        assert (status, "refused the login" in said) == (1, True)
        wait_until(lambda: logins(server, "Connection closed by authenticating user") == 3)

        status, said = type_passphrase(rig, again, b"open sesame")
        assert (status, "logged in again" in said) == (0, True)
        assert (at.exec("cat", "a").stdout, kept_open.read()) == ("text", b"text")
    assert (at.status()["pid"], at.link()["needs_login"]) == (daemon, False)
    assert logins(server, "Connection closed by authenticating user") == 3

    at.unmount()
    wait_until(lambda: not [argv for argv in rig.processes().values() if argv[:1] in (["ssh"], [str(rig.binary)])])


@pytest.mark.plain_build
@pytest.mark.skipif(not pwd.getpwuid(os.geteuid()).pw_shell.endswith("bash"), reason="needs bash as the login shell")
def test_a_bashrc_that_execs_fish_is_pointed_at_and_a_slow_one_is_waited_for(sandbox, mount):
    # ssh obeys the first of the two, so only the shell's time is short.
    impatient = ("--ssh-command", "ssh -o ConnectTimeout=30", "-o", "ConnectTimeout=1")
    bashrc = sandbox.server.home / ".bashrc"
    bashrc.write_text("exec fish\n")
    with pytest.raises(CommandFailed, match="within 1 s.*~/.bashrc") as failure:
        mount(*impatient)
    bashrc.write_text(str(failure.value).rpartition(": ")[2] + "\nsleep 1.2\n")
    assert mount(*impatient).shell("echo ok").stdout == "ok\n"


@pytest.mark.parametrize(
    ("typed", "corrected"),
    [
        ("git status", "-- git status"),
        ("make", "-- make"),
        ("-t -e A=b . grep -e 'two words' -h", "-t -e A=b . -- grep -e 'two words' -h"),
    ],
)
def test_exec_shows_where_the_missing_dashes_belong(rig, typed, corrected):
    done = rig.hermitfs("exec", *shlex.split(typed), check=False)
    assert done.returncode == 125
    assert f"'--' is missing before the command. Write: hermitfs exec {corrected}\n" in done.stderr


def test_mounts_help_starts_with_examples_that_are_valid(rig):
    examples, _, flags = rig.hermitfs("mount", "--help").stdout.partition("Usage:")
    lines = [shlex.split(line) for line in examples.splitlines() if line.startswith("  hermitfs ")]
    assert len(lines) >= 5
    for line in lines:  # all but the mountpoint is checked before that is found missing
        lacking = "there is no history of" if "--restore" in line else "the mountpoint ~/work does not exist"
        assert lacking in rig.hermitfs(*line[1:], check=False).stderr
    headings = ["For every backend:", "--workspace", "For ssh:", "--ssh-command", "For crabbox:", "--ttl"]
    assert sorted(headings, key=flags.index) == headings
