"""One sandbox of each backend, with a back door to its files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from rig.host import Rig
from rig.ssh import Relay, SshServer


@dataclasses.dataclass
class Sandbox:
    backend: str
    source: str  # SOURCE on the command line
    options: list[str]  # what else the command line needs to reach it
    root: Path  # the folder behind its workspace; the first mount makes it, unless populate() did
    remote_root: str  # that folder's path as commands in the sandbox see it
    relay: Relay | None = None
    server: SshServer | None = None


def local(rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> Sandbox:
    """It has no link to slow down."""
    name = rig.folder("box").name.replace("_", "x")
    return Sandbox("local", f"local://{name}", [], rig.state / "local" / name / "workspace", "/sandbox")


def ssh(rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> Sandbox:
    server, root = SshServer(rig, rtt_ms, mbit), rig.folder("remote") / "workspace"
    return Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root), server.relay, server)


# Each takes the rig, and optionally the link's round trip in ms and its bandwidth in Mbit/s.
BACKENDS: dict[str, Callable[..., Sandbox]] = {"local": local, "ssh": ssh}
