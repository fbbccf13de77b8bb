"""What programs expect of any filesystem, on every backend and in both modes."""

import concurrent.futures
import contextlib
import fcntl
import mmap
import os
import random
import stat
import sys

import pytest

from rig import BACKENDS, Mount, Rig, contents, is_mounted, populate
from rig.syscalls import (
    FALLOC_FL_KEEP_SIZE,
    FALLOC_FL_PUNCH_HOLE,
    RENAME_EXCHANGE,
    RENAME_NOREPLACE,
    fallocate,
    outcome,
    rename,
)

MIB = 1 << 20


@pytest.fixture(scope="module")
def shared_mounts():
    """One mount for each backend and mode, since mounting takes longer than most of these tests."""
    mounts = {}
    yield mounts
    for mount in mounts.values():
        mount.rig.close()


@pytest.fixture
def shared(request, shared_mounts, watched_rigs, backend, mode):
    if (backend, mode) not in shared_mounts:
        with contextlib.ExitStack() as on_failure:
            rig = on_failure.enter_context(Rig())
            shared_mounts[backend, mode] = Mount(rig, BACKENDS[backend](rig), mode=mode)
            on_failure.pop_all()
    watched_rigs.append(shared_mounts[backend, mode].rig)
    failures = request.session.testsfailed
    yield shared_mounts[backend, mode]
    if request.session.testsfailed > failures:
        shared_mounts.pop((backend, mode)).rig.close()


@pytest.fixture
def here(request, shared):
    """An empty folder on the mount."""
    folder = shared / request.node.name
    folder.mkdir()
    return folder


@pytest.fixture
def stored(shared, here):
    """Returns the sandbox's side of `here`, as of the moment when the mode promises that it is up to date."""

    def folder():
        if shared.mode == "mirror":
            shared.sync()
        return shared.sandbox.root / here.name

    return folder


def opened(path, flags, mode=0o644):
    return os.fdopen(os.open(path, flags, mode), "rb", buffering=0)


def permissions(path):
    return stat.S_IMODE(path.lstat().st_mode)


def test_files_of_every_size_are_stored_exactly(here, stored):
    sizes = [0, 1, 4095, 4096, 4097, 128 * 1024 + 1, MIB, 5 * MIB + 3]
    files = {f"size-{size}": random.Random(size).randbytes(size) for size in sizes}
    populate(here, files)
    assert contents(stored()) == files
    assert contents(here) == files
    assert [(here / name).stat().st_size for name in files] == sizes


def test_what_a_command_wrote_is_read_exactly(shared, here):
    data = random.Random(1).randbytes(3 * MIB + 17)
    shared.shell(f"cat > '{here.name}/file'", input=data, text=False)
    with open(here / "file", "rb", buffering=0) as file:
        for offset, size in [(2 * MIB + 5, 70_000), (0, 1), (3 * MIB, 4096), (4 * MIB, 10), (4095, MIB)]:
            assert os.pread(file.fileno(), size, offset) == data[offset : offset + size]
    assert (here / "file").read_bytes() == data


def test_writes_overlap_and_leave_holes(here, stored):
    with open(here / "file", "w+b", buffering=0) as file:
        for offset, data in [(10, b"world"), (0, b"hello"), (3, b"LOUD"), (MIB, b"far")]:
            os.pwrite(file.fileno(), data, offset)
        wanted = b"helLOUD\0\0\0world".ljust(MIB, b"\0") + b"far"
        assert os.fstat(file.fileno()).st_size == len(wanted)
        assert (here / "file").read_bytes() == wanted
    assert (stored() / "file").read_bytes() == wanted


def test_appends_from_two_handles_interleave(here, stored):
    (here / "log").write_bytes(b"0")
    with open(here / "log", "ab", buffering=0) as first, open(here / "log", "ab", buffering=0) as second:
        for file, data in [(first, b"1"), (second, b"22"), (first, b"333")]:
            file.write(data)
    assert (here / "log").read_bytes() == (stored() / "log").read_bytes() == b"0122333"


def test_truncation_shrinks_and_grows(here, stored):
    populate(here, dict.fromkeys(["by-path", "by-handle", "at-open"], "0123456789"))
    os.truncate(here / "by-path", 4)
    os.truncate(here / "by-path", 6)
    with open(here / "by-handle", "r+b", buffering=0) as file:
        file.write(b"abcdef")
        file.truncate(3)
        file.write(b"x")
    opened(here / "at-open", os.O_WRONLY | os.O_TRUNC).close()
    wanted = {"by-path": b"0123\0\0", "by-handle": b"abc\0\0\0x", "at-open": b""}
    assert contents(here) == contents(stored()) == wanted


