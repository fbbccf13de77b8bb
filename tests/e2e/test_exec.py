"""`hermitfs exec`: streams, statuses and terminals."""

import concurrent.futures
import fcntl
import os
import random
import select
import signal
import struct
import subprocess
import termios
import time
import uuid

import pytest

from rig import kill, populate, wait_until
from rig.commands import running, sleeper, start

PIPE = subprocess.PIPE


@pytest.fixture
def at(rig, mount):
    return mount(workspace=populate(rig.folder("workspace"), {"sub/file": "text\n"}))


def test_streams_and_status_are_exact(at):
    data = random.Random(1).randbytes(3_000_000)
    done = at.shell("tee copy; cat copy >&2; exit 42", input=data, text=False, check=False)
    assert (done.returncode, done.stdout == data, done.stderr == data) == (42, True, True)


def test_both_barriers_hold(rig, mount, mode):
    at = mount(mode=mode, workspace=rig.folder("workspace"))
    for turn in range(20):
        (at / "in").write_text(f"turn {turn}")
        at.shell("cp in out")
        assert (at / "out").read_text() == f"turn {turn}"


def test_a_command_costs_one_round_trip(at):
    at.exec("true")
    before = at.link()
    for _ in range(10):
        assert at.exec("echo", "hi").stdout == "hi\n"
    after = at.link()
    assert after["round_trips"] - before["round_trips"] == 10
    # The end of input goes along unawaited, as do the history's marks of the command's start and end.
    assert after["requests"] - before["requests"] <= 40


def test_arguments_stay_text(at):
    words = ["", " ", "$(touch x)", "a'b\"c", "--help", "--", "-e", "[a,b]", "\n", os.fsdecode(b"\xff")]
    assert at.exec("printf", "%s\\0", *words).stdout.split("\0")[:-1] == words


def test_statuses_of_what_cannot_run(rig, at):
    missing, plain = at.exec("no-such-program", check=False), at.exec("sub/file", check=False)
    assert (missing.returncode, plain.returncode) == (127, 126)
    assert "no-such-program: command not found" in missing.stderr
    assert at.shell("kill -SEGV $$", check=False).returncode == 128 + signal.SIGSEGV
    for argv, complaint in [
        ([at / "missing", "--", "true"], "cannot enter"),
        ([at / "sub/file", "--", "true"], "cannot enter"),
        ([rig.home, "--", "true"], "not inside a hermitfs mount"),
        ([at.path], "a command must follow"),
        ([at.path, "--no-such-flag", "--", "true"], "--no-such-flag"),
    ]:
        done = rig.hermitfs("exec", *argv, check=False)
        assert (done.returncode, complaint in done.stderr) == (125, True), done.stderr


def test_the_folder_is_dir_or_the_current_one(rig, sandbox, at):
    (rig.home / "way-in").symlink_to(at / "sub")
    (at / "link").symlink_to("sub")
    for folder, cwd in [
        ([at / "sub"], rig.home),
        ([], at / "sub"),
        (["sub/"], at.path),
        (["way-in"], rig.home),
        ([at / "link"], rig.home),
        ([f"../../{at.path.name}/sub"], at / "sub"),
    ]:
        assert rig.hermitfs("exec", *folder, "--", "pwd", "-P", cwd=cwd).stdout == f"{sandbox.remote_root}/sub\n"


def test_the_current_folder_is_found_after_the_kernel_forgot_its_name(rig, sandbox, at):
    script = 'cd "$1/sub"; echo; read -r _; "$0" exec -- cat file'
    shell = rig.start("sh", "-c", script, rig.binary, at.path, stdin=PIPE, stdout=PIPE)
    shell.stdout.readline()
    at.shell("mv sub away; mv away sub")
    assert shell.communicate(b"\n")[0] == b"text\n"


def test_only_named_variables_cross_and_never_in_an_argv(rig, at):
    secret = uuid.uuid4().hex
    script = 'echo; read -r _; printf "%s|%s|%s" "$TOKEN" "$PLAIN" "${HOME_ONLY-unset}"'
    variables = {"TOKEN": secret, "HOME_ONLY": "x"}
    client = start(at, script, "-e", "TOKEN", "-e", "PLAIN=a=b,\nc", "-e", "NOT_SET", env=variables, stdin=PIPE)
    assert not [argv for argv in rig.processes().values() if secret in " ".join(argv)]
    assert client.communicate(b"\n")[0].decode() == f"{secret}|a=b,\nc|unset"
    assert secret not in rig.logs()


@pytest.mark.parametrize("options", [[], ["--pty"]], ids=["pipes", "terminal"])
def test_a_command_starts_with_default_signals_and_three_descriptors(rig, at, options):
    script = "grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2; ls -1 /proc/self/fd"
    done = rig.hermitfs("exec", at.path, *options, "--", "sh", "-c", script)
    assert done.stdout.split() == ["0" * 16, "0" * 16, "0", "1", "2", "3"]  # the last is that of ls


