"""The thesis's recurrent stacks."""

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
        options: dict[str, Any] = {"batch_first": True, "bidirectional": recurrence.bidirectional}
        if recurrence.cell == "LSTM":
            options["peephole"] = True
        cell = getattr(fastpose.nn, recurrence.cell)
        self.blocks = nn.ModuleList([cell(inputs, HIDDEN, **options)])
        if recurrence.layers > 1:
            self.blocks.append(cell(self.width, HIDDEN, recurrence.layers - 1, **options))
        for name, parameter in self.named_parameters():
            if "weight_ih" in name or "weight_hh" in name:
                for gate in parameter.detach().split(HIDDEN):
                    nn.init.xavier_normal_(gate)

    def state_shape(self, batch: int) -> tuple[int, int, int, int]:
        return 2 if self.recurrence.cell == "LSTM" else 1, self.recurrence.layers, batch, HIDDEN

    def forward(
        self, inputs: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, finals = inputs, []
        for index, block in enumerate(self.blocks):
            initial = None if state is None else self._initial(state[:, 1:] if index else state[:, :1])
            hidden, final = block(hidden, initial, lengths=lengths)
            finals.append(torch.stack(final if isinstance(final, tuple) else [final])[:, :: self.directions])
            if index == 0:
                hidden = nn.functional.dropout(hidden, DROPOUT, self.training)
        return hidden, torch.cat(finals, 1)

    def _initial(self, state: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.directions == 2:
            state = torch.stack([state, torch.zeros_like(state)], 2).flatten(1, 2)
        return state.unbind() if len(state) == 2 else state[0]
