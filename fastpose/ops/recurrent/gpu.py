"""The GPU back end: the `Kernels` protocol over the CUDA scans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.ops.recurrent import gpu_check
from fastpose.ops.recurrent.gpu_plan import Layer, Tuning
from fastpose.ops.recurrent.gpu_program import Program
from fastpose.ops.recurrent.scan import Scan, Weights, saved_width
from fastpose.runtime import cuda, self_check, tuning

_programs: dict[tuple[Any, ...], Program] = {}
_checked: set[Program] = set()
_precision = torch._C._get_fp32_precision_getter  # type: ignore[attr-defined]


def _program(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> Program:
    card, dtype, first = cuda.card(x.device), scan.dtype, weights[0]
    matrix = first.ch if first.hh is None else first.hh
    # Torch's cells obey the flag of its matrix products, and its layers that of cuDNN.
    tf32 = dtype is torch.float32 and _precision("cuda", "matmul" if scan.lone else "rnn") == "tf32"
    weight_dtype = dtype if matrix is None or matrix.dtype is dtype else torch.float32
    layer = (
        *scan[:3],
        dtype,
        weight_dtype,
        first.ch is not None,
        first.hr is not None,
        tf32 and card.limits.arch >= 80,
    )
    key = card, tuning.current(Tuning), first.hh is None, layer
    program = _programs.get(key)
    if program is None:
        choices = key[1]._replace(scan="stepwise") if first.hh is None else key[1]
        program = _programs[key] = Program(card, Layer(*layer), choices)
    return program


def refusal(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
    if reason := cuda.refusal(x.device):
        return reason
    if x.shape[0] * scan.directions >= 2**31:
        return "the GPU kernels take fewer than 2^31 steps over all batch entries and directions"
    program = _program(scan, x, weights)
    if program in _checked:
        return None
    if scan.dtype is torch.bfloat16 and program.card.limits.arch < 80:
        return "bfloat16 needs compute capability 8.0 or later"
    choices = program.tuning
    if not program.plan and choices.scan != "stepwise" and (choices.scan or choices.exchange or choices.team):
        return f"the layer does not fit {choices}"
    reason = gpu_check.refusal(program, x.device)
    if reason is None and not self_check.is_put_off():
        _checked.add(program)
    return reason


def disadvantage(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
    # Under bfloat16 autocast, cuDNN would compute in float16.
    if scan.lone or scan.dtype is torch.bfloat16 or not torch._C._get_cudnn_enabled():
        return None
    program = _program(scan, x, weights)
    if program.schedule(scan).loses_to_cudnn(scan.steps):
        return "cuDNN should be as fast, since each step is a large matrix product"
    if program.plan and program.plan.team.exchange == "grid" and _cudnn_persists(scan, x, weights):
        return "cuDNN has a persistent kernel for this shape, while ours would exchange through global memory"
    return None


def _cudnn_persists(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> bool:
    """Roughly when torch asks cuDNN for one, and the steps are enough to outweigh cuDNN's slower start."""
    if scan.steps < 64 or scan.offsets is not None or weights[0].hr is not None:
        return False
    aligned = scan.hidden % 128 == x.shape[1] % 128 == scan.batch % 8 == 0
    return scan.hidden <= 128 or (aligned and scan.dtype is torch.float16 and len(weights) == 1)


def describe(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str:
    program = _program(scan, x, weights)
    layer, plan, schedule = program.layer, program.plan, program.schedule(scan)
    precision = "TF32" if layer.tf32 else str(layer.dtype).removeprefix("torch.")
    if weights[0].hh is None:
        return f"CUDA fused cell ({precision})"
    if not (plan and schedule.forward and schedule.is_resident(scan.steps)):
        why = "the call is too short or the batch too large for resident weights to pay"
        why = why if plan else "the weights do not fit on the chip"
        return f"CUDA fused cell and a cuBLAS product per step ({precision}), because {why}"
    team, tiles = plan.team, schedule.forward
    holder = "one block" if team.size == 1 else f"a {team.exchange} of {team.size} blocks"
    arithmetic = (
        f"{precision} on tensor cores"
        if team.tensor_cores
        else f"{str(layer.real).removeprefix('torch.')} FMA"
    )
    return (
        f"CUDA resident scan ({arithmetic}), because a direction's weights fit in {holder}; "
        f"{tiles.teams} of those take up to {tiles.rows} batch row(s) each"
    )


def saved_like(scan: Scan, x: Tensor, weights: Sequence[Weights]) -> tuple[Tensor, ...]:
    width = saved_width(scan.cell, scan.hidden, scan.outputs, weights[0].hr is not None)
    return (x.new_empty(x.shape[0], scan.directions * width),)


def forward(scan: Scan, layer: int, x: Tensor, weights: Sequence[Weights], *rest: Any) -> Any:
    return _program(scan, x, weights).forward(scan, layer, x, weights, *rest)


def backward(scan: Scan, layer: int, x: Tensor, weights: Sequence[Weights], *rest: Any) -> Any:
    return _program(scan, x, weights).backward(scan, layer, x, weights, *rest)
