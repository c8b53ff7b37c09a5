"""One source's part of the preview: its status, its images, and the controls of its stream."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from time import monotonic

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sinks.preview.controls import GalleryControls, StreamControls
from tokencut_rt.io.sinks.preview.fields import Request, read_coordinates, read_field
from tokencut_rt.io.sinks.preview.regions import RegionMasks
from tokencut_rt.io.sinks.preview.snapshots import RENDERERS, SnapshotStore
from tokencut_rt.runtime.structures.drawing import get_label_colour, get_text_colour
from tokencut_rt.runtime.structures.prompt import Prompt
from tokencut_rt.runtime.structures.result import JsonObject
from tokencut_rt.runtime.structures.video_result import LiveDetections


class SourceView:
    def __init__(self, controls: StreamControls, gallery: GalleryControls | None) -> None:
        self.snapshots = SnapshotStore()
        self._controls, self._gallery = controls, gallery
        self._has_configured_roi = bool(controls.region.roi)
        self._drawn_box: tuple[int, ...] | None = None
        self._corrections: tuple[object, dict[tuple[int, int], bool]] = None, {}
        self._region_masks: RegionMasks | None = None
        self._region_numbers = count()
        self._lock = threading.Lock()
        self._actions: dict[str, Callable[[Request], JsonObject | None]] = {
            "follow": self._follow_object,
            "include": partial(self._correct_object, is_positive=True),
            "exclude": partial(self._correct_object, is_positive=False),
            "remove": self._remove_object,
            "select": self._select_object,
            "name": self._name_object,
            "undo": lambda _: self._get_gallery().undo_example(),
            "region": self._set_region,
            "reset-region": self._reset_region,
            "clear": self._clear_controls,
        }

    def get_status(self, client_id: str, pinned_keys: Sequence[str]) -> JsonObject | None:
        """Describe the latest frame, if any. Keep it and `pinned_keys` until the client's next call."""
        if not (snapshot := self.snapshots.pin_snapshots(client_id, pinned_keys)):
            return None
        result, status = snapshot.result, snapshot.result.to_dict()
        for item in status["objects"]:
            item["colour"] = get_label_colour(item["id"])
            item["text_colour"] = get_text_colour(item["colour"])
        return status | {
            "run_id": self.snapshots.run_id,
            "key": snapshot.key,
            "idle_seconds": monotonic() - snapshot.publish_time,
            "fps": snapshot.fps,
            "timings": result.timings,
            "region": self._describe_region(result),
            "followed": self._controls.object_ids,
            "gallery": self._gallery and self._gallery.get_status(),
        }

    def render_image(self, name: str, key: str | None) -> tuple[str, bytes] | None:
        """Return the content type and bytes of image `name`, of snapshot `key` or else the latest."""
        snapshot = self.snapshots.get_snapshot(key) if key else self.snapshots.latest
        if snapshot and name == "region.png":
            return "image/png", self._get_region_masks(snapshot.result).render_png()
        return (
            ("image/jpeg", snapshot.render_jpeg(name)) if snapshot and name in RENDERERS else None
        )

    def apply_action(self, name: str, request: Request) -> JsonObject:
        """Apply the action `name`, whose coordinates are frame pixels, and return the response."""
        if name not in self._actions:
            raise TokenCutError(f"action must be one of {', '.join(self._actions)}, got {name!r}")
        return self._actions[name](request) or {}

    def _follow_object(self, request: Request) -> JsonObject:
        """Follow the object at the click, unless it is followed already. Return its id."""
        result = self._get_shown_result(request)
        point = self._read_click(request, result)
        object_id = _find_object_id(result, point)
        if object_id not in self._controls.object_ids:
            object_id = self._controls.add_object(Prompt(points=point), reference=result)
        return {"id": object_id}

    def _correct_object(self, request: Request, is_positive: bool) -> JsonObject:
        """Correct the object "id" or, for a negative click on a mask, that mask's. Return its id."""
        result = self._get_shown_result(request)
        point = self._read_click(request, result)
        selected_id = read_field(request, "id", int) if "id" in request else None
        clicked_id = _find_object_id(result, point)
        object_id = (selected_id or clicked_id) if is_positive else (clicked_id or selected_id)
        if not object_id:
            raise TokenCutError("the click was dropped: first follow the object to correct")
        prompt = self._accumulate_clicks((request["key"], object_id), point, is_positive)
        self._controls.correct_object(object_id, prompt, reference=result)
        return {"id": object_id}

    def _accumulate_clicks(
        self, target: object, point: tuple[int, int], is_positive: bool
    ) -> Prompt:
        """Return the consecutive clicks on `target`, one object in one frame.

        A correction starts from the mask in that frame, which lacks the earlier clicks.
        """
        with self._lock:
            last_target, clicks = self._corrections
            clicks = (clicks if target == last_target else {}) | {point: is_positive}
            self._corrections = target, clicks
        positive = [point for point in clicks if clicks[point]]
        return Prompt(positive, [point for point in clicks if not clicks[point]])

    def _remove_object(self, request: Request) -> None:
        self._controls.remove_object(read_field(request, "id", int))
        if not self._controls.object_ids:
            self._controls.clear()  # resumes detection

    def _select_object(self, request: Request) -> JsonObject:
        result = self._get_shown_result(request)
        if not (object_id := _find_object_id(result, self._read_click(request, result))):
            raise TokenCutError("no object was found there: follow it first, and then name it")
        return {"id": object_id}

    def _name_object(self, request: Request) -> None:
        result, object_id = self._get_shown_result(request), read_field(request, "id", int)
        if object_id not in result.label_values:
            raise TokenCutError(f"the name was not added: #{object_id} is not in view")
        example = result[result.label_values.index(object_id)]
        self._get_gallery().add_example(read_field(request, "name", str).strip(), example)

    def _get_gallery(self) -> GalleryControls:
        if not self._gallery:
            raise TokenCutError("names require the detector: use --preset objects")
        return self._gallery

    def _set_region(self, request: Request) -> None:
        result = self._get_shown_result(request)
        left, top, right, bottom = box = read_coordinates(request, "box", [*result.size_wh] * 2)
        if left >= right or top >= bottom:
            raise TokenCutError(f"box must be at least 1 x 1 pixels, got {box}")
        if self._get_region_masks(result).is_ignored[top:bottom, left:right].all():
            raise TokenCutError(
                f"the region {box} was dropped: it is in an ignored area (--ignore)"
            )
        self._controls.set_roi(box)
        self._drawn_box = box

    def _reset_region(self, request: Request) -> None:
        self._controls.set_roi(None)
        self._drawn_box = None

    def _clear_controls(self, request: Request) -> None:
        self._controls.clear()
        self._reset_region(request)

    def _get_shown_result(self, request: Request) -> LiveDetections:
        if not (snapshot := self.snapshots.get_snapshot(read_field(request, "key", str))):
            raise TokenCutError("the frame that was shown is no longer stored: try again")
        return snapshot.result

    def _read_click(self, request: Request, result: LiveDetections) -> tuple[int, int]:
        x, y = read_coordinates(request, "point", [length - 1 for length in result.size_wh])
        roi_name = "the drawn region" if self._drawn_box else "the region (--roi)"
        self._get_region_masks(result).validate_click(x, y, roi_name)
        return x, y

    def _describe_region(self, result: LiveDetections) -> JsonObject | None:
        region = self._controls.region
        if not (region.roi or region.ignore):
            return None
        return {
            "key": self._get_region_masks(result).key,
            # The stream discards a drawn region that lies outside a frame of a new size.
            "drawn_box": self._drawn_box if region.roi else None,
            "has_roi": self._has_configured_roi,
            "has_ignore": bool(region.ignore),
        }

    def _get_region_masks(self, result: LiveDetections) -> RegionMasks:
        region, size_hw = self._controls.region, result.geometry.source_hw
        with self._lock:
            if not (self._region_masks and self._region_masks.is_raster_of(region, size_hw)):
                key = f"{self.snapshots.run_id}-{next(self._region_numbers)}"
                self._region_masks = RegionMasks(region, size_hw, key)
            return self._region_masks


def _find_object_id(result: LiveDetections, point: tuple[int, int]) -> int | None:
    """Return the id of the first object whose mask has the pixel `point`."""
    masks, ids = result.pixel_masks, enumerate(result.label_values)
    return next((value for index, value in ids if masks.contains_pixel(index, *point)), None)
