"""A private sshd behind a relay that can be slow or fail."""

import functools
import hashlib
import os
import platform
import pwd
import socket
import subprocess

from rig.host import HERMITFS, REPOSITORY, Rig
from rig.processes import run, wait_until

AGENT = HERMITFS.with_name(f"hermitfs-agent-{platform.machine()}")
RELAY = REPOSITORY / "build/tests/relay"


class Relay:
    """Carries connections to `port` on to `target_port`. relay.cpp describes the faults."""

    def __init__(self, rig: Rig, target_port: int, rtt_ms: float = 0, mbit: float = 0) -> None:
        self._process = rig.start(
            RELAY, target_port, rtt_ms, mbit, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        (self.port,) = self._answer()

    def _answer(self) -> list[int]:
        assert self._process.stdout
        return list(map(int, self._process.stdout.readline().split()))

    def _tell(self, command: str) -> list[int]:
        print(command, file=self._process.stdin)
        return self._answer()

    def bytes_up(self) -> int:
        return self._tell("count")[0]

    def bytes_down(self) -> int:
        return self._tell("count")[1]

    def bytes_carried(self) -> int:
        return sum(self._tell("count"))

    def cut(self) -> None:
        self._tell("cut")

    def cut_after(self, size: int) -> None:
        self._tell(f"cut-after {size}")

    def freeze(self) -> None:
        self._tell("freeze")

    def strand(self) -> None:
        self._tell("strand")

    def refuse(self) -> None:
        self._tell("refuse")

    def thaw(self) -> None:
        self._tell("thaw")


def unused_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class SshServer:
    """The host `box` of `ssh -F config`. Its sessions run as this user, with `home` as their $HOME.

    `settings` are lines for sshd_config; they win over the rig's own.
    """

    common_settings = ""  # likewise, for every server

    def __init__(self, rig: Rig, rtt_ms: float = 0, mbit: float = 0, settings: str = "") -> None:
        self.folder, self.home = rig.folder("sshd"), rig.folder("remote-home")
        self.key, self.known_hosts, self.config = (self.folder / name for name in ("client", "known_hosts", "config"))
        for key in (self.folder / "host", self.key):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        (self.folder / "sshd_config").write_text(
            f"{settings}\n{self.common_settings}\n"
            f"HostKey {self.folder}/host\nAuthorizedKeysFile {self.key}.pub\nPidFile none\n"
            "StrictModes no\nUsePAM no\nPasswordAuthentication no\nMaxStartups 200\nSubsystem sftp internal-sftp\n"
            f"SetEnv HOME={self.home} {_sanitizer_settings()}\n"
        )
        self.relay = Relay(rig, self._listen(rig), rtt_ms, mbit)
        self.port = self.relay.port
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(self.folder / 'host.pub').read_text()}")
        self.config.write_text(
            f"Host box\n  HostName 127.0.0.1\n  Port {self.port}\n  User {pwd.getpwuid(os.geteuid()).pw_name}\n"
            f"  IdentityFile {self.key}\n  IdentitiesOnly yes\n  UserKnownHostsFile {self.known_hosts}\n"
        )

    def install_agent(self) -> None:
        """Leaves `home` as an earlier mount would have, which spares the next one the upload."""
        folder = self.home / ".cache/hermitfs-agent"
        (folder / "state").mkdir(parents=True)
        (folder / f"agent-{_agent_digest()}").symlink_to(AGENT)

    def _listen(self, rig: Rig) -> int:
        """sshd cannot choose a port itself, and another test may take ours first: hence the retries."""
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        log = self.folder / "log"
        for _ in range(5):
            port = unused_port()
            log.write_text("")
            address = f"ListenAddress=127.0.0.1:{port}"
            self.process = rig.start(
                "/usr/sbin/sshd", "-D", "-f", self.folder / "sshd_config", "-o", address, "-E", log
            )
            wait_until(lambda: "Server listening" in log.read_text() or self.process.poll() is not None)
            if self.process.poll() is None:
                return port
        raise RuntimeError(f"sshd does not start: {log.read_text()}")


@functools.cache
def _agent_digest() -> str:
    return hashlib.sha256(AGENT.read_bytes()).hexdigest()


def _sanitizer_settings() -> str:
    """An agent built with a sanitizer must report to the same place as the rest."""
    return " ".join(f'"{name}={value}"' for name, value in os.environ.items() if name.endswith("SAN_OPTIONS"))
