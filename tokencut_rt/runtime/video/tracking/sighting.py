"""An object's mask in one frame, with what later frames need to find it again."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.priors.linear import sigmoid
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.video.tracking.colour_model import assign_colour_bins, compute_histograms
from tokencut_rt.runtime.video.tracking.frame_view import FrameView, embed_objects, pool_to_patches
from tokencut_rt.runtime.video.tracking.propagation import LabelledFrame

LOGIT_SCALE = 12  # maps a probability minus 0.5 to the range of the detector's logits


@dataclass(frozen=True)
class Sighting:
    """One object in one frame."""

    window: tuple[np.ndarray, tuple[int, int]]  # of logits, as `LogitCrops.get_window` returns it
    labelled: LabelledFrame
    box: np.ndarray  # in fractions of the frame's long side
    area: float  # in that unit, squared
    confidence: float
    descriptor: np.ndarray | None  # None with the cut
    embedding: np.ndarray
    colours: Array | None  # as in `FrameView`
    geometry: Geometry
    core: LabelledFrame | None = None  # the reliable part of a single click's mask

    @cached_property
    def colour_histograms(self) -> np.ndarray:
        """The result of `compute_histograms`. It requires the detector."""
        assert self.colours is not None
        rows, columns = self.labelled.labels.shape
        cells_hw = MASK_SCALE * rows, MASK_SCALE * columns
        bins = assign_colour_bins(self.labelled.kernels.to_host(self.colours), cells_hw)
        (logits,) = LogitCrops.from_windows([self.window], cells_hw).to_dense()
        return compute_histograms(bins, logits > 0)

    @classmethod
    def from_object(cls, view: FrameView, row: int) -> "Sighting":
        """Use the mask of the detector's object `row`."""
        objects = view.objects
        assert objects.logits
        assert objects.descriptors is not None
        return cls(
            objects.logits.get_window(row),
            view.label_frame(objects.masks[row]),
            view.seen.boxes[row],
            objects.logits.areas[row] * view.cell_area,
            objects.confidence[row],
            objects.descriptors[row],
            view.seen.embeddings[row],
            view.colours,
            view.geometry,
        )

    @classmethod
    def from_cells(cls, view: FrameView, probabilities: np.ndarray) -> "Sighting":
        """Use the cells whose `probabilities` exceed 0.5, of which there is at least one."""
        mask, logits = probabilities > 0.5, LOGIT_SCALE * (probabilities - np.float32(0.5))
        labels = pool_to_patches(sigmoid(logits))
        descriptor = view.compute_descriptor(mask)
        descriptors = None if descriptor is None else descriptor[None]
        return cls(
            LogitCrops.from_dense(logits[None]).get_window(0),
            view.label_frame(labels / labels.max()),
            view.to_frame_units(np.array(compute_bounding_box(mask))),
            np.count_nonzero(mask) * view.cell_area,
            float(probabilities[mask].mean()),
            descriptor,
            embed_objects(view.pipeline, descriptors, 1)[0],
            view.colours,
            view.geometry,
        )
