"""Layers on the native kernels."""

from torch.nn import GRU, LSTM, RNN

from fastpose.nn.conv_pool import ConvReluPool
from fastpose.nn.spatial import SpatialModel

__all__ = ["GRU", "LSTM", "RNN", "ConvReluPool", "SpatialModel"]
