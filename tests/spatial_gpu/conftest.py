import pytest

from fastpose.ops.spatial import function, gpu
from tests.emulator import emulate
from tests.emulator.cards import CARDS


@pytest.fixture
def emulated(native, monkeypatch):
    """An emulated H100 that runs the spatial model's calls on CPU tensors, its threads in shuffled order."""
    monkeypatch.setitem(function.KERNELS, "cpu", gpu)
    with emulate(CARDS["H100"], order=2) as card:
        yield card


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, native):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("emulated")
    return "cpu"
