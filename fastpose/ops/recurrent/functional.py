"""The LSTM kernels alone, on the caller's own input projection."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastpose.ops.recurrent.checks import require_tensor
from fastpose.ops.recurrent.interface import Network, run_sequence, run_step
from fastpose.ops.recurrent.scan import Weights
from fastpose.ops.recurrent.sequences import Lengths


def lstm_cell(gates: Tensor, c: Tensor, peephole: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """One fused LSTM update on your own projections; returns the new (h, c).

    gates: (batch, 4 * H), the sum of both projections and biases, in torch's order i, f, g, o.
    c: (batch, H). peephole: (3, H), for i, f and o. The batch axis may be left out.
    """
    require_tensor(gates, "gates")
    require_tensor(c, "c")
    if c.dim() == 0 or c.shape[-1] == 0 or gates.shape != (*c.shape[:-1], 4 * c.shape[-1]):
        raise RuntimeError(
            f"expected gates (batch, 4 * H) and c (batch, H), got {tuple(gates.shape)} and {tuple(c.shape)}"
        )
    hidden = c.shape[-1]
    names = ("h", "c"), ("", "", "", "", "", "peephole")
    network = Network("lstm", 4 * hidden, hidden, hidden, 1, [Weights(None, None, ch=peephole)], names)
    return run_step(network, gates, (None, c))


def lstm_scan(
    gates: Tensor | PackedSequence,
    weight_hh: Tensor,
    hx: tuple[Tensor, Tensor] | None = None,
    *,
    peephole: Tensor | None = None,
    lengths: Lengths | None = None,
    reset: Tensor | PackedSequence | None = None,
    batch_first: bool = False,
    return_cells: bool = False,
) -> Any:
    """One LSTM layer over your own input projection; returns what `fastpose.nn.LSTM` does.

    gates: (steps, batch, D * 4 * H) with all biases added, in torch's order i, f, g, o, forward direction first.
    weight_hh: (4 * H, H) for one direction, or (D, 4 * H, H). peephole: likewise (3, H) or (D, 3, H).
    hx: (h, c), each (D, batch, H).
    """
    require_tensor(weight_hh, "weight_hh")
    recurrent = weight_hh.unbind() if weight_hh.dim() == 3 else (weight_hh,)
    if weight_hh.dim() not in (2, 3) or len(recurrent) not in (1, 2) or weight_hh.shape[-1] == 0:
        raise RuntimeError(
            f"expected weight_hh of size (4 * H, H) or (D, 4 * H, H), got {tuple(weight_hh.shape)}"
        )
    directions, hidden = len(recurrent), weight_hh.shape[-1]
    peepholes: Sequence[Tensor | None] = [None] * directions
    if peephole is not None:
        require_tensor(peephole, "peephole")
        if peephole.shape != (shape := (*weight_hh.shape[:-2], 3, hidden)):
            raise RuntimeError(f"expected peephole of size {shape}, got {tuple(peephole.shape)}")
        peepholes = peephole.unbind() if peephole.dim() == 3 else (peephole,)
    data = gates.data if isinstance(gates, PackedSequence) else gates
    require_tensor(data, "gates")
    if data.shape[-1:] != (directions * 4 * hidden,):
        raise RuntimeError(
            f"expected gates.size(-1) to be {directions} x 4 x {hidden}, got {tuple(data.shape)}"
        )
    weights = [Weights(None, hh, ch=ch) for hh, ch in zip(recurrent, peepholes, strict=True)]
    names = ("hx[0]", "hx[1]"), *[("", "weight_hh", "", "", "", "peephole")] * directions
    network = Network("lstm", data.shape[-1], hidden, hidden, directions, weights, names, batch_first)
    return run_sequence(network, gates, hx, lengths, reset, return_cells=return_cells)
