"""Mirror mode: both sides' work is kept."""

import os
import pty
import random
import shutil
import stat
import time

import pytest

from rig import BACKENDS, Mount, contents, populate, run, wait_until
from rig.mirroring import both_sides, numbered, paths, start
from rig.unprivileged import UnprivilegedRig

# For what does not depend on the channel.
one_backend = pytest.mark.backends("ssh")


def test_the_first_sync_carries_modes_times_folders_and_links(rig, mount, sandbox):
    host = populate(rig.folder("workspace"), {"bin/run": "#!/bin/sh\n", "locked/file": "x", "nothing": ""})
    (host / "empty").mkdir(0o750)
    (host / "bin/alias").symlink_to("../bin/run")
    (host / "bin/run").chmod(0o751)
    os.utime(host / "bin/run", ns=(0, 1_600_000_000_123_456_789))
    (host / "locked").chmod(0o555)
    mount(mode="mirror", workspace=host)

    assert contents(sandbox.root) == contents(host)
    modes = {name: stat.S_IMODE((sandbox.root / name).stat().st_mode) for name in ("bin/run", "empty", "locked")}
    assert modes == {"bin/run": 0o751, "empty": 0o750, "locked": 0o555}
    assert (sandbox.root / "bin/run").stat().st_mtime_ns == 1_600_000_000_123_456_789
    assert os.readlink(sandbox.root / "bin/alias") == "../bin/run"


def test_a_command_brings_modes_times_folders_and_links(mirror):
    at = mirror({"old": "old"})
    at.shell("echo new > new; chmod 6750 new; touch -d @1600000000.123456789 new; mkdir empty; ln -s new link; rm old")
    host = at.workspace
    assert sorted(os.listdir(host)) == ["empty", "link", "new"]
    assert stat.S_IMODE((host / "new").stat().st_mode) == 0o750
    assert (host / "new").stat().st_mtime_ns == 1_600_000_000_123_456_789
    assert (at / "link").read_text() == "new\n"


@pytest.mark.concurrent
def test_changes_on_both_sides_during_a_command(mirror, sandbox):
    at = mirror({"c": "old"})
    command = start(at, "echo a > a; while [ ! -e go ]; do sleep 0.05; done")
    wait_until(lambda: "a" in contents(at.workspace))
    populate(at.workspace, {"b": "b", "c": "edited"})
    wait_until(lambda: contents(sandbox.root).get("c") == b"edited")
    (at / "go").touch()
    assert command.wait(30) == 0
    assert contents(at.workspace) == contents(sandbox.root) == {"a": b"a\n", "b": b"b", "c": b"edited", "go": b""}


@one_backend
def test_a_file_being_written_waits_for_its_close(mirror, sandbox):
    at = mirror({"slow": "old"})
    opened = time.monotonic()
    with open(at.workspace / "slow", "w") as file:
        file.write("half")
        file.flush()
        (at.workspace / "other").write_text("other")
        wait_until((sandbox.root / "other").exists)
        # After a second the file goes as it is, and a busy machine can hold this test up for as long.
        assert (sandbox.root / "slow").read_text() == "old" or time.monotonic() - opened > 0.9
    wait_until(lambda: contents(sandbox.root) == contents(at.workspace))


@one_backend
def test_rival_edits_keep_both(mirror, sandbox):
    at = mirror({"file": "base", "doomed": "base", "shape": "base"})
    at.unmount()
    populate(at.workspace, {"file": "host", "doomed": "edited", "shape": "edited"})
    for name in ("doomed", "shape"):
        (sandbox.root / name).unlink()
    populate(sandbox.root, {"file": "sandbox", "shape/inner": "inner"})
    at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)

    file_copy, shape_copy = paths(at, "conflicts")
    assert file_copy.startswith("file.conflict-") and file_copy in at.result.stderr
    wanted = {"file": b"host", file_copy: b"sandbox", "doomed": b"edited", "shape": b"edited"}
    assert contents(at.workspace) == contents(sandbox.root) == wanted | {f"{shape_copy}/inner": b"inner"}
    (at / file_copy).unlink()
    at.sync()
    assert paths(at, "conflicts") == [shape_copy]


