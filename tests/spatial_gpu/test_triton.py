"""The Triton kernels: the spectral contraction and the heat-map decoder."""

import math

import pytest
import torch

from fastpose.functional import heatmap_targets, spatial_messages
from fastpose.ops.heatmaps import gpu as decoder
from fastpose.ops.heatmaps import reference
from fastpose.ops.spatial import gpu_contraction
from fastpose.ops.spatial.gpu_plan import Piece, Tuning
from fastpose.runtime import tuning
from tests.spatial.definition import random_inputs, results
from tests.spatial_gpu.cases import SMALL, assert_close, exact_results
from tests.triton_checks import ARCHITECTURES, DEVICES, assert_fit, compiled_for, run_interpreted

everywhere = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiles_once_for_all_sizes_without_spills(architecture):
    with compiled_for(architecture) as kernels:
        for record, sizes in ((10816, (16, 14, 14)), (48, (1, 1, 1))):
            gpu_contraction.in_triton(torch.empty(1), record, sizes, Piece(0, sizes[0], 0, 1), Tuning())
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            decoder.peaks(torch.empty(14, 60, 90, dtype=dtype), False)
            decoder.peaks(torch.empty(1, 1, 16, dtype=dtype), True)
    assert len(kernels) == 4
    assert_fit(kernels, architecture)
    assert kernels[0].shared == 0


def test_under_interpreter():
    run_interpreted(__file__)


@everywhere
@pytest.mark.parametrize("choices", [Tuning(), Tuning(contraction_warps=4, contraction_joints=16)])
def test_contraction_matches_torch(device, choices):
    device = torch.empty(0, device=device).device
    for ours, expected in gpu_contraction.compare(device, choices, torch.Generator().manual_seed(1)):
        torch.testing.assert_close(ours.cpu(), expected)
    assert gpu_contraction.choose(device, choices) is gpu_contraction.in_triton


@everywhere
def test_contraction_between_the_cuda_kernels(device, native, request):
    if device == "cpu":
        request.getfixturevalue("emulated")
    inputs = random_inputs(3, 2, 2, SMALL.size, SMALL.kernel)
    with tuning.use(Tuning(piece_bytes=30_000, contraction_warps=8)):
        ours = results(spatial_messages, [x.to(device) for x in inputs])
    assert_close([x.cpu() for x in ours], exact_results(inputs), 1e-5)


def assert_decodes(maps, device, log):
    maps_there = maps.to(device)
    assert decoder.refusal(maps_there) is None
    for ours, expected in zip(decoder.peaks(maps_there, log), reference.peaks(maps, log), strict=True):
        torch.testing.assert_close(ours.cpu(), expected, equal_nan=True, atol=1e-4, rtol=0)


@everywhere
@pytest.mark.parametrize("size", [(1, 1), (2, 9), (7, 2), (3, 3), (60, 90)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_decoder_matches_the_reference(device, size, dtype):
    gaussians = heatmap_targets(torch.rand(3, 2) * (torch.tensor(size[::-1]) - 1), size)
    maps = torch.cat([gaussians, torch.randn(2, *size)]).to(dtype)
    for log in (False, True):
        assert_decodes(maps, device, log)


@everywhere
@pytest.mark.parametrize("size", [(5, 6), (50, 90)])
def test_decoder_on_ties_borders_and_values_that_are_not_finite(device, size):
    maps = torch.rand(8, *size)
    maps[0], maps[1] = 0, -math.inf
    maps[2, 1, 3] = maps[2, -1, 2] = maps[3, 0, 0] = maps[4, -1, -1] = 2
    maps[5, 0, 1], maps[6, 2, 2] = math.nan, math.inf
    maps[7, 2, 2], maps[7, 2, 3] = 2, -math.inf
    for log in (False, True):
        assert_decodes(maps, device, log)
