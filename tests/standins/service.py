"""What both stand-ins share: a folder of state, a log of calls, and faults that a test can ask for."""

import contextlib
import fcntl
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn


class Failure(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


class Service:
    """The provider's side, kept in one JSON file that the CLI, the server and the test all read and change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "state.json").read_text()))

    @contextlib.contextmanager
    def change(self) -> Iterator[dict[str, Any]]:
        """What was changed is kept even if the block fails, as it would be by a real provider."""
        with (self.folder / "state.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            try:
                yield state
            finally:
                (self.folder / "state.new").write_text(json.dumps(state))
                (self.folder / "state.new").replace(self.folder / "state.json")

    def _kill_caller_if_due(self, caller: int) -> None:
        """Each call has two steps, before and after its effect; `kill_at_step` counts down through them."""
        if os.getppid() != caller or "kill_at_step" not in self.read():
            return  # what an orphan does is no step of a later run
        with self.change() as state:
            if "kill_at_step" not in state:
                return
            state["kill_at_step"] -= 1
            if state["kill_at_step"] >= 0:
                return
            del state["kill_at_step"]
        # Only once that is stored, since a channel's carrier is ended by its caller's death.
        os.kill(caller, signal.SIGKILL)

    def serve(self, argv: list[str], command: Callable[[list[str]], int]) -> NoReturn:
        caller = os.getppid()
        with (self.folder / "calls").open("a") as log:
            log.write(json.dumps({"argv": argv, "cwd": os.getcwd()}) + "\n")
        self._kill_caller_if_due(caller)
        try:
            status = command(argv)
            sys.stdout.flush()
        except Failure as failure:
            status = failure.status
            with contextlib.suppress(BrokenPipeError):
                os.write(2, f"{failure.text}\n".encode())
        except BrokenPipeError:
            status = 1
        self._kill_caller_if_due(caller)
        os._exit(status)


def copy_stream(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        while data := memoryview(os.read(source, 1 << 18)):
            while data:
                data = data[os.write(target, data) :]
