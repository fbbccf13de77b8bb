"""OpenClaw's tools in a real Gateway: through the plugin, and on its built-in ssh backend.

Both have workspaceAccess "none", which is the built-in backend's best case: with "rw" it sends the skills again
before each of its steps.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.results import Result
from bench.trial import Trial, expect, median
from rig.openclaw import OpenClaw, Turn, install, ssh_settings

BUILT_IN = "openclaw-ssh"
CALLS = 5
TEXT = "".join(f"line {number}\n" for number in range(400))


def begin(trial: Trial) -> Turn:
    programs = install()
    if not programs:
        raise RuntimeError("OpenClaw needs Node 24.16 or later: put it, or micromamba, in PATH")
    backend = "ssh" if trial.system == BUILT_IN else "hermitfs"
    sandbox = {"backend": backend, "ssh": ssh_settings(trial.server, trial.rig.folder("boxes"))}
    openclaw = OpenClaw(trial.rig, programs, sandbox, {"main": {}})
    if backend == "hermitfs":
        openclaw.install_plugin()
    openclaw.start()
    turn = Turn(openclaw, "main")
    turn.exec("true")  # the built-in backend seeds on first use
    return turn


def plugins_link(trial: Trial) -> Any:
    mounts = trial.rig.mounts()
    return json.loads(trial.rig.hermitfs("status", *mounts, "--json").stdout)["link"] if mounts else None


def race(trial: Trial, call: Callable[[Turn, Path], object], check: Callable[[Path, object], bool]) -> Result:
    """Each call gets a file of its own, which the sandbox made and no tool has seen. The first call loads code."""
    turn, results = begin(trial), []
    for number in range(1 + CALLS):
        file = turn.workdir / f"file{number}.txt"
        file.write_text(TEXT)
        turn.exec("true")
        with trial.timing(lambda: plugins_link(trial)) as result:
            answer = call(turn, file)
        expect(check(file, answer), f"the tool's work on {file.name}")
        results.append(result)
    return median(results[1:])


def openclaw_read(trial: Trial) -> Result:
    return race(trial, Turn.read, lambda _, text: text == TEXT)


def openclaw_write(trial: Trial) -> Result:
    return race(
        trial, lambda turn, file: turn.write(file, TEXT.upper()), lambda file, _: file.read_text() == TEXT.upper()
    )


def openclaw_edit(trial: Trial) -> Result:
    edited = TEXT.replace("line 200\n", "changed\n")
    return race(
        trial, lambda turn, file: turn.edit(file, "line 200", "changed"), lambda file, _: file.read_text() == edited
    )


def openclaw_exec(trial: Trial) -> Result:
    return race(trial, lambda turn, file: turn.exec(f"wc -l <{file.name}"), lambda _, text: text == "400")
