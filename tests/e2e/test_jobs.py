"""`exec --detach`, `jobs`, `attach` and `kill`."""

import json
import os
import signal
import subprocess
import termios
import uuid

import pytest

from rig import Mount, contents, populate, wait_until
from rig.commands import AWAIT_GO, read_until, running, sleeper, start, supervisors

PIPE = subprocess.PIPE
over_ssh = pytest.mark.backends("ssh")


def detach(at, script, *options, **run):
    return at.rig.hermitfs("exec", at.path, "--detach", *options, "--", "sh", "-c", script, **run).stdout.strip()


def jobs(at):
    listed = json.loads(at.rig.hermitfs("jobs", at.path, "--json").stdout)["jobs"]
    return [(job["id"], job["state"], job["status"]) for job in listed]


def attach(at, job, **options):
    return at.rig.hermitfs("attach", at.path, job, check=False, **options)


def test_a_job_outlives_its_mount(rig, sandbox, mount):
    at, child, secret = mount(), sleeper(), uuid.uuid4().hex
    script = f"cat; echo early; {AWAIT_GO}; echo late >&2; echo $TOKEN >made; exit 9"
    first = detach(at, script, "-e", "TOKEN", env={"TOKEN": secret})
    second = detach(at, f"{child} & wait")
    assert at.status()["commands"] == 0
    at.unmount()

    at = mount()
    assert jobs(at) == [(first, "running", None), (second, "running", None)]
    assert f"sh -c '{child} & wait'" in rig.hermitfs("jobs", cwd=at.path).stdout
    assert not [name for name, data in contents(rig.state / "sandboxes").items() if secret.encode() in data]
    client = rig.start(rig.binary, "attach", first, cwd=at.path, stdout=PIPE, stderr=PIPE)
    assert client.stdout.readline() == b"early\n"
    (at / "go").touch()
    assert (client.communicate(), client.wait(), (at / "made").read_text()) == ((b"", b"late\n"), 9, f"{secret}\n")
    again = attach(at, first)
    assert (again.returncode, again.stdout, again.stderr) == (9, "early\n", "late\n")

    rig.hermitfs("kill", at.path, second)
    assert jobs(at) == [(first, "exited", 9), (second, "exited", 128 + signal.SIGTERM)]
    wait_until(lambda: not running(rig, child) and not supervisors(rig))
    assert "it exited with 9" in rig.hermitfs("kill", at.path, first).stderr


@over_ssh
def test_a_job_that_ends_while_nothing_is_mounted_gets_a_step(rig, sandbox, mount, mode):
    at = mount(mode=mode, workspace=populate(rig.folder("workspace"), {"a": "0\n"}))
    detach(at, script := f"{AWAIT_GO}; rm go; echo 1 >a; exit 3")
    at.unmount()
    (sandbox.root / "go").touch()
    wait_until(lambda: not supervisors(rig))
    at = mount(mode=mode, workspace=at.workspace)
    at.shell("echo 2 >b")

    def steps():
        listed = json.loads(rig.hermitfs("log", at.path, "--json").stdout)["steps"]
        return [(step["command"] and step["command"][-1], step["status"], step["modified"]) for step in listed]

    wait_until(lambda: steps() == [("echo 2 >b", 0, 0), (script, 3, 1)])


@pytest.mark.backends("local")
def test_a_local_sandbox_lives_as_long_as_its_jobs_and_their_changes_come_home(rig, sandbox, mirror):
    at, child = mirror(), sleeper()
    job = detach(at, f"{child} >/dev/null 2>&1 & {AWAIT_GO}; echo done >made")
    at.unmount()
    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace)
    assert child.split()[1] in at.shell("cat /proc/[0-9]*/cmdline 2>/dev/null || :").stdout
    at.unmount()
    (sandbox.root / "go").touch()
    wait_until(lambda: not rig.processes())
    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace)
    assert ((at.workspace / "made").read_text(), jobs(at)) == ("done\n", [(job, "exited", 0)])
    assert not list(rig.state.rglob("init-*"))


