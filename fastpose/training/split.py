"""Which recordings train, which select the weights, and which are never looked at."""

from dataclasses import dataclass

import numpy as np

from fastpose.data import DataError, DataSet, Recording
from fastpose.evaluation.protocol import fingerprint
from fastpose.training.recipe import Recipe

_HELD_OUT = 10  # one in this many
_SUBJECTS_TO_SPARE_ONE = 8  # with fewer, a subject is worth more in training than as a check


@dataclass(frozen=True)
class Split:
    training: DataSet
    validation: DataSet
    test: DataSet

    @classmethod
    def of(cls, data: DataSet, recipe: Recipe) -> "Split":
        rest, test = data.split(data.test_subjects if recipe.test_subjects is None else recipe.test_subjects)
        if recipe.validation_subjects is not None:
            if both := set(data.split(recipe.validation_subjects)[1].subjects) & set(test.subjects):
                raise DataError(f"subject {min(both)} is a test subject, so it cannot select the weights")
            training, validation = rest.split(recipe.validation_subjects)
        else:
            rest = rest.where(_has_labels)
            if len(rest.subjects) >= _SUBJECTS_TO_SPARE_ONE:
                training, validation = rest.split(rest.subjects[::-_HELD_OUT])
            else:
                count = round(len(rest) / _HELD_OUT + 0.1)
                chosen = {
                    rest.recordings[at] for at in np.random.default_rng(0).permutation(len(rest))[:count]
                }
                training, validation = (
                    rest.where(lambda r: r not in chosen),
                    rest.where(lambda r: r in chosen),
                )
        training = training.where(_has_labels)
        if not len(training):
            raise DataError(f"{data.root}: no labelled recording is left to train on")
        return cls(training, validation.where(_has_labels), test)

    def to_dict(self) -> dict[str, list[str]]:
        return {
            "training_subjects": self.training.subjects,
            "validation_recordings": [recording.name for recording in self.validation],
            "test_subjects": self.test.subjects,
            "seen": sorted({fingerprint(recording) for recording in (*self.training, *self.validation)}),
            "held_out": sorted({fingerprint(recording) for recording in self.test}),
        }


def _has_labels(recording: Recording) -> bool:
    return bool(recording.labelled.any())
