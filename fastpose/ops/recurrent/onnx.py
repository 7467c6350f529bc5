"""The stack as ONNX's standard LSTM, GRU and RNN nodes, one per layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent.scan import Outputs, Scan, Stack, Weights

# Each cell's node, and where ONNX's gates are among torch's.
_NODES = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}
_PEEPHOLES = 0, 2, 1


def supports(scan: Scan, stack: Stack, keep_cells: bool) -> bool:
    weights = stack.weights[0]
    beyond_onnx = keep_cells or scan.offsets is not None or scan.reset is not None or weights.hr is not None
    return not beyond_onnx and weights.hh is not None


def _gathered(tensors: Sequence[Tensor | None], order: Sequence[int], dtype: torch.dtype) -> Any:
    """One tensor per direction, stacked, with its blocks in ONNX's order."""
    # Not `chunk`: the exporter folds only operators with one result into constants.
    parts = [tensor.to(dtype).unflatten(0, (len(order), -1)) for tensor in tensors if tensor is not None]
    return torch.stack([torch.cat([blocks[k] for k in order]) for blocks in parts]) if parts else None


def _layer(
    scan: Scan, x: Tensor, weights: Sequence[Weights], initial: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    (node, order), directions, hidden = _NODES[scan.cell], scan.directions, scan.hidden
    ih, hh, bias_ih, bias_hh, _, ch = zip(*weights, strict=True)
    if ih[0] is None:  # The node always projects, so the caller's own projection passes through an identity.
        ih = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).chunk(directions)
    biases = [_gathered(bias, order, x.dtype) for bias in (bias_ih, bias_hh)]
    inputs = [
        x,
        _gathered(ih, order, x.dtype),
        _gathered(hh, order, x.dtype),
        None if biases[0] is None else torch.cat(biases, 1),
        None if scan.lengths is None else scan.lengths.clamp(0, scan.steps).int(),
        *initial,
    ]
    if ch[0] is not None:
        inputs.append(_gathered(ch, _PEEPHOLES, x.dtype).flatten(1))
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": ("forward", "bidirectional")[directions - 1],
    }
    if node == "GRU":
        attributes["linear_before_reset"] = 1
    if node == "RNN":
        attributes["activations"] = [scan.cell.removeprefix("rnn_").title()] * directions
    state = directions, scan.batch, hidden
    shapes = [(scan.steps, *state), *[state] * len(initial)]
    y, *final = torch.onnx.ops.symbolic_multi_out(
        node, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
    )
    if scan.lengths is not None:  # ONNX leaves open what an empty sequence returns.
        empty = scan.lengths[:, None] <= 0
        final = [
            torch.where(empty, 0 if first is None else first, last)
            for first, last in zip(initial, final, strict=True)
        ]
    return y.transpose(1, 2).flatten(2), *final


def run(scan: Scan, stack: Stack) -> Outputs:
    x, directions = stack.x.to(scan.dtype).view(scan.steps, scan.batch, stack.x.shape[1]), scan.directions
    states = stack.initial if scan.cell == "lstm" else stack.initial[:1]
    finals = []
    for layer in range(len(stack.weights) // directions):
        own = slice(layer * directions, (layer + 1) * directions)
        if layer and stack.masks:
            x = x * stack.masks[layer - 1].to(x.dtype).view_as(x)
        initial = [None if state is None else state[own].to(x.dtype) for state in states]
        x, *final = _layer(scan, x, stack.weights[own], initial)
        finals.append(final)
    h, *c = map(torch.cat, zip(*finals, strict=True))
    return Outputs(x.flatten(0, 1), h, c[0] if c else None, None)
