"""`hermitfs exec`: signals, and what becomes of a command that is cut off."""

import fcntl
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rig import populate, wait_until
from rig.commands import running, sleeper, start
from rig.syscalls import outcome

PIPE = subprocess.PIPE
over_a_link = pytest.mark.backends("ssh", "openshell", "crabbox")  # a local sandbox has none to cut or freeze
pipes_and_terminal = pytest.mark.parametrize("options", [[], ["--pty"]], ids=["pipes", "terminal"])


@pytest.fixture
def at(rig, mount):
    return mount(workspace=rig.folder("workspace"))


def trapping_family(name):
    child = f"trap 'echo child; exit' {name}; echo; while :; do sleep 0.05; done"
    return f"trap 'echo parent; exit 7' {name}; sh -c \"{child}\""


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1"])
def test_signals_reach_the_whole_group(at, name):
    client = start(at, trapping_family(name), stderr=PIPE)
    client.send_signal(signal.Signals[f"SIG{name}"])
    assert (client.stdout.read(), client.wait()) == (b"child\nparent\n", 7)


def test_a_command_may_outlast_a_signal(at):
    client = start(at, "trap '' INT; echo; sleep 1.5; echo finished")
    client.send_signal(signal.SIGINT)
    assert (client.stdout.read(), client.wait()) == (b"finished\n", 0)


def test_a_background_child_neither_hangs_exec_nor_dies_of_it(at):
    done = at.shell("(until [ -e go ]; do sleep 0.05; done; echo late; touch lived) & yes | head -c 900000")
    assert len(done.stdout) == 900_000
    (at / "go").touch()
    wait_until((at / "lived").exists)
    assert at.shell("timeout 20 yes & exit 3", stdout=subprocess.DEVNULL, check=False, timeout=15).returncode == 3


@pipes_and_terminal
def test_a_command_that_a_signal_ends_gives_128_and_its_number(at, options):
    child = sleeper()
    client = start(at, f"{child} & echo; wait", *options)
    wait_until(lambda: running(at.rig, child))
    client.terminate()
    assert client.wait(20) == 128 + signal.SIGTERM
    wait_until(lambda: not running(at.rig, child))


def check_cut_off(at, cause, *options):
    rig, child = at.rig, sleeper()
    script = f"trap '' TERM HUP; echo run >> runs; ({child} & wait) & echo; wait"
    client = start(at, script, *options, stderr=PIPE)
    wait_until(lambda: running(rig, child))
    if cause == "client":
        client.kill()
    elif cause == "unmount":
        at.unmount()
    else:
        os.kill(at.status()["pid"], signal.SIGKILL)
    assert client.wait(20) == (-signal.SIGKILL if cause == "client" else 125)
    assert cause == "client" or client.stderr.read().count(b"hermitfs: ") == 1
    wait_until(lambda: not running(rig, child))
    if cause == "client":
        assert at.shell("cat runs").stdout == "run\n"


@pytest.mark.concurrent
@pipes_and_terminal
@pytest.mark.parametrize("cause", ["client", "daemon", "unmount"])
def test_a_command_that_is_cut_off_is_ended_with_its_children(at, cause, options):
    # The sandbox cannot tell a killed daemon from a cut.
    check_cut_off(at, cause, *options, *["--grace", "0"] * (cause == "daemon"))


@over_a_link
@pipes_and_terminal
def test_ctrl_c_frees_exec_on_a_frozen_link(at, options):
    rig, sandbox, child = at.rig, at.sandbox, sleeper()
    client = start(at, f"trap '' INT; echo; exec {child}", *options)
    wait_until(lambda: running(rig, child))
    sandbox.relay.freeze()
    client.send_signal(signal.SIGINT)
    assert client.wait(5) == 128 + signal.SIGINT
    sandbox.relay.thaw()
    wait_until(lambda: not running(rig, child))


def test_ctrl_c_frees_exec_while_its_input_is_stuck(at):
    client, daemon = start(at, "echo; exec cat >/dev/null", stdin=PIPE), at.status()["pid"]
    client.stdin.write(bytes(2_000_000))
    client.stdin.flush()
    time.sleep(0.3)  # for all credit to come back
    os.kill(daemon, signal.SIGSTOP)
    at.rig.start("cat", "/dev/zero", stdout=client.stdin)
    time.sleep(0.3)
    client.send_signal(signal.SIGINT)
    assert client.wait(5) == 128 + signal.SIGINT
    os.kill(daemon, signal.SIGCONT)


