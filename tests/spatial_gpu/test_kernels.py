"""The GPU kernels against float64, through the public function: emulated, and on a card if there is one.

Emulating a new shape takes seconds to compile, so the tests share a few and vary all else.
"""

import itertools
import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastpose
from fastpose.functional import spatial_messages
from fastpose.ops.spatial import gpu, gpu_fft
from fastpose.ops.spatial.gpu_plan import Tuning
from fastpose.ops.spatial.plan import make_plan
from fastpose.runtime import cuda, self_check, tuning
from tests.spatial.definition import (
    assert_within_promise,
    by_definition,
    random_inputs,
    results,
    sharp_inputs,
)
from tests.spatial_gpu.cases import DIRECT, PAPER, SMALL, TILED, assert_close, exact_results, results_on

WAYS = {"resident": SMALL, "tiled": TILED, "direct": DIRECT}
every_way = pytest.mark.parametrize("case", WAYS.values(), ids=WAYS)


def redone(device, inputs):
    return gpu.forward(make_plan(*inputs[:2], 1.0, 1e-6), *(x.to(device) for x in inputs))[1].cpu()


@every_way
@settings(max_examples=8)
@given(
    counts=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 4)),
    beta=st.sampled_from([0.5, 1.0, 2.0]),
    groups=st.integers(0, 3),
    piece_bytes=st.sampled_from([1, 40_000, 1 << 20]),
)
def test_any_counts_match_the_definition(device, case, counts, beta, groups, piece_bytes):
    inputs = random_inputs(*counts, case.size, case.kernel)
    with tuning.use(case.tuning._replace(groups=groups, piece_bytes=piece_bytes)):
        ours = results_on(device, inputs, beta=beta, eps=1e-3)
    assert_close(ours, results(by_definition, inputs, torch.float64, beta=beta, eps=1e-3), 1e-5)


