"""torch.nn's single-step cells, each one step of the native scan."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpose.nn.scan_layer import ScanLayer
from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.scan import GATES
from fastpose.runtime import backend

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_NAMES, _PAIR_NAMES = (("hx",), _WEIGHTS), (("hx[0]", "hx[1]"), _WEIGHTS)
_FEW_WEIGHTS = 1 << 18


class _Cell(ScanLayer, nn.RNNCellBase):
    def _cell(self) -> str:
        raise NotImplementedError

    def _describe(self) -> Network:
        cell, hidden = self._cell(), self.hidden_size
        names = _PAIR_NAMES if cell == "lstm" else _NAMES
        return Network(cell, self.input_size, hidden, hidden, 1, self._weights(names), names)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return interface.run_step(self._network(), input, hx)

    def _explain(self, input: Tensor) -> str:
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

    def _stock_is_quicker(self, input: Tensor) -> bool:
        """Torch's four ops on one short row cost less than any autograd Function written in Python."""
        return (
            torch.is_grad_enabled()
            and type(input) is Tensor
            and not torch.compiler.is_compiling()
            and input.is_cpu
            and input.numel() == (inputs := self.input_size)
            and (hidden := self.hidden_size) * (inputs + hidden) <= _FEW_WEIGHTS
            and self._kept is None
            and backend.current() == "auto"
            and not torch._C._is_any_autocast_enabled()
        )

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if self._stock_is_quicker(input):
            return nn.RNNCell.forward(self, input, hx)
        return interface.run_step(self._network(), input, hx)

    def _explain(self, input: Tensor) -> str:
        kernel = super()._explain(input)
        return "torch: its own op trains one short row faster" if self._stock_is_quicker(input) else kernel
