"""What the recurrent layers and the cells share: reading their weights, live or frozen."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from fastpose.nn.frozen import Freezable
from fastpose.ops.recurrent import interface
from fastpose.ops.recurrent.interface import Network
from fastpose.ops.recurrent.scan import Weights


class ScanLayer(Freezable):
    def _describe(self) -> Network:
        raise NotImplementedError

    def _weights(self, names: Sequence[Sequence[str]]) -> list[Weights]:
        """The weights as they are now. Pruning and parametrizations move them out of the quick dictionary."""
        stored = self._parameters
        return [
            Weights(
                *[(stored[name] if name in stored else getattr(self, name)) if name else None for name in row]
            )
            for row in names[1:]
        ]

    def _network(self) -> Network:
        kept = self._kept
        if kept is None or torch.compiler.is_compiling():
            return self._describe()
        if Network not in kept:
            kept[Network] = interface.frozen(self._describe())
        return kept[Network]

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call our kernels, so it gets torch's layer on the same parameters."""
        from fastpose.nn.swap import revert

        return revert(copy.copy(self))
