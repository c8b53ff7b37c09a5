"""RGB-D instance segmentation: depth splits the scene into surfaces, and colour groups them.

`colour_labels` is the label image of the objects detected from colour, on the cloud's cells.
"""

import numpy as np

from tokencut_rt.runtime.depth import surfaces
from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.evidence import ColourEvidence
from tokencut_rt.runtime.depth.grouping import merge_surfaces, split_surfaces
from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.depth.label_images import (
    average_by_label,
    compute_label_boxes,
    count_labels,
    count_overlaps,
    find_boundary_pairs,
    map_labels,
    sum_by_label,
)
from tokencut_rt.runtime.depth.planes import SAMPLE_STRIDE, find_planes
from tokencut_rt.runtime.depth.surfaces import GROUND, HOLE
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.resampling import resize_bilinear

_MAX_SURFACES = 200
# The RANSAC weight of a cell on an object. It is above 0, so that a table detected as one is found.
_OBJECT_PLANE_WEIGHT = 0.2
# Tuned on half of the mOSD frames, and by inspection of desks and bins.
_MIN_SURFACE_OBJECTNESS = 0.4
_MIN_CELL_OBJECTNESS = 0.1
_FREESTANDING_OBJECTNESS = 0.85  # assigned to an object that depth alone detects
_MIN_GROUPING_SCORE = 0.5  # of a colour mask that splits or merges surfaces
_MAX_DISTANCE_RATIO = 2  # of a surface's distance to the objects' median
_MAX_SPLIT_METRES = 0.8  # a larger object is a person or furniture, which is not convex
_MIN_EXPLAINED_FRACTION = 0.3  # of a colour mask; if depth explains less, it missed the object
_MIN_TABLE_FRACTION = 0.15  # of the image; a colour mask with this much ground is the support
_MIN_DOMINANT_FRACTION = 0.7  # of the labelled cells in a colour mask, to assign it to one object
_FRINGE_CELLS = 7  # how far a colour mask may extend onto the ground
_MIN_FLAT_FRACTION = 0.03  # of a colour mask, that is ground beyond its fringe
_HALF_CONFIDENCE_CELLS = 25  # the size at which an object's confidence is halved
_UNMATCHED_CONFIDENCE = 0.65  # of a depth object that matches no colour mask
_MIN_DEPTH_CONFIDENCE = 0.5  # a depth object under this is replaced by a colour mask


def segment_rgbd(
    depth: DepthMap, evidence: ColourEvidence, allowed: np.ndarray | None = None
) -> Instances:
    """Segment the objects, by descending confidence. `allowed` is a bool mask that spans the image."""
    cloud = PointCloud.from_depth(depth)
    objectness = resize_bilinear(evidence.objectness, cloud.shape)
    colour_labels = evidence.paint_labels(cloud.shape)
    concavity = surfaces.compute_concavity(cloud)
    planes = find_planes(
        cloud, 1 - (1 - _OBJECT_PLANE_WEIGHT) * objectness[::SAMPLE_STRIDE, ::SAMPLE_STRIDE]
    )
    heights = planes.compute_heights(cloud)
    labels = surfaces.find_surfaces(cloud, concavity, heights, planes, objectness)
    freestanding = surfaces.find_freestanding_cells(labels, heights)
    objectness = np.maximum(objectness, np.float32(_FREESTANDING_OBJECTNESS) * freestanding)
    ground = labels == GROUND
    in_roi = None if allowed is None else resize_bilinear(allowed, cloud.shape) > 0.5
    colour = _ColourObjects(colour_labels, len(evidence.scores) + 1, ground)
    labels = _filter_surfaces(
        labels if in_roi is None else labels * in_roi, colour, objectness, cloud
    )

    confident_labels = colour_labels * (
        colour_labels <= np.count_nonzero(evidence.scores >= _MIN_GROUPING_SCORE)
    )
    labels = split_surfaces(labels, confident_labels, cloud, concavity)
    labels = merge_surfaces(labels, confident_labels, evidence, cloud)
    labels *= objectness >= _MIN_CELL_OBJECTNESS
    labels = _fill_gaps(labels, colour, cloud.inverse_depth == 0, ground)
    overlaps = count_overlaps(labels, colour_labels, (labels.max() + 1, len(colour.sizes)))
    confidence = _compute_confidence(labels, overlaps, evidence.scores, objectness)

    is_explained = np.append(False, confidence >= _MIN_DEPTH_CONFIDENCE)
    is_missed = _find_missed_objects(colour, overlaps[is_explained])
    if is_missed.any():
        missed = map_labels(colour_labels, is_missed) & ~map_labels(labels, is_explained)
        labels = np.where(missed, colour_labels + len(confidence), labels)
    confidence = np.append(confidence, evidence.scores).astype(np.float32)
    return _create_instances(labels if in_roi is None else labels * in_roi, confidence, cloud)


