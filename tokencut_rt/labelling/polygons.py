"""Conversion of a mask to polygons with few enough vertices for manual editing."""

from functools import reduce

import numpy as np

from tokencut_rt.errors import import_optional

MAX_VERTICES = 100
# Each of these two simplifications costs about one point of IoU.
_RELATIVE_TOLERANCE = 0.015  # the maximum displacement of a contour, relative to sqrt(mask area)
_MIN_CONTOUR_FRACTION = 0.01  # of the mask's area; smaller components and holes are dropped


def extract_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return an (n, 2) array of pixel corners for each component of `mask`, largest first.

    Neither COCO nor YOLO supports holes, so each hole is joined to its outer contour by a zero-width
    bridge.
    """
    cv2 = import_optional("cv2")
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return []
    crop = np.pad(mask[top : top + height, left : left + width].view(np.uint8), 1)
    # Trace a grid of pixel corners: contours through pixel centres would erode by half a pixel.
    corners = crop[:-1, :-1] | crop[:-1, 1:] | crop[1:, :-1] | crop[1:, 1:]
    contours, hierarchy = cv2.findContours(
        corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
    )
    areas = np.array([cv2.contourArea(contour) for contour in contours])
    mask_area, parents = np.count_nonzero(crop), hierarchy[0, :, 3]
    order = np.argsort(-areas, kind="stable")
    indices = [index for index in order if areas[index] >= _MIN_CONTOUR_FRACTION * mask_area]
    indices = indices[: MAX_VERTICES // 8] or [order[0]]

    tolerance = max(0.75, _RELATIVE_TOLERANCE * mask_area**0.5)
    while True:
        rings = {index: _simplify_contour(contours[index], tolerance) for index in indices}
        polygons = [
            merge_polygons([ring, *(rings[hole] for hole in indices if parents[hole] == index)])
            for index, ring in rings.items()
            if parents[index] < 0
        ]
        if sum(len(polygon) + 2 for polygon in polygons) - 2 <= MAX_VERTICES:
            return polygons
        tolerance *= 1.25


def merge_polygons(polygons: list[np.ndarray]) -> np.ndarray:
    """Join `polygons` into one, by zero-width bridges between their nearest vertices."""
    return reduce(_insert_ring, polygons)


def _insert_ring(polygon: np.ndarray, ring: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(polygon[:, None] - ring, axis=2)
    polygon_index, ring_index = divmod(int(distances.argmin()), len(ring))
    ring = np.roll(ring, -ring_index, axis=0)
    return np.concatenate([polygon[: polygon_index + 1], ring, ring[:1], polygon[polygon_index:]])


def _simplify_contour(contour: np.ndarray, tolerance: float) -> np.ndarray:
    """Apply Douglas-Peucker. A contour so thin that it would collapse becomes its bounding rectangle."""
    cv2 = import_optional("cv2")
    points = cv2.approxPolyDP(contour, tolerance, True)[:, 0]
    if len(points) > 3 or cv2.contourArea(points) >= 0.8 * cv2.contourArea(contour) > 0:
        return points
    rectangle = np.rint(cv2.boxPoints(cv2.minAreaRect(contour))).astype(contour.dtype)
    return rectangle.clip(contour.min((0, 1)), contour.max((0, 1)))
