"""Everyday programs in a git repository: a generated one, or a real tree that the user names.

The mount is made first, and is not timed. A job's time ends when the sandbox holds its result. Its output and the files
that it leaves must equal those of the same job in a plain folder.
"""

import collections
import dataclasses
import os
import shlex
import time
from pathlib import Path, PurePosixPath

from bench.results import Result, Setting
from bench.trial import MIRROR, MIRROR_BEHIND, PATIENCE, WRITE_BEHIND, Trial, expect
from rig import contents, wait_until
from rig.openclaw import install

EDIT = "sed -i s/e/E/ -- {files_100}"


@dataclasses.dataclass
class Job:
    """The scripts run in the repository. `placeholders` says what the names in braces stand for."""

    script: str
    seconds: float | None  # the target, at 20 ms and 1 Gbit/s on the generated tree
    prepare: str = ":"  # runs before the mount
    warm_up: str = ":"  # runs on the mount, and is not timed
    scale: int = 1  # a factor on the number of generated files
    writes: bool = False
    needs_node: bool = False
    peers: tuple[str, ...] = ("sshfs",)

    def systems(self) -> list[str]:
        return ["hermitfs", MIRROR, *[WRITE_BEHIND, MIRROR_BEHIND] * self.writes, *self.peers, "disk"]

    def target(self, setting: Setting) -> float | None:
        """For a job that writes, it is that of the mount with write-behind."""
        return self.seconds if setting._replace(options="") == Setting(20, 1000, 1000, 1) else None

    def run(self, trial: Trial) -> Result:
        if trial.mirrors:  # the sandbox gets its repository from the mount
            workspace = make_repository(trial, trial.rig.folder("workspace") / "repository", self.scale)
            at = trial.attach(mirror_of=workspace)
            expect(
                regular_files(trial, trial.remote) == regular_files(trial, workspace),
                "some of the tree stays on the host, as node_modules does: time it in remote mode",
            )
        else:
            make_repository(trial, trial.remote, self.scale)
        names, plain = placeholders(trial), trial.rig.folder("plain") / "repository"

        path = f"{install()}:{os.environ['PATH']}" if self.needs_node else os.environ["PATH"]

        def shell(script: str, folder: Path) -> object:
            argv = ("bash", "-eo", "pipefail", "-c", script.format(**names))
            return trial.run(*argv, cwd=folder, text=False, env={"PATH": path})

        shell(self.prepare, trial.remote)
        trial.run("cp", "-a", trial.remote, plain)
        output, files = shell(self.script, plain), work_tree(plain)
        if trial.mount:
            trial.mount.sync(timeout=PATIENCE)
            trial.await_idle()
        os.sync()
        if not trial.mirrors:
            at = trial.attach()
        shell(self.warm_up, at)
        time.sleep(2 if self.warm_up != ":" else 0)  # longer than anything unwatched is cached
        with trial.timing() as result:
            seen = shell(self.script, at)
            if self.writes and trial.mount:
                trial.mount.sync()
            elif trial.system == "rclone":
                wait_until(lambda: work_tree(trial.remote) == files, PATIENCE)
        expect(seen == output, "output differs")
        expect(work_tree(trial.remote) == files, "files differ")
        return result


def work_tree(root: Path) -> dict[str, bytes]:
    return {name: data for name, data in contents(root).items() if not name.startswith(".git/")}


def make_repository(trial: Trial, folder: Path, scale: int = 1) -> Path:
    """A repository is cloned; any other tree is copied into a new one."""
    real = Path(trial.setting.tree) if trial.setting.tree else None
    if real and (real / ".git").exists():
        trial.run("git", "clone", "-q", "--no-local", real, folder)
        return folder
    folder.mkdir(exist_ok=True)
    if real:
        trial.run("cp", "-a", "--no-preserve=ownership,links", real, folder)
    else:
        trial.source_tree(folder, scale)
    trial.run("sh", "-ec", "git init -q; git add -f .; git commit -qm first; git gc -q", cwd=folder)
    return folder


def regular_files(trial: Trial, repository: Path) -> list[str]:
    tracked = map(os.fsdecode, trial.run("git", "ls-files", "-z", cwd=repository, text=False).split(b"\0")[:-1])
    files = [name for name in tracked if (path := repository / name).is_file() and not path.is_symlink()]
    expect(files, "the tree has no files")
    return files


def subtrees(files: list[str], count: int) -> list[str]:
    """As few folders and files as hold the first `count` of the files."""
    inside = collections.Counter(folder for name in files for folder in PurePosixPath(name).parents)
    chosen = collections.Counter(folder for name in files[:count] for folder in PurePosixPath(name).parents)

    def topmost(path: PurePosixPath) -> str:
        return str(next((up for up in reversed(path.parents[:-1]) if chosen[up] == inside[up]), path))

    return list(dict.fromkeys(topmost(PurePosixPath(name)) for name in files[:count]))


def placeholders(trial: Trial) -> dict[str, str]:
    files = regular_files(trial, trial.remote)
    outside = trial.rig.folder("outside")
    (outside / "files").write_bytes(b"".join(os.fsencode(name) + b"\0" for name in files))
    return {
        "outside": shlex.quote(str(outside)),  # a folder beside the repository; `files` there lists the regular ones
        "files_100": shlex.join([name for name in files if not PurePosixPath(name).name.startswith(".")][:100]),
        "trees_400": shlex.join(subtrees(files, 400)),
        "trees_1000": shlex.join(subtrees(files, 1000)),
    }


WITH_RCLONE = ("sshfs", "rclone")
GREP_1000 = "grep -rc e -- {trees_1000} | sort"
JOBS = {
    "grep": Job("grep -rc e --exclude-dir=.git . | sort", 2, scale=10),
    "ripgrep": Job("rg -j2 -c e . | sort", 2, scale=10),
    "backwards": Job("tac -s '' {outside}/files | xargs -0 cat -- | cksum", 2.5, scale=10),
    "hard_links": Job(GREP_1000, 0.15, "cp -al --parents -t {outside} -- {trees_1000}", warm_up=GREP_1000),
    "status": Job("git status --porcelain", None, "git status"),
    "require": Job(
        "node -p 'require(\"./bench-node/node_modules/eslint\").Linter.version'",
        None,
        "npm install --silent --no-audit --no-fund --ignore-scripts --prefix bench-node eslint@9.17.0",
        needs_node=True,
    ),
    "sed": Job(EDIT, 0.4, writes=True, peers=WITH_RCLONE),
    "commit": Job("git commit -qam edit; git log -1 --format=%T", 0.6, EDIT, writes=True),
    "checkout": Job("git checkout -q HEAD~1", 0.6, f"{EDIT}; git commit -qam edit", writes=True),
    "copy": Job("cp -r --parents -t bench-copy -- {trees_400}", 0.5, "mkdir bench-copy", writes=True),
    "remove": Job("rm -r -- {trees_1000}", 0.4, writes=True),
    "extract": Job(
        "tar -xf {outside}/tree.tar --no-same-owner -C bench-new",
        1,
        "tar -cf {outside}/tree.tar -- {trees_1000}; mkdir bench-new",
        writes=True,
        peers=WITH_RCLONE,
    ),
}
