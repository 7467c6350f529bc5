"""The CPU's counterpart of a CUDA graph: one call's torch ops and native launches, kept with all their buffers.

Playing it skips the checks, planning and allocation around the kernels, which are a third of a streamed frame.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpose.runtime import cpu

_aten = torch.ops.aten


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _reads_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether Python gets to see the data through the op's result, or through that result's shape."""
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _writing_to(result: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """An op that allocates its result, as a step that fills `result` again."""
    if op in (_aten._to_copy.default, _aten.clone.default):
        return partial(result.copy_, args[0])
    with suppress(AttributeError, TypeError, RuntimeError):  # Not every op has an `out`.
        step = partial(getattr(torch, op.overloadpacket.__name__), *args, **kwargs, out=result)
        step()
        return step
    if isinstance(result, Tensor):
        return lambda: result.copy_(op(*args, **kwargs))
    targets = _tensors(result)
    return lambda: torch._foreach_copy_(targets, _tensors(op(*args, **kwargs)))


class ValuesUnread(TorchDispatchMode):
    """Raises at an op that no recording could repeat, because Python would see its data."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op would spend a second on importing it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _reads_values(op, args):
            raise RuntimeError(f"what it does depends on the values of its tensors, through {op}")
        return op(*args, **(kwargs or {}))


class Tape(ValuesUnread):
    """`record` runs a function and notes its work. `play` does that work again, from and to the same memory."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.held: list[Any] = []  # Launches know their tensors by address alone.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        # Aliases, since a later op may change these tensors' shapes in place.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        self.held.append((args, outputs))
        if torch.Tag.inplace_view in op.tags or "empty" in op.overloadpacket.__name__.split("_"):
            return result
        read = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        if op._schema.is_mutable:
            self.steps.append(partial(op, *args, **kwargs))
        elif any(tensor.untyped_storage().data_ptr() not in read for tensor in _tensors(outputs)):
            self.steps.append(_writing_to(outputs, op, args, kwargs))
        return result

    def record(self, function: Callable[[], Any]) -> Any:
        with self, cpu.noting(self.steps, self.held):
            return function()

    def play(self) -> bool:
        """False if a kernel gave up, as the convolution does on infinities. The results are then of no use."""
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            for step in self.steps:
                if step() is False:
                    return False
        return True
