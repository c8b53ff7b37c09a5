"""The readers of one live source each, which a `Capture` polls."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.redaction import redact_text
from tokencut_rt.io.sources.connection import Connection, Timeouts
from tokencut_rt.io.sources.feeds import Feed, ImageGenerator

log = logging.getLogger(__name__)

# A read that cannot be interrupted, as from a USB camera that hangs, ends later on its daemon thread.
_CLOSE_TIMEOUT_SECONDS = 2.0
_ITERABLE_CLOSE_TIMEOUT_SECONDS = 0.5


class ReceivedFrame(NamedTuple):
    image: object
    number: int
    time: float


class IterableReader:
    """Reads every image of an iterable on the polling thread. It has `FeedReader`'s interface."""

    name = error_message = None
    is_live = has_ended = False

    def __init__(self, images: Iterable[object], allows_prefetch: bool) -> None:
        self.allows_prefetch = allows_prefetch
        self.frame_count = 0
        self._images = iter(images)

    def take_frame(self, keeps_retrying: bool) -> ReceivedFrame | None:
        for image in islice(self._images, 1):
            self.frame_count += 1
            return ReceivedFrame(image, self.frame_count - 1, time.monotonic())
        self.has_ended = True
        return None

    def has_frame_after(self, number: int) -> bool:
        return False

    def resume_reading(self) -> None:
        pass

    def cancel(self) -> None:
        self._images = iter(())

    def join_threads(self, close_time: float) -> None:
        pass


class FeedReader:
    """Keeps a feed connected, stores its newest frame, and sets `activity` on every change.

    Each connection has a separate thread, so that a hung connection can be abandoned.

    Attributes:
        name: The display name, with credentials redacted, or None for an iterable.
        allows_prefetch: Whether another thread may take a frame before the last one is finished.
        has_ended: Whether a finite feed has ended, and its last frame was taken.
        error_message: The error that ended a finite feed early.
    """

    allows_prefetch = True

    def __init__(self, feed: Feed, timeouts: Timeouts, activity: threading.Event) -> None:
        self.name, self._is_unbounded = feed.name, feed.is_live
        self.frame_count = 0
        self.has_ended = False
        self.error_message: str | None = None
        self._connect: Callable[[Connection], ImageGenerator] | None = feed.connect
        self._timeouts, self._activity = timeouts, activity
        self._lock = threading.RLock()  # a signal handler may close the stream
        self._latest: ReceivedFrame | None = None
        self._connection = Connection(timeouts)
        self._threads: list[threading.Thread] = []
        self._start_time = self._backoff = 0.0
        self._logged_reason: str | None = None
        self._iterable_error: Exception | None = None

    @property
    def is_live(self) -> bool:
        """Whether the source is unbounded. For a URL, this is valid after the first frame."""
        return self._is_unbounded and not self._connection.is_finite

    def take_frame(self, keeps_retrying: bool) -> ReceivedFrame | None:
        """Return the newest frame if it was not taken yet. Never block, but reconnect if required.

        A feed that sends no frame within the connect timeout raises, unless `keeps_retrying`.
        """
        with self._lock:
            received, self._latest, connection = self._latest, None, self._connection
            if received or not self._connect:
                return received
            if not self._threads:
                self._start_time = time.monotonic()
                self._start_connection()
            elif connection.has_ended and connection.is_finite:
                self.has_ended, self.error_message = True, connection.error_message
                if self._iterable_error:
                    raise self._iterable_error
            elif connection.has_ended:
                self._restart_connection(
                    connection.error_message or "the stream ended", keeps_retrying
                )
            elif reason := connection.get_timeout_reason():
                connection.cancel()
                self._restart_connection(reason, keeps_retrying)
            return None

    def has_frame_after(self, number: int) -> bool:
        return self.frame_count > number + 1

    def resume_reading(self) -> None:
        """Report that the last frame is finished, which a recording or an iterable waits for."""
        self._connection.resumed.set()

    def cancel(self) -> None:
        with self._lock:
            self._connect = self._latest = None  # they hold the file and the decoder
            self._connection.cancel()

    def join_threads(self, close_time: float) -> None:
        timeout = _CLOSE_TIMEOUT_SECONDS if self.name else _ITERABLE_CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, close_time + timeout - time.monotonic()))

    def _restart_connection(self, reason: str, keeps_retrying: bool) -> None:
        connection, timeouts = self._connection, self._timeouts
        backoff = 0.0 if connection.frame_count else 2 * self._backoff
        self._backoff = min(max(backoff, timeouts.min_backoff), timeouts.max_backoff)
        elapsed = time.monotonic() - self._start_time
        if not self.frame_count and connection.is_misconfigured:
            raise SettingsError(f"{self.name}: {reason}")
        if not self.frame_count and elapsed < timeouts.connect:
            self._backoff = min(self._backoff, timeouts.connect - elapsed)
        elif not (self.frame_count or keeps_retrying):
            raise TokenCutError(f"{self.name} sent no frame within {int(elapsed)} s: {reason}")
        elif connection.frame_count or reason != self._logged_reason:
            state = "disconnected" if self.frame_count else "is unavailable"
            log.warning("%s %s (%s); reconnecting", self.name, state, reason)
            self._logged_reason = reason
        self._start_connection()

    def _start_connection(self) -> None:
        self._connection = Connection(self._timeouts, self._backoff)
        arguments = self._connect, self._connection, self._backoff
        thread = threading.Thread(
            target=self._run_connection, args=arguments, name="tokencut-capture", daemon=True
        )
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _run_connection(
        self,
        connect: Callable[[Connection], ImageGenerator],
        connection: Connection,
        backoff: float,
    ) -> None:
        try:
            if not connection.cancelled.wait(backoff):
                self._receive_frames(connect(connection), connection)
        except Exception as error:  # if uncaught, it would be printed with the unredacted URL
            is_redacted = isinstance(error, TokenCutError)
            connection.error_message = str(error) if is_redacted else redact_text(error)
            connection.is_misconfigured = isinstance(error, SettingsError)
            self._iterable_error = None if self.name else error
        with self._lock:
            connection.has_ended = True
        self._activity.set()

    def _receive_frames(self, images: ImageGenerator, connection: Connection) -> None:
        with closing(images):
            for image in images:
                with self._lock:
                    if connection.cancelled.is_set():
                        return
                    connection.record_frame()
                    self._latest = ReceivedFrame(image, self.frame_count, time.monotonic())
                    self.frame_count += 1
                self._activity.set()