def segment_coarse_masks(depth: DepthMap, masks: np.ndarray, confidence: np.ndarray) -> Instances:
    """Segment the objects inside coarse bool `masks`. Each inherits the `confidence` of its mask."""
    if not len(masks):
        return Instances(PackedMasks.from_crops([], depth.size_hw), confidence)
    instances = segment_rgbd(depth, ColourEvidence.from_masks(masks, confidence))
    min_confidence = min(_MIN_DEPTH_CONFIDENCE, confidence.min())
    instances = instances.select_objects(instances.confidence >= min_confidence)
    overlaps = np.einsum("nyx,myx->nm", instances.to_grid_masks(masks.shape[1:]), masks.astype(int))
    inherited = confidence[overlaps.argmax(1)]
    order = np.argsort(-inherited, kind="stable")
    return Instances(instances.masks, inherited).select_objects(order[overlaps.any(1)[order]])


class _ColourObjects:
    """The label image of the objects detected from colour, and each label's cell counts."""

    def __init__(self, labels: np.ndarray, count: int, ground: np.ndarray) -> None:
        self.labels, self.sizes = labels, count_labels(labels, count)
        self.ground_sizes = sum_by_label(labels, ground, count)
        # Such a mask covers too much ground to be an object that lies on it.
        self.is_table = self.ground_sizes >= _MIN_TABLE_FRACTION * labels.size


def _create_instances(labels: np.ndarray, confidence: np.ndarray, cloud: PointCloud) -> Instances:
    """Upsample the `labels` that occur, renumbered by descending `confidence`."""
    order = np.argsort(-confidence, kind="stable")
    order = order[count_labels(labels, len(confidence) + 1)[order + 1] > 0]
    ranks = np.zeros(len(confidence) + 1, np.int32)
    ranks[order + 1] = np.arange(1, len(order) + 1)
    masks = cloud.upsample_labels(map_labels(labels, ranks), len(order))
    instances = Instances(masks, confidence[order])
    # A single cell may lose every vote.
    return instances if masks.areas.all() else instances.select_objects(masks.is_nonempty)


def _filter_surfaces(
    labels: np.ndarray, colour: _ColourObjects, objectness: np.ndarray, cloud: PointCloud
) -> np.ndarray:
    """Keep the surfaces of objects that are near and small enough to split, relabelled from 1."""
    labels = np.maximum(labels - GROUND, HOLE)
    overlaps = count_overlaps(labels, colour.labels, (labels.max() + 1, len(colour.sizes)))
    sizes = overlaps.sum(1)
    keep = average_by_label(labels, objectness, sizes) > _MIN_SURFACE_OBJECTNESS
    if keep.any():
        inverse_depths = average_by_label(labels, cloud.inverse_depth, sizes)
        order = inverse_depths.argsort()
        cumulative_sizes = (sizes * keep)[order].cumsum()
        median = inverse_depths[order[cumulative_sizes.searchsorted(cumulative_sizes[-1] / 2)]]
        keep &= inverse_depths * _MAX_DISTANCE_RATIO > median
        is_oversized = _find_oversized_objects(colour, labels > 0, overlaps[1:].sum(0), cloud)
        keep &= 2 * overlaps[:, is_oversized].sum(1) < sizes
    keep[np.argsort(-sizes * keep)[_MAX_SURFACES:]] = False
    return map_labels(labels, keep.cumsum() * keep)