@pytest.mark.backends("local")
def test_a_job_s_sandbox_lends_no_network_to_a_mount_without_one(rig, mount):
    def network(at):
        return at.exec("readlink", "/proc/self/ns/net").stdout

    at = mount("--net")
    job, hosts = detach(at, f"exec {sleeper()}"), network(at)
    at.unmount()
    at = mount()
    assert (network(at) != hosts, jobs(at)) == (True, [(job, "running", None)])
    rig.hermitfs("kill", at.path, job)
    at.unmount()
    wait_until(lambda: not rig.processes())


@pytest.mark.backends("local")
def test_a_local_sandbox_cannot_keep_itself_alive(rig, mount):
    at = mount()
    listen = (
        "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind('/run/hermitfs/commands/job-forged.socket');"
        "s.listen(999); open('listening', 'w'); time.sleep(600)"
    )
    at.shell(f'kill -STOP 1; setsid python3 -c "{listen}" >/dev/null 2>&1 &')
    wait_until((at / "listening").exists)
    at.unmount()
    wait_until(lambda: not rig.processes())


@over_ssh
def test_leaving_attach_leaves_the_job_running(rig, mount):
    at = mount()
    job = detach(at, "while :; do echo; sleep 0.02; done")
    clients = [rig.start(rig.binary, "attach", at.path, job, stdout=PIPE) for _ in range(4)]
    assert [client.stdout.readline() for client in clients] == [b"\n"] * 4
    clients[0].send_signal(signal.SIGINT)
    clients[1].kill()
    clients[2].stdout.close()
    assert [client.wait(20) for client in clients[:3]] == [130, -signal.SIGKILL, 141]
    assert jobs(at) == [(job, "running", None)]
    rig.hermitfs("kill", at.path, job)
    assert clients[3].wait(20) == 128 + signal.SIGTERM


@pytest.mark.backends("ssh", "openshell")
def test_kill_lets_the_children_of_a_job_clean_up(rig, mount):
    at = mount()
    server = f"trap 'sleep 0.3; echo saved >state; exit' TERM; touch state; {AWAIT_GO}"
    job = detach(at, f'sh -c "{server}" >/dev/null 2>&1; echo unreached')
    wait_until((at / "state").exists)
    rig.hermitfs("kill", at.path, job)
    assert (at / "state").read_text() == "saved\n"


@over_ssh
def test_a_job_is_never_held_back_and_keeps_its_latest_output(mount):
    at = mount()
    job = detach(at, "head -c 20M /dev/zero; echo end")
    wait_until(lambda: jobs(at) == [(job, "exited", 0)])
    done = attach(at, job)
    assert (done.returncode, done.stdout[-5:], 7 << 20 < len(done.stdout) < 9 << 20) == (0, "\0end\n", True)
    assert "MiB of the job's output is no longer kept" in done.stderr


@over_ssh
def test_a_job_on_a_terminal_is_left_and_joined_again(rig, mount):
    at, (master, slave) = mount(), os.openpty()
    job, modes = detach(at, "exec sh", "--pty"), termios.tcgetattr(slave)

    def join():
        argv = ["setsid", "--ctty", rig.binary, "attach", at.path, job]
        client = rig.start(*argv, stdin=slave, stdout=slave, stderr=slave)
        read_until(master, b"attached")
        return client

    client = join()
    os.write(master, b"kept=6; echo set-$((kept*7))\n")
    read_until(master, b"set-42")
    os.write(master, b"\x1c")
    assert (client.wait(20), termios.tcgetattr(slave)) == (0, modes)
    at.unmount()
    at = mount()
    client = join()
    os.write(master, b"exit $kept\n")
    assert client.wait(20) == 6
    os.close(master)
    os.close(slave)


