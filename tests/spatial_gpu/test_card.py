"""What only a real card can show."""

import pytest
import torch

from fastpose.functional import decode_heatmaps, spatial_messages
from fastpose.ops.spatial.gpu_plan import SWEEP
from fastpose.runtime import tuning
from tests.spatial.definition import assert_within_promise, random_inputs, results, sharp_inputs
from tests.spatial_gpu.cases import DIRECT, PAPER, SMALL, assert_close, exact_results, results_on

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native")]


def training_step(inputs):
    out = spatial_messages(*inputs)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), inputs)]


def leaves(batch, case, bias):
    return [x.cuda().requires_grad_() for x in sharp_inputs(batch, 14, case.size, case.kernel, 1, bias)]


@pytest.mark.parametrize(("size", "kernel"), [((32, 32), (64, 64)), ((128, 128), (256, 256))])
def test_other_sizes(size, kernel):
    inputs = sharp_inputs(3, 4, size, kernel, 1, 1e-2)
    inputs[2][1] = -18
    assert_within_promise(results_on("cuda", inputs), exact_results(inputs))


def test_choices_of_the_sweep_that_share_kernels_agree():
    inputs = random_inputs(4, 14, 14, PAPER.size, PAPER.kernel)
    exact = exact_results(inputs)
    for choices in SWEEP:
        if not (choices.threads or choices.tile_bytes or choices.largest_radix < 16):
            with tuning.use(choices):
                assert_close(results_on("cuda", inputs), exact, 1e-5)


@pytest.mark.parametrize("case", [PAPER, DIRECT], ids=["transform", "direct"])
@pytest.mark.parametrize("batch", [1, 16])
def test_repeats_bit_for_bit_on_a_side_stream_without_synchronising(case, batch):
    inputs = leaves(batch, case, 1e-2)
    inputs[2].data[3] = -18
    first = training_step(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh = [x.detach().requires_grad_() for x in inputs]
        torch.cuda.set_sync_debug_mode("error")
        try:
            repeats = [training_step(fresh) for _ in range(10)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, first, repeat)) for repeat in repeats)


@pytest.mark.parametrize("case", [PAPER, DIRECT], ids=["transform", "direct"])
def test_a_graph_decides_on_the_redo_at_each_replay(case):
    inputs, graph = leaves(2, case, 1e-2), torch.cuda.CUDAGraph()
    training_step([x.detach().requires_grad_() for x in inputs])
    with torch.cuda.graph(graph):
        captured = training_step(inputs)
    for bias in (-4.0, -18.0, -3.0):
        inputs[2].data.fill_(bias)
        graph.replay()
        assert all(map(torch.equal, captured, training_step([x.detach().requires_grad_() for x in inputs])))


@pytest.mark.parametrize("case", [PAPER, DIRECT], ids=["transform", "direct"])
def test_offsets_beyond_32_bits(case):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    joints = 64
    samples = 2**31 // (joints * case.size[0] * case.size[1]) + 2
    inputs = random_inputs(1, joints, 1, case.size, case.kernel)
    maps = inputs[0].cuda().repeat(samples, 1, 1, 1).requires_grad_()
    out = spatial_messages(maps, inputs[1].cuda(), inputs[2].cuda())
    cotangent = torch.zeros_like(out)
    cotangent[-1:] = torch.randn(out[-1:].shape, generator=torch.Generator().manual_seed(1))
    (dmaps,) = torch.autograd.grad(out, maps, cotangent)
    for ours, expected in zip((out.detach()[-1:], dmaps[-1:]), exact_results(inputs), strict=False):
        assert (ours.cpu() - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_where_the_tensors_are():
    inputs = random_inputs(2, 3, 3, SMALL.size, SMALL.kernel)
    ours = results(spatial_messages, [x.to("cuda:1") for x in inputs])
    assert_close([x.cpu() for x in ours], exact_results(inputs), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_through_the_public_function(dtype):
    maps = torch.rand(2, 14, 60, 90).to(dtype)
    for ours, expected in zip(
        decode_heatmaps(maps.cuda(), stride=4), decode_heatmaps(maps, stride=4), strict=True
    ):
        torch.testing.assert_close(ours.cpu(), expected, atol=1e-3, rtol=0)
