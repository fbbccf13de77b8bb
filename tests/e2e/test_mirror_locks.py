"""Mirror mode: locks hold among programs that work through the mount and beside it."""

import contextlib
import fcntl
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import run

pytestmark = pytest.mark.backends("ssh")
places = pytest.mark.parametrize("places", ["mount mount", "mount workspace", "workspace mount"])


def folders(at, places):
    return [at.path if place == "mount" else at.workspace for place in places.split()]


def can_lock(path, call, extent=""):
    """Asks from another process."""
    script = f"import fcntl, sys; fcntl.{call}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, {extent})"
    done = run(sys.executable, "-c", script, path, check=False)
    assert done.returncode == 0 or "BlockingIOError" in done.stderr
    return done.returncode == 0


@places
@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_keeps_others_out_until_it_is_dropped_or_closed(mirror, places, call):
    first, second = folders(mirror({"file": "text"}), places)
    with open(first / "file", "r+") as file:
        for operation in (fcntl.LOCK_SH, fcntl.LOCK_UN, fcntl.LOCK_EX):
            getattr(fcntl, call)(file, operation)
            assert can_lock(second / "file", call) == (operation == fcntl.LOCK_UN)
    assert can_lock(second / "file", call)


def test_a_read_lock_outlasts_a_write_lock_through_another_descriptor(mirror):
    at = mirror({"file": "text"})
    with open(at / "file") as reader, open(at / "file", "r+") as writer:
        fcntl.lockf(reader, fcntl.LOCK_SH, 20, 0)
        fcntl.lockf(reader, fcntl.LOCK_UN, 10, 10)
        fcntl.lockf(writer, fcntl.LOCK_EX, 10, 50)
        assert [can_lock(at / "file", "lockf", f"10, {start}") for start in (0, 10, 50)] == [False, True, False]


def test_a_reader_s_close_drops_its_lock_though_the_file_stays_open(mirror):
    at = mirror({"file": "text"})
    with open(at / "file") as reader:
        fcntl.lockf(reader, fcntl.LOCK_SH)
        os.close(os.dup(reader.fileno()))
        assert can_lock(at / "file", "lockf")


def test_a_lock_is_free_as_soon_as_its_holder_has_ended(mirror):
    run("sh", "-ec", "for n in $(seq 100); do flock -n file true; done", cwd=mirror({"file": "text"}).path)


def test_a_wait_for_a_lock_ends_with_a_signal_or_the_lock(rig, mirror):
    at = mirror({"file": "text"})
    with open(at.workspace / "file") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        waiting = rig.start("flock", at / "file", "true")
        assert run("flock", "--timeout=0.2", at / "file", "true", check=False).returncode == 1
        assert waiting.poll() is None
    assert waiting.wait(20) == 0


@pytest.mark.parametrize(
    ("journal_mode", "places"), [("delete", "mount workspace"), ("delete", "mount mount"), ("wal", "mount mount")]
)
def test_writers_to_one_database_lose_no_commit(mirror, journal_mode, places):
    at = mirror({"other": "other"})
    run("sqlite3", at / "db", f"pragma journal_mode={journal_mode}; create table t(n); insert into t values(0)")
    script = "pragma synchronous=off;" + 60 * "begin immediate; update t set n = n + 1; commit;"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda at: run("sqlite3", "-cmd", ".timeout 60000", at / "db", script), folders(at, places)))
    at.sync()
    assert run("sqlite3", at.sandbox.root / "db", "select n from t").stdout == "120\n"


@pytest.mark.parametrize("places", ["mount workspace", "workspace mount"])
def test_a_database_in_wal_mode_is_open_in_one_place_at_a_time(mirror, places):
    at = mirror({"other": "other"})
    first, second = folders(at, places)
    with contextlib.closing(sqlite3.connect(first / "db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table t(n); insert into t values(1)")
        assert "lock" in run("sqlite3", second / "db", "insert into t values(2)", check=False).stderr
        database.execute("insert into t values(3)")
        at.sync()
        assert run("sqlite3", at.sandbox.root / "db", "select sum(n) from t").stdout == "4\n"
    assert run("sqlite3", second / "db", "select sum(n) from t").stdout == "4\n"


@pytest.mark.parametrize("journal_mode", ["memory", "off"])
def test_a_transaction_through_the_mount_does_not_cross_before_its_commit(mirror, journal_mode):
    at = mirror({"other": "other"})
    with contextlib.closing(sqlite3.connect(at / "db", isolation_level=None)) as database:
        database.executescript(f"pragma journal_mode={journal_mode}; pragma cache_size=5; create table t(n, v)")
        database.executemany("insert into t values(1, zeroblob(900))", 300 * [()])
        at.sync()
        database.executescript("begin; update t set n = 2")
        assert "transaction" in at.sync(check=False).stderr
        assert run("sqlite3", at.sandbox.root / "db", "select sum(n) from t").stdout == "300\n"
