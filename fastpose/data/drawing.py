"""Pictures of depth frames with skeletons on them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from fastpose.data.skeleton import Skeleton

Colour = tuple[int, int, int]
SIDE_COLOURS = {"l": (60, 200, 255), "r": (255, 130, 40), "": (130, 255, 110)}
_BACKDROP = (24, 24, 30)


def draw_depth(depth: np.ndarray, zoom: int = 1, span: tuple[float, float] | None = None) -> Image.Image:
    """(H, W) depth with 0 for holes, as an RGB picture: bright at `span`'s near end, with its relief lit."""
    seen = depth > 0
    near, far = span or (np.quantile(depth[seen], (0.01, 0.99)) if seen.any() else (0, 1))
    level = (depth.astype(np.float32) - near) / max(far - near, 1e-6)
    relief = level - np.roll(level, (1, 1), (0, 1))
    relief[~np.roll(seen, (1, 1), (0, 1))] = 0
    grey = np.clip(215 - 130 * np.clip(level, 0, 1) - np.clip(600 * relief, -30, 30), 0, 255).astype(np.uint8)
    picture = Image.fromarray(np.where(seen[..., None], grey[..., None], np.array(_BACKDROP, np.uint8)))
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)


def draw_skeleton(
    picture: Image.Image,
    pixels: np.ndarray,
    skeleton: Skeleton,
    zoom: float = 1,
    colour: Colour | None = None,
) -> Image.Image:
    """Draw (J, 2) joints on `picture`, which is `zoom` times their frame's size. NaN joints are left out.

    Without a `colour`, the person's left is blue and their right orange.
    """
    canvas, width = ImageDraw.Draw(picture), max(1, round(min(picture.size) / 240))
    points = (np.asarray(pixels, np.float64) + 0.5) * zoom - 0.5
    shown = np.abs(points).max(axis=1) < 30000
    for a, b in skeleton.bones:
        if shown[a] and shown[b]:
            side = skeleton.sides[b] if skeleton.sides[a] in ("", skeleton.sides[b]) else ""
            canvas.line([*points[a], *points[b]], colour or SIDE_COLOURS[side], width)
    for joint in np.flatnonzero(shown):
        box = [*(points[joint] - width - 1), *(points[joint] + width + 1)]
        canvas.ellipse(box, colour or SIDE_COLOURS[skeleton.sides[joint]])
    return picture


def contact_sheet(pictures: Sequence[Image.Image], columns: int, captions: Sequence[str] = ()) -> Image.Image:
    """`pictures` in rows of `columns`, each with its caption in the corner."""
    width, height = (max(picture.size[axis] for picture in pictures) + 2 for axis in (0, 1))
    sheet = Image.new("RGB", (width * min(columns, len(pictures)), height * -(-len(pictures) // columns)))
    for at, picture in enumerate(pictures):
        left, top = at % columns * width + 1, at // columns * height + 1
        sheet.paste(picture, (left, top))
        if at < len(captions):
            ImageDraw.Draw(sheet).text(
                (left + 3, top + 2), captions[at], "white", stroke_width=1, stroke_fill="black"
            )
    return sheet
