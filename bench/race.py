"""Runs the contenders of one case: each is checked once, then all are timed in alternation."""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import torch
from torch import Tensor

from bench import memory
from bench.case import Case, Contender, Runner, UnavailableError

# A slow contender sits out the later rounds once it has had (this many, and this many times its allowance).
_ENOUGH = ((3, 4), (1, 40))
_LEAST_ALLOWANCE = 0.25


@dataclass
class Result:
    samples: list[float] = field(default_factory=list)  # Seconds per call, one entry per round.
    first_call: float = 0.0  # With the set-up, where kernels may be compiled.
    peak_bytes: int | None = None
    kernel: str = ""
    error: Exception | None = None


def race(case: Case, contenders: Sequence[Contender], rounds: int, seconds: float) -> dict[str, Result]:
    """Gives each contender about `seconds`, spread over `rounds`. With no rounds it only checks them.

    One contender's failure is kept in its result, and the others go on.
    """
    if reason := _refusal(case):
        return {contender.name: Result(error=UnavailableError(reason)) for contender in contenders}
    results = {contender.name: Result() for contender in contenders}
    synchronise = torch.cuda.synchronize if case.on_gpu else lambda: None
    runners: dict[str, Runner] = {}

    @contextmanager
    def attempt(name: str) -> Iterator[Result]:
        try:
            yield results[name]
        except Exception as error:
            results[name].error = error
            runners.pop(name, None)

    with torch.cuda.device(case.device) if case.on_gpu else nullcontext():
        # Runs that only check are for sanitizers, which should not have to follow torch's GPU kernels.
        exact = case.widened() if rounds else replace(case.widened(), device="cpu")
        expected = _results(_build(exact.reference))
        for contender in contenders:
            with attempt(contender.name) as result:
                start = perf_counter()
                runner = runners[contender.name] = _build(contender.build)
                found = _results(runner)
                result.first_call, result.kernel = perf_counter() - start, runner.kernel
                if contender.role != "baseline":
                    check(found, expected, case.tolerance())
        allowances = dict.fromkeys(runners, 0.0)
        for done in range(rounds):
            for name in list(runners)[:: -1 if done % 2 else 1]:
                if any(done >= least and allowances[name] > most for least, most in _ENOUGH):
                    continue
                with attempt(name) as result:
                    start = perf_counter()
                    result.samples.append(_turn(runners[name], seconds / rounds, synchronise))
                    allowances[name] += (perf_counter() - start) / max(seconds, _LEAST_ALLOWANCE)
        for name in list(runners) if rounds else ():
            with attempt(name) as result:
                result.peak_bytes = memory.peak_bytes(case, runners[name])
    return results


def _refusal(case: Case) -> str | None:
    if case.on_gpu:
        if (torch.device(case.device).index or 0) >= torch.cuda.device_count():
            return f"there is no device {case.device}"
        capacity = torch.cuda.get_device_properties(case.device).total_memory
    else:
        capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needed = case.numbers() * case.placement["dtype"].itemsize
    if needed > capacity:
        return f"the case needs about {needed / 2**30:,.0f} GiB, and {case.device} has {capacity / 2**30:.0f}"
    return None


def _build(build: Callable[[], Runner]) -> Runner:
    torch.manual_seed(0)
    return build()


def _results(runner: Runner) -> list[Tensor]:
    with runner.context():
        values = (runner.results or runner.call)()
    return [torch.as_tensor(value).detach().to("cpu", copy=True) for value in values]


def check(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """In norm, because one tie in a ReLU or a pool moves single entries of a right gradient by any amount."""
    assert len(found) == len(expected), f"{len(found)} results, where torch has {len(expected)}"
    norm = partial(torch.linalg.vector_norm, dtype=torch.float64)
    for index, (actual, exact) in enumerate(zip(found, expected, strict=True)):
        what = f"gradient {index}" if index else "the output"
        assert actual.shape == exact.shape, f"{what} is {tuple(actual.shape)}, not {tuple(exact.shape)}"
        error, size = norm(actual - exact), norm(exact)
        assert error <= tolerance * size, (
            f"{what} is off by {error / size:.2g} of torch's, over {tolerance:.2g}"
        )


def _turn(runner: Runner, seconds: float, synchronise: Callable[[], Any]) -> float:
    """The median call of one turn. The first call, which wakes threads and fills caches, counts only if alone."""
    wait_for_idle_threads()
    times: list[float] = []
    gc.disable()
    try:
        with runner.context():
            synchronise()
            end = perf_counter() + seconds
            while not times or perf_counter() < end:
                times.append(runner.seconds(synchronise))
    finally:
        gc.enable()
    return median(times[1:] or times)


def wait_for_idle_threads(patience: float = 0.5) -> None:
    """Each run time's pool spins for a while after a call, which would take cores from the next contender."""
    end = perf_counter() + patience
    while _running_threads() and perf_counter() < end:
        sleep(0.001)


def _running_threads() -> int:
    running, own = 0, str(threading.get_native_id())
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended.
            running += task.name != own and (task / "stat").read_text().rpartition(") ")[2][0] == "R"
    return running
