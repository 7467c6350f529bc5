"""The Triton kernels: implicit matrix products over channels-last tensors.

A patch is the KH * KW * CHANNELS inputs under one unpooled output, and a tap is a place within it. Sizes that change
from call to call are not specialised on, so that the variant which the self-check passed is the one that runs.
"""

import triton
import triton.language as tl

from fastpose.ops.conv_pool import plan

INACTIVE = tl.constexpr(plan.INACTIVE)
_SIZES = ["pixels", "height", "width", "pooled_height", "pooled_width"]


@triton.jit
def _operand(x, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    x = x.to(DTYPE)
    if PRECISION == "tf32":
        # Tensor cores cut off the low bits, which would shrink every sum. cuDNN rounds.
        rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _place(pixel, height, width):
    row = pixel // width
    return (row // height).to(tl.int64), row % height, pixel % width


@triton.jit
def _patches(input, image, y, x, present, tap, height, width, CHANNELS, KH, KW, PAD_Y, PAD_X):
    """(pixels, taps) for the unpooled outputs at (y, x). Padding, absent pixels and spare taps are zero."""
    dy, dx = tap // (KW * CHANNELS) - PAD_Y, tap // CHANNELS % KW - PAD_X
    mask = present[:, None] & (tap < KH * KW * CHANNELS)[None, :]
    if PAD_Y > 0 or PAD_X > 0:
        row, column = y[:, None] + dy[None, :], x[:, None] + dx[None, :]
        mask = mask & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    corner = input + ((image * height + y) * width + x) * CHANNELS
    return tl.load(corner[:, None] + ((dy * width + dx) * CHANNELS + tap % CHANNELS)[None, :], mask, 0.0)


@triton.jit
def _contest(best, winner, value, element):
    # Torch's rule: the first of equals wins, and NaN beats all.
    wins = (value > best) | (value != value)
    return tl.where(wins, value, best), tl.where(wins, element, winner)


@triton.jit(do_not_specialize=[*_SIZES, "drop_below"])
def forward(
    input, weight, bias, seed, out, winners, drop_below, scale,
    pixels, height, width, pooled_height, pooled_width,
    CHANNELS: tl.constexpr, FILTERS: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    PAD_Y: tl.constexpr, PAD_X: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_FILTERS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
):  # fmt: skip
    """A program makes a block of pooled pixels by filters, one element of their windows after another."""
    TAPS: tl.constexpr = KH * KW * CHANNELS
    DTYPE: tl.constexpr = out.dtype.element_ty
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    filter = tl.program_id(1) * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)
    image, y, x = _place(pixel, pooled_height, pooled_width)

    best = tl.full((BLOCK_PIXELS, BLOCK_FILTERS), float("-inf"), tl.float32)
    winner = tl.zeros((BLOCK_PIXELS, BLOCK_FILTERS), tl.int32)
    for element in range(4):
        total = tl.zeros((BLOCK_PIXELS, BLOCK_FILTERS), tl.float32)
        for first in range(0, TAPS, BLOCK_TAPS):
            tap = first + tl.arange(0, BLOCK_TAPS)
            patches = _patches(
                input, image, 2 * y + element // 2, 2 * x + element % 2, pixel < pixels, tap,
                height, width, CHANNELS, KH, KW, PAD_Y, PAD_X,
            )  # fmt: skip
            known = (tap < TAPS)[:, None] & (filter < FILTERS)[None, :]
            filters = tl.load(weight + filter[None, :] * TAPS + tap[:, None], known, 0.0)
            left, right = _operand(patches, DTYPE, PRECISION), _operand(filters, DTYPE, PRECISION)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        best, winner = _contest(best, winner, total, element)

    if bias is not None:
        best += tl.load(bias + filter, filter < FILTERS, 0.0).to(tl.float32)[None, :]
    winner, best = tl.where(best <= 0, INACTIVE, winner), tl.where(best <= 0, 0.0, best)
    if seed is not None:
        # One Philox draw for each pixel, and a short hash for each of its filters.
        bits = (
            tl.randint(tl.load(seed), pixel).to(tl.uint32)[:, None]
            + filter.to(tl.uint32)[None, :] * 0x9E3779B9
        )
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        dropped = (bits >> 8).to(tl.int32) < drop_below
        winner, best = tl.where(dropped, INACTIVE, winner), best * tl.where(dropped, 0.0, scale)
    at = pixel.to(tl.int64)[:, None] * FILTERS + filter[None, :]
    inside = (pixel < pixels)[:, None] & (filter < FILTERS)[None, :]
    tl.store(out + at, best.to(DTYPE), inside)
    if winners is not None:
        tl.store(winners + at, winner.to(tl.uint8), inside)


@triton.jit(do_not_specialize=_SIZES)
def weight_gradient(
    input, dout, winners, sums, scale,
    pixels, height, width, pooled_height, pooled_width,
    CHANNELS: tl.constexpr, FILTERS: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    PAD_Y: tl.constexpr, PAD_X: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_FILTERS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
):  # fmt: skip
    """`sums` is (shares, FILTERS, taps + 1), each share from its own pixels. The bias is a last tap that sees 1."""
    TAPS: tl.constexpr = KH * KW * CHANNELS
    DTYPE: tl.constexpr = dout.dtype.element_ty
    share = tl.program_id(0)
    filter = tl.program_id(1) * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)
    tap = tl.program_id(2) * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)

    total = tl.zeros((BLOCK_FILTERS, BLOCK_TAPS), tl.float32)
    for first in range(share * BLOCK_PIXELS, pixels, tl.num_programs(0) * BLOCK_PIXELS):
        pixel = first + tl.arange(0, BLOCK_PIXELS)
        image, y, x = _place(pixel, pooled_height, pooled_width)
        at = pixel.to(tl.int64)[None, :] * FILTERS + filter[:, None]
        inside = (pixel < pixels)[None, :] & (filter < FILTERS)[:, None]
        gradient = _operand(tl.load(dout + at, inside, 0.0), DTYPE, PRECISION)
        winner = tl.load(winners + at, inside, INACTIVE)
        for element in range(4):
            patches = _patches(
                input, image, 2 * y + element // 2, 2 * x + element % 2, pixel < pixels, tap,
                height, width, CHANNELS, KH, KW, PAD_Y, PAD_X,
            )  # fmt: skip
            right = _operand(tl.where((tap == TAPS)[None, :], 1.0, patches), DTYPE, PRECISION)
            left = tl.where(winner == element, gradient, 0.0).to(DTYPE)
            total = tl.dot(left, right, total, input_precision=PRECISION)
    at = (share.to(tl.int64) * FILTERS + filter[:, None]) * (TAPS + 1) + tap[None, :]
    tl.store(sums + at, total * scale, (filter < FILTERS)[:, None] & (tap <= TAPS)[None, :])


