"""The registry's file, as tests read and change it behind the product's back."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from rig.host import Rig

# A record's fields in hermitfs 0.1.0, in the order of their numbers.
FIRST_FIELDS = [
    "source",
    "id",
    "state",
    "options",
    "policy_digest",
    "created_s",
    "used_s",
    "expires_s",
    "owned",
    "provider_id",
    "seeding",
    "seeded_from",
    "root_path",
    "root_id",
    "agent_folder",
    "agent_sent",
]


def listed(rig: Rig) -> list[dict[str, Any]]:
    return list(json.loads(rig.hermitfs("list", "--json").stdout)["sandboxes"])


@contextlib.contextmanager
def connection(rig: Rig) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(rig.state / "registry.db")) as database, database:
        yield database


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    stream = iter(message)

    def varint(first: int) -> int:
        return first if first < 128 else first & 127 | varint(next(stream)) << 7

    for byte in stream:
        key, value = varint(byte), varint(next(stream))
        yield key >> 3, bytes(next(stream) for _ in range(value)) if key & 7 else value


def rewrite_as_first_release(rig: Rig, defaults: dict[str, str] | None = None, **changes: int) -> None:
    """Stores each record as hermitfs 0.1.0 did: no later field, no checksum and no copy.

    `defaults` are options that it recorded without their having been given, and `changes` are fields.
    """
    with connection(rig) as database:
        for source, record in database.execute("SELECT source, record FROM sandboxes").fetchall():
            fields = [(number, value) for number, value in _fields(record) if number <= len(FIRST_FIELDS)]
            # Of two values for one field or option, the later counts.
            fields += [(FIRST_FIELDS.index(name) + 1, value) for name, value in changes.items()]
            for name, text in (defaults or {}).items():
                fields.append((FIRST_FIELDS.index("options") + 1, _field(1, name.encode()) + _field(2, text.encode())))
            encoded = b"".join(_field(*field) for field in fields)
            database.execute("UPDATE sandboxes SET record = ? WHERE source = ?", (encoded, source))
    for copy in rig.state.glob("sandboxes/*/record"):
        copy.unlink()
