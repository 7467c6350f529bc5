"""Compares conv_relu_pool and its gradients with stock torch layers."""

from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fastpose
from fastpose.functional import conv_relu_pool
from tests.tolerance import assert_as_accurate

NAMES = ("output", "dinput", "dweight", "dbias")


class Case(NamedTuple):
    batch: int
    channels: int
    size: tuple
    filters: int
    kernel: tuple
    padding: tuple = (0, 0)

    def tensors(self, device="cpu"):
        weight = torch.randn(self.filters, self.channels, *self.kernel)
        input = torch.randn(self.batch, self.channels, *self.size) + 0.5
        bias = torch.randn(self.filters) - 0.5
        return [tensor.to(device) for tensor in (input, weight / weight[0].numel() ** 0.5, bias)]


THESIS = [
    Case(2, 1, (120, 60), 64, (9, 9)),
    Case(2, 64, (56, 26), 128, (3, 3)),
    Case(3, 128, (27, 12), 128, (3, 3)),
]


def stock(input, weight, bias=None, *, padding=0):
    return F.max_pool2d(F.relu(F.conv2d(input, weight, bias, padding=padding)), 2)


def results(op, tensors, padding, cotangent, autocast=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.autocast(leaves[0].device.type, autocast, enabled=autocast is not None):
        out = op(*leaves, padding=padding)
    return out, *torch.autograd.grad(out, leaves, cotangent.to(out))


def clear_cotangent(tensors, padding, margin):
    """Random, but zero at the windows whose winner rounding could change, where the gradient jumps."""
    unpooled = F.conv2d(*(tensor.cpu().double() for tensor in tensors), padding=padding)
    windows = unpooled.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
    first, second = F.pad(windows, (0, 1)).topk(2).values.unbind(4)
    return torch.randn(first.shape).bfloat16().float() * (first - second > margin)


def assert_matches_torch(tensors, padding, autocast=None):
    single = autocast is None and tensors[0].dtype == torch.float32
    cotangent = clear_cotangent(tensors, padding, 1e-4 if single else 0.1)
    ours = results(conv_relu_pool, tensors, padding, cotangent, autocast)
    theirs = results(stock, tensors, padding, cotangent, autocast)
    exact = results(stock, [tensor.cpu().double() for tensor in tensors], padding, cotangent)
    assert ours[0].is_contiguous(memory_format=torch.channels_last)
    for name, *values in zip(NAMES, ours, theirs, exact, strict=False):
        assert values[0].dtype == values[1].dtype, name
        assert_as_accurate(*values, name)


def assert_dropout_is_fair_and_reaches_the_gradients(tensors):
    tensors[2] += 20
    cotangent = clear_cotangent(tensors, 0, 1e-4).to(tensors[0].device)
    dropping = partial(conv_relu_pool, dropout=0.25)
    torch.manual_seed(1)
    ours, other = results(dropping, tensors, 0, cotangent), dropping(*tensors)
    torch.manual_seed(1)
    assert torch.equal(dropping(*tensors), ours[0])

    kept = ours[0] != 0
    expected = results(lambda *x, padding: stock(*x) * kept / 0.75, tensors, 0, cotangent)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)
    spread = 2 / kept.numel() ** 0.5  # about four standard deviations
    assert abs(kept.float().mean() - 0.75) < spread
    for neighbour in (other != 0, *(kept.roll(1, axis) for axis in range(4))):
        assert abs((kept & neighbour).float().mean() - 0.75**2) < 1.5 * spread
    assert not conv_relu_pool(*tensors, dropout=1).any()


def assert_checkpointing_repeats_the_dropout(kernel, reentrant, device="cpu"):
    """A reentrant checkpoint runs first without autograd and then with it, which must not change the back end."""
    layer = fastpose.nn.ConvReluPool(2, 8, kernel, dropout=0.5, device=device)
    input = torch.randn(2, 2, 12, 12, device=device, requires_grad=True)
    with fastpose.backend("auto"):
        out = checkpoint(layer, input, use_reentrant=reentrant)
        out.sum().backward()
    assert torch.equal(layer.bias.grad, 2.0 * (out > 0).sum((0, 2, 3)))
