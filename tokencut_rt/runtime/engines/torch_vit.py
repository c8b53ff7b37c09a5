"""One ViT in PyTorch, built from timm's blocks."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.models.backbones import Architecture, remove_key_bias

if TYPE_CHECKING:
    from torch import Tensor


class TorchVit:
    def __init__(
        self,
        torch: ModuleType,
        architecture: Architecture,
        tensors: dict[str, np.ndarray],
        to_tensor: Callable[[np.ndarray], "Tensor"],
    ) -> None:
        self._torch, self.architecture = torch, architecture
        self._layers = self._create_layers(tensors).eval().requires_grad_(False)
        weights = {name: tensors[name] for name in self._layers.state_dict()}
        weights |= {n: remove_key_bias(t) for n, t in weights.items() if n.endswith("qkv.bias")}
        self._layers.load_state_dict({n: to_tensor(t) for n, t in weights.items()}, assign=True)
        mean, std = np.array(architecture.mean), np.array(architecture.std)
        self._mean, self._scale = to_tensor(255 * mean), to_tensor(1 / (255 * std))
        self._prefix = to_tensor(tensors["prefix"][None])

    def __call__(
        self, frames: "Tensor", position: "Tensor", taps: tuple[int, ...] = ()
    ) -> tuple["Tensor", list["Tensor"]]:
        """Return the patches' keys, and their tokens after each block count in `taps`."""
        torch, layers, patch = self._torch, self._layers, self.architecture.patch
        batch, height, width, _ = frames.shape
        pixels = (frames - self._mean) * self._scale
        if height % patch or width % patch:
            pixels = torch.nn.functional.pad(pixels, (0, 0, 0, -width % patch, 0, -height % patch))
        strips = pixels.reshape(-1, patch, pixels.shape[2] // patch, patch * 3)
        patches = layers.embed(strips.transpose(1, 2).reshape(batch, -1, patch * patch * 3))
        tokens = torch.cat([self._prefix.expand(batch, -1, -1), patches + position], 1)
        first_patch, tapped = self._prefix.shape[1], []
        for count, block in enumerate(layers.blocks, 1):
            tokens = block(tokens)
            if count in taps:
                tapped.append(tokens[:, first_patch:])
        return layers.key(layers.key_norm(tokens[:, first_patch:])), tapped

    def _create_layers(self, tensors: dict[str, np.ndarray]) -> Any:
        nn, architecture = self._torch.nn, self.architecture
        width, norm = architecture.width, partial(nn.LayerNorm, eps=architecture.epsilon)
        block = import_optional("timm.models.vision_transformer", "torch").Block
        hidden = (len(tensors[f"blocks.{i}.mlp.fc1.bias"]) for i in range(architecture.depth - 1))
        ratios = [(size + 0.5) / width for size in hidden]  # timm rounds down
        with self._torch.device("meta"):  # allocates nothing, and leaves the global RNG unchanged
            blocks = (
                block(width, architecture.heads, r, qkv_bias=True, norm_layer=norm) for r in ratios
            )
            return nn.ModuleDict({
                "embed": nn.Linear(architecture.patch**2 * 3, width),
                "blocks": nn.Sequential(*blocks),
                "key_norm": norm(width),
                "key": nn.Linear(width, width),
            })  # fmt: skip
