"""The recurrent layers in plain torch: the specification that the kernels are tested against."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastpose.ops.recurrent.scan import Outputs, Scan, Stack, Weights


def step(cell: str, projected: Tensor, h: Tensor, c: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """The next h and c, from the input's projection (batch, G * H). Cells other than the LSTM leave c alone."""
    recurrent = torch.zeros_like(projected) if weights.hh is None else linear(h, weights.hh, weights.bias_hh)
    if cell == "gru":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = projected.chunk(3, -1), recurrent.chunk(3, -1)
        r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        return torch.lerp(torch.tanh(x_n + r * h_n), h, z), c
    if cell != "lstm":
        return (torch.relu if cell == "rnn_relu" else torch.tanh)(projected + recurrent), c
    i, f, g, o = (projected + recurrent).chunk(4, -1)
    if weights.ch is not None:
        i, f = i + weights.ch[0] * c, f + weights.ch[1] * c
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    if weights.ch is not None:
        o = o + weights.ch[2] * c
    h = torch.sigmoid(o) * torch.tanh(c)
    return h if weights.hr is None else linear(h, weights.hr), c


def _zero_where(flags: Tensor | None, t: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    # Selection rather than multiplication, since 0 * NaN is NaN.
    return tensors if flags is None else tuple(tensor.masked_fill(flags[t], 0) for tensor in tensors)


def _direction(
    cell: str,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Weights,
    reverse: bool,
    dead: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every step's h and c, then the last h and c. x is (steps, batch, I); the flags are (steps, batch, 1)."""
    projected = (x if weights.ih is None else linear(x, weights.ih, weights.bias_ih)).unbind()
    if reset is not None and reverse:
        reset = torch.cat([reset[1:], torch.zeros_like(reset[:1])])
    history = []
    order = slice(None, None, -1 if reverse else 1)
    for t in range(len(projected))[order]:
        h, c = _zero_where(reset, t, h, c)
        live_h, live_c = _zero_where(dead, t, h, c)
        next_h, next_c = step(cell, projected[t], live_h, live_c, weights)
        history.append(_zero_where(dead, t, next_h, next_c))
        h, c = (next_h, next_c) if dead is None else (h.where(dead[t], next_h), c.where(dead[t], next_c))
    y, cells = map(torch.stack, zip(*history[order], strict=True))
    return y, cells, h, c


def _rows_to_steps(scan: Scan, rows: Tensor) -> Tensor:
    if scan.offsets is None:
        return rows.reshape(scan.steps, scan.batch, rows.shape[1])
    return rows[
        (scan.offsets[:, None] + torch.arange(scan.batch, device=rows.device)).clamp(max=len(rows) - 1)
    ]


def _steps_to_rows(scan: Scan, steps: Tensor, rows: int) -> Tensor:
    if scan.offsets is None:
        return steps.flatten(0, 1)
    row = torch.arange(rows, device=steps.device)
    t = torch.searchsorted(scan.offsets, row, right=True) - 1
    return steps[t, row - scan.offsets[t]]


def run(scan: Scan, stack: Stack, keep_cells: bool) -> Outputs:
    """The whole stack, computed in at least float32."""
    device = stack.x.device
    dtype = torch.promote_types(scan.dtype, torch.float32)
    widened = [None if tensor is None else tensor.to(dtype) for tensor in stack.flatten()]
    x, initial, weights, masks = Stack.unflatten(widened, len(stack.weights))
    h0 = x.new_zeros(len(weights), scan.batch, scan.outputs) if initial.h is None else initial.h
    c0 = x.new_zeros(len(weights), scan.batch, scan.hidden) if initial.c is None else initial.c

    x, dead, reset = _rows_to_steps(scan, x), None, None
    if scan.lengths is not None:
        dead = (torch.arange(scan.steps, device=device)[:, None] >= scan.lengths)[..., None]
        x = x.masked_fill(dead, 0)
    if scan.reset is not None:
        reset = _rows_to_steps(scan, scan.reset[:, None])
        reset = reset if dead is None else reset & ~dead

    results: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
    with torch.autocast(device.type, enabled=False) if device.type != "meta" else nullcontext():
        for layer in range(len(weights) // scan.directions):
            if layer and masks:
                x = x * _rows_to_steps(scan, masks[layer - 1])
            for d, k in enumerate(range(layer * scan.directions, (layer + 1) * scan.directions)):
                own = x if weights[k].ih is not None else x.chunk(scan.directions, -1)[d]
                results.append(_direction(scan.cell, own, h0[k], c0[k], weights[k], d == 1, dead, reset))
            ys, cells, hs, cs = zip(*results, strict=True)
            x = torch.cat(ys[-scan.directions :], -1)

    rows = stack.x.shape[0]
    return Outputs(
        _steps_to_rows(scan, x, rows).to(scan.dtype),
        torch.stack(hs).to(scan.dtype),
        torch.stack(cs).to(scan.dtype) if scan.cell == "lstm" else None,
        _steps_to_rows(scan, torch.cat(cells[-scan.directions :], -1), rows).to(scan.dtype)
        if keep_cells
        else None,
    )
