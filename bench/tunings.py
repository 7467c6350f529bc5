"""Ours again under each tuning choice that the case's op lists, for `--sweep`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import fastpose
from bench.case import OURS, Case, Contender, Runner, UnavailableError
from bench.peers.cuda_graph import captured
from fastpose.runtime import tuning


def swept(case: Case, entrants: Sequence[Contender]) -> Iterator[Contender]:
    """On a GPU they run in graphs, since the host's time would hide what the choices change."""
    ours = next((entrant for entrant in entrants if entrant.name == OURS), None)
    if ours is None or not case.TUNED_BY:
        return
    candidates = import_module(case.TUNED_BY).SWEEP
    for choices in dict.fromkeys([type(candidates[0])(), *candidates]):
        pairs = zip(choices._fields, choices, type(choices)(), strict=True)
        name = " ".join(f"{field}={value}" for field, value, default in pairs if value != default)
        contender = Contender(
            name or "defaults", partial(_tuned, ours.build, choices), "listed", "its tunings", OURS
        )
        yield contender._replace(build=captured(contender).build) if case.on_gpu else contender


def _tuned(build: Callable[[], Runner], choices: Any) -> Runner:
    with tuning.use(choices):
        runner = build()

    @contextmanager
    def context() -> Iterator[None]:
        try:
            with tuning.use(choices), fastpose.backend("native"), runner.context():
                yield
        except RuntimeError as error:
            if not str(error).startswith("backend 'native' cannot run"):
                raise
            raise UnavailableError(str(error).splitlines()[0]) from None

    return replace(runner, context=context)
