"""A model's forward pass in PyTorch."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.models.backbones import iter_towers
from tokencut_rt.models.detector import NORM_EPSILON
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.torch_vit import TorchVit

if TYPE_CHECKING:
    from torch import Tensor, device

Forward = Callable[..., dict[str, "Tensor"]]

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class TorchNetwork:
    def __init__(self, torch: ModuleType, model: Model, precision: str, device: "device") -> None:
        self._torch, self._model, self._device = torch, model, device
        self.dtype = getattr(torch, _DTYPE_NAMES[precision])
        towers = iter_towers(model.architecture, model.load_tensors())
        self._vits = [TorchVit(torch, *tower, self.to_tensor) for tower in towers]
        self._head = load_detector_head(model, device) if model.detector else None

    def to_tensor(self, array: np.ndarray) -> "Tensor":
        """Convert `array` to the network's precision and device."""
        return self._torch.from_numpy(array).to(self.dtype).to(self._device)

    def __call__(self, frames: "Tensor", position: "Tensor") -> dict[str, "Tensor"]:
        """Compute the model's outputs, in any float type, from (batch, H, W, 3) `frames`.

        A CUDA graph may capture this call, so it must not synchronise or copy from the host.
        """
        torch, architecture = self._torch, self._model.architecture
        if not self._model.taps:
            positions = position.split([vit.architecture.width for vit in self._vits], 2)
            keys = [vit(frames, p)[0] for vit, p in zip(self._vits, positions, strict=True)]
            if len(keys) == 1:
                return {"keys": keys[0]}
            unit_keys = [torch.nn.functional.normalize(k.float(), dim=2) for k in keys]
            return {"keys": torch.cat(unit_keys, 2)}
        vit_keys, tapped = self._vits[0](frames, position, self._model.taps)
        norm = partial(torch.nn.functional.layer_norm, eps=NORM_EPSILON)
        features = torch.cat([norm(tokens.float(), [architecture.width]) for tokens in tapped], 2)
        if self._head is None:
            return {"keys": vit_keys, "features": features}
        return {"keys": vit_keys, **self._head(frames, features)}


def load_detector_head(model: Model, device: "device") -> Forward:
    """Return the head as a function of the frames and their float32 (batch, patches, channels) features."""
    from tokencut_rt.runtime.detector.decoding import decode_prediction as decode
    from tokencut_rt.runtime.detector.head import DetectorHead
    from tokencut_rt.runtime.recognition.torch_pooling import DescriptorPooling

    assert model.detector
    head = DetectorHead.from_detector(model.detector).requires_grad_(False).to(device)
    pool = DescriptorPooling(model.architecture, device)

    def run_head(frames: "Tensor", features: "Tensor") -> dict[str, "Tensor"]:
        grid_hw = model.architecture.get_grid_hw(*frames.shape[1:3])
        outputs = decode(head(head.standardise(features.unflatten(1, grid_hw))))
        return outputs | pool(frames, features, outputs["masks"])

    return run_head