@one_backend
def test_a_new_conflict_unsettles_one_sync(mirror, sandbox):
    at = mirror({"file": "base"})
    sandbox.relay.freeze()
    (sandbox.root / "file").write_text("sandbox")
    (at.workspace / "file").write_text("host")
    sandbox.relay.thaw()
    first = at.sync(check=False)
    assert first.returncode == 1 and "conflict: file" in first.stderr
    assert at.sync().stderr == ""


@one_backend
@pytest.mark.parametrize("mounted", [True, False], ids=["mounted", "unmounted"])
@pytest.mark.parametrize("files", [{}, {"other": "other"}, {"a": "older", "gone": "older"}], ids=str)
def test_a_recreated_sandbox_is_seeded_and_never_mirrored_back(mirror, sandbox, mounted, files):
    at = mirror({"a": "a", "d/b": "b"})
    if not mounted:
        at.unmount()
    replacement = populate(sandbox.root.with_name("replacement"), files)
    sandbox.relay.freeze()  # or the mirror may make a root of its own between the two renames
    sandbox.root.rename(sandbox.root.with_name("removed"))
    replacement.rename(sandbox.root)
    sandbox.relay.thaw()
    shutil.rmtree(sandbox.root.with_name("removed"))
    if not mounted:
        at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)

    assert at.shell("cat a d/b").stdout == "ab"
    at.sync()
    assert contents(at.workspace) == {"a": b"a", "d/b": b"b"}
    extra = {name: text for name, text in contents(sandbox.root).items() if name not in ("a", "d/b")}
    assert sorted(extra.values()) == sorted(text.encode() for text in files.values())
    assert paths(at, "left_alone") == sorted(extra)


@pytest.mark.backends("local")
def test_a_root_deleted_under_its_bind_mount_is_not_an_emptied_one(mirror, sandbox):
    at = mirror({"a": "a"})
    shutil.rmtree(sandbox.root)
    wait_until(lambda: at.sync(check=False).returncode == 0)
    assert contents(at.workspace) == contents(sandbox.root) == {"a": b"a"}


@one_backend
def test_a_terminal_shows_progress(rig, sandbox):
    host = populate(rig.folder("workspace"), {"large": bytes(1 << 20)})
    screen, terminal = pty.openpty()
    options = [*sandbox.options, "--mode", "mirror", "--workspace", host]
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        rig.hermitfs("mount", sandbox.source, rig.folder("mnt"), *options, stderr=stderr, env={"TERM": "xterm"})
        os.set_blocking(screen, False)
        assert b"Syncing" in shown.read(65536)


@one_backend
def test_what_the_root_held_is_left_alone_for_good(mirror, sandbox):
    populate(sandbox.root, {".venv/lib": "lib", "src/theirs": "theirs"})
    at = mirror({"src/ours": "ours"})
    assert paths(at, "left_alone") == [".venv", "src/theirs"]
    at.shell("echo more > .venv/more; echo new > src/new")
    at.unmount()
    at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert paths(at, "left_alone") == [".venv", "src/theirs"]
    assert contents(at.workspace) == {"src/ours": b"ours", "src/new": b"new\n"}
    assert len(contents(sandbox.root)) == 5


@pytest.mark.backends("local")
def test_ignored_and_unreadable_are_not_deleted(watched_rigs, backend):
    with UnprivilegedRig() as rig:
        watched_rigs.append(rig)
        sandbox, path = BACKENDS[backend](rig), rig.folder("mnt")
        host = populate(rig.folder("workspace"), {"ignored/a": "a", "closed/b": "b", "theirs/c": "c", "ro/d": "d"})
        (host / "ro").chmod(0o555)
        rig.hand_over()
        at = Mount(rig, sandbox, mode="mirror", workspace=host, at=path)
        before = contents(host)
        rig.run("sh", "-ec", 'cd "$0"; echo ignored/ > .hermitignore; chmod 0 closed', host)
        told = at.shell("chmod 0 theirs; chmod u+w ro; echo e > ro/e; chmod u-w ro").stderr

        assert "left out: ignored" in told and "closed: it is unreadable on the host" in told
        assert at.sync(check=False).returncode == 1
        assert paths(at, "unreadable") == ["closed", "theirs"] and paths(at, "left_out") == ["ignored"]
        rig.run("chmod", "755", host / "closed", sandbox.root / "theirs")
        at.sync()
        wanted = before | {".hermitignore": b"ignored/\n", "ro/e": b"e\n"}
        assert contents(host) == contents(sandbox.root) == wanted
        assert stat.S_IMODE((host / "ro").stat().st_mode) == 0o555


