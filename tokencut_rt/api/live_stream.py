"""`LiveStream`, the iterator that `stream`, `stream_many` and `stream_async` return."""

import threading
import weakref
from collections.abc import Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from tokencut_rt.api.stream_scheduler import StreamScheduler
from tokencut_rt.runtime.pipelines.overlap import BackgroundThread
from tokencut_rt.runtime.structures.video_result import LiveDetections

if TYPE_CHECKING:
    from tokencut_rt.api.stream_session import Follow


class LiveStream(Generator[LiveDetections, None, None]):
    """The results of one or more live sources, for a `for` loop or an `async for` loop.

    Any thread or task may close it at any time, and a loop that is waiting for a result then ends.
    It also closes at its end, on an error, when the waiting task is cancelled, on leaving a `with`
    or `async with` block, and when the last reference to it is dropped.

    Attributes:
        followers: Each source's `Follow`, whose `choose`, `clear` and `set_roi` any thread may call.

    Example:
        ```python
        with cut.stream_many([0, "rtsp://camera/stream"]) as stream:
            threading.Timer(60, stream.close).start()
            for found in stream:
                print(found.source_index, found.ids, found.xyxy)
        ```
    """

    def __init__(self, scheduler: StreamScheduler, followers: Sequence["Follow"]) -> None:
        self.followers = followers
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._async_thread = BackgroundThread("tokencut-async")
        weakref.finalize(self, _close_stream, scheduler, self._async_thread)

    def send(self, value: None) -> LiveDetections:
        """Wait for the next result, as `next(stream)` does."""
        result = None
        try:
            with self._lock:
                result = self._scheduler.get_next_result()
        finally:
            if result is None:
                self.close()
        if result is None:
            raise StopIteration
        return result

    def throw(self, error: type[BaseException] | BaseException, *details: object) -> NoReturn:
        """Close the stream and raise `error`, as a generator does."""
        self.close()
        raise error

    def close(self) -> None:
        """Disconnect the sources, and wait for their threads and processes to end."""
        _close_stream(self._scheduler, self._async_thread)

    def __enter__(self) -> "LiveStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> "LiveStream":
        return self

    async def __anext__(self) -> LiveDetections:
        import asyncio

        try:
            result = await asyncio.wrap_future(self._async_thread.submit(partial(next, self, None)))
        except (asyncio.CancelledError, Exception):
            await self.aclose()
            raise
        if result is None:
            await self.aclose()
            raise StopAsyncIteration
        return result

    async def aclose(self) -> None:
        """Close the stream without blocking the event loop."""
        import asyncio

        thread = BackgroundThread("tokencut-close")
        try:
            await asyncio.shield(asyncio.wrap_future(thread.submit(self.close)))
        finally:
            thread.close()

    async def __aenter__(self) -> "LiveStream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _close_stream(scheduler: StreamScheduler, async_thread: BackgroundThread) -> None:
    scheduler.close()
    async_thread.close()
