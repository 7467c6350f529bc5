"""The single-step cells, and the functions that take a user's own projection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import fastpose
from bench.case import OURS, Case, Contender, Runner, peer
from bench.peers import cell_loop
from fastpose import functional

_LEAGUE = "torch, eager or compiled"


@dataclass(frozen=True, kw_only=True)
class Cell(Case):
    input: int
    hidden: int

    def describe(self) -> str:
        return f"{self.layer} ({self.input}, {self.hidden}), batch {self.batch}"

    def numbers(self) -> int:
        return 16 * (self.hidden + self.batch) * (self.input + self.hidden)

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(fastpose.nn))
        yield peer("torch.nn", self.reference)

    def reference(self) -> Runner:
        return self._run(nn)

    def _run(self, library: Any) -> Runner:
        cell = getattr(library, self.layer)(self.input, self.hidden).to(**self.placement)
        x, h = self.random(self.batch, self.input), self.random(self.batch, self.hidden, seed=2)
        if self.layer != "LSTMCell":
            return self.runner(lambda: cell(x, h), [x, h, *cell.parameters()])
        c = self.random(self.batch, self.hidden, seed=3)
        return self.runner(lambda: cell(x, (h, c))[0], [x, h, c, *cell.parameters()])


@dataclass(frozen=True, kw_only=True)
class LSTMUpdate(Case):
    hidden: int

    def describe(self) -> str:
        return f"lstm_cell ({self.hidden}), batch {self.batch}"

    def numbers(self) -> int:
        return 48 * self.batch * self.hidden

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(functional.lstm_cell))
        yield peer("eager", self.reference, _LEAGUE)
        yield peer("compiled", lambda: self._run(cell_loop.compiled(cell_loop.lstm_update)), _LEAGUE)

    def reference(self) -> Runner:
        return self._run(cell_loop.lstm_update)

    def _run(self, update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Runner:
        gates, c = self.random(self.batch, 4 * self.hidden), self.random(self.batch, self.hidden, seed=2)
        return self.runner(lambda: update(gates, c)[0], [gates, c])


@dataclass(frozen=True, kw_only=True)
class LSTMScan(Case):
    hidden: int
    steps: int

    def describe(self) -> str:
        return f"lstm_scan ({self.hidden}), {self.steps} x {self.batch}"

    def items(self) -> int:
        return self.steps * self.batch

    def numbers(self) -> int:
        return 32 * self.hidden * (self.items() + self.hidden)

    def flops(self) -> int:
        return 8 * self.hidden**2 * self.items() * (3 if self.training else 1)

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(lambda gates, weight: functional.lstm_scan(gates, weight)[0]))
        yield peer("eager", self.reference, _LEAGUE)
        yield peer("compiled", lambda: self._loop(cell_loop.compiled(cell_loop.step)), _LEAGUE)

    def reference(self) -> Runner:
        return self._loop(cell_loop.step)

    def _loop(self, step: cell_loop.Step) -> Runner:
        return self._run(
            lambda gates, weight: cell_loop.scan(step, "LSTM", gates, self.hidden, {"weight_hh": weight})
        )

    def _run(self, scan: Callable[[Tensor, Tensor], Tensor]) -> Runner:
        gates = self.random(self.steps, self.batch, 4 * self.hidden)
        weight = nn.LSTMCell(1, self.hidden).to(**self.placement).weight_hh
        return self.runner(lambda: scan(gates, weight), [gates, weight])
