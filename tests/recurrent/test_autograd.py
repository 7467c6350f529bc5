"""The layers inside PyTorch's eager machinery."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fastpose
from tests.recurrent.comparison import CELLS, assert_matches_torch, assert_same, floats, make_layer, results
from tests.tolerance import assert_as_accurate


def test_backward_in_eval_mode(native):
    assert_matches_torch(fastpose.nn.LSTM(5, 7, 2, dropout=0.5).eval(), torch.randn(4, 3, 5))


def test_the_same_seed_gives_the_same_bits(native):
    layer, x = fastpose.nn.LSTM(40, 64, 2, dropout=0.5), torch.randn(30, 24, 40)
    assert_same(results(layer, x), results(layer, x), rtol=0, atol=0)


def test_two_forward_calls_then_both_backward_twice(native):
    ours = fastpose.nn.LSTM(5, 7, 2)
    xs, gradients = torch.randn(2, 4, 3, 5), []
    for layer in (ours, fastpose.revert(copy.deepcopy(ours))):
        losses = [layer(x)[0].square().sum() for x in xs]
        gradients.append(
            [torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True) for loss in losses * 2]
        )
    assert_same(*gradients)


@pytest.mark.parametrize("trained", ["weight_ih_l0", "bias_hh_l1_reverse", "weight_hh_l2"])
@pytest.mark.parametrize("used", [0, 1, 2])
def test_some_parameters_and_one_output(native, trained, used):
    ours, x = fastpose.nn.LSTM(5, 7, 3, bidirectional=True).requires_grad_(False), torch.randn(4, 3, 5)
    ours.get_parameter(trained).requires_grad_()
    gradients = [
        torch.autograd.grad(floats(layer(x))[used].sum(), layer.get_parameter(trained))
        for layer in (ours, fastpose.revert(copy.deepcopy(ours)))
    ]
    assert_same(*gradients)


@pytest.mark.parametrize("batch", [3, 4000])
def test_outputs_may_be_overwritten(native, batch):
    layer, x = fastpose.nn.GRU(5, 7), torch.randn(4, batch, 5)
    in_place, apart = results(lambda x: layer(x)[0].relu_(), x), results(lambda x: layer(x)[0].relu(), x)
    assert_same(in_place, apart, rtol=0, atol=0)


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_second_derivatives(native, cell):
    layer = make_layer(cell, 2, 2, 2, bidirectional=True).double()

    def twice_with_one_weight(x, weight):
        tied = {"weight_hh_l0": weight, "weight_hh_l1": weight}
        _, state = functional_call(layer, tied, x)
        return functional_call(layer, tied, (x, state))[0]

    inputs = (
        torch.randn(2, 1, 2).double().requires_grad_(),
        layer.weight_hh_l0.detach().clone().requires_grad_(),
    )
    y = twice_with_one_weight(*inputs).sum()
    assert_same(torch.autograd.grad(y, inputs, create_graph=True), torch.autograd.grad(y, inputs))
    assert torch.autograd.gradgradcheck(twice_with_one_weight, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "GRU"])
def test_second_derivatives_of_a_short_call(native, name):
    layer = getattr(fastpose.nn, name)(2, 3).double()

    def two_calls(x):
        first = layer(x)
        return tuple(floats(layer(x, first if "Cell" in name else first[1])))

    assert torch.autograd.gradgradcheck(
        two_calls, torch.randn(2, 2).double().requires_grad_(), fast_mode=True
    )


def test_vmap_and_per_sample_gradients():
    layer, xs = fastpose.nn.GRU(5, 7, 2), torch.randn(3, 4, 5)
    parameters = dict(layer.named_parameters())
    assert_same(vmap(lambda x: layer(x)[0])(xs), torch.stack([layer(x)[0] for x in xs]))
    batched = vmap(grad(lambda p, x: functional_call(layer, p, x)[0].square().sum()), (None, 0))(
        parameters, xs
    )
    for n, x in enumerate(xs):
        looped = torch.autograd.grad(layer(x)[0].square().sum(), list(parameters.values()))
        assert_same([gradient[n] for gradient in batched.values()], list(looped))


def test_vmap_over_lengths():
    layer, xs, lengths = fastpose.nn.GRU(5, 7), torch.randn(3, 4, 5), torch.tensor([4, 0, 2])
    mapped = vmap(lambda x, length: layer(x, lengths=length[None])[0])(xs, lengths)
    assert_same(mapped, layer(xs.transpose(0, 1), lengths=lengths)[0].transpose(0, 1))


def test_vectorised_jacobian_and_forward_mode():
    layer, x, tangent = fastpose.nn.LSTM(2, 3), torch.randn(3, 2), torch.randn(3, 2)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=v) for v in (False, True)
    ]
    assert_same(*jacobians)
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))[0]).tangent
    assert_same(derivative, (jacobians[0] * tangent).sum((2, 3)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{"num_layers": 2, "dropout": 0.5}, {}])
def test_activation_checkpointing(native, reentrant, options):
    layer, x = fastpose.nn.LSTM(5, 7, **options), torch.randn(4, 3, 5, requires_grad=True)
    gradients = []
    for call in (lambda f, x: checkpoint(f, x, use_reentrant=reentrant), lambda f, x: f(x)):
        torch.manual_seed(0)
        call(lambda x: layer(x)[0], x).square().sum().backward()
        gradients.append([x.grad, *(parameter.grad for parameter in layer.parameters())])
        x.grad = None
        layer.zero_grad()
    assert_same(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_dtype_asked_for(native, cell, dtype):
    layer, x = make_layer(cell, 70, 67, 2), torch.randn(9, 5, 70)
    with torch.autocast("cpu", dtype):
        ours = results(layer, x)
        assert layer(x.to(dtype))[0].dtype == dtype
    assert (ours[0].dtype, ours[1].dtype, ours[-1].dtype) == (dtype, dtype, torch.float32)
    stock = results(fastpose.revert(copy.deepcopy(layer)).to(dtype), x, dtype=dtype)
    for tensors in zip(ours, stock, results(layer.double(), x, dtype=torch.float64), strict=True):
        assert_as_accurate(*tensors)


def test_grad_scaler_skips_an_overflow_then_steps(native):
    layer = fastpose.nn.LSTM(5, 7)
    optimiser, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**16)
    start, moved = layer.weight_hh_l0.detach().clone(), []
    for _ in range(2):
        with torch.autocast("cpu", torch.float16):
            loss = layer(torch.randn(4, 3, 5))[0].float().sum()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        moved.append(not torch.equal(layer.weight_hh_l0, start))
    assert moved == [False, True]
    assert layer.weight_hh_l0.isfinite().all()


def test_calls_from_several_threads():
    layer, xs = fastpose.nn.LSTM(40, 64, 2, bidirectional=True), torch.randn(12, 20, 6, 40)
    frozen = fastpose.freeze(layer)

    def work(x):
        with fastpose.backend("native"):
            return frozen(x), torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, xs)), [work(x) for x in xs], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_forked_after_a_kernel_has_run(native):
    layer, xs = fastpose.nn.LSTM(40, 64, bidirectional=True).requires_grad_(False), torch.randn(3, 50, 16, 40)
    expected = [layer(x)[0] for x in xs]
    loader = DataLoader(
        xs, None, num_workers=2, collate_fn=lambda x: layer(x)[0], multiprocessing_context="fork", timeout=120
    )
    assert_same(list(loader), expected)


DISTRIBUTED = """
import copy, torch, fastpose
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
layer, xs = fastpose.nn.LSTM(5, 7, 2, peephole=True), torch.randn(2, 4, 3, 5)
alone, shared = copy.deepcopy(layer), torch.nn.parallel.DistributedDataParallel(layer)
with fastpose.backend("native"):
    for _ in range(2):
        shared(xs[torch.distributed.get_rank()])[0].mean().backward()
        alone(torch.cat(list(xs), 1))[0].mean().backward()
for ours, expected in zip(layer.parameters(), alone.parameters()):
    torch.testing.assert_close(ours.grad, expected.grad)
print("agreed")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel(pytestconfig):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "--no-python", sys.executable, "-c", DISTRIBUTED]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout.count("agreed")) == (0, 2), run.stderr


def test_offsets_past_2_to_the_31(native):
    """Saved activations of 2**31 numbers and more. The last entry must get what it gets alone."""
    steps, batch, hidden = 1024, 32800, 16
    assert steps * batch * 4 * hidden >= 2**31
    if not os.environ.get("FASTPOSE_LARGE_TESTS"):
        pytest.skip("takes 17 GB: set FASTPOSE_LARGE_TESTS=1")
    layer, x = fastpose.nn.LSTM(1, hidden).requires_grad_(False), torch.randn(steps, batch, 1)

    def last_entry(x):
        y, (h, _) = layer(x.requires_grad_())
        y = y[:, -1].clone()
        return y, torch.autograd.grad(h.sum(), x)[0][:, -1]

    assert_same(last_entry(x), last_entry(x[:, -1:].detach()))
