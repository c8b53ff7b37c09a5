"""The conversion of descriptors to embeddings, whose dot product measures how alike objects are."""

from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.embedding_space import EmbeddingSpace, load_embedding_space

if TYPE_CHECKING:
    from tokencut_rt.kernels.cpu.matching import Projection

# The colour's part of a dot product. More separates like shapes better, and categories worse.
COLOUR_FRACTION = 0.25
_MIN_NORM = 1e-12


class Embedder:
    """Embeds the descriptors of `backbone`. With None, the tokens are only normalised.

    Use `get_embedder`. An instance pickles as the name of its backbone.
    """

    def __init__(self, backbone: str | None) -> None:
        self.backbone = backbone

    def __reduce__(self) -> tuple[object, ...]:
        return get_embedder, (self.backbone,)

    def __call__(self, descriptors: np.ndarray) -> np.ndarray:
        """Return float32 unit vectors: the projected token, then the root of the colour histogram."""
        appearance = normalise_rows(self.project_tokens(descriptors))
        colour = np.sqrt(COLOUR_FRACTION * get_histograms(descriptors))
        return np.hstack([(1 - COLOUR_FRACTION) ** 0.5 * appearance, colour])

    @property
    def space(self) -> EmbeddingSpace:
        assert self.backbone
        return load_embedding_space(self.backbone)

    def project_tokens(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the (n, dimensions) appearance vectors of `descriptors`, each up to a factor."""
        if not self.backbone:
            return descriptors[:, :-COLOUR_BIN_COUNT]
        from tokencut_rt.kernels.cpu.matching import project_tokens

        return project_tokens(descriptors, *self.projection)

    @cached_property
    def projection(self) -> "Projection":
        from tokencut_rt.kernels.cpu.matching import Projection, pack_columns

        columns = self.space.projection.T
        return Projection(self.space.mean, pack_columns(columns), np.linalg.norm(columns, axis=1))


@cache
def get_embedder(backbone: str | None) -> Embedder:
    return Embedder(backbone)


def get_histograms(descriptors: np.ndarray) -> np.ndarray:
    """Return the (n, bins) colour histograms of `descriptors`, as a view."""
    return descriptors[:, -COLOUR_BIN_COUNT:]


def normalise_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each of `rows` to unit length. A row of zeros is unchanged."""
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(_MIN_NORM)