@pytest.mark.backends("local")  # elsewhere the umask is the sandbox's own
def test_a_command_inherits_nothing_odd_even_after_a_reconnect(rig, sandbox):
    at = rig.folder("mnt")
    rig.hermitfs("mount", sandbox.source, at, umask=0o027)
    script = "umask; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2; ls /proc/self/fd"
    clean = ["0027", "0" * 16, "0" * 16, "0", "1", "2", "3"]
    assert rig.hermitfs("exec", at, "--", "sh", "-c", script).stdout.split() == clean
    kill(rig.agents())
    wait_until(lambda: rig.hermitfs("exec", at, "--", "true", check=False).returncode == 0)
    assert rig.hermitfs("exec", at, "--", "sh", "-c", script).stdout.split() == clean


@pytest.mark.concurrent
def test_many_commands_at_once(at):
    def run(number):
        data = random.Random(number).randbytes(200_000)
        # None ends before all have started.
        script = f"touch up{number}; until [ $(ls | grep -c ^up) = 24 ]; do sleep 0.1; done; cat; exit {number}"
        done = at.shell(script, input=data, text=False, check=False)
        return done.returncode, done.stdout == data

    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        assert list(pool.map(run, range(24))) == [(number, True) for number in range(24)]


@pytest.mark.concurrent
def test_stalled_streams_hold_up_nothing_else(at):
    with open("/dev/urandom", "rb") as endless:
        unread_input = start(at, "echo; exec sleep 600", stdin=endless)
        unread_output = start(at, "echo; exec cat /dev/urandom")
        time.sleep(0.5)
        (at / "large").write_bytes(bytes(2_000_000))
        assert at.shell("wc -c < large").stdout == "2000000\n"
    assert max(at.link()["bytes_received"], at.link()["bytes_sent"]) < 8 << 20
    for client in unread_input, unread_output:
        client.terminate()
        assert client.wait(10) == 128 + signal.SIGTERM
    wait_until(lambda: at.status()["commands"] == 0)


def test_a_reader_that_leaves_gives_the_command_sigpipe(at):
    client = start(at, "yes; echo yes ended with $? >&2", stderr=PIPE)
    client.stdout.close()
    assert (client.stderr.read(), client.wait()) == (b"yes ended with 141\n", 0)


def test_output_that_cannot_be_stored_is_a_failure(at):
    with open("/dev/full", "wb") as full:
        done = at.exec("echo", "lost", stdout=full, check=False)
    assert (done.returncode, "No space left" in done.stderr) == (125, True)


def test_a_terminal_with_piped_input(rig, at):
    script = b"test -t 0 && test -t 2 && echo is-$((6*7))\nstty size\nexit 9\n"
    done = rig.hermitfs("exec", at.path, "--pty", "--", "sh", input=script, text=False, check=False)
    assert (done.returncode, b"is-42\r\n" in done.stdout, b"24 80\r\n" in done.stdout) == (9, True, True)


@pytest.mark.parametrize("program", [["bash", "--norc"], ["sh"], ["sh", "-c", "sh; cat; cat"]])
def test_the_end_of_piped_input_reaches_a_terminal(rig, at, program):
    done = rig.hermitfs("exec", at.path, "--pty", "--", *program, input="sleep 0.2; echo is-$((6*7))\n", timeout=20)
    assert "is-42" in done.stdout


def test_an_interactive_shell(rig, at):
    master, slave = os.openpty()

    def resize(rows, columns):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def answers(keys, expected):
        os.write(master, keys)
        seen = b""
        while expected not in seen and select.select([master], [], [], 0.5)[0]:
            seen += os.read(master, 4096)
        return expected in seen

    resize(31, 97)
    modes = termios.tcgetattr(slave)
    argv = ["setsid", "--ctty", rig.binary, "exec", at.path, "--pty", "--", "bash", "--norc"]
    client = rig.start(*argv, stdin=slave, stdout=slave, stderr=slave, env={"TERM": "vt100"})
    wait_until(lambda: answers(b"echo $TERM $(stty size)\n", b"vt100 31 97"))
    resize(50, 120)
    wait_until(lambda: answers(b"stty size\n", b"50 120"))
    child = sleeper()
    os.write(master, f"{child}\n".encode())
    wait_until(lambda: running(rig, child))
    os.write(master, b"\x03")
    wait_until(lambda: not running(rig, child))
    os.write(master, b"exit 5\n")
    assert (client.wait(20), termios.tcgetattr(slave)) == (5, modes)
    os.close(master)
    os.close(slave)


def test_a_terminal_s_output_and_status_are_exact(rig, at):
    def run(*argv, **options):
        return rig.hermitfs("exec", at.path, "--pty", "--", *argv, check=False, **options)

    data = random.Random(1).randbytes(300_000) + b"\x01"
    (at / "data").write_bytes(data)
    keyboard, unused = os.pipe()  # never at its end, for which Ctrl-D would be typed
    done = run("sh", "-c", "stty raw -echo; cat data; exit 200", stdin=keyboard, text=False)
    os.close(keyboard)
    os.close(unused)
    assert (done.returncode, done.stdout == data) == (200, True)
    assert [run(name).returncode for name in ("no-such-program", "sub/file")] == [127, 126]
    assert run("sh", "-c", "kill -KILL $$").returncode == 128 + signal.SIGKILL
