"""LSTM, GRU and RNN stacks, plain and with their options."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastpose
from bench.case import FROZEN, OURS, Case, Contender, Runner, peer
from bench.peers import cell_loop, runtimes
from bench.peers.cuda_graph import captured

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_RESET_CHANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Recurrent(Case):
    TUNED_BY = "fastpose.ops.recurrent.gpu_plan"

    input: int
    hidden: int
    steps: int
    layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    proj_size: int = 0
    peephole: bool = False
    feed: Literal["padded", "lengths", "packed", "reset"] = "padded"

    def __post_init__(self) -> None:
        if self.layer != "LSTM" and (self.peephole or self.proj_size):
            raise ValueError("only an LSTM has peephole and proj_size")
        if self.proj_size >= self.hidden:
            raise ValueError(f"proj_size must be less than hidden, {self.hidden}, got {self.proj_size}")
        if self.peephole and self.feed == "packed":
            raise ValueError('no peer takes packed input with peepholes: use feed = "lengths"')

    def describe(self) -> str:
        options = {
            "batch first": self.batch_first,
            f"projected to {self.proj_size}": self.proj_size,
            "peepholes": self.peephole,
            self.feed: self.feed != "padded",
        }
        stack = f"{'Bi' * self.bidirectional}{self.layer} ({self.input}, {self.hidden}, {self.layers})"
        return ", ".join([stack, f"{self.steps} x {self.batch}", *filter(options.get, options)])

    def items(self) -> int:
        return self.steps * self.batch

    def _weights(self) -> int:
        directions, outputs = 1 + self.bidirectional, self.proj_size or self.hidden
        inputs = self.input + (self.layers - 1) * directions * outputs
        per_unit = GATES[self.layer] * (inputs + self.layers * outputs) + self.layers * self.proj_size
        return directions * self.hidden * per_unit

    def numbers(self) -> int:
        units = self.hidden * (1 + self.bidirectional) * (16 * self.layers if self.training else 8)
        return 8 * self._weights() + self.items() * (4 * self.input + units)

    def flops(self) -> int | None:
        ragged = self.feed in ("lengths", "packed")
        return None if ragged else 2 * self._weights() * self.items() * (3 if self.training else 1)

    def entrants(self) -> Iterator[Contender]:
        plain = replace(self, peephole=False, feed="padded")
        eager = [Contender(OURS, self.ours)]
        if self._beyond_torch:
            eager.append(peer("compiled cell loop", lambda: self._loop(cell_loop.compiled(cell_loop.step))))
        else:
            eager.append(peer("torch.nn", self.reference))
        yield from eager
        if self != plain:
            yield Contender("plain layer", plain.ours, "baseline", "our plain layer", OURS)
            return
        if self.on_gpu:
            yield from map(captured, eager)
        if self.training:
            return
        yield Contender(FROZEN, lambda: self.ours(frozen=True))
        if self.on_gpu or self.dtype == "float64" or self.proj_size:
            return
        wide = self.widened()
        league = runtimes.LEAGUE if self == wide else "the best float32 peer"
        yield from runtimes.contenders(lambda: (fastpose.revert(wide._layer()), wide._input()), league)
        if self != wide:
            yield peer("torch.nn in float32", wide.reference, league, FROZEN)

    @property
    def _beyond_torch(self) -> bool:
        return self.peephole or self.feed == "reset"

    def _layer(self) -> nn.RNNBase:
        options: dict[str, Any] = {"bidirectional": self.bidirectional, "batch_first": self.batch_first}
        if self.layer == "LSTM":
            options |= {"proj_size": self.proj_size, "peephole": self.peephole}
        layer = getattr(fastpose.nn, self.layer)(self.input, self.hidden, self.layers, **options)
        return layer.to(**self.placement).train(self.training)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        """From steps first to the layer's layout, or back."""
        return tensor.transpose(0, 1) if self.batch_first else tensor

    def _input(self) -> Tensor:
        x = self._laid_out(self.random(self.steps, self.batch, self.input).detach())
        return x.contiguous().requires_grad_(self.training)

    def _lengths(self) -> Tensor:
        """From half the steps to all of them, in no order."""
        generator = torch.Generator().manual_seed(2)
        lengths = torch.randint((self.steps + 1) // 2, self.steps + 1, (self.batch,), generator=generator)
        return lengths.index_fill(0, torch.tensor(0), self.steps)

    def _reset(self) -> Tensor:
        draws = torch.rand(self.steps, self.batch, generator=torch.Generator().manual_seed(2))
        return (draws < _RESET_CHANCE).to(self.device)

    def _run(self, layer: nn.Module, **options: Tensor) -> Runner:
        x: Any = self._input()
        if self.feed != "packed":
            return self.runner(lambda: layer(x, **options)[0], [x, *layer.parameters()])
        x = pack_padded_sequence(x.detach(), self._lengths(), self.batch_first, enforce_sorted=False)
        return self.runner(
            lambda: layer(x)[0].data, [x.data.requires_grad_(self.training), *layer.parameters()]
        )

    def ours(self, frozen: bool = False) -> Runner:
        layer, options = self._layer(), {}
        if self.feed == "lengths":
            options["lengths"] = self._lengths().to(self.device)
        if self.feed == "reset":
            options["reset"] = self._laid_out(self._reset())
        if frozen:
            return self._run(fastpose.freeze(layer))
        return self.explained(self._run(layer, **options), layer, self._input())

    def reference(self) -> Runner:
        if self._beyond_torch:
            return self._loop(cell_loop.step)
        layer = fastpose.revert(self._layer())
        if self.feed != "lengths":
            return self._run(layer)
        x, lengths = self._input(), self._lengths()

        def forward() -> Tensor:
            packed = pack_padded_sequence(x, lengths, self.batch_first, enforce_sorted=False)
            return pad_packed_sequence(layer(packed)[0], self.batch_first)[0]

        return self.runner(forward, [x, *layer.parameters()])

    def _loop(self, step: cell_loop.Step) -> Runner:
        layer, x = self._layer(), self._input()
        reset = self._reset() if self.feed == "reset" else None
        if self.feed == "lengths":  # Each step of padding is a segment of its own, whose output is zeroed.
            reset = (torch.arange(self.steps)[:, None] >= self._lengths()).to(self.device)

        def forward() -> Tensor:
            y = cell_loop.stack(step, layer, self._laid_out(x), reset)
            if self.feed == "lengths" and reset is not None:
                y = y.masked_fill(reset[..., None], 0)
            return self._laid_out(y)

        return self.runner(forward, [x, *layer.parameters()])
