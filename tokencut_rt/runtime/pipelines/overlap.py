"""Worker threads that overlap the stages of consecutive images, without changing their order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat, takewhile
from queue import SimpleQueue
from typing import TypeVar

from tokencut_rt.host import get_cpu_count
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WORKERS = 32
_READ_AHEAD_COUNT = 4  # absorbs the longer decoding time of a key frame
_JOIN_TIMEOUT_SECONDS = 2.0  # a longer task, such as an engine build, ends on its own


def has_spare_threads(pipeline: Pipeline) -> bool:
    """Return whether `threads` allows every CPU, so that no number of workers can exceed it."""
    threads = pipeline.settings.threads
    return threads is None or threads >= max(2, get_cpu_count())


def count_workers(pipeline: Pipeline) -> int:
    """Return how many threads may compute beside the calling thread and the engine.

    A CPU engine uses all of `threads` itself. A thread that waits for a GPU is not counted.
    """
    threads = pipeline.settings.thread_count
    if has_spare_threads(pipeline):
        return min(_MAX_WORKERS, max(2, threads))
    return min(_MAX_WORKERS, threads - 1) if pipeline.engine.gpu else 0


def map_in_order(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    max_queued: int | None = None,
    runs_inline: Callable[[Item], bool] = lambda item: False,
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, computed ahead on `worker_count` threads.

    `items` is iterated on the calling thread. If that raises, the earlier results come first.
    The queue grows only while results are late, up to `max_queued` or two for each worker.
    """
    if not worker_count:
        yield from map(function, items)
        return
    queued: deque[Future[Result]] = deque()
    queue_length, errors = 1, list[Exception]()
    pool = ThreadPoolExecutor(worker_count, thread_name_prefix="tokencut-worker")
    try:
        for item in defer_error(items, errors):
            if runs_inline(item):
                while queued:
                    yield queued.popleft().result()
                yield function(item)
                continue
            queued.append(pool.submit(function, item))
            if len(queued) <= queue_length:
                continue
            if not queued[0].done() and queue_length < (max_queued or 2 * worker_count):
                queue_length += 1
            else:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if errors:
        raise errors.pop()


def read_ahead(items: Generator[Item, None, None]) -> Iterator[Item]:
    """Yield `items`, which are computed on one worker thread."""
    batches = map_in_order(lambda _: list(islice(items, 1)), repeat(None), 1, _READ_AHEAD_COUNT)
    with closing(items), closing(batches):
        yield from chain.from_iterable(takewhile(bool, batches))


def defer_error(items: Iterable[Item], errors: list[Exception]) -> Iterator[Item]:
    """Yield `items`. If that raises, append the error to `errors` and stop."""
    try:
        for item in items:  # noqa: UP028 (`yield from` would close the caller's generator)
            yield item
    except Exception as error:  # the caller's generator may raise any type
        errors.append(error)


def create_engine_job(pipeline: Pipeline, job: ImageJob) -> ImageJob:
    """Return a job for the engine only, resized unless a GPU does that. It starts a new lap."""
    job.stopwatch.restart_lap()
    return job if pipeline.engine.gpu else replace(job, guide=None).resize_frames()


def run_engine_ahead(
    pipeline: Pipeline, items: Iterable[Item], get_job: Callable[[Item], ImageJob]
) -> Iterator[tuple[Item, EngineOutputs]]:
    """Yield each item with its job's engine outputs, while the engine runs on the next ones."""

    def run_engine(item: Item) -> tuple[Item, EngineOutputs]:
        return item, pipeline.run_engine(create_engine_job(pipeline, get_job(item)))

    return map_in_order(run_engine, items, min(1, count_workers(pipeline)))


class BackgroundThread:
    """Runs tasks in order on one thread, which starts with the first task.

    Unlike an executor's, the thread is a daemon, so a task that waits for a camera cannot block the
    interpreter's exit.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_tasks, name=name, daemon=True)
        self._lock = threading.RLock()  # a signal handler may call `close`
        self._is_closed = False

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        """Queue a call of `function`. After `close`, it runs on the calling thread instead."""
        future: Future[Result] = Future()
        with self._lock:
            if not self._is_closed:
                self._tasks.put(partial(_complete_future, future, function))
                if self._thread.ident is None:
                    self._thread.start()
                return future
        _complete_future(future, function)
        return future

    def close(self) -> None:
        """End the thread after the queued tasks, and wait briefly for that. Any thread may call it."""
        with self._lock:
            self._is_closed = True
            self._tasks.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it may refer to the object whose collection closes this thread


def _complete_future(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