def test_offsets_past_four_gibibytes(here):
    with open(here / "large", "w+b", buffering=0) as file:
        (here / "large").unlink()  # or a mirror would hash it all
        os.pwrite(file.fileno(), b"end", 5 << 30)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 10, (5 << 30) - 1) == b"\0end"


def test_fallocate_reserves_and_punches(here, stored):
    with open(here / "file", "w+b", buffering=0) as file:
        file.write(b"x" * 16384)
        fallocate(file.fileno(), 0, 0, 20_000)
        fallocate(file.fileno(), FALLOC_FL_KEEP_SIZE, 0, MIB)
        fallocate(file.fileno(), FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, 4096, 4096)
    wanted = (b"x" * 4096 + b"\0" * 4096 + b"x" * 8192).ljust(20_000, b"\0")
    assert (here / "file").read_bytes() == (stored() / "file").read_bytes() == wanted
    assert (here / "file").stat().st_blocks * 512 >= MIB - 4096


def test_folders_and_files_come_and_go(here, stored):
    populate(here, {"a/b/file": "text", "a/gone": ""})
    (here / "a/empty").mkdir(0o750)
    (here / "a/gone").unlink()
    assert sorted(os.listdir(here / "a")) == sorted(os.listdir(stored() / "a")) == ["b", "empty"]
    assert permissions(here / "a/empty") == permissions(stored() / "a/empty") == 0o750
    (here / "a/b/file").unlink()
    for folder in ["a/b", "a/empty", "a"]:
        (here / folder).rmdir()
    assert os.listdir(here) == os.listdir(stored()) == []


def test_mistakes_give_the_usual_errors(here):
    populate(here, {"file": "", "full/file": ""})
    (here / "empty").mkdir()
    for wanted, call, *arguments in [
        ("ENOENT", os.stat, here / "missing"),
        ("ENOENT", os.unlink, here / "missing"),
        ("ENOENT", os.mkdir, here / "missing/folder"),
        ("EEXIST", os.mkdir, here / "file"),
        ("EEXIST", os.open, here / "file", os.O_CREAT | os.O_EXCL),
        ("EEXIST", os.symlink, "target", here / "empty"),
        ("ENOTDIR", os.stat, here / "file/below"),
        ("ENOTDIR", os.rmdir, here / "file"),
        ("ENOTDIR", os.rename, here / "empty", here / "file"),
        ("EISDIR", os.unlink, here / "empty"),
        ("EISDIR", os.open, here / "empty", os.O_WRONLY),
        ("EISDIR", os.rename, here / "file", here / "empty"),
        ("ENOTEMPTY", os.rmdir, here / "full"),
        ("ENOTEMPTY", os.rename, here / "empty", here / "full"),
        ("EINVAL", os.rename, here / "full", here / "full/inside"),
        ("EINVAL", os.readlink, here / "file"),
        ("ENAMETOOLONG", os.open, here / ("n" * 256), os.O_CREAT | os.O_WRONLY),
        ("ENAMETOOLONG", os.mkdir, here / ("n" * 256)),
    ]:
        assert outcome(call, *arguments) == wanted, (call, arguments)
    assert sorted(os.listdir(here)) == ["empty", "file", "full"]


def test_a_long_listing_is_whole_while_it_is_being_deleted(shared, here):
    shared.shell(f"cd '{here.name}'; seq 1500 | xargs touch")
    seen = []
    for entry in os.scandir(here):
        seen.append(int(entry.name))
        if len(seen) % 10 == 0:
            os.unlink(entry)
    assert sorted(seen) == list(range(1, 1501))
    assert len(os.listdir(here)) == 1350


def test_rename_moves_and_replaces(here, stored):
    populate(here, {"new": "new", "old": "old", "folder/deep/file": "deep"})
    (here / "empty").mkdir()
    (here / "new").rename(here / "old")
    (here / "folder").rename(here / "empty")
    (here / "old").rename(here / "empty/deep/moved")
    assert contents(here) == contents(stored()) == {"empty/deep/file": b"deep", "empty/deep/moved": b"new"}
    assert os.listdir(here) == ["empty"]


