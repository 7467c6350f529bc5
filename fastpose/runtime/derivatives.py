"""What every backward pass needs: a check of its saved tensors, and the reference where no kernel can serve."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpose.runtime.backend import has_memory, transform_refusal


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def signature(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def check_unchanged(saved: Sequence[Tensor | None], before: list[Any]) -> None:
    """Assigning to `.data`, as `layer.double()` does, changes a saved tensor without autograd's knowledge."""
    if signature(saved) != before:
        raise RuntimeError("the input or a weight changed shape, dtype or device after the forward pass")


def needs_reference(cotangents: Sequence[Tensor | None]) -> bool:
    """Inside a Function's backward: whether that pass is itself being differentiated or batched."""
    return (
        torch.is_grad_enabled()
        or transform_refusal() is not None
        or not all(cotangent is None or has_memory(cotangent) for cotangent in cotangents)
    )


def reference_gradients(
    reference: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate `reference(*inputs)`, which returns one output per cotangent, for the `needed` inputs."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases keep apart inputs that are one tensor, or of which one was computed from another.
        aliases = [
            x.view_as(x) if x is not None and need else x for x, need in zip(inputs, needed, strict=True)
        ]
        pairs = [
            (output, cotangent)
            for output, cotangent in zip(reference(*aliases), cotangents, strict=True)
            if output is not None and output.requires_grad and cotangent is not None
        ]
    gradients = iter(
        torch.autograd.grad(
            [output for output, _ in pairs],
            [x for x, need in zip(aliases, needed, strict=True) if x is not None and need],
            [cotangent for _, cotangent in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(gradients) if need else None for need in needed]
