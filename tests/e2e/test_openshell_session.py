"""The SSH session to an OpenShell sandbox, and the confinement at its other end."""

import signal

import pytest

from rig import CommandFailed, kill, populate, wait_until
from rig.commands import running, sleeper, start
from rig.standins import OpenShell

pytestmark = pytest.mark.backends("openshell")


@pytest.fixture
def gateway(sandbox):
    return sandbox.provider


def server_log(gateway):
    return (gateway.folder / "server-log").read_text()


def test_the_stand_in_confines_as_the_default_policy_does(mount):
    at = mount()
    at.shell("kill -0 $$; touch here /tmp/there; cat /etc/passwd")
    for script, complaint in [
        ("kill -0 -$$", "Operation not permitted"),
        ("kill -0 0", "Operation not permitted"),
        ("ls /", "Permission denied"),
        ("head -c 1 /dev/zero", "Permission denied"),
        ("exec 3<>/dev/ptmx", "Permission denied"),
        ("command -v python3 || echo none >&2", "none"),
    ]:
        assert complaint in at.shell(script, check=False).stderr, script


def test_commands_are_signalled_and_ended_on_the_old_release_too(rig, gateway, mount):
    gateway.set(version=OpenShell.OLD)
    at, child = mount(), sleeper()
    at.shell("kill -0 -$$; python3 -c pass")
    for options in ([], ["--pty"]):
        client = start(at, f"{child} & echo; wait", *options)
        client.terminate()
        assert client.wait(20) == 128 + signal.SIGTERM
    clients = [start(at, f"trap '' HUP; {child} & echo; wait", "--grace=0", *options) for options in ([], ["--pty"])]
    kill(rig.agents())
    assert [client.wait(20) for client in clients] == [125, 125]
    wait_until(lambda: not running(rig, child))


def test_a_command_that_was_given_up_while_its_terminal_opened_never_runs(rig, sandbox, mount):
    at = mount()
    populate(sandbox.root, {".profile": "touch opening; until [ -e go ]; do sleep 0.05; done"})
    client = rig.start(rig.binary, "exec", at.path, "--pty", "--", "touch", "ran")
    wait_until((sandbox.root / "opening").exists)
    client.send_signal(signal.SIGINT)
    assert client.wait(20) == 128 + signal.SIGINT
    (sandbox.root / "go").touch()
    wait_until(lambda: not any("stty" in " ".join(argv) for argv in rig.processes().values()))
    assert (at.status()["commands"], (sandbox.root / "ran").exists()) == (0, False)


def test_a_terminal_works_where_env_cannot_reset_signals(rig, gateway, mount):
    gateway.set(lacks=["env"])
    assert rig.hermitfs("exec", mount().path, "--pty", "--", "echo", "in").stdout == "in\n"


def test_the_server_s_keepalives_are_answered_and_no_reply_is_left_unread(gateway, mount):
    gateway.set(ssh_config=["ServerAliveInterval 1"], probe_seconds=1)
    at = mount()
    # More than may go unanswered, and for longer than libssh2's shortest interval.
    wait_until(lambda: server_log(gateway).count("Got keepalive response") > 3)
    assert "Answered unasked" not in server_log(gateway)
    assert at.link()["connections"] == 1


@pytest.mark.parametrize(
    ("name", "files"),
    [("my config /it's  known", '"{known}"'), ("my config/known hosts", '/missing "{known}" ~/missing')],
    ids=["alone", "listed"],
)
def test_a_host_key_is_checked_in_a_path_with_spaces(rig, gateway, mount, name, files):
    known = populate(rig.folder(), {name: ""}) / name
    settings = ["StrictHostKeyChecking yes", f"UserKnownHostsFile {files.format(known=known)}", "HostKeyAlias box"]
    gateway.set(ssh_config=settings)
    with pytest.raises(CommandFailed, match="host key of box is unknown"):
        mount()
    rig.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", known.with_name("other"))
    known.write_text(f"box {known.with_name('other.pub').read_text()}")
    with pytest.raises(CommandFailed, match="host key of box has changed"):
        mount()
    known.write_text(f"@cert-authority * unknown-kind AAAA\r\n\nbox {(gateway.folder / 'host-key.pub').read_text()}")
    assert mount().shell("echo in").stdout == "in\n"
