"""Turns the forms in which users pass sequences into the rows that a scan reads, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastpose.ops.recurrent.checks import require_tensor

Lengths = Tensor | Sequence[int]


class Rows(NamedTuple):
    """x is (rows, features); the other fields are `Scan`'s."""

    x: Tensor
    steps: int
    batch: int
    lengths: Tensor | None
    offsets: Tensor | None
    reset: Tensor | None


def _checked_lengths(lengths: Lengths, steps: int, batch: int, device: torch.device) -> Tensor:
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    if batch and (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool):
        raise TypeError(f"lengths must hold integers, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(
            f"expected lengths of size ({batch},), one per batch entry, got {tuple(lengths.shape)}"
        )
    lengths = lengths.long()
    # Reading values from a device would wait for it, so the kernels clamp those instead.
    if lengths.is_cpu and batch and not torch.compiler.is_compiling() and torch._C._has_storage(lengths):
        shortest, longest = (int(bound) for bound in torch.aminmax(lengths))
        if shortest < 0 or longest > steps:
            raise ValueError(f"lengths must lie in [0, {steps}], got {shortest if shortest < 0 else longest}")
    return lengths.to(device).contiguous()


def _check_reset(reset: Tensor, x: Tensor) -> None:
    require_tensor(reset, "reset")
    if reset.dtype != torch.bool:
        raise TypeError(f"reset must have dtype torch.bool, got {reset.dtype}")
    if reset.shape != x.shape[:-1]:
        raise ValueError(
            f"expected reset of size {tuple(x.shape[:-1])}, like the input, got {tuple(reset.shape)}"
        )
    if reset.device != x.device:
        raise RuntimeError(f"reset is on {reset.device}, but the input is on {x.device}")


def from_padded(x: Tensor, batch_first: bool, lengths: Lengths | None, reset: Tensor | None) -> Rows:
    """x is (steps, batch, features), (batch, steps, features) if `batch_first`, or (steps, features)."""
    if x.dim() not in (2, 3):
        raise ValueError(f"expected the input to be 2-D or 3-D, got {x.dim()}-D")
    if reset is not None:
        _check_reset(reset, x)
    if x.dim() == 2:
        steps, batch = x.shape[0], 1
    else:
        if batch_first:
            x, reset = x.transpose(0, 1), None if reset is None else reset.t()
        steps, batch, _ = x.shape
        x = x.flatten(0, 1)
    if steps == 0:
        raise RuntimeError("expected the input's sequence length to be larger than 0")
    if lengths is not None:
        lengths = _checked_lengths(lengths, steps, batch, x.device)
    return Rows(x, steps, batch, lengths, None, None if reset is None else reset.contiguous().view(-1))


def to_padded(rows: Tensor, like: Tensor, layout: Rows, batch_first: bool) -> Tensor:
    if like.dim() == 2:
        return rows
    padded = rows.view(layout.steps, layout.batch, rows.shape[1])
    return padded.transpose(0, 1) if batch_first else padded


def _packed_alike(a: PackedSequence, b: PackedSequence) -> bool:
    if not torch.equal(a.batch_sizes, b.batch_sizes):
        return False
    if a.sorted_indices is b.sorted_indices:
        return True
    ranks = list(range(int(a.batch_sizes[0])))
    first, second = (ranks if p.sorted_indices is None else p.sorted_indices.tolist() for p in (a, b))
    return first == second


def from_packed(packed: PackedSequence, lengths: Lengths | None, reset: object) -> Rows:
    x = packed.data
    if lengths is not None:
        raise ValueError("lengths cannot be given with a PackedSequence, which carries its own")
    if x.dim() != 2:
        raise RuntimeError(f"a packed input must have 2 dimensions, got {x.dim()}")
    sizes = np.array(packed.batch_sizes.tolist(), dtype=np.int64)
    if (
        sizes.ndim != 1
        or not len(sizes)
        or sizes[-1] <= 0
        or (sizes[1:] > sizes[:-1]).any()
        or sizes.sum() != len(x)
    ):
        raise RuntimeError(
            f"batch_sizes must be positive, never rise, and add up to the input's {len(x)} rows"
        )
    flags = None
    if reset is not None:
        if not isinstance(reset, PackedSequence) or not _packed_alike(packed, reset):
            raise ValueError(
                "with a packed input, reset must be a PackedSequence of the same lengths and order"
            )
        _check_reset(reset.data, x)
        flags = reset.data.contiguous()
    steps, batch = len(sizes), int(sizes[0])
    offsets, counts = sizes.cumsum() - sizes, np.searchsorted(-sizes, -np.arange(batch))
    both = torch.from_numpy(np.concatenate([counts, offsets])).to(x.device, non_blocking=True)
    return Rows(x, steps, batch, both[:batch], both[batch:], flags)
