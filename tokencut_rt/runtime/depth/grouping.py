"""Splitting surfaces and merging them into objects, where geometry and colour agree.

`colour_labels` is the label image of the objects detected from colour, on the cloud's cells.
"""

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.convexity import SurfaceSamples
from tokencut_rt.runtime.depth.evidence import ColourEvidence
from tokencut_rt.runtime.depth.label_images import (
    compute_label_boxes,
    count_labels,
    count_overlaps,
    map_labels,
)
from tokencut_rt.runtime.depth.surfaces import run_watershed

# All were tuned on half of the mOSD frames, and by inspection of desks and bins.
# The colour affinity that each kind of merge requires: the weaker the depth cue, the higher.
_MIN_FRAGMENT_AFFINITY = 0.2
_MIN_SHAPE_AFFINITY = 0.4
_MIN_ATTACHMENT_AFFINITY = 0.6
_MIN_CONFIDENT_AFFINITY = 0.95

_MAX_FRAGMENT_CELLS = 80
_MAX_HANDLE_FRACTION = 0.15  # of the object that a handle or a cap is attached to
_MAX_EXHAUSTIVE_SURFACES = 40  # all pairs of this many largest surfaces are tested for convexity
_MIN_BOWL_CONCAVITY = 0.1
_MAX_EXTERIOR_RATIO = 3  # of a cup's exterior to its visible interior
_MIN_ENCLOSED_FRACTION = 0.75  # of the perimeter of an object in a bowl, that borders the bowl
_MIN_OCCLUDING_FRACTION = 0.3  # of that perimeter, that is in front of the bowl
_MIN_OCCLUDING_SLOPE = 2
# Coplanar surfaces are common in a pile, so most of a merged object must be visible. The limit on the
# gap, relative to the surfaces' diameters, grows with the square root of their colour affinity.
_MAX_RELATIVE_GAP, _RELATIVE_GAP_PER_AFFINITY = 0.6, 3
_MAX_COARSE_RELATIVE_GAP = 0.9  # sharing a coarse mask says nothing about a gap

_MIN_SPLIT_CELLS = 150
_MIN_SPLIT_CONCAVITY = 0.12


def split_surfaces(
    labels: np.ndarray, colour_labels: np.ndarray, cloud: PointCloud, concavity: np.ndarray
) -> np.ndarray:
    """Split each surface that contains several colour objects, unless they are jointly convex.

    A camera that blurs depth hides the crease between two cups, whereas a box with a print on it is
    convex.
    """
    overlaps = count_overlaps(labels, colour_labels)
    surface_count, colour_count = overlaps.shape
    is_seed = (overlaps >= _MIN_SPLIT_CELLS) & (2 * overlaps > overlaps.sum(0))
    is_seed[0] = is_seed[:, 0] = False
    is_seed[is_seed.sum(1) < 2] = False
    if not is_seed.any():
        return labels
    seed_surfaces = np.append(0, np.nonzero(is_seed)[0])
    seeds = map_labels(labels * colour_count + colour_labels, is_seed.cumsum() * is_seed.ravel())
    samples = SurfaceSamples(cloud, seeds, len(seed_surfaces))
    a, b = np.nonzero(np.triu(seed_surfaces == seed_surfaces[:, None], 1))
    separate = samples.compute_concavity(a, b) > _MIN_SPLIT_CONCAVITY
    groups = _DisjointSets(len(seed_surfaces))
    groups.merge_pairs(a[~separate], b[~separate])
    if not separate.any():
        return labels
    mask = map_labels(labels, is_seed.any(1))
    grown = run_watershed(map_labels(seeds, groups.roots), concavity, cloud, mask)
    labels, count = (
        np.where(grown, grown + surface_count, labels),
        surface_count + len(seed_surfaces),
    )
    return map_labels(labels, _make_consecutive(np.arange(count), count_labels(labels, count)))


def merge_surfaces(
    labels: np.ndarray, colour_labels: np.ndarray, evidence: ColourEvidence, cloud: PointCloud
) -> np.ndarray:
    """Convert surface `labels` to object labels. Label 0 stays 0."""
    graph = _SurfaceGraph(labels, colour_labels, evidence, cloud)
    graph.merge_convex_pairs()
    graph.merge_bowls()
    graph.merge_confident_pairs()
    graph.merge_small_surfaces()
    return map_labels(labels, _make_consecutive(graph.groups.roots, graph.sizes))


