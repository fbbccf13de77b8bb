"""The SSH server behind the OpenShell stand-in's proxy: openshell_server.py STATE_FOLDER REKEY_BYTES

It prints its port. As OpenShell's does, it takes `none` as a login, runs commands through a login shell, sends their
output in small pieces, and puts no brake on their input but kills one that leaves 4 MiB unread. It answers every global
request, as russh does. bubblewrap makes the image, and real Landlock and seccomp rules stand for the default policy.

                       0.1.x                               0.0.111
    signals            to one process, and no SIGIO        any
    a closed channel   kills the command's group           kills nothing
    keepalives         sent after 15 s; 3 may go unheard   none
    the image          no Python, unless one is named      Python

The state's keys that a test may set:

    lacks            more programs in /usr/bin that the image does not have
    probe_seconds    in place of those 15
"""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import signal
import struct
import sys
import tempfile
import termios
import warnings
from pathlib import Path
from typing import IO, Any

import seccomp
from service import Service

warnings.simplefilter("ignore")  # asyncssh names ciphers that its cryptography library has deprecated
import asyncssh  # noqa: E402

INPUT_LIMIT = 4 << 20
PIECE = 4096
PYTHON = Path(sys.executable).resolve()
LAUNCHER = Path(__file__).resolve().with_name("openshell_launcher.py")

ALWAYS_DENIED = """memfd_create ptrace bpf process_vm_readv process_vm_writev pidfd_getfd pidfd_send_signal
    io_uring_setup mount umount2 pivot_root setns fsopen fsconfig fsmount fspick move_mount open_tree userfaultfd
    perf_event_open"""
NEWLY_DENIED = "kcmp unshare chroot capset setuid setgid setreuid setregid setresuid setresgid setgroups ioprio_set"
AT_EMPTY_PATH, CLONE_NEWUSER, F_SETOWN_EX, FIOSETOWN, SIOCSPGRP = 0x1000, 0x10000000, 15, 0x8901, 0x8902

service = Service(Path(sys.argv[1]))


def is_old() -> bool:
    return str(service.read().get("version", "")).startswith("0.0.")


def seccomp_program() -> IO[bytes]:
    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def deny(call: str, argument: int, value: int, mask: int = 0xFFFFFFFF) -> None:
        rules.add_rule(seccomp.ERRNO(errno.EPERM), call, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))

    for call in ALWAYS_DENIED.split() + ([] if is_old() else NEWLY_DENIED.split()):
        rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.add_rule(seccomp.ERRNO(errno.EPERM if is_old() else errno.ENOSYS), "pidfd_open")
    deny("execveat", 4, AT_EMPTY_PATH, AT_EMPTY_PATH)
    deny("clone", 0, CLONE_NEWUSER, CLONE_NEWUSER)
    deny("seccomp", 0, 1)
    if not is_old():
        for call in ("kill", "rt_sigqueueinfo"):
            deny(call, 0, 0)
            deny(call, 0, 1 << 31, 1 << 31)
        for command in (fcntl.F_SETOWN, fcntl.F_SETSIG, F_SETOWN_EX):
            deny("fcntl", 1, command)
        for request in (FIOSETOWN, SIOCSPGRP):
            deny("ioctl", 1, request)
    program = tempfile.TemporaryFile(dir=service.folder)  # noqa: SIM115
    rules.export_bpf(program)
    program.seek(0)
    return program


def workdir() -> str:
    return str(service.read()["sandbox"].get("workdir", "/sandbox"))


def confined(command: str, terminal: bool, seccomp_fd: int, pid_fd: int) -> list[str]:
    state, disk = service.read(), service.folder / "disk"
    argv = ["bwrap", "--unshare-user", "--cap-drop", "ALL", "--dev", "/dev", "--bind", "/proc", "/proc"]
    for folder in map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")):
        link = folder.is_symlink()
        argv += ["--symlink", os.readlink(folder), str(folder)] if link else ["--ro-bind-try", str(folder), str(folder)]
    has_python = is_old() or state["sandbox"].get("from")
    for name in state.get("lacks", []) + ([] if has_python else [PYTHON.name]):
        argv += ["--ro-bind", "/dev/null", f"/usr/bin/{name}"]
    writable = {"tmp": "/tmp", "sandbox": workdir()}
    if state["sandbox"].get("may_write_agent"):
        writable["agent"] = "/agent"
    for name, place in writable.items():
        (disk / name).mkdir(parents=True, exist_ok=True)
        argv += ["--bind", str(disk / name), place]
    # Landlock keeps commands from these two.
    argv += ["--ro-bind", str(PYTHON), "/supervisor/python", "--ro-bind", str(LAUNCHER), "/supervisor/launcher.py"]
    argv += ["--ro-bind", str(service.folder / "profile"), "/etc/profile", "--remount-ro", "/", "--chdir", workdir()]
    argv += ["--seccomp", str(seccomp_fd), "/supervisor/python", "-ISB", "/supervisor/launcher.py", str(pid_fd)]
    return [*argv, "terminal" if terminal else "pipes", *writable.values(), "--", "/bin/bash", "-lc", command]


class Session(asyncssh.SSHServerSession):
    def __init__(self) -> None:
        self.command = ""
        self.unread = bytearray()
        self.input = self.output = -1
        self.group = 0  # while the command runs
        self.input_ended = self.overflowed = self.doomed = False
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
        environment = {"HOME": workdir(), "PATH": "/usr/local/bin:/usr/bin:/bin", "STAND_IN": str(service.folder)}
        report, pid_fd = os.pipe()
        with seccomp_program() as rules:
            process = await asyncio.create_subprocess_exec(
                *confined(self.command, terminal, rules.fileno(), pid_fd),
                stdin=stdin, stdout=stdout, stderr=stdout if terminal else None,
                env=environment, start_new_session=True, pass_fds=[rules.fileno(), pid_fd],
            )  # fmt: skip
        for passed in (stdin, stdout, pid_fd):
            os.close(passed)
        self.group = int(await asyncio.to_thread(os.read, report, 32) or 0)
        os.close(report)
        if self.doomed:
            self.kill()
        sending = asyncio.create_task(self.send_output())
        status = await process.wait()
        self.group = 0
        await sending  # for as long as any process holds the output open
        self.channel.exit(74 if self.overflowed else status if status >= 0 else 1)

    def kill(self) -> None:
        self.doomed = True
        if self.group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)

    async def send_output(self) -> None:
        reader = asyncio.StreamReader()
        pipe = os.fdopen(self.output, "rb", 0)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        with contextlib.suppress(OSError):
            while piece := await reader.read(PIECE):
                await self.may_send.wait()
                with contextlib.suppress(BrokenPipeError):  # what follows a close is read and dropped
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
            self.kill()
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
        if exc is None and not is_old():  # the channel was closed, not its connection lost
            self.kill()


class Server(asyncssh.SSHServer):
    def connection_made(self, connection: Any) -> None:
        self.connection = connection
        respond = connection._report_global_response

        def respond_even_unasked(result: bool | bytes) -> None:
            handler, packet, wanted = connection._global_request_queue[0]
            if not wanted:
                logging.debug("Answered unasked")
            connection._global_request_queue[0] = (handler, packet, True)
            respond(result)

        connection._report_global_response = respond_even_unasked

    def begin_auth(self, username: str) -> bool:
        return False

    def auth_completed(self) -> None:
        if not is_old():  # not sooner, since a login resets it
            self.connection.set_keepalive(service.read().get("probe_seconds", 15), 3)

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
