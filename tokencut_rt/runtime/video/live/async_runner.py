"""A result for every frame: inference runs in the background, and optical flow warps its masks."""

import threading
from dataclasses import dataclass, replace

from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.video_result import LiveDetections
from tokencut_rt.runtime.video.live.runner import LiveFrame, StreamRunner
from tokencut_rt.runtime.video.live.warping import AccumulatedFlow, CoarseFlow, WarpableMasks


@dataclass
class _Inference:
    live_frame: LiveFrame
    flow: AccumulatedFlow  # from the newest frame back to `live_frame`
    masks: WarpableMasks | None = None


class AsyncRunner:
    """Runs a `StreamRunner` on a worker thread, always on the newest frame, with the same interface.

    A frame blocks on inference only if it is the first frame of its size, or has prompts.
    """

    def __init__(self, runner: StreamRunner) -> None:
        self._runner = runner
        self._flow = CoarseFlow()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None  # exits whenever no frame is pending
        self._pending: _Inference | None = None
        self._running: _Inference | None = None
        self._completed: _Inference | None = None
        self._error: Exception | None = None

    def warm_up(self, frame: Frame, batches: bool) -> None:
        """Warm up for single frames, whatever `batches` says: each source has its own worker."""
        self.close()
        self._runner.warm_up(frame, batches=False)

    def process_frame(self, live_frame: LiveFrame) -> LiveDetections:
        flow, stopwatch = self._flow.estimate_backward_flow(live_frame.frame), live_frame.stopwatch
        if flow is None or live_frame.prompts is not None or self._completed is None:
            return self._infer_synchronously(live_frame)
        # Copy the pixels, because the caller may reuse the array.
        frame = replace(live_frame.frame, pixels=live_frame.frame.pixels.copy())
        queued_frame = replace(live_frame, frame=frame, stopwatch=Stopwatch())
        with self._lock:
            error, self._error = self._error, None
            completed = self._completed
            for inference in filter(None, (completed, self._running)):
                inference.flow.append_flow(flow)
            self._pending = _Inference(queued_frame, self._flow.create_accumulator())
            if not self._thread:
                self._thread = threading.Thread(target=self._run_worker, name="tokencut-inference")
                self._thread.start()
        if error:
            raise error
        stopwatch.record_lap("flow")
        assert completed.masks
        result = completed.masks.apply_flow(completed.flow, self._runner.region, stopwatch)
        result = replace(result, stamp=live_frame.timestamp, depth=live_frame.depth)
        inference_time = completed.live_frame.arrival_time
        return live_frame.create_result(result, result.ids, result.followed, inference_time)

    def close(self) -> None:
        """Discard the pending frame, and wait for the running inference."""
        with self._lock:
            self._pending = None
            thread = self._thread
        if thread:
            thread.join()

    def _infer_synchronously(self, live_frame: LiveFrame) -> LiveDetections:
        self.close()
        self._completed = None  # if this frame fails, the old masks no longer match the flow
        result = self._runner.process_frame(live_frame)
        flow = self._flow.create_accumulator()
        self._completed = _Inference(live_frame, flow, WarpableMasks(result))
        return result

    def _run_worker(self) -> None:
        while inference := self._start_next_inference():
            try:
                inference.masks = WarpableMasks(self._runner.process_frame(inference.live_frame))
            except Exception as error:  # the next `process_frame` raises it on the caller's thread
                self._error = error

    def _start_next_inference(self) -> _Inference | None:
        with self._lock:
            if self._running and self._running.masks:
                self._completed = self._running
            self._running, self._pending = self._pending, None
            if not self._running:
                self._thread = None
            return self._running
