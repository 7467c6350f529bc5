"""The timings of a run, and the comparisons between them."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeVar

FORMAT = 1
# A case that reaches this share of the FMA limit has little left to gain.
AT_THE_LIMIT = 0.85
# Repeats of a comparison differ by about this much.
NOISE = 0.05

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One contender in one case. `seconds` is the median, and the rest is the entry's `extra_info`."""

    seconds: float
    set: str
    title: str = ""
    case: str
    mode: str
    device: str
    precision: str
    contender: str
    role: str
    league: str = ""
    rival: str = ""
    throughput: float
    unit: str
    peak_bytes: int | None = None
    batch: int = 1
    series: str = ""  # The same for cases that differ only in their batch.
    flops: int | None = None
    first_call: float = 0.0
    kernel: str = ""

    def __post_init__(self) -> None:
        for field in fields(self):
            kind: Any = int | float if field.type is float else field.type
            if not isinstance(getattr(self, field.name), kind):
                raise TypeError(f"{field.name} has the wrong type")
        if not 0 < self.seconds < float("inf"):
            raise ValueError(f"a median of {self.seconds} seconds")

    @property
    def setting(self) -> str:
        return f"{'training' if self.mode == 'train' else 'inference'}, {self.device}, {self.precision}"


class Match(NamedTuple):
    """One of ours beside the contenders of one league, of which there may be none."""

    ours: Timing
    league: str
    others: Sequence[Timing]

    @property
    def best(self) -> Timing | None:
        counted = [other for other in self.others if other.role != "listed"]
        return min(counted, key=lambda other: other.seconds, default=None)

    @property
    def speedup(self) -> float | None:
        return self.best.seconds / self.ours.seconds if self.best else None

    @property
    def contested(self) -> bool:
        return bool(self.speedup) and not self.shows_cost

    @property
    def shows_cost(self) -> bool:
        """Whether the other side is our own layer doing less, and so no peer."""
        return self.best is not None and self.best.role == "baseline"


class Run(NamedTuple):
    timings: list[Timing]
    facts: dict[str, str]
    fma_limit: float | None
    failed: list[str]
    skipped: list[str]
    stages: dict[str, str]  # What bench/gpu.sh ran, and how it ended.

    def share_of_limit(self, timing: Timing) -> float | None:
        if not (self.fma_limit and timing.flops and (timing.device, timing.precision) == ("cpu", "float32")):
            return None
        return timing.flops / timing.seconds / self.fma_limit


def compact(document: dict[str, Any]) -> bytes:
    """JSON with one line for each benchmark, which is half the size of pytest-benchmark's and easy to diff."""
    return json.dumps(document, separators=(",", ":")).replace('{"group":', '\n{"group":').encode() + b"\n"


def read(path: Path) -> Run:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        ours, machine, commit = document["fastpose"], document["machine_info"], document["commit_info"]
        if ours["format"] > FORMAT:
            raise ValueError(f"its format {ours['format']} is newer than this checkout reads")
        timings = [
            Timing(seconds=row["stats"]["median"], **row["extra_info"]) for row in document["benchmarks"]
        ]
        facts = {
            **machine["hardware"],
            "versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
            "commit": commit["id"][:12] + " with changes" * bool(commit.get("dirty")),
            "date": document["datetime"][:10],
        }
        return Run(
            timings,
            {name: str(value) for name, value in facts.items()},
            ours["fma_limit"] and float(ours["fma_limit"]),
            list(map(str, ours["failed"])),
            list(map(str, ours["skipped"])),
            {name: str(stage["outcome"]) for name, stage in ours.get("stages", {}).items()},
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} was not written by `pytest bench` ({type(error).__name__}: {error})"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In the order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def races(timings: Iterable[Timing]) -> list[list[Timing]]:
    return list(grouped(timings, lambda timing: (timing.set, timing.case, timing.setting)).values())


def matches(timings: Iterable[Timing]) -> list[Match]:
    found = []
    for race in races(timings):
        for ours in (timing for timing in race if timing.role == "ours"):
            leagues = grouped(
                (other for other in race if other.rival == ours.contender), lambda other: other.league
            )
            found += [Match(ours, league, others) for league, others in (leagues or {"": []}).items()]
    return found


def series(found: Iterable[Match]) -> list[list[Match]]:
    """The matches that share a table and a mean."""
    return list(grouped(found, lambda m: (m.ours.set, m.ours.setting, m.ours.contender, m.league)).values())


def speedups(found: Iterable[Match]) -> list[float]:
    return [match.speedup for match in found if match.speedup]


def mean_speedup(found: Iterable[Match]) -> float | None:
    values = speedups(found)
    return geometric_mean(values) if values else None
