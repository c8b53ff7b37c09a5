"""The division of an image into overlapping tiles, and the merging of their objects."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.runtime.detector.selection import MIN_UNCOVERED_FRACTION
from tokencut_rt.runtime.structures.boxes import Box, compute_box_iou
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.region import Crop

_MIN_OVERLAP_FRACTION = 0.2  # of a tile's side, as in SAHI (Akyon et al., 2022)
_SEAM_MARGIN_PATCHES = 0.5  # one mask cell: a truncated mask may end this far before the edge
_MIN_SEAM_IOU = 0.6  # of two views of one object, in the area that both tiles cover
_MAX_DUPLICATE_IOU = 0.5  # of boxes; the usual threshold of non-maximum suppression
_JOINED_PRIORITY_FACTOR = 0.8  # no tile saw all of a joined object; tuned on half of a COCO sample
_MIN_FINE_TILE_ZOOM = 2  # over the whole view; from here on, a joined mask is the more exact one
_MIN_RESOLVED_PATCHES = 2  # the detector misses most objects with a smaller area


@dataclass(frozen=True, eq=False)
class ViewObject:
    """An object that was detected in a tile or in the whole view, in the image's coordinates."""

    mask: PackedMasks  # one nonempty mask
    confidence: float
    descriptor: np.ndarray | None
    view: Box
    truncated_sides: tuple[int, ...] = ()  # the indices in `view` of the seams that it reaches
    priority_factor: float = 1

    @property
    def priority(self) -> float:
        """The score by which one object suppresses another."""
        return self.confidence * self.priority_factor

    @property
    def box(self) -> np.ndarray:
        return self.mask.xyxy[0]

    @property
    def area(self) -> int:
        return int(self.mask.areas[0])


def compute_tile_boxes(size_hw: tuple[int, int], tile_size: int) -> list[Box]:
    """Return evenly spaced tiles of one size that cover the image, or none if one would."""
    if max(size_hw) <= tile_size:
        return []
    spans = []
    for length in size_hw:
        side = min(tile_size, length)
        count = 1 + math.ceil((length - side) / int(side * (1 - _MIN_OVERLAP_FRACTION) + 0.5))
        starts = np.linspace(0, length - side, count).round().astype(int).tolist()
        spans.append([(start, start + side) for start in starts])
    return [(left, top, right, bottom) for top, bottom in spans[0] for left, right in spans[1]]


def map_view_objects(
    detections: GridDetections, geometry: Geometry, view: Box, size_hw: tuple[int, int]
) -> Iterator[ViewObject]:
    """Yield the `detections` of the box `view`, whose geometry is given, in an image of `size_hw`."""
    masks = detections.to_packed_masks(geometry).clip_to_crop(Crop(view, size_hw, None), view[:2])
    margin = _SEAM_MARGIN_PATCHES * max(geometry.source_hw) / max(geometry.grid_hw)
    is_seam = np.not_equal(view, (0, 0, size_hw[1], size_hw[0]))
    is_truncated = is_seam & (np.abs(masks.xyxy - view) <= margin)
    for index in np.flatnonzero(masks.is_nonempty):
        yield ViewObject(
            masks.select_objects(np.array([index])),
            float(detections.confidence[index]),
            None if detections.descriptors is None else detections.descriptors[index],
            view,
            tuple(np.flatnonzero(is_truncated[index]).tolist()),
        )


def merge_view_objects(
    objects: Sequence[ViewObject], geometry: Geometry, is_disjoint: bool
) -> list[ViewObject]:
    """Return each object of the views once, by descending confidence.

    `geometry` is that of the whole view. With `is_disjoint`, a pixel belongs to one object at most.
    Otherwise masks may be nested.
    """
    complete = [item for item in objects if not item.truncated_sides]
    complete += _join_fragments([item for item in objects if item.truncated_sides])
    kept = _suppress_duplicates(sorted(complete, key=lambda item: -item.priority))
    if is_disjoint:
        # A tray's mask includes the bolts that the whole view cannot resolve, so those come first.
        patch_area = math.prod(geometry.source_hw) / geometry.node_count
        kept.sort(key=lambda item: item.area >= _MIN_RESOLVED_PATCHES * patch_area)
        kept = _remove_overlaps(kept, geometry.source_hw)
    return sorted(kept, key=lambda item: -item.confidence)


def _find_overlapping_pairs(
    objects: Sequence[ViewObject], min_iou: float
) -> Iterator[tuple[int, int]]:
    """Yield the ascending index pairs of objects from different views with a box IoU over `min_iou`.

    A sweep from left to right avoids comparing all pairs.
    """
    boxes = np.array([item.box for item in objects]).reshape(-1, 4)
    order = np.argsort(boxes[:, 0], kind="stable")
    boxes = boxes[order]
    for position, end in enumerate(np.searchsorted(boxes[:, 0], boxes[:, 2])):
        iou = compute_box_iou(boxes[position], boxes[position + 1 : end])[0]
        first = int(order[position])
        for second in order[position + 1 : end][iou > min_iou].tolist():
            if objects[first].view != objects[second].view:
                yield min(first, second), max(first, second)