@triton.jit(do_not_specialize=_SIZES)
def input_gradient(
    weight, dout, winners, dinput, scale,
    pixels, height, width, pooled_height, pooled_width,
    CHANNELS: tl.constexpr, FILTERS: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    PAD_Y: tl.constexpr, PAD_X: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_FILTERS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program gathers a block of input pixels by channels, unpooling the gradient as it loads it."""
    DTYPE: tl.constexpr = dout.dtype.element_ty
    FILTER_BLOCKS: tl.constexpr = (FILTERS + BLOCK_FILTERS - 1) // BLOCK_FILTERS
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    image, y, x = _place(pixel, height, width)

    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for step in range(KH * KW * FILTER_BLOCKS):
        offset, filter = (
            step // FILTER_BLOCKS,
            step % FILTER_BLOCKS * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS),
        )
        row, column = y + PAD_Y - offset // KW, x + PAD_X - offset % KW
        pooled = (
            (pixel < pixels)
            & (row >= 0)
            & (row < 2 * pooled_height)
            & (column >= 0)
            & (column < 2 * pooled_width)
        )
        window = (image * pooled_height + (row >> 1)) * pooled_width + (column >> 1)
        at, inside = (
            window[:, None] * FILTERS + filter[None, :],
            pooled[:, None] & (filter < FILTERS)[None, :],
        )
        won = tl.load(winners + at, inside, INACTIVE) == (2 * (row & 1) + (column & 1))[:, None]
        gradient = tl.where(won, tl.load(dout + at, inside, 0.0), 0.0)
        known = (filter < FILTERS)[:, None] & (channel < CHANNELS)[None, :]
        filters = tl.load(
            weight + (filter[:, None] * (KH * KW) + offset) * CHANNELS + channel[None, :], known, 0.0
        )
        left, right = _operand(gradient, DTYPE, PRECISION), _operand(filters, DTYPE, PRECISION)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    at = pixel.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
    inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    tl.store(dinput + at, (total * scale).to(dinput.dtype.element_ty), inside)
