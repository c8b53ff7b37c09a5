"""Comparison of objects with the empty scene, by the backbone's tokens under their masks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokencut_rt.models.detector import Detector

# On three fixed-camera clips and on relit photos, an unchanged object has a cosine of at least 0.87
# with the empty scene, and a new one at most 0.2. Another object of the same kind reaches 0.82.
_MIN_OBJECT_COSINE = 0.8
# A surface's tokens change more, to 0.76 on a belt, because they attend to the parts that pass.
_MIN_SURFACE_COSINE = 0.65
_MIN_SURFACE_FRACTION = 0.2  # of the patches
_MIN_TEXTURE_COHERENCE = 0.45  # the length of the mean unit token: 0.57 for a belt, 0.3 for photos
_MIN_TEXTURE_COSINE = 0.6  # of the mean tokens: over 0.69 on one belt, under 0.35 between scenes
_MAX_MATERIAL_COSINE = 0.25  # of a landmark's token with the mean token
_MIN_LANDMARK_FRACTION = 0.04  # a bare belt has 0.02
_MIN_LANDMARK_COSINE = 0.65  # at least 0.75 under another light, at most 0.52 after a shift of 5%


@dataclass(frozen=True, eq=False)
class SceneTokens:
    """The tokens of an empty scene, and the `detector` whose statistics standardise them."""

    tokens: np.ndarray  # (rows, columns, channels)
    detector: Detector

    def match_masks(self, weights: np.ndarray, pooled: np.ndarray) -> np.ndarray:
        """Return whether each row of `pooled` tokens resembles this scene's under the same `weights`."""
        scene = self._normalise_tokens(pool_tokens(self.tokens, weights))
        cosines = np.einsum("nc,nc->n", scene, self._normalise_tokens(pooled))
        is_surface = (weights > 0).mean((1, 2)) >= _MIN_SURFACE_FRACTION
        return cosines >= np.where(is_surface, _MIN_SURFACE_COSINE, _MIN_OBJECT_COSINE)

    @cached_property
    def is_uniform_texture(self) -> bool:
        """Whether one material fills the view. Its own motion then looks like the camera's."""
        return bool(np.linalg.norm(self._unit_tokens.mean(0)) >= _MIN_TEXTURE_COHERENCE)

    def matches_texture(self, tokens: np.ndarray) -> bool:
        """Return whether a frame's (patches, channels) `tokens` show the same material.

        Its landmarks, the patches that are not of that material, must not have moved.
        """
        scene, current = self._unit_tokens, self._normalise_tokens(tokens)
        material, mean = (v / np.linalg.norm(v) for v in (scene.mean(0), current.mean(0)))
        if material @ mean < _MIN_TEXTURE_COSINE:
            return False
        is_landmark = np.einsum("nc,c->n", scene, material) < _MAX_MATERIAL_COSINE
        if is_landmark.mean() < _MIN_LANDMARK_FRACTION:
            return True
        cosines = np.einsum("nc,nc->n", scene[is_landmark], current[is_landmark])
        return bool(cosines.mean() >= _MIN_LANDMARK_COSINE)

    @cached_property
    def _unit_tokens(self) -> np.ndarray:
        return self._normalise_tokens(self.tokens.reshape(-1, self.tokens.shape[2]))

    def _normalise_tokens(self, tokens: np.ndarray) -> np.ndarray:
        mean, scale = (
            self.detector.tensors[name][-tokens.shape[-1] :] for name in ("mean", "scale")
        )
        standardised = (tokens - mean) * scale
        return standardised / np.linalg.norm(standardised, axis=-1, keepdims=True)


def pool_tokens(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n, channels) means of a grid of `tokens` under (n, rows, columns) `weights`."""
    pooled = np.zeros((len(weights), tokens.shape[2]), np.float32)
    for mean, grid in zip(pooled, weights, strict=True):
        if (values := grid[grid > 0]).size:
            mean[:] = np.einsum("n,nc->c", values / values.sum(), tokens[grid > 0])
    return pooled
