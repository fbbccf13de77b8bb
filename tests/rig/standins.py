"""A test's handle on the stand-ins for the OpenShell and Crabbox CLIs, whose programs are in tests/standins."""

import contextlib
import json
import shlex
import subprocess
from collections.abc import Iterator
from typing import Any

from rig.host import REPOSITORY, Rig
from rig.ssh import Relay, SshServer
from standins.service import Service

PROGRAMS = REPOSITORY / "tests/standins"
PYTHON = "/usr/bin/python3"


class StandIn(Service):
    """`program` is the CLI. Each program's docstring lists the keys of its state."""

    def __init__(self, rig: Rig, name: str, **state: Any) -> None:
        super().__init__(rig.folder(name))
        self.program = self.folder / name
        command = [PYTHON, "-ESB", str(PROGRAMS / f"{name}.py"), str(self.folder)]
        self.program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        self.program.chmod(0o755)
        (self.folder / "state.json").write_text(json.dumps(state))
        (self.folder / "calls").touch()

    def set(self, **values: Any) -> None:
        with self.change() as state:
            state.update(values)

    def calls(self, *words: str) -> list[dict[str, Any]]:
        """The "argv" and "cwd" of each call so far that had all of `words`."""
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if set(words) <= set(call["argv"])]


class OpenShell(StandIn):
    """It imitates the newest release that was read. `set(version=OpenShell.OLD)` before a mount picks the oldest."""

    NEW, OLD = "0.1.10", "0.0.111"

    def __init__(self, rig: Rig, rtt_ms: float = 0, mbit: float = 0, rekey_bytes: int = 1 << 30) -> None:
        super().__init__(rig, "openshell", version=self.NEW)
        self.disk = self.folder / "disk"
        server = rig.start(
            PYTHON, "-B", PROGRAMS / "openshell_server.py", self.folder, rekey_bytes, stdout=subprocess.PIPE
        )
        assert server.stdout
        self.relay = Relay(rig, int(server.stdout.readline()), rtt_ms, mbit)
        self.set(port=self.relay.port)

    def machines(self) -> list[str]:
        sandbox = self.read().get("sandbox")
        return [sandbox["id"]] if sandbox else []

    def key_exchanges(self) -> int:
        return (self.folder / "server-log").read_text().count("Completed key exchange")

    def change_sandbox(self, **values: Any) -> None:
        with self.change() as state:
            state["sandbox"].update(values)


class Crabbox(StandIn):
    def __init__(self, rig: Rig, rtt_ms: float = 0, mbit: float = 0) -> None:
        self.server = SshServer(rig, rtt_ms, mbit, settings="KexAlgorithms curve25519-sha256")
        self.relay = self.server.relay
        self.home = rig.folder("machine") / "home"
        super().__init__(rig, "crabbox", leases={}, home=str(self.home), ssh_config=str(self.server.config))

    def machines(self) -> list[str]:
        """The leases that cost money."""
        leases = self.read()["leases"]
        return [identity for identity, lease in leases.items() if lease["state"] not in ("released", "unresolved")]

    @contextlib.contextmanager
    def lease(self) -> Iterator[dict[str, Any]]:
        """The only one, to change."""
        (identity,) = self.machines()
        with self.change() as state:
            yield state["leases"][identity]
