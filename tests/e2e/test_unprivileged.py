"""Mounting and working as a user who is not root, for whom permissions count."""

import os

import pytest

from rig import BACKENDS, Mount, populate
from rig.unprivileged import UnprivilegedRig

WORK = """
cd "$0"
cat seeded
mkdir folder
echo written > folder/file
mv folder moved
cp object copied
cat copied
stat -c '%a %u' copied moved/file
echo more 2>/dev/null >> copied || echo refused
chmod 0 moved/file
cat moved/file 2>/dev/null || echo refused
chmod 644 moved/file
"""


@pytest.mark.backends("local", "ssh")
def test_a_whole_session(watched_rigs, backend, mode):
    with UnprivilegedRig() as rig:
        watched_rigs.append(rig)
        sandbox, path = BACKENDS[backend](rig), rig.folder("mnt")
        workspace = populate(rig.folder("workspace"), {"seeded": "seeded\n", "object": "read-only\n"})
        (workspace / "object").chmod(0o444)
        rig.hand_over()
        at, uid = Mount(rig, sandbox, mode=mode, workspace=workspace, at=path), rig.user.pw_uid

        assert int(rig.run("id", "-u").stdout) == uid != 0
        lines = rig.run("sh", "-ec", WORK, path, umask=0o022).stdout.splitlines()
        assert lines == ["seeded", "read-only", f"444 {uid}", f"644 {uid}", "refused", "refused"]
        assert at.shell("cat moved/file copied; echo made > made").stdout == "written\nread-only\n"
        assert rig.run("cat", at / "made").stdout == "made\n"
        at.unmount()
        assert rig.run("ls", "-A", path).stdout == ""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user whose home cannot be made")
def test_the_mount_helper_does_not_lend_a_user_roots_home(watched_rigs):
    """mount.fuse3 sets HOME=/root for a line of fstab that has `user`."""
    with UnprivilegedRig() as rig:
        watched_rigs.append(rig)
        path = rig.folder("mnt")
        rig.hand_over()
        done = rig.hermitfs("local://box", path, env={"HOME": "/root", "XDG_STATE_HOME": ""}, check=False)
        assert f"cannot make {rig.user.pw_dir}" in done.stderr
