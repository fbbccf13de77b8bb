"""A name in a mirror mount passes from one side to the other, sooner than sync can tell."""

import contextlib
import sqlite3
import sys

import pytest

from rig import contents, populate, wait_until

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.link(rtt_ms=20)]

FILES = {".gitignore": "*.o\nout/\n", "keep.c": "keep", "src/a.c": "a", "src/b.c": "b", "src/out": "a file"}
FILES |= {"but/.gitignore": "!*.o\n", "but/kept.o": "old"}
UNDER_AN_EXCEPTION = "exec 3>> but/open.o; echo 1 >&3; echo new | tee but/kept.o but/new.o; {}; echo 2 >&3; cat but/*.o"
RELEASED = "printf '*.log\\nd\\n' > src/.gitignore; mkdir src/d; echo 1 | tee src/d/f src/x.log; sleep 0.3; {}"
# Two busy logs draw the handover out. The others are written and closed at some point of it.
CLOSED_MIDWAY = """
    for log in a b; do (for n in $(seq 60); do echo $n; sleep 0.005; done > src/$log.log) & done
    for pause in 12 15 18 21 24 27; do (echo early; sleep 0.$pause; echo late) > src/$pause.log & done
    sleep 0.1; {}; wait"""
CRASHED = "sqlite3 x.db '.dbconfig no_ckpt_on_close on' 'pragma journal_mode=wal' 'create table t(a)'; "
LOG_FIRST = CRASHED + "echo y.db >> .gitignore; {}; sqlite3 y.db .tables; rm -f x.db* y.db"
LINK_OVER = "mkdir out; echo built > out/f; cp -p keep.c saved; "
NEW_VENV = (
    "for v in {names}; do mkdir $v; echo home > $v/pyvenv.cfg; mkdir $v/z; echo 1 > $v/z/f; cat $v/z/f; {end}; done"
)
INSIDE = (
    "mkdir src/in; cd src/in; echo 1 > old; {}; mkdir d; echo 2 | tee -a old d/f ../a.c; cat old; ls . .. ../../src"
)
SCRIPTS = {
    "a file comes back from under a link": LINK_OVER + "ln -sf out/f keep.c; mv saved keep.c",
    "it is removed first": LINK_OVER + "rm keep.c; ln -s out/f keep.c; rm keep.c; cp -p saved keep.c",
    "a file becomes an ignored folder": "rm src/out; mkdir src/out; echo new > src/out/f",
    "it is renamed away": "mv src/out src/in; mkdir src/out; echo new > src/out/f",
    "a folder is made again": """
        for pause in 0 0.005 0.01 0.02 0.04; do
            rm -r src; sleep $pause; mkdir -p src/deep; echo $pause > src/deep/a.o; cat src/deep/a.o; rm src/deep/a.o
        done; echo last > src/deep/a.o""",
    "a folder with ignored files is removed again and again": """
        for n in 0 1 2 3 4 5 6 0 1 2; do
            rm -rf d; mkdir -p d/e; echo $n > d/e/x.c; echo $n > d/e/x.o; echo $n > d/y.o; sleep 0.0$n
        done; rm -r d; sleep 0.1; ls""",
    "a new file is ignored": "echo precious > src/n.log; echo '*.log' >> .gitignore; cat src/n.log",
    "changed files are ignored": "echo new > src/a.c; rm src/b.c; echo '*.c' > src/.gitignore; ls src; cat src/a.c",
    "an open file is ignored": """
        exec 3> x; mv x x.log; echo 1 >&3; echo '*.log' >> .gitignore; echo 2 >&3; cat x.log; echo 3 >&3""",
    "a log is ignored while it is appended to": """
        for n in $(seq 30); do echo $n >> x.log; sleep 0.005; done &
        sleep 0.05; echo '*.log' >> .gitignore; wait $!; cat x.log""",
    "the rules were opened first": "exec 3>> .gitignore; echo precious > n.log; echo '*.log' >&3; cat n.log",
    "the rules ignore themselves": """
        mkdir v; echo '*' > v/.gitignore; echo new > v/f; echo '*' > src/t; mv src/t src/.gitignore
        echo .gitignore >> .gitignore; cat .gitignore v/.gitignore src/.gitignore""",
    "an editor saves the rules": "echo new > src/a.c; sed -i 's,out/,src/,' .gitignore; cat src/a.c; rm src/b.c",
    "open rules get their name": "exec 3> t; mv t src/.gitignore; echo new > src/a.c; echo a.c >&3; cat src/a.c",
    "an exception is removed": UNDER_AN_EXCEPTION.format("rm but/.gitignore"),
    "an exception is renamed away": UNDER_AN_EXCEPTION.format("mv but/.gitignore src/rules.txt"),
    "an exception is emptied": UNDER_AN_EXCEPTION.format(": > but/.gitignore"),
    "an exception is cut short": UNDER_AN_EXCEPTION.format("truncate -s 0 but/.gitignore"),
    "a reader follows": "exec 3< keep.c; echo keep.c >> .gitignore; echo more >> keep.c; cat <&3",
    "a hard-linked file follows": "exec 3> x.log; ln x.log y.log; echo '*.log' >> .gitignore; echo 1 >&3; rm y.log",
    "a lock follows": "exec 3< keep.c; flock 3; echo keep.c >> .gitignore; flock -n keep.c echo got || echo held",
    "a lock follows to the sandbox": "exec 3< keep.c; flock 3; mv keep.c k.o; flock -n k.o echo got || echo held",
    "a lock follows to the host": "exec 3> k.o; flock 3; mv k.o k.c; flock -n k.c echo got || echo held",
    "a folder with an open file is ignored": "exec 3>> src/a.c; echo 1 >&3; mv src out; echo 2 >&3; cat out/a.c; ls",
    "a folder's files part while they are open": """
        mkdir -p but/d/e; exec 3> but/d/e/x.o 4> but/d/e/x.c; echo 1 >&3; echo 1 >&4
        mv but/d d; echo 2 >&3; echo 2 >&4; cat d/e/*; ls but""",
    "a folder with an open file becomes a venv": "exec 3>> src/a.c; : > src/pyvenv.cfg; echo 1 >&3; cat src/a.c",
    "a new folder becomes a venv": NEW_VENV.format(names="1 2 3 4", end=":"),
    "a venv is made again and again": NEW_VENV.format(names="v v v v", end="rm -r $v") + "; ls",
    "a program is in a folder that becomes a venv": INSIDE.format(": > ../pyvenv.cfg"),
    "a program is in a folder that is ignored": INSIDE.format("echo src/ >> ../../.gitignore"),
    "files are closed while they are ignored": CLOSED_MIDWAY.format("echo '*.log' >> .gitignore"),
    "files are closed while their folder is renamed": CLOSED_MIDWAY.format("mv src out"),
    "files are closed while their folder becomes a venv": CLOSED_MIDWAY.format(": > src/pyvenv.cfg"),
    "a save in progress is ignored": "set -C; exec 3> src/.x.tmp; echo src/ >> .gitignore; ls -A src; rm src/.x.tmp",
    "a log is moved before its database": LOG_FIRST.format("mv x.db-wal y.db-wal; sleep 0.3; ls y*; mv x.db y.db"),
    "a log is copied before its database": LOG_FIRST.format("cp x.db-wal y.db-wal; cp x.db y.db"),
    "a name only looks like a log": "echo trip >> .gitignore; echo 1 > trip-journal; echo 2 >> trip-journal; ls",
    "ignored files are released": RELEASED.format("rm src/.gitignore; echo 2 | tee -a src/x.log src/d/f; ls src"),
    "their rules are emptied": RELEASED.format(": > src/.gitignore; cat src/x.log src/d/f; echo 2 >> src/x.log"),
}


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_it_ends_as_on_a_disk(rig, mirror, script, flags):
    at = mirror(FILES, *flags)
    disk = populate(rig.folder("disk"), FILES)
    contents(at.path)
    assert rig.run("sh", "-ec", script, cwd=at.path).stdout == rig.run("sh", "-ec", script, cwd=disk).stdout
    assert contents(at.path) == contents(disk)
    at.sync()
    assert contents(at.path) == contents(at.sandbox.root) == contents(disk)


