"""Remote mode's promises: the sandbox holds the truth, and the mount shows it."""

import concurrent.futures
import mmap
import os
import shutil
import stat

import pytest

from rig import contents, populate, wait_until
from rig.syscalls import RENAME_NOREPLACE, outcome, rename


def view(root):
    """All that a listing, stat and read show below `root`."""
    found = {}
    for path in root.rglob("*"):
        about = path.lstat()
        detail = os.readlink(path) if path.is_symlink() else path.is_file() and (path.read_bytes(), about.st_mtime_ns)
        found[str(path.relative_to(root))] = (stat.filemode(about.st_mode), detail)
    return found


CHANGES = [
    "echo longer text > tree/file",
    "touch -r tree/file tree/when; echo LONGER TEXT > tree/file; touch -r tree/when tree/file",
    "echo more >> tree/file",
    ": > tree/file",
    "chmod 600 tree/file",
    "touch -d 2001-01-01 tree/file",
    "echo new > tree/draft; mv tree/draft tree/file",
    "mkdir -p tree/new/deep; echo deep > tree/new/deep/file",
    "mv tree/new tree/folder/moved",
    "echo changed > tree/folder/moved/deep/file",
    "ln -s file tree/link",
    "ln -sfn folder tree/link",
    "rm tree/file; mkdir tree/file",
    "rm -r tree/folder; echo flat > tree/folder",
    "rm -r tree; mkdir tree; echo again > tree/file",
]


@pytest.fixture
def warm(mount):
    at = mount()
    populate(at / "tree", {"file": "text", "folder/inner": "inner"})
    view(at / "tree")
    return at


@pytest.mark.concurrent
def test_changes_in_the_sandbox_show_unasked(rig, sandbox, warm):
    for script in CHANGES:
        rig.run("sh", "-ec", script, cwd=sandbox.root)
        wait_until(lambda: outcome(view, warm / "tree") == view(sandbox.root / "tree"))


@pytest.mark.concurrent
def test_the_mount_shows_all_that_a_command_did(sandbox, warm):
    for script in CHANGES:
        warm.shell(script)
        assert view(warm / "tree") == view(sandbox.root / "tree"), script


def test_a_command_sees_writes_to_a_file_that_is_still_open(warm):
    with open(warm / "open", "wb", buffering=0) as file:
        file.write(b"so far")
        assert warm.exec("cat", "open").stdout == "so far"


def test_a_name_that_was_missing_appears(sandbox, warm):
    assert not (warm / "tree/late").exists()
    (sandbox.root / "tree/late").touch()
    wait_until((warm / "tree/late").exists)


def test_an_open_file_grows_as_the_sandbox_appends(sandbox, warm):
    with open(warm / "tree/file", "rb", buffering=0) as reader, open(sandbox.root / "tree/file", "ab", 0) as writer:
        assert reader.read() == b"text"
        writer.write(b" and more")
        wait_until(lambda: os.pread(reader.fileno(), 100, 4) == b" and more")


def test_appends_from_both_sides_all_survive(sandbox, warm):
    with open(warm / "log", "ab", buffering=0) as here:
        for _ in range(5):
            here.write(b"h")
            os.fsync(here.fileno())
            with open(sandbox.root / "log", "ab") as there:
                there.write(b"s")
    assert (sandbox.root / "log").read_bytes() == b"hs" * 5
    wait_until(lambda: (warm / "log").read_bytes() == b"hs" * 5)