def test_rename_without_replacing(here, stored):
    populate(here, {"a": "a", "b": "b"})
    assert outcome(rename, here / "a", here / "b", RENAME_NOREPLACE) == "EEXIST"
    rename(here / "a", here / "c", RENAME_NOREPLACE)
    assert contents(here) == contents(stored()) == {"b": b"b", "c": b"a"}


def test_rename_exchanges_a_file_with_a_folder(here, stored):
    populate(here, {"a": "file", "b/inner": "inner"})
    inodes = [(here / name).stat().st_ino for name in "ab"]
    rename(here / "a", here / "b", RENAME_EXCHANGE)
    assert contents(here) == contents(stored()) == {"a/inner": b"inner", "b": b"file"}
    assert [(here / name).stat().st_ino for name in "ba"] == inodes
    assert outcome(rename, here / "a", here / "missing", RENAME_EXCHANGE) == "ENOENT"


def test_symlinks_are_stored_and_followed(here, stored):
    populate(here, {"pkg/tool": "tool"})
    (here / "bin").mkdir()
    links = {"bin/tool": "../pkg/tool", "alias": "pkg", "dangling": "nowhere"}
    for name, target in links.items():
        (here / name).symlink_to(target)
    for side in here, stored():
        assert {name: os.readlink(side / name) for name in links} == links
    assert (here / "bin/tool").read_text() == (here / "alias/tool").read_text() == "tool"
    assert (here / "dangling").lstat().st_size == len("nowhere")
    (here / "alias").unlink()
    assert (here / "pkg/tool").exists()


def test_hard_links_share_content_and_have_true_counts(here, stored):
    populate(here, {"first": "old", "folder/other": ""})
    names = [here / "first", here / "second", here / "folder/third"]
    for name in names[1:]:
        os.link(names[0], name)
    assert {(name.stat().st_ino, name.stat().st_nlink, name.read_text()) for name in names} == {
        (names[0].stat().st_ino, 3, "old")
    }
    names[2].write_text("longer")
    assert [name.read_text() for name in names] == ["longer"] * 3
    names[0].unlink()
    assert names[1].stat().st_nlink == 2
    (here / "folder/other").rename(names[2])
    assert names[1].stat().st_nlink == 1
    assert contents(stored()) == {"second": b"longer", "folder/third": b""}


def test_a_hard_linked_symlink_has_a_true_count_at_once(here):
    for i in range(30):
        (here / str(i)).symlink_to("target")
        os.link(here / str(i), here / f"twin{i}", follow_symlinks=False)
        assert (here / str(i)).lstat().st_nlink == 2


@pytest.mark.backends("ssh")
def test_a_symlink_that_the_sandbox_hard_links_has_a_true_count(mount):
    at = mount()
    at.shell("ln -s target link")
    assert (at / "link").lstat().st_nlink == 1
    at.shell("ln -P link twin")
    assert (at / "link").lstat().st_nlink == 2


@pytest.mark.backends("ssh")
def test_a_file_can_take_the_name_of_a_folder_that_went_behind_a_mirrors_back(mount):
    at = mount(mode="mirror")
    (at / "name").mkdir()
    (at.workspace / "name").rmdir()
    (at / "name").write_text("x")
    assert (at.workspace / "name").read_text() == "x"


def test_a_fifo_connects_two_of_the_hosts_processes(shared, here):
    os.mkfifo(here / "pipe", 0o600)
    assert (here / "pipe").stat().st_mode == stat.S_IFIFO | 0o600
    writer = shared.rig.start("sh", "-c", "echo through > pipe", cwd=here)
    assert (here / "pipe").read_text() == "through\n"
    assert writer.wait() == 0
    if shared.mode == "remote":
        assert (shared.sandbox.root / here.name / "pipe").is_fifo()
    (here / "pipe").unlink()


def test_modes_are_kept_and_follow_the_umask(shared, here, stored):
    shared.rig.run("sh", "-c", "umask 027; touch masked; umask 0; touch open changed; mkdir folder", cwd=here)
    (here / "changed").chmod(0o751)
    for side in here, stored():
        modes = {name: permissions(side / name) for name in os.listdir(side)}
        assert modes == {"masked": 0o640, "open": 0o666, "changed": 0o751, "folder": 0o777}


