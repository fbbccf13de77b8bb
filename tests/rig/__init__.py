"""The rig under the end-to-end tests and tools/bench: scratch folders, real sandboxes and mounts, all on loopback."""

from rig.files import contents, populate
from rig.host import HERMITFS, REPOSITORY, Rig, is_mounted
from rig.mount import Mount
from rig.processes import CommandFailed, alive, kill, run, signal_all, stop, wait_until
from rig.sandboxes import BACKENDS, Sandbox
from rig.ssh import Relay, SshServer

__all__ = [
    "BACKENDS",
    "HERMITFS",
    "REPOSITORY",
    "CommandFailed",
    "Mount",
    "Relay",
    "Rig",
    "Sandbox",
    "SshServer",
    "alive",
    "contents",
    "is_mounted",
    "kill",
    "populate",
    "run",
    "signal_all",
    "stop",
    "wait_until",
]
