"""The frames of a recording, each with its job and its optical flow."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.kernels import Kernels
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.overlap import map_in_order
from tokencut_rt.runtime.refine.crf import DenseCrf
from tokencut_rt.runtime.refine.refinement import apply_refiner, refine_detections
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.frame import DecodedFrame, Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import ParsedPrompt
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.flow.estimators import FlowEstimator

_MAX_BUFFERED_IMAGES = 16  # a longer buffer does not retain the full-resolution pixels
_MAX_LONG_SIDE_PIXELS = 1280
_CRF_MARGIN_PIXELS = 50  # the spatial sigma of its bilateral term


@dataclass
class VideoFrame:
    job: ImageJob
    frame_number: int
    time_seconds: float
    flow: np.ndarray | None = None  # at the resolution of the job's resized frame

    @classmethod
    def from_decoded(
        cls,
        decoded: DecodedFrame,
        pipeline: Pipeline,
        stopwatch: Stopwatch,
        size: int | None = None,
        prompts: Sequence[ParsedPrompt] = (),
    ) -> "VideoFrame":
        frame = Frame(decoded.rgb)
        stopwatch.record_lap("load")
        job = pipeline.create_job(frame, stopwatch, decoded.source, size=size, prompts=prompts)
        depth = decoded.depth and DepthMap.from_array(decoded.depth, None, frame.size_hw)
        job = replace(job, timestamp=decoded.stamp, depth=depth, load_rgb=frame.to_rgb)
        return cls(job, decoded.frame_number, decoded.time_seconds)

    def create_result(
        self, detections: Detections, ids: np.ndarray, followed: tuple[int, ...] = ()
    ) -> VideoDetections:
        return VideoDetections.from_detections(
            detections,
            frame_number=self.frame_number,
            time=self.time_seconds,
            ids=ids,
            followed=followed,
        )

    def postprocess_mask(self, pipeline: Pipeline, foreground: GridDetections) -> VideoDetections:
        """Refine at most one mask, which may cover several objects. Call it in `select_device()`."""
        job, method, kernels = self.job, pipeline.settings.refine, pipeline.kernels
        job.stopwatch.restart_lap()
        if method and job.guide and len(foreground.masks):
            is_local = method == "crf" and foreground.logits is not None
            foreground = (
                _refine_near_mask(kernels, foreground, job.guide, job.geometry)
                if is_local
                else refine_detections(
                    kernels, method, foreground, job.guide, job.geometry, keep_all_components=True
                )
            )
            job.stopwatch.record_lap("refine")
        detections = pipeline.postprocess_detections(job, foreground)
        return self.create_result(detections, np.ones(len(detections), int))


def _refine_near_mask(
    kernels: Kernels, foreground: GridDetections, guide: Frame, geometry: Geometry
) -> GridDetections:
    """Run the CRF only around a detector's mask, whose logits decide every pixel further away."""

    def compute_levels(coarse: np.ndarray) -> np.ndarray:
        left, top, right, bottom = compute_bounding_box(coarse)
        margin, levels = _CRF_MARGIN_PIXELS, np.zeros(coarse.shape, np.uint8)
        window = np.s_[
            max(0, top - margin) : bottom + margin, max(0, left - margin) : right + margin
        ]
        rgb = np.ascontiguousarray(guide.to_rgb(geometry.working_hw)[window])
        crf = DenseCrf(kernels, kernels.xp.asarray(rgb))
        soft = crf.compute_soft_mask(kernels.xp.asarray(np.ascontiguousarray(coarse[window])))
        levels[window] = kernels.to_host(soft) * 255 + 0.5
        return levels

    return apply_refiner("crf", foreground, geometry, compute_levels, keep_all_components=True)


def resize_recording(
    recording: Iterable[DecodedFrame], pipeline: Pipeline, buffer_length: int, short_side: int
) -> Iterator[VideoFrame]:
    """Resize every frame to the first frame's input size.

    `short_side`, in pixels, applies unless the `size` setting is a number. `buffer_length` is the
    number of frames that the caller holds at once.
    """
    input_hw, size, stopwatch = None, None, Stopwatch()
    for decoded in recording:
        if size is None and isinstance(pipeline.settings.size, str):
            size_hw = decoded.rgb.shape[:2]
            size = min(_MAX_LONG_SIDE_PIXELS, round(short_side * max(size_hw) / min(size_hw)))
        frame = VideoFrame.from_decoded(decoded, pipeline, stopwatch, size)
        input_hw = input_hw or frame.job.geometry.input_hw
        geometry = replace(frame.job.geometry, input_hw=input_hw)
        load_rgb = frame.job.load_rgb if buffer_length <= _MAX_BUFFERED_IMAGES else None
        frame.job = replace(frame.job, geometry=geometry, load_rgb=load_rgb).resize_frames()
        yield frame
        stopwatch = Stopwatch()


def attach_flow(
    frames: Iterable[VideoFrame], estimator: FlowEstimator, gap: int, lookahead: int = 0
) -> Iterator[VideoFrame]:
    """Set each frame's flow to the frame `gap` later. The final `gap` frames repeat the last flow.

    With a `lookahead`, a worker thread computes the flow of up to that many frames ahead.
    """
    pending: deque[VideoFrame] = deque()

    def pair_frames() -> Iterator[tuple[VideoFrame, VideoFrame]]:
        for frame in frames:
            pending.append(frame)
            if len(pending) > gap:
                yield pending.popleft(), frame

    def estimate_flow(pair: tuple[VideoFrame, VideoFrame]) -> VideoFrame:
        first, second = pair
        first.job.stopwatch.restart_lap()
        first.flow = estimator(first.job.frame.pixels, second.job.frame.pixels, first.frame_number)
        first.job.stopwatch.record_lap("flow")
        return first

    last_flow, max_queued = None, min(lookahead, _MAX_BUFFERED_IMAGES)
    for frame in map_in_order(estimate_flow, pair_frames(), min(1, lookahead), max_queued):
        last_flow = frame.flow
        yield frame
    if last_flow is None and len(pending) > 1:  # the recording is shorter than `gap`
        last_flow = estimate_flow((pending[0], pending[-1])).flow
    for frame in pending:
        frame.flow = last_flow
        yield frame