def test_times_keep_their_nanoseconds(here, stored):
    times = (1_500_000_000_123_456_789, 1_600_000_000_987_654_321)
    (here / "by-path").write_text("text")
    os.utime(here / "by-path", ns=times)
    with open(here / "by-handle", "wb", buffering=0) as file:
        file.write(b"as tar does it")
        os.utime(file.fileno(), ns=times)
    (here / "ancient").touch()
    os.utime(here / "ancient", ns=(0, -1_500_000_001))
    for side in here, stored():
        found = {name: (side / name).stat().st_mtime_ns for name in os.listdir(side)}
        assert found == {"by-path": times[1], "by-handle": times[1], "ancient": -1_500_000_001}


def test_the_access_time_can_be_set(here, mode):
    with open(here / "file", "wb") as file:
        if mode == "mirror":  # or the sync may read it, which is an access
            (here / "file").unlink()
        os.utime(file.fileno(), ns=(1_500_000_000_123_456_789, 0))
        os.fsync(file.fileno())
        assert os.fstat(file.fileno()).st_atime_ns == 1_500_000_000_123_456_789


def test_a_change_moves_the_times_of_the_file_and_its_folder(here):
    populate(here, {"written": "", "touched": ""})
    paths = [here, here / "written", here / "touched"]
    for path in paths:
        os.utime(path, (1, 1))
    assert [path.stat().st_mtime for path in paths] == [1, 1, 1]
    (here / "new").touch()
    (here / "written").write_text("text")
    os.utime(here / "touched")
    assert all(path.stat().st_mtime > 1e9 for path in paths)


def test_statfs_reports_the_disk_behind_the_mount(shared, here):
    seen, real = os.statvfs(here), os.statvfs(shared.workspace or shared.sandbox.root)
    assert seen.f_blocks * seen.f_frsize == real.f_blocks * real.f_frsize
    assert 0 < seen.f_bavail <= seen.f_bfree <= seen.f_blocks
    assert seen.f_namemax == 255


def test_fsync_stores_a_file_that_stays_open(shared, here):
    truth = (shared.workspace or shared.sandbox.root) / here.name
    with open(here / "file", "wb", buffering=0) as file:
        file.write(b"one")
        os.fsync(file.fileno())
        assert (truth / "file").read_bytes() == b"one"
        file.write(b" two")
        os.fdatasync(file.fileno())
        assert (truth / "file").read_bytes() == b"one two"
    folder = os.open(here, os.O_DIRECTORY)
    assert outcome(os.fsync, folder) is None
    os.close(folder)


