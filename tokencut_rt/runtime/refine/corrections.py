"""Correction of a mask's logits until they agree with a prompt's points.

Each point that the mask violates makes one local edit, and the edits are replayed in the order in
which a user would have clicked. A further point therefore leaves the earlier corrections as they
were, as in FocalClick's progressive merge (Chen et al., 2022).
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tokencut_rt.runtime.refine.appearance import Appearance, Cell
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.prompt import ParsedPrompt

EDITABLE_LOGIT = 2.0  # logits saturate at this value, so that a click can reverse them
_MIN_WEIGHT = 0.4  # of an edit, at which it reverses such a logit
_MAX_EDITS_PER_CLICK = 2  # two points in one cell would otherwise undo each other for ever
_MAX_RIVALS = 8  # the nearest points of the other kind that limit an edit
_MIN_CLICK_LOGIT = 1.0
# The following constants were tuned on half of the VOC 2012 objects in docs/prompts.md.
_EDIT_LOGIT = 3.0
_MIN_RADIUS_PATCHES = 1.0
_RADIUS_PER_DEPTH = 2.0  # the depth is the click's distance from the mask's boundary
_RADIUS_PER_SIZE = 0.1
_REST_WEIGHT = 1.5


@dataclass(frozen=True, eq=False)
class Click:
    """A prompt's point on the grid of the logits."""

    cell: Cell
    sign: int  # 1 for a positive point, -1 for a negative one


class ClickModel(Protocol):
    """A segmenter's estimate of which cells belong with a click."""

    appearance: Appearance

    def compute_dissimilarity(self, cell: Cell) -> np.ndarray:
        """Return minus the log probability that each cell is of the same surface as `cell`."""

    def compute_exclusion(self, click: Click, earlier: list[Click]) -> np.ndarray | float:
        """Return a further such term for the cells outside the object that `click` is on."""


def locate_clicks(prompt: ParsedPrompt, geometry: Geometry, scale: int) -> list[Click]:
    """Return the points of `prompt`, positive ones first, with `scale` cells per patch side."""
    (_, bottoms), (_, rights) = geometry.get_cell_spans(scale)
    return [
        Click(
            (int(bottoms.searchsorted(y, "right")), int(rights.searchsorted(x, "right"))), 2 * s - 1
        )
        for x, y, s in prompt.get_clicks()
    ]


def fit_clicks(
    logits: np.ndarray, clicks: list[Click], model: ClickModel, is_seeded: bool
) -> np.ndarray:
    """Return (h, w) `logits` that have each click's sign at its cell.

    If `is_seeded`, the logits came from the first click alone, so a region that a negative click
    disconnects from every positive one is removed too.
    """
    applied, edit_counts = clicks[:1] if is_seeded else [], dict.fromkeys(clicks, 0)
    editor = _MaskEditor(model)
    while violated := [
        click
        for click in clicks
        if logits[click.cell] * click.sign <= 0 and edit_counts[click] < _MAX_EDITS_PER_CLICK
    ]:
        # Each list is in the user's order. Between the two, users correct the larger error first.
        heads = {click.sign: click for click in reversed(violated)}.values()
        depths = {click: editor.measure_depth(logits, click) for click in heads}
        click = max(depths, key=depths.__getitem__)
        previous, logits = logits, editor.apply_click(logits, click, depths[click], applied)
        applied.append(click)
        edit_counts[click] += 1
        if is_seeded and click.sign < 0:
            logits = keep_clicked_components(logits, applied)
        elif click.sign < 0:
            _remove_clicked_component(logits, previous > 0, click, clicks)
        _set_click_logits(logits, applied)
    _set_click_logits(logits, clicks[::-1])
    return logits


def keep_clicked_components(logits: np.ndarray, clicks: list[Click]) -> np.ndarray:
    """Negate the positive `logits` of every connected component that has no positive click."""
    from tokencut_rt.kernels.cpu.components import label_components

    labels, sizes = label_components(logits > 0)
    is_kept = np.zeros(len(sizes), bool)
    is_kept[[labels[click.cell] for click in clicks if click.sign > 0]] = True
    return np.where(is_kept[labels], logits, -np.abs(logits))


