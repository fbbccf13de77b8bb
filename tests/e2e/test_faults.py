"""Remote mode while the link, the agent, the daemon or inotify fails. HERMITFS_CUTS sets the number of cuts."""

import collections
import concurrent.futures
import errno
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest

from rig import CommandFailed, Mount, SshServer, contents, kill, populate, signal_all, wait_until
from rig.syscalls import RENAME_EXCHANGE, fsync_path, outcome, rename

pytestmark = pytest.mark.backends("ssh")
CUTS = int(os.environ.get("HERMITFS_CUTS", "25"))


class Worker:
    """Mixed work in a folder of its own, with a record of what was acknowledged.

    A failed step is in doubt: it must have happened once or not at all.
    """

    def __init__(self, folder, behind, seed, write_behind):
        self.barrier = lambda: write_behind and fsync_path(folder)
        self.folder, self.behind, self.random = folder, behind, random.Random(seed)
        self.files = {"log": b"", "left": b"left", "right": b"right", "saved": b""}
        populate(folder, self.files)
        self.log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
        self.steps = self.doubts = 0

    def append(self, after, data):
        after["log"] += data[:100]
        os.write(self.log, data[:100])
        os.close(os.dup(self.log))

    def exchange(self, after, _):
        after["left"], after["right"] = after["right"], after["left"]
        rename(self.folder / "left", self.folder / "right", RENAME_EXCHANGE)

    def save(self, after, data):
        after["saved"] = data
        with open(self.folder / "draft", "xb") as draft:
            draft.write(data)
        (self.folder / "draft").rename(self.folder / "saved")

    def make_and_remove(self, *_):
        (self.folder / "folder").mkdir()
        (self.folder / "folder").rmdir()

    def read(self, *_):
        name = self.random.choice(list(self.files))
        assert (self.folder / name).read_bytes() == self.files[name]

    def step(self):
        after = dict(self.files)
        action = self.random.choice([self.append, self.exchange, self.save, self.make_and_remove, self.read])
        try:
            action(after, self.random.randbytes(self.random.choice([10, 5000, 400_000])))
            self.barrier()
            self.files = after
        except OSError as error:
            assert error.errno == errno.EIO, action
            self.settle(after)
        self.steps += 1
        assert contents(self.behind) == self.files, action

    def settle(self, after):
        self.doubts += 1
        outcome(os.close, self.log)
        # What a failed call has made shows as any change in the sandbox does: soon, and not at once.
        while (self.behind / "draft").exists() or (self.behind / "folder").exists():
            outcome(os.unlink, self.folder / "draft")
            outcome(os.rmdir, self.folder / "folder")
        self.log = os.open(self.folder / "log", os.O_WRONLY | os.O_APPEND)
        self.barrier()
        if contents(self.behind) == after:
            self.files = after

    def run(self, stop):
        while not stop.is_set():
            self.step()
        os.close(self.log)


