"""One system on a fresh link, and the ways to mount it."""

import collections
import contextlib
import dataclasses
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.results import Result, Setting
from rig import BACKENDS, Mount, Rig, Sandbox, SshServer, is_mounted, wait_until

MIB = 1 << 20
PATIENCE = 1800  # seconds, for one command
CORPUS = Path("/usr/include/linux")
CHANNELS = {"hermitfs": "ssh", "hermitfs-openshell": "openshell", "hermitfs-crabbox": "crabbox"}
# Further systems: hermitfs over ssh with that flag, a mirror's mount, and the two together.
WRITE_BEHIND, MIRROR, MIRROR_BEHIND = VARIANTS = ("write-behind", "mirror", "mirror-write-behind")
SSHFS_TUNING = "compression=yes,kernel_cache,entry_timeout=600,attr_timeout=600,negative_timeout=600,dcache_timeout=600"


def expect(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong result: {what}")


def median(results: Iterable[Result]) -> Result:
    columns = zip(*((result.seconds, result.round_trips, result.waited) for result in results), strict=True)
    seconds, round_trips, waited = (None if None in column else statistics.median(column) for column in columns)
    return Result(seconds, round_trips, waited)


def spread(root: Path, count: int, content: Callable[[int], bytes], per_folder: int = 10) -> Path:
    """Makes files three folders deep."""
    for i in range(count):
        folder = i // per_folder
        path = root / f"part{folder // 100}/lib{folder // 10 % 10}/mod{folder % 10}/f{i}.h"
        if i % per_folder == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content(i))
        os.utime(path, (1.6e9, 1.6e9))
    os.sync()  # or writing these back would fall into someone's time
    return root


def processor_seconds(pids: list[int]) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # as clock_getcpuclockid(3) names the clock


def write_noise(path: Path, size: int) -> Path:
    with open(path, "wb") as file:
        for offset in range(0, size, MIB):
            file.write(os.urandom(min(MIB, size - offset)))
        os.fsync(file.fileno())
    return path


class Trial:
    """`remote` is the folder behind the sandbox's workspace; over ssh it does not exist at first."""

    def __init__(self, rig: Rig, system: str, setting: Setting) -> None:
        self.mirrors = system in (MIRROR, MIRROR_BEHIND)
        if system in (WRITE_BEHIND, MIRROR_BEHIND):
            setting = setting._replace(options=f"{setting.options} --write-behind")
        system = "hermitfs" if system in VARIANTS else system
        self.rig, self.system, self.setting = rig, system, setting
        self.sandbox = BACKENDS[CHANNELS.get(system, "ssh")](rig, setting.rtt_ms, setting.mbit)
        self.remote = self.sandbox.root
        self.mount: Mount | None = None
        if system in CHANNELS:  # the peers are installed beforehand too, and no machine's start is timed
            Mount(rig, self.another_sandbox() if self.sandbox.backend == "ssh" else self.sandbox).unmount()
            shutil.rmtree(rig.cache, ignore_errors=True)

    @property
    def server(self) -> SshServer:
        assert self.sandbox.server
        return self.sandbox.server

    def another_sandbox(self) -> Sandbox:
        """An empty one on the same SSH host."""
        root = self.rig.folder("remote")
        return dataclasses.replace(self.sandbox, source=f"box:{root}", root=root, remote_root=str(root))

    def sized(self, amount: int) -> int:
        return max(1, int(amount * self.setting.size))

    def bytes_carried(self) -> int:
        assert self.sandbox.relay
        return self.sandbox.relay.bytes_carried()

    def run(self, *argv: object, **options: Any) -> Any:
        return self.rig.run(*argv, timeout=PATIENCE, **options).stdout

    def source_tree(self, root: Path, scale: int = 1) -> Path:
        """Real C headers."""
        headers = [path.read_bytes() for path in sorted(CORPUS.rglob("*.h"))]
        return spread(root, scale * self.setting.files, lambda i: b"// %d\n" % i + headers[i % len(headers)])

    def link(self) -> Any:
        """The counters of hermitfs's mount, if there is one."""
        return self.mount.link() if self.mount else None

    @contextlib.contextmanager
    def timing(self, link: Callable[[], Any] | None = None) -> Iterator[Result]:
        """The result is filled in at the end. A mount made inside is counted, and must outlast the block."""
        link = link or self.link
        result, before, start = Result(), link() or collections.Counter(), time.monotonic()
        yield result
        result.seconds = time.monotonic() - start
        if after := link():
            result.round_trips = after["round_trips"] - before["round_trips"]
            result.waited = (after["waited_ms"] - before["waited_ms"]) / 1000

    def timed(self, work: Callable[..., object], *arguments: object) -> Result:
        with self.timing() as result:
            work(*arguments)
        return result

    def await_idle(self) -> None:
        """Until the daemon has done its background work, such as copying a seed into the history."""
        assert self.mount
        daemon, used = [self.mount.status()["pid"]], -1.0
        while (now := processor_seconds(daemon)) - used > 0.01:
            used = now
            time.sleep(0.7)

    def attach(self, *options: object, mirror_of: Path | None = None, seed: Path | None = None) -> Path:
        """Mounts `remote` until the trial ends. Only hermitfs knows of options, mirrors and seeds."""
        if self.system in CHANNELS:
            options += tuple(self.setting.options.split())
            self.mount = Mount(
                self.rig, self.sandbox, *options, mode="mirror" if mirror_of else "remote", workspace=mirror_of or seed
            )
            return self.mount.path
        self.remote.mkdir(exist_ok=True)
        if self.system == "disk":
            return self.remote
        at = self.rig.folder("mnt")
        if self.system == "rclone":
            host = ["--sftp-host", "127.0.0.1", "--sftp-port", self.server.port, "--sftp-key-file", self.server.key]
            cache = ["--vfs-cache-mode", "full", "--vfs-write-back", "10ms"]
            self.rig.start(
                "rclone", "mount", f":sftp:{self.remote}", at, "--config", "", *host, *cache, stderr=subprocess.DEVNULL
            )
        else:
            tuning = ["-o", SSHFS_TUNING] if self.system == "sshfs-tuned" else []
            self.run("sshfs", f"box:{self.remote}", at, "-F", self.server.config, *tuning)
        wait_until(lambda: is_mounted(at), 60)
        return at

    def open_ssh(self) -> str:
        """The peers' best case, one SSH connection kept open. Returns the options that use it."""
        options = f"-F {self.server.config} -o ControlPath={self.rig.folder('control')}/socket"
        self.run("ssh", *options.split(), "-MNf", "box", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return options

    def mirror(self, local: Path) -> Callable[[str], object]:
        """Seeds `remote`. Returns one turn: sync up, run a script there, sync back."""
        if self.system in CHANNELS:
            self.attach(mirror_of=local)
            assert self.mount
            return self.mount.shell
        options = self.open_ssh()
        if self.system == "rsync":
            rsync = ["rsync", "-az", "--delete", "-e", f"ssh {options}"]
            up, back = [*rsync, f"{local}/", f"box:{self.remote}/"], [*rsync, f"box:{self.remote}/", f"{local}/"]
        else:
            up = back = ["unison", str(local), f"ssh://box/{self.remote}", "-batch", "-silent", "-sshargs", options]
        self.run(*up)
        ssh = ["ssh", *options.split(), "box"]
        return lambda script: [self.run(*step) for step in (up, [*ssh, f"cd {self.remote} && {script}"], back)]
