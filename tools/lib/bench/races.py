"""The workloads that hermitfs and its peers both run. Each checks its result, outside the time."""

import contextlib
import dataclasses
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from bench import forwarding, openclaw
from bench.results import Result, Setting
from bench.trial import CHANNELS, MIB, PATIENCE, Trial, expect, median, write_noise
from rig import contents, populate, wait_until
from rig.syscalls import outcome

GREP = ("grep", "-rc", "define", ".")


def same_lines(trial: Trial, seen: str, argv: tuple[str, ...]) -> None:
    expect(sorted(seen.splitlines()) == sorted(trial.run(*argv, cwd=trial.remote).splitlines()), "output differs")


def cold(trial: Trial, *argv: str) -> Result:
    """The mount itself counts, so reading ahead during the mount buys nothing."""
    trial.source_tree(trial.remote)
    with trial.timing() as result:
        seen = trial.run(*argv, cwd=trial.attach())
    same_lines(trial, seen, argv)
    return result


def cold_find(trial: Trial) -> Result:
    return cold(trial, "find", ".", "-type", "f", "-printf", r"%p %s\n")


def cold_grep(trial: Trial) -> Result:
    return cold(trial, *GREP)


def warm_grep(trial: Trial) -> Result:
    trial.source_tree(trial.remote)
    at = trial.attach()
    trial.run(*GREP, cwd=at)
    time.sleep(2)
    with trial.timing() as result:
        seen = trial.run(*GREP, cwd=at)
    same_lines(trial, seen, GREP)
    return result


def edit(trial: Trial) -> Result:
    """Reads a file and saves it as editors do, until the sandbox holds it."""
    names = sorted(path.relative_to(trial.remote) for path in trial.source_tree(trial.remote).rglob("f*.h"))
    at = trial.attach()

    def save(name: Path) -> None:
        text, draft = (at / name).read_bytes() + b"// edited\n", at / name.with_suffix(".tmp")
        with open(draft, "xb", buffering=0) as file:
            file.write(text)
            os.fsync(file.fileno())
        draft.rename(at / name)
        wait_until(lambda: outcome((trial.remote / name).read_bytes) == text, 60)

    return median(trial.timed(save, name) for name in random.Random(1).sample(names, min(15, len(names))))


def untar(trial: Trial, mirror_of: Path | None = None) -> Result:
    """Until the sandbox holds every file. Against sshfs: both have stored a file when close returns."""
    tree, archive = trial.source_tree(trial.rig.folder("tree")), trial.rig.folder("tar") / "tree.tar"
    trial.run("tar", "-cf", archive, "-C", tree, *os.listdir(tree))
    wanted, at = contents(tree), trial.attach(mirror_of=mirror_of)
    with trial.timing() as result:
        trial.run("tar", "-xf", archive, "--no-same-owner", "-C", at)
        wait_until(lambda: wanted.items() <= contents(trial.remote).items(), PATIENCE)
    return result


def untar_mirror(trial: Trial) -> Result:
    """Against rclone: both store a file on the host first and send it afterwards."""
    return untar(trial, trial.rig.folder("local"))


def freshness(trial: Trial) -> Result:
    """From a change in the sandbox until a listing and a read show it; the wait ends after 30 s."""
    populate(trial.remote, {"a": "old"})
    at = trial.attach()
    expect("a" in os.listdir(at) and (at / "a").read_text() == "old", "the first read differs")
    with trial.timing() as result:
        populate(trial.remote, {"a": "new text", "b": ""})
        patience = contextlib.nullcontext() if trial.mount else contextlib.suppress(TimeoutError)
        with patience:
            wait_until(lambda: "b" in os.listdir(at) and outcome((at / "a").read_text) == "new text", 30)
    return result


def big_read(trial: Trial) -> Result:
    data = os.urandom(trial.sized(64 * MIB))
    populate(trial.remote, {"big": data})
    with trial.timing() as result:
        seen = trial.run("cat", trial.attach() / "big", text=False)
    expect(seen == data, "bytes differ")
    return result


def big_write(trial: Trial) -> Result:
    source = write_noise(trial.rig.folder("source") / "big", size := trial.sized(64 * MIB))
    at = trial.attach()
    with trial.timing() as result:
        trial.run("cp", source, at / "big")
        wait_until(lambda: outcome(os.path.getsize, trial.remote / "big") == size, PATIENCE)
    wait_until(lambda: (trial.remote / "big").read_bytes() == source.read_bytes(), 5)
    return result


def command(trial: Trial) -> Result:
    argv: list[object] = []
    if trial.system in CHANNELS:
        argv = [trial.rig.binary, "exec", trial.attach(), "--"]
    elif trial.system == "ssh":
        argv = ["ssh", *trial.open_ssh().split(), "box"]
    return median(
        trial.timed(lambda: expect(trial.run(*argv, "echo", "hi") == "hi\n", "output differs")) for _ in range(15)
    )


