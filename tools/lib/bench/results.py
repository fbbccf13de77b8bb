"""What a run measured, and its file."""

import dataclasses
import json
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 3  # 2 added a setting's tree and options, and 3 the time waited


class Setting(NamedTuple):
    rtt_ms: float
    mbit: float  # 0 for unlimited
    files: int  # in the source tree
    size: float  # a factor on every other size
    tree: str = ""  # a real one for the jobs, in place of the generated one
    options: str = ""  # for `hermitfs mount`

    def __str__(self) -> str:
        bandwidth = f"{self.mbit:g} Mbit/s" if self.mbit else "unlimited bandwidth"
        parts = [f"{self.rtt_ms:g} ms", bandwidth, Path(self.tree).name or f"{self.files:,} files"]
        return ", ".join(filter(None, [*parts, f"sizes ×{self.size:g}" * (self.size != 1), self.options]))


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    limit: float | None = None

    def missed(self) -> bool:
        return self.limit is not None and self.value > self.limit


@dataclasses.dataclass
class Result:
    """Of one workload on one system: a time, some figures, or an error."""

    seconds: float | None = None
    round_trips: float | None = None
    waited: float | None = None  # seconds in which a caller waited for the sandbox
    figures: list[Figure] = dataclasses.field(default_factory=list)
    error: str | None = None


class Key(NamedTuple):
    setting: Setting
    workload: str
    system: str


Results = dict[Key, Result]


def this_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, Linux {platform.release()}"


def save(path: Path, machine: str, results: Results) -> None:
    rows = [
        key._asdict()
        | vars(result)
        | {"setting": key.setting._asdict(), "figures": [f._asdict() for f in result.figures]}
        for key, result in results.items()
    ]
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"version": FORMAT_VERSION, "machine": machine, "results": rows}, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> tuple[str, Results]:
    saved, results = json.loads(path.read_text()), {}
    if saved["version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format has version {saved['version']}, and this reads up to {FORMAT_VERSION}")
    for row in saved["results"]:
        key = Key(Setting(**row.pop("setting")), row.pop("workload"), row.pop("system"))
        results[key] = Result(figures=[Figure(**figure) for figure in row.pop("figures")], **row)
    return saved["machine"], results
