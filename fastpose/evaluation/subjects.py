"""The ways in which users list subjects."""

from collections.abc import Iterable

Subjects = Iterable[str | int] | str | int


def subject_names(subjects: Subjects) -> tuple[str, ...]:
    """From 6, "5,6" or [5, 6]."""
    listed = [subjects] if isinstance(subjects, str | int) else subjects
    return tuple(name.strip() for item in listed for name in str(item).split(",") if name.strip())