@pytest.mark.parametrize("ours", ["", "ours\n"])
def test_an_open_file_that_is_ignored_keeps_what_a_command_wrote_to_it(mirror, ours):
    at = mirror(FILES | {"x.log": "old\n"})
    with open(at / "x.log", "a") as log:
        at.shell("echo theirs >> x.log")
        print(ours, end="", file=log, flush=True)
        (at / ".gitignore").write_text("*.log\n")
    at.sync(check=False)
    versions = {data for name, data in contents(at.path).items() if name.startswith("x.log")}
    assert versions == {b"old\ntheirs\n", *[b"old\nours\n"] * bool(ours)}


@pytest.mark.parametrize("handover", ["echo src/ >> .gitignore", "mv src out", ": > src/pyvenv.cfg"])
def test_a_file_that_a_command_holds_open_keeps_both_versions(rig, mirror, handover):
    at = mirror(FILES)
    with open(at.sandbox.root / "src/a.c", "a") as theirs:
        rig.run("sh", "-ec", f"echo ours > src/a.c; {handover}", cwd=at.path)
        theirs.write(" and theirs")
    at.sync(check=False)
    folder = "out" if handover.startswith("mv") else "src"
    shown = contents(at.path)
    assert shown.pop(f"{folder}/a.c") == b"ours\n"
    assert [data for name, data in shown.items() if "a.c" in name] == [b"a and theirs"]