def test_a_shared_map_agrees_with_reads_and_writes(here, stored):
    (here / "file").write_bytes(b"." * 10_000)
    with open(here / "file", "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[5000:5006] = b"mapped"
        os.pwrite(file.fileno(), b"written", 0)
        assert mapped[:8] == b"written."
        assert os.pread(file.fileno(), 6, 5000) == b"mapped"
        mapped.flush()
    assert (stored() / "file").read_bytes() == (b"written".ljust(5000, b".") + b"mapped").ljust(10_000, b".")


def test_a_command_sees_what_was_written_through_a_map(shared, here):
    (here / "file").write_bytes(b"old")
    with open(here / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"new"
        assert shared.exec("cat", f"{here.name}/file").stdout == "new"


@pytest.mark.parametrize("kind", ["flock", "lockf"])
def test_a_lock_keeps_out_the_hosts_other_processes(shared, here, kind):
    script = f"import fcntl; fcntl.{kind}(open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open(here / "lock", "w") as file:
        getattr(fcntl, kind)(file, fcntl.LOCK_EX)
        assert "BlockingIOError" in shared.rig.run(sys.executable, "-c", script, cwd=here, check=False).stderr
    shared.rig.run(sys.executable, "-c", script, cwd=here)


def test_inode_numbers_are_distinct_and_stable(shared, here):
    with open(here / "file", "w") as file:
        at_creation = os.fstat(file.fileno()).st_ino
    populate(here, {"folder/inner": "", "other": ""})
    before = {entry.name: entry.inode() for entry in os.scandir(here)}
    assert before == {name: (here / name).stat().st_ino for name in before}
    assert len(set(before.values())) == 3
    assert before["file"] == at_creation
    (here / "file").write_text("changed")
    (here / "file").rename(here / "folder/file")
    (here / "folder").rename(here / "moved")
    shared.exec("true")
    assert (here / "moved/file").stat().st_ino == before["file"]
    assert (here / "moved").stat().st_ino == before["folder"]


def test_an_open_file_follows_its_renames(here, stored):
    (here / "folder").mkdir()
    with open(here / "folder/draft", "w+b", buffering=0) as file:
        file.write(b"one")
        (here / "folder/draft").rename(here / "folder/final")
        file.write(b" two")
        (here / "folder").rename(here / "moved")
        file.write(b" three")
    assert contents(here) == contents(stored()) == {"moved/final": b"one two three"}


def test_an_unlinked_file_works_until_it_is_closed(here, stored):
    with open(here / "file", "w+b", buffering=0) as file:
        file.write(b"before")
        (here / "file").unlink()
        file.write(b" and after")
        file.truncate(10)
        os.fchmod(file.fileno(), 0o600)
        os.fsync(file.fileno())
        found = os.fstat(file.fileno())
        assert (found.st_nlink, found.st_size, stat.S_IMODE(found.st_mode)) == (0, 10, 0o600)
        assert os.pread(file.fileno(), 100, 0) == b"before and"
        assert os.listdir(here) == os.listdir(stored()) == []
        here.rmdir()


@pytest.mark.parametrize("removal", ["unlink", "rename"])
def test_a_reader_keeps_a_file_that_it_has_not_read_yet(shared, here, removal):
    data = random.Random(2).randbytes(2 * MIB)
    shared.shell(f"cd '{here.name}'; cat > file; echo new > new", input=data, text=False)
    with open(here / "file", "rb") as file:
        if removal == "unlink":
            (here / "file").unlink()
        else:
            (here / "new").rename(here / "file")
            assert (here / "file").read_text() == "new\n"
        assert file.read() == data


def test_a_process_stays_in_a_folder_that_is_renamed(shared, here):
    populate(here, {"a/file": "text"})
    done = shared.rig.run("sh", "-c", "mv ../a ../b && cat file && echo > made && env pwd -P", cwd=here / "a")
    assert done.stdout == f"text{here}/b\n"
    assert sorted(contents(here)) == ["b/file", "b/made"]


def test_a_read_only_file_can_be_created_for_writing(here, stored):
    with opened(here / "object", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444) as file:
        os.write(file.fileno(), b"written once, and more")
        os.ftruncate(file.fileno(), 12)
    for side in here, stored():
        assert (permissions(side / "object"), (side / "object").read_text()) == (0o444, "written once")


def test_names_are_any_bytes(here, stored):
    names = [
        b"n" * 255,
        b"new\nline",
        b"\xff\xfe",
        b"caf\xc3\xa9",
        b"cafe\xcc\x81",
        b"-rf",
        b" ",
        b"...",
        b"case",
        b"CASE",
    ]
    names += [b"$(touch x);'\"\\", b"\x1b[31m", bytes(range(1, 47))]
    files = {os.fsdecode(name + b"/" + name): name for name in names}
    populate(here, files)
    assert contents(here) == contents(stored()) == files


def test_files_are_the_mounting_users(here):
    (here / "file").touch()
    os.chown(here / "file", os.getuid(), os.getgid())
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (here, here / "file")} == {(os.getuid(), os.getgid())}


@pytest.mark.concurrent
def test_many_threads_at_once(here, stored):
    def work(worker):
        chance, folder = random.Random(worker), here / str(worker)
        folder.mkdir()
        for step in range(15):
            data = chance.randbytes(chance.choice([10, 5000, 300_000]))
            (folder / "draft").write_bytes(data)
            (folder / "draft").rename(folder / "file")
            assert (folder / "file").read_bytes() == data
            with open(here / "log", "a") as log:
                log.write(f"{worker}.{step}\n")
            assert str(worker) in os.listdir(here)
        return f"{worker}/file", data

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        wanted = dict(pool.map(work, range(8)))
    found = contents(stored())
    lines = found.pop("log").decode().split()
    assert found == wanted
    assert sorted(lines) == sorted(f"{worker}.{step}" for worker in range(8) for step in range(15))


def test_files_outlive_a_bare_unmount(rig, mount, mode):
    first = mount(mode=mode)
    (first / "kept").write_text("text")
    rig.run("fusermount3", "-u", first.path)
    assert not is_mounted(first.path)
    assert os.listdir(first.path) == []
    second = mount(mode=mode, workspace=first.workspace, at=first.path)
    assert (second / "kept").read_text() == second.exec("cat", "kept").stdout == "text"
