"""The similarity of an image's cells to a clicked cell or to a region, from patch features."""

from functools import cached_property

import numpy as np

from tokencut_rt.runtime.structures.resampling import resize_bilinear

Cell = tuple[int, int]
"""A (row, column) on the grid of a mask's logits."""


class Appearance:
    """The (patches, channels) `features` of one image, read on a grid of `scale` cells per patch side.

    Features are compared by their cosine after subtracting the image's mean, which all patches share.
    """

    def __init__(self, features: np.ndarray, grid_hw: tuple[int, int], scale: int) -> None:
        self._features, self._grid_hw, self.scale = features, grid_hw, scale
        self.cells_hw = grid_hw[0] * scale, grid_hw[1] * scale

    def compute_feature_distances(self, cell: Cell) -> np.ndarray:
        """Return each cell's cosine distance from `cell`, from 0 to 2."""
        patch = cell[0] // self.scale * self._grid_hw[1] + cell[1] // self.scale
        cosines = self._project_features(self._unit_features[patch])
        return np.maximum(cosines[cell] - cosines, 0)

    def compute_spatial_distances(self, cell: Cell) -> np.ndarray:
        """Return each cell's Euclidean distance from `cell`, in cells."""
        rows, columns = (np.arange(length, dtype=np.float32) for length in self.cells_hw)
        return np.sqrt(np.square(rows - cell[0])[:, None] + np.square(columns - cell[1]))

    def compute_similarity(self, region: np.ndarray) -> np.ndarray:
        """Return each cell's cosine with `region`, which has a weight from 0 to 1 for each cell."""
        return self._project_features(self._pool_features(region))

    def compute_contrast(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Return each cell's similarity to the region `inside`, minus that to `outside`."""
        return self._project_features(self._pool_features(inside) - self._pool_features(outside))

    def _pool_features(self, weights: np.ndarray) -> np.ndarray:
        rows, columns = self._grid_hw
        patches = weights.reshape(rows, self.scale, columns, self.scale).sum((1, 3), np.float32)
        return normalise_vectors(np.einsum("n,nc->c", patches.ravel() ** 2, self._unit_features))

    def _project_features(self, direction: np.ndarray) -> np.ndarray:
        products = np.einsum("nc,c->n", self._unit_features, direction)
        return resize_bilinear(products.reshape(self._grid_hw), self.cells_hw)

    @cached_property
    def _unit_features(self) -> np.ndarray:
        return normalise_vectors(self._features - self._features.mean(0))


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis, in place. A zero vector stays zero."""
    vectors /= np.sqrt(np.einsum("...c,...c->...", vectors, vectors))[..., None] + np.float32(1e-6)
    return vectors
