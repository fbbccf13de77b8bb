"""Mirror mode: files that a program has open, logs that grow, and SQLite databases."""

import contextlib
import mmap
import os
import shutil
import sqlite3
import time

import pytest

from rig import Mount, contents, run, wait_until
from rig.mirroring import both_sides, paths, start

pytestmark = pytest.mark.backends("ssh")
JOURNAL_MODES = ["wal", "delete", "truncate", "persist"]


def connect(path, journal_mode=None):
    database = sqlite3.connect(path, isolation_level=None)
    if journal_mode:
        database.executescript(f"pragma journal_mode={journal_mode}; pragma cache_size=5; create table t(v)")
    return database


def add_rows(database, count=100):
    database.execute(
        f"with n(i) as (values(1) union select i+1 from n limit {count}) insert into t select zeroblob(900) from n"
    )


def rows(path):
    """By another process, since closing any descriptor of a file drops all of this one's locks on it."""
    checked, count = run("sqlite3", path, "pragma integrity_check; select count(*) from t").stdout.split()
    assert checked == "ok"
    return int(count)


@both_sides
@pytest.mark.parametrize("change", ["echo note >> log", "echo note > new; mv new log", "rm log"])
def test_a_writer_keeps_its_lines(mirror, sides, change):
    at = mirror({"log": "", "other": "other"})
    here, there = sides(at)
    with open(here / "log", "ab", buffering=0) as log:
        log.write(b"first\n")
        at.sync()
        run("sh", "-ec", change, cwd=there)
        for _ in range(2):
            waiting = at.sync(check=False)
            assert waiting.returncode == 1 and "log: " in waiting.stderr and "open for writing" in waiting.stderr
        log.write(b"last\n")
    at.sync(check=False)
    assert at.sync().stderr == ""
    found = contents(at.workspace)
    assert found == contents(at.sandbox.root)
    assert b"first\nlast\n" in found.values() and (change == "rm log" or b"note" in b"".join(found.values()))


@both_sides
def test_a_change_that_waited_follows_the_close_by_itself(mirror, sides):
    at = mirror({"file": "old"})
    here, there = sides(at)
    with open(here / "file", "r+b"):
        (there / "file").write_text("new")
        assert "open for writing" in at.shell("true").stderr
        assert "open for writing" in at.shell("true").stderr
        assert (here / "file").read_text() == "old"
    wait_until(lambda: (here / "file").read_text() == "new" and not paths(at, "unreadable"))


