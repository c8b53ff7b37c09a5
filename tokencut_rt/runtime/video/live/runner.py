"""Synchronous processing of a live stream's frames."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic, time

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.prompt import Prompts, map_prompt_to_crop
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.shapes import Shape
from tokencut_rt.runtime.structures.video_result import LiveDetections
from tokencut_rt.runtime.video.live.adaptive_size import SizeController
from tokencut_rt.runtime.video.tracking.engine_step import EngineStep, Inference
from tokencut_rt.runtime.video.tracking.sequence import SequenceProcessor

log = logging.getLogger(__name__)

_WARMUP_SHIFT_PIXELS = 3


@dataclass(frozen=True)
class LiveFrame:
    """A frame of a stream, with its metadata."""

    frame: Frame
    frame_number: int  # dropped frames are counted
    arrival_time: float  # from `time.monotonic()`
    time_seconds: float  # since the first frame
    stopwatch: Stopwatch
    depth: DepthMap | None
    prompts: Prompts
    dropped_count: int = 0
    source: str | None = None
    source_index: int = 0
    timestamp: float | None = None

    def create_result(
        self,
        detections: Detections,
        ids: np.ndarray,
        followed: tuple[int, ...],
        inference_time: float,
    ) -> LiveDetections:
        """Add the stream's metadata. `inference_time` is the last inferred frame's `arrival_time`."""
        now = monotonic()
        return LiveDetections.from_detections(
            detections,
            load_rgb=self.frame.to_rgb,
            frame=self.frame,
            frame_number=self.frame_number,
            time=self.time_seconds,
            capture_time=time() - (now - self.arrival_time),
            age=now - self.arrival_time,
            inference_age=now - inference_time,
            source_index=self.source_index,
            dropped=self.dropped_count,
            ids=ids,
            followed=followed,
        )


@dataclass
class PreparedFrame:
    """A frame between the engine step and `update_tracks`. Without a `job`, that step is skipped."""

    live_frame: LiveFrame
    job: ImageJob | None = None  # it has no prompts, which may still be queued
    regions: tuple[Region, Sequence[Shape]] | None = None  # that `job` was created for
    step: EngineStep = EngineStep.NOTHING
    inference: Inference = None


class StreamRunner:
    """Runs inference and tracking on each frame of one source, out of `source_count`.

    One thread calls `process_frame` or `update_tracks`, while another may prepare the next frame.
    Any thread may call `queue_prompts` and `set_roi`, and queue `edits`.
    """

    def __init__(
        self, pipeline: Pipeline, motion: bool, target_fps: float | None, source_count: int = 1
    ) -> None:
        self._pipeline, self._uses_motion = pipeline, motion
        self._sequence = SequenceProcessor(pipeline, motion)
        self.edits = self._sequence.edits
        self._size_controller = (
            None if target_fps is None else SizeController(target_fps, source_count)
        )
        self._lock = threading.Lock()
        self._queued_prompts: list[Prompts] = []  # only the latest call's
        self._roi: Sequence[Shape] = ()
        self._start_time: float | None = None

    @property
    def engine_step(self) -> EngineStep:
        return self._sequence.engine_step

    @property
    def region(self) -> Region:
        roi, configured = self._roi, self._pipeline.region
        return replace(configured, roi=roi) if roi else configured

    def queue_prompts(self, prompts: Prompts) -> None:
        """Apply `prompts` to the next frame. None clears the followed objects."""
        with self._lock:
            self._queued_prompts = [prompts]
            self.edits.discard_queued()

    def set_roi(self, roi: Sequence[Shape]) -> None:
        """Override the configured ROI. An empty sequence restores it."""
        with self._lock:
            self._roi = roi

    def get_elapsed_seconds(self, arrival_time: float) -> float:
        """Return the seconds since the `arrival_time` of the first call."""
        if self._start_time is None:
            self._start_time = arrival_time
        return arrival_time - self._start_time

    def warm_up(self, frame: Frame, batches: bool) -> None:
        """Build the engines, kernels and CUDA graphs for frames of this size, and for `batches`."""
        region = self._resolve_region(frame)
        if not self._size_controller:  # adaptive sizes change, so they use the dynamic-shape engine
            geometry = self._pipeline.create_job(frame, Stopwatch(), region=region).geometry
            self._pipeline.prepare_geometry(geometry, batches=batches, motion=self._uses_motion)
        self._run_warmup_frame(frame, region, self._select_size(frame, region))

    def process_frame(self, live_frame: LiveFrame) -> LiveDetections:
        return self.update_tracks(PreparedFrame(live_frame))

    def prepare_frame(self, live_frame: LiveFrame) -> PreparedFrame:
        """Create the job for the engine step. It does not change the tracks."""
        regions = self._pipeline.region, self._roi
        step = EngineStep.OUTPUTS if live_frame.prompts else self.engine_step
        job = self._create_job(live_frame)
        job = self._sequence.add_warm_start(job) if step is EngineStep.CUT else job
        return PreparedFrame(live_frame, job, regions, step)

    def update_tracks(self, prepared: PreparedFrame) -> LiveDetections:
        """Finish a frame. If the settings or the ROI have changed since, its engine step is repeated."""
        live_frame, job, inference = prepared.live_frame, prepared.job, prepared.inference
        if job is None or prepared.regions != (self._pipeline.region, self._roi):
            job, inference = self._create_job(live_frame), None
        job = self._add_prompts(job, live_frame)
        tracked = self._sequence.update_tracks(
            job, live_frame.frame, live_frame.time_seconds, inference
        )
        if self._size_controller:
            self._size_controller.record_latency(tracked.detections.timings["total"] / 1e3)
        result, ids = tracked.select_confirmed()
        return live_frame.create_result(result, ids, tracked.followed_ids, live_frame.arrival_time)

    def close(self) -> None:
        """Do nothing. It exists for parity with `AsyncRunner`."""

    def _create_job(self, live_frame: LiveFrame) -> ImageJob:
        frame, stopwatch = live_frame.frame, live_frame.stopwatch
        region = self._resolve_region(frame)
        size = self._select_size(frame, region)
        depth = live_frame.depth and DepthMap.from_array(live_frame.depth, None, frame.size_hw)
        job = self._pipeline.create_job(
            frame, stopwatch, live_frame.source, size=size, region=region
        )
        return replace(job, timestamp=live_frame.timestamp, depth=depth)

    def _add_prompts(self, job: ImageJob, live_frame: LiveFrame) -> ImageJob:
        """Add the frame's prompts, which take precedence, or else the queued ones.

        An invalid queued prompt is logged and discarded, because the thread that queued it cannot
        receive an exception.
        """
        with self._lock:
            queued, self._queued_prompts = self._queued_prompts, []

        def add_prompts(prompts: Prompts) -> ImageJob:
            if not prompts:
                self._sequence.clear_targets(resumes_detection=prompts is None)
                return job
            size_hw = live_frame.frame.size_hw
            return replace(job, prompts=[map_prompt_to_crop(p, size_hw, job.crop) for p in prompts])

        if live_frame.prompts is not None:
            if queued:
                self._sequence.clear_targets()
            return add_prompts(live_frame.prompts)
        try:
            return add_prompts(queued[0]) if queued else job
        except TokenCutError as error:
            log.warning("%s; the prompt is dropped", error)
            return job

    def _resolve_region(self, frame: Frame) -> Region:
        """Return the region. An invalid queued ROI is logged and discarded, like a queued prompt."""
        with self._lock:
            try:
                self.region.get_crop(frame.size_hw)
            except TokenCutError as error:
                if not self._roi:
                    raise
                log.warning("%s; the region is dropped", error)
                self._roi = ()
            return self.region

    def _select_size(self, frame: Frame, region: Region) -> int | None:
        if not self._size_controller:
            return None
        largest = self._pipeline.create_job(frame, Stopwatch(), region=region).geometry
        run_frame = partial(self._run_warmup_frame, frame, region)
        return self._size_controller.select_size(largest, run_frame)

    def _run_warmup_frame(self, frame: Frame, region: Region, size: int | None) -> None:
        """Process `frame` at `size` without changing the stream's tracking state."""
        sequence = SequenceProcessor(self._pipeline, self._uses_motion)
        job = self._pipeline.create_job(frame, Stopwatch(), size=size, region=region)
        if sequence.motion_cut:
            pixels = job.resize_frames().frame.pixels
            sequence.motion_cut.previous_pixels = np.roll(pixels, _WARMUP_SHIFT_PIXELS, axis=1)
        sequence.update_tracks(job, frame, time_seconds=0)
