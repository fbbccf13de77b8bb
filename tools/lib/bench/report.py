"""Results as Markdown tables, a chart, and a list of the targets that were missed."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure as Chart

from bench.jobs import JOBS
from bench.limits import LIMITS
from bench.races import RACES
from bench.results import Key, Result, Results, Setting
from bench.trial import CHANNELS, VARIANTS, WRITE_BEHIND

CHANNEL_ALLOWANCE = 1.25
COLOURS = {"hermitfs": "#0b6bcb", "best peer": "#e08a1e", "disk": "#9aa0a6"}
PEERS = ["sshfs", "sshfs-tuned", "rclone", "rsync", "unison", "ssh", "openclaw-ssh"]
SYSTEMS = [*CHANNELS, *VARIANTS, *PEERS, "tar", "disk"]


@dataclasses.dataclass
class Standing:
    """One race in one setting."""

    workload: str
    setting: Setting
    by_system: dict[str, Result]

    def seconds(self, system: str) -> float | None:
        if system == "best peer":
            return min(filter(None, map(self.seconds, RACES[self.workload].peers)), default=None)
        return self.by_system.get(system, Result()).seconds

    def lead(self) -> float | None:
        ours, theirs = self.seconds("hermitfs"), self.seconds("best peer")
        return theirs / ours if ours and theirs else None

    def target(self) -> float:
        return RACES[self.workload].target(self.setting)


def standings(results: Results, setting: Setting) -> list[Standing]:
    found = [
        Standing(name, setting, {key.system: result for key, result in results.items() if key[:2] == (setting, name)})
        for name in RACES
    ]
    return [standing for standing in found if standing.by_system]


def settings(results: Results) -> list[Setting]:
    return list(dict.fromkeys(key.setting for key in results))


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell_text(result: Result) -> str:
    return "failed" if result.error else number(result.seconds)


def waits(result: Result) -> str:
    """The round trips, and the time that callers waited for them."""
    return number(result.round_trips) + (f" ({number(result.waited)} s)" if result.waited else "")


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" if lines[2:] else ""


def race_table(found: list[Standing]) -> str:
    systems = [system for system in SYSTEMS if any(system in standing.by_system for standing in found)]

    def row(standing: Standing) -> list[str]:
        cells = [standing.by_system.get(system, Result()) for system in systems]
        return [
            standing.workload,
            *map(cell_text, cells),
            f"{number(standing.lead())}×" if standing.lead() else "",
            f"{standing.target():g}×",
            waits(standing.by_system.get("hermitfs", Result())),
            number(RACES[standing.workload].fewest(standing.setting.files)),
        ]

    return table(
        ["Seconds", *systems, "Lead over best peer", "Target", "Round trips (waited)", "Fewest"], map(row, found)
    )


def job_table(results: Results, setting: Setting) -> str:
    found = {(key.workload, key.system): result for key, result in results.items() if key.setting == setting}
    systems = [system for system in SYSTEMS if any((name, system) in found for name in JOBS)]
    rows = (
        [
            name,
            *(cell_text(found.get((name, system), Result())) for system in systems),
            number(job.target(setting)),
            waits(found.get((name, "hermitfs"), Result())),
            waits(found.get((name, WRITE_BEHIND), Result())),
        ]
        for name, job in JOBS.items()
        if any((name, system) in found for system in systems)
    )
    return table(["Seconds", *systems, "Target", "Round trips (waited)", "With write-behind"], rows)


def job_target(key: Key) -> float | None:
    job = JOBS.get(key.workload)
    return job.target(key.setting) if job and key.system == (WRITE_BEHIND if job.writes else "hermitfs") else None


def figure_table(results: Results, setting: Setting) -> str:
    rows = (
        [key.workload, figure.name, f"{number(figure.value)} {figure.unit}", number(figure.limit)]
        for name in LIMITS
        for key, result in results.items()
        for figure in result.figures
        if key[:2] == (setting, name)
    )
    return table(["Workload", "Figure", "Measured", "Limit"], rows)


def misses(results: Results) -> Iterator[str]:
    for key, result in results.items():
        if result.error:
            yield f"{key.workload} failed on {key.system} ({key.setting}): {result.error}"
        if (target := job_target(key)) and (result.seconds or 0) > target:
            yield f"{key.workload} ({key.setting}): {number(result.seconds)} s, over {target:g}"
        for figure in result.figures:
            if figure.missed():
                measured = f"{number(figure.value)} {figure.unit}"
                yield f"{key.workload} ({key.setting}): {figure.name} is {measured}, over {number(figure.limit)}"
    for standing in (standing for setting in settings(results) for standing in standings(results, setting)):
        name, lead, ours = f"{standing.workload} ({standing.setting})", standing.lead(), standing.seconds("hermitfs")
        if lead and lead < standing.target():
            yield f"{name}: {number(lead)}× the best peer, short of {standing.target():g}×"
        for channel in CHANNELS:
            if ours and (ratio := (standing.seconds(channel) or 0) / ours) > CHANNEL_ALLOWANCE:
                yield f"{name}: {channel} takes {number(ratio)}× the time over ssh, over {CHANNEL_ALLOWANCE}×"


def markdown(machine: str, results: Results) -> str:
    text = f"Measured on: {machine}\n\n"
    for setting in settings(results):
        text += f"### {setting}\n\n{race_table(standings(results, setting))}"
        text += job_table(results, setting) + figure_table(results, setting)
    missed = "".join(f"- {miss}\n" for miss in misses(results))
    return text + (f"### Missed\n\n{missed}" if missed else "")


def draw(results: Results, path: Path) -> None:
    """A panel for each setting. The axis is logarithmic, so each time is a dot and the lead a line's length."""
    panels = [found for setting in settings(results) if (found := standings(results, setting))]
    if not panels:
        return
    heights = [0.3 * len(found) + 1 for found in panels]
    chart = Chart(figsize=(8, sum(heights) + 0.4), layout="constrained")
    for axes, found in zip(
        chart.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels, strict=True
    ):
        for row, standing in enumerate(found):
            if standing.lead():
                ends = standing.seconds("hermitfs"), standing.seconds("best peer")
                axes.plot(ends, (row, row), color="#c8ccd0", zorder=1)
                axes.text(1.01, row, f"{number(standing.lead())}×", va="center", transform=axes.get_yaxis_transform())
        for system, colour in COLOURS.items():
            times = [standing.seconds(system) or float("nan") for standing in found]
            axes.scatter(times, range(len(found)), color=colour, label=system, zorder=2)
        axes.set(title=str(found[0].setting), xscale="log", xlabel="seconds", ylim=(len(found) - 0.5, -0.5))
        axes.set_yticks(range(len(found)), [standing.workload for standing in found])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(axis="x", color="#eceef0")
    chart.axes[0].legend(
        loc="lower center", bbox_to_anchor=(0.5, 1 + 0.35 / (heights[0] - 0.7)), ncols=3, frameon=False
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hermitfs"}):
        chart.savefig(path, metadata={"Date": None})
