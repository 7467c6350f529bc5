"""torch.nn's single-step cells, each one step of the native scan."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpose.nn.scan_layer import ScanLayer
from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.scan import GATES
from fastpose.runtime import backend

_LEAST_TRAINED_PRODUCTS = 1_500_000  # where the kernel has won back the 30 us of that node
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "", ""


class _Cell(ScanLayer, nn.RNNCellBase):
    def _cell(self) -> str:
        raise NotImplementedError

    def _describe(self) -> Network:
        cell = self._cell()
        names = ("hx[0]", "hx[1]") if cell == "lstm" else ("hx",), _WEIGHTS
        return Network(
            cell, self.input_size, self.hidden_size, self.hidden_size, 1, self._weights(names), names
        )

    def _is_tiny_training(self, input: Any) -> bool:
        if (
            torch.compiler.is_compiling()
            or not torch.is_grad_enabled()
            or self._kept
            or backend.current() != "auto"
        ):
            return False
        if (
            type(input) is not Tensor
            or not input.is_cpu
            or input.dtype.itemsize < 4
            or torch.is_autocast_enabled("cpu")
        ):
            return False
        per_entry = GATES[self._cell()] * self.hidden_size * (self.input_size + self.hidden_size)
        return input.numel() * per_entry < _LEAST_TRAINED_PRODUCTS * self.input_size

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if self._is_tiny_training(input):
            return super().forward(input, hx)
        return interface.run_step(self._network(), input, hx)

    def _explain(self, input: Tensor) -> str:
        if self._is_tiny_training(input):
            return "torch: to train a step this small, its ops cost less than a Python autograd node"
        return interface.explain(self._network(), input, single_step=True)


class LSTMCell(_Cell, nn.LSTMCell):  # type: ignore[misc]
    """`torch.nn.LSTMCell`."""

    def _cell(self) -> str:
        return "lstm"


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell`."""

    def _cell(self) -> str:
        return "gru"


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell`."""

    def _cell(self) -> str:
        if (cell := f"rnn_{self.nonlinearity}") not in GATES:
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return cell
