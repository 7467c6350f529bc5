"""What a user sees of the GPU back end: its other entry points, its choices, and what it compiles."""

import copy
import os
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastpose
from fastpose.functional import lstm_cell, lstm_scan
from fastpose.ops.recurrent import gpu, stock
from fastpose.ops.recurrent.scan import Scan, State, Weights
from fastpose.runtime import nvrtc
from tests.emulator.cards import CARDS
from tests.recurrent.comparison import assert_same, make_layer, random_state, results
from tests.recurrent_gpu.rig import PRECISIONS, float32_precision


def peephole_layer(**options):
    """These tests keep to a few sizes, since each costs a compilation."""
    return fastpose.nn.LSTM(7, 19, peephole=True, **options)


def launched(rig):
    names = [variant.function.removeprefix("recurrent::") for variant in rig.card.driver.launches]
    rig.card.driver.launches.clear()
    return names


def test_a_layer_takes_two_launches_each_way(emulated):
    rig = emulated()
    results(peephole_layer(num_layers=3, bidirectional=True), torch.randn(4, 2, 7))
    assert launched(rig) == ["project", "resident_forward"] * 3 + ["resident_backward", "gradients"] * 3


def test_lstm_cell(on_card):
    on_card().assert_accurate(lstm_cell, torch.randn(5, 76), torch.randn(5, 19), torch.randn(3, 19))


def test_lstm_scan(on_card):
    def scan(gates, weight, peephole, h, c, **options):
        return lstm_scan(gates, weight, (h, c), peephole=peephole, **options)

    inputs = (
        torch.randn(4, 3, 152),
        torch.randn(2, 76, 19) / 5,
        torch.randn(2, 3, 19),
        *torch.randn(2, 2, 3, 19),
    )
    on_card().assert_accurate(scan, *inputs, lengths=torch.tensor([0, 4, 2]))


def test_cell_module(on_card):
    on_card().assert_accurate(fastpose.nn.GRUCell(5, 13), torch.randn(6, 5), torch.randn(6, 13))


def test_saturated_gates(on_card):
    layer = peephole_layer()
    torch.nn.init.normal_(layer.bias_ih_l0, std=60)
    on_card().assert_accurate(layer, torch.randn(6, 4, 7))


@pytest.mark.parametrize("scan", ["resident", "stepwise"])
def test_nan_spreads_from_live_input_only(on_card, scan):
    rig = on_card(scan=scan)
    layer, x = peephole_layer(), torch.randn(4, 3, 7)
    state, reset = random_state(layer, 3), torch.zeros(4, 3, dtype=torch.bool)
    x[1, 0], state[0][:, 1], state[1][:, 1], reset[0, 1], reset[3, 0] = (
        torch.nan,
        torch.nan,
        torch.nan,
        True,
        True,
    )
    y, _ = rig.put(layer)(*rig.put((x, state)), reset=rig.put(reset))
    assert y.isnan().all(-1).nonzero().tolist() == y.isnan().any(-1).nonzero().tolist() == [[1, 0], [2, 0]]


def test_lengths_on_the_card_are_clamped(on_card):
    rig = on_card()
    layer, x = rig.put((peephole_layer(bidirectional=True), torch.randn(3, 3, 7)))
    wild, tame = rig.put((torch.tensor([-5, 2**40, 2]), torch.tensor([0, 3, 2])))
    # The host checks lengths that are on the CPU, as the emulated card's are.
    with mock.patch("torch.aminmax", return_value=(0, 0)):
        assert_same(layer(x, lengths=wild), layer(x, lengths=tame), rtol=0, atol=0)


def test_gradients_that_are_not_wanted(on_card):
    rig = on_card()
    layer, x = rig.put((peephole_layer(num_layers=2), torch.randn(3, 2, 7)))
    wanted = x.requires_grad_(), layer.weight_hh_l1, layer.bias_ih_l0
    together = torch.autograd.grad(layer(x)[1][1].sum(), wanted)
    layer.requires_grad_(False), x.requires_grad_(False)
    for tensor, expected in zip(wanted, together, strict=True):
        assert torch.equal(
            torch.autograd.grad((tensor.requires_grad_(), layer(x))[1][1][1].sum(), tensor)[0], expected
        )
        tensor.requires_grad_(False)


