"""The thesis's recurrent stacks."""

import re
from typing import Any

import torch
from torch import Tensor, nn

import fastpose.nn
from fastpose.models.names import Recurrence

HIDDEN = 128
DROPOUT = 0.5


class Temporal(nn.Module):
    """(B, T, inputs) to (B, T, `width`), with dropout after the first layer only and peepholes in the LSTMs.

    A state is one tensor of `state_shape(B)`: h, and for an LSTM c, of each layer's forward direction. The backward
    direction always starts from zero, since the next window's future is not this one's.
    """

    def __init__(self, inputs: int, recurrence: Recurrence):
        super().__init__()
        self.recurrence = recurrence
        self.directions = 1 + recurrence.bidirectional
        self.width = HIDDEN * self.directions
        self.blocks = nn.ModuleList([self._stack(inputs, 1)])
        if recurrence.layers > 1:
            self.blocks.append(self._stack(self.width, recurrence.layers - 1))
        for name, parameter in self.named_parameters():
            if "weight_ih" in name or "weight_hh" in name:
                for gate in parameter.detach().split(HIDDEN):
                    nn.init.xavier_normal_(gate)

    def _stack(self, inputs: int, layers: int) -> nn.RNNBase:
        options: dict[str, Any] = {"batch_first": True, "bidirectional": self.recurrence.bidirectional}
        if self.recurrence.cell == "LSTM":
            options["peephole"] = True
        return getattr(fastpose.nn, self.recurrence.cell)(inputs, HIDDEN, layers, **options)

    def state_shape(self, batch: int) -> tuple[int, int, int, int]:
        return 2 if self.recurrence.cell == "LSTM" else 1, self.recurrence.layers, batch, HIDDEN

    def forward(
        self, inputs: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, finals, first = inputs, [], 1 if len(self.blocks) > 1 else None
        for index, block in enumerate(self.blocks):
            initial = (
                None if state is None else self._initial(state[:, first:] if index else state[:, :first])
            )
            hidden, final = block(hidden, initial, lengths=lengths)
            finals.append(torch.stack(final if isinstance(final, tuple) else [final])[:, :: self.directions])
            if index == 0:
                hidden = nn.functional.dropout(hidden, DROPOUT, self.training)
        return hidden, torch.cat(finals, 1) if len(finals) > 1 else finals[0]

    def fold(self) -> None:
        """Without dropout between them, the blocks are one stack, and so one call."""
        if len(self.blocks) == 1:
            return
        first, rest = (block.state_dict() for block in self.blocks)
        later = {re.sub(r"(?<=_l)\d+", lambda k: str(int(k[0]) + 1), name): rest[name] for name in rest}
        with torch.device("meta"):
            stack = self._stack(first["weight_ih_l0"].shape[1], self.recurrence.layers)
        stack.load_state_dict(first | later, assign=True)
        self.blocks = nn.ModuleList([stack.requires_grad_(False).eval()])

    def _initial(self, state: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.directions == 2:
            state = torch.stack([state, torch.zeros_like(state)], 2).flatten(1, 2)
        return state.unbind() if len(state) == 2 else state[0]
