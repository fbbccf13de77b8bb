"""A sandbox mounted by the real binary."""

import json
import subprocess
from pathlib import Path
from typing import Any

from rig.host import Rig
from rig.sandboxes import Sandbox


class Mount:
    """Runs `hermitfs mount`. In mirror mode the workspace is a new folder unless one is given.

    `mount / "name"` is a path on it.
    """

    def __init__(
        self,
        rig: Rig,
        sandbox: Sandbox,
        *options: object,
        mode: str = "remote",
        workspace: Path | None = None,
        at: Path | None = None,
    ) -> None:
        self.rig, self.sandbox, self.mode = rig, sandbox, mode
        self.path = at or rig.folder("mnt")
        self.workspace = workspace or (rig.folder("workspace") if mode == "mirror" else None)
        if self.workspace:
            options += ("--workspace", self.workspace)
        elif sandbox.backend == "ssh":  # hermitfs makes a folder on an SSH host only to seed it
            sandbox.root.mkdir(exist_ok=True)
        self.result = rig.hermitfs("mount", sandbox.source, self.path, "--mode", mode, *sandbox.options, *options)

    def __truediv__(self, name: str | Path) -> Path:
        return self.path / name

    def _ask(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        """The suite makes thousands of these short calls, and a leak check would nearly double each one's time."""
        return self.rig.hermitfs(
            *argv, **options | {"env": {"LSAN_OPTIONS": "detect_leaks=0"} | options.get("env", {})}
        )

    def exec(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self._ask("exec", self.path, "--", *argv, **options)

    def shell(self, script: str, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self.exec("sh", "-ec", script, **options)

    def sync(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self._ask("sync", self.path, *argv, **options)

    def status(self) -> Any:
        return json.loads(self._ask("status", self.path, "--json").stdout)

    def link(self) -> Any:
        """The link's counters: connections, requests, round_trips, bytes_sent and bytes_received."""
        return self.status()["link"]

    def unmount(self, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self.rig.hermitfs("unmount", self.path, **options)