@over_ssh
def test_what_cannot_be_a_job_and_one_that_is_lost(rig, mount):
    at = mount()
    for argv, status, complaint in [
        (["exec", "--detach", "--", "no-such-program"], 127, "command not found"),
        (["exec", "missing", "--detach", "--", "true"], 125, "cannot enter"),
        (["exec", "--detach", "--grace", "1h", "--", "true"], 125, "does not apply to a job"),
        (["exec", "--detach", "--forward", "0:8000", "--", "true"], 125, "then run `hermitfs forward`"),
        (["exec", "--grace", "soon", "--", "true"], 125, "not a duration"),
        (["attach", "0badcafe"], 125, "has no job 0badcafe"),
        (["kill", "0badcafe"], 1, "has no job 0badcafe"),
        (["kill", "."], 2, "is not a job's id"),
    ]:
        done = rig.hermitfs(*argv, cwd=at.path, check=False)
        assert (done.returncode, done.stdout, complaint in done.stderr) == (status, "", True), done.stderr
    wait_until(lambda: not jobs(at) and not supervisors(rig))

    job = detach(at, f"exec {sleeper()}")
    (supervisor,) = supervisors(rig)
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: jobs(at) == [(job, "lost", None)])
    done = attach(at, job)
    assert (done.returncode, "is lost" in done.stderr) == (125, True)


@pytest.mark.backends("local", "ssh")
def test_prune_keeps_a_running_job_and_recreate_names_it(rig, sandbox, mount):
    at, child = mount("--prune-age", "1ms", workspace=rig.folder("workspace")), sleeper()
    job = detach(at, f"exec {child}")
    at.unmount()
    wait_until(lambda: f"Kept {sandbox.source}: it is running job {job}" in rig.hermitfs("prune", "--dry-run").stdout)
    assert json.loads(rig.hermitfs("prune", "--discard", "--json").stdout)["sandboxes"][0]["outcome"] == "kept"
    refused = rig.hermitfs("recreate", sandbox.source, check=False)
    assert (refused.returncode, job in refused.stderr, "--force" in refused.stderr) == (1, True, True)
    assert running(rig, child)
    assert job in rig.hermitfs("recreate", sandbox.source, "--force").stderr
    assert (running(rig, child), sandbox.root.exists()) == ([], False)

    at = mount("--prune-age", "1ms", workspace=rig.folder("workspace"))
    assert jobs(at) == []
    detach(at, AWAIT_GO)
    at.unmount()
    (sandbox.root / "go").touch()
    wait_until(lambda: "Removed" in rig.hermitfs("prune").stdout)


@pytest.mark.backends("crabbox")
def test_the_channel_rests_while_only_a_job_runs(rig, sandbox, mount):
    at = mount("--linger", "200ms")
    job = detach(at, "until [ -e go ]; do echo; sleep 0.05; done; exit 3")
    wait_until(lambda: at.link()["state"] == "resting")
    assert jobs(at) == [(job, "running", None)]
    wait_until(lambda: at.link()["state"] == "resting")
    (sandbox.root / "go").touch()
    assert attach(at, job).returncode == 3


@pytest.mark.backends("crabbox")
def test_a_busy_channel_pauses_beside_a_job_but_not_under_a_command(rig, sandbox, mount):
    at = mount("--max-open", "300ms")
    job = detach(at, f"{AWAIT_GO}; exit 3")
    first = at.link()["connections"]
    wait_until(lambda: (at / "busy").write_text("text") and at.link()["connections"] > first)
    client = start(at, "echo; read line; sleep 0.6; echo; read line", stdin=PIPE)
    before = at.link()["connections"]
    os.write(client.stdin.fileno(), b"\n")
    assert (client.stdout.readline(), at.link()["connections"]) == (b"\n", before)
    client.communicate(b"\n")
    (sandbox.root / "go").touch()
    assert (client.returncode, attach(at, job).returncode) == (0, 3)
