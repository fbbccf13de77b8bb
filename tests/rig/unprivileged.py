"""A rig whose commands run as a user who is not root."""

import os
import pwd
import shutil
import subprocess
from typing import Any

from rig.host import HERMITFS, Rig

# For a new, private mount namespace: its copies of other tests' mounts would keep their daemons from ending.
DROP_COPIED_MOUNTS = "umount --all --lazy --no-canonicalize --types fuse.hermitfs || true"
# Where /dev/fuse is closed to other users it stays so: only this mount namespace sees the open node.
OWN_FUSE_NODE = f"""
{DROP_COPIED_MOUNTS}
mount -t tmpfs -o mode=755 nodes "$0"
mknod -m 666 "$0/fuse" c 10 229
mount --bind "$0/fuse" /dev/fuse
echo ready
exec sleep infinity
"""


class UnprivilegedRig(Rig):
    """Under root that user is `nobody`, and only the rig's own commands see its mounts."""

    def __init__(self) -> None:
        super().__init__()
        self.user = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
        self._prefix: list[object] = []
        if os.geteuid() == 0:
            self._copy_programs()
            unshare = ["unshare", "--mount", "--propagation", "private", "sh", "-ec", OWN_FUSE_NODE, self.folder("dev")]
            holder = self.start(*unshare, stdout=subprocess.PIPE)
            assert holder.stdout and holder.stdout.readline() == b"ready\n"
            self._prefix = ["nsenter", "--target", holder.pid, "--mount", f"--wdns={self.home}"]
            self._prefix += ["setpriv", "--reuid", self.user.pw_uid, "--regid", self.user.pw_gid, "--clear-groups"]

    def _copy_programs(self) -> None:
        """The checkout may lie where only root can look."""
        folder = self.folder("bin")
        for program in [HERMITFS, *filter(os.path.isfile, HERMITFS.parent.glob("hermitfs-agent-*"))]:
            shutil.copy(program, folder)
        self.binary = folder / HERMITFS.name

    def hand_over(self) -> None:
        """Gives the user all that has been made under the rig so far."""
        super().run("chown", "-R", f"{self.user.pw_uid}:{self.user.pw_gid}", self.root)

    def run(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        return super().run(*self._prefix, *argv, **options)
