"""The backward pass's spectral contractions. With G the spectra of the messages' gradients,

    dpriors[a, v] = sum over n of G[n, a, v] conj(maps[n, v])
    dmaps[n, v]   = sum over a of G[n, a, v] conj(priors[a, v])

Each function adds one piece's terms, in a workspace of records laid out as gpu_plan.Backward says.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.spatial.gpu_plan import Piece, Sizes, Tuning
from fastpose.runtime import self_check, triton
from fastpose.runtime.cuda import ceil_div


def in_torch(workspace: Tensor, record: int, sizes: Sizes, piece: Piece, tuning: Tuning) -> None:
    samples, joints, sources = sizes
    entries = 2 * (joints + samples) * sources * record
    numbers = workspace.view(torch.complex64)
    own = numbers[:entries].view(2, -1, sources, record).narrow(2, piece.first_source, piece.piece_sources)
    priors, dpriors = own[:, :joints]
    maps, dmaps = own.narrow(1, joints + piece.first_sample, piece.piece_samples)
    adjoints = numbers[entries:][: piece.piece_samples * priors.numel()].view(-1, *priors.shape)
    dmaps.copy_((adjoints * priors.conj()).sum(1))
    terms = (adjoints * maps.conj()[:, None]).sum(0)
    dpriors.copy_(dpriors + terms if piece.first_sample else terms)


@cache
def _kernel() -> Any:
    return import_module("fastpose.ops.spatial.gpu_contraction_kernel").contract


def in_triton(workspace: Tensor, record: int, sizes: Sizes, piece: Piece, tuning: Tuning) -> None:
    bins = 32 * tuning.contraction_warps
    grid = (ceil_div(record, bins) * piece.piece_sources,)
    arguments = workspace, record, *sizes, *piece, bins, tuning.contraction_joints
    # Given no limit, the assembler spills a few registers to fit in one more warp.
    registers = min(16 * tuning.contraction_joints, 255)
    triton.launch(
        _kernel(), grid, workspace.device, *arguments, num_warps=tuning.contraction_warps, maxnreg=registers
    )


def compare(
    device: torch.device, tuning: Tuning, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Both ways, on ragged sizes, for a piece that starts the priors' sums and one that continues them."""
    record, sizes = 48, (3, 17, 3)
    expected = torch.randn(2 * record * 256, generator=generator, dtype=torch.float32, device="cpu")
    ours = expected.to(device, copy=True)
    for piece in (Piece(0, 1, 1, 2), Piece(1, 2, 1, 2)):
        in_torch(expected, record, sizes, piece, tuning)
        in_triton(ours, record, sizes, piece, tuning)
    yield ours, expected


def choose(device: torch.device, tuning: Tuning) -> Callable[[Tensor, int, Sizes, Piece, Tuning], None]:
    """Where Triton cannot run, as on a T4 or without a C compiler, the CUDA kernels still can."""
    reason = triton.refusal(device) or self_check.refusal(
        "spectral contraction", (device, tuning), partial(compare, device, tuning), 1e-5
    )
    return in_torch if reason else in_triton
