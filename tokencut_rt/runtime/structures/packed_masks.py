"""Run-length encoded masks at the image's resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tokencut_rt.kernels import Array
from tokencut_rt.kernels.cuda import runs as cuda_runs
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.region import Crop
from tokencut_rt.runtime.structures.resampling import MaskCrop, resize_bilinear

_EXPECTED_RUNS_PER_ROW = 4  # a mask with more is encoded twice, first to count them
_ALL_ALLOWED = np.zeros((0, 0), bool)


@dataclass(frozen=True, eq=False)
class PackedMasks:
    """Masks stored as horizontal runs of pixels, so that the results of large images stay small."""

    runs: np.ndarray  # int32 (runs, 3): y, start and exclusive end, in raster order for each mask
    offsets: np.ndarray  # (n + 1,): mask i has `runs[offsets[i] : offsets[i + 1]]`
    xyxy: np.ndarray  # (n, 4); an empty mask has zeros
    areas: np.ndarray  # (n,) in pixels
    size_hw: tuple[int, int]
    soft_levels: np.ndarray | None = None  # the uint8 soft mask of all objects, at any size

    @classmethod
    def from_crops(
        cls,
        crops: Sequence[MaskCrop],
        size_hw: tuple[int, int],
        soft_levels: np.ndarray | None = None,
    ) -> "PackedMasks":
        """Pack mask `crops`, which lie inside an image of `size_hw`."""
        from tokencut_rt.kernels.cpu.runs import encode_mask

        parts = []
        for mask, (left, top) in crops:
            arguments = np.ascontiguousarray(mask, bool), int(left), int(top)
            parts.append(_encode_masks(encode_mask, arguments, 1, len(mask), size_hw))
        return replace(cls.concatenate(parts, size_hw), soft_levels=soft_levels)

    @classmethod
    def from_masks(
        cls, masks: Sequence[np.ndarray], soft_levels: np.ndarray | None, size_hw: tuple[int, int]
    ) -> "PackedMasks":
        """Pack bool `masks` of one shape that span the image, upsampled bilinearly to `size_hw`."""
        windows = [_crop_with_margin(mask) for mask in masks]
        if not windows or masks[0].shape == size_hw:
            return cls.from_crops(windows, size_hw, soft_levels)
        logits = [(mask - np.float32(0.5), origin) for mask, origin in windows]
        cells_hw = masks[0].shape
        geometry = Geometry(size_hw, cells_hw, 1)
        packed = cls.from_logits(LogitCrops.from_windows(logits, cells_hw), geometry)
        return replace(packed, soft_levels=soft_levels)

    @classmethod
    def from_logits(cls, logits: LogitCrops | np.ndarray, geometry: Geometry) -> "PackedMasks":
        """Upsample `logits` bilinearly to the image, and threshold them at 0. An array is (n, h, w)."""
        from tokencut_rt.kernels.cpu.runs import trace_logits

        crops = logits if isinstance(logits, LogitCrops) else LogitCrops.from_dense(logits)
        arguments = crops.values, crops.layout, *geometry.get_cell_axes(crops.cells_hw)
        row_count = crops.count * geometry.source_hw[0] // 2
        return _encode_masks(trace_logits, arguments, crops.count, row_count, geometry.source_hw)

    @classmethod
    def from_patches(cls, masks: np.ndarray, geometry: Geometry) -> "PackedMasks":
        """Upsample (n, rows, columns) bool `masks` with no interpolation."""
        from tokencut_rt.kernels.cpu.runs import expand_patches

        row_ranges, (_, columns) = geometry.get_pixel_cell_ranges(0), geometry.get_cell_spans()
        top = geometry.crop[1] if geometry.crop else 0
        arguments = np.ascontiguousarray(masks), np.array(row_ranges), top, np.array(columns)
        row_count = len(masks) * geometry.source_hw[0]
        return _encode_masks(expand_patches, arguments, len(masks), row_count, geometry.source_hw)

    @classmethod
    def from_runs(cls, runs: np.ndarray, size_hw: tuple[int, int]) -> "PackedMasks":
        """Wrap the disjoint `runs` of one mask."""
        return _measure_masks(runs, np.array([0, len(runs)], np.int64), size_hw)

    @classmethod
    def concatenate(cls, parts: Sequence["PackedMasks"], size_hw: tuple[int, int]) -> "PackedMasks":
        """Join the masks of `parts`, which are of one image of `size_hw`."""
        runs = np.concatenate([np.zeros((0, 3), np.int32), *(part.runs for part in parts)])
        run_counts = [[0], *(part.offsets[1:] - part.offsets[:-1] for part in parts)]
        return _measure_masks(runs, np.concatenate(run_counts).cumsum(), size_hw)

    @property
    def is_nonempty(self) -> np.ndarray:
        """(n,) bool: whether each mask has a pixel."""
        return self.areas > 0

    def contains_pixel(self, index: int, x: int, y: int) -> bool:
        """Return whether mask `index` has the pixel (`x`, `y`)."""
        rows, starts, ends = self.runs[self.offsets[index] : self.offsets[index + 1]].T
        return bool(((rows == y) & (starts <= x) & (x < ends)).any())

    def unpack_crop(self, index: int) -> np.ndarray:
        """Return bool mask `index`, cropped to its box."""
        from tokencut_rt.kernels.cpu.runs import paint_runs

        left, top, right, bottom = self.xyxy[index].tolist()
        mask = np.zeros((bottom - top, right - left), bool)
        offsets = self.offsets[index % len(self.xyxy) :][:2]
        strides = 0, right - left
        paint_runs(self.runs, offsets, np.ones(1, bool), strides, (left, top), mask.ravel())
        return mask

    def select_objects(self, indices: np.ndarray) -> "PackedMasks":
        """Return the masks at `indices`. A subset has no `soft_levels`, which cover all objects."""
        starts, stops = self.offsets[:-1][indices], self.offsets[1:][indices]
        offsets = np.concatenate([[0], (stops - starts).cumsum()])
        rows = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(stops - starts)
        soft = self.soft_levels if len(indices) == len(self.xyxy) else None
        boxes, areas = self.xyxy[indices], self.areas[indices]
        return PackedMasks(self.runs.take(rows, 0), offsets, boxes, areas, self.size_hw, soft)

    def clip_to_crop(self, crop: Crop, origin: tuple[int, int] = (0, 0)) -> "PackedMasks":
        """Return the masks in image coordinates, with only the pixels that `crop` allows.

        `origin` is the image's (x, y) at which these masks' coordinates start.
        """
        from tokencut_rt.kernels.cpu.runs import clip_runs

        allowed = _ALL_ALLOWED if crop.allowed is None else crop.allowed
        arguments = self.runs, self.offsets, origin, crop.xyxy, allowed
        return _encode_masks(clip_runs, arguments, len(self.xyxy), len(self.runs), crop.image_hw)

    def paint_values(self, values: ArrayLike, dtype: DTypeLike, xp: ModuleType = np) -> Array:
        """Return an (H, W) image with each mask's entry of `values`, the first on top, or else 0.

        With CuPy as `xp`, it is painted on the GPU.
        """
        values = np.asarray(values, dtype)
        if len(values) != len(self.xyxy):
            raise ValueError(f"expected {len(self.xyxy)} values, one per mask, got {len(values)}")
        if xp is not np:
            return cuda_runs.paint_values(xp, self.runs, self.offsets, self.size_hw, values)
        return self._paint_canvas(np.zeros(self.size_hw, dtype), values, 0)

    def to_dense(self, xp: ModuleType = np) -> Array:
        """Return all masks as bool (n, H, W). With CuPy as `xp`, they are painted on the GPU."""
        if xp is not np:
            return cuda_runs.paint_masks(xp, self.runs, self.offsets, self.size_hw)
        count, (height, width) = len(self.xyxy), self.size_hw
        masks = np.zeros((count, height, width), bool)
        return self._paint_canvas(masks, np.ones(count, bool), height * width)

    def to_soft_mask(self) -> np.ndarray:
        """Return `soft_levels` as float32 (H, W) from 0 to 1."""
        assert self.soft_levels is not None
        return resize_bilinear(self.soft_levels, self.size_hw) / np.float32(255)

    def _paint_canvas(self, canvas: np.ndarray, values: np.ndarray, mask_stride: int) -> np.ndarray:
        from tokencut_rt.kernels.cpu.runs import paint_runs

        strides = mask_stride, self.size_hw[1]
        paint_runs(self.runs, self.offsets, values, strides, (0, 0), canvas.ravel())
        return canvas


def compute_pixel_boxes(logits: LogitCrops, geometry: Geometry) -> np.ndarray:
    """Return `PackedMasks.from_logits(logits, geometry).xyxy` without computing the masks."""
    from tokencut_rt.kernels.cpu.runs import bound_logits

    return bound_logits(logits.values, logits.layout, *geometry.get_cell_axes(logits.cells_hw))


def _encode_masks(
    kernel: Callable[..., None],
    arguments: tuple[object, ...],
    mask_count: int,
    expected_row_count: int,
    size_hw: tuple[int, int],
) -> PackedMasks:
    """Run a `kernel` that produces runs, again if its buffer was too small."""
    offsets = np.empty(mask_count + 1, np.int64)
    runs = np.empty((_EXPECTED_RUNS_PER_ROW * expected_row_count, 3), np.int32)
    kernel(*arguments, runs, offsets)
    if offsets[-1] > len(runs):
        runs = np.empty((offsets[-1], 3), np.int32)
        kernel(*arguments, runs, offsets)
    return _measure_masks(runs[: offsets[-1]].copy(), offsets, size_hw)


def _measure_masks(runs: np.ndarray, offsets: np.ndarray, size_hw: tuple[int, int]) -> PackedMasks:
    from tokencut_rt.kernels.cpu.runs import measure_runs

    boxes, areas = measure_runs(runs, offsets)
    return PackedMasks(runs, offsets, boxes, areas, size_hw)


def _crop_with_margin(mask: np.ndarray) -> MaskCrop:
    left, top, right, bottom = compute_bounding_box(mask)
    left, top = max(left - 1, 0), max(top - 1, 0)
    return mask[top : bottom + 1, left : right + 1], (left, top)
