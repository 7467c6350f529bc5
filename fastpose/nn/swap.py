"""Swaps torch's recurrent layers for ours and back, in place."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fastpose.nn.cells import GRUCell, LSTMCell, RNNCell
from fastpose.nn.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    getattr(nn, ours.__name__): ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
_TORCH = {ours: stock for stock, ours in _OURS.items()}


def _swap(model: nn.Module, replacements: dict[type, type]) -> None:
    # Only the class changes, so parameters, hooks and every reference to the module stay valid.
    for module in model.modules():
        if new := replacements.get(parametrize.type_before_parametrizations(module)):
            if parametrize.is_parametrized(module):
                generated = type(module)
                new = type(generated.__name__, (new,), dict(vars(generated)))
            module.__class__ = new


def convert(model: Model) -> Model:
    """Put every torch LSTM, GRU, RNN and cell in `model`, or `model` itself, on our kernels. Subclasses stay."""
    _swap(model, _OURS)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`. Layers with peepholes have no counterpart, so they raise and nothing changes."""
    for name, module in model.named_modules():
        if parametrize.type_before_parametrizations(module) is LSTM and module.peephole:
            raise ValueError(f"cannot revert {name or 'the layer'}: torch.nn.LSTM has no peepholes")
    _swap(model, _TORCH)
    return model
