"""torch.nn's single-step cells, each one step of the native scan."""

from typing import Any

from torch import Tensor, nn

from fastpose.nn.scan_layer import ScanLayer
from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.scan import GATES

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
