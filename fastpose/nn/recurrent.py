"""torch.nn's LSTM, GRU and RNN, with the same arguments, parameters and state_dict, on the native scan."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn.utils.rnn import PackedSequence

from fastpose.nn.scan_layer import ScanLayer
from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.checks import autocast_dtype, require_tensor
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.sequences import Lengths

Sequences = Tensor | PackedSequence


def _name_table(layers: int, directions: int, lstm: bool, bias: bool, projected: bool, peephole: bool) -> Any:
    """The states' names, then per layer and direction the attribute for each field of `Weights`, or ""."""
    stems = (
        "weight_ih",
        "weight_hh",
        "bias_ih" * bias,
        "bias_hh" * bias,
        "weight_hr" * projected,
        "weight_ch" * peephole,
    )
    suffixes = [f"_l{layer}{end}" for layer in range(layers) for end in ("", "_reverse")[:directions]]
    return ("hx[0]", "hx[1]") if lstm else ("hx",), *[
        tuple(stem and stem + end for stem in stems) for end in suffixes
    ]


_cached_name_table = cache(_name_table)


class _Recurrent(ScanLayer, nn.RNNBase):
    peephole = False

    def _names(self) -> Any:
        # Dynamo warns about every cache that it traces through.
        table = _name_table if torch.compiler.is_compiling() else _cached_name_table
        shape = self.num_layers, 1 + bool(self.bidirectional), self.mode == "LSTM"
        return table(*shape, bool(self.bias), self.proj_size > 0, self.peephole)

    def _describe(self) -> Network:
        names = self._names()
        sizes = (
            self.input_size,
            self.hidden_size,
            self.proj_size or self.hidden_size,
            1 + bool(self.bidirectional),
        )
        return Network(self.mode.lower(), *sizes, self._weights(names), names, self.batch_first)

    def _network_for(self, input: Sequences) -> Network:
        network = self._network()
        data = input.data if isinstance(input, PackedSequence) else input
        require_tensor(data, "input")
        dtype = network.weights[0].ih.dtype  # type: ignore[union-attr]
        if data.dtype != dtype and autocast_dtype(data) is None:
            raise ValueError(
                f"input has dtype {data.dtype}, but the layer has {dtype}: convert one with .to()"
            )
        return network

    def _freeze(self) -> None:
        super()._freeze()
        self.dropout = 0.0
        self._init_flat_weights()

    def flatten_parameters(self) -> None:
        """As in torch, but a frozen layer's weights move only once: a CUDA graph must not record the move."""
        weights = [weight for weight in self._flat_weights if weight is not None]
        if self._kept is None or len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
            super().flatten_parameters()

    def forward(
        self,
        input: Sequences,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Sequences | None = None,
    ) -> Any:
        """As in torch, with two additions.

        lengths: (batch,) integers on any device. Later steps output zeros and leave the state alone.
        reset: booleans laid out like the input without its last axis. A flag starts a segment from a zero state.
        """
        return self._run(input, hx, lengths, reset, False)

    def _run(
        self, input: Sequences, hx: Any, lengths: Lengths | None, reset: Sequences | None, cells: bool
    ) -> Any:
        dropout = self.dropout if self.training else 0.0
        if not torch.compiler.is_compiling() and get_eval_frame_callback() is not None:
            # Dynamo has refused this layer, as it does torch's. It must not compile the pieces one by one.
            return _run_uncompiled()(self, input, hx, lengths, reset, cells)
        # A list of lengths would have to be copied to the GPU, which a graph cannot do.
        if self._replays is not None and self._may_replay(input) and not isinstance(lengths, list | tuple):
            replayed = self._replays.call(self, self._run, input, hx, lengths, reset, cells)
            if replayed is not None:
                return replayed
        return interface.run_sequence(self._network_for(input), input, hx, lengths, reset, dropout, cells)

    def _explain(self, input: Sequences) -> str:
        return interface.explain(self._network_for(input), input)


@cache
def _run_uncompiled() -> Any:
    return torch.compiler.disable(_Recurrent._run)  # on demand, since it imports all of Dynamo


class LSTM(_Recurrent, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM`. With `peephole=True` it gains `weight_ch_l{k}[_reverse]`, (3, H), for the gates i, f, o."""

    def __init__(self, *args: Any, peephole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not peephole:
            return
        self.peephole = True
        bound = self.hidden_size**-0.5
        for *_, name in self._names()[1:]:
            weight = self.get_parameter("weight_hh_l0").new_empty(3, self.hidden_size)
            self.register_parameter(name, nn.Parameter(weight.uniform_(-bound, bound)))

    def forward(  # type: ignore[override]
        self,
        input: Sequences,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Sequences | None = None,
        return_cells: bool = False,
    ) -> Any:
        """As in torch, with three additions.

        lengths: (batch,) integers on any device. Later steps output zeros and leave the state alone.
        reset: booleans laid out like the input without its last axis. A flag starts a segment from a zero state.
        return_cells: append the last layer's cell state at every step, laid out like the output.
        """
        return self._run(input, hx, lengths, reset, return_cells)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", peephole=True" * self.peephole


class GRU(_Recurrent, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, whose call also takes `lengths` and `reset`."""


class RNN(_Recurrent, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, whose call also takes `lengths` and `reset`."""
