"""The changes to a stream's followed objects that any thread queues for the next frame."""

import threading
from collections.abc import Iterable
from itertools import count
from numbers import Integral
from typing import NamedTuple

import numpy as np

from tokencut_rt.errors import SettingsError
from tokencut_rt.runtime.structures.boxes import compute_box_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.prompt import MAX_PROMPTS, ParsedPrompt
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.video_result import LiveDetections

MIN_ID_TRANSFER_IOU = 0.5  # between the boxes of a prompted object and of a tracked one


class TargetEdit(NamedTuple):
    """A prompt that adds or corrects the object `object_id`. With no prompt, its removal."""

    object_id: int
    prompt: ParsedPrompt | None = None
    frame: Frame | None = None  # an earlier frame that the prompt refers to
    mask: np.ndarray | None = (
        None  # the object's bool (H, W) mask in that frame, or else in the last one
    )
    is_correction: bool = False


class TargetEdits:
    """A thread-safe queue of edits, which also issues the ids of one sequence."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids = count(1)
        self._queued: list[TargetEdit] = []
        self._started_count = 0  # the leading edits of `_queued` that a frame is applying
        self._followed_ids: tuple[int, ...] = ()
        self._last_objects: tuple[Detections, np.ndarray] | None = None

    @property
    def object_ids(self) -> tuple[int, ...]:
        """The ids that will be followed once the queued edits are applied."""
        with self._lock:
            return self._list_object_ids()

    def create_id(self) -> int:
        return next(self._ids)

    def add_object(self, prompt: ParsedPrompt, reference: LiveDetections | None = None) -> int:
        """Queue a new target, and return its id: that of the tracked object it selects, if any."""
        if not prompt.selects_object:
            raise SettingsError("prompt must have a point, box or mask, got only negative_points")
        with self._lock:
            followed_ids = self._list_object_ids()
            if len(followed_ids) >= MAX_PROMPTS:
                raise SettingsError(f"at most {MAX_PROMPTS:,} objects can be followed at once")
            objects = self._last_objects if reference is None else (reference, reference.ids)
            object_id = _find_selected_id(prompt, *objects) if objects else 0
            if not object_id or object_id in followed_ids:
                object_id = self.create_id()
            frame = None if reference is None else reference.frame.copy_pixels()
            self._queued.append(TargetEdit(object_id, prompt, frame))
        return object_id

    def correct_object(
        self, object_id: int, prompt: ParsedPrompt, reference: LiveDetections | None = None
    ) -> None:
        """Queue a correction. An object that is only tracked is followed from then on."""
        frame, mask = None if reference is None else reference.frame.copy_pixels(), None
        with self._lock:
            objects = self._last_objects if reference is None else (reference, reference.ids)
            tracked_ids = objects[1].tolist() if objects else []
            _validate_id(object_id, {*self._list_object_ids(), *filter(None, tracked_ids)})
            if objects and object_id in tracked_ids:
                mask = objects[0][tracked_ids.index(object_id)].paint_masks([1], bool)
            self._queued.append(TargetEdit(int(object_id), prompt, frame, mask, True))

    def remove_object(self, object_id: int) -> None:
        with self._lock:
            _validate_id(object_id, self._list_object_ids())
            self._queued.append(TargetEdit(int(object_id)))

    def discard_queued(self) -> None:
        """Drop the edits that no frame has started, for a call that replaces all targets."""
        with self._lock:
            del self._queued[self._started_count :]
            self._followed_ids = ()

    def start_frame(self) -> list[TargetEdit]:
        """Return the edits for this frame. A frame that fails does not repeat them."""
        with self._lock:
            del self._queued[: self._started_count]
            self._started_count = len(self._queued)
            return self._queued.copy()

    def finish_frame(
        self, detections: Detections, ids: np.ndarray, followed_ids: tuple[int, ...]
    ) -> None:
        """Record the frame's result, in which an unconfirmed object has the id 0."""
        with self._lock:
            del self._queued[: self._started_count]
            self._started_count, self._followed_ids = 0, followed_ids
            self._last_objects = detections, ids

    def _list_object_ids(self) -> tuple[int, ...]:
        ids = dict.fromkeys(self._followed_ids)
        for edit in self._queued:
            if edit.prompt:
                ids[edit.object_id] = None
            else:
                ids.pop(edit.object_id, None)
        return tuple(ids)


def _validate_id(object_id: object, known_ids: Iterable[int]) -> None:
    ids = sorted(known_ids)
    if isinstance(object_id, bool) or not isinstance(object_id, Integral) or object_id not in ids:
        raise SettingsError(f"object_id must be one of the ids {ids}, got {object_id!r}")


def _find_selected_id(prompt: ParsedPrompt, detections: Detections, ids: np.ndarray) -> int:
    """Return the id of the object that the main hint of `prompt` selects, or 0."""
    bounds = prompt.main_shape.get_bounds(detections.geometry.source_hw)
    if prompt.main_shape.kind == "point":
        rows = [i for i in range(len(ids)) if detections.pixel_masks.contains_pixel(i, *bounds[:2])]
        return int(ids[rows[0]]) if rows else 0
    ious = compute_box_iou(bounds, detections.xyxy)[0]
    return int(ids[ious.argmax()]) if ious.max(initial=0) >= MIN_ID_TRANSFER_IOU else 0
