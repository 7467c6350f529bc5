"""Peepholes and resets as they are done without us: one projection for all steps, then a loop over a cell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Step = Callable[..., tuple[Tensor, Tensor]]


def compiled(function: Any) -> Any:
    torch.compiler.reset()  # Dynamo stops compiling a function after a few shapes.
    return torch.compile(function, dynamic=False)


def lstm_update(gates: Tensor, c: Tensor, peephole: Tensor | None = None) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    if peephole is not None:
        i, f = i + peephole[0] * c, f + peephole[1] * c
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    if peephole is not None:
        o = o + peephole[2] * c
    return o.sigmoid() * c.tanh(), c


def step(
    cell: str, gates: Tensor, h: Tensor, c: Tensor, fresh: Tensor | None, weights: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """`gates` is the input's projection, and the rows where `fresh` holds start from zero."""
    if fresh is not None:
        h, c = h.masked_fill(fresh, 0), c.masked_fill(fresh, 0)
    recurrent = linear(h, weights["weight_hh"], weights.get("bias_hh"))
    if cell == "LSTM":
        h, c = lstm_update(gates + recurrent, c, weights.get("weight_ch"))
        return linear(h, weights["weight_hr"]) if "weight_hr" in weights else h, c
    if cell == "GRU":
        (r, z, n), (hr, hz, hn) = gates.chunk(3, -1), recurrent.chunk(3, -1)
        n = (n + (r + hr).sigmoid() * hn).tanh()
        return n + (z + hz).sigmoid() * (h - n), c
    return (gates + recurrent).tanh(), c


def scan(
    step: Step, cell: str, gates: Tensor, hidden: int, weights: dict[str, Tensor], fresh: Tensor | None = None
) -> Tensor:
    """One direction over (steps, batch, gates), from a zero state."""
    # A state that needs a gradient from the start spares the compiler a second graph for the first step.
    h, c = (
        gates.new_zeros(gates.shape[1], size).requires_grad_(gates.requires_grad)
        for size in (weights["weight_hh"].shape[1], hidden)
    )
    outputs = []
    for projected, flags in zip(
        gates, [None] * len(gates) if fresh is None else fresh[..., None], strict=True
    ):
        h, c = step(cell, projected, h, c, flags, weights)
        outputs.append(h)
    return torch.stack(outputs)


def stack(step: Step, layer: nn.RNNBase, x: Tensor, reset: Tensor | None) -> Tensor:
    """The output of `layer` for x (steps, batch, inputs), where `reset` (steps, batch) starts segments."""
    # Going backward, a segment begins at the step before a flag.
    fresh = (None, None) if reset is None else (reset, reset.roll(-1, 0).flip(0))
    for depth in range(layer.num_layers):
        outputs = []
        for backward in range(1 + layer.bidirectional):
            suffix = f"_l{depth}" + "_reverse" * backward
            weights: dict[str, Tensor] = {
                name.removesuffix(suffix): value
                for name, value in layer.named_parameters()
                if name.endswith(suffix)
            }
            gates = linear(x.flip(0) if backward else x, weights.pop("weight_ih"), weights.pop("bias_ih"))
            y = scan(step, layer.mode, gates, layer.hidden_size, weights, fresh[backward])
            outputs.append(y.flip(0) if backward else y)
        x = torch.cat(outputs, -1) if layer.bidirectional else outputs[0]
    return x
