"""Capture from several live sources at once: the newest frame of each, in turn."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.redaction import redact_text
from tokencut_rt.io.sources.connection import DEFAULT_TIMEOUTS, Timeouts
from tokencut_rt.io.sources.feeds import Feed, FeedOptions, create_iterable_feed, open_feed
from tokencut_rt.io.sources.frames import FrameLoader
from tokencut_rt.io.sources.locations import Source, SourceKind
from tokencut_rt.io.sources.readers import FeedReader, IterableReader, ReceivedFrame
from tokencut_rt.io.sources.resolve import resolve_source
from tokencut_rt.io.sources.usb import CameraMode
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.structures.frame import Frame

log = logging.getLogger(__name__)

CaptureSource = str | os.PathLike[str] | int | Iterable[object] | Feed

_POLL_INTERVAL_SECONDS = 0.1  # for the connections' timeouts


@dataclass(frozen=True)
class CapturedFrame:
    source_index: int
    frame: Frame
    frame_number: int
    """Counts every received frame, including dropped ones."""
    arrival_time: float
    """From `time.monotonic()`."""
    load_ms: float
    stamp: float | None
    depth: DepthMap | None


class Capture:
    """Takes frames from `sources`, which it validates now and connects at the first request.

    One thread at a time waits for frames, and any thread may end a source. An unreadable frame is
    logged and skipped. Unless `iterates_inline`, an iterable that may block gets a separate thread.
    """

    def __init__(
        self,
        sources: Sequence[CaptureSource],
        color: str,
        options: FeedOptions,
        iterates_inline: bool = False,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self._activity = threading.Event()
        self.readers: list[FeedReader | IterableReader] = []
        for source in _open_feeds(sources, options):
            is_stored = isinstance(source, list | tuple | np.ndarray)
            if not isinstance(source, Feed) and (is_stored or iterates_inline):
                self.readers.append(IterableReader(source, is_stored))
            else:
                feed = source if isinstance(source, Feed) else create_iterable_feed(source)
                self.readers.append(FeedReader(feed, timeouts, self._activity))
        self._loaders = [FrameLoader(color, options.pixel_range, live=True) for _ in sources]
        self._turn_times = dict.fromkeys(range(len(sources)), 0.0)
        self._open_indices = set(self._turn_times)
        self._errors: dict[int, Exception] = {}

    def wait_for_frames(self, max_count: int) -> list[CapturedFrame]:
        """Return a frame each of up to `max_count` sources, or none when all sources have ended.

        The sources whose last turn is the oldest come first.
        """
        frames: list[CapturedFrame] = []
        while not frames and (indices := self._open_indices.copy()):
            self._activity.clear()
            is_any_running = any(self.readers[index].frame_count for index in indices)
            for index in sorted(indices, key=self._turn_times.__getitem__):
                if len(frames) < max_count and (frame := self._take_frame(index, is_any_running)):
                    frames.append(frame)
            if not frames and self._open_indices:
                self._activity.wait(_POLL_INTERVAL_SECONDS)
        return frames

    def prioritise_source(self, index: int) -> None:
        """Give a source the next turn, because its last frame was not used."""
        self._turn_times[index] = 0.0

    def end_source(self, index: int, error: Exception | None = None) -> None:
        """Disconnect a source. `raise_errors` raises its `error` later."""
        if error and self._errors.setdefault(index, error) is error and len(self.readers) > 1:
            log.warning("source %d has ended: %s", index, redact_text(error))
        self._open_indices.discard(index)
        self.readers[index].cancel()
        self._activity.set()

    def raise_errors(self) -> None:
        """Raise the error of the only source, or a `TokenCutError` that lists those of several."""
        errors = sorted(self._errors.items())
        if errors and len(self.readers) == 1:
            raise errors[0][1]
        if errors:
            reasons = (f"source {index}: {redact_text(error)}" for index, error in errors)
            raise TokenCutError("; ".join(reasons)) from errors[0][1]

    def close(self) -> None:
        """End every source, and wait briefly for their threads."""
        close_time = time.monotonic()
        for index in range(len(self.readers)):
            self.end_source(index)
        for reader in self.readers:
            reader.join_threads(close_time)

    def _take_frame(self, index: int, keeps_retrying: bool) -> CapturedFrame | None:
        reader = self.readers[index]
        try:
            if received := reader.take_frame(keeps_retrying):
                self._turn_times[index] = time.monotonic()
                return self._load_frame(index, received)
            if reader.has_ended:
                self._loaders[index].raise_errors(reader.error_message)
                self.end_source(index)
        except Exception as error:  # the caller's generator may raise any type
            self.end_source(index, error)
        return None

    def _load_frame(self, index: int, received: ReceivedFrame) -> CapturedFrame | None:
        start = time.perf_counter()
        if loaded := self._loaders[index].load_frame(received.image, received.number):
            load_ms = 1e3 * (time.perf_counter() - start)
            frame, stamp, depth = loaded
            return CapturedFrame(
                index, frame, received.number, received.time, load_ms, stamp, depth
            )
        self.readers[index].resume_reading()
        self._activity.set()  # the next image of an iterable may be ready
        return None


def _open_feeds(
    sources: Sequence[CaptureSource], options: FeedOptions
) -> list[Feed | Iterable[object]]:
    """Open each named source. If there are USB cameras, the camera mode applies to them only."""
    resolved = [
        resolve_source(source) if isinstance(source, str | os.PathLike | int | Integral) else source
        for source in sources
    ]
    kinds = [source.kind for source in resolved if isinstance(source, Source)]
    other_options = replace(options, camera=CameraMode()) if SourceKind.CAMERA in kinds else options
    return [
        open_feed(source, options if source.kind is SourceKind.CAMERA else other_options)
        if isinstance(source, Source)
        else source
        for source in resolved
    ]
