"""A forwarded port, beside `ssh -L` on a connection that is open already."""

import contextlib
import os
import random
import socket
import subprocess
import threading
import time
from pathlib import Path

from bench.results import Result
from bench.trial import CHANNELS, MIB, Trial, expect, median
from rig import populate
from rig.ssh import unused_port

NOISE = os.urandom(4 * MIB)


def serve(listener: socket.socket) -> None:
    """Answers a number with that many bytes of NOISE, over and over."""
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as client, contextlib.suppress(ConnectionError):
                size = int(client.recv(100))
                for offset in range(0, size, len(NOISE)):
                    client.sendall(memoryview(NOISE)[: size - offset])


def open_forward(trial: Trial) -> tuple[int, Path]:
    """The local port that leads to a new server, and a mount on the same connection: for ssh, one of sshfs."""
    listener = trial.rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    trial.rig.callback(listener.shutdown, socket.SHUT_RDWR)
    threading.Thread(target=serve, args=[listener], daemon=True).start()
    local, remote = unused_port(), listener.getsockname()[1]
    if trial.system in CHANNELS:
        at = trial.attach()
        client = trial.rig.start(trial.rig.binary, "forward", at, f"{local}:{remote}", stdout=subprocess.PIPE)
        expect(client.stdout and client.stdout.readline(), "the forward did not start")
    else:
        options, at = trial.open_ssh().split(), trial.rig.folder("mnt")
        trial.run("ssh", *options, "-O", "forward", "-L", f"127.0.0.1:{local}:127.0.0.1:{remote}", "box")
        trial.remote.mkdir(exist_ok=True)
        trial.run("sshfs", f"box:{trial.remote}", at, *options)
    return local, at


def fetch(port: int, size: int, enough: threading.Event | None = None) -> None:
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"%d" % size)
        for offset in range(0, size, len(NOISE)):
            expect(stream.read(min(len(NOISE), size - offset)) == NOISE[: size - offset], "bytes differ")
            if enough and enough.is_set():
                return


def timed_fetch(trial: Trial, port: int, size: int) -> Result:
    """Without round trips, since the link counts only those that its own callers wait for."""
    return Result(trial.timed(fetch, port, size).seconds)


def forward_connect(trial: Trial) -> Result:
    """A new connection, a request and a short response."""
    port, _ = open_forward(trial)
    return median(timed_fetch(trial, port, 1000) for _ in range(15))


def forward_download(trial: Trial) -> Result:
    port, _ = open_forward(trial)
    return timed_fetch(trial, port, trial.sized(256 * MIB))


def forward_file_call(trial: Trial) -> Result:
    """Reads 4 KiB that no cache has, during a download."""
    probe = os.urandom(32 * MIB)
    populate(trial.remote, {"probe": probe})
    (port, at), enough = open_forward(trial), threading.Event()
    download = threading.Thread(target=fetch, args=[port, 1 << 40, enough], daemon=True)
    with open(at / "probe", "rb", buffering=0) as file:

        def read(offset: int) -> None:
            expect(os.pread(file.fileno(), 4096, offset) == probe[offset : offset + 4096], "bytes differ")

        download.start()
        time.sleep(0.5)
        result = median(
            trial.timed(read, offset) for offset in random.Random(1).sample(range(0, 32 * MIB, 2 * MIB), 15)
        )
    expect(download.is_alive(), "the download broke off")
    enough.set()
    download.join()
    return result
