"""A tiny random ViT, for fast tests of the code around the backbone."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 32


def save_tiny_vit(directory):
    """Save the checkpoint in `directory`, and return its path.

    Its keys depend mostly on patch colour, so every engine finds nearly the same object.
    """
    random = np.random.default_rng(0)

    def sample_normal(*shape, scale):
        return (random.standard_normal(shape) * scale).astype(np.float32)

    tensors = {
        "cls_token": sample_normal(1, 1, WIDTH, scale=0.1),
        "pos_embed": sample_normal(1, 1 + 4 * 4, WIDTH, scale=0.1),
        "patch_embed.proj.weight": sample_normal(WIDTH, 3, 16, 16, scale=0.01)
        + sample_normal(WIDTH, 3, 1, 1, scale=0.01),
    }
    for block in ("blocks.0", "blocks.1"):
        for norm in ("norm1", "norm2"):
            tensors[f"{block}.{norm}.weight"] = np.ones(WIDTH, np.float32)
        for layer, width_factor in {
            "attn.qkv": 3,
            "attn.proj": 1,
            "mlp.fc1": 1,
            "mlp.fc2": 1,
        }.items():
            tensors[f"{block}.{layer}.weight"] = sample_normal(
                width_factor * WIDTH, WIDTH, scale=0.15
            )
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"num_attention_heads": 2}))
    return directory / "model.safetensors"
