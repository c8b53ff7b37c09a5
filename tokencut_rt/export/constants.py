"""Conversion of the runtime's settings to the constants of the single-file model."""

from dataclasses import fields
from itertools import pairwise

import numpy as np

from tokencut_rt.errors import SettingsError
from tokencut_rt.export.graph.cut import CutConstants
from tokencut_rt.export.graph.objects import AxisSampling, SelectionConstants
from tokencut_rt.export.graph.recognition import GalleryConstants
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE, MASK_SCALE
from tokencut_rt.runtime.cut import confidence
from tokencut_rt.runtime.cut.eigen import get_start_vector
from tokencut_rt.runtime.cut.segmenter import CutSegmenter
from tokencut_rt.runtime.detector import selection
from tokencut_rt.runtime.recognition import classifier
from tokencut_rt.runtime.recognition.embedding import normalise_rows
from tokencut_rt.runtime.recognition.example_set import ExampleSet
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.resampling import get_sample_coordinates

# These select where the Python runtime runs, and do not affect the method.
HARDWARE_SETTINGS = ("engine", "device", "threads")
# Every other setting must have its default value, so a new one is rejected until it is exported.
_COMMON_SETTINGS = ("precision", "backbone", "heads", "size", "tau", "prior", "min_confidence")
_DETECTOR_SETTINGS = ("method", "detector", "max_objects", "gallery")


def check_exportable(settings: Settings) -> None:
    """Raise a SettingsError that names each setting which the single-file model does not support."""
    supported: tuple[str, ...] = HARDWARE_SETTINGS + _COMMON_SETTINGS
    if settings.uses_detector:
        supported += _DETECTOR_SETTINGS
    rejected = []
    for field in (field for field in fields(settings) if field.name not in supported):
        value = getattr(settings, field.name)
        if field.default is None and value is not None:  # the value may be a large array
            rejected.append(f"{field.name} (expected None)")
        elif value != field.default:
            rejected.append(f"{field.name}={value!r} (expected {field.default!r})")
    if settings.prior == "unioncut":
        rejected.append("prior='unioncut' (expected a prior head, or None)")
    if settings.precision == "bf16":
        rejected.append("precision='bf16' (expected fp32, fp16 or int8)")
    if rejected:
        raise SettingsError(f"the single-file model does not support {', '.join(rejected)}")


def get_cut_constants(segmenter: CutSegmenter, geometry: Geometry) -> CutConstants:
    return CutConstants(
        tau=segmenter.tau,
        min_confidence=segmenter.settings.min_confidence,
        start_vector=get_start_vector(geometry.node_count),
        row_coverage=_compute_coverage(geometry, 0),
        column_coverage=_compute_coverage(geometry, 1),
        prior_units=segmenter.prior_head.units if segmenter.prior_head else None,
        min_overlap_factor=confidence.MIN_OVERLAP_FACTOR,
        presence_range=(confidence.MIN_PRESENCE_PROBABILITY, confidence.FULL_PRESENCE_PROBABILITY),
    )


def get_selection_constants(settings: Settings, geometry: Geometry) -> SelectionConstants:
    cells_hw = tuple(MASK_SCALE * patch_count for patch_count in geometry.grid_hw)
    extent_hw = geometry.get_extent_in_cells(cells_hw)
    rows, columns = map(_compute_axis_sampling, geometry.source_hw, extent_hw, cells_hw)
    gallery = settings.gallery
    return SelectionConstants(
        min_confidence=settings.min_confidence,
        max_objects=settings.max_objects,
        disjoint_masks=settings.min_confidence >= DEFAULT_MIN_CONFIDENCE,
        min_uncovered_fraction=selection.MIN_UNCOVERED_FRACTION,
        min_region_fraction=selection.MIN_REGION_FRACTION,
        rows=rows,
        columns=columns,
        gallery=get_gallery_constants(gallery) if isinstance(gallery, ExampleSet) else None,
    )


def get_gallery_constants(gallery: ExampleSet) -> GalleryConstants:
    if (fitted := gallery.get_classifier()) is None:
        raise SettingsError("gallery must have an example to be exported, but is empty")
    # A class of one example has only its prototype.
    rows = [
        np.arange(*ends) if ends[0] < ends[1] else [i]
        for i, ends in enumerate(pairwise(fitted.starts))
    ]
    return GalleryConstants(
        token_mean=fitted.embedder.space.mean,
        projection=fitted.embedder.space.projection,
        prototypes=fitted.vectors[: len(rows)],
        examples=[fitted.vectors[indices] for indices in rows],
        colours=[fitted.colours[indices] for indices in rows],
        colour_weights=fitted.colour_weights,
        ranking_colour_weights=fitted.colour_weights.clip(0, classifier.MAX_RANKING_COLOUR_WEIGHT),
        thresholds=fitted.thresholds,
        references=normalise_rows(fitted.references),
        reference_count=classifier.REFERENCE_COUNT,
        max_threshold=classifier.MAX_THRESHOLD,
        max_rival_fraction=classifier.MAX_RIVAL_FRACTION,
        score_exponent=classifier.SCORE_EXPONENT,
        min_match_score=classifier.MIN_MATCH_SCORE,
    )


def _compute_axis_sampling(pixel_count: int, extent: float, cell_count: int) -> AxisSampling:
    counts = pixel_count, cell_count
    return AxisSampling(
        *(get_sample_coordinates(np.arange(n), n, extent, cell_count) for n in counts)
    )


def _compute_coverage(geometry: Geometry, axis: int) -> np.ndarray:
    """Return bool (cells, pixels): the frame's pixels that each cell covers along `axis`."""
    line = Geometry((1, geometry.source_hw[axis]), (1, geometry.input_hw[axis]), geometry.cell_size)
    return line.map_cells_to_pixels(np.eye(geometry.grid_hw[axis], dtype=bool)[:, None])[:, 0]
