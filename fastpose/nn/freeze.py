"""Inference-only copies of layers, which may keep packed weights and spectra."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastpose.nn.swap import Model, convert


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


def freeze(layer: Model) -> Model:
    """An inference-only copy of a layer, or of any model that contains layers, called the same way.

    Its recurrent layers, torch's included, pack their weights once instead of on every call. Later changes to the
    original do not reach it. To change the copy's own weights, use `load_state_dict` or `to`.
    """
    if not isinstance(layer, nn.Module):
        raise TypeError(f"layer must be a torch.nn.Module, got {type(layer).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        frozen = convert(_detached_copy(layer)).eval().requires_grad_(False)
        for module in list(frozen.modules()):
            if hasattr(module, "_freeze"):
                _settle_weights(module)
                module._freeze()  # type: ignore[operator]
    return frozen