def test_signals_reach_the_whole_group_on_a_terminal(at):
    for name in ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2"]:
        client = start(at, trapping_family(name), "--pty", stdin=PIPE)
        client.send_signal(signal.Signals[f"SIG{name}"])
        assert (client.stdout.read().split()[-2:], client.wait()) == ([b"child", b"parent"], 7)


def test_a_signal_reaches_an_interactive_shell(at):
    client = start(at, "echo; exec bash --norc", "--pty", stdin=PIPE)
    client.stdin.write(b"touch prompted\n")
    client.stdin.flush()
    wait_until((at / "prompted").exists)
    client.send_signal(signal.SIGHUP)
    client.wait(20)
    wait_until(lambda: not running(at.rig, "bash --norc"))
    assert (client.returncode, at.status()["commands"]) == (128 + signal.SIGHUP, 0)


def test_a_background_child_does_not_hold_a_terminal(rig, at):
    script = "trap '' HUP; (until [ -e go ]; do sleep 0.05; done; echo late; touch lived) & echo early; exit 3"
    done = rig.hermitfs("exec", at.path, "--pty", "--", "sh", "-c", script, check=False, timeout=20)
    assert (done.returncode, done.stdout) == (3, "early\n")
    (at / "go").touch()
    wait_until((at / "lived").exists)


def test_a_reader_that_leaves_hangs_up_a_terminal(at):
    client = start(at, "trap 'exit 7' HUP; while :; do echo; sleep 0.05; done", "--pty", stdin=PIPE)
    client.stdout.close()
    assert client.wait(20) == 7


@pipes_and_terminal
def test_a_killed_exec_leaves_its_command_time_to_clean_up(at, options):
    script = "trap '' HUP; trap ': >cleaned; exit' TERM; echo; while :; do sleep 0.05; done"
    start(at, script, *options, stdin=PIPE).kill()
    wait_until((at / "cleaned").exists)
    wait_until(lambda: at.status()["commands"] == 0)


def test_no_child_slips_through_a_signal_by_being_forked_meanwhile(rig, at):
    child = sleeper()
    for _ in range(5):
        client = start(at, f"for _ in 1 2 3; do (for _ in $(seq 200); do {child} & done; wait) & done; echo; wait")
        client.terminate()
        assert client.wait(20) == 128 + signal.SIGTERM
    wait_until(lambda: not running(rig, child))


def test_a_signal_touches_nothing_else(rig, at):
    stopped, outside, neighbour = sleeper(), sleeper(), sleeper()
    other = start(at, f"echo; exec {neighbour}")
    # What the handler starts comes after the signal, and so must not get it.
    handler = "trap 'sleep 0.2 && echo handled' USR1"
    script = f"(trap '' USR1; exec {stopped}) & setsid {outside} & {handler}; echo; while :; do sleep 0.05; done"
    client = start(at, script, stderr=subprocess.DEVNULL)
    wait_until(lambda: running(rig, stopped) and running(rig, outside))
    (pid,) = running(rig, stopped)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid))
    client.send_signal(signal.SIGUSR1)
    assert client.stdout.readline() == b"handled\n"
    assert is_stopped(pid)
    client.kill()
    wait_until(lambda: not running(rig, stopped))
    assert (other.poll(), len(running(rig, outside))) == (None, 1)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def test_a_child_that_keeps_changing_its_pid_is_killed(sandbox, at):
    populate(sandbox.root, {"hop": "[ -e hop ] && { sh hop & }"})
    client = start(at, f"trap '' TERM; exec 9>held; flock 9; sh hop; echo; exec {sleeper()}")
    client.kill()
    with (sandbox.root / "held").open() as held:  # each generation inherits the lock
        try:
            wait_until(lambda: outcome(fcntl.flock, held, fcntl.LOCK_EX | fcntl.LOCK_NB) is None)
        finally:
            (sandbox.root / "hop").unlink()
