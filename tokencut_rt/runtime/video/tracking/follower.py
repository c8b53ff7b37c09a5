"""Following of prompted objects among the detector's tracked objects.

A target takes the mask of the detection that the tracker matches to it. Label propagation supplies a
mask where there is none, as for a part of an object, for a missed detection, or with the cut.
"""

import numpy as np

from tokencut_rt.runtime.structures.boxes import compute_box_iou
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.video.tracking.edits import MIN_ID_TRANSFER_IOU
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.sighting import Sighting
from tokencut_rt.runtime.video.tracking.targets import Target
from tokencut_rt.runtime.video.tracking.tracker import (
    MIN_SIMILARITY,
    REID_MIN_SIMILARITY,
    Observations,
    Tracker,
    compare_embeddings,
)

_MIN_DETECTED_IOU = 0.88  # from which a target counts as one of the detector's objects
_MIN_CLICKED_IOU = 0.75  # the same for the mask of a single click, which is only a guess
_MIN_AREA_RATIO = 0.85  # a detection whose area changes more has gained or lost a part
_MIN_DUPLICATE_FRACTION = 0.5  # of a detection inside a target, which then has no track of its own
_MAX_RETURN_DISTANCE = 0.35  # in long sides, between where a target left and where it may return
_DISTANCE_PENALTY = 0.1  # of similarity per long side, to choose the nearest of equal objects
_COLOUR_TOLERANCE = 0.75  # lowers the colour threshold for a mask that the keys already confirm


