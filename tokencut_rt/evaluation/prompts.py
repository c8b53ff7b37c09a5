"""Prompts that are simulated from ground-truth masks."""

from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import ImageOps

from tokencut_rt.errors import import_optional
from tokencut_rt.io.decoding.image_files import open_image
from tokencut_rt.runtime.structures.boxes import Box, compute_bounding_box

PROMPT_KINDS = ("click", "box", "mask")
_VOID_LABEL = 255


class PromptKeywords(TypedDict, total=False):
    point: list[tuple[int, int]]
    box: list[Box]
    mask: list[np.ndarray]


def simulate_prompt(kind: str, mask: np.ndarray) -> PromptKeywords:
    """Return the keyword argument that selects the object of `mask` with a prompt of `kind`."""
    if kind == "click":
        return {"point": [simulate_click(mask)]}
    return {"box": [compute_bounding_box(mask)]} if kind == "box" else {"mask": [mask]}


def simulate_click(mask: np.ndarray) -> tuple[int, int]:
    """Return the (x, y) farthest from the boundary: the first click in interactive segmentation."""
    return _find_deepest_pixel(mask)[1]


def simulate_correction(
    predicted: np.ndarray, truth: np.ndarray
) -> tuple[tuple[int, int], bool] | None:
    """Return the (x, y) of the deepest error of `predicted` and whether it is a missed pixel.

    Return None if there is no error.
    """
    missed, added = map(_find_deepest_pixel, (truth & ~predicted, predicted & ~truth))
    depth, point = missed if missed[0] >= added[0] else added
    return (point, missed[0] >= added[0]) if depth else None


def read_counted_pixels(path: Path, labels: np.ndarray) -> np.ndarray:
    """Return the pixels of a label file that are not void. `labels` has void as background."""
    with open_image(path) as image:
        values = np.asarray(ImageOps.exif_transpose(image))
    return (
        (values != _VOID_LABEL) | (labels > 0) if values.ndim == 2 else np.ones(labels.shape, bool)
    )


def _find_deepest_pixel(mask: np.ndarray) -> tuple[float, tuple[int, int]]:
    """Return the largest distance from the boundary of `mask`, and the (x, y) that has it."""
    left, top, right, bottom = compute_bounding_box(mask)
    cv2, padded = import_optional("cv2"), np.pad(mask[top:bottom, left:right], 1).view(np.uint8)
    distances = cv2.distanceTransform(padded, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    y, x = divmod(int(distances.argmax()), distances.shape[1])
    return float(distances[y, x]), (left + x - 1, top + y - 1)
