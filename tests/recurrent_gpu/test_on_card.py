"""What only a real card can show: full sizes, cuDNN as the yardstick, streams, graphs and other devices."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastpose
from tests.recurrent.comparison import assert_matches_torch, assert_same, make_layer, results
from tests.recurrent_gpu.rig import PRECISIONS, every_option, float32_precision

pytestmark = pytest.mark.gpu

# One of each kind of team on an H100, and the stepwise kernels.
KINDS = pytest.mark.parametrize(
    ("hidden", "choices"),
    [(32, {}), (128, {}), (128, {"exchange": "grid"}), (128, {"scan": "stepwise", "products": "cublas"})],
    ids=str,
)


def assert_identical(first, second):
    assert_same(first, second, rtol=0, atol=0)


def step(layer, x, **options):
    y = layer(x, **options)[0]
    return y.detach(), torch.autograd.grad(y.square().sum(), list(layer.parameters()))


@pytest.mark.parametrize(
    ("cell", "sizes", "shape"),
    [
        ("lstm", (1024, 128, 3), (20, 50)),
        ("lstm", (1024, 128, 3), (20, 1)),
        ("gru", (128, 128, 2), (200, 16)),
    ],
)
def test_as_accurate_as_cudnn(real, cell, sizes, shape):
    assert_matches_torch(
        *real().put((make_layer(cell, *sizes, bidirectional=True), torch.randn(*shape, sizes[0])))
    )


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16", "bfloat16-autocast"])
@pytest.mark.parametrize(("hidden", "batch"), [(128, 300), (256, 20), (512, 20), (1024, 40)])
def test_wide_layers_and_large_batches(real, precision, hidden, batch):
    layer = fastpose.nn.LSTM(40, hidden, bidirectional=True)
    inputs, options = every_option(layer, 6, batch)
    real().assert_accurate(layer, *inputs, precision=precision, **options)


@KINDS
def test_long_scans_repeat_bit_for_bit(real, hidden, choices):
    """A race would show as a result that moves."""
    rig = real(**choices)
    layer, x = rig.put((fastpose.nn.LSTM(16, hidden, bidirectional=True), torch.randn(300, 70, 16)))
    with PRECISIONS["tf32"].applied(rig.device):
        first, *others = (step(layer, x) for _ in range(5))
    assert_identical(others, [first] * 4)


@KINDS
def test_side_stream(real, hidden, choices):
    rig = real(**choices)
    layer, x = rig.put((fastpose.nn.LSTM(16, hidden, 2), torch.randn(9, 5, 16)))
    expected, late, stream = step(layer, x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would see the zeros.
        found = step(layer, late.copy_(x))
    stream.synchronize()
    assert_identical(found, expected)


@KINDS
def test_graph_capture(real, hidden, choices):
    rig = real(**choices)
    layer, x, lengths = rig.put(
        (fastpose.nn.LSTM(16, hidden, 2), torch.randn(9, 3, 16), torch.tensor([9, 0, 4]))
    )
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layer, x, lengths=lengths)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer, x, lengths=lengths)
    for _ in range(2):
        x.normal_(), lengths.copy_(lengths.roll(1))
        graph.replay()
        assert_identical(captured, step(layer, x, lengths=lengths))


def test_threads_on_their_own_streams(real):
    layer, xs = real().put((fastpose.nn.LSTM(16, 128), torch.randn(8, 30, 4, 16)))
    expected = [step(layer, x) for x in xs]
    torch.cuda.synchronize()

    def work(x):
        with fastpose.backend("native"), torch.cuda.stream(torch.cuda.Stream()):
            return step(layer, x)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, xs))
    torch.cuda.synchronize()
    assert_identical(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@KINDS
def test_tensors_on_another_card(real, hidden, choices):
    real(**choices)
    layer, x = fastpose.nn.LSTM(16, hidden), torch.randn(9, 5, 16)
    with torch.cuda.device(0):
        first, second = (results(copy.deepcopy(layer).cuda(card), x.cuda(card)) for card in (0, 1))
        assert torch.cuda.current_device() == 0
    assert_same(first, second, check_device=False)


@pytest.mark.parametrize("products", ["own", "cublas"])
def test_only_the_recurrent_flag_decides_on_tf32(real, products):
    rig = real(products=products)
    if rig.card.limits.arch < 80:
        pytest.skip("needs TF32")
    layer, x = rig.put((fastpose.nn.LSTM(256, 128), torch.randn(8, 64, 256)))
    exact = copy.deepcopy(layer).double()(x.double())[0]
    for rnn, matmul in (("ieee", "tf32"), ("tf32", "ieee")):
        with (
            float32_precision(torch.backends.cudnn.rnn, rnn),
            float32_precision(torch.backends.cuda.matmul, matmul),
        ):
            assert ((layer(x)[0] - exact).abs().max() > 1e-5) == (rnn == "tf32")


def test_more_than_2_to_the_31_gates(real):
    rig = real()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB")
    layer = rig.put(fastpose.nn.LSTM(8, 128).half().requires_grad_(False))
    x = torch.randn(1030, 4096, 8, device=rig.device, dtype=torch.float16)

    def last_rows(x):
        y = layer(x.requires_grad_())[0]
        return y[:, -2:].detach(), torch.autograd.grad(y, x, y.detach())[0][:, -2:]

    assert_same(last_rows(x), last_rows(x.detach()[:, -2:].clone()), rtol=1e-2, atol=1e-2)
