"""The shapes that the tests share, and comparisons with float64."""

from typing import NamedTuple

import torch

import fastpose
from fastpose.functional import spatial_messages
from fastpose.ops.spatial.gpu_plan import Tuning
from tests.spatial.definition import results


class Case(NamedTuple):
    size: tuple[int, int]
    kernel: tuple[int, int]
    tuning: Tuning = Tuning()


PAPER = Case((60, 90), (128, 128))
SMALL = Case((13, 17), (28, 40))  # cropped on all four sides
TILED = Case((23, 42), (9, 6), Tuning(tile_bytes=2048, largest_radix=4))  # three stages, and ragged tiles
DIRECT = Case((13, 17), (5, 4))


def results_on(device, inputs, **options):
    return [x.cpu() for x in results(spatial_messages, [x.to(device) for x in inputs], **options)]


def exact_results(inputs):
    with fastpose.backend("reference"):
        return results(spatial_messages, inputs, torch.float64)


def assert_close(ours, exact, tolerance):
    for name, value, expected in zip(("out", "heatmaps", "weight", "bias"), ours, exact, strict=True):
        assert (value - expected).abs().max() <= tolerance * max(1, expected.abs().max()), name
