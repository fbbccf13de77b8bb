"""Remote mode against a model: both sides work at once, through cuts, kills, power cuts and a full disk.

Every acknowledged byte must be in the sandbox, and a call may fail only as a fault in its time explains. RANDOM_SEED
and MODEL_ROUNDS in the environment give other and longer runs; each round has every fault once.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import errno
import itertools
import os
import random
import shutil
import threading

import pytest

from rig import Mount, contents, kill, populate, wait_until
from rig.disks import fill_up
from rig.reboots import Machine
from rig.syscalls import fsync_path, outcome

SEED = os.environ.get("RANDOM_SEED", "model")
ROUNDS = int(os.environ.get("MODEL_ROUNDS", 3))
STEPS_BETWEEN_FAULTS = 8  # of each actor
BLOCK = 4096
CLONE_FILES = 0x400


class World:
    """The machine, and a count of the faults that have begun and ended on it."""

    def __init__(self, rig, write_behind):
        # On a disk that is nearly full from the start, no change would go ahead.
        self.rig, self.machine = rig, Machine(rig, rtt_ms=2, mib=64 if write_behind else 24)
        self.write_behind = write_behind
        self.root = populate(self.machine.sandbox.root, {"log": "", "shared/hot": version(0)})
        self.begun, self.ended = collections.Counter(), collections.Counter()
        self.disk_lock = threading.Lock()  # held to use `root`, and while there is no power

    def now(self):
        return self.ended.copy()

    def since(self, then):
        """The kinds of fault that were going on at some time after `then`."""
        return set(self.begun.copy() - then)

    @contextlib.contextmanager
    def fault(self, kind):
        self.begun[kind] += 1
        yield
        self.ended[kind] += 1

    def losses_logged(self, name):
        """With write-behind, a save that a power cut has caught may be reported as refused instead."""
        logs = "".join(log.read_text() for log in self.rig.state.rglob("mount.log"))
        return logs.count(f"a write to {name} was lost") + logs.count("the sandbox refused a change")

    def read(self, name):
        with self.disk_lock:
            return (self.root / name).read_bytes()


def version(number):
    """One line many times over, so that a part or a mix shows."""
    return b"%09d\n" % number * [1, 700, 20_000][number % 3]


def is_a_version(data):
    return data[:9].isdigit() and data == version(int(data[:9]))


def keep_descriptors_private():
    """Or a child that the test forks to bring the power back would close them, which waits for the link."""
    assert ctypes.CDLL(None).unshare(CLONE_FILES) == 0


class Actor:
    """One program, in a thread of its own. A step that fails must have an excuse."""

    def __init__(self, world, at, name):
        self.world, self.at, self.name = world, at, name
        self.random, self.numbers = random.Random(f"{SEED} {name}"), itertools.count(1)
        self.steps = self.doubts = 0
        self.sound_at = world.now()  # a fault before this excuses nothing

    def excuses(self, faults):
        refused = self.world.write_behind and "full" in faults
        return {errno.ENOSPC: "full" in faults, errno.EIO: refused or bool(faults & {"kill", "power"})}

    def run(self, stop):
        try:
            while not stop.is_set():
                try:
                    self.step()
                except OSError as error:
                    if not self.excuses(self.world.since(self.sound_at)).get(error.errno):
                        raise
                    self.doubts += error.errno != errno.ENOSPC
                    self.recover()
                self.steps += 1
        finally:
            self.recover()

    def recover(self):
        pass

    def check(self):
        pass


class Saver(Actor):
    """Replaces a file by rename: as an editor does, with fsync, or as a shell does, ignoring the error of close."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        populate(self.at / self.name, {"file": version(0)})
        self.durable, self.losses, self.unflushed_since = 0, 0, None

    def step(self):
        started, number, careful = self.world.now(), next(self.numbers), self.random.random() < 0.5
        folder = self.at / self.name
        fd = os.open(folder / "draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            with open(fd, "wb", closefd=False) as draft:
                draft.write(version(number))
            if careful:
                os.fsync(fd)
        finally:
            outcome(os.close, fd)
        if not careful and self.unflushed_since is None:
            self.unflushed_since = started
        try:
            (folder / "draft").rename(folder / "file")
        except FileNotFoundError:  # the draft's creation was lost
            assert self.world.since(started) & {"full", "power", "kill"}
            return
        assert self.check() == number or self.world.write_behind or "power" in self.world.since(started)
        if careful:
            fsync_path(folder)
            if self.check() != number:  # the rename was refused, and then discarded
                assert self.world.since(started) & {"power", "full"}
                return
            self.durable, self.sound_at, self.unflushed_since = number, started, None

    def check(self):
        data = self.world.read(f"{self.name}/file")
        at_risk = self.unflushed_since is not None and "power" in self.world.since(self.unflushed_since)
        if at_risk and not is_a_version(data):
            # A local disk loses a save without fsync too, but the mount must say so.
            wait_until(lambda: self.world.losses_logged(f"{self.name}/file") > self.losses)
            self.losses += not self.world.write_behind  # with it, one loss can be seen by several steps
            return None
        assert is_a_version(data) and int(data[:9]) >= self.durable, (len(data), data[:10], self.durable)
        return int(data[:9])


class Holder(Actor):
    """Keeps one file open for as long as it can. A close acknowledges its writes, and an fsync makes them durable."""

    fd = None

    def step(self):
        if self.fd is None:
            self.fd = os.open(self.at / self.path, self.flags)
        started = self.world.now()
        self.write(next(self.numbers))
        if self.random.random() < 0.3:
            os.fsync(self.fd)
            self.make_durable()
            self.check()
            self.sound_at = started
        else:
            os.close(os.dup(self.fd))
            assert self.has_latest() or "power" in self.world.since(started)

    def recover(self):
        if self.fd is not None:
            outcome(os.close, self.fd)
        self.fd = None
        self.unflushed.clear()


class Logger(Holder):
    """Appends to the log that the sandbox appends to as well."""

    path, flags = "log", os.O_WRONLY | os.O_APPEND

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unflushed, self.durable = [], []

    def write(self, number):
        self.unflushed.append(b"<%s %d>" % (self.name.encode(), number))
        os.write(self.fd, self.unflushed[-1])

    def has_latest(self):
        return self.records().count(self.unflushed[-1]) == 1

    def make_durable(self):
        self.durable += self.unflushed
        self.unflushed.clear()

    def records(self):
        """The sandbox's bytes may land inside a record that the kernel cut at a page boundary."""
        return self.world.read("log").replace(b".", b"")

    def check(self):
        log = self.records()
        assert [record for record in self.durable if log.count(record) != 1] == []
        assert self.durable == sorted(self.durable, key=log.index)


class Pager(Holder):
    """Overwrites the blocks of a file in place, as a database does."""

    path, flags = "pages", os.O_RDWR

    def __init__(self, *arguments):
        super().__init__(*arguments)
        (self.at / "pages").write_bytes(bytes(8 * BLOCK))
        self.unflushed, self.durable = {}, {}

    def write(self, number):
        self.latest = self.random.randrange(64), number
        self.unflushed[self.latest[0]] = number
        os.pwrite(self.fd, number.to_bytes(8, "big") * (BLOCK // 8), self.latest[0] * BLOCK)

    def stored(self, block, data=None):
        return int.from_bytes((data or self.world.read("pages"))[block * BLOCK :][:8], "big")

    def has_latest(self):
        block, number = self.latest
        return self.stored(block) == number == self.stored(0, os.pread(self.fd, 8, block * BLOCK))

    def make_durable(self):
        self.durable |= self.unflushed
        self.unflushed.clear()

    def check(self):
        data = self.world.read("pages")
        assert [block for block, number in self.durable.items() if self.stored(block, data) < number] == []


class Reader(Actor):
    """Walks and reads what the sandbox keeps replacing and removing."""

    def excuses(self, faults):
        # An open file that has lost its name cannot outlive its agent.
        return {errno.ESTALE: bool(faults & {"cut", "kill", "power"})}

    def step(self):
        started = self.world.now()
        assert is_a_version((self.at / "shared/hot").read_bytes())
        for _, _, names, folder in os.fwalk(self.at / "shared", onerror=self.only_missing):
            for name in set(names) - {"draft"}:
                with contextlib.suppress(FileNotFoundError), open(os.open(name, 0, dir_fd=folder), "rb") as file:
                    assert is_a_version(file.read())
        self.sound_at = started

    @staticmethod
    def only_missing(error):
        if error.errno != errno.ENOENT:
            raise error


class Prober(Actor):
    """Finds a name missing and lists its folder, which the kernel keeps. A barrier must show what changes then."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        (self.at / self.name).mkdir()

    def step(self):
        started, name = self.world.now(), self.random.choice("abc")
        folder, real = self.at / self.name, self.world.root / self.name
        existed = (folder / name).exists()
        os.listdir(folder)
        with self.world.disk_lock:
            if existed:
                (real / name).unlink(missing_ok=True)
            else:
                (real / name).touch()
            names = sorted(os.listdir(real))
        passed_barrier = self.at.exec("true", check=False).returncode == 0
        seen = (folder / name).exists(), sorted(os.listdir(folder))
        assert seen == (not existed, names) or not passed_barrier or "power" in self.world.since(started)
        self.sound_at = started


class Resident(Actor):
    """The sandbox's own work."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.appended, self.pause = 0, threading.Event()

    def step(self):
        self.pause.wait(0.005)
        shared, started = self.world.root / "shared", self.world.now()
        with self.world.disk_lock:
            folder = shared / self.random.choice("ab")
            if self.random.random() < 0.3:
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            self.store(shared / "draft", "wb", version(next(self.numbers)))
            (shared / "draft").rename(self.random.choice([shared / "hot", folder / "x", folder / "y"]))
            self.store(self.world.root / "log", "ab", b".")
            self.appended += 1
        self.sound_at = started

    @staticmethod
    def store(path, mode, data):
        with open(path, mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def check(self):
        assert self.world.read("log").count(b".") >= self.appended


@pytest.mark.timeout(120 + 20 * ROUNDS)
@pytest.mark.parametrize("write_behind", [False, pytest.param(True, marks=pytest.mark.plain_build)])
def test_every_acknowledged_byte_is_in_the_sandbox(rig, write_behind):
    world = World(rig, write_behind)
    at = Mount(rig, world.machine.sandbox, *["--write-behind"] * write_behind)
    actors = [kind(world, at, kind.__name__) for kind in [Saver, Logger, Pager, Reader, Prober, Resident]]
    world.machine.disk.flush()
    rounds = max(1, ROUNDS // 3) if write_behind else ROUNDS
    stop, chance = threading.Event(), random.Random(SEED)

    def let_work():
        goals = [(actor, actor.steps + STEPS_BETWEEN_FAULTS) for actor in actors]
        wait_until(lambda: all(a.steps > goal for a, goal in goals) or any(r.done() for r in running), 60)

    def cut_power():
        with world.disk_lock:
            world.machine.reboot()

    def fill_the_disk():
        filler = fill_up(world.machine.disk.path)
        let_work()
        filler.unlink()
        world.machine.disk.flush()

    faults = {
        "cut": world.machine.relay.cut,
        "kill": lambda: kill(rig.agents()),
        "power": cut_power,
        "full": fill_the_disk,
    }
    with concurrent.futures.ThreadPoolExecutor(len(actors), initializer=keep_descriptors_private) as pool:
        running = [pool.submit(actor.run, stop) for actor in actors]
        try:
            for kind in (kind for _ in range(rounds) for kind in chance.sample(list(faults), len(faults))):
                let_work()
                with world.fault(kind):
                    faults[kind]()
                    if write_behind:  # the saver has moved on, so its refused changes are of no use
                        at.sync("--discard-refused", check=False)
            let_work()
        finally:
            stop.set()
        for actor in running:
            actor.result()

    for actor in actors:
        actor.check()
        # A kill leaves one call in doubt. A power cut may also fail one fsync of the file and one of its folder.
        # With write-behind, saves fail for as long as one is refused.
        assert write_behind or actor.doubts <= 4 * ROUNDS, actor.name
    print({actor.name: (actor.steps, actor.doubts) for actor in actors})
    assert at.link()["connections"] > 2 * rounds
    at.sync("--discard-refused", check=False)
    at.exec("true")
    (at / "Saver/draft").unlink(missing_ok=True)  # it cannot be read if it has lost a write
    assert contents(at.path) == contents(world.root)
    named = [entry["path"] for entry in at.status()["lost_writes"]]
    assert set(named) <= {"log", "pages", "Saver/draft", "Saver/file"}
    ended = at.unmount(check=False)
    assert ended.returncode == bool(named) and all(name in ended.stderr for name in named)
