"""Compares each GPU kernel variant with its reference once, since users own cards that we never see."""

import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from fastpose.runtime import backend

# Runs kernel and reference on a short input drawn from the generator, and yields (ours, expected) pairs.
Comparison = Callable[[torch.Generator], Iterable[tuple[Tensor, Tensor]]]

_verdicts: dict[Hashable, str | None] = {}
_warned: set[Hashable] = set()
_lock = threading.RLock()
_SHORT_OF_MEMORY = re.compile("out.of.memory|ALLOC_FAILED", re.IGNORECASE)  # as the driver and cuBLAS say it


def is_put_off() -> bool:
    """No comparison can run during graph capture or tracing."""
    return torch.compiler.is_compiling() or (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def refusal(name: str, variant: Hashable, compare: Comparison, tolerance: float) -> str | None:
    """Why the kernel `name` must not be used: it fails to compile or to match. Under "auto" this warns once.

    `variant` tells apart everything that is compiled separately, the device included. `tolerance` is a share
    of each expected tensor's largest value. It is None while the check `is_put_off`.
    """
    key = name, variant
    if key not in _verdicts:
        if is_put_off():
            return None
        with _lock:
            if key not in _verdicts:
                _verdicts[key] = _check(name, compare, tolerance)
    verdict = _verdicts[key]
    if verdict is not None and key not in _warned and backend.current() == "auto":
        _warned.add(key)
        warnings.warn(
            f"{verdict}. torch's own ops run instead; report this with the output of `fastpose info`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return verdict


def _check(name: str, compare: Comparison, tolerance: float) -> str | None:
    try:
        # The caller's modes must not reach the comparison, nor its hooks see the tensors that it saves.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda", enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            for ours, expected in compare(torch.Generator().manual_seed(0)):
                ours, expected = ours.detach().cpu().double(), expected.detach().cpu().double()
                error, allowed = (ours - expected).abs().max(), tolerance * expected.abs().max()
                if not error <= allowed:
                    return (
                        f"the {name} kernel is off by {error:.3g} on this GPU, where {allowed:.3g} is allowed"
                    )
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or _SHORT_OF_MEMORY.search(str(error)):
            raise  # Says nothing about the kernel, so the next call checks again.
        return f"the {name} kernel failed on this GPU: {type(error).__name__}: {error}"
    return None
