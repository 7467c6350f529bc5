"""LSP, LSP-extended, FLIC and COCO keypoints. Coordinates are kept as the files give them."""

import json
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastpose.data.errors import DataError, naming, reading
from fastpose.data.files import listing, read_mat
from fastpose.data.images.people import Box, ImageSet, Person
from fastpose.data.labels import FILE_NAME as DEPTH_LABELS
from fastpose.data.opening import holds_depth
from fastpose.data.skeleton import Skeleton

_ARMS = [[f"{side}_{part}" for part in ("shoulder", "elbow", "wrist")] for side in ("left", "right")]
_LEGS = [[f"{side}_{part}" for part in ("hip", "knee", "ankle")] for side in ("left", "right")]
_FLANKS = [[arm[0], leg[0]] for arm, leg in zip(_ARMS, _LEGS, strict=True)]
_HIPS = ["left_hip", "right_hip"]
LSP = Skeleton.from_chains(
    [*_LEGS[1][::-1], *_LEGS[0], *_ARMS[1][::-1], *_ARMS[0], "neck", "head_top"],
    [["neck", "head_top"], *(["neck", *arm] for arm in _ARMS), *_LEGS, *_FLANKS, _HIPS],
)
FLIC = Skeleton.from_chains(
    [*_ARMS[0], *_ARMS[1], *_HIPS, "left_eye", "right_eye", "nose"],
    [*_ARMS, *_FLANKS, _HIPS, ["left_shoulder", "right_shoulder"], ["left_eye", "nose", "right_eye"]],
)
_FLIC_COLUMNS = [0, 1, 2, 3, 4, 5, 6, 9, 12, 13, 16]
_LSP_LABELS, _FLIC_LABELS = "joints.mat", "examples.mat"
_TEST_WORD = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])", re.IGNORECASE)


def _pictures_in(root: Path, *folders: str) -> Path:
    return next((root / name for name in folders if (root / name).is_dir()), root)


def _read_lsp(file: Path) -> ImageSet:
    """The original is (3, 14, N), and its flag means occluded. In the extension, (14, 3, N), it means labelled."""
    labels = np.atleast_3d(read_mat(file, "joints"))
    extended = labels.shape[:2] == (14, 3)
    if labels.ndim != 3 or not (extended or labels.shape[:2] == (3, 14)) or labels.dtype.kind not in "fiu":
        raise DataError(f"{file}: joints must be (3, 14, N) or (14, 3, N) numbers, got {labels.shape}")
    labels = labels.transpose((2, 0, 1) if extended else (2, 1, 0)).astype(np.float32)
    joints = np.where(labels[..., 2:] > 0, labels[..., :2], np.nan) if extended else labels[..., :2]
    folder, digits = _pictures_in(file.parent, "images"), 5 if extended else 4
    people = (
        Person(folder / f"im{at + 1:0{digits}}.jpg", xy, test=not extended and 2 * at >= len(joints))
        for at, xy in enumerate(joints)
    )
    return ImageSet(file.parent, "LSP-extended" if extended else "LSP", LSP, tuple(people))


def _read_flic(file: Path) -> ImageSet:
    folder, people = _pictures_in(file.parent, "images"), []
    with reading(file, "FLIC's labels"):
        for example in read_mat(file, "examples").ravel():
            x, y = example["torsobox"].reshape(2, 2).mean(0).tolist()
            joints = example["coords"].T[_FLIC_COLUMNS].astype(np.float32)
            people.append(
                Person(
                    folder / example["filepath"].item(), joints, bool(example["istest"].item()), torso=(x, y)
                )
            )
    return ImageSet(file.parent, "FLIC", FLIC, tuple(people))


def read_json(file: Path) -> Any:
    with reading(file, "JSON"):
        return json.loads(file.read_bytes())


def _coco_pictures(file: Path, name: str) -> Path:
    """The folder that holds the picture `name`: beside the labels, or as in COCO's download, val2017/ and the like."""
    parts = "", "images", (part := file.stem.rpartition("_")[2]), f"images/{part}"
    folders = [base / part for base in (file.parent, file.absolute().parent.parent) for part in parts]
    return next((folder for folder in folders if (folder / name).is_file()), file.parent)


