"""Remote mode's files on the host are checked, and set aside when they are damaged."""

import contextlib
import random
import sqlite3
import time

import pytest

from rig import contents, populate, wait_until
from rig.history import history_file

pytestmark = pytest.mark.backends("ssh")

FILES = {f"file{i}": b"MARK%d" % i + random.Random(i).randbytes(50_000) for i in range(4)}


def fill_cache(rig, mount):
    time.sleep(0.1)  # what has only just changed is not kept
    at = mount()
    contents(at.path)
    at.unmount()
    (cache,) = rig.cache.rglob("content.db")
    return cache


def change_a_byte(path, after):
    data = bytearray(path.read_bytes())
    data[data.index(after) + len(after)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: change_a_byte(path, b"MARK2"), id="a-byte"),
        pytest.param(lambda path: path.write_bytes(bytes(path.stat().st_size)), id="zeroed"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:100_000]), id="cut-short"),
    ],
)
def test_a_damaged_content_cache_is_never_served(rig, mount, sandbox, damage):
    populate(sandbox.root, FILES)
    cache = fill_cache(rig, mount)
    damage(cache)

    at = mount()
    assert contents(at.path) == FILES
    wait_until(lambda: at.status()["damage"])
    (aside,) = cache.parent.glob("content.db.damaged-*[0-9]")
    for text in [rig.hermitfs("status", at.path).stdout, rig.logs(), at.unmount().stderr]:
        assert str(aside) in text
    at = mount()
    assert (contents(at.path), at.status()["damage"]) == (FILES, [])


def test_a_content_cache_of_the_first_format_is_refilled(rig, mount, sandbox):
    populate(sandbox.root, FILES)
    cache = fill_cache(rig, mount)
    with contextlib.closing(sqlite3.connect(cache)) as database:
        database.executescript("ALTER TABLE pieces DROP COLUMN checksum; PRAGMA user_version = 1")
    for fetches in [True, False]:
        at = mount()
        assert (contents(at.path), at.status()["damage"]) == (FILES, [])
        assert (at.link()["bytes_received"] > 50_000) == fetches
        at.unmount()


def test_a_damaged_history_is_set_aside_and_everything_is_saved(rig, mount, sandbox):
    mount(workspace=populate(rig.folder("workspace"), FILES)).unmount()
    change_a_byte(history_file(rig), b"SQLite")
    removed = rig.hermitfs("recreate", sandbox.source, "--force")
    (aside,) = rig.state.glob("saved/*.history/history.db.damaged-*")
    assert aside.name in removed.stderr and str(aside.parent) in removed.stdout
    (archive,) = rig.state.glob("saved/*.tar.zst")
    rig.run("tar", "-xf", archive, "-C", unpacked := rig.folder("unpacked"))
    assert contents(unpacked / "workspace") == FILES
