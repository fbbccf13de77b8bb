"""The workloads that hermitfs runs alone, against limits of its own."""

import os
import random
import re
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from bench.commands import commands
from bench.races import GREP, same_lines, turns
from bench.results import Figure, Result
from bench.trial import MIB, MIRROR, PATIENCE, Trial, expect, processor_seconds, spread, write_noise
from rig import Mount, contents, populate

PREFETCH_BUDGET_MIB = 2
SETTLING = 3  # seconds; a file younger than this may change unnoticed, so no cache keeps it


def kernel_figure(pid: int, file: str, name: str) -> float:
    """In MiB."""
    found = re.search(rf"^{name}:\s*(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    assert found
    return int(found[1]) / 1024


def seconds(name: str, result: Result, limit: float | None = None) -> Figure:
    assert result.seconds is not None
    return Figure(name, result.seconds, "s", limit)


def small_read(trial: Trial) -> Result:
    """4 KiB from all over a file too large to be fetched ahead, while 1 GiB goes down and then up."""
    probe, size = os.urandom(128 * MIB), trial.sized(1024 * MIB)
    populate(trial.remote, {"probe": probe})
    bulk, at = write_noise(trial.remote / "bulk", size), trial.attach()
    offsets = random.Random(1).sample(range(0, len(probe), 2 * MIB), 60)
    limit = 3 * trial.setting.rtt_ms if trial.setting.rtt_ms >= 20 else None
    figures = []
    for direction, argv in {"download": ("cmp", at / "bulk", bulk), "upload": ("cp", bulk, at / "copy")}.items():
        transfer, times = trial.rig.start(*argv), []
        with open(at / "probe", "rb", buffering=0) as file:
            for offset in (offsets.pop() for _ in range(30)):
                time.sleep(0.1)
                start = time.monotonic()
                expect(os.pread(file.fileno(), 4096, offset) == probe[offset : offset + 4096], "bytes differ")
                times.append(1000 * (time.monotonic() - start))
                if transfer.poll() is not None:
                    break
        expect(transfer.wait() == 0, f"the {direction} failed")
        figures.append(Figure(f"median during a bulk {direction}", statistics.median(times), "ms", limit))
        figures.append(Figure(f"slowest during a bulk {direction}", max(times), "ms", limit))
    trial.run("cmp", bulk, trial.remote / "copy")
    return Result(figures=figures)


def mount_time(trial: Trial) -> Result:
    def typical() -> float:
        times = []
        for _ in range(5):
            start = time.monotonic()
            mount = Mount(trial.rig, trial.sandbox)
            times.append(time.monotonic() - start)
            mount.unmount()
        return statistics.median(times)

    empty, count = typical(), trial.sized(100_000)
    spread(trial.remote, count, lambda i: b"%d" % i)
    return Result(figures=[Figure("empty", empty, "s"), Figure(f"{count:,} files", typical(), "s", 1.25 * empty)])


def prefetch(trial: Trial) -> Result:
    """Reads one file of 10 GiB. The large files are sparse, but for a start that does not compress."""
    spread(trial.remote, trial.sized(10_000), lambda _: os.urandom(32 << 10))
    for i in range(trial.sized(40)):
        os.truncate(write_noise(trial.remote / f"large{i}", 8 * MIB), 248 * MIB)
    name, before = "part0/lib0/mod0/f0.h", trial.bytes_carried()
    expect((trial.attach() / name).read_bytes() == (trial.remote / name).read_bytes(), "bytes differ")
    moved = -1
    while trial.bytes_carried() - before > moved + 4096:  # until only keepalives cross
        moved = trial.bytes_carried() - before
        time.sleep(1)
    return Result(figures=[Figure("moved for one file", moved / MIB, "MiB", PREFETCH_BUDGET_MIB)])


def reread(trial: Trial) -> Result:
    """After a remount, or on Crabbox after its channel has closed."""
    size = sum(map(len, contents(trial.source_tree(trial.remote)).values()))
    time.sleep(SETTLING)
    gap = trial.sandbox.backend == "crabbox"
    at = trial.attach(*["--linger", "1s"] * gap)
    trial.run(*GREP, cwd=at)
    assert trial.mount
    if gap:
        time.sleep(3)
    else:
        trial.mount.unmount()
    before = trial.bytes_carried()
    same_lines(trial, trial.run(*GREP, cwd=at if gap else trial.attach()), GREP)
    share = 100 * (trial.bytes_carried() - before) / size
    return Result(figures=[Figure("moved again after a " + ("gap" if gap else "remount"), share, "%", 2)])


def peak_memory(trial: Trial, label: str, count: int) -> list[Figure]:
    assert trial.mount
    agents = [pid for pid, argv in trial.rig.processes().items() if argv and Path(argv[0]).name.startswith("agent-")]
    peaks = {"daemon": ([trial.mount.status()["pid"]], 150), "agent": (agents, 64)}
    return [
        Figure(
            f"{label}: {name}'s peak",
            max(kernel_figure(pid, "status", "VmHWM") for pid in pids),
            "MiB",
            limit if count <= 100_000 else None,
        )
        for name, (pids, limit) in peaks.items()
    ]


def scale(trial: Trial, count: int, flat: bool = False) -> Result:
    """A tree of one-line files: seeded, mirrored and listed, then listed and read in remote mode."""
    count, local = trial.sized(count), trial.rig.folder("local")
    if flat:
        populate(local, {f"f{i}.h": b"#define F %d\n" % i for i in range(count)})
    else:
        spread(local, count, lambda i: b"#define F %d\n" % i)
    with trial.timing() as seeding:
        turn = trial.mirror(local)
    figures = [seconds("mirror: seed", seeding), seconds("mirror: turn", turns(trial, local, turn))]
    figures.append(seconds("mirror: the history's copy, in the background", trial.timed(trial.await_idle)))
    assert trial.mount
    find = ("find", ".", "-type", "f", "-printf", r"%p %s\n")
    on_disk = min(trial.timed(lambda: trial.run(*find, cwd=local)).seconds or 0 for _ in range(3))
    figures.append(Figure("disk: find", on_disk, "s"))
    limits = {"find": 2, "second find": 1.5 * on_disk, "third find": 1.5 * on_disk} if count == 100_000 else {}

    def walks(mode: str, at: Path, jobs: dict[str, tuple[str, ...]]) -> None:
        for name, argv in jobs.items():
            with trial.timing() as reading:
                seen = trial.run(*argv, cwd=at)
            same_lines(trial, seen, argv)
            figures.append(seconds(f"{mode}: {name}", reading, limits.get(name)))

    finds: dict[str, tuple[str, ...]] = dict.fromkeys(["find", "second find", "third find"], find)
    walks("mirror", trial.mount.path, finds)
    figures += peak_memory(trial, "mirror", count)
    trial.mount.unmount()

    trial.sandbox = trial.another_sandbox()  # a sandbox keeps its mode
    trial.remote = trial.remote.rename(trial.sandbox.root)
    walks("remote", trial.attach(), finds | {"grep": GREP})
    return Result(figures=figures + peak_memory(trial, "remote", count))


def turn_1m(trial: Trial) -> Result:
    """The folders are few enough for inotify's usual limit, though both sides watch them on this one machine."""
    local = spread(trial.rig.folder("local"), trial.sized(1_000_000), lambda i: b"#define F %d\n" % i, per_folder=25)
    with trial.timing() as seeding:
        turn = trial.mirror(local)
    assert trial.mount
    unwatched = sum(trial.mount.status()["sync"]["unwatched"].values())
    figures = [seconds("seed", seeding), seconds("turn", turns(trial, local, turn), 0.2)]
    figures.append(Figure("without a watch", unwatched, "folders", 0))
    return Result(figures=figures + peak_memory(trial, "mirror", 1_000_000))


def churn(trial: Trial) -> Result:
    """Names that come, are listed through a mirror mount, and go. The first 100,000 fill what has a fixed size."""
    workspace = populate(trial.rig.folder("workspace"), {".gitignore": "out/\n"})
    mount, rounds = Mount(trial.rig, trial.sandbox, mode="mirror", workspace=workspace), trial.sized(100)
    pid, figures = mount.status()["pid"], []
    for place, folder in {"workspace": workspace, "sandbox": trial.remote, "ignored": trial.remote / "out"}.items():
        used = []
        for turn in range(rounds):
            top = spread(folder / f"{place}{turn}", trial.sized(2000), lambda i: b"%d" % i)
            mount.sync(timeout=PATIENCE)
            expect(top.name in trial.run("find", mount.path, "-ls"), "the mount lacks a folder")
            shutil.rmtree(top)
            mount.sync("--accept-deletes", timeout=PATIENCE)
            used.append(kernel_figure(pid, "status", "RssAnon"))
        figures.append(Figure(f"{place}: the daemon's growth", used[-1] - used[(rounds - 1) // 2], "MiB", 5))
    return Result(figures=figures)


def idle(trial: Trial) -> Result:
    """100 mounts that have been used once. Each costs the host a daemon and an ssh."""
    mounts = [Mount(trial.rig, trial.another_sandbox()) for _ in range(trial.sized(100))]
    for mount in mounts:
        mount.shell("echo text > file")
        expect((mount / "file").read_text() == "text\n", "bytes differ")
    daemons = [mount.status()["pid"] for mount in mounts]
    pids = daemons + [pid for pid, argv in trial.rig.processes().items() if argv and Path(argv[0]).name == "ssh"]
    time.sleep(SETTLING)
    before, span = processor_seconds(pids), trial.sized(60)
    time.sleep(span)
    busy = 100 * (processor_seconds(pids) - before) / span
    shared_out = sum(kernel_figure(pid, "smaps_rollup", "Pss") for pid in pids) / len(mounts)
    return Result(
        figures=[
            Figure("memory for each mount, its ssh included (PSS)", shared_out, "MiB", 15),
            Figure("largest daemon (RSS)", max(kernel_figure(pid, "status", "VmRSS") for pid in daemons), "MiB"),
            Figure(f"share of a core for {len(mounts)} mounts", busy, "%", 1),
        ]
    )


def review(trial: Trial, files: int) -> Result:
    """`log`, `diff`, `pull` and `undo` of a step that changes 30 files."""
    count = trial.sized(files)
    workspace = spread(trial.rig.folder("workspace"), count, lambda i: b"// %d\n" % i)
    changed = sorted(str(path.relative_to(workspace)) for path in workspace.rglob("*.h"))[:: max(1, count // 30)][:30]
    time.sleep(SETTLING)
    mount = Mount(trial.rig, trial.sandbox, workspace=workspace)
    times: dict[str, list[float]] = {name: [] for name in ("log", "diff", "pull", "undo")}
    for turn in range(5):
        mount.shell(f"echo turn {turn} | tee -a {' '.join(changed)}")
        mount.sync(timeout=PATIENCE)
        for name, taken in times.items():
            start = time.monotonic()
            said = trial.run(trial.rig.binary, name, mount.path)
            taken.append(time.monotonic() - start)
            expect(name == "log" or all(path in said for path in changed), f"{name} missed a file")
    return Result(figures=[Figure(name, statistics.median(taken), "s", 0.2) for name, taken in times.items()])


# With the systems that run them.
LIMITS: dict[str, tuple[Callable[[Trial], Result], list[str]]] = {
    "small_read": (small_read, ["hermitfs"]),
    "mount_time": (mount_time, ["hermitfs"]),
    "prefetch": (prefetch, ["hermitfs"]),
    "reread": (reread, ["hermitfs", "hermitfs-crabbox"]),
    "scale_10k": (lambda trial: scale(trial, 10_000), ["hermitfs"]),
    "scale_100k": (lambda trial: scale(trial, 100_000), ["hermitfs"]),
    "scale_1m": (lambda trial: scale(trial, 1_000_000), ["hermitfs"]),
    "turn_1m": (turn_1m, ["hermitfs"]),
    "flat_100k": (lambda trial: scale(trial, 100_000, flat=True), ["hermitfs"]),
    "review_1k": (lambda trial: review(trial, 1000), ["hermitfs"]),
    "review_100k": (lambda trial: review(trial, 100_000), ["hermitfs"]),
    "commands": (commands, ["hermitfs", MIRROR]),
    "churn": (churn, ["hermitfs"]),
    "idle": (idle, ["hermitfs"]),
}
