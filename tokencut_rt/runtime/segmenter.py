"""The interface that a pipeline uses to turn an engine's outputs into objects."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np

from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import ParsedPrompt


class SegmentationRequest(Protocol):
    """The attributes of an `ImageJob` that a segmenter reads."""

    @property
    def geometry(self) -> Geometry: ...
    @property
    def prompts(self) -> Sequence[ParsedPrompt]: ...
    @property
    def stopwatch(self) -> Stopwatch: ...
    @property
    def ignored_patches(self) -> np.ndarray | None: ...
    @property
    def initial_vector(self) -> np.ndarray | None: ...


class Segmenter(Protocol):
    """A segmentation method: `CutSegmenter` or `DetectorSegmenter`."""

    settings: Settings
    predicts_instances: ClassVar[bool]
    """Whether the network itself predicts a mask for each object, as the detector does."""

    def segment_image(self, outputs: EngineOutputs, request: SegmentationRequest) -> GridDetections:
        """Return one object for each of the request's prompts or, with no prompt, all objects."""

    def segment_depth(
        self,
        outputs: EngineOutputs,
        request: SegmentationRequest,
        from_colour: GridDetections,
        depth: DepthMap,
        allowed: np.ndarray | None,
    ) -> Instances:
        """Segment again with `depth`, starting from the objects detected in the colour image.

        `allowed` is a bool mask of the pixels inside the region, or None for all pixels.
        """

    def with_settings(self, settings: Settings) -> "Segmenter":
        """Return a segmenter for `settings`, which differ only in what `configure` can change."""
