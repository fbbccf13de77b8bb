"""The host's side: scratch folders, the binary, and cleaning up."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from rig import processes

REPOSITORY = Path(__file__).resolve().parents[2]
HERMITFS = Path(os.environ.get("HERMITFS", REPOSITORY / "build/hermitfs")).absolute()


def _mountpoints() -> list[Path]:
    fields = (line.split(b" ")[1] for line in Path("/proc/mounts").read_bytes().splitlines())
    return [Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), at))) for at in fields]


def is_mounted(path: Path) -> bool:
    """Asks the kernel's table, so it answers for a dead or frozen mount too."""
    return path in _mountpoints()


class Rig(contextlib.ExitStack):
    """A user with an empty home. Closing it removes every mount, process and file made under it."""

    def __init__(self) -> None:
        super().__init__()
        processes.adopt_orphans()
        self.root = Path(tempfile.mkdtemp(prefix="rig-")).resolve()
        self.callback(self._clean_up)
        self.binary = HERMITFS
        self.home = self.folder("home")
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "SSH_", "XDG_"))},
            "HOME": str(self.home),
            "XDG_CONFIG_HOME": str(self.folder("config")),
            "XDG_RUNTIME_DIR": str(self.folder("run")),
            "XDG_STATE_HOME": str(self.folder("state")),
            "XDG_CACHE_HOME": str(self.folder("cache")),
        }
        (self.home / ".gitconfig").write_text("[user]\nname=rig\nemail=rig@localhost\n[gc]\nauto=0\n")

    @property
    def state(self) -> Path:
        return Path(self.env["XDG_STATE_HOME"], "hermitfs")

    @property
    def cache(self) -> Path:
        return Path(self.env["XDG_CACHE_HOME"], "hermitfs")

    def folder(self, name: str = "folder") -> Path:
        """A new, empty folder."""
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.root))

    def _as_user(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"cwd": self.home, **options, "env": self.env | options.get("env", {})}

    def run(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        """processes.run() as this user; `env` adds to the user's environment."""
        return processes.run(*argv, **self._as_user(options))

    def hermitfs(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        return self.run(self.binary, *argv, **options)

    def start(self, *argv: object, **options: Any) -> subprocess.Popen[Any]:
        """Starts a command in the background as this user. Options are Popen's."""
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(list(map(str, argv)), **self._as_user(options))

    def processes(self) -> dict[int, list[str]]:
        """The command line of all that runs under this rig, daemons and sandboxes included, by process id."""
        return {pid: processes.command_line(pid) for pid in processes.descendants_using(self.root)}

    def agents(self) -> list[int]:
        return [pid for pid, argv in self.processes().items() if argv and "agent" in Path(argv[0]).name]

    def mounts(self) -> list[Path]:
        return [path for path in _mountpoints() if path.is_relative_to(self.root)]

    def logs(self) -> str:
        return "".join(f"{log}:\n{log.read_text(errors='replace')[-6000:]}\n" for log in self.state.rglob("*.log"))

    def kill_all(self) -> bool:
        """Also frees whoever waits on one of this rig's mounts. Returns whether anything was running."""
        running = processes.descendants_using(self.root)
        processes.signal_all(running, signal.SIGKILL)
        return bool(running)

    def _clean_up(self) -> None:
        processes.wait_until(lambda: not self.kill_all())
        for path in reversed(self.mounts()):
            processes.run(*(["umount", "-cl"] if os.geteuid() == 0 else ["fusermount3", "-uz"]), path)
        processes.reap_orphans()
        if processes.run("rm", "-rf", "--one-file-system", self.root, check=False).returncode:
            processes.run("chmod", "-R", "u+rwX", self.root)
            processes.run("rm", "-rf", "--one-file-system", self.root)
