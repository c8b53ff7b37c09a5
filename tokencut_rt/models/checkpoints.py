"""Conversion of a timm or Hugging Face DINOv2 checkpoint to the tensors that the keys depend on.

The converted tensors are `embed`, `blocks.<i>.*` under timm's names, `key_norm`, `query`, `key`,
`prefix` (the class and register tokens, with their position embeddings added) and `position`, of
shape (grid size, grid size, width).
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.backbones import Architecture

Tensors = dict[str, np.ndarray]

_DINOV2_TAU = 0.4
_DEFAULT_HEADS_BY_WIDTH = {192: 3, 384: 6, 512: 8, 768: 12, 1024: 16, 1280: 16}
_UNUSED_PREFIXES = ("norm.", "fc_norm.", "head", "pre_logits.", "decoder", "mask_token")
# These have the tensors of a plain ViT, but compute something else.
_UNSUPPORTED_ARCHITECTURES = re.compile(r"clip|gelu|rope|aimv2|intern|eva")
_DINOV2_TO_TIMM = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm.": "norm.",
}


class CorruptCheckpointError(TokenCutError):
    """The checkpoint or its config cannot be parsed."""


def read_checkpoint(
    weights_path: Path, config_path: Path | None, heads: int | None
) -> tuple[Architecture, Tensors]:
    """Read and convert a safetensors checkpoint. `heads` overrides the config's head count."""
    try:
        config = json.loads(config_path.read_bytes()) if config_path else {}
        with safe_open(weights_path, "np") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).astype(np.float32) for name in names}
    except (OSError, ValueError, SafetensorError) as error:
        raise CorruptCheckpointError(
            f"{weights_path} is not a readable safetensors model: {error}"
        ) from error
    try:
        if _UNSUPPORTED_ARCHITECTURES.search(config.get("architecture", "")):
            raise ValueError(f"its architecture is {config['architecture']}")
        tensors = _rename_to_timm(tensors)
        architecture = _infer_architecture(tensors, config, heads)
        return architecture, _convert_tensors(tensors, architecture)
    except (KeyError, ValueError) as error:
        reason = f"it has no tensor {error}" if isinstance(error, KeyError) else error
        raise TokenCutError(f"{weights_path} is not a plain ViT: {reason}") from error


def _rename_to_timm(tensors: Tensors) -> Tensors:
    if "embeddings.patch_embeddings.projection.weight" in tensors:
        for old, new in _DINOV2_TO_TIMM.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        for query in [name for name in tensors if ".query." in name]:
            qkv = [tensors.pop(query.replace("query", p)) for p in ("query", "key", "value")]
            tensors[query.replace("attention.attention.query", "attn.qkv")] = np.concatenate(qkv)
    # Strip the prefix of a training script's wrapper, such as MoCo's "module.base_encoder.".
    wrapper = min((n.removesuffix("pos_embed") for n in tensors if n.endswith("pos_embed")),
                  key=lambda prefix: (prefix != "", prefix), default="")  # fmt: skip
    return {n.removeprefix(wrapper): t for n, t in tensors.items() if n.startswith(wrapper)}


def _is_dinov2(tensors: Tensors) -> bool:
    return tensors["patch_embed.proj.weight"].shape[2] == 14 and "blocks.0.ls1.gamma" in tensors


