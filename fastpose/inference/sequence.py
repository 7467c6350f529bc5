"""Running a model along a recording of any length, in constant memory."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from fastpose.models.depth import DepthModel
from fastpose.models.heads import Estimate

FRAMES_AT_ONCE = 32


def frame_features(model: DepthModel, crops: Tensor) -> Tensor:
    """`model.features` of any number of crops, in pieces whose activations stay in cache."""
    return torch.cat([model.features(piece) for piece in crops.split(FRAMES_AT_ONCE)])


def estimates(model: DepthModel, features: Iterable[Tensor], window: int) -> Iterator[Estimate]:
    """Consecutive (n, F) pieces of one recording to consecutive estimates, (1, m, ...) each.

    The result does not depend on how the recording is cut into pieces.
    """
    if model.bidirectional:
        yield from _overlapped(model, _blocks(features, max(1, window // 2)))
        return
    state = None
    for piece in features:
        estimate, state = model.estimate(piece[None], state)
        yield estimate


def _blocks(pieces: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    rest = None
    for piece in pieces:
        *blocks, rest = (piece if rest is None else torch.cat([rest, piece])).split(size)
        yield from blocks
    if rest is not None:
        yield rest


def _overlapped(model: DepthModel, blocks: Iterable[Tensor]) -> Iterator[Estimate]:
    """Two runs of abutting windows, as in training, half a window apart. Each carries its own forward state.

    Every frame is in one window of each run. Fading from one to the other hides the windows' ends, where the backward
    direction has seen nothing yet.
    """
    states: list[Tensor | None] = [None, None]
    previous, earlier = None, Estimate(torch.empty(0), None)
    for index, block in enumerate(chain(blocks, [None])):
        halves = [half for half in (previous, block) if half is not None]
        if not halves:
            return
        estimate, states[index % 2] = model.estimate(torch.cat(halves)[None], states[index % 2])
        shared = 0 if previous is None else len(previous)
        if shared:
            fade = (torch.arange(shared, device=halves[0].device)[:, None] + 0.5) / shared
            offsets = earlier.offsets.lerp(estimate.offsets[:, :shared], fade[..., None])
            spread = earlier.spread
            if spread is not None and estimate.spread is not None:
                spread = spread.lerp(estimate.spread[:, :shared], fade)
            yield Estimate(offsets, spread)
        spread = None if estimate.spread is None else estimate.spread[:, shared:]
        previous, earlier = block, Estimate(estimate.offsets[:, shared:], spread)
