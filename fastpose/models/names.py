"""The models by name. The command line lists them, so this module does not import torch."""

from typing import NamedTuple


class Recurrence(NamedTuple):
    cell: str
    layers: int
    bidirectional: bool


RECURRENCES = {
    "rnn": Recurrence("RNN", 1, False),
    "lstm": Recurrence("LSTM", 1, False),
    "gru": Recurrence("GRU", 1, False),
    "bilstm": Recurrence("LSTM", 1, True),
    "deep-lstm": Recurrence("LSTM", 3, False),
    "deep-bilstm": Recurrence("LSTM", 3, True),
}
# The same recurrent stacks, on heat maps and the spatial model in place of the thesis's CNN.
SPATIAL_RECURRENCES = {"spatial-lstm": RECURRENCES["deep-lstm"], "spatial-bilstm": RECURRENCES["deep-bilstm"]}
MODELS = ("forest", "cnn", *RECURRENCES, *SPATIAL_RECURRENCES)
IMAGE_MODELS = ("detector", "tompson")
