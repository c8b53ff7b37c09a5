"""Rendering users' text as a bitmap, in a font that has its characters."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's built-in font has little more than ASCII. It searches the system's directories for these.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-zenhei.ttc",
    "FreeSerif.ttf",
    "Arial Unicode.ttf",
    "segoeui.ttf",
    "msyh.ttc",
    "malgun.ttf",
)
_MAX_CHARACTERS = 32
_MISSING_CHARACTER = "\uffff"
_LINE_HEIGHT, _BASELINE, _PADDING = 1.25, 0.97, 0.2  # fractions of the font size


@lru_cache(maxsize=512)
def render_text(text: str, font_size: int) -> np.ndarray:
    """Return the uint8 coverage of one padded line, whose height depends only on `font_size`.

    Long `text` is truncated, and a character that no font has is written as its escape sequence.
    """
    text = " ".join(text.split())
    if len(text) > _MAX_CHARACTERS:
        text = text[: _MAX_CHARACTERS - 3] + "..."
    font, missing = _choose_font(text, font_size)
    text = "".join(ascii(item)[1:-1] if item in missing else item for item in text)
    padding = round(_PADDING * font_size)
    image = Image.new(
        "L", (round(font.getlength(text)) + 2 * padding, round(_LINE_HEIGHT * font_size))
    )
    ImageDraw.Draw(image).text(
        (padding, round(_BASELINE * font_size)), text, 255, font, anchor="ls"
    )
    return np.asarray(image)


def _choose_font(text: str, size: int) -> tuple[Font, set[str]]:
    """Return the first font that lacks the fewest characters of `text`, and those characters."""
    choices = []
    for font in _iter_fonts(size):
        choices.append((font, {item for item in text if not _has_glyph(font, item)}))
        if not choices[-1][1]:
            break
    return min(choices, key=lambda choice: len(choice[1]))


def _iter_fonts(size: int) -> Iterator[Font]:
    return (font for name in (None, *_SYSTEM_FONTS) if (font := _load_font(name, size)))


@lru_cache(maxsize=64)
def _load_font(name: str | None, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    return None


def _has_glyph(font: Font, character: str) -> bool:
    if not character.isprintable():
        return False
    return character.isascii() or bytes(font.getmask(character)) != bytes(
        font.getmask(_MISSING_CHARACTER)
    )
