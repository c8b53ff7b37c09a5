"""The pooling of descriptors in PyTorch. Importing this needs PyTorch.

`models/descriptors.py` defines them, and `models/onnx/descriptor_graph.py` is the ONNX equivalent.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tokencut_rt.models.backbones import Architecture
from tokencut_rt.models.descriptors import (
    COLOUR_OFFSET,
    MIN_TOTAL_WEIGHT,
    get_colour_bin_parameters,
)
from tokencut_rt.models.detector import MASK_SCALE


class DescriptorPooling:
    """Computes the outputs `tokens`, `colours` and `descriptors`. A CUDA graph can capture a call."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture = architecture
        self._padding = 255 * torch.tensor(architecture.mean, device=device)
        self._weight, self._bias = (
            torch.tensor(a, device=device) for a in get_colour_bin_parameters()
        )

    def __call__(self, frames: Tensor, features: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Pool (batch, H, W, 3) `frames` and (batch, patches, channels) `features` under `logits`."""
        tokens, masks = features[:, :, -self._architecture.width :], (logits > 0).float()
        colours = self._sample_cell_colours(frames, logits)
        channels = colours + COLOUR_OFFSET
        sums = channels.sum(2, keepdim=True)
        bins = (torch.cat([channels / sums, sums.log()], 2) @ self._weight + self._bias).softmax(2)
        mean_tokens = _average_rows(functional.avg_pool2d(masks, MASK_SCALE).square(), tokens)
        descriptors = torch.cat([mean_tokens, _average_rows(masks, bins)], 2)
        return {"tokens": tokens, "colours": colours, "descriptors": descriptors}

    def _sample_cell_colours(self, frames: Tensor, logits: Tensor) -> Tensor:
        is_inside = []
        for axis in (1, 2):
            half_cells = torch.arange(1, 2 * logits.shape[axis + 1], 2, device=frames.device)
            centres = half_cells * self._architecture.patch // (2 * MASK_SCALE)
            is_inside.append(centres < frames.shape[axis])
            frames = frames.index_select(axis, centres.clamp(max=frames.shape[axis] - 1))
        condition = is_inside[0][:, None, None] & is_inside[1][:, None]
        return torch.where(condition, frames.float(), self._padding).flatten(1, 2)


def _average_rows(weights: Tensor, rows: Tensor) -> Tensor:
    weights = weights.flatten(2)
    return weights @ rows / weights.sum(2, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT)
