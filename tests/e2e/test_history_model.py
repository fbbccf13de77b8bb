"""Random commands, host edits, pulls, pushes, undos and redos, against a model. A failure names its seed."""

import os
import random
import signal

import pytest

from rig import Mount, contents, is_mounted, populate

pytestmark = pytest.mark.backends("ssh")
NAMES = ["a", "b", "c", "d/a", "d/b"]


class Model:
    """Each version is one line that no other has, so two changes of a path never merge.

    A tree maps a name to its bytes. A step lists (tree, name, before, after), and `base` is one of the trees.
    """

    def __init__(self, files, mirrored):
        self.mirrored = mirrored
        self.host = dict(files)
        self.box, self.base = (self.host, self.host) if mirrored else (dict(files), dict(files))
        self.steps, self.undone = [], []

    @staticmethod
    def put(tree, name, version):
        tree.pop(name, None)
        if version is not None:
            tree[name] = version

    def step(self, changes):
        changes = [(tree, name, tree.get(name), version) for tree, name, version in changes]
        for tree, name, _, after in changes:
            self.put(tree, name, after)
        if changes:
            self.steps.append(changes)
            self.undone.clear()

    def is_contested(self, name):
        return len({self.base.get(name), self.host.get(name), self.box.get(name)}) == 3

    def merge(self, source, target):
        names = [name for name in NAMES if source.get(name) != self.base.get(name)]
        self.step([(tree, name, source.get(name)) for name in names for tree in (target, self.base)])

    def can_undo(self):
        return self.steps and all(tree.get(name) == after for tree, name, _, after in self.steps[-1])

    def can_redo(self):
        return self.undone and all(tree.get(name) == before for tree, name, before, _ in self.undone[-1])

    def undo(self):
        self.undone.append(self.steps.pop())
        for tree, name, before, _ in self.undone[-1]:
            self.put(tree, name, before)

    def redo(self):
        self.steps.append(self.undone.pop())
        for tree, name, _, after in self.steps[-1]:
            self.put(tree, name, after)


class Player:
    def __init__(self, rig, mount, mode, seed):
        self.random, self.versions = random.Random(seed), 0
        files = {name: self.new_version() for name in NAMES}
        self.keep = {f"d/keep{n}": b"keep" for n in range(8)}  # so that nothing counts as a wipe
        self.model = Model(files, mode == "mirror")
        self.at = mount(mode=mode, workspace=populate(rig.folder("workspace"), files | self.keep))
        self.rig, self.story = rig, []

    def new_version(self):
        self.versions += 1
        return f"version {self.versions}\n".encode()

    def edits(self, tree):
        names = self.random.sample(NAMES, self.random.randint(1, 2))
        return {name: None if name in tree and self.random.random() < 0.25 else self.new_version() for name in names}

    def do(self, *argv, **options):
        self.story.append(argv)
        return self.rig.hermitfs(*argv, cwd=self.at.workspace, **options)

    def command(self, edits):
        script = "; ".join(f"echo {data.decode().strip()} > {name}" if data else f"rm {name}" for name, data in edits)
        self.do("exec", self.at.path, "--", "sh", "-ec", script)

    def edit_host(self, edits):
        self.story.append(("edit", edits))
        for name, data in edits:
            (self.at.workspace / name).write_bytes(data) if data else (self.at.workspace / name).unlink()
        if self.model.mirrored:
            self.do("sync")

    def kill_and_remount(self):
        self.do("sync", check=False)
        self.story.append("kill")
        os.kill(self.at.status()["pid"], signal.SIGKILL)
        self.at.unmount(check=False)
        assert not is_mounted(self.at.path)
        self.at = Mount(self.rig, self.at.sandbox, mode=self.at.mode, workspace=self.at.workspace)

    def trees(self):
        return contents(self.at.workspace), contents(self.at.sandbox.root)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", 1))))
@pytest.mark.parametrize("mode", ["remote", "mirror"])
def test_the_trees_follow_the_model(rig, mount, mode, seed):
    player = Player(rig, mount, mode, seed)
    model = player.model
    for _ in range(60):
        move = player.random.choice(["command", "command", "edit", "pull", "push", "undo", "undo", "redo"])
        if move == "command":
            edits = player.edits(model.box).items()
            player.command(edits)
            model.step([(model.box, *edit) for edit in edits])
        elif move == "edit":
            edits = player.edits(model.host).items()
            player.edit_host(edits)
            for edit in edits:
                model.put(model.host, *edit)
            model.undone.clear()
        elif move in ("pull", "push") and not model.mirrored:
            for name in filter(model.is_contested, NAMES):  # the user gives way
                player.edit_host([(name, model.base.get(name))])
                model.put(model.host, name, model.base.get(name))
            if any(model.host.get(name) == model.box.get(name) != model.base.get(name) for name in NAMES):
                continue
            player.do(move)
            model.merge(*((model.box, model.host) if move == "pull" else (model.host, model.box)))
        elif move in ("undo", "redo") and getattr(model, f"can_{move}")():
            player.do(move)
            getattr(model, move)()
        assert player.trees() == (model.host | player.keep, model.box | player.keep), player.story


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", 1))))
@pytest.mark.parametrize("mode", ["remote", "mirror"])
def test_no_order_loses_a_version(rig, mount, mode, seed):
    """With conflicts, files changed since, and kills. What leaves the trees can be read in some step."""
    player = Player(rig, mount, mode, seed)
    vanished = set()
    for _ in range(40):
        host, box = player.trees()
        move = player.random.choice(["command", "edit", "pull", "push", "undo", "redo"] * 3 + ["step"] * 3 + ["kill"])
        if move == "command":
            player.command(player.edits(box).items())
        elif move == "edit":
            player.edit_host(player.edits(host).items())
        elif move == "kill":
            player.kill_and_remount()
        else:
            argv = ["undo", "--step", player.random.randint(1, 9)] if move == "step" else [move]
            assert player.do(*argv, check=False).returncode in (0, 1)
            vanished |= {*host.values(), *box.values()} - {data for tree in player.trees() for data in tree.values()}
    steps = len(player.do("log").stdout.splitlines()) - 1
    shown = b"".join(player.do("diff", "--step", n + 1, check=False, text=False).stdout for n in range(steps))
    assert not {version for version in vanished if version not in shown}, player.story
