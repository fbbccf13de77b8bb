"""Both sides of a mirror work at once, while links are cut, processes killed, disks filled and power lost.

Each write is a line that no other write has. At the end, every line that was acknowledged is in the tree, in a
conflict copy or in the history, unless a worker removed it on purpose, having read it.
"""

import contextlib
import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import contents, kill
from rig.disks import fill_up
from rig.history import stored_bytes
from rig.mirroring import MirrorOnDisks

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.concurrent]
NAMES = ["a", "b", "c", "d/a", "d/b", "e/f/a"]
FAULTS = ["none", "cut", "kill agent", "kill daemon", "full host", "full sandbox", "host", "sandbox", "host sandbox"]


class Worker:
    """One side's programs. Only its own choices are seeded; how they fall between the other side's is chance."""

    def __init__(self, side, seed, ledger):
        self.side, self.chance, self.ledger = side, random.Random(f"{seed} {side}"), ledger
        self.held, self.count = [], 0

    def work(self, roots, disk_is_full):
        for _ in range(30):
            action = self.chance.choice(
                3 * [self.append, self.write_held] + [self.hold, self.rewrite, self.save, self.remove, self.move]
            )
            try:
                # The mount hides the folder that `save` and `remove` need.
                root = roots[0] if action in (self.save, self.remove) else self.chance.choice(roots)
                action(root, root / self.chance.choice(NAMES))
            except OSError as error:
                # The other side may take a name away, or take it first.
                assert error.errno in (errno.ENOENT, errno.EEXIST) or (disk_is_full and error.errno == errno.ENOSPC), (
                    error
                )
            time.sleep(self.chance.random() / 50)

    def write(self, fd):
        self.count += 1
        line = b"%s-%d." % (self.side.encode(), self.count)
        data = b"\n%s\n%s\n" % (line, b"-" * self.chance.choice([0, 0, 0, 300_000]))
        if os.write(fd, data) < len(data):
            raise OSError(errno.ENOSPC, "a short write")
        os.fsync(fd)
        return line

    @contextlib.contextmanager
    def opened(self, path, flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, flags | os.O_CREAT)
        try:
            yield fd
        finally:
            os.close(fd)

    def append(self, _, path):
        with self.opened(path, os.O_WRONLY | os.O_APPEND) as fd:
            self.ledger.written.add(self.write(fd))

    def hold(self, _, path):
        self.held.append(os.open(path, os.O_WRONLY | os.O_APPEND))

    def write_held(self, *_):
        if not self.held:
            return
        fd = self.chance.choice(self.held)
        self.ledger.written.add(self.write(fd))
        if self.chance.random() < 0.3:
            self.held.remove(fd)
            os.close(fd)

    def rewrite(self, _, path):
        with self.opened(path, os.O_RDWR) as fd:
            self.ledger.removed.update(os.read(fd, 1 << 26).split())
            os.ftruncate(fd, 0)
            os.lseek(fd, 0, os.SEEK_SET)
            self.ledger.written.add(self.write(fd))

    def remove(self, root, path):
        """By way of a name that does not cross, so that it reads just what it removes."""
        self.close_all()
        path.rename(root / "bin/old")
        self.ledger.removed.update((root / "bin/old").read_bytes().split())
        (root / "bin/old").unlink()

    def save(self, root, path):
        with self.opened(root / "bin/new", os.O_WRONLY | os.O_TRUNC) as fd:
            line = self.write(fd)
        with contextlib.suppress(FileNotFoundError):
            self.remove(root, path)
        try:
            os.link(root / "bin/new", path)
        finally:
            (root / "bin/new").unlink()
        with self.opened(path, os.O_RDONLY) as fd:
            os.fsync(fd)
        self.ledger.written.add(line)

    def move(self, _, path):
        self.count += 1
        path.rename(path.with_name(f"moved-{self.side}-{self.count}"))

    def close_all(self):
        while self.held:
            os.close(self.held.pop())


class Ledger:
    def __init__(self):
        self.written, self.removed = set(), set()


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 2))))
def test_every_acknowledged_line_is_kept(rig, sandbox, seed):
    pair, ledger, chance = MirrorOnDisks(rig, sandbox), Ledger(), random.Random(seed)
    pair.mount({".hermitignore": "/bin/*\n", "bin/.keep": "", "a": "start"})
    host, box = Worker("host", seed, ledger), Worker("sandbox", seed, ledger)

    for fault in chance.sample(FAULTS, len(FAULTS)):
        is_full = fault.startswith("full")
        filler = fill_up(pair.disks[fault.split()[1]].path) if is_full else None
        with ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(host.work, [pair.roots["host"], pair.at.path], fault == "full host"),
                pool.submit(box.work, [pair.roots["sandbox"]], fault == "full sandbox"),
            ]
            for turn in range(1000):
                if all(job.done() for job in jobs):
                    break
                if fault == "cut" and turn % 3 == 1:
                    sandbox.relay.cut()
                if fault == "kill agent" and turn == 1:
                    kill(rig.agents())
                done = pair.at.sync("--accept-deletes", check=False) if turn % 2 else pair.at.exec("true", check=False)
                assert done.returncode == 0 or done.stderr
            for job in jobs:
                job.result()
        if filler:
            filler.unlink()
        elif fault == "kill daemon":
            host.close_all()
            pair.kill_daemon()
            pair.mount()
        elif set(fault.split()) <= {"host", "sandbox"}:
            host.close_all()
            box.close_all()
            pair.cut_power(*fault.split())

    host.close_all()
    box.close_all()
    pair.at.sync("--accept-deletes", check=False)
    pair.at.sync("--accept-deletes")
    tree, other = (
        {name: data for name, data in contents(root).items() if not name.startswith("bin/")}
        for root in pair.roots.values()
    )
    assert tree == other
    kept = {line for data in [*tree.values(), stored_bytes(pair.rig)] for line in data.split()}
    assert len(ledger.written) > 100 and ledger.written - ledger.removed - kept == set()
