"""The detector as a `Segmenter`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.evidence import ColourEvidence
from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.depth.segmentation import segment_rgbd
from tokencut_rt.runtime.detector import candidates
from tokencut_rt.runtime.detector.prompts import segment_prompts
from tokencut_rt.runtime.detector.selection import select_candidates
from tokencut_rt.runtime.segmenter import SegmentationRequest
from tokencut_rt.runtime.settings import MAX_OBJECTS, Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections


@dataclass
class DetectorSegmenter:
    """A `Segmenter` that selects objects among the detector's decoded candidates."""

    settings: Settings
    predicts_instances: ClassVar[bool] = True

    def with_settings(self, settings: Settings) -> "DetectorSegmenter":
        return DetectorSegmenter(settings)

    def segment_image(self, outputs: EngineOutputs, request: SegmentationRequest) -> GridDetections:
        if request.prompts:
            detections = segment_prompts(outputs, request.geometry, request.prompts)
        else:
            detections = candidates.detect_objects(outputs, self.settings, request.ignored_patches)
        request.stopwatch.record_lap("objects")
        return detections

    def segment_depth(
        self,
        outputs: EngineOutputs,
        request: SegmentationRequest,
        from_colour: GridDetections,
        depth: DepthMap,
        allowed: np.ndarray | None,
    ) -> Instances:
        ignored = request.ignored_patches
        indices, crops = candidates.crop_candidates(outputs, DEFAULT_MIN_CONFIDENCE, ignored)
        selected, crops = select_candidates(crops, DEFAULT_MIN_CONFIDENCE, MAX_OBJECTS)
        scores, logits = outputs["scores"][indices[selected]], crops.to_dense()
        objectness = candidates.get_objectness_map(outputs)
        if request.prompts:  # a prompted mask is an object regardless of its objectness
            objectness = np.maximum(objectness, from_colour.masks.any(0))
        kernels = outputs["kernels"].T.reshape(-1, *objectness.shape)
        grids = logits, objectness, kernels, outputs["mask_features"]
        evidence = ColourEvidence(scores, *map(request.geometry.crop_padding, grids))
        return segment_rgbd(depth, evidence, allowed)
