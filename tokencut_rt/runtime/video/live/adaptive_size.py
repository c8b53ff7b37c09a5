"""Selection of the largest input size that sustains a target frame rate."""

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import partial
from numbers import Real
from statistics import median
from time import perf_counter

from tokencut_rt.runtime.settings import validate_setting
from tokencut_rt.runtime.structures.geometry import Geometry

log = logging.getLogger(__name__)

_MIN_SIZE_PIXELS = 96
_SIZE_STEP_PIXELS = 32
_BUDGET_FRACTION = 0.9  # of the frame period; the remainder is for capture and for the caller
_WINDOW_FRAMES = 30
_MAX_BACKOFF_FRAMES = 64 * _WINDOW_FRAMES


class SizeController:
    """Times several sizes on the first frame, then steps the size down or up as latency changes.

    Each of `source_count` sources that take turns on the engine is to reach `target_fps`.
    """

    def __init__(self, target_fps: float, source_count: int = 1) -> None:
        is_valid = isinstance(target_fps, Real) and target_fps > 0
        validate_setting("target_fps", target_fps, is_valid, "a positive number")
        self._target_fps, self._period = target_fps, 1 / (target_fps * source_count)
        self._geometry: Geometry | None = None
        self._sizes: list[int] = []
        self._index = self._initial_index = 0  # indices into `_sizes`
        self._latencies: deque[float] = deque(maxlen=_WINDOW_FRAMES)
        self._frames_at_size = 0
        self._backoff_frames = _WINDOW_FRAMES  # the delay before a step up
        self._stepped_up = False

    def select_size(self, largest: Geometry, run_frame: Callable[[int], None]) -> int | None:
        """Return the long side in pixels, or None if the `largest` geometry sustains the rate.

        When `largest` changes, a binary search times `run_frame(size)` at several sizes.
        """
        max_size = max(largest.input_hw)
        if largest != self._geometry:
            self._geometry = largest
            self._sizes = [*range(_MIN_SIZE_PIXELS, max_size, _SIZE_STEP_PIXELS), max_size]
            fast_count = bisect_left(self._sizes, True, key=partial(self._is_too_slow, run_frame))
            if not fast_count:
                message = "target_fps=%g is not reached even at the minimum size %d"
                log.warning(message, self._target_fps, self._sizes[0])
            self._initial_index = max(0, fast_count - 1)
            self._set_size_index(self._initial_index, "initial measurement")
        return None if self._sizes[self._index] == max_size else self._sizes[self._index]

    def record_latency(self, seconds: float) -> None:
        """Record the processing time of one frame, and step the size if the median requires it."""
        self._latencies.append(seconds)
        self._frames_at_size += 1
        if self._frames_at_size < _WINDOW_FRAMES:
            return
        latency = median(self._latencies)
        if latency > self._period and self._index > 0:
            # Back off exponentially while each step up fails immediately.
            failed = self._stepped_up and self._frames_at_size < 2 * _WINDOW_FRAMES
            doubled = min(2 * self._backoff_frames, _MAX_BACKOFF_FRAMES)
            self._backoff_frames = doubled if failed else _WINDOW_FRAMES
            self._set_size_index(self._index - 1, "latency over budget")
        elif self._frames_at_size >= self._backoff_frames and self._can_step_up(latency):
            self._set_size_index(self._index + 1, "latency under budget")

    def _can_step_up(self, latency: float) -> bool:
        if self._index + 1 == len(self._sizes):
            return False
        ratio = self._sizes[self._index + 1] / self._sizes[self._index]
        # Latency grows as the long side to a power between 1 and 3. The optimistic bound applies
        # to sizes that sustained the rate in the initial measurement.
        exponent = 1 if self._index < self._initial_index else 3
        return latency * ratio**exponent <= _BUDGET_FRACTION * self._period

    def _set_size_index(self, index: int, reason: str) -> None:
        self._stepped_up = index == self._index + 1
        self._index, self._frames_at_size = index, 0
        log.info("size=%d for target_fps=%g: %s", self._sizes[index], self._target_fps, reason)

    def _is_too_slow(self, run_frame: Callable[[int], None], size: int) -> bool:
        latencies = []
        for _ in range(5):  # the first two runs warm up and capture the CUDA graph
            start = perf_counter()
            run_frame(size)
            latencies.append(perf_counter() - start)
        return median(latencies[2:]) > _BUDGET_FRACTION * self._period
