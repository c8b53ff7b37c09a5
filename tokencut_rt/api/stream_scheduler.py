"""The loop of a live stream: which frames are processed, in which batch, and when."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import monotonic, thread_time

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sources.capture import Capture, CapturedFrame
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import BackgroundThread, count_workers, create_engine_job
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.prompt import Prompts
from tokencut_rt.runtime.structures.video_result import LiveDetections
from tokencut_rt.runtime.video.live.async_runner import AsyncRunner
from tokencut_rt.runtime.video.live.runner import LiveFrame, PreparedFrame, StreamRunner
from tokencut_rt.runtime.video.tracking.engine_step import EngineStep, run_engine_step

_TIMING_WINDOW = 5  # results
_MIN_IDLE_LIMIT_SECONDS = 0.01  # a third of a camera's usual frame period
_MAX_HOST_TO_INFERENCE_RATIO = 10  # beyond it, overlap gains under a tenth of the rate
_MAX_WAITING_CPU_FRACTION = 0.5


@dataclass
class StreamChannel:
    """One source's runner and progress."""

    runner: StreamRunner
    processor: StreamRunner | AsyncRunner
    prompts: Prompts  # until the first frame takes them
    result_count: int = 0
    has_failed: bool = False


class StreamScheduler:
    """Alternates between inference, on the newest frames, and the host's work on each result.

    The host's work is tracking, and whatever the caller does until its next request. If the engine
    leaves the CPU idle, the next inference runs meanwhile on another thread. It starts just in time
    to end with the host's work, so that its frames are no older than without the overlap.

    One thread at a time calls `get_next_result`. Any thread may call `close`.
    """

    def __init__(self, pipeline: Pipeline, capture: Capture, channels: list[StreamChannel]) -> None:
        self._pipeline, self._capture, self._channels = pipeline, capture, channels
        self._is_closed = False
        self._ready: deque[PreparedFrame] = deque()
        self._ready_time = 0.0
        self._warm_sizes: set[tuple[int, int]] = set()
        self._current: tuple[int, float] | None = None  # the last result's source and start time
        self._host_seconds: deque[float] = deque(maxlen=_TIMING_WINDOW)
        self._inference_seconds: deque[float] = deque(maxlen=_TIMING_WINDOW)
        self._allows_prefetch = count_workers(pipeline) > 0 and all(
            reader.allows_prefetch for reader in capture.readers
        )
        self._can_prefetch = False
        self._thread = BackgroundThread("tokencut-inference")
        self._prefetch: Future[tuple[list[PreparedFrame], float]] | None = None
        self._is_requested = threading.Event()

    def get_next_result(self) -> LiveDetections | None:
        """Return the next result, or None at the end. The sources' errors are raised at the end."""
        if self._current:
            index, start_time = self._current
            self._host_seconds.append(monotonic() - start_time)
            self._capture.readers[index].resume_reading()
        while not self._is_closed and (self._ready or self._wait_for_inference()):
            prepared = self._ready.popleft()
            index = prepared.live_frame.source_index
            if self._is_stale(prepared):
                self._capture.prioritise_source(index)
            elif not self._channels[index].has_failed:
                result = self._create_result(prepared)
                if result is not None and not self._is_closed:
                    return result
        if not self._is_closed:
            self._capture.raise_errors()
        return None

    def close(self) -> None:
        self._is_closed = True
        self._is_requested.set()
        self._capture.close()
        self._thread.close()
        for channel in self._channels:
            channel.processor.close()

    def _wait_for_inference(self) -> bool:
        """Fill `_ready`. Return False if every source has ended."""
        prefetch, self._prefetch = self._prefetch, None
        self._is_requested.set()
        frames, self._ready_time = prefetch.result() if prefetch else self._run_inference()
        self._ready.extend(frames)
        return bool(frames)

    def _get_idle_limit(self) -> float:
        """Return the seconds after which a new inference is better than a result that has waited."""
        return max(_MIN_IDLE_LIMIT_SECONDS, median(self._inference_seconds.copy() or [0]))

    def _is_stale(self, prepared: PreparedFrame) -> bool:
        frame = prepared.live_frame
        reader = self._capture.readers[frame.source_index]
        is_replaceable = reader.has_frame_after(frame.frame_number) and frame.prompts is None
        return is_replaceable and monotonic() - self._ready_time > self._get_idle_limit()

    def _create_result(self, prepared: PreparedFrame) -> LiveDetections | None:
        """Update the source's tracks. If that fails, end the source and return None."""
        frame, start_time = prepared.live_frame, monotonic()
        channel = self._channels[frame.source_index]
        self._current = frame.source_index, start_time
        if all(other.runner.engine_step is not EngineStep.CUT for other in self._channels):
            self._start_prefetch(start_time)
        frame = replace(frame, dropped_count=frame.frame_number - channel.result_count)
        try:
            if isinstance(channel.processor, AsyncRunner):
                result = channel.processor.process_frame(frame)
            else:
                result = channel.runner.update_tracks(replace(prepared, live_frame=frame))
        except TokenCutError as error:
            channel.has_failed = True
            self._capture.end_source(frame.source_index, error)
            return None
        channel.result_count += 1
        if not self._ready:
            self._start_prefetch(start_time)
        return result

    def _start_prefetch(self, start_time: float) -> None:
        """Schedule the next inference, given the `start_time` of the host's work on this result."""
        if self._prefetch or not (self._can_prefetch and self._host_seconds):
            return
        host_seconds = median(self._host_seconds) * (1 + len(self._ready))
        inference_seconds = median(self._inference_seconds)
        if host_seconds < _MAX_HOST_TO_INFERENCE_RATIO * inference_seconds:
            self._is_requested.clear()
            due_time = start_time + host_seconds - inference_seconds
            self._prefetch = self._thread.submit(partial(self._run_inference, due_time))

    def _run_inference(self, due_time: float = 0.0) -> tuple[list[PreparedFrame], float]:
        """Return the next frames with their engine results, and the time when those were ready."""
        if (delay := due_time - monotonic()) > 0 and not self._is_closed:
            self._is_requested.wait(delay)
        while captured := self._capture.wait_for_frames(self._get_max_batch_size()):
            captured = self._warm_up(captured)
            start_time = monotonic() - sum(frame.load_ms for frame in captured) / 1e3
            if frames := [item for frame in captured if (item := self._prepare_frame(frame))]:
                self._run_engine(frames)
                self._inference_seconds.append(monotonic() - start_time)
                return frames, monotonic()
        return [], monotonic()

    def _get_max_batch_size(self) -> int:
        """Limit a GPU's batch to the results that the caller takes before they become stale."""
        if not self._pipeline.engine.gpu:
            return 1
        host_seconds = median(self._host_seconds.copy() or [0])
        return (
            1 + int(self._get_idle_limit() / host_seconds) if host_seconds else len(self._channels)
        )

    def _warm_up(self, frames: list[CapturedFrame]) -> list[CapturedFrame]:
        """Warm up for any new frame size. Return `frames` without those that became stale meanwhile."""
        readers, size_count = self._capture.readers, len(self._warm_sizes)
        for captured in frames:
            index, frame = captured.source_index, captured.frame
            if readers[index].name and frame.size_hw not in self._warm_sizes:
                self._warm_sizes.add(frame.size_hw)
                with suppress(TokenCutError):  # the frame itself then fails, and ends its source
                    self._channels[index].processor.warm_up(frame, batches=len(readers) > 1)
        if len(self._warm_sizes) == size_count:
            return frames
        return [
            captured
            if is_live
            else replace(captured, arrival_time=monotonic())  # a recording pauses
            for captured in frames
            if not (is_live := readers[captured.source_index].is_live)
            or self._channels[captured.source_index].prompts is not None
        ]

    def _prepare_frame(self, captured: CapturedFrame) -> PreparedFrame | None:
        """Create the frame's job. If that fails, end the source and return None."""
        index, stopwatch = captured.source_index, Stopwatch()
        channel = self._channels[index]
        stopwatch.add_laps({"load": captured.load_ms})
        prompts, channel.prompts = channel.prompts, None
        frame = LiveFrame(
            captured.frame,
            captured.frame_number,
            captured.arrival_time,
            channel.runner.get_elapsed_seconds(captured.arrival_time),
            stopwatch,
            captured.depth,
            prompts,
            source=self._capture.readers[index].name,
            source_index=index,
            timestamp=captured.stamp,
        )
        if isinstance(channel.processor, AsyncRunner):
            return PreparedFrame(frame)
        try:
            return channel.runner.prepare_frame(frame)
        except TokenCutError as error:
            self._capture.end_source(index, error)
            return None

    def _run_engine(self, frames: list[PreparedFrame]) -> None:
        """Set each frame's `inference`, and decide whether the next one may run in the background."""
        pipeline = self._pipeline
        batch = [(frame, frame.job) for frame in frames if frame.job]
        requests = [(frame.step, create_engine_job(pipeline, job)) for frame, job in batch]
        start_time, start_cpu_time = monotonic(), thread_time()
        with suppress(TokenCutError):  # each frame then runs alone, so only its own source fails
            for (frame, _), inference in zip(
                batch, run_engine_step(pipeline, requests), strict=True
            ):
                frame.inference = inference
        cpu_seconds, seconds = thread_time() - start_cpu_time, monotonic() - start_time
        # Beside an engine that computes on the CPU, the host's work would only take longer.
        is_waiting = bool(pipeline.engine.gpu) or cpu_seconds < _MAX_WAITING_CPU_FRACTION * seconds
        # A GPU array belongs to the current CUDA stream of the caller's thread.
        is_on_host = not any(job.frame.on_gpu for _, job in requests)
        self._can_prefetch = self._allows_prefetch and bool(requests) and is_waiting and is_on_host
