"""The `Segmenter` that computes objects from a backbone's keys, as NumPy or CuPy arrays."""

from dataclasses import replace
from itertools import islice
from typing import ClassVar

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.cut.confidence import compute_confidence
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.lost import compute_lost_mask
from tokencut_rt.runtime.cut.maskcut import find_additional_objects, select_overlapping_components
from tokencut_rt.runtime.cut.partition import extract_seed_component, select_foreground_patches
from tokencut_rt.runtime.cut.prompts import segment_prompts
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.depth.segmentation import segment_coarse_masks
from tokencut_rt.runtime.priors import linear, unioncut
from tokencut_rt.runtime.priors.linear import ForegroundPrior, PriorHead
from tokencut_rt.runtime.segmenter import SegmentationRequest
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.grid_detections import GridDetections

# MaskCut lowers tau by this much. With a prior to select the foreground, that also scores better.
_TAU_REDUCTION = 0.05


def resolve_tau(settings: Settings, backbone_tau: float, has_prior: bool) -> float:
    """Return the cosine similarity above which two patches of a single image are connected."""
    if settings.tau is not None:
        return float(settings.tau)
    return backbone_tau - _TAU_REDUCTION if has_prior or settings.max_objects > 1 else backbone_tau


class CutSegmenter:
    """Runs TokenCut, LOST or FOUND, as `settings.method` selects, with an optional prior."""

    predicts_instances: ClassVar[bool] = False

    def __init__(
        self,
        kernels: Kernels,
        settings: Settings,
        tau: float,
        prior_head: PriorHead | None = None,
        found_head: PriorHead | None = None,
        backbone_tau: float | None = None,
    ) -> None:
        self.kernels, self.settings, self.tau = kernels, settings, tau
        self.prior_head, self.found_head = prior_head, found_head
        self._backbone_tau = tau if backbone_tau is None else backbone_tau

    @classmethod
    def from_model(cls, kernels: Kernels, settings: Settings, model: Model) -> "CutSegmenter":
        """Load the heads that `settings` select for `model`, and resolve tau."""
        head, found_head = linear.resolve_prior_head(settings.prior, model), None
        if settings.method == "found":
            is_custom = head and settings.prior not in ("auto", "unionseg")
            if not (found_head := head if is_custom else linear.find_shipped_head("found", model)):
                raise TokenCutError(
                    f"method='found' has no head for the backbone {model.name}; create one with "
                    "`tokencut fit --teacher found+union`, and pass its path as prior"
                )
        backbone_tau, has_prior = model.architecture.tau, bool(head) or settings.prior == "unioncut"
        tau = resolve_tau(settings, backbone_tau, has_prior)
        return cls(kernels, settings, tau, head, found_head, backbone_tau)

    def with_settings(self, settings: Settings) -> "CutSegmenter":
        tau = resolve_tau(settings, self._backbone_tau, self.has_prior)
        heads = self.prior_head, self.found_head
        return CutSegmenter(self.kernels, settings, tau, *heads, self._backbone_tau)

    def segment_image(self, outputs: EngineOutputs, request: SegmentationRequest) -> GridDetections:
        keys, geometry = self.kernels.xp.asarray(outputs["keys"]), request.geometry
        stopwatch, ignored = request.stopwatch, request.ignored_patches
        if request.prompts:
            return segment_prompts(self, keys, geometry, request.prompts, stopwatch, ignored)
        start = request.initial_vector
        return self.segment_keys(keys, geometry.grid_hw, stopwatch, start, ignored=ignored)

    def segment_depth(
        self,
        outputs: EngineOutputs,
        request: SegmentationRequest,
        from_colour: GridDetections,
        depth: DepthMap,
        allowed: np.ndarray | None,
    ) -> Instances:
        masks = request.geometry.crop_padding(from_colour.masks)
        return segment_coarse_masks(depth, masks, from_colour.confidence)

    @property
    def has_prior(self) -> bool:
        return self.prior_head is not None or self.settings.prior == "unioncut"

    @property
    def supports_fused_kernels(self) -> bool:
        """Whether the GPU's fused kernels compute the same result as `segment_keys`."""
        settings = self.settings
        options = settings.method, settings.solver, settings.split, settings.max_objects
        return options == ("tokencut", "lanczos", "mean", 1) and settings.prior != "unioncut"

    def segment_keys(
        self,
        keys: Array,
        grid_hw: tuple[int, int],
        stopwatch: Stopwatch,
        initial_vector: np.ndarray | None = None,
        graph: PatchGraph | None = None,
        *,
        ignored: np.ndarray | None = None,
        prior: ForegroundPrior | None = None,
    ) -> GridDetections:
        """Return an image's objects, without filtering them by confidence.

        Args:
            keys: The (patches, channels) keys.
            grid_hw: The shape of the patch grid.
            stopwatch: Records the time of each stage.
            initial_vector: A (patches,) estimate of the eigenvector, to warm-start the solver.
            graph: A graph over the patches that are not ignored. By default it is built from `keys`.
            ignored: A bool mask of shape `grid_hw` of the patches to exclude from the graph.
            prior: A precomputed prior. By default `compute_prior` is called.
        """
        if ignored is not None and ignored.all():
            return GridDetections.from_objects([], np.zeros(grid_hw, np.float32), None)
        settings, grid = self.settings, PatchGrid(grid_hw, ignored)
        node_keys = grid.gather_nodes(keys, self.kernels.xp)
        graph = graph or PatchGraph.from_keys(self.kernels, node_keys, self.tau)
        stopwatch.record_lap("graph")
        if prior := prior or self.compute_prior(keys, grid_hw, ignored):
            stopwatch.record_lap("prior")
        prior_mask, heatmap = (prior.mask, prior.heatmap) if prior else (None, None)
        # LOST and FOUND need the eigenvalue too, for the confidence.
        start = None if initial_vector is None else grid.gather_nodes(initial_vector)
        pair = solve_eigenpair(graph, settings.solver, start)
        stopwatch.record_lap("eigenvector")

        foreground, vector = select_foreground_patches(
            graph, pair, settings.split, prior_mask, grid, use_corners=settings.max_objects > 1
        )
        if settings.method == "tokencut":
            masks = [extract_seed_component(foreground, vector, grid_hw)]
        elif settings.method == "lost":
            masks = [compute_lost_mask(self.kernels, node_keys, grid, prior_mask)]
        else:
            masks = self._run_found_method(keys, grid)
        objects = [(mask, compute_confidence(pair.value, mask, prior)) for mask in masks[:1]]
        for mask in masks[1:]:
            local = prior and replace(prior, mask=select_overlapping_components(prior.mask, mask))
            objects.append((mask, compute_confidence(pair.value, mask, local)))
        if settings.method == "tokencut" and objects[0][1] >= settings.min_confidence:
            additional = find_additional_objects(graph, grid, masks[0], prior_mask, settings)
            objects += islice(additional, settings.max_objects - 1)
        detections = GridDetections.from_objects(objects, vector.reshape(grid_hw), heatmap)
        stopwatch.record_lap("partition")
        return detections

    def compute_prior(
        self, keys: Array, grid_hw: tuple[int, int], ignored: np.ndarray | None = None
    ) -> ForegroundPrior | None:
        """Return the foreground prior of an image's `keys`, or None if no prior is configured."""
        if self.settings.prior == "unioncut":
            votes = unioncut.count_votes(self.kernels, keys, grid_hw, self.settings.thread_count)
            return ForegroundPrior(*unioncut.threshold_votes(votes)).remove_ignored(ignored)
        if self.prior_head is None:
            return None
        return self.prior_head.predict_prior(self.kernels, keys, grid_hw).remove_ignored(ignored)

    def _run_found_method(self, keys: Array, grid: PatchGrid) -> list[np.ndarray]:
        from tokencut_rt.kernels.cpu.components import iter_components_by_size

        assert self.found_head
        prediction = self.found_head.predict_prior(self.kernels, keys, grid.shape)
        foreground = prediction.remove_ignored(grid.ignored).mask
        return list(islice(iter_components_by_size(foreground), self.settings.max_objects))
