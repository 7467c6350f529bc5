import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import fastpose
from fastpose.runtime import cpu

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report to its makers.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are loaded, so examples would vary with the tests' order.
providers.is_local_module_file = lambda path: False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def native():
    with fastpose.backend("native"):
        yield


@pytest.fixture(params=["avx512", "avx2", "portable"])
def isa(request, native):
    """Each build of the CPU kernels, on workspaces filled with NaN."""
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"no {request.param} build runs on this machine")
    with cpu.force_instruction_set(request.param):
        cpu.kernels().Workspace.poison(True)
        yield request.param
        cpu.kernels().Workspace.poison(False)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FASTPOSE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}: set FASTPOSE_DATA")
    return folder
