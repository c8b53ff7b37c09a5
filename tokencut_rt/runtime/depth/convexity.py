"""Geometric tests of whether two surfaces belong to one object."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud, cross_rows

_SAMPLE_COUNT = 24  # cells for each surface
_NORMAL_RADIUS = 2  # cells
_MAX_COPLANAR_SINE = np.sin(np.radians(8))
_MIN_CONCAVE_SINE = np.sin(np.radians(14))
# Fractions of the pairs of points on two surfaces, tuned on half of the mOSD frames.
_MAX_CONCAVE_FRACTION = 0.07
_MIN_COPLANAR_FRACTION = 0.15
_MAX_FREE_SPACE_FRACTION = 0.1
_MIN_OCCLUDED_FRACTION = 0.75
_MIN_WIDTH_RATIO = 0.7
_DEPTH_TOLERANCE = 0.01  # a fraction of the distance
_STRATA = (
    np.arange(_SAMPLE_COUNT) + np.random.default_rng(0).random(_SAMPLE_COUNT)
) / _SAMPLE_COUNT
_LINE_ORDER = np.random.default_rng(0).permutation(_SAMPLE_COUNT)


class ConvexPairs(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    is_coplanar: np.ndarray  # whether they continue a plane or a straight ridge
    is_gap_occluded: np.ndarray  # by a third surface
    relative_gaps: np.ndarray  # the distance between them, divided by the sum of their diameters


class SurfaceSamples:
    """Points with normals, sampled from each labelled surface that is wide enough to have normals.

    The methods take pairs of surfaces as two label arrays `a` and `b`, and return a value for each.
    """

    def __init__(self, cloud: PointCloud, labels: np.ndarray, label_count: int) -> None:
        import cv2

        self._cloud, self._labels = cloud, labels
        radius, short_labels = _NORMAL_RADIUS, labels.astype(np.uint16)
        window = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
        minima = cv2.erode(short_labels, window, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
        cells = np.flatnonzero((minima == cv2.dilate(short_labels, window)) & (minima > 0))
        cell_labels = short_labels.take(cells)
        cells = cells[np.argsort(cell_labels, kind="stable")]
        counts = np.bincount(cell_labels, minlength=label_count)
        self.has_samples = valid = counts > 0
        indices = (counts.cumsum() - counts)[:, None] + (counts[:, None] * _STRATA).astype(int)
        centres = cells[indices[valid]].ravel()
        steps = radius * np.array([[0], [labels.shape[1]], [-labels.shape[1]], [1], [-1]])
        depths = 1 / cloud.inverse_depth.take(centres + steps)
        points, below, above, right, left = (
            cloud.rays.reshape(-1, 3).take(centres + steps, 0) * depths[..., None]
        )
        normals = cross_rows(below - above, right - left)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        self._cells = np.zeros((label_count, 2, _SAMPLE_COUNT), np.int64)
        self._cells[valid] = np.stack(np.divmod(cells[indices[valid]], labels.shape[1]), axis=1)
        self._samples = np.zeros((label_count, 6, _SAMPLE_COUNT), np.float32)
        self._samples[valid] = (
            np.hstack([points, normals]).reshape(-1, _SAMPLE_COUNT, 6).swapaxes(1, 2)
        )

    def compute_self_concavity(self) -> np.ndarray:
        """Return each surface's fraction of point pairs that face each other, as inside a bowl."""
        return self._self_comparison[1]

    def compute_concavity(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the fraction of point pairs in which one lies above the other's tangent plane.

        It is near 0 for two faces of a convex solid, and NaN if a surface has no samples.
        """
        return np.where(self.has_samples[a] & self.has_samples[b], self._compare(a, b)[0], np.nan)

    def find_convex_pairs(self, a: np.ndarray, b: np.ndarray) -> ConvexPairs:
        """Return the pairs that fit one convex solid, with no free space observed inside it."""
        from tokencut_rt.kernels.cpu.surface_pairs import trace_connecting_lines

        keep = self.has_samples[a] & self.has_samples[b]
        a, b, lines = a[keep], b[keep], np.empty((np.count_nonzero(keep), 2))
        scene = self._labels, self._cloud.inverse_depth, self._cells
        trace_connecting_lines(*scene, _LINE_ORDER, a, b, _DEPTH_TOLERANCE, lines)
        keep = lines[:, 0] <= _MAX_FREE_SPACE_FRACTION
        a, b, is_occluded = a[keep], b[keep], lines[keep, 1] >= _MIN_OCCLUDED_FRACTION
        concavity, _, coplanarity, gaps, _ = self._compare(a, b)
        # The samples lie this far inside the surfaces' outlines.
        margins = _NORMAL_RADIUS * self._samples[:, 2, 0] / self._cloud.focal_length
        diameters = self._self_comparison[4] + 2 * margins
        relative_gaps = (gaps - margins[a] - margins[b]) / (diameters[a] + diameters[b])
        columns = a, b, coplanarity >= _MIN_COPLANAR_FRACTION, is_occluded, relative_gaps
        return ConvexPairs(*(column[concavity <= _MAX_CONCAVE_FRACTION] for column in columns))

    def has_similar_width(self, a: int, b: np.ndarray) -> np.ndarray:
        """Return whether the widths match, perpendicular to the line between the surfaces' centres."""
        cells = self._cells
        perpendicular = ((cells[b].mean(2) - cells[a].mean(1))[:, ::-1] * (1, -1))[:, None]
        widths = [(perpendicular @ cells[labels])[:, 0].std(1) for labels in (a, b)]
        similar = np.minimum(*widths) > _MIN_WIDTH_RATIO * np.maximum(*widths)
        return similar & self.has_samples[a] & self.has_samples[b]

    @cached_property
    def _self_comparison(self) -> np.ndarray:
        labels = np.arange(len(self.has_samples))
        return self._compare(labels, labels)

    def _compare(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the five columns of `compare_tangent_planes` as rows."""
        from tokencut_rt.kernels.cpu.surface_pairs import compare_tangent_planes

        out, pairs = np.empty((len(a), 5)), map(np.ascontiguousarray, (a, b))
        compare_tangent_planes(self._samples, *pairs, _MIN_CONCAVE_SINE, _MAX_COPLANAR_SINE, out)
        return out.T
