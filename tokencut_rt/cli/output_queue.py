"""Writing of a command's output files on a worker thread, while the next images are processed."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import has_spare_threads

_MAX_QUEUED_WRITES = 4  # each holds a full-resolution image


class OutputQueue:
    """Runs writes in order. It writes on the calling thread if `threads` leaves no CPU for a worker.

    The first error cancels the later writes, and is raised by `submit` or on exit.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._is_threaded = has_spare_threads(pipeline)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="tokencut-output")
        self._queued: deque[Future[None]] = deque()
        self._has_failed = False

    def submit(self, write: Callable[[], None]) -> None:
        """Queue `write`, and wait if the queue is full."""
        if not self._is_threaded:
            write()
            return
        self._queued.append(self._executor.submit(self._run_write, write))
        while self._queued and (len(self._queued) > _MAX_QUEUED_WRITES or self._queued[0].done()):
            self._queued.popleft().result()

    def __enter__(self) -> "OutputQueue":
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown()
        for write in self._queued:
            write.result()

    def _run_write(self, write: Callable[[], None]) -> None:
        if not self._has_failed:
            self._has_failed = True  # unless `write` returns
            write()
            self._has_failed = False
