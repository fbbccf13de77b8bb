"""Watching with inotify, as editors and build tools do."""

import ctypes
import os
import select
import struct
from collections.abc import Iterable
from pathlib import Path

EVENTS = {
    "modify": 0x2,
    "attrib": 0x4,
    "close_write": 0x8,
    "moved_from": 0x40,
    "moved_to": 0x80,
    "create": 0x100,
    "delete": 0x200,
    "delete_self": 0x400,
}
HEADER = struct.Struct("iIII")

_libc = ctypes.CDLL(None, use_errno=True)


class Inotify:
    """Watches `paths` below `root`. An event reads "create folder/name", by the path that the watch was given."""

    def __init__(self, root: Path, paths: Iterable[str], events: str = " ".join(EVENTS)) -> None:
        self.fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = sum(EVENTS[name] for name in events.split())
        self.paths = {_libc.inotify_add_watch(self.fd, bytes(root / path), mask): path for path in paths}
        assert -1 not in self.paths, os.strerror(ctypes.get_errno())

    def __enter__(self) -> "Inotify":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def take(self) -> list[str]:
        """The events so far."""
        found = []
        while select.select([self.fd], [], [], 0)[0]:
            data = os.read(self.fd, 65536)
            while data:
                watch, mask, _, length = HEADER.unpack_from(data)
                name = os.fsdecode(data[HEADER.size : HEADER.size + length].rstrip(b"\0"))
                path = Path(self.paths.get(watch, ""), name)
                found += [f"{event} {path}" for event, bit in EVENTS.items() if mask & bit]
                data = data[HEADER.size + length :]
        return found

    def until(self, event: str, seconds: float = 10) -> list[str]:
        """The events so far, once `event` is among them."""
        found: list[str] = []
        while event not in found:
            assert select.select([self.fd], [], [], seconds)[0], f"no '{event}' in {found[-20:]}"
            found += self.take()
        return found
