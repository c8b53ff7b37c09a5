"""Drawing masks, boxes, tags and grasps on an image, and encoding the result."""

import colorsys
import io
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.structures.boxes import Box
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.text_rendering import render_text

Colour = tuple[int, int, int]

_MASK_OPACITY = 110  # out of 256
# Fractions of the image's long side, so that an overlay looks the same when scaled to a screen.
_LINE_WIDTH_FRACTION, _FONT_SIZE_FRACTION = 1 / 320, 1 / 60
_MIN_FONT_SIZE = 12
_BLACK, _WHITE, _RED = (0, 0, 0), (255, 255, 255), (255, 40, 40)
_MAX_WHITE_TEXT_LUMINANCE = 0.179  # at which black and white have equal WCAG contrast, 4.6 to 1
_SUBPIXEL_BITS = 4
_JPEG_QUALITY = 92
_FIRST_HUE = 0.97
_HUE_STEP = 0.618034  # the golden ratio keeps the hues of any consecutive labels far apart
_FEATHER_SIGMA_FRACTION = 1 / 640  # of the image's long side


class Wireframes(NamedTuple):
    """Each object's line segments, as (n, segments, 2, 2) x and y in pixels, or NaN."""

    boxes: np.ndarray
    grasps: np.ndarray
    is_pickable: np.ndarray  # (n,)


def get_label_colour(label: int) -> Colour:
    """Return the RGB colour for an object's label or track id, which starts at 1."""
    hue = (_FIRST_HUE + (label - 1) * _HUE_STEP) % 1
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.8, 1))
    return red, green, blue


def get_text_colour(background: Colour) -> Colour:
    """Return black or white, whichever contrasts more with `background`."""
    linear = ((np.divide(background, 255) + 0.055) / 1.055) ** 2.4
    return _WHITE if linear @ (0.2126, 0.7152, 0.0722) < _MAX_WHITE_TEXT_LUMINANCE else _BLACK


def format_caption(label: int, confidence: float, class_name: str | None = None) -> list[str]:
    """Return the fields of an object's tag, the most important first."""
    return [f"#{label}", *([class_name] if class_name else []), f"{confidence:.2f}"]


