"""Mirror mode: holes cost nothing, and a large file holds up no other command."""

import contextlib
import os
import sqlite3

import pytest

from rig import contents, wait_until
from rig.mirroring import both_sides, drafts, start

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.plain_build]
GIB = 1 << 30


def write_at(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def read_at(path, offset, size):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)


@both_sides
def test_holes_stay_holes(mirror, sides):
    at = mirror({"other": "other"})
    here, there = sides(at)
    before = at.sandbox.relay.bytes_carried()

    def check(name, size, marks):
        at.sync()
        assert (there / name).stat().st_size == size and (there / name).stat().st_blocks < 4096
        assert all(read_at(there / name, offset - 1, len(mark) + 2) == b"\0%s\0" % mark for offset, mark in marks)

    (here / "image").touch()
    os.truncate(here / "image", 400 * GIB)
    check("image", 400 * GIB, [])
    write_at(here / "image", 7 * GIB + 5, b"middle")
    check("image", 400 * GIB, [(7 * GIB + 5, b"middle")])
    os.truncate(here / "image", 500 * GIB)
    (here / "image").rename(here / "moved")
    check("moved", 500 * GIB, [(7 * GIB + 5, b"middle")])
    (here / "moved").rename(here / "again")
    check("again", 500 * GIB, [(7 * GIB + 5, b"middle")])
    assert at.sandbox.relay.bytes_carried() - before < 1 << 20


def test_undo_keeps_and_gives_back_holes(mirror):
    at = mirror({"image": "head", "other": "other"})
    os.truncate(at.workspace / "image", 20 * GIB)
    assert at.shell("echo small > image").stderr == ""
    at.rig.hermitfs("undo", at.path)
    for root in (at.workspace, at.sandbox.root):
        facts = (root / "image").stat()
        assert (facts.st_size, read_at(root / "image", 0, 5)) == (20 * GIB, b"head\0") and facts.st_blocks < 4096


@pytest.mark.concurrent
@pytest.mark.link(mbit=32)
def test_commands_run_while_another_ones_large_file_comes_down(mirror, sandbox):
    at, size = mirror({".hermitignore": "/new\n"}), 12 << 20
    before = sandbox.relay.bytes_carried()
    maker = start(at, f"head -c {size} /dev/urandom > new; mv new large")
    wait_until(lambda: drafts(at.workspace))
    (at / "input").write_text("input")
    told = at.shell("cp input output").stderr
    assert (at / "output").read_text() == "input"
    assert not (at.workspace / "large").exists() and "on its way: large" in told
    assert maker.wait(60) == 0
    assert contents(at.workspace) == contents(sandbox.root)
    assert sandbox.relay.bytes_carried() - before < 1.1 * size
    assert at.shell("true").stderr == ""


@pytest.mark.link(mbit=32)
def test_a_large_file_that_goes_while_it_comes_leaves_nothing(mirror, sandbox):
    at = mirror({"other": "other"})
    (sandbox.root / "large").write_bytes(os.urandom(16 << 20))
    wait_until(lambda: drafts(at.workspace))
    at.shell("rm large")
    assert os.listdir(at.workspace) == ["other"]


@both_sides
def test_a_busy_large_database_is_not_copied_for_each_command(mirror, sides):
    at = mirror()
    here, there = sides(at)
    with contextlib.closing(sqlite3.connect(here / "app.db", isolation_level=None)) as database:
        database.executescript("create table t(n, v); insert into t values (0, zeroblob(100 << 20))")
        database.executescript("create table busy(n); insert into busy values (0)")
        at.sync()
        copies = set()
        for _ in range(6):
            database.execute("update busy set n = n + 1")
            told = at.shell("true").stderr
            copies.add((there / "app.db").stat().st_mtime_ns)
        assert len(copies) <= 3 and "on its way: app.db" in told
        at.sync()
    with contextlib.closing(sqlite3.connect(there / "app.db")) as copy:
        assert copy.execute("select n from busy").fetchall() == [(6,)]