def test_unaligned_weights_inputs_and_cotangents(on_card):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    rig = on_card()
    layer, x, dy = rig.put(
        (fastpose.nn.LSTM(8, 24).half(), torch.randn(3, 2, 8).half(), torch.randn(3, 2, 24).half())
    )
    expected = torch.autograd.grad(layer(x)[0], list(layer.parameters()), dy)
    for weight in layer.parameters():
        weight.data = shifted(weight.data)
    assert_same(torch.autograd.grad(layer(shifted(x))[0], list(layer.parameters()), shifted(dy)), expected)


def test_autocast_takes_any_mixture_of_dtypes(on_card):
    rig = on_card()
    layer = fastpose.nn.LSTM(7, 22, 2, proj_size=5).bfloat16().float()
    x, (h, c) = torch.randn(3, 2, 7), (state.half().bfloat16().float() for state in random_state(layer, 2))
    mixed = copy.deepcopy(layer)
    mixed.weight_ih_l1.data = mixed.weight_ih_l1.data.bfloat16()
    with PRECISIONS["bfloat16-autocast"].applied(rig.device):
        expected = results(*rig.put((layer, x, (h, c))))
        for state in (h.bfloat16(), c.bfloat16()), (h.half(), c):
            ours = results(*rig.put((mixed, x, state)))
            assert ours[0].dtype == torch.bfloat16
            assert_same(ours, expected, check_dtype=False, rtol=2**-7, atol=1e-5)


def test_layers_follow_the_cudnn_flag_and_cells_the_matmul_flag(emulated):
    emulated()
    layer, cell, x = fastpose.nn.LSTM(4, 8), fastpose.nn.LSTMCell(4, 8), torch.zeros(2, 4)
    for rnn, matmul in (("tf32", "ieee"), ("ieee", "tf32")):
        with (
            float32_precision(torch.backends.cudnn.rnn, rnn),
            float32_precision(torch.backends.cuda.matmul, matmul),
        ):
            assert ["TF32" in fastpose.explain(module, x) for module in (layer, cell)] == [
                rnn == "tf32",
                matmul == "tf32",
            ]


@pytest.mark.parametrize(
    ("card", "hidden", "batch", "expected"),
    [
        (
            "H100",
            64,
            1,
            "native: CUDA resident scan (TF32 on tensor cores), because a direction's weights fit in one block",
        ),
        ("H100", 128, 50, "a cluster of 4 blocks"),
        ("H100", 128, 512, "a cluster of 4 blocks"),
        ("H100", 512, 32, "a cluster of 16 blocks"),
        ("H100", 1024, 32, "a grid of 64 blocks"),
        ("H100", 1024, 512, "torch: cuDNN should be as fast"),
        ("RTX4090", 128, 50, "(float32 FMA), because a direction's weights fit in one block"),
        ("T4", 128, 50, "torch: cuDNN has a persistent kernel"),
    ],
)
def test_explain(emulated, card, hidden, batch, expected):
    rig = emulated(CARDS[card], guards=False)
    with fastpose.backend("auto"), PRECISIONS["tf32"].applied(rig.device):
        assert expected in fastpose.explain(fastpose.nn.LSTM(1, hidden), torch.empty(100, batch, 1))


def test_auto_leaves_to_torch_only_what_torch_can_do(emulated):
    rig = emulated(scan="stepwise")
    layer, x = make_layer("relu", 3, 5), torch.randn(12, 2, 3)
    with fastpose.backend("auto"), mock.patch.object(stock, "run", wraps=stock.run) as torch_op:
        layer(x)
        assert torch_op.call_count == 1 and not launched(rig)
        layer(x, lengths=[12, 5])
        assert torch_op.call_count == 1 and launched(rig).count("step_forward") == 12


def test_a_tuning_that_does_not_fit_is_refused(emulated):
    emulated(CARDS["RTX4090"], team=1)
    with pytest.raises(RuntimeError, match="does not fit"):
        fastpose.nn.LSTM(1, 512)(torch.zeros(1, 1, 1))


