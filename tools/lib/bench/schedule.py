"""In what order runs are made, how often, and which of them may share the machine."""

import contextlib
import itertools
import multiprocessing
import subprocess
import time
from collections.abc import Iterator

from bench.jobs import JOBS
from bench.limits import LIMITS
from bench.races import RACES
from bench.results import Key, Result
from bench.trial import CHANNELS, VARIANTS, Trial, median
from rig import Rig

WORKLOADS = {name: (race.run, race.systems()) for name, race in RACES.items()} | LIMITS
WORKLOADS |= {name: (job.run, job.systems()) for name, job in JOBS.items()}
RUNS = 3
QUICK = 8  # seconds, with its set-up: unless asked, a run that takes longer is made only once
STAGGER = 2  # seconds between the starts of runs that go side by side, since each set-up needs the processor


def measure(key: Key) -> Result:
    try:
        with contextlib.closing(Rig()) as rig:
            return WORKLOADS[key.workload][0](Trial(rig, key.system, key.setting))
    except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
        return Result(error=" ".join(str(error).split())[-300:])


def only_waits(key: Key) -> bool:
    """Such a run spends minutes on one round trip after another, and leaves the processor idle."""
    if key.setting.rtt_ms < 20 or key.system in ("disk", *VARIANTS):
        return False
    by_peer = (
        key.workload in ("cold_grep", "warm_grep", "untar_mirror", "freshness", *JOBS) and key.system not in CHANNELS
    )
    return by_peer or key.workload == "untar" or (key.workload in JOBS and JOBS[key.workload].writes)


def side_by_side(keys: list[Key]) -> Iterator[tuple[Key, Result]]:
    if not keys:
        return
    with multiprocessing.Pool(len(keys)) as pool:
        started = []
        for key in keys:
            started.append(pool.apply_async(measure, [key]))
            time.sleep(STAGGER)
        yield from zip(keys, (run.get() for run in started), strict=True)


def in_turns(rivals: list[Key], runs: int | None) -> Iterator[tuple[Key, Result]]:
    """The systems of one race take turns, so that a slow spell of the machine's hits them alike."""
    results: dict[Key, list[Result]] = {key: [] for key in rivals}
    for turn in range(1, (runs or RUNS) + 1):
        for key in list(results):
            start = time.monotonic()
            results[key].append(latest := measure(key))
            if latest.seconds is None:
                del results[key]
                yield key, latest
            elif turn == (runs or RUNS) or (not runs and time.monotonic() - start > QUICK):
                yield key, median(results.pop(key))


def measure_all(keys: list[Key], runs: int | None) -> Iterator[tuple[Key, Result]]:
    for _, rivals in itertools.groupby((key for key in keys if not only_waits(key)), lambda key: key[:2]):
        yield from in_turns(list(rivals), runs)
    yield from side_by_side([key for key in keys if only_waits(key)])
