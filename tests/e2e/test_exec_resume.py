"""A command outlives its connection and its agent."""

import os
import random
import signal
import subprocess
import threading

import pytest

from rig import Mount, kill, stop, wait_until
from rig.commands import AWAIT_GO, read_until, running, sleeper, start, supervisors
from rig.disks import fill_up, small_disk

PIPE = subprocess.PIPE
over_ssh = pytest.mark.backends("ssh")


def go_offline(at):
    at.sandbox.relay.refuse()
    at.sandbox.relay.cut()
    wait_until(lambda: not at.rig.agents())


@pytest.mark.concurrent
def test_streams_and_status_stay_exact_through_cuts_and_new_agents(rig, sandbox, mount):
    at, data = mount(), random.Random(1).randbytes(6_000_000)
    errors = rig.folder() / "errors"
    with errors.open("wb") as stderr:
        client = start(at, "echo run >>runs; echo; tee copy; cat copy >&2; exit 42", stdin=PIPE, stderr=stderr)
    writer = threading.Thread(target=lambda: (client.stdin.write(data), client.stdin.close()))
    writer.start()
    output = client.stdout.read(1_000_000)
    kill(rig.agents())
    output += client.stdout.read(3_000_000)
    sandbox.relay.cut() if sandbox.relay else kill(rig.agents())
    output += client.stdout.read()
    assert (client.wait(), output == data, errors.read_bytes() == data) == (42, True, True)
    assert ((at / "runs").read_text(), at.link()["connections"]) == ("run\n", 3)


@over_ssh
def test_a_command_that_ends_offline_gives_its_status_and_changes(rig, sandbox, mount, mode):
    at = mount(mode=mode, workspace=rig.folder("workspace"))
    (at / "file").write_text("old")
    assert (at / "file").read_text() == "old"
    at.sync()  # a push whose answer the cut takes would count as a conflict
    client = start(at, f"echo; {AWAIT_GO}; seq 400000; printf new >file; exit 3", stderr=PIPE)
    go_offline(at)
    (sandbox.root / "go").touch()
    wait_until(lambda: (sandbox.root / "file").read_text() == "new")
    sandbox.relay.thaw()
    output = client.stdout.read()
    assert (client.wait(), client.stderr.read(), (at / "file").read_text()) == (3, b"", "new")
    assert output.split() == [b"%d" % number for number in range(1, 400001)]
    wait_until(lambda: not supervisors(rig))
    assert not list(sandbox.server.home.rglob("exec-*"))


@over_ssh
def test_a_full_spool_holds_the_command_back(rig, sandbox, mount):
    at = mount()
    client = start(at, f"echo; {AWAIT_GO}; for i in $(seq 12); do head -c 1M /dev/zero; touch $i; done")
    go_offline(at)
    (sandbox.root / "go").touch()
    wait_until((sandbox.root / "7").exists)
    with pytest.raises(TimeoutError):
        wait_until((sandbox.root / "9").exists, 0.3)
    sandbox.relay.thaw()
    assert (client.stdout.read() == bytes(12 << 20), client.wait()) == (True, 0)


@over_ssh
def test_a_start_that_was_lost_on_the_way_runs_once(rig, sandbox, mount, mode):
    at = mount(mode=mode, workspace=rig.folder("workspace"))
    (at / "in").write_text("before ")
    at.sync()
    sandbox.relay.freeze()
    if mode == "mirror":  # this change is lost with the start
        (at / "in").write_text("edited ")
    argv = [rig.binary, "exec", at.path, "--", "sh", "-c", "cat in - >>runs"]
    client = rig.start(*argv, stdin=PIPE)
    client.stdin.write(b"input")
    client.stdin.close()
    wait_until(lambda: at.status()["commands"] == 1)
    sandbox.relay.cut()
    sandbox.relay.thaw()
    assert client.wait(20) == 0
    assert (at / "runs").read_text() == ("edited input" if mode == "mirror" else "before input")


@over_ssh
def test_a_start_is_not_repeated_where_its_record_may_be_gone(rig, sandbox, mount):
    at = mount()
    sandbox.relay.freeze()
    client = rig.start(rig.binary, "exec", at.path, "--", "touch", "ran", stderr=PIPE)
    wait_until(lambda: at.status()["commands"] == 1)
    for journal in sandbox.server.home.rglob("*.journal"):  # as when a restart empties /tmp
        journal.unlink()
    sandbox.relay.cut()
    sandbox.relay.thaw()
    assert (client.wait(20), b"not run again" in client.stderr.read(), (at / "ran").exists()) == (125, True, False)


@over_ssh
def test_signals_and_a_killed_exec_reach_the_command_when_the_link_is_back(rig, sandbox, mount):
    at, child = mount(), sleeper()
    interrupted = start(at, "trap 'sleep 0.1; touch interrupted; exit' INT; echo; while :; do sleep 0.05; done")
    killed = start(at, f"echo; exec {child}")
    go_offline(at)
    interrupted.send_signal(signal.SIGINT)
    killed.kill()
    assert interrupted.wait(5) == 128 + signal.SIGINT
    assert running(rig, child)
    sandbox.relay.thaw()
    wait_until(lambda: (sandbox.root / "interrupted").exists() and not running(rig, child))
    wait_until(lambda: at.status()["commands"] == 0 and not supervisors(rig))


