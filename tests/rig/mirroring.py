"""What the tests of mirror mode share."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from rig.disks import Ext4Disk
from rig.files import populate
from rig.host import Rig
from rig.mount import Mount
from rig.processes import kill, stop, wait_until
from rig.sandboxes import Sandbox

_SIDES: dict[str, Callable[[Mount], tuple[Path | None, Path | None]]] = {
    "host": lambda at: (at.workspace, at.sandbox.root),
    "mount": lambda at: (at.path, at.sandbox.root),
    "sandbox": lambda at: (at.sandbox.root, at.workspace),
}
# Runs a test from each place where a program can work. `sides(mount)` gives that place, and the other side.
both_sides = pytest.mark.parametrize("sides", list(_SIDES.values()), ids=list(_SIDES))


def paths(at: Mount, topic: str) -> list[str]:
    """Those that `status` lists under `topic`."""
    return [entry["path"] for entry in at.status()["sync"][topic]]


def start(at: Mount, script: str) -> subprocess.Popen[Any]:
    return at.rig.start(at.rig.binary, "exec", at.path, "--", "sh", "-ec", script)


@contextlib.contextmanager
def together(at: Mount) -> Iterator[None]:
    """Sync sees none of the changes that are made in this block, beside the mount, before its end."""
    daemon = at.status()["pid"]
    stop(daemon)
    try:
        yield
    finally:
        os.kill(daemon, signal.SIGCONT)


def numbered(count: int, folder: str = "src") -> dict[str, str]:
    return {f"{folder}/f{n}": f"file {n}" for n in range(count)}


def drafts(*roots: Path) -> list[Path]:
    return [path for root in roots for path in root.rglob(".hermitfs-*")]


class MirrorOnDisks:
    """An SSH sandbox's mirror, with an ext4 for "host", which also has hermitfs's state, and one for "sandbox"."""

    def __init__(self, rig: Rig, sandbox: Sandbox) -> None:
        self.disks = {side: Ext4Disk(rig) for side in ("host", "sandbox")}
        self.roots = {side: disk.path / "workspace" for side, disk in self.disks.items()}
        rig.env["XDG_STATE_HOME"] = str(self.disks["host"].path / "state")
        sandbox.root, sandbox.source = self.roots["sandbox"], f"box:{self.roots['sandbox']}"
        self.rig, self.sandbox, self._mountpoint = rig, sandbox, rig.folder("mnt")

    def mount(self, files: Mapping[str, str | bytes] | None = None) -> Mount:
        if files:
            populate(self.roots["host"], files)
            self.disks["host"].flush()
        self.at = Mount(self.rig, self.sandbox, mode="mirror", workspace=self.roots["host"], at=self._mountpoint)
        return self.at

    def _daemons(self) -> list[int]:
        return [pid for pid, argv in self.rig.processes().items() if "mount" in argv]

    def kill_daemon(self) -> None:
        kill(self._daemons())

    def cut_power(self, *sides: str, remount: bool = True) -> None:
        """With `remount`, a daemon whose host stays up lives on, and one that went down is started again."""
        assert self.sandbox.relay
        self.sandbox.relay.refuse()
        daemon_ends = "host" in sides or not remount
        kill((self._daemons() if daemon_ends else []) + (self.rig.agents() if "sandbox" in sides else []))
        self.sandbox.relay.cut()
        for side in sides:
            self.disks[side].cut_power()
            self.disks[side].restart()
        self.sandbox.relay.thaw()
        if not daemon_ends:
            wait_until(lambda: self.at.exec("true", check=False).returncode == 0)
        elif remount:
            self.mount()
