"""The paper's video method: one normalised cut over the patches of each window of frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.runtime.cut.confidence import compute_confidence
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.partition import select_foreground
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.priors.linear import ForegroundPrior
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.flow.fusion import (
    MIN_FUSED_EIGENVALUE,
    build_fused_graph,
    get_video_tau,
)
from tokencut_rt.runtime.video.flow.visualisation import draw_flow
from tokencut_rt.runtime.video.offline.boundary import compute_appearance_scores, trim_boundary
from tokencut_rt.runtime.video.offline.frames import VideoFrame
from tokencut_rt.runtime.video.offline.settings import VideoSettings

_MAX_WINDOW_NODES = 64_800  # an adjacency bit matrix of 525 MB
_MAX_FLIPPED_CORRELATION = -0.5  # of two windows' eigenvectors on the frame where they overlap


@dataclass
class _EncodedFrame:
    frame: VideoFrame
    keys: Array
    flow_keys: Array
    has_motion: bool


class WindowCut:
    """Cuts a recording window by window.

    The foreground prior selects each window's side of the cut. Without a prior, consecutive windows
    overlap by one frame, on which the sign of the eigenvector is aligned.
    """

    def __init__(self, pipeline: Pipeline, options: VideoSettings) -> None:
        self._pipeline, self._options = pipeline, options
        self._overlap_vector: np.ndarray | None = None  # the previous window's, on its last frame

    @property
    def _overlap_length(self) -> int:
        return int(self._overlap_vector is not None)

    def segment_frames(self, frames: Iterable[VideoFrame]) -> Iterator[VideoDetections]:
        window: list[_EncodedFrame] = []
        for encoded in self._encode_frames(iter(frames)):
            window.append(encoded)
            node_count = encoded.frame.job.geometry.node_count
            length = min(self._options.window_length, _MAX_WINDOW_NODES // node_count)
            if len(window) >= length + self._overlap_length:
                results, window = self._segment_window(window), []
                if length > 1 and not self._pipeline.cut_segmenter.has_prior:
                    window, self._overlap_vector = [encoded], results[-1].attention.copy()
                yield from results
        if len(window) > self._overlap_length:
            yield from self._segment_window(window)

    def _encode_frames(self, frames: Iterator[VideoFrame]) -> Iterator[_EncodedFrame]:
        """Compute the keys of each frame and of its flow image, in batches."""
        pipeline, static_keys, xp = self._pipeline, None, self._pipeline.kernels.xp
        while batch := list(islice(frames, pipeline.video_batch_size)):
            stopwatch = Stopwatch()
            images = [frame.job.frame.pixels for frame in batch]
            with pipeline.select_device():
                flow_images = [None if f.flow is None else draw_flow(f.flow, xp) for f in batch]
                moving_images = [image for image in flow_images if image is not None]
                stopwatch.record_lap("flow")
                if static_keys is None and len(moving_images) < len(batch):  # zero flow is white
                    (static_keys,) = pipeline.compute_keys([np.full_like(images[0], 255)])
                keys = pipeline.compute_keys(images + moving_images)
            stopwatch.record_lap("backbone")
            moving_keys = iter(keys[len(batch) :])
            for frame, frame_keys, flow_image in zip(batch, keys, flow_images, strict=False):
                frame.job.stopwatch.add_laps(stopwatch.laps, len(batch))
                frame.flow = None
                flow_keys = static_keys if flow_image is None else next(moving_keys)
                assert flow_keys is not None
                yield _EncodedFrame(frame, frame_keys, flow_keys, flow_image is not None)

    def _segment_window(self, window: list[_EncodedFrame]) -> list[VideoDetections]:
        """Return the results of `window`, except for the frame that the previous window returned."""
        job, stopwatch, start = window[0].frame.job, Stopwatch(), self._overlap_length
        grid = PatchGrid(job.geometry.grid_hw, job.ignored_patches)
        with self._pipeline.select_device():
            results, foregrounds = [], self._find_foregrounds(window, grid, stopwatch)
            for encoded, foreground in zip(window[start:], foregrounds[start:], strict=True):
                encoded.frame.job.stopwatch.add_laps(stopwatch.laps, len(window) - start)
                results.append(encoded.frame.postprocess_mask(self._pipeline, foreground))
        return results

    def _find_foregrounds(
        self, window: list[_EncodedFrame], grid: PatchGrid, stopwatch: Stopwatch
    ) -> list[GridDetections]:
        """Return each frame's foreground, which is empty below `min_confidence`."""
        if grid.ignored is not None and grid.ignored.all():
            empty = GridDetections.from_objects([], np.zeros(grid.shape, np.float32), None)
            return [empty] * len(window)
        has_motion = any(encoded.has_motion for encoded in window)
        fusion = self._options.fusion if has_motion else "appearance"
        if fusion != "auto":
            return self._cut_window(fusion, window, grid, stopwatch)[0]
        fused, eigenvalue = self._cut_window("mean", window, grid, stopwatch)
        is_weak = eigenvalue < MIN_FUSED_EIGENVALUE
        if not is_weak and all(len(foreground.masks) for foreground in fused):
            return fused
        pairs = zip(fused, self._cut_window("appearance", window, grid, stopwatch)[0], strict=True)
        return [fallback if is_weak or not len(mean.masks) else mean for mean, fallback in pairs]

    def _cut_window(
        self, fusion: str, window: list[_EncodedFrame], grid: PatchGrid, stopwatch: Stopwatch
    ) -> tuple[list[GridDetections], float]:
        """Run one cut with `fusion`, and return each frame's foreground and the eigenvalue."""
        segmenter, settings = self._pipeline.cut_segmenter, self._pipeline.settings
        kernels, keys = segmenter.kernels, [encoded.keys for encoded in window]
        graph = build_fused_graph(
            kernels,
            [grid.gather_nodes(encoded.keys, kernels.xp) for encoded in window],
            [grid.gather_nodes(encoded.flow_keys, kernels.xp) for encoded in window],
            fusion,
            get_video_tau(self._pipeline),
        )
        stopwatch.record_lap("graph")
        eigenpair = solve_eigenpair(graph, settings.solver)
        stopwatch.record_lap("eigenvector")
        priors = [segmenter.compute_prior(k, grid.shape, grid.ignored) for k in keys]
        prior_masks = [grid.gather_nodes(prior.mask.ravel()) for prior in priors if prior]
        stopwatch.record_lap("prior")
        prior_mask = np.concatenate(prior_masks) if prior_masks else None
        partition = select_foreground(graph, eigenpair, settings.split, prior_mask)
        masks, vectors = (values.reshape(len(window), -1) for values in partition)
        if self._overlap_vector is not None:
            previous_vector = grid.gather_nodes(self._overlap_vector.ravel())
            if _compute_correlation(previous_vector, vectors[0]) < _MAX_FLIPPED_CORRELATION:
                masks, vectors = ~masks, -vectors
        cores = _scatter_to_grids(vectors >= vectors[masks].mean(), False, grid)
        masks = _scatter_to_grids(masks, False, grid)
        vectors = _scatter_to_grids(vectors, vectors.mean(), grid)
        margin, min_confidence = self._options.margin, settings.min_confidence
        scores = compute_appearance_scores(kernels, keys, masks, cores) if margin else None
        logits = [None] * len(keys) if scores is None else [*trim_boundary(masks, scores, margin)]
        foregrounds = [
            _create_foreground(eigenpair.value, *frame).filter_by_confidence(min_confidence)
            for frame in zip(masks, vectors, logits, priors, strict=True)
        ]
        stopwatch.record_lap("partition")
        return foregrounds, eigenpair.value


def _create_foreground(
    eigenvalue: float,
    cut_mask: np.ndarray,
    vector: np.ndarray,
    logits: np.ndarray | None,
    prior: ForegroundPrior | None,
) -> GridDetections:
    """Create one frame's foreground from the positive `logits`, or from `cut_mask` if they are None."""
    mask = cut_mask if logits is None else logits > 0
    objects = [(mask, compute_confidence(eigenvalue, cut_mask, prior))] if mask.any() else []
    result = GridDetections.from_objects(objects, vector.copy(), prior.heatmap if prior else None)
    if logits is None or not objects:
        return result
    return replace(result, logits=LogitCrops.from_dense(logits[None]))


def _scatter_to_grids(values: np.ndarray, fill: float, grid: PatchGrid) -> np.ndarray:
    """Convert (frames, nodes) to (frames, rows, columns), with `fill` on the ignored patches."""
    return np.array([grid.scatter_to_patches(row, fill) for row in values]).reshape(-1, *grid.shape)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    scale = float(first.std() * second.std())
    return float(((first - first.mean()) * (second - second.mean())).mean()) / scale if scale else 0