@both_sides
def test_a_writable_mapping_counts_as_open(mirror, sides):
    at = mirror({"file": "old old old"})
    here, there = sides(at)
    with open(here / "file", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    (there / "file").write_text("rival")
    at.sync(check=False)
    mapped[:6] = b"mapped"
    mapped.close()
    at.sync(check=False)
    assert sorted(contents(at.workspace).values()) == [b"mappedd old", b"rival"]


@both_sides
@pytest.mark.parametrize("size", [6, 300_000, 9 << 20])
def test_an_append_arrives_as_one(mirror, sides, size):
    at = mirror({"log": os.urandom(size)})
    here, there = sides(at)
    before = at.sandbox.relay.bytes_carried()
    with open(here / "log", "rb") as follower, open(there / "log", "ab", buffering=0) as log:
        follower.read()
        for line in (b"one\n", b"two\n"):
            log.write(line)
            wait_until(lambda: follower.read() == line)  # noqa: B023
    assert at.sandbox.relay.bytes_carried() - before < 30_000
    assert sum(map(len, contents(at.rig.state / "sandboxes").values())) < 1 << 20


def test_a_log_shows_while_it_never_stops_growing(mirror):
    at = mirror()
    command = start(at, "exec >> log; until [ -e stop ]; do echo line; sleep 0.05; done")
    wait_until(lambda: contents(at.workspace).get("log", b"").count(b"\n") > 30)
    (at / "stop").touch()
    assert command.wait(30) == 0
    assert contents(at.workspace) == contents(at.sandbox.root)


def test_undo_takes_back_appends_and_what_followed_them(mirror):
    at = mirror({"grown": "0\n", "replaced": "0\n"})
    command = start(
        at,
        "for n in 1 2; do echo $n | tee -a grown >> replaced; until [ -e go$n ]; do sleep 0.02; done; done;"
        "echo new > replaced; echo 3 >> grown",
    )
    for n in (1, 2):
        wait_until(lambda: contents(at.workspace)["replaced"].endswith(b"%d\n" % n))  # noqa: B023
        (at / f"go{n}").touch()
    assert command.wait(30) == 0
    at.rig.hermitfs("undo", at.path)
    assert (
        contents(at.workspace)
        == contents(at.sandbox.root)
        == {"grown": b"0\n", "replaced": b"0\n", "go1": b"", "go2": b""}
    )


def test_undo_waits_for_a_writer(mirror):
    at = mirror({"file": "old"})
    at.shell("echo new > file")
    with open(at.workspace / "file", "ab"):
        refused = at.rig.hermitfs("undo", at.path, check=False)
        assert refused.returncode == 1 and "open for writing" in refused.stderr
    at.rig.hermitfs("undo", at.path)
    assert (at / "file").read_text() == "old"


def test_what_the_sandbox_made_goes_without_a_barrier(mirror, sandbox):
    at = mirror({"supplied": "x", "kept": "x"})
    at.shell("mkdir made; echo 1 > made/lock")
    shutil.rmtree(sandbox.root / "made")
    (sandbox.root / "supplied").unlink()
    wait_until(lambda: not (at.workspace / "made").exists())
    assert (at.workspace / "supplied").exists()


@both_sides
@pytest.mark.parametrize("journal_mode", JOURNAL_MODES)
def test_the_other_side_sees_only_commits_and_its_reads_harm_none(mirror, sides, journal_mode):
    at = mirror()
    here, there = sides(at)
    with contextlib.closing(connect(here / "app.db", journal_mode)) as database:
        add_rows(database)
        at.sync()
        assert os.listdir(there) == ["app.db"] and rows(there / "app.db") == 100

        database.execute("begin")
        add_rows(database, 300)  # more than its cache holds, so pages are written before the commit
        busy = at.sync(check=False)
        assert journal_mode == "wal" or "middle of a transaction" in busy.stderr
        assert os.listdir(there) == ["app.db"] and rows(there / "app.db") == 100
        database.execute("commit")
        at.sync()
        assert rows(there / "app.db") == 400
        add_rows(database)
    at.sync()
    assert rows(here / "app.db") == rows(there / "app.db") == 500 and not paths(at, "conflicts")


@both_sides
def test_a_database_that_is_open_is_not_replaced(mirror, sides):
    at = mirror()
    here, there = sides(at)
    with contextlib.closing(connect(here / "app.db", "wal")) as database:
        at.sync()
        run("sqlite3", there / "app.db", "insert into t values ('rival')")
        assert at.sync(check=False).returncode == 1
        add_rows(database)
    at.sync(check=False)
    assert sorted(rows(path) for path in at.workspace.iterdir()) == [1, 100]


@both_sides
def test_commits_that_a_killed_program_left_in_its_log(mirror, sides):
    at = mirror({"keep": "keep"})
    here, there = sides(at)
    (here / "d").mkdir()
    script = "pragma journal_mode=wal; create table t(v); insert into t values (1)"
    run("sqlite3", here / "d/app.db", script, ".system kill -9 $PPID", check=False)
    at.sync()
    assert (here / "d/app.db-wal").stat().st_size > 0 and rows(there / "d/app.db") == 1

    # The stale log must not be played into the version that arrives.
    run("sqlite3", there / "d/app.db", "insert into t values (2), (3)")
    at.sync()
    assert rows(here / "d/app.db") == 3
    run("sqlite3", here / "d/app.db", "insert into t values (4)", ".system kill -9 $PPID", check=False)
    at.sync()
    shutil.rmtree(there / "d")
    assert at.sync().stderr == "" and os.listdir(here) == ["keep"]


def test_names_like_side_files_cross_unless_they_are_ones(mirror):
    at = mirror({"travel": "text", "travel-journal": "text", ".hermitignore": "private.db\n"})
    connect(at.workspace / "private.db", "delete").close()
    told = at.shell("cp travel-journal great-wal; echo planted > private.db-journal").stderr
    assert (at.workspace / "great-wal").exists()
    assert "held: private.db-journal" in told and not (at.workspace / "private.db-journal").exists()


@both_sides
def test_a_log_that_both_sides_have_the_start_of_is_no_conflict(mirror, sides):
    at = mirror({"log": "0\n"})
    here, there = sides(at)
    at.sandbox.relay.freeze()
    (here / "log").write_text("0\n1\n")
    (there / "log").write_text("0\n1\n2\n")
    at.sandbox.relay.thaw()
    at.sync()
    assert contents(here) == contents(there) == {"log": b"0\n1\n2\n"}


@pytest.mark.parametrize("size", [4096, 9 << 20])
@pytest.mark.parametrize("side", ["host", "sandbox"])
def test_writes_to_a_mapped_page_that_is_dirty_already_are_found(mirror, sandbox, side, size):
    at = mirror({"file": bytes(size)})
    here, there = (at.workspace, sandbox.root) if side == "host" else (sandbox.root, at.workspace)
    with open(here / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for word in (b"first", b"again"):
            mapped[:5] = word
            time.sleep(0.1)  # for the file's times to be trusted
            at.sync()
            assert (there / "file").read_bytes()[:5] == word
        daemon = at.status()["pid"]
        at.unmount()
        wait_until(lambda: daemon not in at.rig.processes() and not at.rig.agents())
        mapped[:5] = b"final"
    Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert (there / "file").read_bytes()[:5] == b"final"


@pytest.mark.parametrize("journal_mode", ["delete", "truncate", "persist"])
def test_a_database_in_exclusive_mode_crosses_between_transactions(mirror, sandbox, journal_mode):
    at = mirror({"other": "other"})
    with contextlib.closing(connect(sandbox.root / "db", journal_mode)) as database:
        database.execute("pragma locking_mode=exclusive")
        add_rows(database)
        at.sync()
        assert rows(at.workspace / "db") == 100
        database.execute("begin")
        add_rows(database)
        at.sync(check=False)
        assert rows(at.workspace / "db") == 100


@pytest.mark.parametrize("journal_mode", ["truncate", "persist"])
def test_a_spent_journal_goes_with_its_database(mirror, sandbox, journal_mode):
    at = mirror({"other": "other", "data/note": "note"})
    connect(at.workspace / "data/db", journal_mode).close()
    at.shell("rm -r data")
    at.sync()
    assert os.listdir(at.workspace) == os.listdir(sandbox.root) == ["other"]


def test_a_text_with_the_name_of_a_side_file_is_an_ordinary_file(mirror, sandbox):
    at = mirror({"app-journal": "dear diary", "app-wal": "my notes", "app-shm": "more notes"})
    connect(at.workspace / "db", "delete").close()
    (at.workspace / "db").rename(at.workspace / "app")
    at.shell("rm app")
    assert contents(at.workspace) == contents(sandbox.root) and len(contents(sandbox.root)) == 3
