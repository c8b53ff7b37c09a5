"""Recovery of the objects in a mask image that has soft edges or compression noise.

An object is a colour at which the image is flat. Every other pixel is a blend of the flat regions
beside it, and joins the one whose colour is nearer. Tolerances are fractions of the image's contrast.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from tokencut_rt.errors import import_optional

# Chosen on VOC's instance masks, blurred and saved as JPEG.
_FLAT_TOLERANCE = 0.04
_MIN_SEPARATION = 0.08  # between two objects' colours
_MAX_BLEND_ERROR = 0.3  # JPEG's chroma subsampling moves a blend off its line by less
_MIN_CORE_PIXELS = 16
_MIN_PEAK_RATIO = 2  # a gradient has fewer pixels at a colour than around it
_MIN_EXPLAINED_FRACTION = 0.4  # of the foreground, which in a photo has mostly other colours
_MAX_CANDIDATES = 256
_DISTANT_REGION_COST = 0.55  # over 0.5, so that a blend never joins a region that is not beside it
_JUNCTION_MARGIN_PIXELS = 2


def has_blended_values(values: np.ndarray) -> bool:
    """Return whether half of the non-zero (H, W) `values` occur mostly among two other values.

    In a label image, only the pixels at a junction of three regions have such a neighbourhood.
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 3:
        return False
    neighbours = list(_iter_neighbours(values))
    lowest, highest = values.copy(), values.copy()
    for neighbour in neighbours:
        np.minimum(lowest, neighbour, out=lowest)
        np.maximum(highest, neighbour, out=highest)
    is_mixed = np.zeros(values.shape, bool)
    for neighbour in neighbours:
        is_mixed |= (lowest < neighbour) & (neighbour < highest)
    mixed_counts = np.bincount(np.searchsorted(levels, values[is_mixed]), minlength=len(levels))
    return bool(2 * np.count_nonzero(2 * mixed_counts > counts) >= len(levels) - 1)


