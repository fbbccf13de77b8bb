"""In remote mode a hole is not read, sent or stored."""

import os
import time

import pytest

from rig import populate

pytestmark = pytest.mark.backends("ssh")

MIB, GIB = 1 << 20, 1 << 30
# A size, and the places that hold data.
LAYOUTS = {"hole": (200 * GIB, []), "ends": (100 * GIB, [0, 100 * GIB - 4]), "islands": (90 * GIB, [MIB + 1, 70 * GIB])}


def make_sparse(folder):
    for name, (size, places) in LAYOUTS.items():
        with open(populate(folder, {name: ""}) / name, "r+b") as file:
            file.truncate(size)
            for place in places:
                os.pwrite(file.fileno(), b"data", place)
    return folder


def assert_sparse(folder):
    for name, (size, places) in LAYOUTS.items():
        with open(folder / name, "rb") as file:
            about = os.fstat(file.fileno())
            assert about.st_size == size and about.st_blocks * 512 < MIB, name
            assert [os.pread(file.fileno(), 4, place) for place in places] == [b"data"] * len(places)


def test_the_seed_keeps_holes_and_a_rescue_knows_them_for_unchanged(rig, mount, sandbox):
    at = mount(workspace=make_sparse(rig.folder("workspace")))
    assert_sparse(sandbox.root)
    assert sandbox.relay.bytes_carried() < MIB
    at.unmount()
    rig.hermitfs("recreate", sandbox.source, "--force")
    assert [saved.suffix for saved in rig.state.glob("saved/*")] == [".history"]


def test_a_rescue_keeps_holes(rig, mount, sandbox):
    mount(workspace=populate(rig.folder("workspace"), {"seeded": ""})).unmount()
    populate(make_sparse(sandbox.root), {"first": "plain", "hole.txt": "plain", "last": "plain"})
    odd_names = [os.fsdecode(b"\xff"), "n" * 90, "n" * 91, "n" * 200 + "/hole"]
    for name in odd_names:
        os.truncate(populate(sandbox.root, {name: "odd"}) / name, MIB)
    rig.hermitfs("recreate", sandbox.source, "--force")
    assert sandbox.relay.bytes_carried() < MIB
    (archive,) = rig.state.glob("saved/*.tar.zst")
    assert rig.run("tar", "-xf", archive, "-C", unpacked := rig.folder("unpacked")).stderr == ""
    assert_sparse(unpacked / "workspace")
    assert {(unpacked / "workspace" / name).read_bytes() for name in odd_names} == {b"odd".ljust(MIB, b"\0")}
    assert [(unpacked / "workspace" / name).read_text() for name in ["first", "hole.txt", "last"]] == ["plain"] * 3


def test_a_copy_from_the_mount_skips_holes(rig, mount, sandbox):
    make_sparse(sandbox.root)
    at, copy = mount(), rig.folder("copy")
    rig.run("cp", *(at / name for name in LAYOUTS), copy)
    assert_sparse(copy)
    assert sandbox.relay.bytes_carried() < MIB


def test_holes_that_are_read_take_no_room_in_the_cache(rig, mount, sandbox):
    with open(populate(sandbox.root, {"image": "start"}) / "image", "r+b") as file:
        file.truncate(40 * MIB)
    time.sleep(0.1)  # what has only just changed is not kept
    for _ in range(2):
        at = mount()
        assert (at / "image").read_bytes() == b"start".ljust(40 * MIB, b"\0")
        requests = at.link()["requests"]
        at.unmount()
    assert requests < 20
    assert sum(path.stat().st_size for path in rig.cache.rglob("content.db*")) < MIB
