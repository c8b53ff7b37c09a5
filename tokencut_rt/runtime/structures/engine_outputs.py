"""The named arrays that an engine computes."""

from collections.abc import Iterable, Mapping
from typing import TypedDict, cast

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.runtime.structures.logit_crops import LogitCrops


class EngineOutputs(TypedDict, total=False):
    """The float32 arrays of `Model.output_shapes`, for one image or with a leading batch axis.

    The detector's outputs are on the host. The cut's keys stay on the device that computed them.
    """

    keys: Array  # (patches, channels): the last block's attention keys
    features: np.ndarray  # (patches, channels): the tapped blocks, for a model with no detector
    scores: np.ndarray  # (candidates,), descending
    masks: np.ndarray  # (candidates, h, w) logits
    mask_crops: LogitCrops  # from a GPU pipeline: `masks`, cropped on the device
    min_cropped_score: float  # a candidate with a lower score has an empty window there
    kernels: np.ndarray  # (patches, channels): each patch's dynamic convolution kernel
    mask_features: np.ndarray  # (channels, h, w): times a kernel, the logits of a mask
    patch_scores: np.ndarray  # (patches, 3): objectness, mask quality and salience
    tokens: np.ndarray  # (patches, channels): the detector's last tap, which tells classes apart
    colours: np.ndarray  # (h * w, 3): the RGB of each mask cell's centre pixel
    descriptors: np.ndarray  # (candidates, channels): `tokens` and `colours` pooled under `masks`


def build_outputs(names: Iterable[str], arrays: Iterable[Array]) -> EngineOutputs:
    """Pair `names` with equally many `arrays`."""
    return cast(EngineOutputs, dict(zip(names, arrays, strict=True)))


def as_array_mapping(outputs: EngineOutputs) -> Mapping[str, Array]:
    """Return `outputs` typed for access by a computed name."""
    return cast(Mapping[str, Array], outputs)


def select_image_outputs(batch: EngineOutputs | Mapping[str, Array], index: int) -> EngineOutputs:
    """Return views of the outputs for image `index` of a `batch`."""
    return build_outputs(batch, (cast(Array, array)[index] for array in batch.values()))
