"""4-connected components of a bool mask, by union-find on its horizontal runs.

A mask has far fewer runs than pixels, so only the conversions to and from runs touch each pixel.
"""

from collections.abc import Iterator

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 label image of `mask`, and the pixel count of each label.

    Components are numbered from 1 in raster order. Label 0 is the background, and has count 0.
    """
    runs, labels, sizes = _label_runs(mask)
    return _rasterise_runs(runs, labels, mask.shape), sizes


def extract_seed_component(mask: np.ndarray, seed: int) -> np.ndarray:
    """Return the component of the pixel at flat index `seed`, which counts as set in `mask`."""
    mask = mask.copy()
    mask.flat[seed] = True
    labels, _ = label_components(mask)
    return labels == labels.flat[seed]


def iter_components_by_size(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a bool mask for each component, the largest first."""
    labels, sizes = label_components(mask)
    return (labels == label for label in 1 + np.argsort(-sizes[1:], kind="stable"))


def remove_small_components(mask: np.ndarray, min_fraction: float) -> np.ndarray:
    """Return `mask` without the components under `min_fraction` of the largest one's size."""
    runs, labels, sizes = _label_runs(mask)
    return _rasterise_runs(runs, sizes[labels] >= min_fraction * sizes.max(), mask.shape)


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` plus the background components that do not touch the image's border."""
    background = np.pad(~mask, 1, constant_values=True)
    runs, labels, _ = _label_runs(background)
    return ~_rasterise_runs(runs, labels == 1, background.shape)[1:-1, 1:-1]


def _label_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n, 2) runs, each run's label, and each label's pixel count.

    A run is its (start, end) flat indices in rows that are padded by one pixel.
    """
    padded = np.zeros((mask.shape[0], mask.shape[1] + 2), bool)
    padded[:, 1:-1] = mask
    runs = np.flatnonzero(padded[:, 1:] != padded[:, :-1]).reshape(-1, 2)
    labels = np.arange(len(runs), dtype=np.int32)
    _merge_runs(runs, mask.shape[1] + 1, labels)
    return runs, labels, np.bincount(labels, runs[:, 1] - runs[:, 0], 1)


def _rasterise_runs(runs: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an image of `shape` with each run's entry of `values`, and 0 between the runs."""
    image = np.zeros(shape, values.dtype)
    _fill_runs(runs, values, shape[1] + 1, image.ravel())
    return image


@compile_kernel
def _fill_runs(runs: np.ndarray, values: np.ndarray, row_stride: int, image: np.ndarray) -> None:
    for run in range(len(runs)):
        start = np.uint64(runs[run, 0] - runs[run, 0] // row_stride)  # without the rows' padding
        for offset in range(np.uint64(runs[run, 1] - runs[run, 0])):
            image[start + offset] = values[run]


@compile_kernel
def _merge_runs(runs: np.ndarray, row_stride: int, parents: np.ndarray) -> None:
    """Merge vertically adjacent runs. `parents` starts as the identity, and ends as the labels."""
    first_above = 0
    for run in range(len(runs)):
        while runs[first_above, 1] + row_stride <= runs[run, 0]:
            first_above += 1
        above = first_above
        while runs[above, 0] + row_stride < runs[run, 1]:
            root, other_root = _find_root(parents, above), _find_root(parents, run)
            parents[max(root, other_root)] = min(root, other_root)
            above += 1
    label_count = 0
    for run in range(len(runs)):  # a parent precedes its children, so it already holds its label
        is_root = parents[run] == run
        label_count += is_root
        parents[run] = label_count if is_root else parents[parents[run]]


@compile_kernel
def _find_root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run
