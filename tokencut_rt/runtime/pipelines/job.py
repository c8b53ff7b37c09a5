"""The inputs that a pipeline needs for one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tokencut_rt.runtime.background.view import BackgroundView
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.prompt import ParsedPrompt
from tokencut_rt.runtime.structures.region import Crop


@dataclass(frozen=True)
class ImageJob:
    """One image to process. With a `crop`, `frame`, `geometry` and `prompts` refer to the crop."""

    frame: Frame
    geometry: Geometry
    stopwatch: Stopwatch
    source: str | None = None
    guide: Frame | None = None  # the guide image for refinement, or None without refinement
    initial_vector: np.ndarray | None = None  # the eigensolver's warm start
    crop: Crop | None = None
    prompts: Sequence[ParsedPrompt] = ()
    depth: DepthMap | None = None  # of the uncropped image
    timestamp: float | None = None
    load_rgb: Callable[[], np.ndarray] | None = None  # loads the uncropped image, for plotting
    background: BackgroundView | None = None

    @property
    def ignored_patches(self) -> np.ndarray | None:
        """A bool grid of the patches mostly outside the region, or None if no pixel is outside."""
        if self.crop is None or self.crop.allowed is None:
            return None
        return _find_ignored_patches(self.crop, self.geometry)

    def resize_frames(self) -> "ImageJob":
        """Return a job with host frames at the sizes that the backbone and refinement use."""
        frame = Frame(self.frame.to_rgb(self.geometry.input_hw))
        guide = self.guide and Frame(self.guide.to_rgb(self.geometry.working_hw))
        self.stopwatch.record_lap("preprocess")
        return replace(self, frame=frame, guide=guide)

    def copy_frames(self) -> "ImageJob":
        """Return a job with a copy of the pixels, so that the caller may reuse its array."""
        frame = self.frame.copy_pixels()
        guide = frame if self.guide is self.frame else self.guide and self.guide.copy_pixels()
        return replace(self, frame=frame, guide=guide)


@lru_cache(maxsize=4)
def _find_ignored_patches(crop: Crop, geometry: Geometry) -> np.ndarray:
    assert crop.allowed is not None
    return geometry.compute_cell_coverage(crop.allowed) < 0.5
