"""The kernels as functions."""

from fastpose.ops.conv_pool.interface import conv_relu_pool
from fastpose.ops.heatmaps.decode import decode_heatmaps
from fastpose.ops.heatmaps.targets import heatmap_loss, heatmap_targets, spatial_softmax
from fastpose.ops.recurrent.functional import lstm_cell, lstm_scan
from fastpose.ops.spatial.interface import spatial_messages

__all__ = [
    "conv_relu_pool",
    "decode_heatmaps",
    "heatmap_loss",
    "heatmap_targets",
    "lstm_cell",
    "lstm_scan",
    "spatial_messages",
    "spatial_softmax",
]
