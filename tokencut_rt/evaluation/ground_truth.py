"""Validation of a dataset's ground truth, before any inference."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.image_files import open_image

log = logging.getLogger(__name__)


def validate_masks(
    pairs: Iterable[tuple[Path, Path]], read_mask: Callable[[Path], np.ndarray], directory: Path
) -> None:
    """Raise if a mask of (image, mask) `pairs` is unreadable or mis-sized, or if all are uniform."""
    count = empty_count = full_count = 0
    for image_path, mask_path in pairs:
        mask = read_mask(mask_path)
        validate_image_size(image_path, mask.shape[::-1], mask_path)
        count += 1
        empty_count += not mask.any()
        full_count += bool(mask.all() and mask.min() == mask.max())
    if empty_count + full_count == count:
        raise TokenCutError(
            f"no mask in {directory} shows an object ({empty_count} empty, {full_count} full); "
            "expected white, coloured or numbered objects on black, or opaque ones on transparency"
        )
    if empty_count:
        log.warning("%d of the %d masks in %s are empty", empty_count, count, directory)


def validate_image_size(image_path: Path, size_wh: tuple[int, ...], label_path: Path) -> None:
    """Raise unless the image's header gives `size_wh`, with or without its EXIF orientation."""
    try:
        with open_image(image_path) as image:
            width, height = image.size
            is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    except TokenCutError:
        return  # an unreadable image is reported during scoring, and does not stop the others
    if size_wh != (width, height) and not (is_transposed and size_wh == (height, width)):
        raise TokenCutError(
            f"{image_path} is {width} x {height}, but {label_path} is for {size_wh[0]} x {size_wh[1]}"
        )
