"""Prompted segmentation with the detector.

Every patch predicts the mask of its object. The main hint of a prompt weights those masks, and its
points then correct their mean.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokencut_rt.models.detector import MASK_CHANNELS, MASK_SCALE
from tokencut_rt.runtime.detector.candidates import get_objectness_map
from tokencut_rt.runtime.priors.linear import sigmoid
from tokencut_rt.runtime.refine.appearance import Appearance, Cell, normalise_vectors
from tokencut_rt.runtime.refine.corrections import (
    EDITABLE_LOGIT,
    Click,
    fit_clicks,
    keep_clicked_components,
    locate_clicks,
    measure_size,
)
from tokencut_rt.runtime.refine.mask_prompts import compute_boundary_evidence, compute_mask_prior
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, compute_prompt_coverage

_MAX_SEEDS = 64
_IOU_EXPONENT = 12  # a seed mask's weight is its IoU with the prompt, to this power
_EXCLUDED_LOGIT = -4.0  # of a cell outside a box
_MIN_BOX_FILL = 0.1  # the fraction of a box that is selected even if the detector sees no object
# The following constants were tuned on half of the VOC 2012 objects in docs/prompts.md.
_CLICK_WEIGHT, _EARLIER_CLICK_WEIGHTS = 0.8, {1: 0.3, -1: 0.5}  # of a seed mask's log likelihoods
_SEED_SCORE_WEIGHT, _SEED_DISTANCE_WEIGHT, _SEED_TOKEN_WEIGHT = 0.5, 1.2, 3.0
_POINT_BIAS, _POINT_TOKEN_WEIGHT = 2.9, 6.0  # the logit at a point, and its drop by token distance
_POINT_DISTANCE_WEIGHT, _POINT_SURROUNDING_SIZES = 0.5, 1.7  # distances are in mask sizes
_POINT_CONTRAST_WEIGHT = 2.0
_TOKEN_WEIGHT, _COLOUR_WEIGHT, _EXCLUSION_WEIGHT = 0.6, 0.5 / 255, 0.5  # 1 for the mask features
_BOX_CENTRE_BIAS, _BOX_RADIAL_BIAS, _BOX_MAX_LOGIT = 0.9, 0.6, 5.0
_BOX_SURROUNDING_RADIUS = 1.2  # relative to the box's
_MIN_PART_CONTAINMENT, _MIN_PART_GAIN = 0.9, 0.3  # for a further mask to join a box's object
_MASK_EVIDENCE_LOGIT = 4.0  # for a seed mask that agrees with a mask prompt exactly
_TRUSTED_MASK_IOUS = 0.5, 0.65  # a mask prompt that no seed mask resembles is a deliberate part


def segment_prompts(
    outputs: EngineOutputs, geometry: Geometry, prompts: Sequence[ParsedPrompt]
) -> GridDetections:
    """Return one object for each of `prompts`, in the same order."""
    results = list(map(_PromptDecoder(outputs, geometry).segment_prompt, prompts))
    confidence, logits = (np.array(column, np.float32) for column in zip(*results, strict=True))
    return GridDetections.from_logits(confidence, logits, get_objectness_map(outputs))


def compute_mask_logits(outputs: EngineOutputs, kernels: np.ndarray) -> np.ndarray:
    """Return (n, h, w) mask logits for (n, channels) `kernels`, such as rows of `outputs["kernels"]`."""
    return np.einsum("nc,cyx->nyx", kernels, outputs["mask_features"])


class _PromptDecoder:
    """Decodes prompts from one image's outputs. It is the detector's `ClickModel`."""

    def __init__(self, outputs: EngineOutputs, geometry: Geometry) -> None:
        self._outputs, self._geometry = outputs, geometry
        self.appearance = Appearance(outputs["tokens"], geometry.grid_hw, MASK_SCALE)

    def segment_prompt(self, prompt: ParsedPrompt) -> tuple[float, np.ndarray]:
        """Return the confidence and the (h, w) logits of the object that `prompt` selects."""
        clicks = locate_clicks(prompt, self._geometry, MASK_SCALE)
        mask, box = (
            compute_prompt_coverage(shape, self._geometry, MASK_SCALE) if shape else None
            for shape in (prompt.mask, prompt.box)
        )
        if mask is not None:
            confidence, logits = self._segment_mask(mask)
        elif box is not None:
            confidence, logits = self._segment_box(box)
        else:
            confidence, logits = self._segment_point(clicks[0])
        if box is not None:
            logits = np.minimum(
                logits, np.where(box < box.max(), (1 - 2 * box) * _EXCLUDED_LOGIT, 9)
            )
        return confidence, fit_clicks(logits, clicks, self, mask is None and box is None)

    def compute_dissimilarity(self, cell: Cell) -> np.ndarray:
        features, colours = self._unit_mask_features, self._colour_planes
        feature_distances = np.maximum(1 - np.einsum("yxc,c->yx", features, features[cell]), 0)
        colour_distances = np.sqrt(np.square(colours - colours[(..., *cell, None, None)]).sum(0))
        token_distances = self.appearance.compute_feature_distances(cell)
        return (
            feature_distances + _TOKEN_WEIGHT * token_distances + _COLOUR_WEIGHT * colour_distances
        )

    def compute_exclusion(self, click: Click, earlier: list[Click]) -> np.ndarray | float:
        if click.sign < 0:  # the background has no predicted mask
            return 0
        token_distances = self.appearance.compute_feature_distances(click.cell)
        _, logits = self._predict_clicked_mask(click, earlier, token_distances)
        return _EXCLUSION_WEIGHT * _compute_softplus(min(logits[click.cell], 0) - logits)

    def _segment_point(self, click: Click) -> tuple[float, np.ndarray]:
        token_distances = self.appearance.compute_feature_distances(click.cell)
        confidence, logits = self._predict_clicked_mask(click, [], token_distances)
        distances = self.appearance.compute_spatial_distances(click.cell) / measure_size(logits)
        logits += _POINT_BIAS - _POINT_TOKEN_WEIGHT * token_distances
        logits -= _POINT_DISTANCE_WEIGHT * distances
        logits[click.cell] = max(logits[click.cell], EDITABLE_LOGIT)
        mask = keep_clicked_components(logits, [click]) > 0
        is_around = ~mask & (distances < _POINT_SURROUNDING_SIZES)
        logits += _POINT_CONTRAST_WEIGHT * self.appearance.compute_contrast(mask, is_around)
        logits[click.cell] = max(logits[click.cell], EDITABLE_LOGIT)
        return confidence, _saturate_logits(keep_clicked_components(logits, [click]))

    def _predict_clicked_mask(
        self, click: Click, earlier: list[Click], token_distances: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Average the masks of the patches near `click`, by how well they explain the clicks."""
        kernels, scores = self._outputs["kernels"], self._outputs["patch_scores"]
        distances = self.appearance.compute_spatial_distances(click.cell)
        energy = _SEED_DISTANCE_WEIGHT * distances + _SEED_TOKEN_WEIGHT * token_distances
        energy = energy[::MASK_SCALE, ::MASK_SCALE].ravel()
        energy -= _SEED_SCORE_WEIGHT * np.log(scores[:, 0] * scores[:, 1] + 1e-3)
        for other in (click, *earlier):
            weight = _CLICK_WEIGHT if other is click else _EARLIER_CLICK_WEIGHTS[other.sign]
            features = self._outputs["mask_features"][(..., *other.cell)]
            energy += weight * _compute_softplus(
                np.einsum("nc,c->n", kernels, -other.sign * features)
            )
        return self._average_masks(slice(None), np.exp(np.maximum(energy.min() - energy, -40)))

    def _segment_box(self, coverage: np.ndarray) -> tuple[float, np.ndarray]:
        """Select the mask that spans the box, and join a second one if that leaves much of it empty."""
        seeds, masks = self._select_seeds(coverage)
        containment = np.einsum("nyx,yx->n", masks, coverage) / (masks.sum((1, 2)) + 1e-3)
        masks &= coverage > 0
        rows, columns = masks.any(2), masks.any(1)
        ious = _compute_span_ious(rows, columns, coverage)
        confidence, logits = self._average_masks(seeds, _compute_iou_weights(ious * containment**2))
        first = (logits > 0) & (coverage > 0)
        spans = first.any(1)[None], first.any(0)[None]
        gains = _compute_span_ious(rows | spans[0], columns | spans[1], coverage)
        gains = (gains - _compute_span_ious(*spans, coverage)) * (
            containment > _MIN_PART_CONTAINMENT
        )
        if gains.max() >= _MIN_PART_GAIN:
            logits = np.maximum(logits, self._average_masks(seeds, _compute_iou_weights(gains))[1])

        y, x = np.ix_(*(_compute_box_offsets(coverage.max(axis)) for axis in (1, 0)))
        logits = _saturate_logits(logits, _BOX_MAX_LOGIT)
        logits += _BOX_CENTRE_BIAS - _BOX_RADIAL_BIAS * (y**2 + x**2)
        is_around = (coverage == 0) & (
            np.maximum(abs(y) - 1, abs(x) - 1) < _BOX_SURROUNDING_RADIUS - 1
        )
        logits += self.appearance.compute_contrast(sigmoid(2 * logits) * coverage, is_around)
        inside = np.sort(logits[coverage >= min(0.5, coverage.max())])
        logits -= min(inside[-1 - int(_MIN_BOX_FILL * len(inside))] - 0.5, 0)
        return confidence, _saturate_logits(logits)

    def _segment_mask(self, coverage: np.ndarray) -> tuple[float, np.ndarray]:
        seeds, masks = self._select_seeds(coverage)
        intersections = np.einsum("nyx,yx->n", masks, coverage)
        ious = intersections / (masks.sum((1, 2)) + coverage.sum() - intersections)
        confidence, logits = self._average_masks(seeds, _compute_iou_weights(ious))
        logits = _MASK_EVIDENCE_LOGIT * float(ious.max()) * np.tanh(logits / EDITABLE_LOGIT)
        evidence = compute_boundary_evidence(coverage, self.appearance, logits)
        trust = float(np.interp(ious.max(), _TRUSTED_MASK_IOUS, (0, 1)))
        return confidence, compute_mask_prior(coverage) + trust * evidence

    def _select_seeds(self, coverage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of evenly spaced patches under `coverage`, and their bool masks."""
        rows, columns = np.nonzero(coverage >= min(0.5, coverage.max()))
        patches = np.unique(rows // MASK_SCALE * self._geometry.grid_hw[1] + columns // MASK_SCALE)
        seeds = np.unique(patches[np.linspace(0, len(patches) - 1, _MAX_SEEDS).astype(int)])
        return seeds, compute_mask_logits(self._outputs, self._outputs["kernels"][seeds]) > 0

    def _average_masks(
        self, seeds: np.ndarray | slice, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the weighted means of the predicted mask quality and of the logits of `seeds`."""
        weights = (weights / weights.sum()).astype(np.float32)
        kernel = np.einsum("n,nc->c", weights, self._outputs["kernels"][seeds])
        confidence = float((weights * self._outputs["patch_scores"][seeds, 1]).sum())
        return confidence, compute_mask_logits(self._outputs, kernel[None])[0]

    @cached_property
    def _unit_mask_features(self) -> np.ndarray:
        """(h, w, channels), without the channels that encode the position."""
        return normalise_vectors(
            self._outputs["mask_features"][:MASK_CHANNELS].transpose(1, 2, 0).copy()
        )

    @cached_property
    def _colour_planes(self) -> np.ndarray:
        return np.ascontiguousarray(self._outputs["colours"].T).reshape(
            3, *self.appearance.cells_hw
        )


def _saturate_logits(logits: np.ndarray, limit: float = EDITABLE_LOGIT) -> np.ndarray:
    return limit * np.tanh(logits / limit)


def _compute_softplus(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0) + np.log1p(np.exp(-np.minimum(np.abs(values), 20)))


def _compute_iou_weights(ious: np.ndarray) -> np.ndarray:
    return (ious / (ious.max() or 1)) ** _IOU_EXPONENT + 1e-9


def _compute_span_ious(rows: np.ndarray, columns: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Return the IoU of a box's `coverage` with each bounding box of bool `rows` and `columns`."""
    rows, columns = _fill_spans(rows), _fill_spans(columns)
    intersections = (rows * coverage.max(1)).sum(1) * (columns * coverage.max(0)).sum(1)
    return intersections / (rows.sum(1) * columns.sum(1) + coverage.sum() - intersections)


def _fill_spans(rows: np.ndarray) -> np.ndarray:
    """Fill each of the bool `rows` from its first True to its last."""
    return (rows.cumsum(1) > 0) & (rows[:, ::-1].cumsum(1) > 0)[:, ::-1]


def _compute_box_offsets(coverage: np.ndarray) -> np.ndarray:
    """Map the cells of an axis to -1 and 1 at the two sides of the box that has this `coverage`."""
    cells = np.arange(len(coverage), dtype=np.float32)
    return (cells - (cells * coverage).sum() / coverage.sum()) / max(coverage.sum() / 2, 1)
