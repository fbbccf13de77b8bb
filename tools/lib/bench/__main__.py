"""Times hermitfs beside its peers over the same slow link, on loopback, and checks every result.

Writes results.json, results.md and chart.svg. The status is 1 if anything failed or missed its target.
$HERMITFS names another binary than build/hermitfs.
"""

import argparse
import itertools
import sys
from pathlib import Path

from bench import report, schedule
from bench.jobs import JOBS
from bench.limits import LIMITS
from bench.races import RACES
from bench.results import Key, Results, Setting, load, save, this_machine
from bench.schedule import WORKLOADS
from bench.trial import CHANNELS, VARIANTS
from rig import REPOSITORY

GROUPS: dict[str, list[str]] = {"races": [*RACES], "jobs": [*JOBS], "limits": [*LIMITS], "none": []}


def link(text: str) -> tuple[float, float]:
    rtt_ms, mbit = map(float, text.split("/"))
    if not (rtt_ms >= 0 and mbit >= 0):
        raise ValueError(text)
    return rtt_ms, mbit


def parse_arguments() -> tuple[argparse.Namespace, str, Results]:
    groups = "\n".join(f"  {name}: {' '.join(members)}" for name, members in GROUPS.items() if members)
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description=__doc__,
        epilog=f"workloads and their groups:\n{groups}\n  none: only write the report again, from --reuse",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=["races"], metavar="WORKLOAD", help="or a group (default: races)")
    add("--link", type=link, action="append", metavar="MS/MBIT", help="repeatable; MBIT 0 is unlimited (20/1000)")
    add("--files", type=int, action="append", help="in the source tree; repeatable (1000)")
    add("--tree", type=Path, action="append", metavar="FOLDER", help="a real one for the jobs to copy; repeatable")
    add("--mount-options", default="", metavar="TEXT", help="for hermitfs, as in --mount-options='--linger 1s'")
    add("--size", type=float, default=1, help="a factor on every other size, for a quick try (1)")
    add("--runs", type=int, help="of each race, of which the median counts (3, or 1 if it is a long one)")
    add("--systems", type=lambda text: text.split(","), default=report.SYSTEMS, help=f"of {', '.join(report.SYSTEMS)}")
    add("--reuse", type=Path, metavar="JSON", help="add to a saved run, and do not measure its peers again")
    add("--out", type=Path, default=REPOSITORY / "build/bench", metavar="FOLDER", help="(build/bench)")
    arguments = parser.parse_args()
    if unknown := {*arguments.workloads} - {*WORKLOADS, *GROUPS} | {*arguments.systems} - {*report.SYSTEMS}:
        parser.error(f"no such workload or system: {' '.join(unknown)}")
    for tree in arguments.tree or []:
        if not tree.is_dir():
            parser.error(f"--tree {tree} is not a folder")
        if not {*arguments.workloads} <= {"jobs", *JOBS, "commands"}:
            parser.error("--tree is for `commands` and the jobs: name only those")
    amounts = [arguments.size, arguments.runs, *(arguments.files or [])]
    if not all(amount is None or amount > 0 for amount in amounts):
        parser.error("--files, --size and --runs must be above 0")
    try:
        machine, saved = load(arguments.reuse) if arguments.reuse else (this_machine(), {})
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot reuse {arguments.reuse}: {error}")
    if arguments.workloads != ["none"] and machine != this_machine():
        parser.error(f"{arguments.reuse} is from another machine ({machine}), so its times do not compare")
    return arguments, machine, saved


def plan(arguments: argparse.Namespace) -> list[Key]:
    names = [name for word in arguments.workloads for name in GROUPS.get(word, [word])]
    trees = [str(tree.resolve()) for tree in arguments.tree or []]
    return [
        Key(Setting(rtt_ms, mbit, files, arguments.size, tree, arguments.mount_options), name, system)
        for (rtt_ms, mbit), files, tree, name in itertools.product(
            arguments.link or [(20, 1000)], arguments.files or [1000], trees or [""], names
        )
        for system in WORKLOADS[name][1]
        if system in arguments.systems
    ]


def main() -> int:
    arguments, machine, results = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    ours = (*CHANNELS, *VARIANTS)
    wanted = [key for key in plan(arguments) if key.system in ours or key not in results or results[key].error]
    for key, result in schedule.measure_all(wanted, arguments.runs):
        results[key] = result
        outcome = result.error or (f"{report.number(result.seconds)} s" if result.seconds else "done")
        print(f"{key.setting}: {key.workload} on {key.system}: {outcome}", file=sys.stderr)
        save(arguments.out / "results.json", machine, results)  # a long run may be cut short
    text = report.markdown(machine, results)
    (arguments.out / "results.md").write_text(text)
    report.draw(results, arguments.out / "chart.svg")
    print(text)
    return int(any(report.misses(results)))


sys.exit(main())
