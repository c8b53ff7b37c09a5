"""Reader for mask files and label images.

Each flat grey, colour or palette entry other than the background is one object, at any bit depth.
Soft edges and compression noise are not objects: see `flat_regions`. The background is what is
transparent or black or, without black, the value that covers most of the image's border. VOC's void
label, the cream colour or the value 255 that outlines objects, is background too.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import ImageOps

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.flat_regions import (
    dilate_mask,
    has_blended_values,
    label_flat_regions,
)
from tokencut_rt.io.decoding.image_files import decode_image, open_image
from tokencut_rt.runtime.settings import MAX_OBJECTS, PathLike
from tokencut_rt.runtime.structures.result import add_error_source

_VOC_VOID = (224, 224, 192)
_VOID_TOLERANCE = 6  # levels; JPEG shifts a flat colour by less
_MAX_VOID_WIDTH = 11  # pixels; VOC's outlines are about 5 wide, and double between objects
_MAX_VOC_ID = 63
_GRADE_COUNT = 12  # the annotators of PASCAL-S
_GRADES = np.floor(np.linspace(0, 255, _GRADE_COUNT + 1) + 0.5)
_GRADES_UNLIKE_IDS = _GRADES[[1, 5, 7, 11]]  # the others also space up to 6 ids evenly


def read_mask(path: PathLike, is_graded: bool = False) -> np.ndarray:
    """Read the file at `path` as an (H, W) bool mask of all objects.

    If `is_graded`, its greys are degrees of saliency, of which the upper half is the foreground.
    """
    return _read_grey(path) > 127 if is_graded else read_labels(path) > 0


def read_labels(path: PathLike) -> np.ndarray:
    """Read the file at `path` as (H, W) integers: 0 for the background, and one value per object."""
    try:
        pixels, indices, is_lossy = _to_integers(decode_image(path)), None, False
        if pixels.dtype == np.uint8:
            with open_image(path) as image:
                is_lossy = image.format in ("JPEG", "MPO")
                if image.mode == "P":
                    indices = np.asarray(ImageOps.exif_transpose(image))
    except TokenCutError as error:
        raise add_error_source(os.fspath(path), error) from error
    if pixels.shape[2] == 4 and pixels[:, :, 3].min() < pixels[:, :, 3].max():
        opaque = _label_pixels(pixels[:, :, 3:])
        return _label_pixels(pixels[:, :, :3] * (opaque > 0)[:, :, None], indices, opaque=opaque)
    return _label_pixels(pixels[:, :, :3], indices, is_lossy)


def read_object_masks(path: PathLike) -> list[np.ndarray]:
    """Read one (H, W) bool mask for each object in the file at `path`, in the order of their ids."""
    labels = read_labels(path)
    values = np.setdiff1d(labels, [0])
    if not 0 < len(values) <= MAX_OBJECTS:
        raise TokenCutError(f"{path} has {len(values)} objects, expected 1 to {MAX_OBJECTS}")
    return [labels == value for value in values]


def are_masks_graded(paths: Iterable[PathLike]) -> bool:
    """Return whether the greys of a dataset's masks count annotators' votes, as in PASCAL-S.

    One file cannot show this, because a mask with grades is also a valid label image.
    """
    levels: set[int] = set()
    for path in paths:
        with suppress(TokenCutError):  # it is reported if it is evaluated
            levels.update(np.unique(_read_grey(path)).tolist())
        if not levels <= set(_GRADES):
            return False
    return max(levels, default=0) > 127 and not levels.isdisjoint(_GRADES_UNLIKE_IDS)


def _read_grey(path: PathLike) -> np.ndarray:
    try:
        return decode_image(path)[:, :, 0]
    except TokenCutError as error:
        raise add_error_source(os.fspath(path), error) from error


def _to_integers(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` as non-negative integers. Floats up to 1 are scaled to 16 bits."""
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels).clip(0, np.iinfo(np.int32).max // 2)
        return np.rint(pixels * (65535.0 if pixels.max() < 1.5 else 1.0)).astype(np.int32)
    return pixels if pixels.dtype.kind == "u" else np.maximum(pixels, 0)


def _label_pixels(
    pixels: np.ndarray,
    indices: np.ndarray | None = None,
    is_lossy: bool = False,
    opaque: np.ndarray | None = None,
) -> np.ndarray:
    """Label (H, W, 1 or 3) `pixels`, whose palette `indices`, if any, give the objects' order.

    `opaque` has the labels of an alpha channel, which are the result unless the colours are ids.
    """
    is_grey = bool((pixels == pixels[:, :, :1]).all())
    pixels = pixels[:, :, :1] if is_grey else pixels
    values = pixels[:, :, 0] if is_grey else _pack_colours(pixels)
    if indices is not None and opaque is None and len(np.unique(indices)) > len(np.unique(values)):
        return _label_pixels(indices[:, :, None])  # several ids have the same palette colour
    if is_grey and not is_lossy:
        values = _remove_void_outlines(values)
        pixels = values[:, :, None]
    if is_lossy or has_blended_values(values):
        labels, colours = label_flat_regions(pixels)
        if opaque is not None and len(colours) <= 2:
            return opaque  # one colour, or a cut-out of a photo
        is_void = (np.abs(colours - _VOC_VOID) <= _VOID_TOLERANCE).all(1)
        labels[is_void[labels]] = 0
        return labels
    if opaque is not None and np.ptp(values[opaque > 0]) == 0:
        return opaque
    is_object = values != _find_background(values, indices if opaque is None else None)
    if not is_grey:
        is_object &= values != _pack_colours(np.array(_VOC_VOID))
    if indices is not None:
        values = indices.astype(np.int32) + (indices[is_object] == 0).any()
    elif not is_grey:
        values = np.searchsorted(np.unique(values), values).astype(np.int32) + 1
    return np.where(is_object, values, 0)


def _pack_colours(pixels: np.ndarray) -> np.ndarray:
    """Return one integer for each RGB pixel of up to 16 bits."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return red.astype(np.int64) << 32 | green.astype(np.int64) << 16 | blue


def _find_background(values: np.ndarray, indices: np.ndarray | None) -> int:
    """Return the background's value in an image with no soft edges, or 0 if it has no background."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    lowest, highest = int(values.min()), int(values.max())
    median = int(np.sort(border)[len(border) // 2])
    dominant = median if np.mean(border == median) > 0.5 else 0
    is_binary = bool(((values == lowest) | (values == highest)).all())
    if indices is not None and (first := values[indices == 0]).size:
        is_first_background = lowest > 0 or (first[0] == dominant and not is_binary)
        return int(first[0]) if is_first_background else 0
    if lowest in (0, highest):
        return 0
    return lowest if is_binary and values.dtype != np.int64 and lowest < highest / 4 else dominant


def _remove_void_outlines(values: np.ndarray) -> np.ndarray:
    """Set white to 0 if it is a band between the objects and the background, like VOC's void."""
    white = int(values.max())
    void, objects = values == white, (values > 0) & (values < white)
    if white not in (255, 65535) or not objects.any():
        return values
    near_objects, near_void = dilate_mask(objects, _MAX_VOID_WIDTH), dilate_mask(void, 3)
    edge = objects & dilate_mask(~objects, 3)
    core = objects & ~dilate_mask(~objects, 5)  # excludes the fringe of an anti-aliased mask
    if not core.any():
        return values
    outlined_fraction = near_void[edge].mean()
    if values[objects].max() <= _MAX_VOC_ID:  # among such ids, void may also cover whole regions
        is_outline = outlined_fraction > 0.5
    else:
        is_outline = outlined_fraction > 0.9 and near_objects[void].mean() > 0.5
    return values * ~void if is_outline else values
