"""Inference-only copies of layers, which may keep packed weights, spectra and graphs."""

import copy
import math
from operator import is_
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastpose.nn.frozen import Freezable
from fastpose.nn.replay import Replays
from fastpose.nn.spatial import SpatialModel
from fastpose.nn.swap import Model, convert

REPLAYS = ("layers", "model", "never")
# A graph saves a layer some tens of microseconds of launching. Copying more numbers in and out would cost as much.
_LAYER_DEVICES, _LAYER_NUMBERS = ("cuda",), 1 << 21


def _detached_copy(model: Model) -> Model:
    # Pruning and weight norm leave computed weights on a module, which deepcopy refuses.
    computed = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in (*vars(module).values(), *getattr(module, "_flat_weights", ()))
        if isinstance(tensor, Tensor) and not tensor.is_leaf
    }
    return copy.deepcopy(model, computed)


def _settle_weights(module: nn.Module) -> None:
    """Turns the weights that the module computes with into buffers, which no optimiser will change."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook.remove(module)
            del module._forward_pre_hooks[key]
    weights = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for name in weights:
        delattr(module, name)
    if parametrize.is_parametrized(module):
        # remove_parametrizations would strip the generated class, which the original model still uses.
        weights |= {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    for name, weight in weights.items():
        module.register_buffer(name, weight.detach())


class Replayed(Freezable):
    """A frozen `model` whose whole call is one replay."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model
        self._freeze()
        self._replays = Replays(("cpu", "cuda"), math.inf)
        self._layers = [module for module in model.modules() if isinstance(module, Freezable)]
        self._packings: list[Any] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.model(*args, **kwargs)
        packings = [layer._kept for layer in self._layers]
        if len(packings) != len(self._packings) or not all(map(is_, packings, self._packings)):
            self._packings = packings  # Some layer was given other weights, behind this module's back.
            self._forget()
        assert self._replays is not None
        replayed = self._replays.call(self.model, self.model, *args, **kwargs)
        return self.model(*args, **kwargs) if replayed is None else replayed


@overload
def freeze(layer: Model, *, replay: Literal["layers", "never"] = "layers") -> Model: ...
@overload
def freeze(layer: nn.Module, *, replay: Literal["model"]) -> Replayed: ...
def freeze(layer: nn.Module, *, replay: str = "layers") -> nn.Module:
    """An inference-only copy of a layer, or of any model that contains layers, called the same way.

    Its layers, torch's recurrent ones included, pack their weights or transform their priors once instead of on every
    call. Later changes to the original do not reach it. To change the copy's weights, use `load_state_dict` or `to`.

    `replay` says which calls are recorded once a shape recurs. "layers": on a GPU, those of each recurrent stack and
    SpatialModel, as CUDA graphs. "model": the whole call, on the CPU too; it must be a pure function of its
    arguments that never branches on a tensor's values. "never": none.
    """
    if not isinstance(layer, nn.Module):
        raise TypeError(f"layer must be a torch.nn.Module, got {type(layer).__name__}")
    if replay not in REPLAYS:
        raise ValueError(f"replay must be one of {', '.join(map(repr, REPLAYS))}, got {replay!r}")
    with torch.inference_mode(False), torch.no_grad():
        frozen = convert(_detached_copy(layer)).eval().requires_grad_(False)
        for module in list(frozen.modules()):
            if isinstance(module, Freezable) and not isinstance(module, Replayed):
                _settle_weights(module)
                module._freeze()
                module._replays = None
                if replay == "layers" and isinstance(module, nn.RNNBase | SpatialModel):
                    module._replays = Replays(_LAYER_DEVICES, _LAYER_NUMBERS)
    return Replayed(frozen).eval() if replay == "model" else frozen
