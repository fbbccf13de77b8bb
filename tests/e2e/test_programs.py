"""Real programs that are hard on a filesystem."""

import os

import pytest

from rig import contents, populate

ADD_AND_RESET = """
for round in $(seq "$0"); do
  echo "$round" > counter
  git add counter
  git reset -q
done
"""


def test_git(rig, mount):
    check_git(rig, mount(), 10)


@pytest.mark.backends("local")
@pytest.mark.plain_build
@pytest.mark.timeout(600)
def test_git_for_a_thousand_rounds(rig, mount):
    check_git(rig, mount(), 1000)


def check_git(rig, at, rounds):
    files = {f"src{i % 5}/file{i}.c": b"int value = %d;\n" % i for i in range(30)}
    origin = populate(rig.folder("origin"), files)
    rig.run("sh", "-ec", "git init -q; git add .; git commit -qm first", cwd=origin)
    rig.run("git", "clone", "-q", f"file://{origin}", at / "clone")
    rig.run("sh", "-ec", ADD_AND_RESET, rounds, cwd=at / "clone")
    rig.run("sh", "-ec", "git add counter; git commit -qm second; git gc -q --prune=now", cwd=at / "clone")
    for clone in at / "clone", at.sandbox.root / "clone":
        checked = rig.run("git", "fsck", "--strict", "--full", cwd=clone)
        assert checked.stdout + checked.stderr == ""
        assert rig.run("git", "status", "--porcelain", cwd=clone).stdout == ""
        assert rig.run("git", "show", "HEAD:counter", cwd=clone).stdout == f"{rounds}\n"


@pytest.mark.concurrent
def test_sqlite_in_wal_mode_with_two_writers(rig, mount, sandbox, mode):
    at = mount(mode=mode)
    setup = "PRAGMA journal_mode=WAL; CREATE TABLE rows(writer, data); CREATE INDEX by_data ON rows(data);"
    assert rig.run("sqlite3", at / "db", setup).stdout == "wal\n"
    inserts = "INSERT INTO rows VALUES({}, randomblob(3000));" * 30 + "PRAGMA wal_checkpoint;"
    writers = [
        rig.start("sqlite3", "-cmd", ".timeout 60000", at / "db", inserts.replace("{}", str(i))) for i in range(2)
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    query = "PRAGMA integrity_check; SELECT count(*) FROM rows GROUP BY writer;"
    assert rig.run("sqlite3", at / "db", query).stdout == "ok\n30\n30\n"
    at.unmount()
    assert rig.run("sqlite3", sandbox.root / "db", query).stdout == "ok\n30\n30\n"


@pytest.mark.concurrent
def test_fio_verifies_what_it_wrote(rig, mount, sandbox, mode):
    at = mount(mode=mode)
    common = ["--size=2m", "--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--randseed=1"]
    jobs = [
        *("--name=sequential", "--rw=write", "--bs=256k"),
        *("--name=random", "--rw=randwrite", "--bsrange=1k-64k", "--fsync=16"),
        *("--name=mapped", "--rw=randwrite", "--bs=16k", "--ioengine=mmap"),
        *("--name=direct", "--rw=randwrite", "--bs=64k", "--direct=1"),
    ]
    assert rig.run("fio", f"--directory={at.path}", *common, *jobs).stdout.count("err= 0") == 4
    at.unmount()
    behind = rig.run("fio", f"--directory={sandbox.root}", "--verify_only", *common, *jobs[:-1])
    assert behind.stdout.count("err= 0") == 4


def test_tar_and_rsync_copy_a_tree_exactly(rig, mount, mode):
    source = populate(rig.folder("source"), {f"d{i % 3}/f{i}": os.urandom(i * 1000) for i in range(20)})
    rig.run("sh", "-ec", "chmod 400 d0/f0; chmod 755 d1/f1; ln -s ../d0/f0 d1/link; ln d2/f2 d2/twin", cwd=source)
    at = mount(mode=mode)
    (at / "untarred").mkdir()
    rig.run("sh", "-c", 'tar -c --format=posix . | tar -xp -C "$0"', at / "untarred", cwd=source)
    rig.run("rsync", "-aH", f"{source}/", at / "synced")
    for copy in at / "untarred", at / "synced":
        assert rig.run("rsync", "-aHcni", "--delete", f"{source}/", copy).stdout == ""
        assert contents(copy) == contents(source)
