"""The projection and the gradients' products, ours and cuBLAS's, at sizes of several tiles."""

import pytest
import torch

from tests.emulator.cards import CARDS
from tests.recurrent.comparison import make_layer


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16-autocast"])
@pytest.mark.parametrize(
    "choices",
    [{"products": "own", "side": 32}, {"products": "own", "side": 64}, {"products": "cublas"}],
    ids=str,
)
def test_aligned_and_odd_sizes(on_card, precision, choices):
    rig = on_card(scan="stepwise", order=len(str(choices)) % 3, **choices)
    for inputs, hidden, steps, batch in ((168, 24, 2, 36), (67, 23, 3, 47)):
        layer = make_layer("gru", inputs, hidden, bidirectional=True)
        rig.assert_accurate(layer, torch.randn(steps, batch, inputs), precision=precision)


def test_cublas_takes_matrices_with_a_single_row_or_column(on_card):
    rig = on_card(CARDS["H100"], scan="stepwise", products="cublas")
    for inputs, hidden, batch in ((1, 1, 1), (1, 3, 2), (3, 1, 1)):
        layer = make_layer("relu", inputs, hidden, bidirectional=True)
        torch.nn.init.ones_(layer.bias_ih_l0)
        rig.assert_accurate(layer, torch.randn(1 + batch // 2, batch, inputs))


def test_cublas_and_our_kernel_share_a_backward_pass(emulated):
    """Only the sum over the rows is too long for ours, so it is left with dx and the biases."""
    rig = emulated(scan="stepwise")
    rig.assert_accurate(make_layer("relu", 3, 2), torch.randn(2, 1100, 3))
    assert sum(variant.function.endswith("gradients") for variant in rig.card.driver.launches) == 1
