"""Layers on the native kernels."""

from torch.nn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]
