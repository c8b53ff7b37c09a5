"""The registry of named backbones, and the description of a ViT's architecture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

DEFAULT_BACKBONE = "dino-s16"
T = TypeVar("T")


@dataclass(frozen=True)
class BackboneSpec:
    """A registry entry: where a named backbone is downloaded from, and its defaults."""

    repository: str | None
    revision: str | None  # the commit that the shipped files and the benchmarks were made with
    licence: str
    tau: float
    prior_filename: str | None = None  # the shipped UnionSeg head
    components: tuple[str, ...] = ()  # with no repository: the backbones that are concatenated


BACKBONES = {
    "dino-s16": BackboneSpec(
        "timm/vit_small_patch16_224.dino",
        "10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
        "Apache-2.0",
        tau=0.2,
        prior_filename="unionseg-dino-s16.json",
    ),
    "dino-b16": BackboneSpec(
        "timm/vit_base_patch16_224.dino",
        "4735e392aa9f07d74d9aa296f7be800da73699df",
        "Apache-2.0",
        tau=0.2,
    ),
    "dino-s8": BackboneSpec("timm/vit_small_patch8_224.dino", None, "Apache-2.0", tau=0.2),
    "dino-b8": BackboneSpec("timm/vit_base_patch8_224.dino", None, "Apache-2.0", tau=0.2),
    "dinov2-small": BackboneSpec(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "Apache-2.0",
        tau=0.4,
        prior_filename="unionseg-dinov2-small.json",
    ),
    "dinov2-small-reg": BackboneSpec(
        "timm/vit_small_patch14_reg4_dinov2.lvd142m",
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        "Apache-2.0",
        tau=0.4,
    ),
    "dino-s16+dinov2-small": BackboneSpec(
        None,
        None,
        "Apache-2.0",
        tau=0.3,
        prior_filename="unionseg-dino-s16+dinov2-small.json",
        components=("dino-s16", "dinov2-small"),
    ),
}
PARTNER_PREFIX = "partner."  # of the second ViT's tensor names in a concatenated backbone


@dataclass(frozen=True)
class Architecture:
    """A plain pre-norm ViT. The field names are keys in the weights file's metadata.

    Attributes:
        patch: The patch size, in pixels.
        width: The number of channels of a token.
        depth: The number of blocks, including the last, of which only the keys are computed.
        heads: The number of attention heads.
        mean: The RGB mean of the input normalisation, for levels from 0 to 1.
        std: Its standard deviation.
        epsilon: The epsilon of the layer norms.
        tau: The default affinity threshold of the cut.
        partner: The second ViT of a concatenated backbone.
    """

    patch: int
    width: int
    depth: int
    heads: int
    mean: list[float]
    std: list[float]
    epsilon: float
    tau: float
    partner: "Architecture | None" = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Architecture":
        """Invert `dataclasses.asdict`."""
        partner = fields["partner"] and cls.from_dict(fields["partner"])
        return replace(cls(**fields), partner=partner)

    @property
    def key_width(self) -> int:
        """The number of channels of a key, including the partner's."""
        return self.width + (self.partner.width if self.partner else 0)

    def get_grid_hw(self, height: int, width: int) -> tuple[int, int]:
        """Return the (rows, columns) of patches that cover `height` x `width` pixels."""
        return -(-height // self.patch), -(-width // self.patch)


def iter_towers(
    architecture: Architecture, tensors: dict[str, T]
) -> Iterator[tuple[Architecture, dict[str, T]]]:
    """Yield each ViT of a backbone with its `tensors`, whose names have no `PARTNER_PREFIX`."""
    yield architecture, tensors
    if architecture.partner:
        names = [name for name in tensors if name.startswith(PARTNER_PREFIX)]
        yield architecture.partner, {n.removeprefix(PARTNER_PREFIX): tensors[n] for n in names}


def remove_key_bias(qkv_bias: np.ndarray) -> np.ndarray:
    """Return the (3 * width,) `qkv_bias` with zeros for the keys.

    Softmax is invariant to a key bias, and DINOv2's makes the logits too large for 16-bit floats.
    """
    query, key, value = np.split(qkv_bias, 3)
    return np.concatenate([query, np.zeros_like(key), value])
