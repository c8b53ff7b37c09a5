"""The head's training targets and loss."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.detector.head import HeadPrediction
from tokencut_rt.training.detector.provenance import LABEL_CELLS_PER_PATCH

_SEEDS_PER_IMAGE = 40  # patches whose predicted masks enter the loss
_MIN_OBJECT_PATCHES = 0.5  # a smaller visible area counts as neither object nor background
_BACKGROUND_WEIGHT = 0.3  # low, because the teacher labels many objects as background
_AREA_EXPONENT = 0.25  # an object's expected seed count is proportional to its area to this power


class TrainingExample(NamedTuple):
    features: np.ndarray  # int8 (rows, columns, channels)
    instance_map: np.ndarray  # from `Provenance.compute_instance_map`
    salience: np.ndarray | None = None  # source images only: the main object's patch coverage


class LossTargets(NamedTuple):
    masks: Tensor  # (seeds, mask cells): the fraction of each cell that the seed's object covers
    mask_weights: Tensor  # (mask cells,): lower where the labels are ignored
    seeds: Tensor  # flat patch indices
    objectness: Tensor  # (patches,)
    objectness_weights: Tensor
    salience: Tensor | None


def build_targets(
    example: TrainingExample, rng: np.random.Generator, device: torch.device
) -> LossTargets:
    """Downsample the instance map of `example` to mask cells and patches, and sample seeds."""
    instance_map, stride = example.instance_map, LABEL_CELLS_PER_PATCH // MASK_SCALE
    ids, id_indices = np.unique(instance_map, return_inverse=True)
    height, width = instance_map.shape[0] // stride, instance_map.shape[1] // stride
    rows, columns = np.indices(instance_map.shape) // stride
    bins = (id_indices.reshape(instance_map.shape) * height + rows) * width + columns
    coverage = np.bincount(bins.ravel(), minlength=len(ids) * height * width) / stride**2
    block_shape = len(ids), height // MASK_SCALE, MASK_SCALE, width // MASK_SCALE, MASK_SCALE
    patch_coverage = coverage.reshape(block_shape).mean((2, 4)).reshape(len(ids), -1)
    coverage = coverage.reshape(len(ids), -1)

    is_object = (ids > 0) & (patch_coverage.sum(1) >= _MIN_OBJECT_PATCHES)
    objectness, background = patch_coverage[is_object].sum(0), patch_coverage[ids == 0].sum(0)
    weights = objectness + background * (_BACKGROUND_WEIGHT if is_object.any() else 1)

    # Each patch is assigned to the object that covers the largest fraction of it.
    object_coverage = np.where(is_object[:, None], patch_coverage, 0)
    assigned, fractions = object_coverage.argmax(0), object_coverage.max(0)
    seed_weights = np.where(fractions >= 0.25, fractions, 0) ** 2
    object_totals = np.maximum(np.bincount(assigned, seed_weights)[assigned], 1e-6)
    seed_weights *= object_totals ** (_AREA_EXPONENT - 1)
    seeds = np.zeros(0, int)
    if seed_weights.any():
        seeds = rng.choice(len(seed_weights), _SEEDS_PER_IMAGE, p=seed_weights / seed_weights.sum())

    to_tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    return LossTargets(
        to_tensor(coverage[assigned[seeds]]),
        to_tensor(1 - coverage[ids < 0].sum(0) / 2),
        torch.tensor(seeds, device=device),
        to_tensor(objectness / np.maximum(objectness + background, 1e-6)),
        to_tensor(weights),
        None if example.salience is None else to_tensor(example.salience.ravel()),
    )


def compute_loss(prediction: HeadPrediction, targets: LossTargets) -> Tensor:
    """Return the sum of the objectness, salience, mask and IoU losses, for a batch of one image."""
    cross_entropy = functional.binary_cross_entropy_with_logits
    score_logits = prediction.score_logits[0]
    loss = 2 * cross_entropy(score_logits[:, 0], targets.objectness, targets.objectness_weights)
    if targets.salience is not None:
        loss = loss + cross_entropy(score_logits[:, 2], targets.salience)
    if not len(targets.seeds):
        return loss
    logits = prediction.kernels[0, targets.seeds] @ prediction.mask_features[0].flatten(1)
    logits = logits.clamp(min=-30)  # lower logits produce denormal numbers, which are slow
    masks, target = logits.sigmoid() * targets.mask_weights, targets.masks
    dice = 2 * (masks * target).sum(1) / (masks.square() + target.square()).sum(1)
    with torch.no_grad():
        binary = (logits > 0) * targets.mask_weights
        iou = torch.minimum(binary, target).sum(1) / torch.maximum(binary, target).sum(1)
    loss = loss + (1 - dice).mean() + 2 * cross_entropy(logits, target, targets.mask_weights)
    return loss + cross_entropy(score_logits[targets.seeds, 1], iou)