class _SurfaceGraph:
    """The depth and colour cues for each pair of surfaces, and the rules that merge them."""

    def __init__(
        self, labels: np.ndarray, colour: np.ndarray, evidence: ColourEvidence, cloud: PointCloud
    ) -> None:
        overlaps = count_overlaps(labels, colour)
        self.sizes = overlaps.sum(1)
        count = len(self.sizes)
        self.groups, self.is_coarse = _DisjointSets(count), evidence.is_coarse
        self.samples = SurfaceSamples(cloud, labels, count)
        self.is_bowl = self.samples.compute_self_concavity() > _MIN_BOWL_CONCAVITY
        self.border, occluding = _measure_borders(labels, count, cloud)

        self.boxes = compute_label_boxes(labels, count)

        probabilities = evidence.compute_affinities(labels, count)
        self.is_confident = np.minimum(probabilities, probabilities.T) > _MIN_CONFIDENT_AFFINITY
        # Lying in one detected mask is a weaker cue, because such a mask often covers a stack.
        coverage = overlaps[:, 1:] / self.sizes[:, None].clip(1)
        coverage[0] = 0
        self.affinity = np.maximum(probabilities, coverage @ coverage.T)
        self.mutual_affinity = np.minimum(self.affinity, self.affinity.T)

        # The detector includes an object that stands in a bowl in the bowl's mask.
        perimeter = self.border.sum(1)
        enclosed = (self.border * (self.mutual_affinity > _MIN_SHAPE_AFFINITY)).sum(1)
        in_front = occluding[:, self.is_bowl].sum(1) > _MIN_OCCLUDING_FRACTION * perimeter
        self.in_bowl = (enclosed > _MIN_ENCLOSED_FRACTION * perimeter) & in_front & ~self.is_bowl

    def merge_convex_pairs(self) -> None:
        """Merge surfaces of one convex solid: a box that continues behind a can, or a tin and its lid."""
        samples, affinity = self.samples, self.mutual_affinity
        ranks = self.sizes.argsort().argsort()
        large = samples.has_samples & (ranks >= len(ranks) - _MAX_EXHAUSTIVE_SURFACES)
        a, b = np.nonzero(np.triu((affinity > _MIN_SHAPE_AFFINITY) | np.outer(large, large), 1))
        a, b, is_coplanar, is_gap_occluded, relative_gaps = samples.find_convex_pairs(a, b)
        merge = is_coplanar & (is_gap_occluded | (affinity[a, b] > _MIN_SHAPE_AFFINITY))
        merge |= affinity[a, b] > _MIN_ATTACHMENT_AFFINITY
        max_gaps = _MAX_RELATIVE_GAP + _RELATIVE_GAP_PER_AFFINITY * np.sqrt(affinity[a, b])
        merge &= relative_gaps < (_MAX_COARSE_RELATIVE_GAP if self.is_coarse else max_gaps)
        self.groups.merge_pairs(a[merge], b[merge])

    def merge_bowls(self) -> None:
        """Merge the interior of each bowl or cup with its exterior and its bottom."""
        for bowl in np.flatnonzero(self.is_bowl).tolist():
            border, affinity = self.border[bowl], self.mutual_affinity[bowl]
            near = np.flatnonzero((border > 0) & (affinity > _MIN_SHAPE_AFFINITY) & ~self.in_bowl)
            exteriors = near[self.samples.has_similar_width(bowl, near)]
            if len(exteriors):
                self.groups.merge_pairs(bowl, exteriors[border[exteriors].argmax()])
            is_small = self.sizes[near] < _MAX_EXTERIOR_RATIO * self.sizes[bowl]
            attached = near[(affinity[near] > _MIN_ATTACHMENT_AFFINITY) & is_small]
            self.groups.merge_pairs(np.full_like(attached, bowl), attached)

    def merge_confident_pairs(self) -> None:
        """Merge adjacent surfaces with a very high colour affinity, regardless of geometry."""
        outside_bowls = np.outer(~self.in_bowl, ~self.in_bowl)
        self.groups.merge_pairs(*np.nonzero(self.is_confident & (self.border > 0) & outside_bowls))

    def merge_small_surfaces(self) -> None:
        """Merge each fragment, handle or cap into the group with the highest contact times affinity."""
        roots, count = self.groups.roots, len(self.sizes)
        has_candidate = (self.affinity > _MIN_FRAGMENT_AFFINITY) & (roots[:, None] != roots)
        centres = (self.boxes[:, None, :2] + self.boxes[:, None, 2:]) / 2
        is_inside = ((self.boxes[:, :2] <= centres) & (centres <= self.boxes[:, 2:])).all(2)
        order = np.argsort(self.sizes)
        for surface in order[has_candidate.any(1)[order]]:
            group_sizes = np.bincount(roots, self.sizes, count)[roots]
            in_group, affinity = roots == roots[surface], self.affinity[surface]
            contact = self.border[in_group].sum(0)
            if group_sizes[surface] <= _MAX_FRAGMENT_CELLS:
                eligible = affinity > _MIN_FRAGMENT_AFFINITY
                # A fragment in a bowl's bottom may have no border with the bowl.
                contact = contact + (is_inside[surface] & (affinity > _MIN_ATTACHMENT_AFFINITY))
            else:
                eligible = self.mutual_affinity[surface] > _MIN_ATTACHMENT_AFFINITY
                eligible &= group_sizes[surface] < _MAX_HANDLE_FRACTION * group_sizes
                eligible &= ~self.in_bowl[surface]
            votes = np.bincount(roots, contact * affinity * (eligible & ~in_group), count)
            if votes.any():
                self.groups.merge_pairs(votes.argmax(), surface)


class _DisjointSets:
    """Sets of the integers below `count`. `roots` has each one's representative."""

    def __init__(self, count: int) -> None:
        self.roots = np.arange(count)

    def merge_pairs(self, a: ArrayLike, b: ArrayLike) -> None:
        for target, source in zip(np.ravel(a), np.ravel(b), strict=True):
            if self.roots[source] != self.roots[target]:
                self.roots[self.roots == self.roots[source]] = self.roots[target]


def _measure_borders(labels: np.ndarray, count: int, cloud: PointCloud) -> np.ndarray:
    """Return two (count, count) matrices: each border's length, and the length where the row occludes.

    Surfaces are adjacent across narrow holes, which most cameras leave along object edges.
    """
    from tokencut_rt.kernels.cpu.surface_pairs import measure_borders

    matrices, ratio = (
        np.zeros((2, count, count), np.int32),
        1 + _MIN_OCCLUDING_SLOPE / cloud.focal_length,
    )
    measure_borders(labels, cloud.inverse_depth, ratio, *matrices)
    return matrices


def _make_consecutive(roots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Renumber `roots` from 1, skipping those whose members all have `sizes` of 0. Root 0 stays 0."""
    used = np.bincount(roots, sizes) > 0
    used[0] = False
    return used.cumsum()[roots]
