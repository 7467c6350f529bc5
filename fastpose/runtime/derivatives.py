"""Gradients through the reference, for the backward passes that a kernel cannot serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastpose.runtime.backend import has_memory, transform_refusal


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