@one_backend
def test_a_removed_folder_stays_for_what_is_not_synced(mirror, sandbox):
    at = mirror({".hermitignore": "*.log\n", "d/synced": "x", "d/sub/kept.log": "log"})
    os.mkfifo(at.workspace / "d/fifo")
    at.sync()
    assert at.shell("rm -r d").stderr.splitlines() == [
        "hermitfs: d: the sandbox removed this folder, but it stays on the host for what is not synced in it"
    ]
    assert sorted(os.listdir(at.workspace / "d")) == ["fifo", "sub"] and (at.workspace / "d/sub/kept.log").exists()
    assert at.sync().stderr == "" and at.status()["sync"]["pending"] == 0
    assert not (sandbox.root / "d").exists()
    assert os.listdir(at / "d") == ["fifo"]
    (at.workspace / "d/sub/new").write_text("new")
    assert at.shell("cat d/sub/new").stdout == "new"


@one_backend
def test_a_same_length_edit_with_its_time_put_back(mirror, sandbox):
    def edit(path, text):
        before = path.stat()
        with open(path, "r+") as file:
            file.write(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    at = mirror({"up": "1111", "down": "1111"})
    edit(at.workspace / "up", "2222")
    edit(sandbox.root / "down", "2222")
    assert at.shell("cat up").stdout == (at / "down").read_text() == "2222"
    at.unmount()
    edit(at.workspace / "up", "3333")
    edit(sandbox.root / "down", "3333")
    Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert contents(at.workspace) == contents(sandbox.root) == {"up": b"3333", "down": b"3333"}


@pytest.mark.concurrent
def test_two_mounts_of_one_workspace(rig):
    host = populate(rig.folder("workspace"), {"shared": "base"})
    (alias := rig.folder("other") / "alias").symlink_to(host)
    mounts = [Mount(rig, BACKENDS["local"](rig), mode="mirror", workspace=spelling) for spelling in (host, alias)]
    script = "touch ready{0}; until [ -e ready0 -a -e ready1 ]; do sleep 0.02; done; echo {0} > own{0}; {1}"
    edit = "echo {} >> shared"
    for command in [start(at, script.format(n, edit.format(n))) for n, at in enumerate(mounts)]:
        assert command.wait(30) == 0
    for at in 2 * mounts:
        at.sync(check=False)
    found = contents(host)
    assert found["own0"] == b"0\n" and found["own1"] == b"1\n"
    edits = b"".join(text for name, text in found.items() if name.startswith("shared"))
    assert b"0\n" in edits and b"1\n" in edits
    assert all(contents(at.sandbox.root) == found for at in mounts)


@one_backend
def test_a_write_through_a_new_hard_link_changes_both_names(mirror):
    at = mirror({"theirs": "a", "ours": "a"})
    at.shell("ln theirs alias; printf b >> alias")
    assert (at / "theirs").read_text() == "ab"
    os.link(at.workspace / "ours", at.workspace / "twin")
    (at.workspace / "twin").write_text("edited")
    assert at.shell("cat ours").stdout == "edited"


@one_backend
def test_a_hard_link_outside_keeps_its_content_and_mode(rig, mirror):
    at = mirror({"edited": "old", "retouched": "old", "written": "old"})
    outside = rig.folder("outside")
    for name in os.listdir(at.workspace):
        (at.workspace / name).chmod(0o644)
        os.link(at.workspace / name, outside / name)
    told = at.shell("echo new > edited; chmod 600 retouched").stderr
    assert "edited and 1 more: a hard link was split on the host" in told
    assert (at / "edited").read_text() == "new\n" and (outside / "edited").read_text() == "old"
    assert [stat.S_IMODE((root / "retouched").stat().st_mode) for root in (at.workspace, outside)] == [0o600, 0o644]
    at.sync()
    (outside / "written").write_text("through the other name")
    assert at.shell("cat written").stdout == "through the other name"


@one_backend
@both_sides
@pytest.mark.parametrize("change", ["echo new > f", "echo more >> f", "echo new > t; mv t f", "mv f moved"])
def test_a_replaced_file_keeps_its_owner_and_attributes(mirror, sides, change):
    at = mirror({"f": "old"})
    there, here = sides(at)
    os.chown(here / "f", 33, 44)
    os.setxattr(here / "f", "user.tag", b"red")

    def facts(path):
        return path.stat().st_uid, path.stat().st_gid, os.getxattr(path, "user.tag")

    at.sandbox.relay.freeze()
    run("sh", "-ec", change, cwd=there)
    at.sandbox.relay.thaw()
    at.sync()
    assert [facts(path) for path in here.iterdir()] == [(33, 44, b"red")]
    if here == at.workspace:
        at.rig.hermitfs("undo", at.path)
        assert (here / "f").read_text() == "old" and facts(here / "f") == (33, 44, b"red")


def test_names_are_bytes(mirror, sandbox):
    names = ["x" * 255, "new\nline", os.fsdecode(b"\xff"), "caf\u00e9", "cafe\u0301", "-rf", " "]
    at = mirror({f"up/{name}": os.fsencode(name) for name in names})
    at.shell("cp -a up down")
    wanted = {f"{folder}/{name}": os.fsencode(name) for name in names for folder in ("up", "down")}
    assert contents(at.workspace) == contents(sandbox.root) == wanted


def test_the_last_sync_follows_a_bare_unmount(rig, mirror, sandbox):
    at = mirror({"doomed": "x"})
    at.shell("true")
    (sandbox.root / "doomed").unlink()
    rig.run("fusermount3", "-u", at.path)
    wait_until(lambda: not (at.workspace / "doomed").exists())


@one_backend
def test_only_what_changed_crosses(mirror, sandbox):
    data = random.Random(1).randbytes(32 << 20)
    # Each file is made under an ignored name, since one that is caught half written crosses whole.
    at = mirror({"folder/big": data, ".hermitignore": "/new\n"})

    def insert_on_the_host():
        (at.workspace / "new").write_bytes(data[:1000] + b"inserted" + data[1000:])
        (at.workspace / "new").rename(at.workspace / "renamed/big")

    def check_cheap(change):
        before = sandbox.relay.bytes_carried()
        change()
        at.sync()
        assert contents(at.workspace) == contents(sandbox.root)
        assert sandbox.relay.bytes_carried() - before < len(data) / 100

    check_cheap(lambda: (at / "folder").rename(at / "renamed"))
    check_cheap(insert_on_the_host)
    check_cheap(lambda: at.shell("mv renamed again; cp again/big new; mv new copy"))
    check_cheap(lambda: at.shell("(head -c 9999999 copy; printf inserted; tail -c +10000000 copy) > new; mv new copy"))


@one_backend
@pytest.mark.link(rtt_ms=20)
def test_a_turn_takes_two_round_trips_at_most(mirror):
    at = mirror(numbered(500))
    for size in range(1, 4):
        before = at.link()
        (at.workspace / "input").write_text("x" * size)
        at.shell("cp input output")
        assert (at.workspace / "output").read_text() == "x" * size
        after = at.link()
        assert after["round_trips"] - before["round_trips"] <= 1  # besides the command's own
        assert after["bytes_received"] - before["bytes_received"] < 2000


@one_backend
def test_a_remount_lists_nothing_again(mirror, sandbox):
    at = mirror(numbered(2000))
    at.unmount()
    at = Mount(at.rig, sandbox, mode="mirror", workspace=at.workspace)
    assert at.link()["bytes_received"] < 4000
