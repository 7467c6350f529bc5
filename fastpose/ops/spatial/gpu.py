"""The spatial model's GPU back end (`Kernels` in plan.py): picks a launcher for each shape, and checks it once."""

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from fastpose.ops.spatial import gpu_direct, gpu_fft, reference
from fastpose.ops.spatial.gpu_plan import Tuning, plan_direct, plan_transform
from fastpose.ops.spatial.plan import Gradients, Plan, Saved
from fastpose.runtime import cuda, self_check
from fastpose.runtime.tuning import current

Launcher = gpu_direct.Launcher | gpu_fft.Launcher

# Pairs, taps and pixels are counted in 32 bits, with room to step past the end. Only offsets are 64-bit.
_MOST = 2**30


@lru_cache(maxsize=1024)
def _prepare(
    card: cuda.Card, plan: Plan, samples: int, joints: int, sources: int, dtype: torch.dtype, tuning: Tuning
) -> Launcher | str:
    rows, columns, sizes = plan.rows, plan.columns, (samples, joints, sources)
    if max(samples * joints * sources, rows.kernel * columns.kernel, rows.size * columns.size) > _MOST:
        return "the GPU kernels take at most 2^30 messages, pixels in a map and entries in a prior"
    if direct := plan_direct(rows, columns, dtype, tuning):
        return gpu_direct.Launcher(card, plan, sizes, direct)
    exact = plan_transform(rows, columns, torch.float64, card.limits, tuning)
    if exact is None:
        return f"a transform of {rows.length} x {columns.length} needs more shared memory than this GPU has"
    fast = plan_transform(rows, columns, dtype, card.limits, tuning) if dtype == torch.float32 else None
    return gpu_fft.Launcher(card, plan, sizes, fast, exact, tuning)


def _launcher(plan: Plan, samples: int, weight: Tensor) -> Launcher:
    shape = weight.shape
    found = _prepare(
        cuda.card(weight.device), plan, samples, shape[0], shape[1], weight.dtype, current(Tuning)
    )
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


def _compare(plan: Plan, like: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Two samples, of which the second is a lone spike that only float64 resolves against joint 1's tiny bias."""
    plan = plan._replace(beta=1.0, eps=1e-9)
    rows, columns = plan.rows, plan.columns
    draw = partial(torch.rand, generator=generator, dtype=like.dtype, device="cpu")
    heatmaps, dout = draw(2, 2, 2, rows.size, columns.size) + 0.5
    weight, bias = draw(2, 2, rows.kernel, columns.kernel) - 4, draw(2, 2)
    heatmaps[1], weight[1], bias[1] = 0, -25, -16
    heatmaps[1, :, 0, 0], weight[1, :, rows.kernel // 2, columns.kernel // 2] = 100, 1

    inputs = [tensor.to(like.device) for tensor in (heatmaps, weight, bias)]
    gradients = Gradients(*map(torch.empty_like, inputs))
    out, redone = forward(plan, *inputs)
    backward(plan, Saved._make([*inputs, redone]), dout.to(like.device), gradients)
    leaves = heatmaps.clone().requires_grad_(), weight.clone().requires_grad_(), bias.clone().requires_grad_()
    expected = reference.log_energies(plan, *leaves)
    if like.dtype == torch.float32:
        yield redone[0, 0], expected.new_zeros(())  # or the redo would hide a broken float32 kernel
    yield from zip(out.flatten(0, 1), expected.flatten(0, 1), strict=True)
    for ours, exact in zip(gradients, torch.autograd.grad(expected, leaves, dout), strict=True):
        assert ours is not None
        yield from zip(ours, exact, strict=True)


def refusal(plan: Plan, heatmaps: Tensor, weight: Tensor) -> str | None:
    card, shape = cuda.lookup(weight.device), weight.shape
    if isinstance(card, str):
        return card
    found = _prepare(card, plan, heatmaps.shape[0], shape[0], shape[1], weight.dtype, current(Tuning))
    if isinstance(found, str):
        return found
    if found.trusted:
        return None
    variant = weight.device, card.limits, found.variants, current(Tuning)
    reason = self_check.refusal("spatial-model", variant, partial(_compare, plan, weight), 2e-3)
    found.trusted = reason is None and not self_check.is_put_off()
    return reason


def describe(plan: Plan, heatmaps: Tensor, weight: Tensor) -> str:
    return _launcher(plan, heatmaps.shape[0], weight).describe()


def spectra_layout() -> Tuning:
    return current(Tuning)


def spectra(plan: Plan, weight: Tensor) -> Tensor:
    return _launcher(plan, 1, weight).spectra(weight)


def forward(
    plan: Plan, heatmaps: Tensor, weight: Tensor, bias: Tensor, spectra: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _launcher(plan, heatmaps.shape[0], weight).forward(heatmaps, weight, bias, spectra)


def backward(plan: Plan, saved: Saved, dout: Tensor, gradients: Gradients) -> None:
    _launcher(plan, dout.shape[0], saved.weight).backward(saved, dout, gradients)
