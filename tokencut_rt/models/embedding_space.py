"""A backbone's embedding space: constants, fitted without labels, that make its tokens comparable.

It is a safetensors file with the arrays of `EmbeddingSpace`. The metadata entry "embedding_space"
is JSON with the backbone's fingerprint and the tapped block. `benchmarks/embedding_space.py` fits it.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from tokencut_rt.models.model import Model

_SHIPPED_DIRECTORY = Path(__file__).with_name("embedding_spaces")
_ARRAYS = "mean", "projection", "references"


@dataclass(frozen=True, eq=False)
class EmbeddingSpace:
    mean: np.ndarray  # (channels,): the mean token of objects
    projection: np.ndarray  # (channels, dimensions): whitens the differences between like objects
    references: np.ndarray  # (count, dimensions): the centres of clusters of everyday objects
    fingerprint: list[float]
    block: int  # the tokens are those after this block, counted from 1

    def to_bytes(self) -> bytes:
        arrays = {name: np.ascontiguousarray(getattr(self, name), np.float16) for name in _ARRAYS}
        metadata = {"fingerprint": self.fingerprint, "block": self.block}
        return save(arrays, {"embedding_space": json.dumps(metadata)})


@cache
def load_embedding_space(backbone: str) -> EmbeddingSpace:
    """Read the space that is shipped for the registry name `backbone`."""
    with safe_open(_SHIPPED_DIRECTORY / f"{backbone}.safetensors", "np") as file:
        arrays = {name: file.get_tensor(name).astype(np.float32) for name in _ARRAYS}
        return EmbeddingSpace(**arrays, **json.loads(file.metadata()["embedding_space"]))


def list_embedding_backbones() -> list[str]:
    """List the registry names of the backbones that have an embedding space."""
    return sorted(path.stem for path in _SHIPPED_DIRECTORY.glob("*.safetensors"))


def find_embedding_backbone(model: Model) -> str | None:
    """Return the name of the embedding space for the weights and last tap of `model`, or None."""
    for backbone in list_embedding_backbones():
        space = load_embedding_space(backbone)
        if model.has_fingerprint(space.fingerprint) and model.taps[-1:] == (space.block,):
            return backbone
    return None
