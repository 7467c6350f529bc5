"""The CPU back end: chooses the methods and transform lengths, and calls csrc/cpu/spatial."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpose.ops.spatial.plan import LEAST_BIAS, NORM_FACTOR, PEAK_FACTOR, TOLERANCE, Gradients, Plan, Saved
from fastpose.runtime import cpu
from fastpose.runtime.cpu import address

_FLOAT64_TOLERANCE = 1e-5

# Costs are in cycles per vector, as measured with AVX-512. A stage of each radix, per complex point:
_STAGE_COSTS = {
    2: 2.4,
    3: 2.6,
    4: 2.7,
    5: 3.3,
    6: 3.3,
    7: 4.3,
    8: 3.6,
    9: 4.4,
    10: 4.2,
    12: 4.2,
    15: 5.2,
    16: 5.0,
}
_POINT_COST = 4.0  # for multiplying, twisting and transposing it
_TAP_COST = 1.0
_LANES = {"avx512": 16, "avx2": 8, "portable": 4}


class Method(NamedTuple):
    fourier: bool
    float64: bool

    def __str__(self) -> str:
        return f"{'FFT' if self.fourier else 'direct sum'} in float{64 if self.float64 else 32}"


class Schedule(NamedTuple):
    """Each (sample, joint) takes the first method that is accurate enough for it."""

    methods: tuple[Method, ...]
    vertical: tuple[int, ...]  # radices of half the transform's height
    horizontal: tuple[int, ...]  # radices of its width


@cache
def _stages(length: int) -> tuple[float, tuple[int, ...]]:
    """The cheapest radices of a transform, and their cost per point: infinite for a large prime factor."""
    best: tuple[float, tuple[int, ...]] = (math.inf if length > 1 else 0, ())
    for radix, stage in _STAGE_COSTS.items():
        if length % radix == 0:
            cost, rest = _stages(length // radix)
            best = min(best, (round(cost + stage, 3), tuple(sorted((*rest, radix)))))
    return best


def schedule(plan: Plan, float64: bool, lanes: int) -> Schedule:
    rows, columns = plan.rows, plan.columns
    lanes //= 1 + float64
    strips = -(-columns.size // lanes)

    def line(length: int) -> float:
        return length * (_stages(length)[0] + _POINT_COST)

    def candidates(least: int) -> range:
        return range(max(least, 2), least + least // 3 + 3)

    width = min(candidates(columns.length), key=line)
    fourier, half = min(
        (strips * line(half) + -(-half // lanes) * line(width), half)
        for half in candidates(-(-rows.length // 2))
    )
    direct = strips * rows.size * rows.taps * columns.taps * _TAP_COST
    methods = [Method(True, float64)] if fourier < direct else []
    if not float64:
        # A direct sum never needs float64 to be accurate, only to hold huge values.
        methods.append(Method(True, True) if 2 * fourier < direct else Method(False, False))
    return Schedule((*methods, Method(False, True)), _stages(half)[1], _stages(width)[1])


@lru_cache(maxsize=64)
def _build(isa: str, plan: Plan, float64: bool) -> Any:
    accuracy = NORM_FACTOR, PEAK_FACTOR, _FLOAT64_TOLERANCE if float64 else TOLERANCE, LEAST_BIAS
    return cpu.kernels().SpatialModel(*plan, accuracy, float64, *schedule(plan, float64, _LANES[isa]))


def _model(plan: Plan, weight: Tensor) -> Any:
    return _build(cpu.instruction_set(), plan, weight.dtype == torch.float64)


def _call(heatmaps: Tensor | None, weight: Tensor, bias: Tensor | None, redone: Tensor | None) -> Any:
    batch = 0 if heatmaps is None else heatmaps.shape[0]
    pointers = address(heatmaps), address(weight), address(bias), address(redone)
    return cpu.kernels().SpatialCall(batch, *weight.shape[:2], *pointers, torch.get_num_threads())


def refusal(plan: Plan, heatmaps: Tensor, weight: Tensor) -> str | None:
    return cpu.refusal()


def describe(plan: Plan, heatmaps: Tensor, weight: Tensor) -> str:
    isa = cpu.instruction_set()
    (first, *others), vertical, horizontal = schedule(plan, weight.dtype == torch.float64, _LANES[isa])
    size = f" at {2 * math.prod(vertical)} x {math.prod(horizontal)}" if first.fourier else ""
    fallback = f"; where that is not accurate enough, {', then '.join(map(str, others))}" if others else ""
    return f"CPU ({isa}) fused {first}{size}, for {plan.rows.taps} x {plan.columns.taps} taps{fallback}"


def spectra_layout() -> str:
    return cpu.instruction_set()


def spectra(plan: Plan, weight: Tensor) -> Tensor:
    model = _model(plan, weight)
    result = cpu.empty((*weight.shape[:2], model.spectrum_bytes()), weight.new_empty(0, dtype=torch.uint8))
    model.transform_priors(_call(None, weight, None, None), address(result))
    return result


def forward(
    plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor, spectra: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    model = _model(plan, weight)
    if spectra is not None and (
        spectra.shape != (*bias.shape, model.spectrum_bytes()) or address(spectra) % 64
    ):
        raise ValueError("spectra were made for another layer, map size or instruction set")
    pairs = heatmaps.shape[0], weight.shape[0]
    out = cpu.empty((*pairs, plan.rows.size, plan.columns.size), heatmaps)
    redone = heatmaps.new_empty(pairs, dtype=torch.uint8)
    cpu.launch(model.forward, _call(heatmaps, weight, bias, redone), address(spectra), address(out))
    return out, redone


def backward(plan: Plan, saved: Saved, dout: Tensor, gradients: Gradients) -> None:
    _model(plan, saved.weight).backward(_call(*saved), address(dout), *map(address, gradients))
