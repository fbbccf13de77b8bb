"""The history's own file, for tests that damage it or look for lost bytes."""

import contextlib
import sqlite3
from pathlib import Path

from rig.host import Rig
from rig.processes import run


def history_file(rig: Rig) -> Path:
    (path,) = rig.state.glob("sandboxes/*/history/history.db")
    return path


def stored_bytes(rig: Rig) -> bytes:
    """All that it holds, each content's chunks in their order."""
    with contextlib.closing(sqlite3.connect(history_file(rig))) as tables:
        rows = tables.execute("SELECT data FROM pieces JOIN chunks ON id = chunk ORDER BY content, start").fetchall()
    return bytes(run("zstd", "-d", input=b"".join(data for (data,) in rows), text=False).stdout)


def spoil_chunks(rig: Rig) -> None:
    """Leaves the tables sound, and their contents not."""
    with contextlib.closing(sqlite3.connect(history_file(rig))) as tables, tables:
        tables.execute("UPDATE chunks SET data = zeroblob(length(data))")
