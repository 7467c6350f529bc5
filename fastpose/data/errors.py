"""The error that bad data raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class DataError(ValueError):
    """A file or an array cannot be used. The message is one line that names it and the cause."""


@contextmanager
def reading(path: str | PathLike[str], kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises on it: their types run from zlib.error to IndexError."""
    try:
        yield
    except (DataError, ImportError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise DataError(f"{path}: no such file") from error
    except PermissionError as error:
        raise DataError(f"{path}: permission denied") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(f"{path}: truncated, or not {kind} ({cause})") from error


@contextmanager
def naming(path: str | PathLike[str]) -> Iterator[None]:
    """Put the file's name before a complaint about its contents."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
