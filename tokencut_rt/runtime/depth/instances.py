"""Non-overlapping objects at the image's resolution."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.runtime.structures.boxes import compute_box_iou
from tokencut_rt.runtime.structures.grid_detections import Selection
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

_MIN_PROMPT_IOU = 0.5


@dataclass(frozen=True, eq=False)
class Instances:
    masks: PackedMasks  # none is empty
    confidence: np.ndarray  # (n,) float32

    def __len__(self) -> int:
        return len(self.confidence)

    @cached_property
    def labels(self) -> np.ndarray:
        """(H, W) label image: 0 for the background, and otherwise the object's index plus 1."""
        return self.masks.paint_values(np.arange(1, len(self) + 1), np.int32)

    def select_objects(self, selection: Selection) -> "Instances":
        """Return the objects in `selection`, in its order."""
        indices = np.arange(len(self))[selection]
        return Instances(self.masks.select_objects(indices), self.confidence[indices])

    def to_grid_masks(self, grid_hw: tuple[int, int]) -> np.ndarray:
        """Downsample to bool (n, *grid_hw). A mask that would be empty gets its box's centre cell."""
        from tokencut_rt.kernels.cpu.mask_sampling import sample_cell_centres

        (height, width), masks = self.masks.size_hw, np.zeros((len(self), *grid_hw), bool)
        sample_cell_centres(self.masks.runs, self.masks.offsets, height, width, masks)
        for index in np.flatnonzero(~masks.any((1, 2))):
            x, y = self.masks.xyxy[index, :2] + self.masks.xyxy[index, 2:]
            masks[index, y * grid_hw[0] // (2 * height), x * grid_hw[1] // (2 * width)] = True
        return masks

    def match_point(self, x: float, y: float) -> int | None:
        """Return the index of the object at pixel (`x`, `y`), or None."""
        height, width = self.labels.shape
        label = int(self.labels[int(y), int(x)]) if 0 <= x < width and 0 <= y < height else 0
        return label - 1 if label else None

    def match_box(self, xyxy: ArrayLike) -> int | None:
        """Return the index of the object whose box best overlaps `xyxy`, or None if the IoU is low."""
        return _choose_best_match(compute_box_iou(xyxy, self.masks.xyxy)[0])

    def match_mask(self, mask: np.ndarray) -> int | None:
        """Return the index of the object that best overlaps bool `mask`, or None if the IoU is low."""
        overlaps = np.bincount(self.labels[mask], minlength=len(self) + 1)
        return _choose_best_match(overlaps[1:] / (self.masks.areas + overlaps.sum() - overlaps[1:]))


def _choose_best_match(iou: np.ndarray) -> int | None:
    return int(iou.argmax()) if (iou >= _MIN_PROMPT_IOU).any() else None
