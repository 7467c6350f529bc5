"""The vocabulary that the reference, the Function and the back ends share.

Sequences travel as matrices with one row per step and batch entry, time-major. With D directions, H hidden
units, G gates and P outputs per direction (`proj_size`, else H), a layer maps (rows, I) to (rows, D * P).
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_SAVED_PER_UNIT = {"lstm": 5, "gru": 4, "rnn_tanh": 1, "rnn_relu": 1}


def saved_width(cell: str, hidden: int, outputs: int, projects: bool) -> int:
    """How many numbers both back ends keep for the backward pass, per row and direction."""
    return (_SAVED_PER_UNIT[cell] + projects) * hidden + outputs


class Scan(NamedTuple):
    """What is common to every layer of one call.

    Step t of batch entry b is row `t * batch + b`, or, if packed, row `offsets[t] + b`. A packed batch also has
    `lengths`, in falling order, and no rows past them. In a padded batch, rows past `lengths` output zeros and
    their contents, NaN included, reach no result. All three tensors are contiguous and on the input's device.
    """

    cell: str  # a key of GATES
    hidden: int  # H
    outputs: int  # P
    directions: int  # D
    steps: int
    batch: int
    dtype: torch.dtype  # of the input and the results; under autocast, weights and states may have another
    lengths: Tensor | None = None  # (batch,) int64; kernels clamp it to [0, steps]
    offsets: Tensor | None = None  # (steps,) int64
    reset: Tensor | None = None  # (rows,) bool: a segment starts here, in both directions from a zero state
    lone: bool = False  # the one step of a Cell module, which on a GPU obeys another TF32 flag than a layer


class Weights(NamedTuple):
    """One direction of one layer, or its gradients."""

    ih: Tensor | None  # (G * H, I); None if the input is the projection already, (rows, D * G * H)
    hh: Tensor | None  # (G * H, P); None if that projection includes the recurrent term (a lone cell)
    bias_ih: Tensor | None = None  # (G * H,)
    bias_hh: Tensor | None = None  # (G * H,)
    hr: Tensor | None = None  # (P, H), LSTM only
    ch: Tensor | None = None  # (3, H) peepholes i, f, o; LSTM only


class FrozenWeights(list[Weights]):
    """A stack's checked, contiguous weights, which never change, so that a back end may keep what it derives."""

    def __init__(self, weights: Iterable[Weights]) -> None:
        super().__init__(weights)
        # Equal for stacks whose tensors differ only in their values.
        self.signature = repr([w if w is None else (w.shape, w.dtype, w.device) for w in chain(*self)])
        self.derived: dict[object, Any] = {}


class State(NamedTuple):
    """The states of the whole stack, or their gradients. Layer l owns entries l * D to (l + 1) * D."""

    h: Tensor | None  # (layers * D, batch, P)
    c: Tensor | None  # (layers * D, batch, H), LSTM only


class Stack(NamedTuple):
    """The tensors of one call."""

    x: Tensor  # (rows, I)
    initial: State
    weights: Sequence[Weights]  # layer by layer, forward direction first
    masks: Sequence[Tensor] = ()  # none, or the scaled dropout mask after each layer but the last

    def flatten(self) -> list[Tensor | None]:
        return [self.x, *self.initial, *chain.from_iterable(self.weights), *self.masks]

    @staticmethod
    def unflatten(tensors: Sequence[Any], entries: int) -> "Stack":
        """The inverse of `flatten`, for `entries` = layers * D."""
        size = len(Weights._fields)
        end = 3 + entries * size
        weights = [Weights(*tensors[start : start + size]) for start in range(3, end, size)]
        return Stack(tensors[0], State(tensors[1], tensors[2]), weights, tensors[end:])


class Outputs(NamedTuple):
    """The results of one call, or their gradients."""

    y: Tensor  # (rows, D * P)
    h: Tensor
    c: Tensor | None
    cells: Tensor | None  # (rows, D * H), of the last layer


Group = TypeVar("Group", Weights, State, Outputs)


def each(group: Group, change: Callable[[Tensor], Tensor]) -> Group:
    """The group with `change` applied to every tensor that it has."""
    changed: list[Any] = [None if tensor is None else change(tensor) for tensor in group]
    return type(group)(*changed)


class Kernels(Protocol):
    """A back end, which runs one layer at a time. Its tensors are checked, contiguous and not empty."""

    def refusal(self, scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
        """Why it cannot run this stack (`weights` holds every layer), or None."""

    def disadvantage(self, scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str | None:
        """Why torch's own op should be faster on a stack that it can run, or None."""

    def describe(self, scan: Scan, x: Tensor, weights: Sequence[Weights]) -> str:
        """The kernel that it would run for this stack, and why."""

    def saved_like(self, scan: Scan, x: Tensor, weights: Sequence[Weights]) -> tuple[Tensor, ...]:
        """Empty tensors like those that `forward` saves for one layer. Sizes may be symbolic, for torch.compile."""

    def forward(
        self,
        scan: Scan,
        layer: int,
        x: Tensor,
        weights: Sequence[Weights],
        initial: State,
        final: State,
        cells: Tensor | None,
        train: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return y and, if `train`, what `backward` needs (never y or `cells`: users may overwrite those).

        A missing `initial` state is zero. Fills this layer's part of `final`, and `cells` (rows, D * H) if given.
        """

    def backward(
        self,
        scan: Scan,
        layer: int,
        x: Tensor,
        weights: Sequence[Weights],
        initial: State,
        saved: Sequence[Tensor],
        dy: Tensor | None,
        dcells: Tensor | None,
        dfinal: State,
        dinitial: State,
        need_dx: bool,
        need_dweights: bool,
    ) -> tuple[Tensor | None, list[Weights]]:
        """Return dx and one gradient per direction (empty unless needed), leaving `saved` as it was.

        A missing incoming gradient is zero. Fills this layer's part of whichever `dinitial` tensors are given.
        """
