"""The cut of a live frame, fused with the optical flow from the previous frame."""

import numpy as np

from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.settings import validate_setting
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.video.flow.estimators import create_dis_estimator
from tokencut_rt.runtime.video.flow.fusion import (
    MIN_FUSED_EIGENVALUE,
    build_fused_graph,
    get_video_tau,
)
from tokencut_rt.runtime.video.flow.visualisation import draw_flow


class MotionCut:
    def __init__(self, pipeline: Pipeline) -> None:
        uses_cut = not pipeline.segmenter.predicts_instances
        validate_setting("motion", True, uses_cut, "False with the detector, which uses no flow")
        self._pipeline = pipeline
        self._estimate_flow = create_dis_estimator()
        self.previous_pixels: np.ndarray | None = None  # at the backbone's input size

    def detect_candidates(self, job: ImageJob) -> GridDetections:
        """Cut with flow, or fall back to `Pipeline.detect_candidates` if the frame is static."""
        job, pipeline = job.resize_frames(), self._pipeline
        previous, pixels, ignored = (
            self.previous_pixels,
            job.frame.pixels.copy(),
            job.ignored_patches,
        )
        self.previous_pixels, flow_image = pixels, None
        if previous is not None and previous.shape == pixels.shape:
            # Estimate backward flow and negate it, so that it is aligned with this frame's pixels.
            flow_image = draw_flow(-self._estimate_flow(pixels, previous, 0))
        job.stopwatch.record_lap("flow")
        if flow_image is None or (ignored is not None and ignored.all()):
            return pipeline.detect_candidates(job)
        keys, flow_keys = pipeline.compute_keys([job.frame.pixels, flow_image])
        job.stopwatch.record_lap("backbone")
        grid, kernels = PatchGrid(job.geometry.grid_hw, ignored), pipeline.cut_segmenter.kernels
        with pipeline.select_device():
            nodes, flow_nodes = ([grid.gather_nodes(k, kernels.xp)] for k in (keys, flow_keys))
            fused = build_fused_graph(kernels, nodes, flow_nodes, "mean", get_video_tau(pipeline))
            graph = fused if solve_eigenpair(fused).value >= MIN_FUSED_EIGENVALUE else None
            return pipeline.cut_segmenter.segment_keys(
                keys, grid.shape, job.stopwatch, job.initial_vector, graph, ignored=ignored
            )
