"""Commands that a test starts with `hermitfs exec`, and then looks for in the sandbox."""

import contextlib
import os
import select
import subprocess
import uuid
from pathlib import Path
from typing import Any

from rig.host import Rig
from rig.mount import Mount

# A script that waits for a file named "go".
AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"


def start(at: Mount, script: str, *options: str, **popen: Any) -> subprocess.Popen[bytes]:
    """Returns once the script has printed its first line."""
    argv = [at.rig.binary, "exec", at.path, *options, "--", "sh", "-c", script]
    client = at.rig.start(*argv, stdout=subprocess.PIPE, **popen)
    assert client.stdout and client.stdout.readline()
    return client


def sleeper() -> str:
    """A command line that no other process has."""
    return f"sleep 600.{uuid.uuid4().int % 10**12}"


def running(rig: Rig, command: str) -> list[int]:
    return [pid for pid, argv in rig.processes().items() if argv == command.split()]


def read_until(terminal: int, expected: bytes) -> None:
    seen = b""
    while expected not in seen:
        assert select.select([terminal], [], [], 20)[0], seen
        seen += os.read(terminal, 4096)


def supervisors(rig: Rig) -> list[int]:
    """Without the process that forks them, which has the same name and no signalfd."""

    def has_signalfd(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return any("signalfd" in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
        return False

    return [pid for pid, argv in rig.processes().items() if argv[:1] == ["hermitfs-supervisor"] and has_signalfd(pid)]
