"""Over-segmentation of depth at discontinuities and concave creases, since objects are mostly convex."""

import heapq
from collections import defaultdict

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud, estimate_noise, pad_cells
from tokencut_rt.runtime.depth.label_images import find_boundary_pairs, map_labels, sum_by_label
from tokencut_rt.runtime.depth.planes import Planes

HOLE, GROUND = 0, 1
"""Reserved labels. The labels of surfaces start after them."""

# All were tuned on half of the mOSD frames.
_CONCAVITY_RADIUS = 3  # cells
_NOISE_SIGMAS = 1.5
_MAX_SEED_DEGREES = 12
_MAX_GROUND_DEGREES = 25
_MIN_CREASE_DEGREES = 28  # the mean concavity of a border that separates two surfaces
_MAX_BORDER_DEGREES = 60
_MIN_SEED_CELLS = 6
# A slope is the change in depth divided by the width of a cell.
_MIN_JUMP_SLOPE = 6
_DEGREES_PER_SLOPE = 6
_MAX_GROUND_SLOPE = 0.7  # relative to the plane; a steeper surface only intersects it
_MIN_THIN_OBJECTNESS = 0.8
# Heights are multiples of a plane's tolerance.
_MIN_THIN_HEIGHT = 0.4
_MIN_FREESTANDING_HEIGHT = 3
_LOCAL_GROUND_WINDOW = 65, 65
_MIN_ENCLOSED_FRACTION = 0.6  # of a perimeter; the remainder may be the camera's depth shadow

_SQUARE = np.ones((3, 3), np.uint8)


def find_surfaces(
    cloud: PointCloud,
    concavity: np.ndarray,
    heights: np.ndarray,
    planes: Planes,
    objectness: np.ndarray,
) -> np.ndarray:
    """Label each cell as `HOLE`, as `GROUND` if it lies on one of `planes`, or with its surface.

    A watershed of `concavity` gives small regions, which merge where their border's mean is weak, so
    that a single weak point in a crease does not merge two objects. `heights` are those of
    `Planes.compute_heights`.
    """
    seeds = _find_seeds(
        cloud, concavity, _find_plane_cells(cloud, concavity, heights, planes, objectness)
    )
    regions = run_watershed(seeds, concavity, cloud)
    return map_labels(regions, _merge_weak_borders(regions, concavity, cloud))