def draw_objects(
    rgb: np.ndarray,
    masks: PackedMasks,
    labels: Sequence[int],
    captions: Sequence[Sequence[str]] = (),
    wireframes: Wireframes | None = None,
) -> np.ndarray:
    """Draw `masks` on a copy of `rgb`, in the colours of their `labels`, with a tag for each caption.

    An object's 3D box in `wireframes` replaces its 2D box.
    """
    from tokencut_rt.kernels.cpu.tinting import tint_runs

    canvas, colours = np.array(rgb, order="C"), [get_label_colour(label) for label in labels]
    tint_runs(
        masks.runs, masks.offsets, np.array(colours, np.uint8).reshape(-1, 3), _MASK_OPACITY, canvas
    )
    line_width = max(1, round(_LINE_WIDTH_FRACTION * max(masks.size_hw)))
    boxes = masks.xyxy.tolist()
    for index, (box, colour) in enumerate(zip(boxes, colours, strict=True)):
        if wireframes and np.isfinite(wireframes.boxes[index]).all():
            _draw_segments(canvas, wireframes.boxes[index], colour, (line_width + 1) // 2)
        else:
            _draw_rectangle(canvas, box, colour, line_width)
    grasp_boxes = _draw_grasps(canvas, wireframes, line_width) if wireframes else []
    _draw_tags(canvas, boxes, colours, captions, grasp_boxes)
    return canvas


def draw_overlay(rgb: np.ndarray, objects: Iterable[tuple[int, Box, np.ndarray]]) -> Image.Image:
    """Apply `draw_objects`, without tags, to (label, box, bool mask cropped to that box) `objects`."""
    items = list(objects)
    crops = [(mask, (box[0], box[1])) for _, box, mask in items]
    masks = PackedMasks.from_crops(crops, (rgb.shape[0], rgb.shape[1]))
    return Image.fromarray(draw_objects(rgb, masks, [item[0] for item in items]))


def _draw_rectangle(canvas: np.ndarray, box: Box, colour: Colour, line_width: int) -> None:
    window, value = canvas[box[1] : box[3], box[0] : box[2]], np.array(colour, np.uint8)
    window[:line_width] = window[-line_width:] = value
    window[:, :line_width] = window[:, -line_width:] = value


def _draw_segments(
    canvas: np.ndarray, segments: np.ndarray, colour: Colour, line_width: int
) -> None:
    """Draw (..., 2, 2) `segments`, except those that are NaN or end far outside `canvas`."""
    import cv2

    segments = segments.reshape(-1, 2, 2)
    segments = segments[(np.abs(segments) < 4 * max(canvas.shape)).all((1, 2))]
    points = list((segments * 2**_SUBPIXEL_BITS).round().astype(np.int32))
    cv2.polylines(canvas, points, False, colour, line_width, cv2.LINE_AA, _SUBPIXEL_BITS)


def _draw_grasps(canvas: np.ndarray, wireframes: Wireframes, line_width: int) -> list[Box]:
    """Draw the blocked grasps in red and the pickable ones in white. Return their bounding boxes."""
    grasps, is_pickable = wireframes.grasps, wireframes.is_pickable
    for segments, colour in ((grasps[~is_pickable], _RED), (grasps[is_pickable], _WHITE)):
        _draw_segments(canvas, segments, _BLACK, 2 * line_width)
        _draw_segments(canvas, segments, colour, line_width)
    grasps = grasps[np.isfinite(grasps).all((1, 2, 3))].clip(0, max(canvas.shape))
    return np.hstack([grasps.min((1, 2)), grasps.max((1, 2))]).astype(int).tolist()


def _draw_tags(
    canvas: np.ndarray,
    boxes: Sequence[Box],
    colours: Sequence[Colour],
    captions: Sequence[Sequence[str]],
    reserved: Sequence[Box],
) -> None:
    """Draw each caption at the corner of its box where it overlaps earlier tags and `reserved` least."""
    height, width = canvas.shape[:2]
    font_size = max(_MIN_FONT_SIZE, round(_FONT_SIZE_FRACTION * max(height, width)))
    unit = font_size // 3  # the cell size of `occupied`
    occupied, tags = np.zeros((height // unit + 1, width // unit + 1), bool), []

    def get_cells(left: int, top: int, right: int, bottom: int) -> np.ndarray:
        return occupied[top // unit : bottom // unit, left // unit : right // unit]

    for left, top, right, bottom in reserved:
        get_cells(left, top, right + unit, bottom + unit)[:] = True
    for (left, top, right, bottom), colour, caption in zip(boxes, colours, captions, strict=False):
        fields = [render_text(field, font_size) for field in caption]
        while len(fields) > 1 and sum(field.shape[1] for field in fields) > width:
            fields.pop()
        text = np.concatenate(fields, axis=1)[:height, :width]
        (tag_height, tag_width), choices = text.shape, []
        for y, x in product(
            (top - tag_height, top, bottom - tag_height, bottom), (left, right - tag_width)
        ):
            x, y = min(max(x, 0), width - tag_width), min(max(y, 0), height - tag_height)
            cells = get_cells(x, y, x + tag_width, y + tag_height)
            choices.append((np.count_nonzero(cells), x, y, cells))
            if not choices[-1][0]:
                break
        _, x, y, cells = min(choices, key=lambda choice: choice[0])
        cells[:] = True
        tags.append((canvas[y : y + tag_height, x : x + tag_width], colour, text))
    for window, colour, text in reversed(tags):  # the first object's is on top
        window[:] = _get_tag_palette(colour).take(text, 0)


@lru_cache(maxsize=256)
def _get_tag_palette(background: Colour) -> np.ndarray:
    """Return the (256, 3) colours from `background` to its text's."""
    return np.linspace(background, get_text_colour(background), 256).round().astype(np.uint8)


def feather_mask(mask: np.ndarray, box: Box, size_hw: tuple[int, int]) -> np.ndarray:
    """Convert `mask`, cropped to `box`, to a uint8 alpha of `size_hw` that is feathered inwards."""
    sigma = max(1.0, _FEATHER_SIGMA_FRACTION * max(size_hw))
    left, top, right, bottom = box
    alpha = np.zeros(size_hw, np.uint8)
    alpha[top:bottom, left:right] = mask * np.uint8(255)
    margin = int(3 * sigma) + 1
    window = alpha[max(0, top - margin) : bottom + margin, max(0, left - margin) : right + margin]
    blurred = Image.fromarray(window).filter(ImageFilter.GaussianBlur(sigma))
    np.minimum(window, np.asarray(blurred), out=window)
    return alpha


def save_image(image: Image.Image, path: str | os.PathLike[str], source: str | None) -> Path:
    """Write `image` to `path`, unless that would overwrite its `source` file."""
    target = Path(path).expanduser()
    if source and target.exists() and os.path.exists(source) and target.samefile(source):
        raise TokenCutError(f"path {target} is the input image: choose another path for the output")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        image.save(target, quality=_JPEG_QUALITY)
    except (OSError, ValueError) as error:
        raise TokenCutError(f"cannot write {target}: {error}") from error
    return target


def encode_jpeg(rgb: np.ndarray, max_side: int) -> bytes:
    """Encode `rgb` as JPEG, downscaled so that neither side exceeds `max_side` pixels."""
    image, buffer = Image.fromarray(rgb), io.BytesIO()
    image.thumbnail((max_side, max_side))
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
