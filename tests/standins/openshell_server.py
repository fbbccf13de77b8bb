"""The SSH server behind the OpenShell stand-in's proxy: openshell_server.py STATE_FOLDER REKEY_BYTES

It prints its port. As OpenShell's does, it takes `none` as a login, runs commands through a login shell, sends their
output in small pieces, puts no brake on their input but kills one that leaves 4 MiB unread, and kills nothing when a
channel closes. bubblewrap takes the place of the policy: only /sandbox and /tmp can be written, and no
terminal can be opened.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import struct
import sys
import termios
import warnings
from pathlib import Path
from typing import Any

from service import Service

warnings.simplefilter("ignore")  # asyncssh names ciphers that its cryptography library has deprecated
import asyncssh  # noqa: E402

INPUT_LIMIT = 4 << 20
PIECE = 4096

service = Service(Path(sys.argv[1]))


def confined(command: str, terminal: bool) -> list[str]:
    disk = service.folder / "disk"
    writable = ["sandbox", "tmp", *(["agent"] if service.read()["sandbox"].get("may_write_agent") else [])]
    argv = ["bwrap", "--unshare-user", "--cap-drop", "ALL", "--dev", "/dev", "--bind", "/proc", "/proc"]
    for name in ("usr", "bin", "sbin", "lib", "lib64", "etc"):
        argv += ["--ro-bind-try", f"/{name}", f"/{name}"]
    for name in writable:
        (disk / name).mkdir(parents=True, exist_ok=True)
        argv += ["--bind", str(disk / name), f"/{name}"]
    argv += ["--ro-bind", "/dev/null", "/dev/pts/ptmx"]
    argv += ["--ro-bind", str(service.folder / "profile"), "/etc/profile", "--remount-ro", "/", "--chdir", "/sandbox"]
    return [*argv, *(["setsid", "--ctty", "--wait"] if terminal else []), "/bin/bash", "-lc", command]


class Session(asyncssh.SSHServerSession):
    def __init__(self) -> None:
        self.command = ""
        self.unread = bytearray()
        self.input = self.output = -1
        self.input_ended = self.overflowed = False
        self.may_send = asyncio.Event()
        self.may_send.set()

    def connection_made(self, channel: Any) -> None:
        self.channel = channel

    def exec_requested(self, command: str) -> bool:
        self.command = command
        return True

    def session_started(self) -> None:
        terminal = self.channel.get_terminal_type() is not None
        if terminal:
            self.output, stdin = os.openpty()
            self.input, stdout = os.dup(self.output), os.dup(stdin)
            self.terminal_size_changed(*self.channel.get_terminal_size())
        else:
            (stdin, self.input), (self.output, stdout) = os.pipe(), os.pipe()
        os.set_blocking(self.input, False)
        self.task = asyncio.create_task(self.run(stdin, stdout, terminal))

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        fcntl.ioctl(self.output, termios.TIOCSWINSZ, struct.pack("HHHH", height, width, pixwidth, pixheight))

    async def run(self, stdin: int, stdout: int, terminal: bool) -> None:
        # The folder's name in the environment lets the rig find what is left running.
        environment = {"HOME": "/sandbox", "PATH": "/usr/local/bin:/usr/bin:/bin", "STAND_IN": str(service.folder)}
        self.process = await asyncio.create_subprocess_exec(
            *confined(self.command, terminal), stdin=stdin, stdout=stdout, stderr=stdout if terminal else None,
            env=environment, start_new_session=True,
        )  # fmt: skip
        os.close(stdin)
        os.close(stdout)
        await self.send_output()
        status = await self.process.wait()
        self.channel.exit(74 if self.overflowed else status if status >= 0 else 1)

    async def send_output(self) -> None:
        reader = asyncio.StreamReader()
        pipe = os.fdopen(self.output, "rb", 0)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        with contextlib.suppress(OSError):
            while piece := await reader.read(PIECE):
                await self.may_send.wait()
                self.channel.write(piece)
        transport.close()  # not the pipe alone: the loop would never hear of the next one with its number

    def pause_writing(self) -> None:
        self.may_send.clear()

    def resume_writing(self) -> None:
        self.may_send.set()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self.unread += data
        if len(self.unread) > INPUT_LIMIT and not self.overflowed:
            self.overflowed = True
            os.killpg(self.process.pid, signal.SIGKILL)
        self.feed()

    def feed(self) -> None:
        if self.input < 0:
            return
        try:
            del self.unread[: os.write(self.input, self.unread)]
        except BlockingIOError:
            pass
        except OSError:
            self.unread.clear()
        loop = asyncio.get_running_loop()
        loop.remove_writer(self.input)
        if self.unread:
            loop.add_writer(self.input, self.feed)
        elif self.input_ended:
            os.close(self.input)
            self.input = -1

    def eof_received(self) -> bool:
        self.input_ended = True
        self.feed()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.may_send.set()
        self.eof_received()


class Server(asyncssh.SSHServer):
    def begin_auth(self, username: str) -> bool:
        return False

    def session_requested(self) -> Session:
        return Session()


async def main() -> None:
    logging.basicConfig(filename=service.folder / "server-log", level=logging.DEBUG)
    (service.folder / "profile").write_text("echo 'A profile says hello'; printf 'and leaves its line open'\n")
    key = asyncssh.generate_private_key("ssh-ed25519")
    key.write_public_key(service.folder / "host-key.pub")
    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        server_factory=Server,
        server_host_keys=[key],
        server_version="russh_0.62.5",
        kex_algs=["curve25519-sha256", "diffie-hellman-group14-sha256"],
        encryption_algs=["chacha20-poly1305@openssh.com", "aes256-gcm@openssh.com", "aes256-ctr", "aes128-ctr"],
        mac_algs=["hmac-sha2-256-etm@openssh.com", "hmac-sha2-512", "hmac-sha2-256"],
        rekey_bytes=int(sys.argv[2]),
        gss_host=None,
        encoding=None,
        line_editor=False,
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