def _infer_architecture(
    tensors: Tensors, config: dict[str, Any], heads: int | None
) -> Architecture:
    width, channels, patch, patch_width = tensors["patch_embed.proj.weight"].shape
    if (channels, patch) != (3, patch_width):
        raise ValueError(f"expected square RGB patches, got {channels} x {patch} x {patch_width}")
    positions = tensors["pos_embed"][0]
    # MAE and MoCo v3, for which the paper raises tau, have fixed sinusoidal position embeddings.
    is_sinusoidal = not positions[0].any() and math.isclose(positions.max(), 1, abs_tol=1e-3)

    heads = heads or config.get("num_attention_heads")
    heads = heads or config.get("model_args", {}).get("num_heads")
    if not heads and not (is_sinusoidal and width == 384):
        heads = _DEFAULT_HEADS_BY_WIDTH.get(width)
    if not heads or width % heads:
        raise TokenCutError(
            f"cannot infer the number of attention heads (got heads={heads}): pass `heads`, a "
            f"divisor of the width {width} (MoCo v3's ViT-S has 12)"
        )
    preprocessing = config.get("pretrained_cfg", config)
    return Architecture(
        patch=patch,
        width=width,
        depth=sum(bool(re.fullmatch(r"blocks\..*\.attn\.qkv\.weight", name)) for name in tensors),
        heads=heads,
        mean=preprocessing.get("mean", [0.485, 0.456, 0.406]),
        std=preprocessing.get("std", [0.229, 0.224, 0.225]),
        epsilon=config.get("layer_norm_eps", 1e-6),
        tau=0.3 if is_sinusoidal else _DINOV2_TAU if _is_dinov2(tensors) else 0.2,
    )


def _convert_tensors(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Pop the layers up to the last block's keys from `tensors`, folding in the layer scales."""
    width, last_block = architecture.width, f"blocks.{architecture.depth - 1}"
    converted = _pop_embeddings(tensors, width)
    # Attention is invariant to a key bias, and DINOv2's has a larger norm than the keys themselves.
    key_bias_scale = np.float32(not _is_dinov2(tensors))

    def pop_layer(layer: str, scale: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        weight = tensors.pop(f"{layer}.weight")
        bias = tensors.pop(f"{layer}.bias", np.zeros(len(weight), np.float32))
        return (weight.T * scale).T, bias * scale

    def store_layer(layer: str, weight: np.ndarray, bias: np.ndarray) -> None:
        converted.update({f"{layer}.weight": np.ascontiguousarray(weight), f"{layer}.bias": bias})

    weight, bias = pop_layer("patch_embed.proj")
    store_layer("embed", weight.transpose(0, 2, 3, 1).reshape(width, -1), bias)  # frames are HWC
    for block in (f"blocks.{index}" for index in range(architecture.depth - 1)):
        for layer in ("norm1", "attn.qkv", "norm2", "mlp.fc1"):
            store_layer(f"{block}.{layer}", *pop_layer(f"{block}.{layer}"))
        for layer, layer_scale in (("attn.proj", "ls1"), ("mlp.fc2", "ls2")):
            scale = tensors.pop(f"{block}.{layer_scale}.gamma", 1.0)
            store_layer(f"{block}.{layer}", *pop_layer(f"{block}.{layer}", scale))
        fc1, fc2 = (converted[f"{block}.mlp.{name}.weight"] for name in ("fc1", "fc2"))
        if fc1.shape != fc2.shape[::-1]:
            raise ValueError("its MLP is gated")
    store_layer("key_norm", *pop_layer(f"{last_block}.norm1"))
    weight, bias = pop_layer(f"{last_block}.attn.qkv")
    store_layer("query", weight[:width], bias[:width])
    store_layer("key", weight[width : 2 * width], key_bias_scale * bias[width : 2 * width])

    if unknown := [n for n in tensors if not n.startswith((f"{last_block}.", *_UNUSED_PREFIXES))]:
        raise ValueError(f"it has the unexpected tensor {unknown[0]}")
    return converted


def _pop_embeddings(tensors: Tensors, width: int) -> Tensors:
    tokens = [tensors.pop("cls_token")]
    tokens += [tensors.pop(name) for name in ("dist_token", "reg_token") if name in tensors]
    prefix = np.concatenate(tokens, axis=1)[0]
    positions = tensors.pop("pos_embed")[0]
    grid_size = math.isqrt(len(positions))
    prefix_count = len(positions) - grid_size * grid_size
    if prefix_count not in (0, len(prefix)):
        raise ValueError(f"its {len(positions)} position embeddings do not form a square grid")
    prefix[:prefix_count] += positions[:prefix_count]
    return {"prefix": prefix, "position": positions[prefix_count:].reshape(grid_size, -1, width)}
