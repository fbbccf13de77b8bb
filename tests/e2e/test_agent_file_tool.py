"""`hermitfs-agent --files`, with which the OpenClaw plugin reaches what a mount does not show."""

import os
import random
import stat

import pytest

from rig import contents, populate
from rig.ssh import AGENT

FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


@pytest.fixture
def root(rig):
    return populate(rig.folder("root"), {"skills/old": "old"})


@pytest.fixture
def tool(rig, root):
    def run(verb, path, *more, **options):
        return rig.run(AGENT, "--files", verb, root, path, *more, text=False, check=False, **options)

    return run


def pack(*entries):
    return b"".join(b"%s\0%d\0%d\0%s" % (path, mode, len(data), data) for path, mode, data in entries) + b"\0"


def test_it_runs_as_a_command_on_every_backend(sandbox, mount):
    at, data = mount(), random.Random(1).randbytes(1_500_000)
    tool = ["hermitfs-agent", "--files"]
    at.exec(*tool, "replace", sandbox.remote_root, "a/b", input=pack((b"c", FILE, data)), text=False)
    assert at.exec(*tool, "read", sandbox.remote_root, "a/b/c", 1 << 30, text=False).stdout == data


def test_the_root_may_be_the_top_of_the_filesystem(rig, root):
    assert rig.run(AGENT, "--files", "read", "/", (root / "skills/old").relative_to("/"), 10).stdout == "old"


def test_a_folder_is_replaced_and_read(root, tool):
    entries = [(b"in", FOLDER, b""), (b"in/\xff\n", FILE | 0o4111, b"text"), (b"way", LINK, b"in")]
    assert tool("replace", "skills", input=pack(*entries)).returncode == 0
    assert os.listdir(root) == ["skills"]
    assert stat.S_IMODE((root / os.fsdecode(b"skills/in/\xff\n")).stat().st_mode) & 0o7100 == 0o100
    assert sorted(tool("list", "skills").stdout.split(b"\0")) == [b"", b"-way", b"din"]
    assert tool("read", b"skills/way/\xff\n", 3).stdout == b"tex"
    assert tool("stat", b"skills/way/\xff\n").stdout.startswith(b"file 4 ")
    assert tool("stat", "skills/way").stdout.startswith(b"directory ")
    assert [tool("stat", path).returncode for path in ("skills/old", "no/such")] == [2, 2]


def test_bad_input_replaces_nothing(rig, root, tool):
    outside, good = rig.folder("outside"), (b"new", FILE, b"text")
    for data in (
        pack(good)[:-1],
        pack(good)[:-3],
        b"new\0mode\0" + b"0\0\0",
        pack(good, good),
        pack((b"../up", FILE, b"")),
        pack((b"out", LINK, bytes(outside)), (b"out/planted", FILE, b"")),
    ):
        done = tool("replace", "skills", input=data)
        assert (done.returncode, bool(done.stderr)) == (1, True), data
    assert (os.listdir(root), contents(root), os.listdir(outside)) == (["skills"], {"skills/old": b"old"}, [])


def test_nothing_outside_the_root_is_reached(rig, root, tool):
    outside = populate(rig.folder("outside"), {"secret": "text"})
    (root / "out").symlink_to(outside)
    (root / "last").symlink_to(outside / "secret")
    (root / "twin").hardlink_to(outside / "secret")
    os.mkfifo(root / "fifo")
    for words in (
        *(("read", path, 100) for path in ("out/secret", "last", "twin", "fifo", f"../{outside.name}/secret")),
        ("list", "out"),
        ("stat", "out/secret"),
        ("replace", "out/skills"),
    ):
        done = tool(*words, input=pack())
        assert (done.returncode, done.stdout, bool(done.stderr)) == (1, b"", True), words
    assert tool("replace", "out", input=pack()).returncode == 0
    assert (os.listdir(outside), (root / "out").is_symlink()) == (["secret"], False)
