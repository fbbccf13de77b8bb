"""Extended attributes through the mount."""

import os
import stat

import pytest

from rig import populate, wait_until
from rig.syscalls import outcome

pytestmark = pytest.mark.backends("ssh")


def xattrs(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_they_behave_as_on_a_disk(rig, mount, sandbox, mode):
    at = mount(mode=mode)
    behind = at.workspace or sandbox.root

    def steps(root):
        populate(root, {"folder/file": "text"})
        (root / "link").symlink_to("folder/file")
        seen = []
        with open(root / "open", "wb", buffering=0) as file:
            file.write(b"still being written")
            (root / "open").unlink()
            for target in (root, root / "folder", root / "folder/file", file.fileno()):
                seen += [
                    outcome(os.getxattr, target, "user.a"),
                    outcome(os.setxattr, target, "user.a", b"1", os.XATTR_REPLACE),
                    outcome(os.setxattr, target, "user.a", b"\0\xff" * 500, os.XATTR_CREATE),
                    outcome(os.setxattr, target, "user.a", b"2", os.XATTR_CREATE),
                    outcome(os.setxattr, target, b"user.\xff", b""),
                    xattrs(target),
                    outcome(os.removexattr, target, b"user.\xff"),
                    outcome(os.removexattr, target, b"user.\xff"),
                    xattrs(target),
                ]
        return [*seen, os.listxattr(root / "link", follow_symlinks=False)]

    assert steps(at.path) == steps(rig.folder("disk"))
    assert xattrs(behind / "folder/file") == {"user.a": b"\0\xff" * 500}

    os.setxattr(behind / "folder/file", "trusted.secret", b"x")
    for value in (b"one", b"two"):
        os.setxattr(behind / "folder/file", "user.a", value)
        wait_until(lambda value=value: xattrs(at / "folder/file") == {"user.a": value})
    for name in ("trusted.secret", "security.selinux"):
        assert outcome(os.getxattr, at / "folder/file", name) == "ENOTSUP"
        assert outcome(os.setxattr, at / "folder/file", name, b"x") == "ENOTSUP"


def test_rsync_and_cp_carry_exactly_the_sources(rig, mount, mode):
    at, source, back = mount(mode=mode), populate(rig.folder("source"), {"d/f": "1"}), rig.folder("back")
    os.setxattr(source / "d", "user.folder", b"d")
    for text, wanted in enumerate([{"user.a": b"1", "user.b": b"2"}, {"user.a": b"changed"}, {}]):
        (source / "d/f").unlink()
        (source / "d/f").write_text("x" * text)
        for name, value in wanted.items():
            os.setxattr(source / "d/f", name, value)
        rig.run("rsync", "-aX", source / "d", at.path)
        rig.run("cp", "-a", source / "d", at / f"copy{text}")
        rig.run("cp", "-a", at / f"copy{text}", back)
        for folder in (at / "d", back / f"copy{text}"):
            assert (xattrs(folder), xattrs(folder / "f")) == ({"user.folder": b"d"}, wanted)


def test_only_files_that_have_some_cost_a_round_trip(mount, sandbox):
    populate(sandbox.root, {f"f{i}": "" for i in range(30)})
    for i in range(10):
        os.setxattr(sandbox.root / f"f{i}", "user.tag", b"same")
    at = mount()
    os.listdir(at.path)
    before = at.link()["round_trips"]
    assert not any(xattrs(path) for path in [at.path, *(at / f"f{i}" for i in range(10, 30))])
    assert at.link()["round_trips"] == before
    assert all(xattrs(at / f"f{i}") == {"user.tag": b"same"} for i in range(10))
    assert at.link()["round_trips"] == before + 1


def test_a_protected_file_keeps_its_attributes_on_the_host(mirror):
    at = mirror({"crabbox.yaml": ""})
    os.setxattr(at / "crabbox.yaml", "user.a", b"1")
    assert os.listxattr(at.sandbox.root / "crabbox.yaml") == ["user.a"]
    assert not os.listxattr(at.workspace / "crabbox.yaml")


def test_a_read_only_mount_shows_them(mount, sandbox):
    os.setxattr(populate(sandbox.root, {"f": ""}) / "f", "user.a", b"1")
    at = mount("--read-only")
    assert outcome(os.removexattr, at / "f", "user.a") == "EROFS"
    assert xattrs(at / "f") == {"user.a": b"1"}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_users_write_and_a_chown_clear_the_set_id_bits(rig, mount, mode):
    at = mount("-o", "allow_other", mode=mode)
    rig.root.chmod(0o755)
    at.path.chmod(0o755)
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    for who, script, kept in [
        ([], "echo x >> f", 0o6777),
        (nobody, "echo x >> f", 0o777),
        (nobody, "truncate -s1 f", 0o777),
        (nobody, "fallocate -l9999 f", 0o777),
        ([], "chown 0 f", 0o777),
    ]:
        rig.run("sh", "-ec", "touch f; chmod 6777 f", cwd=at.path)
        rig.run(*who, "sh", "-ec", script, cwd=at.path)
        assert stat.S_IMODE((at / "f").stat().st_mode) == kept, script
