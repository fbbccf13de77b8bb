"""Remote mode with --write-behind: what it saves, and what becomes of a change that is acknowledged but not yet made.

A frozen link keeps changes on their way. A call that returns meanwhile has not waited for the sandbox.
"""

import concurrent.futures
import contextlib
import os
import random
import signal
import sqlite3
import stat
from pathlib import Path

import pytest

from rig import Mount, contents, kill, populate, signal_all, stop, wait_until
from rig.disks import fill_up, small_disk
from rig.syscalls import fsync_path, outcome

pytestmark = pytest.mark.backends("ssh")
FLAG = "--write-behind"
GIT = "git -c user.name=n -c user.email=n@example.com -c gc.auto=0"


@pytest.fixture
def behind(mount, sandbox):
    """Mounts `files`, and reads them all, so that nothing has to be fetched later."""

    def mounted(files, *options):
        populate(sandbox.root, files)
        at = mount(FLAG, *options)
        contents(at.path)
        return at

    return mounted


@contextlib.contextmanager
def frozen(at):
    at.sandbox.relay.freeze()
    yield
    at.sandbox.relay.thaw()


def texts(root):
    return {name: data.decode() for name, data in contents(root).items()}


def state(at):
    return at.status()["write_behind"]


def refused(at):
    return [entry["path"] for entry in state(at)["refused"]]


def save(path, text):
    draft = path.with_name("draft")
    draft.write_text(text)
    draft.rename(path)


@pytest.mark.plain_build
@pytest.mark.link(rtt_ms=20)
def test_everyday_programs_do_not_wait_for_each_file(rig, mount, sandbox):
    files = {f"src/d{i // 10}/f{i}.h": f"#define N {i}\n" * 50 for i in range(100)}
    plain = populate(rig.folder("plain") / "repository", files)
    rig.run("sh", "-ec", f"git init -q; git add .; {GIT} commit -qm first; tar -cf ../src.tar src", cwd=plain)
    rig.run("cp", "-a", plain, sandbox.root)
    at = mount(FLAG)
    # Each of git's lock files takes three round trips, and each append to one of its logs takes one.
    jobs = {
        "git ls-files | xargs sed -i s/define/DEFINE/": 15,
        f"{GIT} commit -qam edit; git rev-parse HEAD^{{tree}}": 30,
        "git checkout -q HEAD~1; git diff-files --name-only; git status --short": 30,
        "cp -r src copy": 8,
        "rm -r src": 4,
        f"tar -xf {plain}/../src.tar --no-same-owner; stat -c '%n %a %Y %h' src/d1 src/d1/*": 4,
    }
    for script, most in jobs.items():
        before = at.link()["round_trips"]
        assert rig.run("sh", "-ec", script, cwd=at.path).stdout == rig.run("sh", "-ec", script, cwd=plain).stdout
        at.sync()
        spent = at.link()["round_trips"] - before
        print(spent, script)
        assert spent <= most, script
        for folder in ["src", "copy"]:
            assert contents(sandbox.root / folder) == contents(plain / folder), script
    at.shell("git fsck --strict")