class Follower:
    """Locates the targets in each frame, and keeps `tracker` tracking the other objects.

    For each frame, call `locate_targets`, then any of the methods that edit targets, then
    `update_tracks`.

    Attributes:
        targets: The targets by id, in the order of their prompts.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.targets: dict[int, Target] = {}
        self._columns = np.zeros(0, int)  # of the current frame's detections
        self._claimed_rows: list[int] = []  # the detections that targets were re-identified as

    def locate_targets(self, view: FrameView) -> dict[int, Sighting]:
        """Return the sighting of each visible target, by id."""
        tracker = self._tracker
        columns = {track.id: i for i, track in enumerate(tracker.tracks) if track.is_followed}
        hidden = [columns[i] for i, target in self.targets.items() if not target.is_visible]
        self._columns, self._claimed_rows = tracker.match_tracks(view.seen, hidden), []
        rows = {column: row for row, column in enumerate(self._columns.tolist())}
        sightings = {}
        for object_id, target in self.targets.items():
            column = columns[object_id]
            if sighting := self._locate_target(view, target, column, rows.get(column)):
                sightings[object_id] = sighting
            elif target.is_visible:
                target.is_visible, target.has_left = False, self._is_leaving(column)
        return sightings

    def find_tracked_id(self, box: np.ndarray) -> int:
        """Return the id of the object at `box` that is tracked and not followed, or 0."""
        tracker = self._tracker
        ious = compute_box_iou(box, tracker.states["box"])[0]
        ious *= tracker.states["last_time"] >= tracker.previous_time
        ious *= [track.id > 0 and not track.is_followed for track in tracker.tracks]
        return tracker.tracks[ious.argmax()].id if ious.max(initial=0) >= MIN_ID_TRANSFER_IOU else 0

    def set_target(
        self, object_id: int, sighting: Sighting, is_corrected: bool, is_current: bool = True
    ) -> None:
        """Create or replace a target. Unless it `is_current`, `sighting` is from an earlier frame."""
        tracker = self._tracker
        column = next((i for i, track in enumerate(tracker.tracks) if track.id == object_id), None)
        if column is None:
            column = tracker.add_track(sighting.box, sighting.embedding)
        elif is_current:
            tracker.restart_track(column, sighting.box, sighting.embedding)
        tracker.states["is_confirmed"][column] = True
        track = tracker.tracks[column]
        track.id, track.is_followed = object_id, True
        self.targets[object_id] = Target(track, sighting, is_corrected)

    def remove_target(self, object_id: int) -> None:
        """Stop following a target, which remains as an ordinary track."""
        if target := self.targets.pop(object_id, None):
            target.track.is_followed = False

    def update_tracks(self, view: FrameView, sightings: dict[int, Sighting]) -> None:
        """Record the `sightings` of the targets, and the detections that are not part of them."""
        tracker, objects = self._tracker, view.objects.logits
        assert objects
        masks = LogitCrops.from_windows([s.window for s in sightings.values()], view.cells_hw)
        intersections = masks.count_intersections(objects)
        ious = intersections / (masks.areas[:, None] + objects.areas - intersections)
        for object_id, iou in zip(sightings, ious.max(1, initial=0), strict=True):
            target = self.targets[object_id]
            min_iou = _MIN_CLICKED_IOU if sightings[object_id].core else _MIN_DETECTED_IOU
            target.is_detected = iou >= min_iou and not target.is_corrected

        columns = {track.id: i for i, track in enumerate(tracker.tracks) if track.is_followed}
        is_duplicate = intersections.sum(0) >= _MIN_DUPLICATE_FRACTION * objects.areas
        is_followed = np.array([track.is_followed for track in tracker.tracks] + [False])
        other_columns = np.where(is_followed[self._columns], -1, self._columns)
        duplicates = [column for column in other_columns[is_duplicate].tolist() if column >= 0]
        found, seen = sightings.values(), view.seen
        observations = Observations(
            np.vstack([seen.boxes[~is_duplicate], *(s.box for s in found)]),
            np.vstack([seen.embeddings[~is_duplicate], *(s.embedding for s in found)]),
        )
        matches = np.array([*other_columns[~is_duplicate], *(columns[i] for i in sightings)], int)
        tracks, _ = tracker.update_tracks(observations, matches, duplicates)
        is_inside = intersections[:, ~is_duplicate] > _MIN_DUPLICATE_FRACTION * masks.areas[:, None]
        for (object_id, sighting), flags in zip(sightings.items(), is_inside, strict=True):
            parent = tracks[flags.argmax()] if flags.any() else None
            self.targets[object_id].record_sighting(sighting, tracker.time, parent)

    def _locate_target(
        self, view: FrameView, target: Target, column: int, row: int | None
    ) -> Sighting | None:
        """Try the matched detection `row`, propagation nearby, any detection, and a global search."""
        if row is not None and (sighting := self._get_stable_detection(view, target, row)):
            return sighting
        if target.is_visible and target.is_static(view):
            return target.latest
        tracker = self._tracker
        scores, is_rival = self._compare_detections(view, target, column)
        excluded = view.objects.masks[is_rival].any(0)
        if (ignored := view.job.ignored_patches) is not None:
            excluded |= ignored
        box = tracker.states["box"][column].copy()
        if target.is_visible:
            boxes = [box, tracker.predict_boxes()[column], box + np.tile(tracker.shift, 2)]
            boxes += [] if row is None else [view.seen.boxes[row]]
            # After a prompt on an earlier frame, the mask's box differs from the track's.
            boxes = [target.latest.box, *(_move_box(target.latest.box, other) for other in boxes)]
            sighting = target.propagate_mask(view, boxes, excluded)
            if sighting and self._is_alike(sighting, target, column, MIN_SIMILARITY):
                return sighting
            if row is not None and scores[row] > 0 and target.is_detected:
                return Sighting.from_object(view, row)
            if self._is_leaving(column):
                return None

        if scores.max(initial=0) > 0:
            row = int(scores.argmax())
            boxes = [view.seen.boxes[row]]
            sighting = None if target.is_detected else target.propagate_mask(view, boxes, excluded)
            sighting = sighting or Sighting.from_object(view, row)
            self._claimed_rows.append(row)
        else:
            sighting = target.propagate_mask(view, [box] if target.has_left else None, excluded)
            if not (sighting and self._is_alike(sighting, target, column, REID_MIN_SIMILARITY)):
                return None
        tracker.restart_track(column, sighting.box, sighting.embedding)
        return sighting

    def _get_stable_detection(self, view: FrameView, target: Target, row: int) -> Sighting | None:
        if not target.is_detected:
            return None
        sighting = Sighting.from_object(view, row)
        smaller, larger = sorted((sighting.area, target.latest.area))
        return sighting if smaller >= _MIN_AREA_RATIO * larger else None

    def _compare_detections(
        self, view: FrameView, target: Target, column: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each detection's re-identification score or 0, and whether it is a rival.

        A rival looks like the target, but is known to be another object: it is another target, or the
        two were visible together, or it arrived far from where the target left the region.
        """
        tracker, seen, columns = self._tracker, view.seen, self._columns
        if not len(columns):
            return np.zeros(0), np.zeros(0, bool)
        similarities = self._measure_similarities(seen.embeddings, target, column, 1)
        states, is_tracked = tracker.states[columns], (columns >= 0) & (columns != column)
        tracks = [tracker.tracks[index] for index in columns.tolist()]
        is_followed = np.array([track.is_followed for track in tracks])
        box = tracker.states["box"][column]
        is_other = is_tracked & (is_followed | (states["first_time"] <= target.last_time))
        is_other[self._claimed_rows] = True
        if target.has_left or (target.is_visible and self._is_leaving(column)):
            origins = np.where(is_tracked[:, None], states["first_box"], seen.boxes)
            is_other |= _measure_distances(origins, box) > _MAX_RETURN_DISTANCE
        is_similar = similarities >= REID_MIN_SIMILARITY
        scores = similarities - _DISTANCE_PENALTY * _measure_distances(seen.boxes, box)
        is_rival = is_similar & is_other & np.array([t is not target.parent for t in tracks])
        return np.where(is_similar & ~is_other, scores, 0), is_rival

    def _measure_similarities(
        self, embeddings: np.ndarray, target: Target, column: int, colour_factor: float
    ) -> np.ndarray:
        """Return the cosines with the target's prompted or recent look, or 0 for another colour."""
        min_colour = colour_factor * self._tracker.min_colour_similarity
        looks = target.first.embedding, self._tracker.embeddings[column]
        pairs = (compare_embeddings(embeddings, look) for look in looks)
        return np.max([cosines * (colours >= min_colour) for cosines, colours in pairs], 0)

    def _is_alike(self, sighting: Sighting, target: Target, column: int, minimum: float) -> bool:
        if not len(sighting.embedding):
            return True
        embeddings = sighting.embedding[None]
        similarities = self._measure_similarities(embeddings, target, column, _COLOUR_TOLERANCE)
        return bool(similarities[0] >= minimum)

    def _is_leaving(self, column: int) -> bool:
        """Return whether a track's velocity takes its box across an edge of the region."""
        tracker = self._tracker
        box, predicted = tracker.states["box"][column], tracker.predict_boxes()[column]
        outward = np.array([-1, -1, 1, 1])
        is_moving = (predicted - box) * outward > 0.01 * np.tile(box[2:] - box[:2], 2)
        is_beyond = (predicted - tracker.bounds) * outward >= 0
        return tracker.trusts_velocity and bool((is_moving & is_beyond).any())


def _measure_distances(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the distances between the centres of (n, 4) `boxes` and of one `box`."""
    offsets = boxes - box
    return np.hypot(*(offsets[:, :2] + offsets[:, 2:]).T) / 2


def _move_box(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return `box`, moved to the centre of `other`."""
    offsets = other - box
    return box + np.tile(offsets[:2] + offsets[2:], 2) / 2
