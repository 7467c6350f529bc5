"""dataset.toml: what a folder of recordings does not say about itself."""

import difflib
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastpose.data.camera import Camera, is_number, metres_per_unit
from fastpose.data.errors import DataError, naming, reading
from fastpose.data.room import Region
from fastpose.data.skeleton import SKELETONS, Skeleton

FILE_NAME = "dataset.toml"
VERSION = 1
_KINDS: dict[str, Any] = {
    "version": int,
    "folder": str,
    "fps": int | float,
    "joint_unit": str | int | float,
    "skeleton": str | list | dict,
    "sparse_labels": bool,
    "test_subjects": list,
    "background": str,
    "camera": dict,
    "region": dict,
    "subjects": dict,
    "actions": dict,
    "view": str,
    "world_to_camera": list,
    "label_order": str,
}


def read_table(path: Path) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json"
    with reading(path, "valid JSON" if is_json else "valid TOML"):
        return dict((json if is_json else tomllib).loads(path.read_text("utf-8-sig")))


def _strings(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def parse_skeleton(given: str | list[str] | Mapping[str, Any]) -> Skeleton:
    """A known skeleton's name, a list of joints, or a table of joints and bones."""
    if isinstance(given, str):
        if given.strip().lower() not in SKELETONS:
            raise DataError(
                f"no skeleton is called {given!r}; name one of {', '.join(SKELETONS)}, or list the joints"
            )
        return SKELETONS[given.strip().lower()]
    table = {"joints": given} if isinstance(given, list) else given
    joints, bones = table.get("joints"), table.get("bones", [])
    if (
        set(table) - {"joints", "bones"}
        or not _strings(joints)
        or not (isinstance(bones, list) and all(map(_strings, bones)))
    ):
        raise DataError('skeleton takes joints = ["head", "neck", ...] and bones = [["head", "neck"], ...]')
    return Skeleton.from_dict(table) if bones else Skeleton.from_names(table["joints"])


@dataclass(frozen=True, eq=False)
class Settings:
    """The checked contents of a settings file; empty if there is none at `path`."""

    path: Path
    table: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Settings":
        table = read_table(path)
        with naming(path):
            if isinstance(version := table.get("version"), int) and version != VERSION:
                raise DataError(f"has version {version!r}; this fastpose reads version {VERSION}")
            for name, value in table.items():
                if name not in _KINDS:
                    near = difflib.get_close_matches(name.lower(), _KINDS, 1)
                    advice = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(_KINDS)}"
                    raise DataError(f"no setting {name!r}; {advice}")
                if not isinstance(value, _KINDS[name]):
                    raise DataError(
                        f"{name} cannot be {value!r}{'; is it in quotes?' * isinstance(value, str)}"
                    )
            if not (is_number(fps := table.get("fps", 30)) and 0 < fps <= 10000):
                raise DataError(f"fps must be a positive number, got {fps!r}")
        return cls(path, table)

    @classmethod
    def find(cls, path: Path) -> "Settings":
        """The settings in the folder `path`, or in the nearest of the four folders above it."""
        for folder in (path, *path.resolve().parents[:4]):
            if (folder / FILE_NAME).is_file():
                found = cls.read(folder / FILE_NAME)
                if folder is path or path.resolve().is_relative_to(found.root.resolve()):
                    return found
        return cls((path if path.is_dir() else path.parent) / FILE_NAME)

    @property
    def root(self) -> Path:
        return self.path.parent / self.table.get("folder", ".")

    def camera(self, like: Camera | None = None) -> Camera:
        with naming(self.path):
            if "camera" not in self.table and not like:
                raise DataError("needs a [camera] table with width, height, fx, fy, cx and cy")
            return Camera.from_dict(self.table.get("camera", {}), like)

    @property
    def region(self) -> Region | None:
        with naming(self.path):
            return Region.parse(self.table["region"]) if "region" in self.table else None

    @property
    def background(self) -> Path | None:
        return self.path.parent / self.table["background"] if "background" in self.table else None

    @property
    def skeleton(self) -> Skeleton | None:
        with naming(self.path):
            return parse_skeleton(self.table["skeleton"]) if "skeleton" in self.table else None

    @property
    def joint_unit(self) -> float:
        with naming(self.path):
            return metres_per_unit(self.table.get("joint_unit", "m"), "joint_unit")


def write_settings(path: Path, table: Mapping[str, Any]) -> None:
    def lines(entries: Mapping[str, Any]) -> list[str]:
        # JSON's strings, numbers, booleans and lists are TOML's too.
        return [
            f"{name} = {json.dumps(value)}" for name, value in entries.items() if not isinstance(value, dict)
        ]

    text = lines({"version": VERSION, **table})
    for name, entries in table.items():
        if isinstance(entries, dict):
            text += ["", f"[{name}]", *lines(entries)]
    path.write_text("\n".join(text) + "\n", "utf-8")