@pytest.mark.concurrent
def test_changes_show_at_once_and_look_the_same_after_the_answer(rig, behind, sandbox):
    at = behind({"old": "old", "gone/file": "", "kept": "kept", "moved": "moved"})

    def look():
        found = {str(path.relative_to(at.path)): path.lstat() for path in at.path.rglob("*")}
        return {name: (s.st_ino, s.st_mode, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items()}

    reader = rig.enter_context((at / "old").open())
    with frozen(at):
        populate(at / "new", {"deep/file": "new", "empty": ""})
        save(at / "old", "saved")
        (at / "kept").write_text("rewritten")
        (at / "moved").rename(at / "new/moved")
        (at / "link").symlink_to("kept")
        os.link(at / "new/deep/file", at / "second")
        os.chmod(at / "new/deep", 0o700)
        os.utime(at / "new/empty", (5, 5))
        (at / "gone/file").unlink()
        (at / "gone").rmdir()
        assert outcome(os.mkdir, at / "new") == "EEXIST"
        assert sorted(os.listdir(at.path)) == ["kept", "link", "new", "old", "second"]
        assert [(at / name).read_text() for name in ["link", "old", "second"]] == ["rewritten", "saved", "new"]
        assert (at / "second").stat().st_blocks > 0
        foreseen = look()
        assert state(at)["outstanding"] > 10 and texts(sandbox.root)["old"] == "old"
    assert at.shell("cat old new/moved link; stat -c ' %a %Y' new/empty").stdout == "savedmovedrewritten 644 5\n"
    assert (look(), reader.read()) == (foreseen, "old")
    reader.close()
    assert contents(at.path) == contents(sandbox.root)
    (journal,) = rig.state.rglob("write-behind.journal")
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    assert at.unmount().stderr == "" and journal.stat().st_size < 200


def test_a_new_folder_shows_a_rivals_change_once_it_is_answered(behind, sandbox):
    at = behind({})
    with frozen(at):
        (at / "new").mkdir(0o700)
        (sandbox.root / "new").mkdir(0o750)
        assert stat.S_IMODE((at / "new").stat().st_mode) == 0o700
    at.sync()
    assert stat.S_IMODE((at / "new").stat().st_mode) == 0o750


def test_what_cannot_be_foreseen_waits(rig, behind, sandbox):
    at = behind({"quiet/large": bytes(5 << 20)})
    with concurrent.futures.ThreadPoolExecutor(1) as pool, frozen(at):
        requests = at.link()["requests"]
        (sandbox.root / "index.lock").touch()
        taken = pool.submit(outcome, os.open, at / "index.lock", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        wait_until(lambda: at.link()["requests"] > requests or taken.done())
    assert taken.result() == "EEXIST"
    before = at.link()["round_trips"]
    (at / "quiet/large").rename(at / "quiet/moved")
    assert (sandbox.root / "quiet/moved").exists() and at.link()["round_trips"] > before
    at.unmount()

    sandbox.root = small_disk(rig, 256)
    sandbox.source = f"box:{sandbox.root}"
    fill_up(sandbox.root)
    at = Mount(rig, sandbox, FLAG)
    assert (outcome((at / "new").write_text, "text"), refused(at)) == ("ENOSPC", [])


def test_a_rivals_file_is_never_overwritten_unseen(rig, behind, sandbox):
    names = ["saved", "rewritten", "removed"]
    at = behind(dict.fromkeys([*names, "folder/file"], "first"))
    with frozen(at):
        populate(sandbox.root, dict.fromkeys([*names, "created", "folder/late", "both/theirs"], "rival"))
        save(at / "saved", "my save")
        (at / "rewritten").write_text("my rewrite")
        (at / "removed").unlink()
        (at / "created").write_text("my file")
        (at / "created").rename(at / "renamed")
        (at / "folder/file").unlink()
        (at / "folder").rmdir()
        populate(at.path, {"both/mine": "mine", "unrelated": "mine"})
    assert [outcome(fsync_path, at / "unrelated") for _ in range(2)] == ["EIO", None]
    theirs = dict.fromkeys([*names, "created", "folder/late", "both/theirs"], "rival")
    expected = theirs | {"draft": "my save", "both/mine": "mine", "unrelated": "mine"}
    assert texts(sandbox.root) == texts(at.path) == expected

    stopped, run = at.exec("touch", "ran", check=False), at.exec("true")
    assert stopped.returncode == 125 and not (sandbox.root / "ran").exists()
    assert refused(at) == [*names, "created", "folder", "renamed"]
    copies = Path(state(at)["copies"])
    assert texts(copies) == {"saved": "my save", "rewritten": "my rewrite", "renamed": "my file"}
    status, synced, ended = rig.hermitfs("status", at.path), at.sync(check=False), at.unmount(check=False)
    assert synced.returncode == ended.returncode == 1 and texts(sandbox.root) == expected
    for text in [stopped.stderr, run.stderr, status.stdout, synced.stderr, ended.stderr]:
        assert "rewritten: it was changed in the sandbox" in text and str(copies) in text
    assert "--discard" in rig.hermitfs("recreate", sandbox.source, check=False).stderr

    at = Mount(rig, sandbox, "--no-write-behind")
    for name in ["saved", "rewritten", "created"]:
        (at / name).rename(at / f"{name}.theirs")
    assert at.sync(check=False).returncode == 1 and refused(at) == ["removed", "folder"]
    assert [(at / name).read_text() for name in ["saved", "rewritten", "renamed", "rewritten.theirs"]] == [
        "my save",
        "my rewrite",
        "my file",
        "rival",
    ]
    kept = Path(at.sync("--discard-refused").stderr.split()[-1])
    assert texts(kept)["saved"] == "my save" and not copies.exists()
    assert at.unmount().stderr == "" and texts(sandbox.root)["removed"] == "rival"


def test_nothing_builds_on_a_change_that_was_refused(behind, sandbox):
    at = behind({"logs/a": "only copy", ".git/HEAD": "old"})
    with frozen(at):
        populate(sandbox.root, {"moved": "rival", "new": "rival"})
        (at / "logs/a").rename(at / "moved")
        (at / "new").write_text("mine")
    wait_until(lambda: refused(at) == ["moved", "new"])
    (at / ".git/HEAD.lock").write_text("new")
    until_told = [(os.unlink, at / "new"), (os.rename, at / ".git/HEAD.lock", at / ".git/HEAD")]
    until_resolved = [
        (Path.write_text, at / "logs/a", "again"),
        (os.unlink, at / "logs/a"),
        (os.rename, at / "logs", at / "elsewhere"),
        (Path.write_text, at / "new", "again"),
    ]
    assert {outcome(*call) for call in until_told + until_resolved} == {"EIO"}
    assert at.sync(check=False).returncode == 1
    assert [outcome(*call) for call in until_told + until_resolved] == [None] * 2 + ["EIO"] * 4
    (at / "moved").unlink()
    at.sync()
    assert texts(sandbox.root) == {"moved": "only copy", "new": "mine", ".git/HEAD": "new"}


def test_a_disk_that_fills_up_meanwhile_costs_no_byte(rig, sandbox):
    sandbox.root = populate(small_disk(rig, 40 << 10), {"good": "precious", ".git/HEAD": "old"})
    sandbox.source = f"box:{sandbox.root}"
    at, text = Mount(rig, sandbox, FLAG), "new" * 5000
    contents(at.path)
    with frozen(at):
        filler = fill_up(sandbox.root)
        save(at / "good", text)
        (at / ".git/object").write_text("object")
    assert "draft: No space left" in at.sync(check=False).stderr
    assert (at / "good").read_text() == "precious" and texts(Path(state(at)["copies"]))["good"] == text
    filler.unlink()
    (at / ".git/HEAD.lock").write_text("new")
    assert outcome(os.rename, at / "draft", at / "good") == "EIO"
    assert outcome(os.rename, at / ".git/HEAD.lock", at / ".git/HEAD") == "ENOSPC"
    assert "delivered the changes to draft" in at.sync().stderr
    (at / ".git/HEAD.lock").rename(at / ".git/HEAD")
    assert texts(at.path) == texts(sandbox.root) == {"good": text, ".git/HEAD": "new", ".git/object": "object"}


@pytest.mark.parametrize("arrived", [False, True])
def test_the_next_mount_delivers_a_killed_daemons_changes_once(rig, behind, sandbox, arrived):
    at = behind({"a": "a", "b": "b", "removed": ""})
    daemon = at.status()["pid"]
    stopped = rig.agents()
    for pid in stopped:
        stop(pid)
    for source, target in ["ac", "ba", "cb"]:
        (at / source).rename(at / target)
    (at / "removed").unlink()
    populate(at.path, {"folder/file": "new", "last": "last"})
    expected = {"a": "b", "b": "a", "folder/file": "new", "last": "last"}
    if arrived:
        waits = at.link()["round_trips"]
        rig.start(rig.binary, "sync", at.path)  # whoever waits has the last batch sent
        wait_until(lambda: at.link()["round_trips"] > waits)
        stop(daemon)
        signal_all(stopped, signal.SIGCONT)
        wait_until(lambda: (sandbox.root / "last").exists() and (sandbox.root / "last").read_text())
        (sandbox.root / "folder/file").rename(sandbox.root / "removed")
        expected["removed"] = expected.pop("folder/file")
    kill([daemon])
    kill(rig.agents())
    if not arrived:
        ended = at.unmount(check=False)
        assert ended.returncode == 1 and "mount it to deliver them" in ended.stderr
    at = Mount(rig, sandbox, at=at.path)
    assert "delivering" in at.result.stderr and state(at)["on"]
    assert texts(sandbox.root) == texts(at.path) == expected
    assert at.unmount().stderr == ""


def test_what_was_never_delivered_outlives_the_sandboxs_record(rig, behind, sandbox):
    at = behind({})
    sandbox.relay.freeze()
    save(at / "file", "new")
    assert rig.hermitfs("list").stderr == ""
    kill([at.status()["pid"]])
    for command in ("status", at.path), ("list",), ("doctor",):
        done = rig.hermitfs(*command, check=False)
        assert "may lack changes that write-behind has kept" in done.stdout + done.stderr
    at.unmount(check=False)
    said = rig.hermitfs("recreate", sandbox.source, "--forget").stderr
    (copies,) = (rig.state / "refused").iterdir()
    assert str(copies) in said and texts(copies) == {"file": "new"}


@pytest.mark.plain_build
@pytest.mark.timeout(240)
def test_changes_outlast_a_link_that_is_down(rig, behind, sandbox):
    at = behind({"file": "old"})
    sandbox.relay.freeze()
    save(at / "file", "new")
    wait_until(lambda: at.link()["state"] == "down", 90)
    assert outcome((at / "other").write_text, "") == "EIO" and state(at)["outstanding"] > 0
    assert at.sync(check=False).returncode == 1
    sandbox.relay.cut()
    sandbox.relay.thaw()
    wait_until(lambda: state(at)["outstanding"] == 0, 90)
    assert texts(sandbox.root) == texts(at.path) == {"file": "new"}


def random_change(root, chance):
    def path():
        return root.joinpath(*chance.choices("ab", k=chance.randint(0, 2)), chance.choice("abcde"))

    data = chance.randbytes(chance.choice([0, 10, 5000, 200_000]))
    function, *arguments = chance.choice(
        [
            (Path.write_bytes, path(), data),
            (Path.write_bytes, path(), data),
            (Path.read_bytes, path()),
            (os.mkdir, path()),
            (os.rmdir, path()),
            (os.unlink, path()),
            (os.rename, path(), path()),
            (os.link, path(), path()),
            (os.chmod, path(), chance.choice([0o700, 0o755])),
            (os.truncate, path(), len(data)),
            (lambda folder: sorted(os.listdir(folder)), path().parent),
        ]
    )
    return outcome(function, *arguments)


@pytest.mark.concurrent
@pytest.mark.link(rtt_ms=4)
def test_random_changes_match_a_disk_through_cuts_and_kills(rig, mount, sandbox, mode):
    at, plain = mount(FLAG, mode=mode), rig.folder("plain")
    top = "node_modules"  # which a mirror's sandbox stores
    (at / top).mkdir()
    seed = os.environ.get("RANDOM_SEED", "behind")
    ours, theirs = random.Random(seed), random.Random(seed)
    for turn in range(int(os.environ.get("MODEL_ROUNDS", 4))):
        daemon = at.status()["pid"]
        for step in range(150):
            assert random_change(at / top, ours) == random_change(plain, theirs), (turn, step)
            if step == 75:
                kill(rig.agents()) if turn % 3 == 2 else sandbox.relay.cut()
        if turn % 2:
            kill([daemon])
            at = Mount(rig, sandbox, at=at.path, mode=mode, workspace=at.workspace)
        at.sync()
        assert contents(sandbox.root / top) == contents(at / top) == contents(plain)


@pytest.mark.link(rtt_ms=4)
def test_git_commits_on_both_sides_at_once(rig, mount, sandbox):
    populate(sandbox.root, {"host/0": "", "sandbox/0": ""})
    rig.run("sh", "-ec", f"git init -q; git add .; {GIT} commit -qm first", cwd=sandbox.root)
    at = mount(FLAG)

    def commit(side, folder):
        for number in range(4):
            populate(folder / side, {f"{number}-{i}": f"{side} {number} {i}" for i in range(5)})
            script = f"git add {side} && {GIT} commit -qm {side} -- {side}"
            wait_until(lambda: rig.run("sh", "-c", script, cwd=folder, check=False).returncode == 0, 90)  # noqa: B023

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(commit, ["host", "sandbox"], [at.path, sandbox.root]))
    at.sync()
    subjects = at.shell("git fsck --strict --no-dangling; git log --format=%s").stdout.split()
    assert sorted(subjects) == ["first"] + ["host"] * 4 + ["sandbox"] * 4


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_keeps_every_commit_through_a_killed_daemon(rig, behind, sandbox, journal):
    at = behind({})
    daemon, database = at.status()["pid"], sqlite3.connect(at / "db", isolation_level=None)
    database.executescript(f"pragma journal_mode={journal}; create table t(n)")
    for number in range(10):
        database.execute("insert into t values (?)", [number])
    if journal == "wal":  # its index is mapped, and would fault once the mount is dead
        database.close()
    kill([daemon])
    database.close()
    Mount(rig, sandbox, at=at.path)
    with contextlib.closing(sqlite3.connect(sandbox.root / "db")) as database:
        assert database.execute("select count(*), * from pragma_integrity_check, t").fetchone()[:2] == (10, "ok")


@pytest.mark.link(rtt_ms=20)
def test_the_flag_is_suggested_remembered_and_seen_by_the_history(rig, mount, sandbox):
    workspace = populate(rig.folder("workspace"), {"file": "old"})
    at = mount(workspace=workspace)
    assert FLAG not in rig.hermitfs("status", at.path).stdout
    while FLAG not in rig.hermitfs("status", at.path).stdout:
        for number in range(30):
            os.utime(at / "file", (number, number))
    assert not state(at)["on"]
    at.unmount()
    mount(FLAG, workspace=workspace).unmount()
    at, second = mount(workspace=workspace), mount()
    assert state(at)["on"] and not state(second)["on"] and "another mount" in second.result.stderr
    second.unmount()

    save(at / "file", "new")
    rig.hermitfs("pull", at.path)
    assert texts(workspace) == {"file": "new"}
    at.unmount()
    assert not state(mount("-o", "no_write_behind"))["on"]
