"""The removal of background objects from one frame's detections."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.background.tokens import SceneTokens, pool_tokens
from tokencut_rt.runtime.detector.candidates import crop_candidates
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections


@dataclass
class BackgroundView:
    """The background that applies to one frame.

    Attributes:
        select_scenes: Returns the empty scenes that the frame's outputs show, or none if the camera
            has moved.
        learn_scene: If set, it receives the frame's outputs, and bool grids of the patches under its
            new objects and under its background objects.
        has_camera_moved: The verdict, once `suppress_candidates` has run.
    """

    select_scenes: Callable[[EngineOutputs], Sequence[SceneTokens]]
    learn_scene: Callable[[EngineOutputs, np.ndarray, np.ndarray], None] | None = None
    has_camera_moved: bool = False
    _scenes: Sequence[SceneTokens] | None = None

    def suppress_candidates(self, outputs: EngineOutputs, min_confidence: float) -> EngineOutputs:
        """Return `outputs` with a score of 0 for each confident candidate that is background.

        This precedes selection, so that the mask of a belt cannot displace the parts on it. It reads
        the candidates' `descriptors`, which a GPU has pooled already, and not the frame's tokens.
        """
        if self._scenes is None:
            self._scenes = self.select_scenes(outputs)
            self.has_camera_moved = not self._scenes
        if not self._scenes:
            return outputs
        indices, logits = crop_candidates(outputs, min_confidence)
        cells, offsets = (logits.to_dense() > 0).view(np.uint8), range(MASK_SCALE)
        counts = sum(cells[:, y::MASK_SCALE, x::MASK_SCALE] for y in offsets for x in offsets)
        weights = np.square(counts, dtype=np.float32)  # as in `models/descriptors.py`
        pooled = outputs["descriptors"][indices, : self._scenes[0].tokens.shape[2]]
        is_background = self._match_scenes(weights, pooled)
        if self.learn_scene:
            self.learn_scene(outputs, weights[~is_background].any(0), weights[is_background].any(0))
            self.learn_scene = None
        scores = outputs["scores"].copy()
        scores[indices[is_background]] = 0
        return cast(
            EngineOutputs, ChainMap({"scores": scores}, cast(dict[str, np.ndarray], outputs))
        )

    def filter_objects(self, outputs: EngineOutputs, detections: GridDetections) -> GridDetections:
        """Drop the background among `detections` that are not candidates, such as those of depth."""
        if not self._scenes or not len(detections.masks):
            return detections
        weights = detections.masks.astype(np.float32)
        pooled = pool_tokens(outputs["tokens"].reshape(*weights.shape[1:], -1), weights)
        return detections.select_objects(~self._match_scenes(weights, pooled))

    def _match_scenes(self, weights: np.ndarray, pooled: np.ndarray) -> np.ndarray:
        matches = [scene.match_masks(weights, pooled) for scene in self._scenes or ()]
        return np.logical_or.reduce(matches)