@pytest.mark.parametrize("handover", ["echo src/ >> .gitignore", ": > src/pyvenv.cfg", "mv src out", "mv src lib"])
def test_what_sync_never_sends_stays_in_its_folder(rig, mirror, handover):
    at = mirror(FILES)
    rig.run("sh", "-ec", f": > src/x.o; mkfifo src/pipe; ln -s /usr/bin/env src/link; {handover}", cwd=at.path)
    at.sync(check=False)
    folder = handover.split()[-1] if handover.startswith("mv") else "src"
    assert (at / folder / "pipe").is_fifo()
    assert (at / folder / "link").is_symlink()
    assert (at / "src").exists() == (folder == "src")
    if folder != "lib":
        assert at.exec(f"{folder}/link", "echo", "runs").stdout == "runs\n"


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
@pytest.mark.parametrize("copy", ["cp -a $0 v", "mkdir v; tar -c --sort=name -C $0 . | tar -x -C v"])
def test_a_python_environment_can_be_copied_in(rig, mirror, copy, flags):
    at, original = mirror(FILES, *flags), rig.folder("original")
    populate(original, {"bin/activate": "a", "lib/p/m.py": "m", "pyvenv.cfg": "home", "share/doc": "d"})
    (original / "bin/python").symlink_to("/usr/bin/env")
    rig.run("sh", "-ec", copy, original, cwd=at.path)
    at.sync(check=False)
    assert contents(at.sandbox.root / "v") == contents(original)
    assert at.exec("v/bin/python", "echo", "runs").stdout == "runs\n"


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
def test_python_makes_an_environment_that_commands_can_use_and_rm_removes_whole(rig, mirror, flags):
    at = mirror(FILES, *flags)
    for _ in range(2):
        rig.run(sys.executable, "-m", "venv", "--without-pip", "v", cwd=at.path)
        assert at.exec("v/bin/python", "-c", "import sys; print(sys.prefix)").stdout == f"{at.sandbox.root}/v\n"
        rig.run("rm", "-r", "v", cwd=at.path)
        assert not (at / "v").exists()
    at.sync()
    assert not (at / "v").exists()


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
@pytest.mark.parametrize("mark", ["echo '*' > .gitignore", ": > CACHEDIR.TAG"])
def test_a_build_folder_that_keeps_itself_out_is_removed_whole(rig, mirror, mark, flags):
    at = mirror(FILES, *flags)
    at.shell(f"mkdir build; cd build; {mark}; for d in a b c; do mkdir $d; touch $(seq -f $d/%g 15); done")
    rig.run("rm", "-r", "build", cwd=at.path)
    at.sync()
    assert not any((root / "build").exists() for root in (at.path, at.workspace, at.sandbox.root))


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
@pytest.mark.parametrize("again", ["mkdir $d; echo new > $d/p", "mkdir t; echo new > t/p; mv t $d"])
@pytest.mark.parametrize("first", [":", "echo '*' > $d/.gitignore; echo old > $d/f"], ids=["secret", "rules"])
def test_a_folder_that_the_host_keeps_for_a_hidden_file_can_be_made_again(rig, mirror, first, again, flags):
    names = ["d1", "d2", "d3", "d4"]
    at = mirror(FILES | {f"{name}/.env": "the host's" for name in names}, *flags)
    script = f"for d; do {first}; rm -r $d; test ! -e $d; {again}; cat $d/*; done"
    assert rig.run("sh", "-ec", script, "sh", *names, cwd=at.path).stdout == "new\n" * len(names)
    at.sync(check=False)
    for name in names:
        assert contents(at / name) == contents(at.sandbox.root / name) == {"p": b"new\n"}
        assert (at.workspace / name / ".env").read_text() == "the host's"


