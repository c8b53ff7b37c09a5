"""The source image and position of each cell of a synthetic scene.

With this mapping, relabelling the source images relabels each scene without another backbone pass.
"""

from dataclasses import dataclass

import numpy as np

LABEL_MAP_SIZE = 256  # each source image's label map is resized to this square
LABEL_CELLS_PER_PATCH = 6  # along each axis, in a scene's instance map
IGNORE_LABEL = 255  # in a label map: neither object nor background
NO_SOURCE = -1
_MIN_SPLIT_FRACTION = 0.15  # of a cut-out's area, for a label to count as a separate object


@dataclass(frozen=True)
class Provenance:
    """A scene's mapping to its source images. The field names are keys in the workspace's files."""

    layers: np.ndarray  # for each cell, the index of the tile or cut-out that is visible
    sources: np.ndarray  # for each cell, a flat index into the stacked label maps, or NO_SOURCE
    tiles: int  # the number of background tiles; all higher layers are pasted cut-outs

    @classmethod
    def from_image(cls, image_index: int, grid_hw: tuple[int, int]) -> "Provenance":
        """Create the provenance of an unmodified source image."""
        sources = compute_source_indices(image_index, *(LABEL_CELLS_PER_PATCH * n for n in grid_hw))
        return cls(np.zeros(sources.shape, np.uint8), sources, 1)

    def compute_instance_map(self, label_maps: np.ndarray) -> np.ndarray:
        """Return, for each cell, 0 for background, -1 for ignored, or an id unique to its object."""
        labels = label_maps.reshape(-1)[self.sources].astype(np.int32) * (self.sources != NO_SOURCE)
        for layer in range(self.tiles, self.layers.max() + 1):
            cutout = self.layers == layer
            labels[cutout] = _relabel_cutout(labels[cutout])
        ids = np.where(labels > 0, self.layers.astype(np.int32) * IGNORE_LABEL + labels, 0)
        return np.where(labels == IGNORE_LABEL, -1, ids)


def _relabel_cutout(labels: np.ndarray) -> np.ndarray:
    """Label a cut-out as one object, unless `labels` split it into several large ones."""
    is_large = np.bincount(labels, minlength=256) / max(1, len(labels)) > _MIN_SPLIT_FRACTION
    is_large[[0, IGNORE_LABEL]] = False
    if is_large.sum() > 1:
        return np.where(is_large[labels], labels, IGNORE_LABEL)
    return np.ones_like(labels)


def compute_source_indices(image_index: int, height: int, width: int) -> np.ndarray:
    """Return (height, width) flat indices into the stacked label maps, spanning one image's map."""
    y, x = (((np.arange(n) + 0.5) * LABEL_MAP_SIZE / n).astype(np.int64) for n in (height, width))
    return (image_index * LABEL_MAP_SIZE + y[:, None]) * LABEL_MAP_SIZE + x
