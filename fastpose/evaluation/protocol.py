"""Which recordings a run is scored on, and whether it has seen them."""

import hashlib

import numpy as np

from fastpose.data import DataSet, Recording
from fastpose.data.images.people import Person
from fastpose.evaluation.subjects import Subjects, subject_names
from fastpose.inference.run import Run, StoredRun


def fingerprint(recording: Recording | Person) -> str:
    """Names a recording or a person by its labels, so that moving or renaming it changes nothing."""
    return hashlib.sha256(np.nan_to_num(recording.joints, nan=0).tobytes()).hexdigest()[:12]


def seen_by(run: StoredRun) -> set[str]:
    """The recordings that trained or selected the run's weights, or those of the runs that it started from."""
    return {*run.training["split"]["seen"], *run.training["seen_before"]}


def scored_recordings(run: Run, data: DataSet, subjects: Subjects | None) -> DataSet:
    """Those of `subjects`; else the ones held out in training; else the data set's own test split; else all."""
    if subjects is None:
        held_out = set(run.training["split"]["held_out"])
        if len(found := data.where(lambda recording: fingerprint(recording) in held_out)):
            return found
        subjects = data.test_subjects or data.subjects
    return data.split(subject_names(subjects))[1]