def find_freestanding_cells(labels: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return the mask of the fully visible components that rise from a plane that encloses them."""
    import cv2

    from tokencut_rt.kernels.cpu.components import label_components

    raised = labels > GROUND
    components, sizes = label_components(raised)
    flat, count = components.ravel(), len(sizes)
    a, b = find_boundary_pairs(raised)
    pair_components, outside = flat[a] + flat[b], np.where(flat[a] == 0, a, b)
    min_enclosed = _MIN_ENCLOSED_FRACTION * np.bincount(pair_components, minlength=count)
    keep = np.zeros(count, bool)
    for height in heights:
        enclosed = (
            np.bincount(pair_components, np.abs(height.take(outside)) < 2, count) > min_enclosed
        )
        if enclosed.any():
            keep |= enclosed & (
                sum_by_label(components, height > _MIN_FREESTANDING_HEIGHT, count) > sizes / 2
            )
    keep[0] = keep[components[[0, -1]]] = keep[components[:, [0, -1]]] = False
    contours = cv2.findContours(raised.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    for contour in contours[0]:
        x, y = contour[0, 0]
        if cv2.contourArea(contour) > 2 * sizes[components[y, x]]:  # hollow: the walls of a bin
            keep[components[y, x]] = False
    return map_labels(components, keep)


def run_watershed(
    seeds: np.ndarray, concavity: np.ndarray, cloud: PointCloud, mask: np.ndarray | None = None
) -> np.ndarray:
    """Grow the labels of `seeds` over bool `mask` or all cells, until they meet at creases or jumps."""
    from tokencut_rt.kernels.cpu.surfaces import fill_watershed

    labels = pad_cells(seeds, 1)
    inverse_depth = pad_cells(
        cloud.inverse_depth if mask is None else cloud.inverse_depth * mask, 1
    )
    jump_cost = _DEGREES_PER_SLOPE * cloud.focal_length
    fill_watershed(labels, pad_cells(concavity, 1), inverse_depth, jump_cost)
    return labels[1:-1, 1:-1].copy()


def compute_concavity(cloud: PointCloud) -> np.ndarray:
    """Return each cell's concave angle in degrees, after subtracting the sensor's noise."""
    from tokencut_rt.kernels.cpu.surfaces import update_concavity_cosines

    cosines, radius = np.ones(cloud.shape, np.float32), _CONCAVITY_RADIUS
    noise = _NOISE_SIGMAS * estimate_noise(cloud.inverse_depth, radius)
    padded = pad_cells(cloud.inverse_depth, radius)
    update_concavity_cosines(padded, radius, cloud.focal_length, noise, cosines)
    return np.arccos(cosines.clip(-1, 1)) * np.float32(180 / np.pi)


def _find_plane_cells(
    cloud: PointCloud,
    concavity: np.ndarray,
    heights: np.ndarray,
    planes: Planes,
    objectness: np.ndarray,
) -> np.ndarray:
    """Return the mask of the cells on `planes`, except thin objects within the planes' tolerance."""
    import cv2

    from tokencut_rt.kernels.cpu.components import label_components

    inverse_depth, on_planes = cloud.inverse_depth, np.zeros(cloud.shape, bool)
    is_measured, is_flat = inverse_depth > 0, concavity < _MAX_GROUND_DEGREES
    is_likely_object = objectness >= _MIN_THIN_OBJECTNESS
    for index, height in enumerate(heights):
        inliers = (np.abs(height) < 1) & is_measured
        if not (inliers & is_likely_object).any():
            on_planes |= inliers
            continue
        if index:
            scale = np.float32(
                2 * _MAX_GROUND_SLOPE / cloud.focal_length / planes.tolerances[index]
            )
            gradient = cv2.morphologyEx(height, cv2.MORPH_GRADIENT, _SQUARE)
            inliers &= (gradient < inverse_depth * scale) | ~is_likely_object
        labels, sizes = label_components(inliers & is_flat)
        is_object = sum_by_label(labels, objectness, len(sizes)) > _MIN_THIN_OBJECTNESS * sizes
        if index == 0 and is_object.any():
            # Measure from the empty ground nearby: a bin's floor and a camera's depth both warp.
            empty = (inliers & (objectness < 1 - _MIN_THIN_OBJECTNESS)).astype(np.float32)
            weight = cv2.blur(empty, _LOCAL_GROUND_WINDOW) + 1e-3
            local_height = height - cv2.blur(height * empty, _LOCAL_GROUND_WINDOW) / weight
            is_object &= sum_by_label(labels, local_height, len(sizes)) > _MIN_THIN_HEIGHT * sizes
        on_planes |= inliers & ~map_labels(labels, is_object) if is_object.any() else inliers
    return on_planes


def _find_seeds(cloud: PointCloud, concavity: np.ndarray, on_plane: np.ndarray) -> np.ndarray:
    """Return the watershed's seed labels: the ground, and each smooth region off the planes."""
    import cv2

    from tokencut_rt.kernels.cpu.components import label_components

    inverse_depth = cloud.inverse_depth
    ground = on_plane & (concavity < _MAX_GROUND_DEGREES)
    jump_ratio = np.float32(1 + _MIN_JUMP_SLOPE / cloud.focal_length)
    at_jump = cv2.dilate(inverse_depth, _SQUARE) > inverse_depth * jump_ratio
    smooth = (inverse_depth > 0) & (concavity < _MAX_SEED_DEGREES) & ~on_plane & ~at_jump
    labels, sizes = label_components(cv2.erode(smooth.view(np.uint8), _SQUARE[:2, :2]).view(bool))
    keep = sizes >= _MIN_SEED_CELLS
    seeds = map_labels(labels, np.where(keep, keep.cumsum() + GROUND, HOLE))
    return seeds + cv2.morphologyEx(ground.view(np.uint8), cv2.MORPH_OPEN, _SQUARE)  # adds `GROUND`


def _merge_weak_borders(
    regions: np.ndarray, concavity: np.ndarray, cloud: PointCloud
) -> np.ndarray:
    """Merge `regions` greedily by ascending mean border strength, and return each one's new label."""
    labels, inverse_depth, angles = regions.ravel(), cloud.inverse_depth.ravel(), concavity.ravel()
    a, b = find_boundary_pairs(np.maximum(regions, GROUND))
    between_surfaces = (labels[a] > GROUND) & (labels[b] > GROUND)
    a, b = a[between_surfaces], b[between_surfaces]
    slope = np.abs(inverse_depth[a] - inverse_depth[b]) / inverse_depth[a] * cloud.focal_length
    jump = (slope - _MIN_JUMP_SLOPE / 2) * _DEGREES_PER_SLOPE
    strength = np.max([angles[a], angles[b], jump], axis=0).clip(max=_MAX_BORDER_DEGREES)
    count = max(int(labels.max()), GROUND) + 1
    low, high = np.minimum(labels[a], labels[b], dtype=int), np.maximum(labels[a], labels[b])
    pairs, indices = np.unique(low * count + high, return_inverse=True)

    borders: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)  # (total strength, length)
    queue: list[tuple[float, int, int, int]] = []

    def add_border(first: int, second: int, total: float, length: int) -> None:
        previous_total, previous_length = borders[first].get(second, (0, 0))
        total, length = total + previous_total, length + previous_length
        borders[first][second] = borders[second][first] = total, length
        mean = (total + _MAX_BORDER_DEGREES) / (length + 1)  # the prior penalises short borders
        if mean < _MIN_CREASE_DEGREES:
            heapq.heappush(queue, (mean, first, second, length))

    totals, lengths = np.bincount(indices, strength).tolist(), np.bincount(indices).tolist()
    for pair, total, length in zip(pairs.tolist(), totals, lengths, strict=True):
        add_border(pair // count, pair % count, total, length)
    roots = np.arange(count)
    while queue:
        _, target, source, length = heapq.heappop(queue)
        if borders[target].get(source, (0, 0))[1] != length:
            continue  # a stale entry: the border has changed since it was queued
        roots[roots == source] = target
        for neighbour, border in borders.pop(source).items():
            del borders[neighbour][source]
            if neighbour != target:
                add_border(target, neighbour, *border)
    return np.unique(roots, return_inverse=True)[1]
