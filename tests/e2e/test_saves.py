"""A save through the mount keeps the owner and extended attributes of the file that it replaces."""

import os
import stat
import struct

import pytest

from rig import Mount, populate

pytestmark = pytest.mark.backends("ssh")

OWNER = (1234, 5678)
CAP_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


@pytest.fixture
def site(rig, sandbox, mode):
    """A mount, and the folder behind it, in which `page` is another user's."""
    behind = populate(
        rig.folder("workspace") if mode == "mirror" else sandbox.root, {"page": "old\n", "other": "new\n"}
    )
    os.chown(behind / "page", *OWNER)
    os.setxattr(behind / "page", "user.label", b"kept")
    return Mount(rig, sandbox, mode=mode, workspace=behind if mode == "mirror" else None), behind


def owner(path):
    return path.stat().st_uid, path.stat().st_gid


def test_a_save_keeps_the_owner_and_attributes(rig, site):
    at, behind = site
    for text, script in {
        "sed": "sed -i s/.*/sed/ page",
        "mv": "echo mv > draft && mv draft page",
        "elsewhere": "mkdir tmp; echo elsewhere > tmp/a; mv tmp/a tmp/b; mv tmp/b page",
        "backup": "sed -i.bak s/.*/backup/ page",
        "vim": "vim -u NONE -i NONE -n -es -c 'set writebackup backupskip= backupcopy=no' -c 's/.*/vim/' -c wq page",
    }.items():
        before = (behind / "page").stat().st_ino
        rig.run("sh", "-ec", script, cwd=at.path)
        assert (behind / "page").read_text() == f"{text}\n"
        assert (behind / "page").stat().st_ino != before, script
        assert (owner(behind / "page"), os.getxattr(behind / "page", "user.label")) == (OWNER, b"kept"), script


def test_git_keeps_the_owner_of_what_it_rewrites(rig, site):
    at, behind = site
    (behind / "page").write_text("[a]\n")
    at.sync()
    rig.run("git", "config", "--file", "page", "a.b", "c", cwd=at.path)
    assert "b = c" in (behind / "page").read_text()
    assert owner(behind / "page") == OWNER


@pytest.mark.parametrize("script", ["mv other page", "echo new > draft; ln draft twin; mv draft page"])
def test_a_file_with_a_life_of_its_own_keeps_its_own_owner(rig, site, script):
    at, behind = site
    rig.run("sh", "-ec", script, cwd=at.path)
    assert (behind / "page").read_text() == "new\n"
    assert (owner(behind / "page"), os.listxattr(behind / "page")) == (owner(behind), [])


def test_new_content_inherits_no_privilege(rig, site):
    at, behind = site
    (behind / "page").chmod(0o6755)
    os.setxattr(behind / "page", "security.capability", CAP_NET_RAW)
    rig.run("sh", "-ec", "echo new > draft; chmod 6755 draft; mv draft page", cwd=at.path)
    assert (owner(behind / "page"), os.listxattr(behind / "page")) == (OWNER, ["user.label"])
    assert stat.S_IMODE((behind / "page").stat().st_mode) == 0o755