def _find_oversized_objects(
    colour: _ColourObjects, raised: np.ndarray, raised_sizes: np.ndarray, cloud: PointCloud
) -> np.ndarray:
    """Return whether each colour object is too large to split. `raised` are the cells off the ground."""
    boxes = compute_label_boxes(colour.labels, len(colour.sizes))
    long_sides = (boxes[:, 2:] - boxes[:, :2]).max(1) / cloud.focal_length
    inverse_depths = average_by_label(colour.labels, cloud.inverse_depth * raised, raised_sizes)
    is_raised = colour.ground_sizes < _MIN_EXPLAINED_FRACTION * colour.sizes
    return (long_sides > _MAX_SPLIT_METRES * inverse_depths) & is_raised


def _fill_gaps(
    labels: np.ndarray, colour: _ColourObjects, holes: np.ndarray, ground: np.ndarray
) -> np.ndarray:
    """Assign to each object the holes and ground that it encloses, or that adjoin it under its colour mask.

    Examples are a specular highlight, and the bottom of a bowl.
    """
    import cv2

    from tokencut_rt.kernels.cpu.components import label_components

    overlaps = count_overlaps(colour.labels, labels, (len(colour.sizes), labels.max() + 1))
    overlaps[0] = overlaps[:, 0] = 0
    dominant = overlaps.argmax(1) * (overlaps.max(1) > _MIN_DOMINANT_FRACTION * overlaps.sum(1))
    candidates = map_labels(colour.labels, dominant) * (labels == 0)
    is_candidate = candidates > 0
    # Every mask's fringe is ground. Ground in its interior means a partly flat or transparent object.
    window = np.ones((_FRINGE_CELLS, _FRINGE_CELLS), np.uint8)
    interior_ground = cv2.erode((is_candidate & ground).view(np.uint8), window).view(bool)
    is_flat = average_by_label(colour.labels, interior_ground, colour.sizes) > _MIN_FLAT_FRACTION
    patches, patch_sizes = label_components(
        is_candidate & (holes | map_labels(colour.labels, is_flat & ~colour.is_table))
    )
    a, b = find_boundary_pairs(labels > 0)  # one cell of each pair is on an object
    inner, outer = np.where(labels.take(a) > 0, (a, b), (b, a))
    adjoins = (
        np.bincount(
            patches.take(outer), candidates.take(outer) == labels.take(inner), len(patch_sizes)
        )
        > 0
    )
    adjoins[0] = False
    labels = labels + candidates * map_labels(patches, adjoins)

    gaps, gap_sizes = label_components(labels == 0)
    a, b = find_boundary_pairs(labels > 0)
    pair_gaps, pair_labels = (image.take(a) + image.take(b) for image in (gaps, labels))
    enclosing = np.zeros(len(gap_sizes), int)
    enclosing[pair_gaps] = pair_labels
    enclosing[pair_gaps[enclosing[pair_gaps] != pair_labels]] = 0
    enclosing[np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]])] = 0
    if not enclosing.any():
        return labels
    enclosing *= average_by_label(gaps, holes | is_candidate, gap_sizes) > 0.5
    return labels + map_labels(gaps, enclosing)


def _compute_confidence(
    labels: np.ndarray, overlaps: np.ndarray, scores: np.ndarray, objectness: np.ndarray
) -> np.ndarray:
    """Score labels 1 to n by their objectness and size, and by their `overlaps` with the colour masks."""
    sizes = overlaps.sum(1)
    iou = overlaps / (sizes[:, None] + overlaps.sum(0) - overlaps).clip(1)
    match = (iou[:, 1:] * scores).max(1, initial=0)
    base = (
        np.sqrt(average_by_label(labels, objectness, sizes))
        * sizes
        / (sizes + _HALF_CONFIDENCE_CELLS)
    )
    factor = _UNMATCHED_CONFIDENCE + (1 - _UNMATCHED_CONFIDENCE) * match
    return np.maximum(match, base * factor)[1:]


def _find_missed_objects(colour: _ColourObjects, overlaps: np.ndarray) -> np.ndarray:
    """Return whether depth missed each colour object: a flat, transparent or far one, but no table.

    `overlaps` has the cells of each confident depth object in each colour object.
    """
    missed = overlaps.sum(0) < _MIN_EXPLAINED_FRACTION * colour.sizes
    return missed & ~colour.is_table if len(overlaps) else missed
