"""Each of hermitfs's commands, as a user calls them on a git repository: a generated one, or a real tree."""

import collections
import shlex
import statistics
import time

from bench.jobs import make_repository, regular_files
from bench.results import Figure, Result
from bench.trial import Trial, expect

ROUNDS = 3


def commands(trial: Trial) -> Result:
    """In each round, a command changes 30 files, and the user looks at that, takes it, and takes it back."""
    workspace = make_repository(trial, trial.rig.folder("workspace") / "repository")
    edited = [name for name in regular_files(trial, workspace) if "/." not in f"/{name}"][:31]
    own, *changed = edited
    times: dict[str, list[float]] = collections.defaultdict(list)

    def timed(name: str, *argv: object) -> str:
        start = time.monotonic()
        said: str = trial.run(*argv)
        times[name].append(time.monotonic() - start)
        return said

    def hermitfs(name: str, *argv: object) -> str:
        return timed(name, trial.rig.binary, name.split()[0], *argv)

    def holds(text: str) -> bool:
        return all((workspace / name).read_bytes().endswith(text.encode()) for name in changed)

    first = trial.timed(lambda: trial.attach(mirror_of=workspace if trial.mirrors else None, seed=workspace))
    times["mount, the first"].append(first.seconds or 0)
    assert trial.mount
    at, mode = trial.mount.path, trial.mount.mode
    trial.await_idle()
    for line in (f"round {number}\n" for number in range(ROUNDS)):
        hermitfs("status", at)
        hermitfs("list")
        hermitfs("doctor")
        hermitfs("exec true", at, "--", "true")
        hermitfs("exec of 30 edits", at, "--", "sh", "-c", f"printf '{line}' | tee -a -- {shlex.join(changed)}")
        hermitfs("sync", at)
        hermitfs("log", at)
        hermitfs("diff", at)
        hermitfs("pull", at)
        expect(holds(line), "the workspace lacks the command's edits")
        hermitfs("undo", at)
        expect(not holds(line), "the edits were not undone")
        hermitfs("redo", at)
        expect(holds(line), "the edits were not redone")
        if not trial.mirrors:
            (workspace / own).write_text(line)
            hermitfs("push", at)
            expect((trial.remote / own).read_text() == line, "the sandbox lacks the pushed edit")
        trial.mount.exec("git", "commit", "-qam", line)
        hermitfs("pull --commits", at, "--commits")
        expect(trial.run("git", "log", "-1", "--format=%s", cwd=workspace) == line, "the commit did not come")
        job = hermitfs("exec --detach", at, "--detach", "--", "echo", "done").strip()
        hermitfs("jobs", at)
        expect(hermitfs("attach", at, job) == "done\n", "the job's output differs")
        hermitfs("unmount", at)
        hermitfs(
            "mount again", trial.sandbox.source, at, "--mode", mode, "--workspace", workspace, *trial.sandbox.options
        )
    return Result(figures=[Figure(f"{mode}: {name}", statistics.median(taken), "s") for name, taken in times.items()])
