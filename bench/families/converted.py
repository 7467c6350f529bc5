"""A user's model around a torch LSTM, before and after `fastpose.convert`, eager or under torch.compile."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fastpose
from bench.case import OURS, Case, Contender, Runner, peer


class _Tagger(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.LSTM(inputs, hidden, 2, batch_first=True, bidirectional=True)
        self.output = nn.Linear(2 * hidden, 42)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.encoder(x)[0])


@dataclass(frozen=True, kw_only=True)
class Converted(Case):
    input: int
    hidden: int
    steps: int
    compile: bool = False

    def describe(self) -> str:
        model = f"BiLSTM ({self.input}, {self.hidden}, 2) + Linear"
        return f"{model}, {self.steps} x {self.batch}" + ", torch.compile" * self.compile

    def items(self) -> int:
        return self.steps * self.batch

    def numbers(self) -> int:
        return (self.input + 16 * self.hidden) * (4 * self.items() + 16 * self.hidden)

    def entrants(self) -> Iterator[Contender]:
        yield Contender(OURS, lambda: self._run(True, self.compile))
        yield peer("torch.nn", lambda: self._run(False, self.compile))

    def reference(self) -> Runner:
        if self.compile:  # Built first, so the two contenders keep each other's graphs.
            torch.compiler.reset()
        return self._run(False, False)

    def _run(self, convert: bool, compile: bool) -> Runner:
        model = _Tagger(self.input, self.hidden).to(**self.placement).train(self.training)
        if convert:
            fastpose.convert(model)
        call, x = torch.compile(model) if compile else model, self.random(self.batch, self.steps, self.input)
        return self.runner(lambda: call(x), [x, *model.parameters()])
