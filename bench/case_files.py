"""Reads cases from TOML: users' own files, and the sets that ship in bench/sets."""

import math
import random
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, replace
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from bench.case import Case
from bench.families import FAMILIES

SETS = Path(__file__).parent / "sets"
MAX_CASES, MAX_SIZE, MAX_NAME = 10_000, 10_000_000, 200


class CaseError(ValueError):
    """A case file that cannot be used."""


class CaseSet(NamedTuple):
    name: str
    title: str
    cases: list[Case]


def set_names() -> list[str]:
    return sorted(["random", *(path.stem for path in SETS.glob("*.toml"))])


def load(source: str, overrides: Mapping[str, str] = {}, seed: int = 0) -> CaseSet:
    """The set that `source` names, or else the file at that path. `overrides` replace keys in every case."""
    path = SETS / f"{source}.toml" if source in set_names() else Path(source).expanduser()
    try:
        document = random_shapes(seed) if source == "random" else tomllib.loads(path.read_text("utf-8-sig"))
        return _case_set(path.stem, document, overrides)
    except FileNotFoundError:
        raise CaseError(f"{source} is neither a file nor one of the sets {', '.join(set_names())}") from None
    except UnicodeDecodeError:
        raise CaseError(f"{source}: TOML must be saved as UTF-8") from None
    except (OSError, ValueError) as error:
        raise CaseError(f"{source}: {error}") from None


def random_shapes(seed: int, count: int = 20) -> dict[str, Any]:
    """Cell and direction are uniform; sizes, batch and steps are log-uniform."""
    rng = random.Random(seed)
    ranges = {"input": (32, 512), "hidden": (32, 512), "batch": (1, 64), "steps": (10, 500)}
    cases = [
        {"layer": rng.choice(("LSTM", "GRU", "RNN")), "bidirectional": rng.random() < 0.5}
        | {key: round(low * (high / low) ** rng.random()) for key, (low, high) in ranges.items()}
        for _ in range(count)
    ]
    return {"title": f"Random shapes, seed {seed}", "case": cases}


def _case_set(name: str, document: dict[str, Any], overrides: Mapping[str, str]) -> CaseSet:
    shared = dict(document)
    tables, title = shared.pop("case", None), _checked("title", shared.pop("title", name), str)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("it holds no cases: start each with a line [[case]]")
    cases: dict[tuple[str, ...], Case] = {}
    for number, table in enumerate(tables, 1):
        try:
            for case in _expand(shared | table | dict(overrides), MAX_CASES - len(cases)):
                key = case.name, case.mode, case.device, precision_name(case)
                if cases.setdefault(key, case) != case:
                    raise ValueError(f"an earlier case is also called {case.name!r}")
        except ValueError as error:
            raise ValueError(f"case {number}: {error}") from None
    return CaseSet(name, title, list(cases.values()))


def precision_name(case: Case) -> str:
    return case.dtype + " autocast" * case.mixed


def _expand(table: dict[str, Any], room: int) -> Iterator[Case]:
    """A list in place of a value gives one case for each entry, and several lists give every combination."""
    choices = {
        key: value if isinstance(value, list) and key != "contenders" else [value]
        for key, value in table.items()
    }
    if empty := [key for key, values in choices.items() if not values]:
        raise ValueError(f"{empty[0]} is an empty list")
    if math.prod(map(len, choices.values())) > room:
        raise ValueError(f"a file may hold at most {MAX_CASES:,} cases")
    shown_anyway = "name", "mode", "device", "dtype"
    varied = [key for key, values in choices.items() if len(values) > 1 and key not in shown_anyway]
    for values in product(*choices.values()):
        case = _case(dict(zip(choices, values, strict=True)))
        name = ", ".join([case.name, *(f"{key} {getattr(case, key)}" for key in varied)])
        for mode in [case.mode] if "mode" in table else case.MODES:
            yield replace(case, name=name if case.name else case.describe(), mode=mode)  # type: ignore[arg-type]


def _case(table: dict[str, Any]) -> Case:
    layer = {name.lower(): name for name in FAMILIES}.get(str(table.get("layer")).lower())
    if layer is None:
        got = f"got {table['layer']!r}" if "layer" in table else "and it is missing"
        raise ValueError(f"layer must be one of {', '.join(FAMILIES)}, {got}")
    family = FAMILIES[layer]
    known: dict[str, Field[Any]] = {field.name: field for field in fields(family)}
    for key in table.keys() - known.keys():
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(key, known, 1))
        raise ValueError(f"{layer} has no key {key!r}.{hint} Its keys are {', '.join(known)}")
    if missing := [key for key, field in known.items() if field.default is MISSING and key not in table]:
        raise ValueError(f"{layer} needs {', '.join(missing)}")
    values = {
        key: _checked(key, value, known[key].type, 0 if known[key].default == 0 else 1)
        for key, value in table.items()
    }
    values["layer"] = layer
    case = family(**values)
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", case.device):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {case.device!r}')
    if "mode" in table and case.mode not in case.MODES:
        raise ValueError(f"{layer} has no mode {case.mode!r}")
    entered = {entrant.name: None for mode in case.MODES for entrant in replace(case, mode=mode).entrants()}  # type: ignore[arg-type]
    for name in set(case.contenders) - entered.keys():
        raise ValueError(f"there is no contender {name!r} in this case, only {', '.join(map(repr, entered))}")
    return case


def _checked(key: str, value: Any, kind: Any, least: int = 1) -> Any:
    if get_origin(kind) is Literal:
        valid, wanted = value in get_args(kind), f"one of {', '.join(map(repr, get_args(kind)))}"
    elif kind is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    elif kind is int:
        valid = type(value) is int and least <= value <= MAX_SIZE
        wanted = f"a whole number from {least} to {MAX_SIZE:,}"
    elif kind is str:
        valid = (
            isinstance(value, str) and len(value) <= MAX_NAME and not re.search(r"[\0-\x1f\x7f-\x9f]", value)
        )
        wanted = f"one line of text, of at most {MAX_NAME} characters"
    else:
        valid = isinstance(value, list) and all(isinstance(entry, str) for entry in value)
        wanted = "a list of names"
    if not valid:
        raise ValueError(f"{key} must be {wanted}, got {value!r:.80}")
    return tuple(value) if isinstance(value, list) else value
