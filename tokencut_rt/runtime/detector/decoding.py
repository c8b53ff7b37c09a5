"""Fixed-shape decoding of per-patch masks to a ranked list of candidates, in PyTorch.

`models/onnx/detector_graph.py` implements the same decoding in ONNX.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tokencut_rt.models.detector import (
    CANDIDATE_COUNT,
    MASK_SCALE,
    MERGE_IOU,
    NMS_IOU,
    NMS_ITERATIONS,
    SEED_COUNT,
)
from tokencut_rt.runtime.detector.head import HeadPrediction


def decode_prediction(prediction: HeadPrediction) -> dict[str, Tensor]:
    """Decode a batch's `prediction` to the tensors that `Model.output_shapes` lists."""
    kernels, mask_features, score_logits = prediction
    patch_scores = score_logits.sigmoid()
    patch_features = functional.avg_pool2d(mask_features, MASK_SCALE)
    quality = patch_scores[:, :, 0] * patch_scores[:, :, 1]
    seeds = _select_seeds(quality.unflatten(1, patch_features.shape[2:]))

    # In a small image, seed indices past the last patch get a zero kernel and a zero score.
    seed_kernels = _gather_rows(functional.pad(kernels, (0, 0, 0, SEED_COUNT)), seeds)
    seed_scores = _gather_rows(functional.pad(patch_scores, (0, 0, 0, SEED_COUNT)), seeds)
    masks = (seed_kernels @ patch_features.flatten(2) > 0).float()
    areas = masks.sum(2, keepdim=True)
    intersections = masks @ masks.mT
    ious = intersections / (areas + areas.mT - intersections).clamp(min=1)

    seed_indices = seeds[:, None].expand(-1, SEED_COUNT, -1)
    contains_seed = functional.pad(masks, (0, SEED_COUNT)).gather(2, seed_indices)
    agreement = (ious * contains_seed).sum(2) / contains_seed.sum(2).clamp(min=1)
    objectness = (masks @ patch_scores[:, :, :1] / areas.clamp(min=1))[:, :, 0]
    scores = seed_scores[:, :, 1] * objectness * agreement
    scores, order = (scores * _compute_border_factor(masks, areas, patch_features)).topk(SEED_COUNT)
    seed_kernels = _gather_rows(seed_kernels, order)
    ious = _gather_rows(_gather_rows(ious, order).mT, order)

    top_scores, top_indices = (scores * _compute_nms_keep_mask(ious)).topk(CANDIDATE_COUNT)
    weights = (_gather_rows(ious, top_indices) > MERGE_IOU) * scores[:, None]
    merged_kernels = weights @ seed_kernels / weights.sum(2, keepdim=True).clamp(min=1e-6)
    return {
        "scores": top_scores,
        "masks": (merged_kernels @ mask_features.flatten(2)).unflatten(2, mask_features.shape[2:]),
        "kernels": kernels,
        "mask_features": mask_features,
        "patch_scores": patch_scores,
    }


def _select_seeds(quality: Tensor) -> Tensor:
    """Return the flat indices of the top SEED_COUNT patches by (batch, rows, columns) `quality`.

    The maximum of each 2 x 2 block has priority, so that large objects do not use up all seeds.
    """
    rows, columns = quality.shape[1:]
    block_max = functional.max_pool2d(quality[:, None], 2, ceil_mode=True)
    block_max = functional.interpolate(block_max, scale_factor=2.0)[:, 0, :rows, :columns]
    priority = (quality + (quality >= block_max)).flatten(1)
    return functional.pad(priority, (0, SEED_COUNT), value=-1).topk(SEED_COUNT).indices


def _compute_border_factor(masks: Tensor, areas: Tensor, grid: Tensor) -> Tensor:
    """Return a score multiplier from 0 to 1 for each mask, from its overlap with the image border.

    It is near 0 for a mask that is mostly on the border (a truncated object) or that covers the
    entire border (a texture), and near 1 otherwise.
    """
    border = functional.pad(torch.zeros_like(grid[:1, :1]), (1, 1, 1, 1), value=1)
    border = functional.max_pool2d(border, 3, stride=1).flatten()
    overlap = masks @ border
    mask_fraction, border_fraction = overlap / areas[:, :, 0].clamp(min=1), overlap / border.sum()
    return (1 - mask_fraction**2) * (1 - border_fraction**4)


def _compute_nms_keep_mask(ious: Tensor) -> Tensor:
    """Return 1 for each mask that Cluster-NMS keeps, else 0. `ious` is in descending score order."""
    suppresses = (ious > NMS_IOU).float().triu(1)
    keep = torch.ones_like(ious[:, :1])
    for _ in range(NMS_ITERATIONS):
        keep = (keep @ suppresses < 0.5).float()
    return keep[:, 0]


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(1, indices[:, :, None].expand(-1, -1, values.shape[2]))
