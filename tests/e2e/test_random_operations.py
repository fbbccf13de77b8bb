"""A seeded random run on a mount and on a plain folder, which must agree at every step.

RANDOM_SEED and RANDOM_STEPS in the environment give other and longer runs.
"""

import os
import random
import stat

import pytest

from rig.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE, outcome, rename

STEPS = int(os.environ.get("RANDOM_STEPS", 600))
STEPS_BETWEEN_VISITS = 40


class Side:
    """The operations, on one folder. The names of the methods are the vocabulary of a run."""

    def __init__(self, root):
        self.root = root
        self.handles = {}

    def write(self, path, flags, data):
        fd = os.open(self.root / path, os.O_WRONLY | os.O_CREAT | flags, 0o644)
        os.write(fd, data)
        os.close(fd)

    def read(self, path):
        return (self.root / path).read_bytes()

    def describe(self, path):
        return summary((self.root / path).lstat())

    def list(self, path):
        return sorted(os.listdir(self.root / path))

    def truncate(self, path, size):
        os.truncate(self.root / path, size)

    def chmod(self, path, mode):
        os.chmod(self.root / path, mode)

    def mkdir(self, path):
        os.mkdir(self.root / path, 0o755)

    def rmdir(self, path):
        os.rmdir(self.root / path)

    def unlink(self, path):
        os.unlink(self.root / path)

    def rename(self, path, other, flags):
        rename(self.root / path, self.root / other, flags)

    def symlink(self, path, target):
        os.symlink(target, self.root / path)

    def link(self, path, other):
        os.link(self.root / path, self.root / other, follow_symlinks=False)

    def open(self, slot, path, flags):
        self.close(slot)
        self.handles[slot] = os.open(self.root / path, os.O_RDWR | flags, 0o644)

    def close(self, slot):
        if slot in self.handles:
            os.close(self.handles.pop(slot))

    def pwrite(self, slot, data, offset):
        return os.pwrite(self.handles.get(slot, -1), data, offset)

    def pread(self, slot, size, offset):
        return os.pread(self.handles.get(slot, -1), size, offset)

    def ftruncate(self, slot, size):
        os.ftruncate(self.handles.get(slot, -1), size)

    def fstat(self, slot):
        return summary(os.fstat(self.handles.get(slot, -1)))

    def close_all(self):
        for slot in [*self.handles]:
            self.close(slot)

    def snapshot(self):
        found = {}
        for path in self.root.rglob("*"):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(self.root))] = (summary(path.lstat()), content)
        return found


def summary(about):
    """A folder's size and link count depend on the filesystem."""
    return stat.filemode(about.st_mode), None if stat.S_ISDIR(about.st_mode) else (about.st_size, about.st_nlink)


class Chooser:
    """Draws operations. Most paths exist or have a parent that does, so most operations succeed."""

    def __init__(self, seed, model, hard_links):
        self.chance, self.model, self.hard_links = random.Random(seed), model, hard_links

    def path(self, new=0.1):
        existing = sorted(self.model.rglob("*"))
        if existing and self.chance.random() > new:
            path = self.chance.choice(existing)
        else:
            path = self.chance.choice([self.model, *filter(os.path.isdir, existing)]) / self.chance.choice("abcd")
        return str(path.relative_to(self.model))

    def size(self):
        return self.chance.randrange(self.chance.choice([10, 10, 5000, 5000, 400_000]))

    def data(self):
        return self.chance.randbytes(self.size())

    def change(self):
        pick = self.chance.choice
        choices = [
            lambda: ("write", self.path(0.8), pick([os.O_TRUNC, os.O_EXCL]), self.data()),
            lambda: ("write", self.path(), pick([0, os.O_TRUNC, os.O_APPEND]), self.data()),
            lambda: ("truncate", self.path(), self.size()),
            lambda: ("chmod", self.path(), pick([0o700, 0o750, 0o755])),
            lambda: ("mkdir", self.path(0.9)),
            lambda: ("rmdir", self.path()),
            lambda: ("unlink", self.path()),
            lambda: ("rename", self.path(), self.path(0.6), pick([0, 0, RENAME_NOREPLACE])),
            lambda: ("rename", self.path(), self.path(), RENAME_EXCHANGE),
            lambda: ("symlink", self.path(0.9), pick(["a", "b", "c/d"])),
        ]
        if self.hard_links:
            choices.append(lambda: ("link", self.path(), self.path(0.9)))
        return pick(choices)()

    def any(self):
        pick, slot = self.chance.choice, self.chance.randrange(3)
        others = [
            lambda: ("read", self.path()),
            lambda: ("describe", self.path(0.3)),
            lambda: ("list", os.path.dirname(self.path())),
            lambda: ("open", slot, self.path(0.3), pick([0, os.O_CREAT, os.O_CREAT | os.O_TRUNC, os.O_APPEND])),
            lambda: ("pwrite", slot, self.data(), self.size()),
            lambda: ("pread", slot, self.size(), self.size()),
            lambda: ("ftruncate", slot, self.size()),
            lambda: ("fstat", slot),
        ]
        return pick([self.change, pick(others)])()


def apply(operation, model, side):
    name, *arguments = operation
    print(side.root.parent.name, name, *(f"<{len(a)} bytes>" if isinstance(a, bytes) else a for a in arguments))
    assert outcome(getattr(side, name), *arguments) == outcome(getattr(model, name), *arguments)


@pytest.mark.concurrent
def test_a_mount_matches_a_plain_folder(rig, mount, sandbox, backend, mode):
    at = mount(mode=mode)
    (at / "run").mkdir()
    model, mounted, behind = Side(rig.folder("model")), Side(at / "run"), Side(sandbox.root / "run")
    # A mirror carries each name of a file separately.
    choose = Chooser(os.environ.get("RANDOM_SEED", backend + mode), model.root, hard_links=mode == "remote")

    def barrier():
        return at.sync("--accept-deletes") if mode == "mirror" else at.exec("true")

    for _ in range(STEPS // STEPS_BETWEEN_VISITS):
        try:
            for _ in range(STEPS_BETWEEN_VISITS):
                apply(choose.any(), model, mounted)
        finally:
            model.close_all()
            mounted.close_all()
        if mode == "mirror":
            barrier()
        assert behind.snapshot() == model.snapshot()
        assert mounted.snapshot() == model.snapshot()

        changed = set()
        for _ in range(8):
            apply(change := choose.change(), model, behind)
            changed.add(change[0])
        barrier()
        if "link" in changed:  # a name in a new folder may count only once that folder is listed
            list(os.walk(mounted.root))
            barrier()
        assert mounted.snapshot() == model.snapshot()