def work_through(at, fault, times):
    write_behind = at.status()["write_behind"]["on"]
    workers = [Worker(at / str(seed), at.sandbox.root / str(seed), seed, write_behind) for seed in range(3)]
    stop, pauses = threading.Event(), random.Random(1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = [pool.submit(worker.run, stop) for worker in workers]
        try:
            for _ in range(times):
                done = sum(worker.steps for worker in workers) + 4
                wait_until(lambda: sum(w.steps for w in workers) > done or any(r.done() for r in running))  # noqa: B023
                time.sleep(pauses.random() / 20)
                fault()
        finally:
            stop.set()
        for worker in running:
            worker.result()
    print(f"{at.link()['connections']} connections, {sum(w.steps for w in workers)} steps")
    assert at.link()["connections"] > times / 2
    return sum(worker.doubts for worker in workers)


@pytest.mark.concurrent
@pytest.mark.link(rtt_ms=2)
@pytest.mark.timeout(120 + 2 * CUTS)
def test_random_cuts_lose_nothing_and_fail_nothing(mount, sandbox):
    assert work_through(mount(), sandbox.relay.cut, CUTS) == 0


@pytest.mark.timeout(120 + CUTS)
@pytest.mark.parametrize("flag", ["--no-write-behind", "--write-behind"])
def test_a_killed_agent_loses_nothing_and_repeats_nothing(rig, mount, flag):
    # An agent makes one change at a time, so only the one that it dies in can be in doubt.
    assert work_through(mount(flag), lambda: kill(rig.agents()), CUTS // 2) <= CUTS // 2


@pytest.mark.link(rtt_ms=10)
def test_a_killed_daemon_loses_nothing_that_it_acknowledged(rig, mount, sandbox):
    at, stored = mount(), {}
    for turn in range(3):
        (at / f"{turn}-first").write_bytes(stored.setdefault(f"{turn}-first", os.urandom(30_000)))
        threading.Timer(0.1 + turn / 70, os.kill, [at.status()["pid"], signal.SIGKILL]).start()
        while True:
            name, data = f"{turn}-{len(stored)}", os.urandom(30_000)
            if outcome((at / name).write_bytes, data) != len(data):
                break
            stored[name] = data
        assert stored.items() <= contents(sandbox.root).items()
        assert outcome((at / "bare").write_text, "x") == "ENOTCONN"
        at = Mount(rig, sandbox, at=at.path)
    assert stored.items() <= contents(at.path).items()


def test_a_request_that_reaches_the_old_agent_late_overwrites_nothing(rig, mount, sandbox):
    populate(sandbox.root, {"file": "first"})
    at = mount()
    old = rig.agents()
    with open(at / "file", "r+b", buffering=0) as file:
        os.fsync(file.fileno())
        sandbox.relay.freeze()
        os.pwrite(file.fileno(), b"stale", 0)
        time.sleep(0.3)  # no `status` here: a child's close of this file would wait for the write
        sandbox.relay.strand()
        os.pwrite(file.fileno(), b"fresh", 0)
    sandbox.relay.thaw()
    wait_until(lambda: not set(old) & set(rig.agents()))
    assert (sandbox.root / "file").read_text() == "fresh"


def test_open_files_survive_a_reconnect_unless_unlinked(mount, sandbox):
    data = os.urandom(4 << 20)
    populate(sandbox.root, {"folder/large": data})
    at = mount()
    with open(at / "folder/large", "rb", buffering=0) as moved, open(at / "gone", "w+b", buffering=0) as unlinked:
        (at / "folder").rename(at / "renamed")
        (at / "gone").unlink()
        sandbox.relay.cut()
        wait_until(lambda: at.link()["connections"] == 2)
        assert moved.read() == data
        assert outcome(os.fsync, unlinked.fileno()) == "ESTALE"


@pytest.mark.timeout(120 + 2 * CUTS)
@pytest.mark.plain_build  # it takes over a minute under AddressSanitizer
def test_a_cut_never_makes_a_file_that_keeps_being_replaced_seem_missing(mount, sandbox):
    populate(sandbox.root, {"hot": "text"})
    at, stop, seen = mount(), threading.Event(), collections.Counter()

    def replace():
        while not stop.wait(0.0002):
            (sandbox.root / "draft").write_text("text")
            (sandbox.root / "draft").rename(sandbox.root / "hot")

    def read():
        while not stop.is_set():
            seen[outcome((at / "hot").read_text)] += 1

    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        running = [pool.submit(work) for work in [replace] + [read] * 8]
        try:
            for _ in range(CUTS):
                goal = seen["text"] + 30
                wait_until(lambda: seen["text"] > goal)  # noqa: B023
                sandbox.relay.cut()
        finally:
            stop.set()
        for worker in running:
            worker.result()
    assert set(seen) <= {"text", "ESTALE"}  # an open file that has lost its name does not survive a cut


def test_changes_made_while_the_link_was_down_show(rig, mount, sandbox):
    populate(sandbox.root, {"folder/changed": "old", "folder/removed": "old", "folder/replaced": "old"})
    at = mount()
    contents(at.path)
    with open(at / "folder/replaced"):
        sitter = rig.start("sh", "-c", "read go; /bin/pwd", cwd=at / "folder", stdin=PIPE, stdout=PIPE)
        sandbox.relay.refuse()
        sandbox.relay.cut()
        wait_until(lambda: at.link()["state"] != "up")
        populate(sandbox.root, {"folder/changed": "new", "folder/added": "new", "draft": "longer"})
        (sandbox.root / "draft").rename(sandbox.root / "folder/replaced")
        (sandbox.root / "folder/removed").unlink()
        sandbox.relay.thaw()
        assert (at / "folder/replaced").stat().st_size == 6
        assert not (at / "folder/removed").exists()
        assert contents(at.path) == contents(sandbox.root)
    assert sitter.communicate(b"\n")[0] == bytes(at / "folder") + b"\n"


def test_a_replaced_sandbox_is_noticed_and_never_written_to(mount, sandbox):
    populate(sandbox.root, {"file": "old"})
    at = mount()
    file = os.open(at / "file", os.O_WRONLY)
    os.fsync(file)
    sandbox.relay.freeze()
    os.write(file, b"for the old one")
    sandbox.relay.refuse()
    sandbox.relay.cut()
    sandbox.root.rename(sandbox.root.with_name("away"))
    populate(sandbox.root, {"file": "new"})
    sandbox.relay.thaw()
    assert outcome(os.close, file) == "ESTALE"
    assert outcome((at / "other").write_text, "x") == "ESTALE"
    assert contents(sandbox.root) == {"file": b"new"}
    assert "replaced" in at.link()["problem"]


@pytest.mark.plain_build
def test_a_frozen_link_holds_nobody_for_long(rig, mount, sandbox):
    populate(sandbox.root, {"large": os.urandom(4 << 20)})
    at = mount()
    with open(at / "large", "rb", buffering=0) as file:
        file.read(1)
    sandbox.relay.freeze()
    started = time.monotonic()
    writer = f"import os; os.write(os.open({str(at / 'new')!r}, os.O_WRONLY | os.O_CREAT), b'x'); os.read(0, 1)"
    for argv in (["mkdir", at / "folder"], ["tail", "-c1", at / "large"], [sys.executable, "-c", writer]):
        requests = at.link()["requests"]
        caller = rig.start(*argv, stdin=PIPE, stderr=DEVNULL)
        wait_until(lambda: at.link()["requests"] > requests)  # noqa: B023
        time.sleep(0.4)
        caller.send_signal(signal.SIGTERM if argv[0] == sys.executable else signal.SIGINT)
        assert caller.wait(3) < 0, argv  # long before the link is given up
    rig.run("df", at.path, timeout=5)
    rig.run("ls", "-l", at.path.parent, timeout=5)

    assert outcome(os.mkdir, at / "first") == "EIO"
    assert time.monotonic() - started < 20
    with pytest.raises(CommandFailed, match="Input/output error"):
        rig.run("mkdir", at / "later", timeout=5)
    rig.run("df", at.path, timeout=5)

    sandbox.relay.thaw()
    wait_until(lambda: outcome((at / "back").write_text, "x") == 1)
    assert not (sandbox.root / "later").exists()
    sandbox.relay.freeze()
    rig.run("fusermount3", "-u", at.path, timeout=5)


@pytest.mark.link(rtt_ms=900)
@pytest.mark.plain_build
def test_a_timers_signal_interrupts_nothing(rig, mount, sandbox):
    at = mount()
    script = f"""if True:
        import ctypes, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        made = ctypes.CDLL(None).mkdir({bytes(at / "folder")!r}, 0o755)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(made)"""
    assert rig.run(sys.executable, "-c", script).stdout == "0\n"


@pytest.mark.parametrize("watches", [0, 12])
def test_without_watches_results_stay_right(rig, mount, sandbox, watches):
    # The limit is lowered in a user namespace of the agent's own.
    limited = f'echo {watches} > /proc/sys/user/max_inotify_watches && eval "$SSH_ORIGINAL_COMMAND"'
    sandbox.server = SshServer(rig, settings=f"ForceCommand unshare -Ur sh -c '{limited}'")
    sandbox.options = ["-F", str(sandbox.server.config)]
    populate(sandbox.root, {f"folder{i}/file": "0" for i in range(20)})
    at = mount()
    assert at.exec("cat", "/proc/sys/user/max_inotify_watches").stdout == f"{watches}\n"
    with open(at / "folder9/file", "rb", buffering=0) as held:
        for turn in range(1, 6):
            assert contents(at.path) == contents(sandbox.root)
            at.shell(f"for folder in folder*; do printf {turn} > $folder/file; : > $folder/new{turn}; done")
            assert os.pread(held.fileno(), 1, 0) == b"%d" % turn
        assert contents(at.path) == contents(sandbox.root)

        (sandbox.root / "folder9/file").write_text("x")
        shutil.rmtree(sandbox.root / "folder8")
        time.sleep(1.2)
        assert os.pread(held.fileno(), 1, 0) == b"x"
        assert contents(at.path) == contents(sandbox.root)


def test_an_overflowing_event_queue_loses_no_change(rig, mount, sandbox):
    populate(sandbox.root, {"busy/file": "", "quiet/file": "old"})
    at = mount()
    contents(at.path)
    stopped = rig.agents()
    assert stopped
    signal_all(stopped, signal.SIGSTOP)
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
        os.close(os.open(sandbox.root / "busy/file", os.O_WRONLY | os.O_TRUNC))
    populate(sandbox.root, {"quiet/file": "new", "quiet/added": "new"})
    signal_all(stopped, signal.SIGCONT)
    at.exec("true")
    assert contents(at.path) == contents(sandbox.root)
