"""What `predict` is given: a picture, a folder of them or a video, and perhaps boxes."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fastpose.data.errors import DataError, naming, reading
from fastpose.data.files import listing
from fastpose.data.images import pictures, video
from fastpose.data.images.people import Box
from fastpose.data.images.readers import read_json

_COLUMNS = ("file", "x", "y", "width", "height")


class Request(NamedTuple):
    """A picture, and the people to look for in it. The box None is the whole picture."""

    path: Path
    image_id: int
    boxes: list[Box | None]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES and not path.is_dir()


def picture_files(path: Path) -> list[Path]:
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    if not (
        files := [
            file for file in listing(path) if file.suffix.lower() in pictures.SUFFIXES and file.is_file()
        ]
    ):
        raise DataError(f"{path}: no pictures ({', '.join(pictures.SUFFIXES)}) in this folder")
    return files


def _base_name(name: str) -> str:
    return name.strip().replace("\\", "/").rpartition("/")[2]


def _csv_boxes(file: Path) -> dict[str, list[Box]]:
    boxes = defaultdict(list)
    with reading(file, "a UTF-8 table"):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    for delimiter in ",;\t":
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
        if headers := [at for at, row in enumerate(rows) if set(_COLUMNS) <= set(map(str.lower, row))]:
            break
    else:
        raise DataError(f"{file}: needs a header with the columns {', '.join(_COLUMNS)}")
    header = [cell.lower() for cell in rows[headers[0]]]
    for line, row in enumerate(rows[headers[0] + 1 :], headers[0] + 2):
        if any(row):
            with naming(f"{file}, line {line}"):
                if any(row[len(header) :]):
                    raise DataError("has more cells than the header")
                name, *numbers = (dict(zip(header, row, strict=False)).get(column, "") for column in _COLUMNS)
                if delimiter == ";":  # which spreadsheets choose where the comma is the decimal mark
                    numbers = [number.replace(",", ".") for number in numbers]
                boxes[_base_name(name)].append(Box.of(numbers))
    return boxes


def _coco_boxes(file: Path, ids: dict[str, int]) -> dict[str, list[Box]]:
    """From annotations, whose own image ids go into `ids`, or from a detector's results, which use `ids`."""
    contents, boxes, people = read_json(file), defaultdict(list), {1}
    with reading(file, "COCO annotations or results"), naming(file):
        names = {image_id: name for name, image_id in ids.items()}
        if isinstance(contents, dict):
            names = {picture["id"]: _base_name(picture["file_name"]) for picture in contents["images"]}
            ids |= {name: image_id for image_id, name in names.items()}
            kinds = contents.get("categories", [])
            people = {
                kind["id"] for kind in kinds if kind.get("keypoints") or kind.get("name") == "person"
            } or people
            contents = contents["annotations"]
        for entry in contents:
            person = entry.get("category_id", min(people)) in people and not entry.get("iscrowd")
            if person and all(entry["bbox"][2:]):  # COCO itself has a few empty boxes
                boxes[names.get(entry["image_id"], f"image {entry['image_id']}")].append(
                    Box.of(entry["bbox"])
                )
    return boxes


def requests(path: Path, boxes: list[Box | None] | Path) -> list[Request]:
    """`boxes` serve every picture, or are a file of each one's own; then pictures that it omits are left out.

    As in COCO, files named by numbers have those as their ids. Others are counted from 0.
    """
    files = picture_files(path)
    ids = {file.name: int(file.stem) for file in files if file.stem.isdecimal() and int(file.stem) < 2**63}
    if len(set(ids.values())) < len(files):
        ids = {file.name: at for at, file in enumerate(files)}
    if not isinstance(boxes, Path):
        return [Request(file, ids[file.name], boxes) for file in files]
    coco = boxes.suffix.lower() == ".json"
    listed = _coco_boxes(boxes, ids) if coco else _csv_boxes(boxes)
    known = {file.name for file in files}
    if not known & set(listed):
        raise DataError(
            f"{boxes}: has no box for " + (f"any picture in {path}" if path.is_dir() else path.name)
        )
    # COCO's files cover a whole set, whereas a stray name in a table is a slip.
    if path.is_dir() and not coco and (absent := sorted(set(listed) - known)):
        raise DataError(f"{boxes}: has a box for {absent[0]}, which is not in {path}")
    return [Request(file, ids[file.name], [*listed[file.name]]) for file in files if file.name in listed]
