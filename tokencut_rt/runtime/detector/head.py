"""The detector's head in PyTorch, after SOLOv2 (Wang et al., 2020). Importing this needs PyTorch.

Each patch predicts the mask of the object that it belongs to, as a dynamic convolution kernel that is
applied to the mask features. `models/onnx/detector_graph.py` implements the same network in ONNX.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokencut_rt.models.detector import (
    DILATIONS,
    MASK_CHANNELS,
    MASK_SCALE,
    NORM_EPSILON,
    OFFSET_UNIT_PATCHES,
    PATCH_SCORE_COUNT,
    WIDTH_UNIT_PATCHES,
    Detector,
)

_HIDDEN_DIM = 160


class HeadPrediction(NamedTuple):
    kernels: Tensor  # (batch, patches, KERNEL_CHANNELS)
    mask_features: Tensor  # (batch, KERNEL_CHANNELS, mask rows, mask columns)
    score_logits: Tensor  # (batch, patches, PATCH_SCORE_COUNT)


class DilatedBlock(nn.Module):
    """A residual block: a dilated depthwise convolution followed by an MLP."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(
            _HIDDEN_DIM, _HIDDEN_DIM, 5, padding=2 * dilation, dilation=dilation, groups=_HIDDEN_DIM
        )
        self.norm = nn.LayerNorm(_HIDDEN_DIM, NORM_EPSILON)
        self.expand = nn.Linear(_HIDDEN_DIM, 2 * _HIDDEN_DIM)
        self.project = nn.Linear(2 * _HIDDEN_DIM, _HIDDEN_DIM)

    def forward(self, grid: Tensor) -> Tensor:
        mixed = grid + self.depthwise(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return grid + self.project(functional.gelu(self.expand(self.norm(mixed))))


class DetectorHead(nn.Module):
    """The network on top of the backbone. Its attribute names are keys of stored detector files."""

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))
        self.embed = nn.Linear(channels, _HIDDEN_DIM)
        self.blocks = nn.Sequential(*map(DilatedBlock, DILATIONS))
        self.norm = nn.LayerNorm(_HIDDEN_DIM, NORM_EPSILON)
        self.cells = nn.Linear(_HIDDEN_DIM, MASK_SCALE**2 * (MASK_CHANNELS + 2))
        self.kernel = nn.Linear(_HIDDEN_DIM, MASK_CHANNELS + 5)
        self.scores = nn.Linear(_HIDDEN_DIM, PATCH_SCORE_COUNT)

    @classmethod
    def from_detector(cls, detector: Detector) -> "DetectorHead":
        with torch.device("meta"):  # skips initialisation, which would advance the global RNG
            head = cls(len(detector.tensors["mean"]))
        tensors = {name: torch.tensor(tensor) for name, tensor in detector.tensors.items()}
        head.load_state_dict(tensors, assign=True)
        return head

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

    def forward(self, features: Tensor) -> HeadPrediction:
        """Predict from standardised `features` of shape (batch, rows, columns, channels)."""
        grid = self.norm(self.blocks(self.embed(features)))
        kernels, mask_features = self._predict_kernels(grid), self._predict_mask_features(grid)
        return HeadPrediction(kernels.flatten(1, 2), mask_features, self.scores(grid).flatten(1, 2))

    def _predict_kernels(self, grid: Tensor) -> Tensor:
        """Predict each patch's kernel, including the term -steepness * (position - centre)^2.

        That term is expanded into coefficients of the mask features 1, x, y, x^2 and y^2.
        """
        weights, bias, offset, width = self.kernel(grid).split([MASK_CHANNELS, 1, 2, 2], 3)
        centre = _compute_cell_centres(grid, 1) + OFFSET_UNIT_PATCHES * offset
        steepness = (functional.softplus(width) / WIDTH_UNIT_PATCHES).square()
        bias = bias - (steepness * centre.square()).sum(3, keepdim=True)
        return torch.cat([weights, bias, 2 * steepness * centre, -steepness], 3)

    def _predict_mask_features(self, grid: Tensor) -> Tensor:
        """Predict each cell's features, and its position offset towards its object's centre.

        The offset separates touching objects of similar appearance.
        """
        cells = functional.pixel_shuffle(self.cells(grid).permute(0, 3, 1, 2), MASK_SCALE)
        features, offset = cells.split([MASK_CHANNELS, 2], 1)
        xy = _compute_cell_centres(grid, MASK_SCALE).permute(2, 0, 1) + OFFSET_UNIT_PATCHES * offset
        return torch.cat([features, torch.ones_like(offset[:, :1]), xy, xy.square()], 1)


def _compute_cell_centres(grid: Tensor, scale: int) -> Tensor:
    """Return each cell's (x, y) centre in patch units, with `scale` x `scale` cells per patch."""
    y, x = ((torch.arange(scale * n, device=grid.device) + 0.5) / scale for n in grid.shape[1:3])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)
