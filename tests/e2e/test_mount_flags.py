"""What the kernel refuses on a mount. No backend has a say in it, so one stands for all."""

import os

import pytest

from rig import contents, populate
from rig.syscalls import outcome

pytestmark = pytest.mark.backends("local")


def test_the_mount_has_safe_flags(rig, mount, mode):
    at = mount(mode=mode)
    flags = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
    assert os.statvfs(at.path).f_flag & flags == flags
    (at / "script").write_text("#!/bin/sh\n")
    (at / "script").chmod(0o755)
    assert outcome(rig.run, at / "script") == "EACCES"


def test_the_exec_option_lifts_only_noexec(rig, mount, mode):
    at = mount("-o", "exec", mode=mode)
    (at / "script").write_text("#!/bin/sh\necho ran\n")
    (at / "script").chmod(0o755)
    assert rig.run(at / "script").stdout == "ran\n"
    assert os.statvfs(at.path).f_flag & (os.ST_NOSUID | os.ST_NODEV) == os.ST_NOSUID | os.ST_NODEV


def test_a_read_only_mount_changes_nothing(rig, mount, sandbox, mode):
    files = {"file": b"text", "folder/inner": b""}
    at = mount("--read-only", mode=mode, workspace=populate(rig.folder(), files))
    for call, *arguments in [
        (os.open, at / "file", os.O_WRONLY),
        (os.open, at / "file", os.O_RDONLY | os.O_TRUNC),
        (os.open, at / "new", os.O_CREAT),
        (os.truncate, at / "file", 0),
        (os.chmod, at / "file", 0),
        (os.utime, at / "file"),
        (os.unlink, at / "file"),
        (os.rename, at / "file", at / "new"),
        (os.link, at / "file", at / "new"),
        (os.symlink, "file", at / "new"),
        (os.mkdir, at / "new"),
        (os.mkfifo, at / "new"),
        (os.rmdir, at / "folder"),
    ]:
        assert outcome(call, *arguments) == "EROFS", (call, arguments)
    assert files.items() <= contents(at.path).items()
    assert "new" not in os.listdir(sandbox.root)
