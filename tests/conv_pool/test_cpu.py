"""The SIMD kernels, in each instruction set."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpose.functional import conv_relu_pool
from tests.conv_pool.comparison import (
    THESIS,
    Case,
    assert_dropout_is_fair_and_reaches_the_gradients,
    assert_matches_torch,
    results,
    stock,
)

CASES = [
    *THESIS,
    Case(2, 3, (37, 150), 24, (5, 5), (2, 2)),
    Case(1, 33, (45, 70), 70, (5, 5), (2, 2)),
    Case(1, 17, (12, 13), 150, (9, 9), (4, 4)),
    Case(1, 2, (30, 45), 3, (20, 19)),
    Case(1, 9, (14, 15), 5, (12, 13), (0, 1)),
    Case(5, 1, (2, 2), 1, (1, 1)),
    Case(3, 8, (1, 1), 700, (1, 1), (3, 2)),
]


@st.composite
def cases(draw):
    kernel = draw(st.tuples(st.integers(1, 8), st.integers(1, 8)))
    padding = draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    size = tuple(max(1, k - 2 * p + draw(st.integers(1, 36))) for k, p in zip(kernel, padding, strict=True))
    channels = draw(st.integers(1, 8) | st.integers(8, 40))
    return Case(draw(st.integers(1, 3)), channels, size, draw(st.integers(1, 70)), kernel, padding)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_torch(isa, case):
    assert_matches_torch(case.tensors(), case.padding)


@settings(max_examples=40)
@given(cases(), st.booleans(), st.booleans(), st.booleans())
def test_any_shape_and_layout(isa, case, with_bias, input_last, weight_last):
    torch.manual_seed(0)
    input, weight, bias = case.tensors()
    tensors = [
        tensor.contiguous(memory_format=torch.channels_last) if last else tensor
        for tensor, last in ((input, input_last), (weight, weight_last))
    ]
    assert_matches_torch([*tensors, bias] if with_bias else tensors, case.padding)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "case", [CASES[0], CASES[2], CASES[3], Case(2, 21, (15, 18), 37, (5, 4), (1, 2))], ids=str
)
def test_bfloat16(isa, case, autocast):
    tensors = case.tensors() if autocast else [tensor.bfloat16() for tensor in case.tensors()]
    assert_matches_torch(tensors, case.padding, torch.bfloat16 if autocast else None)


def test_bfloat16_where_every_filter_wins_in_full_lists(isa):
    """Small integers are exact in bfloat16, and an odd number of filters leaves one without a partner."""
    input, weight = (torch.randint(-1, 2, shape).float() for shape in [(1, 9, 34, 34), (255, 9, 3, 3)])
    tensors, cotangent = [input, weight, torch.full((255,), 50.0)], 2 * torch.randint(2, (1, 255, 16, 16)) - 1
    exact = results(stock, [tensor.double() for tensor in tensors], 0, cotangent)
    for ours, theirs in zip(
        results(conv_relu_pool, tensors, 0, cotangent, torch.bfloat16), exact, strict=True
    ):
        assert torch.equal(ours.double(), theirs)


@pytest.mark.parametrize(("channels", "kernel"), [(1, 9), (3, 4), (12, 3), (12, 5)])
def test_ties_between_small_integers_go_as_in_torch(isa, channels, kernel):
    shapes = (2, channels, 21, 24), (20, channels, kernel, kernel), (20,)
    tensors = [torch.randint(-1, 2, shape).float() for shape in shapes]
    cotangent = torch.randint_like(stock(*tensors, padding=1), -3, 4)
    exact = results(stock, [tensor.double() for tensor in tensors], 1, cotangent)
    for ours, theirs in zip(results(conv_relu_pool, tensors, 1, cotangent), exact, strict=True):
        assert torch.equal(ours.double(), theirs)


@pytest.mark.parametrize(("channels", "kernel"), [(1, 9), (2, 7), (12, 3), (12, 5)])
def test_ties_in_flat_regions_go_as_in_torch(isa, channels, kernel):
    input, weight, bias = Case(2, channels, (20, 24), 20, (kernel, kernel)).tensors()
    tensors = [input[:, :, :1, :1].expand_as(input), weight, bias]
    cotangent = torch.randn_like(stock(*tensors))
    ours, theirs = (results(op, tensors, 0, cotangent)[1] for op in (conv_relu_pool, stock))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("channels", "kernel"), [(1, 9), (1, 5), (2, 7), (12, 2), (12, 4), (12, 5)])
def test_patches_of_empty_background_give_exact_zeros(isa, channels, kernel):
    input, weight, _ = Case(4, channels, (30, 30), 20, (kernel, kernel)).tensors()
    input *= torch.rand(4, 1, 30, 30) < 0.02
    assert torch.equal(conv_relu_pool(input, weight) == 0, stock(input.double(), weight.double()) == 0)


@settings(max_examples=40)
@given(
    cases(),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0, 0.003, 0.03]),
)
def test_skipping_a_flat_background_changes_no_bit(isa, case, zero, dtype, share):
    """A first image that is not flat switches the skipping off for the batch."""
    torch.manual_seed(0)
    input, weight, bias = (tensor.to(dtype) for tensor in case.tensors())
    specks = (torch.rand(input.shape) < share / case.channels).index_fill(2, torch.tensor(0), False)
    flat = torch.where(specks, input, 0 if zero else input[:1, :, :1, :1])
    cotangent = torch.randn(stock(input.float(), weight.float(), padding=case.padding).shape)
    skipped = results(conv_relu_pool, [flat, weight, bias], case.padding, cotangent)
    whole = results(
        conv_relu_pool, [torch.cat([input, flat]), weight, bias], case.padding, cotangent.repeat(2, 1, 1, 1)
    )
    assert torch.equal(skipped[0], whole[0][case.batch :]) and torch.equal(skipped[1], whole[1][case.batch :])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("channels", [1, 9])
def test_nan_and_infinity_spread_as_in_torch(isa, channels, which, value):
    tensors = Case(2, channels, (10, 12), 5, (3, 3)).tensors()
    tensors[which].view(-1)[-1] = value
    cotangent = torch.randn(2, 5, 4, 5)
    ours, theirs = (results(op, tensors, 0, cotangent) for op in (conv_relu_pool, stock))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("case", [*THESIS, Case(1, 128, (27, 12), 200, (3, 3))], ids=str)
def test_threads_change_only_the_order_of_the_weight_sums(native, set_threads, case):
    tensors = case.tensors()
    cotangent = torch.randn_like(stock(*tensors))
    runs = []
    for threads in (1, 5, 5):
        set_threads(threads)
        runs.append(results(conv_relu_pool, tensors, 0, cotangent))
    assert all(map(torch.equal, runs[1], runs[2]))
    assert all(map(torch.equal, runs[0][:2], runs[1][:2]))
    torch.testing.assert_close(runs[0][2:], runs[1][2:], rtol=0, atol=1e-6 * runs[0][2].abs().max().item())


@pytest.mark.parametrize("channels", [1, 10])
def test_dropout(isa, channels):
    assert_dropout_is_fair_and_reaches_the_gradients(Case(4, channels, (50, 42), 75, (3, 3)).tensors())


@pytest.mark.parametrize("which", range(3))
def test_each_gradient_alone(isa, which):
    tensors = Case(2, 20, (9, 12), 7, (3, 3)).tensors()
    expected = results(conv_relu_pool, tensors, 0, torch.ones(2, 7, 3, 5))[1 + which]
    tensors[which].requires_grad_()
    conv_relu_pool(*tensors).sum().backward()
    assert torch.equal(tensors[which].grad, expected)


def test_sums_over_a_long_batch_stay_accurate(native):
    assert_matches_torch(Case(600, 1, (40, 40), 4, (3, 3)).tensors(), 0)