def tar_pipe(trial: Trial, local: Path) -> None:
    """What the machine and the link allow: it checks nothing, and keeps no record for a next time."""
    unpack = f"mkdir -p {trial.remote} && zstd -d | tar -xC {trial.remote}"
    trial.run("bash", "-eo", "pipefail", "-c", f"tar -cC {local} . | zstd -1 | ssh {trial.open_ssh()} box '{unpack}'")


def seed(trial: Trial, remote_mode: bool = False) -> Result:
    local = trial.source_tree(trial.rig.folder("local"))
    with trial.timing() as result:
        if trial.system == "tar":
            tar_pipe(trial, local)
        elif remote_mode and trial.system in CHANNELS:
            trial.attach(seed=local)
        else:
            trial.mirror(local)
    expect(contents(local) == contents(trial.remote), "trees differ")
    return result


def seed_remote(trial: Trial) -> Result:
    return seed(trial, remote_mode=True)


def turns(trial: Trial, local: Path, turn: Callable[[str], object]) -> Result:
    """Edits a file here, runs a command that reads it and writes another, and has that one here."""
    results = []
    for length in range(1, 6):
        (local / "input").write_text("x" * length)
        results.append(trial.timed(turn, "cp input output"))
        expect((local / "output").read_text() == "x" * length, "the turn's output did not come back")
    return median(results)


def mirror_turn(trial: Trial) -> Result:
    local = trial.source_tree(trial.rig.folder("local"))
    return turns(trial, local, trial.mirror(local))


@dataclasses.dataclass
class Race:
    run: Callable[[Trial], Result]
    peers: list[str]
    lead: float  # how many times faster than the best peer hermitfs should be, at 20 ms and 1 Gbit/s
    fewest: Callable[[int], int]  # the round trips that no design can avoid once connected, for so many files
    remote_mode: bool = True
    yardsticks: tuple[str, ...] = ()  # systems that show the limit, and are no peers
    lead_at_scale: float | None = None  # from 100,000 files on

    def systems(self) -> list[str]:
        return [*CHANNELS, *self.peers, "disk"] if self.remote_mode else ["hermitfs", *self.peers, *self.yardsticks]

    def target(self, setting: Setting) -> float:
        """On another link or with less data, hermitfs need not be faster."""
        if (setting.rtt_ms, setting.mbit, setting.size) != (20, 1000, 1) or setting.files < 1000:
            return min(1, self.lead)
        return self.lead_at_scale if self.lead_at_scale and setting.files >= 100_000 else self.lead


MOUNTS, SYNCS = ["sshfs", "sshfs-tuned", "rclone"], ["rsync", "unison"]
RACES = {
    race.run.__name__: race
    for race in [
        Race(cold_find, MOUNTS, 10, lambda _: 0),  # the listing can come with the connection
        Race(cold_grep, MOUNTS, 50, lambda _: 1),
        Race(warm_grep, MOUNTS, 10, lambda _: 0),
        Race(edit, MOUNTS, 2.5, lambda _: 3),  # exclusive create, fsync, rename
        # An exclusive create and a close for each file, and a mkdir for each folder.
        Race(untar, ["sshfs", "sshfs-tuned"], 2.2, lambda n: 2 * n + sum(-(-n // each) for each in (10, 100, 1000))),
        Race(untar_mirror, ["rclone"], 30, lambda _: 0, remote_mode=False),
        Race(freshness, MOUNTS, 300, lambda _: 0),
        Race(big_read, MOUNTS, 1.2, lambda _: 1),
        Race(big_write, MOUNTS, 1, lambda _: 2),  # cp creates exclusively
        Race(command, ["ssh"], 1.7, lambda _: 1),
        Race(forwarding.forward_connect, ["ssh"], 1, lambda _: 1, remote_mode=False),
        Race(forwarding.forward_download, ["ssh"], 0.9, lambda _: 1, remote_mode=False),
        Race(forwarding.forward_file_call, ["ssh"], 0.9, lambda _: 1, remote_mode=False),
        Race(seed, SYNCS, 1, lambda _: 1, remote_mode=False, yardsticks=("tar",), lead_at_scale=2),
        Race(seed_remote, ["rsync"], 1, lambda _: 1, remote_mode=False, yardsticks=("tar",), lead_at_scale=2),
        Race(mirror_turn, SYNCS, 8, lambda _: 1, remote_mode=False, lead_at_scale=40),
        Race(openclaw.openclaw_read, [openclaw.BUILT_IN], 30, lambda _: 0, remote_mode=False),
        Race(openclaw.openclaw_write, [openclaw.BUILT_IN], 30, lambda _: 2, remote_mode=False),  # fsync, rename
        Race(openclaw.openclaw_edit, [openclaw.BUILT_IN], 30, lambda _: 2, remote_mode=False),
        Race(openclaw.openclaw_exec, [openclaw.BUILT_IN], 10, lambda _: 1, remote_mode=False),
    ]
}