def test_a_large_file_that_is_being_rewritten_moves_with_its_folder(mirror):
    at = mirror(FILES)
    with open(at / "src/big", "wb", buffering=0) as file:
        for byte in b"abc":
            file.seek(0)
            file.write(bytes([byte]) * (30 << 20))
            at.exec("true")
        (at / "src").rename(at / "out")
    assert {*(at.sandbox.root / "out/big").read_bytes()} == {ord("c")}


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("pattern", ["*.db", "x.db*"])
def test_a_database_that_is_ignored_while_open_loses_no_row(rig, mirror, pattern, journal):
    at = mirror(FILES)

    def insert(row):
        return rig.run("sqlite3", at / "x.db", f"insert into t values({row})", check=False).returncode == 0

    with contextlib.closing(sqlite3.connect(at / "x.db", isolation_level=None)) as database:
        database.executescript(f"pragma journal_mode={journal}; create table t(a); begin; insert into t values(0)")
        (at / ".gitignore").write_text(pattern)
        assert not insert(-1)
        database.execute("commit")
        for row in (1, 3):
            assert insert(row)
            database.execute("insert into t values(?)", [row + 1])
    assert at.exec("sqlite3", "x.db", "select group_concat(a) from t").stdout == "0,1,2,3,4\n"


def test_an_ignored_database_has_its_log_beside_it(rig, mirror):
    at = mirror({".gitignore": "*.db\n"})
    with contextlib.closing(sqlite3.connect(at / "x.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table t(a); insert into t values(1)")
        at.sync()
        assert {*contents(at.workspace)} == {".gitignore"}
        assert {*contents(at.sandbox.root)} == {".gitignore", "x.db", "x.db-wal", "x.db-shm"}
    at.shell("sqlite3 x.db '.dbconfig no_ckpt_on_close on' 'insert into t values(2)'")
    assert rig.run("sqlite3", at / "x.db", "select group_concat(a) from t").stdout == "1,2\n"


def test_a_file_that_you_put_back_outlasts_the_link_that_a_command_had_left_there(mirror):
    at = mirror(FILES)
    at.shell("mkdir out; echo built > out/f; ln -sf out/f keep.c")
    saved = (at.workspace / "keep.c").rename(at.workspace / "saved")
    at.sync(check=False)
    (at.sandbox.root / "keep.c").unlink()
    saved.rename(at.workspace / "keep.c")
    at.sync()
    assert contents(at.workspace)["keep.c"] == contents(at.sandbox.root)["keep.c"] == b"keep"


def test_a_cut_connection_does_not_hide_a_new_file(rig, mirror):
    at = mirror(FILES)
    at.sandbox.relay.cut_after(100)
    rig.run("sh", "-ec", "seq 2000 > n.log; echo '*.log' >> .gitignore", cwd=at.path)
    assert (at / "n.log").read_text().endswith("\n2000\n")


@pytest.mark.plain_build
def test_the_rules_can_be_edited_without_the_link(mirror):
    at = mirror(FILES)
    at.sandbox.relay.refuse()
    at.sandbox.relay.cut()
    wait_until(lambda: at.link()["state"] != "up")
    (at / ".gitignore").write_text("*.log\n")
    assert (at.workspace / ".gitignore").read_text() == "*.log\n"
