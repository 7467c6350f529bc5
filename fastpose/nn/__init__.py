"""Layers on the native kernels."""

from fastpose.nn.cells import GRUCell, LSTMCell, RNNCell
from fastpose.nn.conv_pool import ConvReluPool
from fastpose.nn.dense import Linear
from fastpose.nn.recurrent import GRU, LSTM, RNN
from fastpose.nn.spatial import SpatialModel

__all__ = ["GRU", "LSTM", "RNN", "ConvReluPool", "GRUCell", "LSTMCell", "Linear", "RNNCell", "SpatialModel"]