@every_way
@pytest.mark.parametrize("counts", [(9, 2, 17), (1, 66, 2)])
def test_blocks_take_many_tasks(device, case, counts, monkeypatch):
    card = cuda.card(torch.empty(0, device=device).device)
    monkeypatch.setattr(card, "limits", card.limits._replace(multiprocessors=1))
    gpu._prepare.cache_clear()
    inputs = random_inputs(*counts, case.size, case.kernel)
    inputs[0][0] = 0
    inputs[0][0, :, 5, 5], inputs[1][1], inputs[2][1] = 100, -30, -18
    inputs[1][1, :, case.kernel[0] // 2, case.kernel[1] // 2] = 1
    with tuning.use(case.tuning):
        assert_within_promise(results_on(device, inputs), exact_results(inputs))
    gpu._prepare.cache_clear()


@pytest.mark.parametrize(("size", "kernel"), [((1, 1), (1, 1)), ((2, 3), (20, 9)), ((9, 40), (2, 4))])
def test_direct_sums_at_the_edges(device, size, kernel):
    inputs = random_inputs(2, 3, 2, size, kernel)
    assert_close(results_on(device, inputs), results(by_definition, inputs, torch.float64), 1e-5)


@pytest.mark.parametrize(
    ("size", "kernel"), [((1, 1), (3, 2)), ((6, 300), (4, 3)), (SMALL.size, SMALL.kernel)]
)
def test_float64(device, size, kernel):
    inputs = random_inputs(2, 2, 3, size, kernel, torch.float64)
    assert_close(results_on(device, inputs), results(by_definition, inputs), 1e-12)


@pytest.mark.parametrize(("peak", "bias"), [(1, 1e-3), (1, 1e-6), (100, 1e-4), (100, 1e-8)])
def test_round_off_stays_within_the_promise_at_the_papers_size(device, peak, bias):
    inputs = sharp_inputs(1, 14 if device == "cuda" else 3, PAPER.size, PAPER.kernel, peak, bias)
    assert_within_promise(results_on(device, inputs), exact_results(inputs))


@pytest.mark.parametrize("case", [SMALL, TILED], ids=["resident", "tiled"])
@settings(max_examples=30)
@given(
    joints=st.integers(1, 3),
    peak=st.sampled_from([0.01, 1, 100]),
    digits=st.floats(2, 8),
    sigma=st.sampled_from([0.3, 1.5, 4]),
)
def test_round_off_stays_within_the_promise(device, case, joints, peak, digits, sigma):
    inputs = sharp_inputs(2, joints, case.size, case.kernel, peak, 10**-digits, sigma)
    with tuning.use(case.tuning):
        assert_within_promise(results_on(device, inputs), exact_results(inputs))


def spike(case, position, offset, peak, bias, floor=-50.0):
    """One source at `position`, and a prior that puts the joint at `offset` from it. Both are (y, x)."""
    maps, weight = torch.zeros(1, 1, *case.size), torch.full((1, 1, *case.kernel), floor)
    maps[0, 0][position] = peak
    weight[0, 0][tuple(size // 2 + step for size, step in zip(case.kernel, offset, strict=True))] = 1
    return [maps, weight, torch.full((1, 1), math.log(bias))]


@pytest.mark.parametrize("bias", [1e-8, 1e-25])
def test_one_hot_map_with_narrow_prior_and_tiny_bias(device, bias):
    inputs = spike(SMALL, (10, 10), (-2, 3), 100, bias)
    ours = results_on(device, inputs)
    assert_within_promise(ours, results(by_definition, inputs, torch.float64))
    assert divmod(ours[0].argmax().item(), SMALL.size[1]) == (8, 13)


@pytest.mark.parametrize(("peak", "bias"), [(100, 1e-4), (100, 0.1), (1e-4, 1e-5)])
def test_a_message_that_falls_off_the_map_leaves_no_round_off_on_it(device, peak, bias):
    inputs = spike(SMALL, (10, 10), (0, 12), peak, bias, floor=-27.0)
    assert_within_promise(results_on(device, inputs), results(by_definition, inputs, torch.float64))


@pytest.mark.parametrize("case", [SMALL, TILED], ids=["resident", "tiled"])
def test_float32_float64_and_plain_sums_in_one_call(device, case):
    maps, weight, bias = sharp_inputs(2, 3, case.size, case.kernel, 1, 1e-2, sigma=0.6)
    maps[1, :2] *= 1e4
    bias[1], bias[2, :2], weight[2][weight[2] < -20] = -18, -60, -60
    with tuning.use(case.tuning):
        ours = results_on(device, (maps, weight, bias), eps=1e-30)
    exact = results(by_definition, (maps, weight, bias), torch.float64, eps=1e-30)
    assert_within_promise(ours, exact)
    assert ((ours[2] - exact[2]).abs().amax((2, 3)) <= 1e-2 * exact[2].abs().amax((2, 3)))[2].all()


def test_softmax_and_blank_maps_stay_in_float32(device):
    maps, weight, bias = sharp_inputs(1, 14, PAPER.size, PAPER.kernel, 1, 1e-4)
    assert not redone(device, (maps / maps.sum((2, 3), keepdim=True), weight, bias)).any()
    assert not redone(device, (maps * 0, weight[:2], bias[:2])).any()


def test_values_beyond_float32s_products(device):
    maps, weight, bias = random_inputs(2, 2, 2, SMALL.size, SMALL.kernel)
    maps[0] *= 1e37
    assert redone(device, (maps, weight, bias)).tolist() == [[1, 1], [0, 0]]
    expected = by_definition(maps.double(), weight.double(), bias.double())
    torch.testing.assert_close(results_on(device, (maps, weight, bias))[0], expected.float())


@every_way
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_spoils_only_its_own_sample(device, case, poison):
    inputs = random_inputs(3, 2, 2, case.size, case.kernel)
    with tuning.use(case.tuning):
        clean = results_on(device, inputs)
        inputs[0][1, 0, 4, 4] = poison
        out, dmaps, dweight, _ = results_on(device, inputs)
    assert not out[1, :, 4, 4].isfinite().any() and dweight.isnan().any()
    assert torch.equal(out[::2], clean[0][::2]) and torch.equal(dmaps[::2], clean[1][::2])


@pytest.mark.parametrize("case", [SMALL, DIRECT], ids=["resident", "direct"])
def test_blank_maps_vanishing_biases_and_the_clamps_edge(device, case):
    maps, weight, bias = random_inputs(1, 2, 2, case.size, case.kernel)
    assert all(x.isfinite().all() for x in results_on(device, (maps * 0, weight, bias - 1e4), eps=0))
    inputs = maps.clamp(min=1e-6), weight, bias
    assert_close(results_on(device, inputs), results(by_definition, inputs, torch.float64), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_maps_give_float32(device, dtype, autocast):
    maps, weight, bias = sharp_inputs(1, 2, PAPER.size, PAPER.kernel, 1, 1e-3)
    inputs = maps.to(dtype), weight, bias
    with torch.autocast(device, dtype) if autocast else nullcontext():
        ours = results_on(device, inputs)
    assert ours[0].dtype == torch.float32
    assert_within_promise(ours, exact_results(inputs))


@every_way
def test_each_subset_of_gradients(device, case):
    inputs = [x.to(device).requires_grad_() for x in sharp_inputs(2, 2, case.size, case.kernel, 1, 1e-2)]
    inputs[2].data[1] = -18
    with tuning.use(case.tuning):
        every = torch.autograd.grad(spatial_messages(*inputs).sum(), inputs)
        for wanted in list(itertools.product([False, True], repeat=3))[1:]:
            leaves = [x.detach().requires_grad_(want) for x, want in zip(inputs, wanted, strict=True)]
            spatial_messages(*leaves).sum().backward()
            for leaf, gradient in itertools.compress(zip(leaves, every, strict=True), wanted):
                assert torch.equal(leaf.grad, gradient)


@every_way
def test_frozen_spectra_give_the_same_result(device, case):
    maps, weight, bias = (x.to(device) for x in sharp_inputs(2, 3, case.size, case.kernel, 1, 1e-2))
    bias[1] = -18
    plan = make_plan(maps, weight, 1.0, 1e-6)
    with tuning.use(case.tuning):
        spectra = gpu.spectra(plan, weight)
        for _ in range(2):
            frozen, live = (
                gpu.forward(plan, maps, weight, bias, spectra),
                gpu.forward(plan, maps, weight, bias),
            )
            assert all(map(torch.equal, frozen, live))
        if spectra.numel():
            with pytest.raises(ValueError, match="spectra"):
                gpu.forward(plan, maps, weight, bias, spectra[:-2])


def test_a_frozen_layer_keeps_spectra_for_each_tuning(device, monkeypatch):
    """Other radices put the bins in another order, in a tensor that may well have the same size."""
    made, spectra = [], gpu.spectra
    monkeypatch.setattr(gpu, "spectra", lambda *arguments: made.append(1) or spectra(*arguments))
    frozen = fastpose.freeze(fastpose.nn.SpatialModel(2, SMALL.kernel, device=device), replay="never")
    for groups in (1, 2, 1):
        with tuning.use(Tuning(groups=groups)):
            frozen(torch.rand(1, 2, *SMALL.size, device=device))
    assert len(made) == 2


def test_frozen_and_compiled_layers_run_the_same_kernels(device):
    layer = fastpose.nn.SpatialModel(3, SMALL.kernel, device=device)
    torch.nn.init.normal_(layer.weight)
    frozen = fastpose.freeze(layer)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for batch in (1, 4, 4, 4, 4):  # On a card, the last two replay a graph.
        maps = torch.rand(batch, 3, *SMALL.size, device=device)
        assert torch.equal(frozen(maps), layer(maps))
    eager, traced = (torch.autograd.grad(call(maps).sum(), layer.weight)[0] for call in (layer, compiled))
    assert torch.equal(eager, traced)


@every_way
def test_the_order_of_threads_and_blocks_changes_no_bit(emulated, case):
    maps, weight, bias = sharp_inputs(2, 3, case.size, case.kernel, 1, 1e-2)
    bias[1] = -18
    outcomes = []
    with tuning.use(case.tuning):
        for emulated.driver.order in (0, 1, 7):
            outcomes.append(results(spatial_messages, (maps, weight, bias)))
    assert all(all(map(torch.equal, outcomes[0], other)) for other in outcomes[1:])


def test_other_batches_and_joints_compile_nothing(emulated):
    results(spatial_messages, random_inputs(1, 1, 1, SMALL.size, SMALL.kernel))
    first = set(emulated.driver.launches)
    emulated.driver.launches.clear()
    results(spatial_messages, random_inputs(5, 2, 3, SMALL.size, SMALL.kernel))
    assert set(emulated.driver.launches) == first
    assert len(emulated.driver.launches) == 7


def test_a_kernel_that_is_wrong_on_this_card_is_not_used(emulated, monkeypatch):
    forward = gpu_fft.Launcher.forward
    monkeypatch.setattr(gpu_fft.Launcher, "forward", lambda *args: (forward(*args)[0] + 1, forward(*args)[1]))
    monkeypatch.setattr(self_check, "_verdicts", {})
    inputs = random_inputs(1, 2, 2, SMALL.size, SMALL.kernel)
    with fastpose.backend("auto"), pytest.warns(RuntimeWarning, match="spatial-model kernel is off"):
        assert_close(results(spatial_messages, inputs), exact_results(inputs), 1e-5)
    emulated.recording = True
    with fastpose.backend("auto"):
        assert_close(results(spatial_messages, inputs), exact_results(inputs), 1e-5)


def test_the_self_check_passes_when_a_compiled_call_comes_first(emulated, monkeypatch):
    """It needs autograd, which is off inside an operator."""
    monkeypatch.setattr(self_check, "_verdicts", {})
    inputs = random_inputs(1, 2, 2, DIRECT.size, DIRECT.kernel)
    out, _ = torch.ops.fastpose.spatial_forward(*(x.requires_grad_() for x in inputs), 1.0, 1e-6)
    torch.testing.assert_close(out, by_definition(*inputs))


def test_explain_names_the_kernel_or_the_limit(emulated, monkeypatch):
    monkeypatch.setattr(self_check, "refusal", lambda *_: None)  # which spares the compiler

    def explain(size, kernel):
        return fastpose.explain(fastpose.nn.SpatialModel(1, kernel), torch.zeros(()).expand(1, 1, *size))

    assert "120 x 160 in shared memory" in explain((60, 90), 128)
    assert "in tiles" in explain((128, 128), 256)
    assert "direct sums" in explain((60, 90), 5)
    assert "more shared memory" in explain((1, 20_000), 99)
    with tuning.use(Tuning(direct_taps=0)):
        assert "FFT" in explain((60, 90), 5)
