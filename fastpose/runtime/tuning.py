"""Lets a benchmark override the choices that only a real card can settle.

An op keeps those choices in one NamedTuple whose fields all have defaults, and caches its plans by it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Choices = TypeVar("Choices")

_current: dict[type, Any] = {}


def current(kind: type[Choices]) -> Choices:
    return _current.get(kind) or _current.setdefault(kind, kind())


@contextmanager
def use(choices: object) -> Iterator[None]:
    """Apply `choices` in every thread, since autograd runs a GPU's backward passes in one of its own."""
    kind = type(choices)
    outer, _current[kind] = current(kind), choices
    try:
        yield
    finally:
        _current[kind] = outer
