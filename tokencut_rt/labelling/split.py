"""The split of a dataset into the subsets train and val.

Neighbouring frames are nearly identical, so a split between them would validate on training data. A
sequence, which is a video or a directory of frames, therefore gives one contiguous block to val.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from statistics import median

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.image_files import open_image
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.paths import get_natural_sort_key
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.journal import ImageRecord, is_frame_name

_THUMBNAIL_SIZE = (16, 16)
_MIN_SEQUENCE_LENGTH = 20  # of a directory
_SAMPLED_PAIR_COUNT = 5
# Distances are near 0 for a static camera, and near 1 for unrelated images.
_MAX_SEQUENCE_DISTANCE = 0.2
_DISTANCE_OFFSET = 0.025  # a scene cut then justifies a block of up to 6 times the requested size
_END_DISTANCE = 0.03  # no boundary at all justifies 1.5 times that size


def split_dataset(dataset: Dataset, val_fraction: float) -> None:
    """Assign a subset and a location to each labelled image that lacks them, and move its files."""
    journal = dataset.journal
    for prefix in dict.fromkeys(map(_get_directory_prefix, journal.iter_unsplit())):
        images = (
            image
            for image in journal.iter_images(prefix)
            if _get_directory_prefix(image) == prefix and not image.error
        )
        sequence = list(islice(images, _MIN_SEQUENCE_LENGTH))
        if is_frame_name(prefix) or _is_sequence(dataset, sequence):
            _split_sequence(dataset, [*sequence, *images], val_fraction)
    sizes = journal.count_subset_images()
    for image in journal.iter_unsplit():  # space these validation images evenly
        target_count = val_fraction * (sizes["train"] + sizes["val"] + 1)
        subset = "val" if sizes["train"] and sizes["val"] < round(target_count, 6) else "train"
        _assign_subset(dataset, image, subset)
        sizes[subset] += 1
    journal.commit()
    for image in journal.iter_images():
        if image.location and image.target_subset not in (None, image.location.subset):
            dataset.move_image(image.name, image.location, image.target_subset)
    journal.commit()


def split_frames(
    subsets: list[str | None], val_fraction: float, measure_distance: Callable[[int, int], float]
) -> list[str]:
    """Fill each None in `subsets`, which has one element per frame, adding few boundaries.

    `measure_distance` takes the indices of two frames. A new validation block adjoins an existing one,
    or else one end of the sequence. Its size balances `val_fraction` against the distance between the
    two frames at its boundary.
    """
    padded, gaps, start = ["", *(subset or "" for subset in subsets), ""], [], 1
    for is_missing, group in groupby(subset is None for subset in subsets):
        stop = start + len(list(group))
        if is_missing and padded[start - 1] == padded[stop] != "":
            padded[start:stop] = [padded[stop]] * (stop - start)
        elif is_missing:
            gaps.append(range(start - 1, stop + 1))
        start = stop
    frame_count = len(subsets)
    target_count = max(1, val_fraction * frame_count)
    max_count = min(frame_count - 1, (1 + val_fraction) / 2 * frame_count) if val_fraction else 0
    gaps.sort(key=lambda gap: "val" not in (padded[gap[0]], padded[gap[-1]]))
    for gap in gaps:  # each includes its two neighbours
        if padded[gap[0]] != "val" and padded[gap[-1]] != "train":
            gap = gap[::-1]
        val_count, scores = padded.count("val"), [0.0]
        for size in range(min(len(gap) - 2, int(max_count) - val_count) + 1):
            ratio, pair = (val_count + size) / target_count, gap[size : size + 2]
            is_end = 0 in pair or frame_count + 1 in pair
            distance = _END_DISTANCE if is_end else measure_distance(pair[0] - 1, pair[1] - 1)
            scores[size:] = [(_DISTANCE_OFFSET + distance) * min(ratio, 1 / (ratio or 1)) ** 2]
        size = int(np.argmax(scores))
        for position, index in enumerate(gap[1:-1]):
            padded[index] = "val" if position < size else "train"
    return padded[1:-1]


def _split_sequence(dataset: Dataset, images: list[ImageRecord], val_fraction: float) -> None:
    images.sort(key=lambda image: get_natural_sort_key(image.name))
    load_thumbnail = lru_cache(2)(lambda i: _load_thumbnail(dataset.get_input_path(images[i])))
    subsets = split_frames(
        [image.target_subset for image in images],
        val_fraction,
        lambda first, second: _compute_distance(load_thumbnail(first), load_thumbnail(second)),
    )
    for image, subset in zip(images, subsets, strict=True):
        if not image.target_subset:
            _assign_subset(dataset, image, subset)


def _assign_subset(dataset: Dataset, image: ImageRecord, subset: str) -> None:
    if not image.location:
        dataset.assign_location(image.name, image.name, subset)
    dataset.journal.set_target_subset(image.name, subset)


def _get_directory_prefix(image: ImageRecord) -> str:
    return image.name[: image.name.rfind("/") + 1]


def _is_sequence(dataset: Dataset, first_images: list[ImageRecord]) -> bool:
    """Return whether the `first_images` of a directory are consecutive frames."""
    if len(first_images) < _MIN_SEQUENCE_LENGTH:
        return False
    starts = range(0, _MIN_SEQUENCE_LENGTH, _MIN_SEQUENCE_LENGTH // _SAMPLED_PAIR_COUNT)
    pairs = (map(dataset.get_input_path, first_images[start : start + 2]) for start in starts)
    distances = (_compute_distance(*map(_load_thumbnail, pair)) for pair in pairs)
    return median(distances) < _MAX_SEQUENCE_DISTANCE


def _load_thumbnail(path: Path) -> np.ndarray | None:
    try:
        with open_image(path) as image:
            image.draft("RGB", _THUMBNAIL_SIZE)
            return to_frame(image).to_rgb(_THUMBNAIL_SIZE).astype(np.float32)
    except TokenCutError:
        return None


def _compute_distance(first: np.ndarray | None, second: np.ndarray | None) -> float:
    """Return the mean squared difference of two thumbnails over their summed variance, at most 1."""
    if first is None or second is None:
        return 1.0
    variance = first.var((0, 1)).mean() + second.var((0, 1)).mean()
    return min(1.0, float(np.square(first - second).mean() / (variance + 1)))
