"""Picture files as cameras and phones save them, as upright 8-bit RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from fastpose.data.errors import DataError, reading
from fastpose.runtime.extras import require

Size = tuple[int, int]  # width, height

_HEIF_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    *_HEIF_SUFFIXES,
)
# Pillow knows others, such as EPS, that it reads by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "PPM", "GIF", "HEIF")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that exchange width and height


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in _HEIF_SUFFIXES:
        require("pi_heif", "heif").register_heif_opener()
    Image.init()
    with reading(path, "a picture"), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # phones take 108 megapixels
        try:
            opened = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
            raise DataError(f"{path}: over the limit of {limit} megapixels; scale it down") from None
        with opened as picture:
            yield picture


def _upright_size(picture: Image.Image) -> Size:
    # Pillow's TIFF reader gives the turned size already.
    turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return picture.size[::-1] if turned else picture.size


def picture_size(path: Path) -> Size:
    """Upright, from the header."""
    with _opened(path) as picture:
        return _upright_size(picture)


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":  # Pillow would clip these at 255; the detector ignores brightness anyway
        values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(0)
        picture = Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        return ImageCms.profileToProfile(
            picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )  # type: ignore
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_picture(path: Path, shrink: float = 1, upright: bool = True) -> Image.Image:
    """A JPEG may come up to `shrink` times smaller, which decodes much faster. Transparent parts are white."""
    with _opened(path) as picture:
        if shrink >= 2:
            picture.draft(None, (max(1, int(picture.width / shrink)), max(1, int(picture.height / shrink))))
        if upright:
            ImageOps.exif_transpose(picture, in_place=True)
        return _as_rgb(picture)
