"""One sandbox of each backend, with a back door to its files."""

import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path

from rig.host import Rig
from rig.ssh import Relay, SshServer
from rig.standins import Crabbox, OpenShell


@dataclasses.dataclass
class Sandbox:
    backend: str
    source: str  # SOURCE on the command line
    options: list[str]  # what else the command line needs to reach it
    root: Path  # the folder behind its workspace; the first mount makes it, unless populate() did
    remote_root: str  # that folder's path as commands in the sandbox see it
    relay: Relay | None = None
    server: SshServer | None = None
    provider: OpenShell | Crabbox | None = None


def local(rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> Sandbox:
    """It has no link to slow down."""
    name = rig.folder("box").name.replace("_", "x")
    return Sandbox("local", f"local://{name}", [], rig.state / "local" / name / "workspace", "/sandbox")


def ssh(rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> Sandbox:
    server, root = SshServer(rig, rtt_ms, mbit), rig.folder("remote") / "workspace"
    return Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root), server.relay, server)


def openshell(rig: Rig, rtt_ms: float = 0, mbit: float = 0, rekey_bytes: int = 1 << 30) -> Sandbox:
    provider = OpenShell(rig, rtt_ms, mbit, rekey_bytes)
    source, options = f"openshell://os-{secrets.token_hex(4)}", ["--command", str(provider.program)]
    return Sandbox("openshell", source, options, provider.disk / "sandbox", "/sandbox", provider.relay, None, provider)


def crabbox(rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> Sandbox:
    provider = Crabbox(rig, rtt_ms, mbit)
    source, options = f"crabbox://cb-{secrets.token_hex(4)}", ["--binary", str(provider.program)]
    root = provider.home / "hermitfs/workspace"
    return Sandbox("crabbox", source, options, root, str(root), provider.relay, provider.server, provider)


# Each takes the rig, and optionally the link's round trip in ms and its bandwidth in Mbit/s.
BACKENDS: dict[str, Callable[..., Sandbox]] = {"local": local, "ssh": ssh, "openshell": openshell, "crabbox": crabbox}