def label_flat_regions(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label (H, W, C) `pixels`. Return int32 (H, W) labels, and each label's colour as (n, C).

    Label 0 is the background: the darkest flat colour if it is nearly black, or else the border's.
    """
    image = pixels.astype(np.float32)
    contrast = float(np.ptp(image.reshape(-1, image.shape[2]), axis=0).max())
    cv2, kernel = import_optional("cv2"), np.ones((3, 3), np.uint8)
    ranges = np.atleast_3d(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, kernel))
    is_flat = ranges.max(2) <= _FLAT_TOLERANCE * contrast
    colours = _order_colours(image, _find_flat_colours(pixels, is_flat, contrast))
    if len(colours) > 2:
        labels = _assign_pixels(image, colours, is_flat, contrast)
        errors = _compute_distances(image[labels > 0], colours[labels[labels > 0]])
        if np.mean(errors <= _MIN_SEPARATION * contrast) >= _MIN_EXPLAINED_FRACTION:
            return labels, colours
    if len(colours) != 2:
        distances = _compute_distances(image, colours[0])
        colours = np.stack([colours[0], image[np.unravel_index(distances.argmax(), is_flat.shape)]])
    is_object = (image - colours.mean(0)) @ (colours[1] - colours[0]) > 0
    return is_object.astype(np.int32), colours


def dilate_mask(mask: np.ndarray, width: int) -> np.ndarray:
    kernel = np.ones((width, width), np.uint8)
    return import_optional("cv2").dilate(mask.view(np.uint8), kernel).view(bool)


def _iter_neighbours(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `values` shifted to each position of a 3 x 3 window."""
    (height, width), padded = values.shape, np.pad(values, 1, "edge")
    return (padded[y : y + height, x : x + width] for y in range(3) for x in range(3))


def _compute_distances(colours: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.abs(colours - reference).max(-1)


def _count_colours(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of (n, C) integer `pixels` as floats, and their counts."""
    shape = (int(pixels.max(initial=0)) + 1,) * pixels.shape[1]
    keys, counts = np.unique(np.ravel_multi_index(tuple(pixels.T), shape), return_counts=True)
    return np.column_stack(np.unravel_index(keys, shape)).astype(np.float32), counts


def _find_flat_colours(
    pixels: np.ndarray, is_flat: np.ndarray, contrast: float
) -> list[np.ndarray]:
    """Return the peaks of the histogram of flat pixels, from the highest."""
    candidates, flat_counts = _count_colours(pixels[is_flat])
    all_colours, counts = _count_colours(pixels.reshape(-1, pixels.shape[2]))
    tolerance = _FLAT_TOLERANCE * contrast
    colours: list[np.ndarray] = []
    for _ in range(_MAX_CANDIDATES):
        if not flat_counts.any():
            break
        colour = candidates[flat_counts.argmax()]
        distances = _compute_distances(candidates, colour)
        core_count = flat_counts[distances <= tolerance].sum()
        flat_counts[distances <= _MIN_SEPARATION * contrast] = 0
        distances = _compute_distances(all_colours, colour)
        peak_count, total_count = (counts[distances <= n * tolerance].sum() for n in (1, 2))
        is_peak = peak_count >= _MIN_PEAK_RATIO * (total_count - peak_count)
        if core_count >= _MIN_CORE_PIXELS and (is_peak or _has_new_hue(colour, colours, contrast)):
            colours.append(colour)
    return colours


def _has_new_hue(colour: np.ndarray, colours: list[np.ndarray], contrast: float) -> bool:
    """Return whether `colour` is far from every line through two of `colours`, and so is no blend."""
    if len(colours) < 2:
        return False
    starts, ends = np.array(list(combinations(colours, 2))).swapaxes(0, 1)
    directions, offsets = ends - starts, colour - starts
    weights = (offsets * directions).sum(1) / (directions * directions).sum(1)
    errors = _compute_distances(offsets, weights[:, None] * directions)
    return bool(errors.min() > _MAX_BLEND_ERROR * contrast)


def _order_colours(image: np.ndarray, colours: list[np.ndarray]) -> np.ndarray:
    """Return the background's colour, and then the other `colours` in ascending order."""
    darkest = image[np.unravel_index(image.max(2).argmin(), image.shape[:2])]
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    for background in (min(colours, key=np.max, default=darkest), darkest):
        if background.max() <= image.max() / 4:
            break
    else:
        background = np.median(border, axis=0)
    separation = _MIN_SEPARATION * np.ptp(image)
    others = (colour for colour in colours if _compute_distances(colour, background) > separation)
    return np.stack([background, *sorted(others, key=tuple)])


def _assign_pixels(
    image: np.ndarray, colours: np.ndarray, is_flat: np.ndarray, contrast: float
) -> np.ndarray:
    """Label each pixel with the nearest of `colours`, preferring the two nearest flat regions."""
    cv2, labels = import_optional("cv2"), np.full(is_flat.shape, -1, np.int32)
    for label, colour in enumerate(colours):
        labels[is_flat & (_compute_distances(image, colour) <= _FLAT_TOLERANCE * contrast)] = label
    is_blend = labels < 0
    gaps = np.stack([
        cv2.distanceTransform((labels != label).view(np.uint8), cv2.DIST_L2, 3)[is_blend]
        for label in range(len(colours))
    ])  # fmt: skip
    is_distant = gaps > np.partition(gaps, 1, axis=0)[1] + _JUNCTION_MARGIN_PIXELS
    is_distant[0] = False
    blends = image[is_blend]
    costs = np.stack([np.linalg.norm(blends - colour, axis=1) for colour in colours])
    span = np.linalg.norm(colours - colours[0], axis=1).max()
    labels[is_blend] = (costs + _DISTANT_REGION_COST * span * is_distant).argmin(0)
    return labels
