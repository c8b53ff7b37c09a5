"""The state of one connection to a live source, and its timeouts."""

import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from time import monotonic

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame

FrameGenerator = Generator[LazyFrame, None, None]

_MIN_FRAMES_FOR_RATE = 10  # exceeds the burst of frames that FFmpeg's probe buffers
_STALL_GAP_FACTOR = 3


@dataclass(frozen=True)
class Timeouts:
    """Timeouts for a live source, in seconds."""

    connect: float = 10.0
    """How long a failed connection is retried, before the first frame."""
    read: float = 20.0
    """The maximum time without data. It allows one frame every few seconds."""
    stall: float = 5.0
    """The read timeout for a source whose frame rate is known to be high."""
    key_frame: float = 60.0
    """The maximum time with data but no decoded frame."""
    min_backoff: float = 0.25
    max_backoff: float = 5.0
    """The delay between attempts doubles from `min_backoff` up to `max_backoff`."""


DEFAULT_TIMEOUTS = Timeouts()


class Connection:
    """State shared by a feed's thread and its consumer."""

    def __init__(self, timeouts: Timeouts, backoff: float = 0.0) -> None:
        self.timeouts = timeouts
        self.cancelled = threading.Event()
        self.resumed = threading.Event()
        """Set when the consumer has finished a frame, or cancels the connection."""
        self.is_finite = False
        """Set by a finite feed, which then has no timeouts and is not reconnected."""
        self.frame_count = 0
        self.has_ended = False
        self.error_message: str | None = None
        self.is_misconfigured = False
        """Whether the feed raised `SettingsError`, which is not retried before the first frame."""
        self._last_data_time = self._last_frame_time = monotonic() + backoff
        self._max_gap = 0.0
        self._interrupt_read: Callable[[], None] = lambda: None

    def cancel(self) -> None:
        self.cancelled.set()
        self.resumed.set()
        self._interrupt_read()

    def call_on_cancel(self, interrupt_read: Callable[[], None]) -> None:
        """Set the function that ends the feed's blocking read. It may be called more than once."""
        self._interrupt_read = interrupt_read
        if self.cancelled.is_set():
            interrupt_read()

    def record_activity(self) -> None:
        """Record that data arrived. Raise `TokenCutError` if the connection was cancelled."""
        if self.cancelled.is_set():
            raise TokenCutError("the connection was closed")
        now = monotonic()
        self._max_gap = max(self._max_gap, now - self._last_data_time)
        self._last_data_time = now

    def record_frame(self) -> None:
        self.record_activity()
        self._last_frame_time = self._last_data_time
        self.frame_count += 1

    def get_timeout_reason(self) -> str | None:
        """Describe the timeout that has expired, or return None."""
        if self.is_finite:
            return None
        now, limit = monotonic(), self.timeouts.read
        if self.frame_count >= _MIN_FRAMES_FOR_RATE:
            limit = min(limit, max(self.timeouts.stall, _STALL_GAP_FACTOR * self._max_gap))
        if now - self._last_data_time > limit:
            return f"{'stalled' if self.frame_count else 'no response'} for {limit:.3g} s"
        if now - self._last_frame_time > self.timeouts.key_frame:
            return f"data but no key frame for {self.timeouts.key_frame:g} s"
        return None


def replay_in_real_time(frames: Iterable[LazyFrame], connection: Connection) -> FrameGenerator:
    """Yield the frames of a recording at their presentation times.

    The clock starts after the first frame is processed, so that a slow start-up drops no frames.
    """
    connection.is_finite = True
    origin = None
    for frame in frames:
        if origin is not None and connection.cancelled.wait(origin + frame.seconds - monotonic()):
            return
        yield frame
        if origin is None:
            connection.resumed.wait()
            origin = monotonic() - frame.seconds
