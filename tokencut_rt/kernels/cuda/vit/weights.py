"""A ViT's tensors, in the layout that linear.cu reads."""

from typing import NamedTuple

import numpy as np

from tokencut_rt.kernels import Array

HEAD_DIM = 64  # also the halves in a tile's row


class Linear(NamedTuple):
    weight: Array  # (outputs, inputs)
    bias: Array


def fold_layer_norm(tensors: dict[str, np.ndarray], norm: str, layer: str) -> Linear:
    """Fold the layer norm `norm` into the linear `layer`, except for the division by the deviation."""
    weight, bias = get_linear(tensors, layer)
    scaled = weight * tensors[f"{norm}.weight"]
    # Centring each weight row is equivalent to subtracting each token's mean.
    centred = scaled - scaled.mean(1, keepdims=True)
    return Linear(centred, bias + (weight * tensors[f"{norm}.bias"]).sum(1))


def get_linear(tensors: dict[str, np.ndarray], layer: str) -> Linear:
    return Linear(tensors[f"{layer}.weight"], tensors[f"{layer}.bias"])


def interleave_values(qkv: Linear) -> Linear:
    """Interleave the value rows a second time, so that attention.cu stores contiguous outputs."""
    start = 2 * len(qkv.bias) // 3
    return Linear(*(np.concatenate([t[:start], _interleave_outputs(t[start:])]) for t in qkv))


def pack_linear(layer: Linear) -> Linear:
    """Convert `layer` to interleaved float16, with its input width padded to whole tiles."""
    weight = np.pad(layer.weight, ((0, 0), (0, -layer.weight.shape[1] % HEAD_DIM)))
    return Linear(_interleave_outputs(weight).astype(np.float16), layer.bias.astype(np.float32))


def _interleave_outputs(outputs: np.ndarray) -> np.ndarray:
    """Reorder rows so that each lane gets eight contiguous outputs: see `Accumulator` in tiles.cuh."""
    return outputs[np.arange(len(outputs)).reshape(-1, 4, 4, 2).swapaxes(1, 2).ravel()]
