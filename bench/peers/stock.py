"""A model of ours rebuilt from stock torch layers."""

from typing import Any

import torch
from torch import Tensor, nn

import fastpose
from fastpose.nn.standardise import Standardise


class _Recurrent(nn.Module):
    """torch's layer with the same weights. It leaves out the peepholes, which could only slow it down."""

    def __init__(self, ours: nn.RNNBase) -> None:
        super().__init__()
        self.layer = getattr(nn, type(ours).__name__)(
            ours.input_size,
            ours.hidden_size,
            ours.num_layers,
            batch_first=ours.batch_first,
            dropout=ours.dropout,
            bidirectional=ours.bidirectional,
        )
        self.layer.load_state_dict(ours.state_dict(), strict=False)

    def forward(self, input: Tensor, hx: Any = None, lengths: None = None) -> Any:
        return self.layer(input, hx)


def _stage(ours: fastpose.nn.ConvReluPool) -> nn.Module:
    channels, inputs, rows, columns = ours.weight.shape
    convolution = nn.Conv2d(
        inputs, channels, (rows, columns), padding=ours.padding, bias=ours.bias is not None
    )
    convolution.load_state_dict(ours.state_dict())
    # ReLU commutes with the maximum, and after it has a quarter of the elements to visit.
    stage = nn.Sequential(convolution, nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(ours.dropout))
    return stage.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def rebuilt(model: nn.Module) -> nn.Module:
    """`model`, which is on the CPU in float32, with each of our layers replaced in place. Maps are channels-last."""
    if isinstance(model, fastpose.nn.ConvReluPool):
        return _stage(model)
    if isinstance(model, nn.RNNBase):
        return _Recurrent(model)
    if isinstance(model, fastpose.nn.Linear):
        model.__class__ = nn.Linear  # type: ignore[assignment]
    if isinstance(model, Standardise):
        model.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
    for name, child in model.named_children():
        setattr(model, name, rebuilt(child))
    return model