@over_ssh
def test_a_terminal_is_told_of_the_wait_and_ctrl_c_gives_up(rig, sandbox, mount):
    at, (master, slave) = mount(), os.openpty()
    argv = ["setsid", "--ctty", rig.binary, "exec", at.path, "--pty", "--", "sh", "-c", "echo ready; exec tr a-z A-Z"]
    client = rig.start(*argv, stdin=slave, stdout=slave, stderr=slave)
    read_until(master, b"ready")
    go_offline(at)
    read_until(master, b"the connection is lost")
    os.write(master, b"typed offline\n")
    sandbox.relay.thaw()
    read_until(master, b"TYPED OFFLINE")
    go_offline(at)
    read_until(master, b"the connection is lost")
    os.write(master, b"\x03")
    assert client.wait(5) == 128 + signal.SIGINT
    os.close(master)
    os.close(slave)


@over_ssh
def test_without_a_host_for_the_grace_a_command_is_ended_and_a_job_is_not(rig, sandbox, mount):
    at, child, patient, job = mount("--grace", "200ms"), sleeper(), sleeper(), sleeper()
    rig.hermitfs("exec", at.path, "--detach", "--", *job.split())
    client = start(at, f"{child} & echo; wait", stderr=PIPE)
    other = start(at, f"echo; exec {patient}", "--grace", "1h")
    go_offline(at)
    assert (client.wait(20), b"--grace" in client.stderr.read()) == (125, True)
    wait_until(lambda: not running(rig, child))
    assert (other.poll(), len(running(rig, patient)), len(running(rig, job))) == (None, 1, 1)


@over_ssh
def test_a_host_that_slept_past_the_grace_learns_what_happened(rig, sandbox, mount):
    at = mount("--grace", "6s")  # once awake, the host has that long again to connect
    finished = start(at, f"echo; {AWAIT_GO}; echo result; exit 7")
    overdue = start(at, f"echo; {AWAIT_GO}; echo partial; exec {sleeper()}", stderr=PIPE)
    daemon = at.status()["pid"]
    stop(daemon)
    sandbox.relay.cut()
    (sandbox.root / "go").touch()
    wait_until(lambda: not rig.agents() and not supervisors(rig))
    os.kill(daemon, signal.SIGCONT)
    assert (finished.stdout.read(), finished.wait()) == (b"result\n", 7)
    assert (overdue.stdout.read(), overdue.wait(), b"--grace" in overdue.stderr.read()) == (b"partial\n", 125, True)


@over_ssh
@pytest.mark.parametrize("offline", [False, True])
def test_a_lost_supervisor_is_an_error_and_takes_its_command_along(rig, sandbox, mount, offline):
    at, child = mount(), sleeper()
    client = start(at, f"echo run >>runs; {child} & echo; wait", stderr=PIPE)
    if offline:
        go_offline(at)
    (supervisor,) = supervisors(rig)
    os.kill(supervisor, signal.SIGKILL)
    sandbox.relay.thaw()
    assert (client.wait(20), b"the command is lost" in client.stderr.read()) == (125, True)
    wait_until(lambda: not running(rig, child))
    assert at.shell("cat runs").stdout == "run\n"


@over_ssh
def test_the_next_mount_ends_the_commands_of_a_killed_daemon(rig, sandbox, mount):
    at, child, job = mount(), sleeper(), sleeper()
    rig.hermitfs("exec", at.path, "--detach", "--", *job.split())
    client = start(at, f"trap '' TERM; {child} & echo; wait")
    os.kill(at.status()["pid"], signal.SIGKILL)
    assert client.wait(20) == 125
    Mount(rig, sandbox, at=at.path)
    wait_until(lambda: not running(rig, child))
    assert running(rig, job)


@over_ssh
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk takes root")
def test_a_full_disk_refuses_a_job_but_runs_a_command_once(rig, sandbox, mount):
    disk, state = small_disk(rig), sandbox.server.home / ".cache/hermitfs-agent/state"
    state.rmdir()
    state.symlink_to(disk)
    at = mount()
    fill_up(disk)
    rig.run("mount", "-o", "remount,nr_inodes=3", disk)  # the root, the journal and the filler
    assert at.shell("cat; exit 5", input="text", check=False).stdout == "text"
    refused = rig.hermitfs("exec", at.path, "--detach", "--", "true", check=False)
    assert (refused.returncode, refused.stdout, "No space left" in refused.stderr) == (125, "", True)
    child = sleeper()
    client = start(at, f"echo run >>runs; echo; exec {child}", stderr=PIPE)
    sandbox.relay.cut()
    assert (client.wait(20), b"full disk" in client.stderr.read()) == (125, True)
    wait_until(lambda: not running(rig, child))
    assert (at / "runs").read_text() == "run\n"


@pytest.mark.backends("openshell")
def test_a_provider_s_terminal_outlives_an_agent_but_not_its_connection(rig, sandbox, mount):
    at, child = mount(), sleeper()
    client = start(at, f"echo; {AWAIT_GO}; echo on; exit 4", "--pty", stdin=PIPE)
    kill(rig.agents())
    wait_until(lambda: at.link()["connections"] == 2)
    (at / "go").touch()
    assert (client.stdout.read(), client.wait()) == (b"on\r\n", 4)

    client = start(at, f"trap '' TERM HUP; {child} & echo; wait", "--pty", stdin=PIPE, stderr=PIPE)
    sandbox.relay.cut()
    assert (client.wait(20), b"terminal was lost" in client.stderr.read()) == (125, True)
    wait_until(lambda: not running(rig, child))
    refused = rig.hermitfs("exec", at.path, "--detach", "--pty", "--", "true", check=False)
    assert (refused.returncode, refused.stdout, "leave out --pty" in refused.stderr) == (125, "", True)
