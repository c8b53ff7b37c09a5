"""Contact sheets: grids of captioned thumbnails, each of which shows one object."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tokencut_rt.runtime.structures.drawing import get_label_colour, get_text_colour
from tokencut_rt.runtime.structures.text_rendering import render_text

_THUMBNAIL_SIZE = 160
_MARGIN_FRACTION = 0.15  # of the object's long side
_BACKGROUND_BRIGHTNESS = 0.3
_FONT_SIZE, _LINE_HEIGHT, _GAP = 13, 17, 4
_MIN_COLUMN_COUNT = 8


class Tile(NamedTuple):
    thumbnail: Image.Image
    caption: Sequence[str]  # its lines, which may be users' text
    label: int = 1  # selects the caption's colour


def render_thumbnail(rgb: np.ndarray, xyxy: Sequence[int], mask: np.ndarray) -> Image.Image:
    """Return a square view of an object, with its surroundings dimmed. `mask` is cropped to `xyxy`."""
    left, top, right, bottom = xyxy
    side = max(right - left, bottom - top) * (1 + 2 * _MARGIN_FRACTION)
    x0, y0 = (max(0, int((total - side) / 2)) for total in (left + right, top + bottom))
    x1, y1 = (int((total + side) / 2) + 1 for total in (left + right, top + bottom))
    view = Image.fromarray(rgb[y0:y1, x0:x1])
    dimmed = view.point(lambda value: value * _BACKGROUND_BRIGHTNESS)
    box = left - x0, top - y0, right - x0, bottom - y0
    dimmed.paste(view.crop(box), box, Image.fromarray(mask))
    return ImageOps.pad(dimmed, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))


def render_contact_sheet(tiles: Sequence[Tile]) -> Image.Image:
    """Arrange at least one of `tiles` in rows, each with its caption below it."""
    column_count = min(len(tiles), max(_MIN_COLUMN_COUNT, round(len(tiles) ** 0.5)))
    caption_height = _LINE_HEIGHT * max(len(tile.caption) for tile in tiles)
    width, height = _THUMBNAIL_SIZE + _GAP, _THUMBNAIL_SIZE + caption_height + _GAP
    row_count = -(-len(tiles) // column_count)
    sheet = Image.new("RGB", (column_count * width - _GAP, row_count * height - _GAP), "white")
    for index, tile in enumerate(tiles):
        background = get_label_colour(tile.label)
        cell = Image.new("RGB", (width - _GAP, height - _GAP), background)
        cell.paste(tile.thumbnail)
        for line, text in enumerate(tile.caption):
            coverage = Image.fromarray(render_text(text, _FONT_SIZE))
            if coverage.width > cell.width:  # names often differ only at the end
                coverage = coverage.resize((cell.width, coverage.height))
            corner = 0, _THUMBNAIL_SIZE + line * _LINE_HEIGHT
            cell.paste(get_text_colour(background), corner, coverage)
        sheet.paste(cell, (index % column_count * width, index // column_count * height))
    return sheet
