"""Running commands, and finding the processes that they left behind."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PR_SET_CHILD_SUBREAPER = 36


class CommandFailed(RuntimeError):
    pass


def run(*argv: object, check: bool = True, text: bool = True, **options: Any) -> subprocess.CompletedProcess[Any]:
    """Runs a command to its end and captures its output: as bytes if not `text`. Options are subprocess.run's."""
    words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in argv]
    defaults: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    if text:
        defaults["errors"] = "surrogateescape"
    done = subprocess.run(words, check=False, **defaults | options)
    if check and done.returncode:
        output = os.fsdecode(done.stderr or done.stdout or "")[-4000:]
        raise CommandFailed(f"{shlex.join(words)} exited {done.returncode}: {output.strip()}")
    return done


def wait_until(holds: Callable[[], object], seconds: float = 20) -> float:
    """Returns how long `holds` took to become true."""
    start = time.monotonic()
    while not holds():
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError(f"not within {seconds} s")
        time.sleep(min(0.001 + waited / 100, 0.1))
    return time.monotonic() - start


def adopt_orphans() -> None:
    """Keeps daemons among this process's descendants, so that they can be told from strangers."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _proc(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    fields = _proc(pid, "stat").rpartition(b") ")[2].split()
    return (fields[0], int(fields[1])) if fields else (b"X", 0)


def alive(pid: int) -> bool:
    """Unlike kill(pid, 0), false for a zombie."""
    return _state_and_parent(pid)[0] not in b"ZX"


def signal_all(pids: list[int], number: int) -> None:
    """Any of them may have ended since it was found."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill(pids: list[int]) -> None:
    """Returns once they are gone."""
    signal_all(pids, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)))


def stop(pid: int) -> None:
    """Returns once all its threads have stopped. They run on for a while after the signal is sent."""
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
    wait_until(lambda: all(") T " in thread.read_text() for thread in threads if thread.exists()))


def command_line(pid: int) -> list[str]:
    return os.fsdecode(_proc(pid, "cmdline")).split("\0")[:-1]


def _children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        children.setdefault(_state_and_parent(pid)[1], []).append(pid)
    return children


def descendants_using(folder: Path) -> list[int]:
    """Our live descendants that name `folder` in their arguments or environment, and all of theirs."""
    children, mark = _children(), bytes(folder)

    def below(parent: int, inherited: bool) -> Iterator[int]:
        for pid in children.get(parent, []):
            marked = inherited or mark in _proc(pid, "cmdline") or mark in _proc(pid, "environ")
            if marked and alive(pid):
                yield pid
            yield from below(pid, marked)

    return list(below(os.getpid(), False))


def reap_orphans() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
