"""One frame as the follower reads it: the detector's masks on the host, the features on the device.

A cell is an element of the detector's mask grid, which is `MASK_SCALE` times finer than the patches.
"""

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.models.descriptors import COLOUR_OFFSET, get_colour_bin_parameters
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE, MASK_SCALE
from tokencut_rt.runtime.detector.candidates import crop_candidates, get_objectness_map
from tokencut_rt.runtime.detector.selection import select_candidates
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.gpu.lazy_outputs import LazyOutputs
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.settings import MAX_OBJECTS
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, as_array_mapping
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.video.tracking.propagation import LabelledFrame
from tokencut_rt.runtime.video.tracking.tracker import Observations


class FrameView:
    """Use it inside `pipeline.select_device()`.

    Attributes:
        candidates: The detector's confident masks, which may be nested. The cut has none.
        objects: The disjoint objects among them, whatever the settings would report.
        seen: The boxes and embeddings of `objects`.
    """

    def __init__(self, pipeline: Pipeline, job: ImageJob, outputs: EngineOutputs) -> None:
        self.pipeline, self.job, self.outputs = pipeline, job, outputs
        self.geometry = job.geometry  # from the grid to the uncropped image
        if job.crop:
            self.geometry = replace(job.geometry, source_hw=job.crop.image_hw, crop=job.crop.xyxy)
        rows, columns = job.geometry.grid_hw
        self.cells_hw = MASK_SCALE * rows, MASK_SCALE * columns
        (height, top, _), (width, left, _) = self.geometry.get_cell_axes(self.cells_hw)
        long_side = max(self.geometry.source_hw)
        self._origin = np.array([left, top, left, top]) / long_side
        self._cell_size = np.array([width, height, width, height]) / long_side
        self.candidates, self.objects = self._select_objects()
        assert self.objects.logits
        boxes = self.to_frame_units(self.objects.logits.boxes)
        self.seen = Observations(boxes, embed_objects(pipeline, self.objects.descriptors, 0))

    @property
    def cell_area(self) -> float:
        """In units of the frame's long side, squared."""
        return float(self._cell_size[0] * self._cell_size[1])

    @cached_property
    def keys(self) -> Array:
        return self._get_device_output("keys")

    @cached_property
    def colours(self) -> Array | None:
        """Each cell's RGB on the device, or None with the cut."""
        return self._get_device_output("colours") if "colours" in self.outputs else None

    def to_frame_units(self, cell_boxes: np.ndarray) -> np.ndarray:
        """Convert (..., 4) boxes from cells to fractions of the frame's long side."""
        return self._origin + cell_boxes * self._cell_size

    def to_patch_units(self, box: np.ndarray) -> np.ndarray:
        """Convert a `box` from fractions of the frame's long side to patches."""
        return (box - self._origin) / (self._cell_size * MASK_SCALE)

    def label_frame(self, labels: np.ndarray) -> LabelledFrame:
        return LabelledFrame(self.pipeline.kernels, self.keys, labels)

    def compute_descriptor(self, cell_mask: np.ndarray) -> np.ndarray | None:
        """Return the descriptor of a non-empty bool mask, or None with the cut.

        It equals that of `pool_descriptors`, but the tokens are averaged on their device.
        """
        if "descriptors" not in self.outputs:
            return None
        from tokencut_rt.kernels.cpu.pooling import count_colours

        kernels, cells = self.pipeline.kernels, cell_mask.astype(np.float32)
        weights = np.square(pool_to_patches(cells)).ravel()
        indices, xp = weights.nonzero()[0], kernels.xp
        tokens = xp.take(self._get_device_output("tokens"), xp.asarray(indices), 0)
        mean = xp.einsum("nd,n->d", tokens, xp.asarray(weights[indices] / weights.sum()))
        colours = np.require(self.outputs["colours"], np.float32, ["C", "W"])
        parameters = np.float32(COLOUR_OFFSET), *get_colour_bin_parameters()
        (histogram,) = count_colours(cells.reshape(1, -1), colours, *parameters)
        return np.concatenate([kernels.to_host(mean), histogram])

    def _get_device_output(self, name: str) -> Array:
        if isinstance(outputs := cast(object, self.outputs), LazyOutputs):
            return outputs.get_device_array(name)
        return as_array_mapping(self.outputs)[name]

    def _select_objects(self) -> tuple[LogitCrops, GridDetections]:
        outputs = self.outputs
        if not self.pipeline.segmenter.predicts_instances:
            nothing = LogitCrops.from_windows([], self.cells_hw)
            attention = np.zeros(self.geometry.grid_hw, np.float32)
            return nothing, GridDetections.from_logits(np.zeros(0, np.float32), nothing, attention)
        ignored = self.job.ignored_patches
        indices, candidates = crop_candidates(outputs, DEFAULT_MIN_CONFIDENCE, ignored)
        selected, logits = select_candidates(candidates, DEFAULT_MIN_CONFIDENCE, MAX_OBJECTS)
        if not logits.areas.all():
            selected, logits = (
                selected[logits.areas > 0],
                logits.select_objects(logits.areas.nonzero()[0]),
            )
        indices, objectness = indices[selected], get_objectness_map(outputs)
        scores, descriptors = outputs["scores"][indices], outputs["descriptors"][indices]
        objects = GridDetections.from_logits(scores, logits, objectness, indices, descriptors)
        return candidates, objects


def embed_objects(pipeline: Pipeline, descriptors: np.ndarray | None, count: int) -> np.ndarray:
    """Return the embeddings of `descriptors`. With None, return `count` rows with no channels."""
    if descriptors is None or pipeline.embedder is None:
        return np.zeros((count, 0), np.float32)
    return np.ascontiguousarray(pipeline.embedder(descriptors), np.float32)


def pool_to_patches(cells: np.ndarray) -> np.ndarray:
    """Return the mean of each patch's float32 `cells`."""
    offsets = range(MASK_SCALE)
    blocks = [cells[y::MASK_SCALE, x::MASK_SCALE] for y in offsets for x in offsets]
    return sum(blocks[1:], blocks[0]) / np.float32(MASK_SCALE**2)