def test_checked_once_and_never_compiled_again(emulated):
    rig = emulated(checked=True)
    layer = peephole_layer()
    # The first call is a checkpoint's, which must not see the check's saved tensors.
    checkpoint(layer, torch.randn(3, 2, 7), use_reentrant=False)[0].sum().backward()
    assert len(launched(rig)) > 40
    with mock.patch.object(rig.card, "load", side_effect=AssertionError("compiled again")):
        for steps, batch in ((1, 1), (9, 3), (2, 70)):
            results(layer, torch.randn(steps, batch, 7), lengths=torch.ones(batch, dtype=torch.long))
            assert len(launched(rig)) <= 6


@pytest.mark.parametrize(
    ("cell", "hidden", "options", "precision"),
    [("relu", 12, {}, "tf32"), ("lstm", 22, {"proj_size": 5}, "bfloat16-autocast")],
)
def test_the_check_passes_in_low_precision(emulated, cell, hidden, options, precision):
    rig = emulated(checked=True, guards=False)
    with PRECISIONS[precision].applied(rig.device), torch.inference_mode():
        assert fastpose.explain(make_layer(cell, 3, hidden, **options), torch.zeros(2, 3)).startswith(
            "native"
        )


@pytest.mark.parametrize("fault", ["wrong", "uncompilable"])
def test_a_failed_check_warns_once_and_falls_back(emulated, fault):
    rig = emulated(checked=True, guards=False)
    layer, x = peephole_layer(), torch.randn(3, 2, 7)
    if fault == "wrong":
        rig.card.driver.launchKernel = lambda *_: None
    else:
        rig.card.image = mock.Mock(side_effect=nvrtc.CompileError("no such instruction"))
    with fastpose.backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [layer(x) for _ in range(2)]
    with fastpose.backend("reference"):
        assert_same(outputs, [layer(x)] * 2)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="on this GPU"):
        layer(x)


def test_saved_like_matches_the_forward_pass(emulated):
    emulated()
    with mock.patch.object(gpu, "forward", wraps=gpu.forward) as forward:
        peephole_layer(bidirectional=True)(torch.randn(3, 2, 7))
    scan, _, x, weights, *_ = forward.call_args.args
    (saved,), (fake,) = gpu.forward(*forward.call_args.args)[1], gpu.saved_like(scan, x, weights)
    assert (saved.shape, saved.dtype) == (fake.shape, fake.dtype)


def test_the_first_call_may_be_a_compiled_one(emulated):
    """The check then runs inside a registered op, where autograd is switched off."""
    rig = emulated(checked=True, guards=False)
    weight, peephole, gates = torch.randn(76, 19) / 5, torch.randn(3, 19), torch.randn(3, 2, 76)

    def scan(gates, weight, peephole):
        return lstm_scan(gates, weight, peephole=peephole)

    compiled = results(torch.compile(scan, backend="aot_eager", fullgraph=True), gates, weight, peephole)
    assert "resident_backward" in launched(rig)
    assert_same(compiled, results(scan, gates, weight, peephole), rtol=0, atol=0)


@pytest.mark.parametrize("choice", ["resident", "stepwise"])
def test_offsets_have_64_bits(emulated, choice):
    """Two steps of a packed batch lie 2^31 elements apart. The pages between them are never touched."""
    emulated(guards=False, scan=choice)
    weights = [Weights(None, torch.randn(96, 24).half() / 5)]
    gates, dy, nothing = torch.randn(2, 96).half(), torch.randn(2, 24).half(), State(None, None)

    def run(second_row):
        rows = torch.tensor([0, second_row])
        scan = Scan("lstm", 24, 24, 1, 2, 1, torch.float16, torch.tensor([2]), rows)
        x, cotangent = (
            near.new_empty(second_row + 1, near.shape[1]).index_copy_(0, rows, near) for near in (gates, dy)
        )
        y, saved = gpu.forward(scan, 0, x, weights, nothing, State(*x.new_empty(2, 1, 1, 24)), None, True)
        dx, _ = gpu.backward(
            scan, 0, x, weights, nothing, saved, cotangent, None, nothing, nothing, True, False
        )
        return y[rows], dx[rows]

    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 8 << 30:
        pytest.skip("needs to reserve 7 GB at once")
    assert_same(run(2**31 // 96 + 1), run(1), rtol=0, atol=0)
