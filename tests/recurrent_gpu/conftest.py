from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import fastpose
from fastpose.ops.recurrent import gpu, gpu_check, layers, shortcut
from fastpose.ops.recurrent.gpu_plan import Tuning
from fastpose.runtime import cuda, tuning
from tests.emulator import emulate
from tests.emulator.cards import CARDS
from tests.recurrent_gpu.rig import Rig, float32_precision


@pytest.fixture(autouse=True)
def exact_float32():
    with float32_precision(torch.backends.cudnn.rnn, "ieee"):
        yield


@pytest.fixture
def emulated():
    """`emulated(limits, **tuning)` sends CPU tensors through the GPU back end for the rest of the test."""
    with ExitStack() as stack:

        def start(limits=CARDS["H100"], order=0, checked=False, guards=True, **choices):
            card = stack.enter_context(emulate(limits, order, guards))
            stack.enter_context(
                mock.patch.multiple(layers, kernels_for=lambda _: gpu, computes_wide=lambda _: False)
            )
            stack.enter_context(mock.patch.object(shortcut, "identify", lambda *_: None))
            if not checked:  # It would compile kernels that the test does not use.
                stack.enter_context(mock.patch.object(gpu_check, "refusal", return_value=None))
            stack.enter_context(fastpose.backend("native"))
            stack.enter_context(tuning.use(Tuning(**choices)))
            return Rig(torch.device("cpu"), card)

        yield start


@pytest.fixture
def real():
    """The same on the machine's own card, whatever limits are asked for."""
    with ExitStack() as stack:

        def start(limits=None, order=0, **choices):
            device = torch.device("cuda", torch.cuda.current_device())
            card = cuda.card(device)
            if choices.get("exchange") == "cluster" and card.limits.cluster == 1:
                pytest.skip("needs clusters")
            stack.enter_context(fastpose.backend("native"))
            stack.enter_context(tuning.use(Tuning(**choices)))
            return Rig(device, card)

        yield start


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def on_card(request):
    return request.getfixturevalue(request.param)
