"""Runs a layer on a real or an emulated card, and compares it with the reference on the CPU."""

import copy
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import fastpose
from fastpose.runtime.cuda import Card
from tests.recurrent.comparison import random_state, results
from tests.tolerance import assert_as_accurate


@contextmanager
def float32_precision(flags, value):
    outer, flags.fp32_precision = flags.fp32_precision, value
    try:
        yield
    finally:
        flags.fp32_precision = outer


class Precision(NamedTuple):
    stored: torch.dtype  # the weights and the input
    rounding: torch.dtype | None = None  # what each of torch's ops would round to; TF32 has float16's digits
    tf32: bool = False
    autocast: bool = False

    @contextmanager
    def applied(self, device):
        with (
            float32_precision(torch.backends.cudnn.rnn, "tf32" if self.tf32 else "ieee"),
            torch.autocast(device.type, self.rounding) if self.autocast else nullcontext(),
        ):
            yield


PRECISIONS = {
    "float64": Precision(torch.float64),
    "float32": Precision(torch.float32),
    "tf32": Precision(torch.float32, torch.float16, tf32=True),
    "float16": Precision(torch.float16, torch.float16),
    "bfloat16": Precision(torch.bfloat16, torch.bfloat16),
    "float16-autocast": Precision(torch.float32, torch.float16, autocast=True),
    "bfloat16-autocast": Precision(torch.float32, torch.bfloat16, autocast=True),
}


class Rounded(TorchFunctionMode):
    """The reference computes in at least float32. This makes it err as a loop of torch's 16-bit ops would."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        rounds = self.dtype and torch.is_tensor(result) and result.dtype == torch.float32 and result.grad_fn
        return result.to(self.dtype).float() if rounds else result


class Rig(NamedTuple):
    device: torch.device
    card: Card

    def put(self, tree):
        """A copy on the card. A packed sequence keeps its batch sizes on the host."""
        return tree_map(
            lambda leaf: copy.deepcopy(leaf).to(self.device) if hasattr(leaf, "to") else leaf,
            tree,
            is_leaf=lambda leaf: isinstance(leaf, PackedSequence),
        )

    def assert_accurate(self, layer, *inputs, precision="float32", **options):
        """Every output and gradient, for a float32 layer and inputs on the CPU, or a function of the inputs."""
        mode = PRECISIONS[precision]
        if isinstance(layer, torch.nn.Module):
            layer = copy.deepcopy(layer).to(mode.stored)
        inputs = tree_map(
            lambda x: x.to(mode.stored) if torch.is_tensor(x) and x.is_floating_point() else x, inputs
        )

        def by_reference(dtype):
            widened = copy.deepcopy(layer).to(dtype) if isinstance(layer, torch.nn.Module) else layer
            with fastpose.backend("reference"), Rounded(mode.rounding):
                return results(widened, *inputs, dtype=dtype, **options)

        stock, exact = (
            by_reference(torch.promote_types(mode.stored, torch.float32)),
            by_reference(torch.float64),
        )
        with mode.applied(self.device):
            ours = results(self.put(layer), *self.put(inputs), **self.put(options))
        for index, tensors in enumerate(zip(ours, stock, exact, strict=True)):
            assert_as_accurate(*tensors, f"result {index}")
        return ours


def every_option(layer, steps, batch, packed=False):
    """Inputs and keywords with an initial state, uneven lengths, resets, and NaN wherever it must not matter."""
    x, state = torch.randn(steps, batch, layer.input_size), random_state(layer, batch)
    lengths = torch.randint(1, steps + 1, (batch,))
    lengths[0], lengths[-1] = packed, steps
    reset = torch.rand(steps, batch) < 0.25
    options = {"return_cells": True} if layer.mode == "LSTM" else {}
    if packed:
        x, reset = (pack_padded_sequence(tensor, lengths, enforce_sorted=False) for tensor in (x, reset))
        return (x, state), options | {"reset": reset}
    x[torch.arange(steps)[:, None] >= lengths] = torch.nan
    return (x, state), options | {"lengths": lengths, "reset": reset}