def test_a_write_through_a_map_shows_when_the_writer_closes(sandbox, warm):
    with open(sandbox.root / "tree/file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"TEXT"
    wait_until(lambda: (warm / "tree/file").read_text() == "TEXT")


def test_a_write_through_a_link_outside_the_workspace_shows(rig, mount, sandbox):
    at, outside = mount(), populate(rig.folder(), {"file": "old"}) / "file"
    os.link(outside, sandbox.root / "file")
    wait_until(lambda: outcome((at / "file").read_text) == "old")
    outside.write_text("new")
    wait_until(lambda: (at / "file").read_text() == "new", 5)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_shows_as_ours(sandbox, warm):
    (sandbox.root / "theirs").touch()
    os.chown(sandbox.root / "theirs", 1234, 1234)
    warm.exec("true")
    assert ((warm / "theirs").stat().st_uid, (warm / "theirs").stat().st_gid) == (os.getuid(), os.getgid())


def test_only_links_that_stay_inside_can_be_read(rig, sandbox, warm):
    canary = populate(rig.folder(), {"canary": "secret"}) / "canary"
    shown = {"file": "file", "../tree/file": "../tree/file", f"{sandbox.remote_root}/tree/file": None}
    refused = [
        str(canary),
        "../..",
        f"../../{canary.parent.name}/canary",
        "folder/../../..",
        f"{sandbox.remote_root}/..",
    ]
    for number, target in enumerate([*shown, *refused]):
        os.symlink(target, sandbox.root / f"tree/link{number}")
    warm.exec("true")
    for number, wanted in enumerate(shown.values()):
        link = warm / f"tree/link{number}"
        assert link.read_text() == "text"
        assert os.readlink(link) == wanted if wanted else not os.path.isabs(os.readlink(link))
    for number, target in enumerate(refused, len(shown)):
        link = warm / f"tree/link{number}"
        assert link.is_symlink()
        assert outcome(os.readlink, link) == outcome(os.stat, link) == "EACCES", target


@pytest.mark.parametrize("mover", ["host", "sandbox"])
def test_a_link_is_judged_again_when_its_folder_moves(warm, mover):
    (warm / "tree/folder/link").symlink_to("../../tree/file")
    assert (warm / "tree/folder/link").read_text() == "text"
    if mover == "host":
        (warm / "tree/folder").rename(warm / "folder")
    else:
        warm.exec("mv", "tree/folder", "folder")
    assert outcome(os.readlink, warm / "folder/link") == "EACCES"


@pytest.mark.backends("ssh")
def test_a_swapped_root_fails_even_cached_reads(sandbox, warm):
    sandbox.root.rename(sandbox.root.with_name("aside"))
    shutil.copytree(sandbox.root.with_name("aside"), sandbox.root)
    wait_until(lambda: outcome((warm / "tree/file").read_text) == "ESTALE")
    assert outcome((warm / "new").write_text, "text") == "ESTALE"
    assert not (sandbox.root / "new").exists()


def before_news_can_arrive(sandbox, call, *arguments):
    """The call's outcome, if it has to wait for the sandbox."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(outcome, call, *arguments)
        early, _ = concurrent.futures.wait([future], 0.3)
        sandbox.relay.thaw()
        return "did not wait" if early else future.result()


@pytest.mark.backends("ssh")
def test_no_change_is_acknowledged_before_the_sandbox_has_it(sandbox, warm):
    for call, *arguments in [
        (populate, warm / "tree", {"new": "new"}),
        (os.mkdir, warm / "tree/made"),
        (os.rename, warm / "tree/new", warm / "tree/made/new"),
        (os.unlink, warm / "tree/file"),
    ]:
        sandbox.relay.freeze()
        assert not isinstance(before_news_can_arrive(sandbox, call, *arguments), str), call
    assert contents(sandbox.root / "tree") == {"folder/inner": b"inner", "made/new": b"new"}


@pytest.mark.backends("ssh")
def test_the_sandbox_decides_who_was_first(sandbox, warm):
    for name, call in {
        "created": lambda path: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL),
        "renamed": lambda path: rename(warm / "tree/file", path, RENAME_NOREPLACE),
        "folder-made": os.mkdir,
    }.items():
        assert name not in os.listdir(warm / "tree")
        sandbox.relay.freeze()
        (sandbox.root / "tree" / name).write_text("first")
        assert before_news_can_arrive(sandbox, call, warm / "tree" / name) == "EEXIST", name
        assert (sandbox.root / "tree" / name).read_text() == "first"


@pytest.mark.backends("ssh")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_a_full_disk_reaches_the_writer(rig, mount, sandbox):
    sandbox.root.mkdir()
    rig.run("mount", "-t", "tmpfs", "-o", "size=1m", "small", sandbox.root)
    at = mount()
    (at / "kept").write_text("text")
    # More than the window, so that `write` itself gets the error and the file stays readable.
    assert outcome((at / "large").write_bytes, os.urandom(16 << 20)) == "ENOSPC"
    wait_until(lambda: (at / "large").read_bytes() == (sandbox.root / "large").read_bytes())
    (at / "large").unlink()
    (at / "small").write_text("fits")
    assert contents(sandbox.root) == {"kept": b"text", "small": b"fits"}
