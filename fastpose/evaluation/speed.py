"""A quick timing of the two kernels beside stock torch, for the demo. `pytest bench` is the careful one."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastpose.nn
from fastpose.evaluation.spatial_peer import PIECES, FFTModel, workload


class Timing(NamedTuple):
    case: str
    ours_ms: float
    torch_ms: float


def _call(layer: nn.Module, input: Tensor, training: bool) -> Callable[[], float]:
    """Runs `layer`, with its backward pass if `training`, and gives the milliseconds taken."""
    input = input.clone().requires_grad_(training)

    def timed() -> float:
        layer.zero_grad()
        started = time.perf_counter()
        with torch.set_grad_enabled(training):
            output = layer(input)
            if training:
                (output[0] if isinstance(output, tuple) else output).sum().backward()
        torch.get_device_module(input.device).synchronize()
        return 1000 * (time.perf_counter() - started)

    return timed


def _race(case: str, layers: list[nn.Module], input: Tensor, training: bool, rounds: int) -> Timing:
    """Ours, which comes first, against the fastest of the others: medians, in alternation, after a warm-up."""
    calls = [_call(layer.to(input.device), input, training) for layer in layers]
    times = [[call() for call in calls] for _ in range(rounds + 1)][1:]
    ours, *others = map(statistics.median, zip(*times, strict=True))
    return Timing(case, ours, min(others))


def compare(device: torch.device, rounds: int) -> Iterator[Timing]:
    """The thesis's recurrent stack on 20 steps, and the spatial model at the paper's size, in float32."""
    stacks: list[nn.Module] = [kind.LSTM(1024, 128, 3, bidirectional=True) for kind in (fastpose.nn, nn)]
    yield _race(
        "deep BiLSTM, inference, batch 1", stacks, torch.randn(20, 1, 1024, device=device), False, 3 * rounds
    )
    yield _race(
        "deep BiLSTM, training, batch 50", stacks, torch.randn(20, 50, 1024, device=device), True, rounds
    )
    layer, maps = workload(14, (60, 90), 2)
    models = [layer, *(FFTModel(layer, size) for size in PIECES.values())]
    yield _race("spatial model, inference, batch 2", models, maps.to(device), False, rounds)
    yield _race("spatial model, training, batch 2", models, maps.to(device), True, rounds)