def _join_fragments(fragments: Sequence[ViewObject]) -> Iterator[ViewObject]:
    """Yield the unions of matching `fragments` that continue across every seam that they reach."""
    matches = []
    for first, second in _find_overlapping_pairs(fragments, 0):
        fragment, other = fragments[first], fragments[second]
        if (iou := _compute_seam_iou(fragment, other)) >= _MIN_SEAM_IOU:
            matches.append((iou * fragment.confidence * other.confidence, first, second))
    groups = [{item.view: index} for index, item in enumerate(fragments)]
    for _, first, second in sorted(matches, reverse=True):
        if groups[first].keys().isdisjoint(groups[second]):  # an object has one mask in a tile
            joined = groups[first] | groups[second]
            for index in joined.values():
                groups[index] = joined
    for index, group in enumerate(groups):
        members = [fragments[member] for member in group.values()]
        if index == min(group.values()) and _is_complete(members):
            yield _compute_union(members)


def _compute_seam_iou(first: ViewObject, second: ViewObject) -> float:
    """Return the IoU of two masks inside the intersection of their tiles."""
    left, top = np.maximum(first.view, second.view)[:2].tolist()
    right, bottom = np.minimum(first.view, second.view)[2:].tolist()
    crop = Crop((left, top, right, bottom), first.mask.size_hw, None)
    masks = [item.mask.clip_to_crop(crop) for item in (first, second)]
    total_area = int(masks[0].areas[0] + masks[1].areas[0])
    if not total_area:
        return 0.0
    starts, ends = _merge_runs(masks)
    return total_area / int((ends - starts).sum()) - 1


def _merge_runs(masks: Sequence[PackedMasks]) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of the union's runs, as `y * (width + 1) + x`."""
    runs = np.concatenate([mask.runs for mask in masks]).astype(np.int64)
    starts, ends = np.sort(runs[:, :1] * (masks[0].size_hw[1] + 1) + runs[:, 1:], 0).T
    is_gap = starts[1:] > ends[:-1]
    return starts[np.append(True, is_gap)], ends[np.append(is_gap, True)]


def _is_complete(members: Sequence[ViewObject]) -> bool:
    """Return whether another of `members` has a tile beyond each seam that truncates one."""
    views = np.array([item.view for item in members]) * (-1, -1, 1, 1)
    return all(
        view[side] < views[:, side].max()
        for view, item in zip(views, members, strict=True)
        for side in item.truncated_sides
    )


def _compute_union(members: Sequence[ViewObject]) -> ViewObject:
    """Join `members` into one object, with the descriptor of the largest."""
    largest = max(members, key=lambda item: item.area)
    size_hw = largest.mask.size_hw
    starts, ends = _merge_runs([item.mask for item in members])
    rows, columns = np.divmod(starts, size_hw[1] + 1)
    runs = np.stack([rows, columns, columns + ends - starts], 1).astype(np.int32)
    areas = [item.area for item in members]
    confidence = float(np.average([item.confidence for item in members], weights=areas))
    mask = PackedMasks.from_runs(runs, size_hw)
    left, top, right, bottom = largest.view
    is_fine = max(size_hw) >= _MIN_FINE_TILE_ZOOM * max(right - left, bottom - top)
    factor = 1 if is_fine else _JOINED_PRIORITY_FACTOR
    return replace(
        largest, mask=mask, confidence=confidence, truncated_sides=(), priority_factor=factor
    )


def _suppress_duplicates(ranked: Sequence[ViewObject]) -> list[ViewObject]:
    """Drop each object whose box matches that of an earlier one from another view."""
    duplicates: set[int] = set()
    for first, second in sorted(_find_overlapping_pairs(ranked, _MAX_DUPLICATE_IOU)):
        if first not in duplicates:
            duplicates.add(second)
    return [item for index, item in enumerate(ranked) if index not in duplicates]


def _remove_overlaps(ranked: Sequence[ViewObject], size_hw: tuple[int, int]) -> list[ViewObject]:
    """Drop the objects that earlier ones mostly cover, and make the others disjoint."""
    occupied, kept = np.zeros(size_hw, bool), []
    for item in ranked:
        left, top, right, bottom = item.box.tolist()
        window = occupied[top:bottom, left:right]
        uncovered = item.mask.unpack_crop(0) & ~window
        if np.count_nonzero(uncovered) > MIN_UNCOVERED_FRACTION * item.area:
            window |= uncovered
            mask = PackedMasks.from_crops([(uncovered, (left, top))], size_hw)
            kept.append(replace(item, mask=mask))
    return kept
