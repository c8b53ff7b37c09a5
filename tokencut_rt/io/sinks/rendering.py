"""Renderers for output images. Those that do not show the input image ignore `rgb`."""

from collections.abc import Collection, Iterator

import numpy as np
from PIL import Image

from tokencut_rt.errors import SettingsError
from tokencut_rt.runtime.structures.matting import cut_out_object
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.source_image import SourceImage

_COLOUR_MAP = np.array([(10, 8, 40), (90, 20, 120), (205, 65, 75), (250, 160, 30), (255, 250, 190)])
_MAX_ID = 65535


def render_overlay(rgb: np.ndarray, result: Detections) -> Image.Image:
    return result.picture(rgb)


def render_mask(rgb: np.ndarray | None, result: Detections) -> Image.Image:
    return Image.fromarray(result.mask * np.uint8(255))


def render_labels(rgb: np.ndarray | None, result: Detections) -> Image.Image:
    """Render a label image: 8-bit, or 16-bit for track ids or over 255 objects.

    OpenCV would read a palette as colours.
    """
    values = result.labels
    if not hasattr(result, "ids") and len(result) <= np.iinfo(np.uint8).max:
        return Image.fromarray(values.astype(np.uint8))
    if max(result.label_values, default=0) > _MAX_ID:
        values = np.where(values > 0, (values - 1) % _MAX_ID + 1, 0)
    return Image.fromarray(values.astype(np.uint16))


def render_cutouts(
    source: SourceImage, result: Detections, index: int, kinds: Collection[str]
) -> Iterator[tuple[str, Image.Image]]:
    """Yield the object at `index` as RGBA, for each of `kinds`.

    A "cutout" has the image's size, and is transparent if the object is absent. A "crop" is its box.
    """
    image = Image.new("RGBA", result.size_wh if "cutout" in kinds else (0, 0))
    if index < len(result):
        box = result.xyxy[index].tolist()
        rgba, (left, top, _, _) = cut_out_object(source.pixels, result.mask_in_box(index), box)
        window = Image.fromarray(rgba)
        image.paste(window, (left, top))
        if "crop" in kinds:
            yield "crop", window.crop((box[0] - left, box[1] - top, box[2] - left, box[3] - top))
    if "cutout" in kinds:
        yield "cutout", image


def render_attention(rgb: np.ndarray | None, result: Detections) -> Image.Image:
    return _render_heat_map(result.attention, result)


def render_prior(rgb: np.ndarray | None, result: Detections) -> Image.Image:
    if result.prior is None:
        raise SettingsError("cannot render the prior with prior=None: set `prior`")
    return _render_heat_map(result.prior, result)


def _render_heat_map(values: np.ndarray, result: Detections) -> Image.Image:
    """Render `values` on the patch grid as a heat map at the image's size."""
    levels = np.rint(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    image = Image.fromarray(result.geometry.map_cells_to_pixels(levels))
    stops = np.linspace(0, 255, len(_COLOUR_MAP))
    palette = np.column_stack([np.interp(range(256), stops, row) for row in _COLOUR_MAP.T])
    image.putpalette(palette.astype(np.uint8).tobytes())
    return image.convert("RGB")
