"""What the tests of mirror mode share."""

import subprocess
from typing import Any

from rig.mount import Mount


def paths(at: Mount, topic: str) -> list[str]:
    """Those that `status` lists under `topic`."""
    return [entry["path"] for entry in at.status()["sync"][topic]]


def start(at: Mount, script: str) -> subprocess.Popen[Any]:
    return at.rig.start(at.rig.binary, "exec", at.path, "--", "sh", "-ec", script)


def numbered(count: int, folder: str = "src") -> dict[str, str]:
    return {f"{folder}/f{n}": f"file {n}" for n in range(count)}
