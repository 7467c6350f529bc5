"""Keeps what a pytest session has measured, and what goes into its JSON beside the timings."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from bench import machine
from bench.case import Case, Contender, UnavailableError
from bench.case_files import CaseSet, precision_name
from bench.race import Result, race, wait_for_idle_threads
from bench.report.results import FORMAT, Timing


@dataclass(frozen=True)
class Entry:
    """One contender in one case."""

    case_set: CaseSet
    case: Case
    contender: Contender

    @property
    def group(self) -> str:
        case = self.case
        return f"{self.case_set.name}: {case.name}: {case.mode}, {case.device}, {precision_name(case)}"

    @property
    def id(self) -> str:
        return f"{self.group}: {self.contender.name}"

    def facts(self, result: Result) -> dict[str, Any]:
        """The fields of `Timing` that pytest-benchmark does not hold itself."""
        case, contender = self.case, self.contender
        facts = {
            "set": self.case_set.name,
            "title": self.case_set.title,
            "case": case.name,
            "mode": case.mode,
            "device": case.device,
            "precision": precision_name(case),
            "contender": contender.name,
            "role": contender.role,
            "league": contender.league,
            "rival": contender.rival,
            "throughput": round(case.items() / median(result.samples), 2) if result.samples else None,
            "unit": case.UNIT,
            "peak_bytes": result.peak_bytes,
        }
        if contender.role == "ours":
            facts |= {
                "batch": case.batch,
                "series": replace(case, batch=1).describe(),
                "flops": case.flops(),
                "first_call": round(result.first_call, 3),
                "kernel": result.kernel if case.on_gpu else None,
            }
        return {key: value for key, value in facts.items() if value not in (None, "")}


class Recording:
    def __init__(self, entries: Iterable[Entry], rounds: int, seconds: float) -> None:
        self.rounds, self.seconds = rounds, seconds
        self.waiting: dict[str, list[Contender]] = defaultdict(list)
        for entry in entries:
            self.waiting[entry.group].append(entry.contender)
        self.results: dict[str, dict[str, Result]] = {}
        self.timings: list[Timing] = []
        self.limits: list[float] = []
        self.failed: list[str] = []
        self.skipped: set[str] = set()
        gc.freeze()  # Spares each collection the walk over torch's objects.

    def result(self, entry: Entry, timed: bool) -> Result:
        """The first request for a case races all of its selected contenders."""
        if entry.group not in self.results:
            self.results[entry.group] = self._race(entry, timed)
        result = self.results[entry.group].pop(entry.contender.name)
        if isinstance(result.error, UnavailableError):
            self.skipped.add(str(result.error))
        elif result.error:
            self.failed.append(entry.id)
        elif timed:
            self.timings.append(Timing(seconds=median(result.samples), **entry.facts(result)))
        return result

    def _race(self, entry: Entry, timed: bool) -> dict[str, Result]:
        contenders = self.waiting[entry.group]
        gc.collect()
        if timed and not entry.case.on_gpu:
            wait_for_idle_threads()
            self.limits.append(machine.fma_limit())
        try:
            return race(entry.case, contenders, self.rounds * timed, self.seconds)
        except Exception as error:  # torch itself cannot run the case.
            return {contender.name: Result(error=error) for contender in contenders}

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "fma_limit": round(median(self.limits)) if self.limits else None,
            "failed": self.failed,
            "skipped": sorted(self.skipped),
        }