def _read_coco(file: Path) -> ImageSet:
    """Occluded joints count as labelled, as in COCO's own scoring. Crowds are left out."""
    contents, people = read_json(file), []
    with reading(file, "COCO keypoints"), naming(file):
        kinds = [kind for kind in contents["categories"] if kind.get("keypoints")]
        if len({tuple(kind["keypoints"]) for kind in kinds}) != 1:
            raise DataError("its categories must name one list of keypoints")
        names, pairs = kinds[0]["keypoints"], kinds[0].get("skeleton", [])
        # COCO counts from 1, but not all its imitators do.
        first = 0 if any(0 in pair for pair in pairs) else 1
        skeleton = Skeleton.from_chains(names, [[names[at - first] for at in pair] for pair in pairs])
        pictures = {picture["id"]: picture for picture in contents["images"]}
        folder = None
        for entry in contents["annotations"]:
            if entry.get("iscrowd") or not any(entry.get("keypoints", ())[2::3]):
                continue
            if len(entry["keypoints"]) != 3 * len(names) or entry["image_id"] not in pictures:
                raise DataError(
                    f"annotation {entry.get('id')} needs a listed image and {3 * len(names)} numbers"
                )
            points, picture = (
                np.array(entry["keypoints"], np.float32).reshape(-1, 3),
                pictures[entry["image_id"]],
            )
            name = picture["file_name"].replace("\\", "/")
            folder = folder or _coco_pictures(file, name)
            person = Person(folder / name, np.where(points[:, 2:] > 0, points[:, :2], np.nan))
            size = (picture["width"], picture["height"]) if picture.get("width") else None
            box = Box.of(entry["bbox"]) if min((entry.get("bbox") or [0])[-2:]) > 0 else person.labelled_box()
            people.append(replace(person, box=box, picture_size=size))
    return ImageSet(file.parent, "COCO", skeleton, tuple(people))


def _label_files(root: Path) -> list[Path]:
    """Those in `root`, or else in its folders."""
    for folders in ([root], [entry for entry in listing(root) if entry.is_dir()]):
        files = [file for folder in folders for file in listing(folder)]
        tables = [file for file in files if file.suffix.lower() == ".json"]
        found = [file for file in files if file.name in (_LSP_LABELS, _FLIC_LABELS)]
        if found := found or [file for file in tables if "keypoints" in file.name] or tables:
            return found
    return []


def holds_images(path: Path) -> bool:
    """Whether `path` looks like a data set of this kind rather than one of depth video."""
    if not path.is_dir():
        return path.suffix.lower() == ".json" or path.name in (_LSP_LABELS, _FLIC_LABELS)
    if holds_depth(path) or not _label_files(path):
        return False
    # Depth recordings that lack their settings may keep a camera in JSON.
    return not any(any(path.glob("*/" * level + DEPTH_LABELS)) for level in range(3))


def open_image_set(path: str | PathLike[str]) -> ImageSet:
    """A data set's folder or label file, or a folder of several with the same joints, such as LSP and its extension."""
    root = Path(path)
    if not root.exists():
        raise DataError(f"{root}: no such file or folder")
    files = _label_files(root) if root.is_dir() else [root]
    if not files:
        raise DataError(
            f"{root}: no {_LSP_LABELS} (LSP), {_FLIC_LABELS} (FLIC) or .json (COCO keypoints) in it"
        )
    parts = [
        {_LSP_LABELS: _read_lsp, _FLIC_LABELS: _read_flic}.get(file.name, _read_coco)(file) for file in files
    ]
    people: list[Person] = []
    for file, part in zip(files, parts, strict=True):
        if part.skeleton.names != parts[0].skeleton.names:
            raise DataError(f"{file}: has other joints than {files[0]}; name one data set")
        held_out = part.format == "COCO" and len(files) > 1 and _TEST_WORD.search(str(file.relative_to(root)))
        people += [replace(p, test=True) if held_out else p for p in part if np.isfinite(p.joints).any()]
    if not people:
        raise DataError(f"{root}: no person has a labelled joint")
    formats = " and ".join(dict.fromkeys(part.format for part in parts))
    return ImageSet(root, formats, parts[0].skeleton, tuple(people))
