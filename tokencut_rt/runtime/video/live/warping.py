"""Warping of one frame's masks to a later frame, with low-resolution optical flow."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.video_result import LiveDetections

_FLOW_PIXEL_COUNT = 192 * 144
_MIN_SIZE_PIXELS = 48  # required by DIS's image pyramid


class AccumulatedFlow:
    """The displacement from each pixel of the newest frame to its position in a reference frame."""

    def __init__(self, size_hw: tuple[int, ...]) -> None:
        self._cv2 = import_optional("cv2")
        self._grid = _get_pixel_grid(size_hw)
        self._offsets = np.zeros_like(self._grid)

    def append_flow(self, flow: np.ndarray) -> None:
        """Compose with `flow`, which points from a new frame back to the previous one."""
        cv2 = self._cv2
        self._offsets = flow + cv2.remap(
            self._offsets, self._grid + flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )

    def warp_labels(self, labels: np.ndarray) -> np.ndarray:
        """Warp the reference frame's label image, of any resolution, to the newest frame."""
        cv2 = self._cv2
        scale = np.divide(labels.shape, self._offsets.shape[:2], dtype=np.float32)[::-1]
        coordinates = cv2.resize(self._offsets * scale, labels.shape[::-1])
        coordinates += _get_pixel_grid(labels.shape)
        return cv2.remap(labels, coordinates, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


class CoarseFlow:
    """Estimates DIS flow between consecutive frames at a fixed, low resolution."""

    def __init__(self) -> None:
        self._cv2 = import_optional("cv2")
        self._dis = self._cv2.DISOpticalFlow_create(self._cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(0)
        self._size_hw = 0, 0
        self._previous_grey = np.zeros((0, 0), np.uint8)

    def estimate_backward_flow(self, frame: Frame) -> np.ndarray | None:
        """Return the flow from `frame` to the previous frame, or None if the frame size changed."""
        cv2 = self._cv2
        scale = (_FLOW_PIXEL_COUNT / (frame.size_hw[0] * frame.size_hw[1])) ** 0.5
        height, width = (max(_MIN_SIZE_PIXELS, round(length * scale)) for length in frame.size_hw)
        stride = max(1, int(0.5 / scale))  # two samples per output pixel and axis are sufficient
        subsampled = Frame(frame.pixels[::stride, ::stride], frame.channels)
        grey = cv2.cvtColor(subsampled.to_rgb((height, width)), cv2.COLOR_RGB2GRAY)
        previous_grey, self._previous_grey = self._previous_grey, grey
        if frame.size_hw != self._size_hw:
            self._size_hw = frame.size_hw
            return None
        return self._dis.calc(grey, previous_grey, None)

    def create_accumulator(self) -> AccumulatedFlow:
        """Create an accumulator whose reference frame is the latest frame."""
        return AccumulatedFlow(self._previous_grey.shape)


class WarpableMasks:
    """The masks of one inference, stored as a label image at the geometry's working size."""

    def __init__(self, result: LiveDetections) -> None:
        self._result = result
        labels = result.paint_masks(range(1, len(result) + 1), np.uint16)
        cv2 = import_optional("cv2")
        import_optional("scipy.ndimage")  # now, because it would delay the first warped frame
        size_wh = result.geometry.working_hw[::-1]
        self._labels = cv2.resize(labels, size_wh, interpolation=cv2.INTER_NEAREST_EXACT)

    def apply_flow(
        self, flow: AccumulatedFlow, region: Region, stopwatch: Stopwatch
    ) -> LiveDetections:
        """Return the result warped by `flow`, without the objects that left the frame or `region`."""
        result, geometry = self._result, self._result.geometry
        labels = flow.warp_labels(self._labels)
        packed = _pack_labels(labels, len(result), geometry.source_hw)
        if crop := region.get_crop(geometry.source_hw):
            packed = packed.clip_to_crop(crop)
        rows, columns = (
            (starts + ends) // 2 * length // source_length
            for (starts, ends), length, source_length in zip(
                geometry.get_cell_spans(), labels.shape, geometry.source_hw, strict=True
            )
        )
        patch_masks = labels[np.ix_(rows, columns)] == np.arange(1, len(result) + 1)[:, None, None]
        stopwatch.record_lap("masks")
        timings = stopwatch.laps | {"total": sum(stopwatch.laps.values())}
        return replace(
            result,
            xyxy=packed.xyxy,
            packed_masks=packed,
            logits=None,
            patch_masks=patch_masks,
            timings=timings,
        )[packed.is_nonempty]


def _pack_labels(labels: np.ndarray, count: int, size_hw: tuple[int, int]) -> PackedMasks:
    """Upsample the masks of labels 1 to `count` to `size_hw`. Each is read only inside its box."""
    from scipy.ndimage import find_objects

    windows = []
    for label, box in enumerate(find_objects(labels, count) if count else [], 1):
        rows, columns = box or (slice(0, 0), slice(0, 0))
        top, left = (
            max(rows.start - 1, 0),
            max(columns.start - 1, 0),
        )  # interpolation needs a margin
        mask = labels[top : rows.stop + 1, left : columns.stop + 1] == label
        windows.append((mask - np.float32(0.5), (left, top)))
    cells_hw = labels.shape[0], labels.shape[1]
    logits = LogitCrops.from_windows(windows, cells_hw)
    return PackedMasks.from_logits(logits, Geometry(size_hw, cells_hw, 1))


@lru_cache(maxsize=4)
def _get_pixel_grid(size_hw: tuple[int, ...]) -> np.ndarray:
    """Return the (x, y) of each pixel as float32 (H, W, 2)."""
    return np.dstack(list(np.indices(size_hw, np.float32)[::-1]))
