"""An SSH sandbox whose machine can lose power."""

import uuid

from rig.disks import Ext4Disk
from rig.host import Rig
from rig.processes import kill
from rig.sandboxes import Sandbox
from rig.ssh import SshServer
from rig.unprivileged import DROP_COPIED_MOUNTS


class Machine:
    """`sandbox` has its workspace on `disk`, and its sessions see a boot id of their own. It takes root."""

    def __init__(self, rig: Rig, rtt_ms: float = 0, mib: int = 64) -> None:
        self._rig, self.disk, self._boot_id = rig, Ext4Disk(rig, mib), rig.folder("boot") / "id"
        self._boot_id.write_text(f"{uuid.uuid4()}\n")
        bind = f"mount --bind {self._boot_id} /proc/sys/kernel/random/boot_id"
        session = f'{DROP_COPIED_MOUNTS}; {bind} && eval "$SSH_ORIGINAL_COMMAND"'
        server = SshServer(rig, rtt_ms, settings=f"ForceCommand unshare --mount sh -c '{session}'")
        server.install_agent()
        self.relay, root = server.relay, self.disk.path / "workspace"
        self.sandbox = Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root), self.relay, server)

    def power_off(self, orderly: bool = False) -> None:
        self.relay.refuse()
        self.relay.cut()
        kill(self._rig.agents())
        if orderly:
            self.disk.flush()
        self.disk.cut_power()

    def power_on(self) -> None:
        self.disk.restart()
        self._boot_id.unlink()  # a session that outlived the cut keeps the old one
        self._boot_id.write_text(f"{uuid.uuid4()}\n")
        self.relay.thaw()

    def reboot(self, orderly: bool = False) -> None:
        self.power_off(orderly)
        self.power_on()