def dilate_cells(cells: np.ndarray) -> np.ndarray:
    """Return the bool `cells` and their eight neighbours."""
    padded = np.pad(cells, 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]


def _remove_clicked_component(
    logits: np.ndarray, previous: np.ndarray, click: Click, clicks: list[Click]
) -> None:
    """Remove the rim of a separate component of `previous`, if `click` removed most of it."""
    from tokencut_rt.kernels.cpu.components import extract_seed_component

    component = extract_seed_component(previous, click.cell[0] * logits.shape[1] + click.cell[1])
    others = previous & ~component
    is_clicked = any(component[other.cell] for other in clicks if other.sign > 0)
    if others.any() and not is_clicked and (logits[component] <= 0).mean() > 0.5:
        logits[dilate_cells(component) & ~others] = -2 * _EDIT_LOGIT


def _set_click_logits(logits: np.ndarray, clicks: list[Click]) -> None:
    for click in clicks:
        logits[click.cell] = click.sign * max(click.sign * logits[click.cell], _MIN_CLICK_LOGIT)


class _MaskEditor:
    """Applies single clicks, and keeps the maps that it computed for each of them."""

    def __init__(self, model: ClickModel) -> None:
        self._model, self._appearance = model, model.appearance
        self._dissimilarities: dict[Cell, np.ndarray] = {}

    def measure_depth(self, logits: np.ndarray, click: Click) -> float:
        """Return the distance from `click` to the nearest cell that has its sign, within a limit."""
        limit = measure_size(logits) + 5
        distances = self._appearance.compute_spatial_distances(click.cell)
        return float(distances.min(initial=limit, where=logits * click.sign > 0))

    def apply_click(
        self, logits: np.ndarray, click: Click, depth: float, earlier: list[Click]
    ) -> np.ndarray:
        """Pull the cells that resemble `click` to its sign. Only a region connected to it flips."""
        from tokencut_rt.kernels.cpu.components import extract_seed_component

        radius = (
            _MIN_RADIUS_PATCHES * self._appearance.scale
            + _RADIUS_PER_DEPTH * depth
            + _RADIUS_PER_SIZE * measure_size(logits)
        )
        distances = self._appearance.compute_spatial_distances(click.cell)
        dissimilarity = self._get_dissimilarity(click.cell)
        energy = dissimilarity + self._model.compute_exclusion(click, earlier)
        energy += np.square(distances / np.float32(radius))
        if click.sign < 0:  # spare the cells that resemble the nearby rest of the mask
            is_rest = (logits > 0) & (distances > depth) & (distances < 2 * radius)
            similarity = self._appearance.compute_similarity(is_rest)
            energy += _REST_WEIGHT * np.maximum(similarity - similarity[click.cell], 0)
        weights = np.exp(np.minimum(energy[click.cell] - energy, 0))
        rivals = [other.cell for other in earlier if other.sign != click.sign]
        for cell in sorted(rivals, key=distances.__getitem__)[:_MAX_RIVALS]:
            # Spare the cells that are closer to the rival, in position and in appearance.
            gap = max(distances[cell], 1)
            to_rival = self._appearance.compute_spatial_distances(cell) / gap
            to_rival += self._get_dissimilarity(cell)
            weights *= np.square(np.minimum(to_rival / (dissimilarity + distances / gap + 1e-6), 1))
        signed = logits * click.sign
        signed = np.where(weights > _MIN_WEIGHT, np.maximum(signed, -EDITABLE_LOGIT), signed)
        edited = click.sign * (signed + weights * np.maximum(_EDIT_LOGIT - signed, 0))
        is_flipped = (edited > 0) != (logits > 0)
        seed = click.cell[0] * logits.shape[1] + click.cell[1]
        return np.where(is_flipped & ~extract_seed_component(is_flipped, seed), logits, edited)

    def _get_dissimilarity(self, cell: Cell) -> np.ndarray:
        if cell not in self._dissimilarities:
            self._dissimilarities[cell] = self._model.compute_dissimilarity(cell)
        return self._dissimilarities[cell]


def measure_size(logits: np.ndarray) -> float:
    """Return the square root of a mask's area, in cells."""
    return float(np.sqrt(np.count_nonzero(logits > 0) + 1))
