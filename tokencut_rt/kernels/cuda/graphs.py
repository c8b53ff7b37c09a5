"""Capture and timing of CUDA graphs."""

from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from cupy import cuda

Stream: TypeAlias = "cuda.Stream"
Enqueue = Callable[[], None]
GraphT = TypeVar("GraphT")


def capture_graph(enqueue: Enqueue, stream: Stream) -> Enqueue:
    """Record `enqueue` as a CUDA graph, and return a function that replays it on `stream`."""
    graph = record_graph(stream.begin_capture, enqueue, stream.end_capture)
    return lambda: graph.launch(stream)


def record_graph(begin: Enqueue, enqueue: Enqueue, end: Callable[[], GraphT]) -> GraphT:
    """Call `begin`, `enqueue` and, even after an error, `end`: an open capture blocks its stream."""
    begin()
    try:
        enqueue()
    except BaseException:
        with suppress(RuntimeError):
            end()
        raise
    return end()


def time_on_stream(cupy: ModuleType, enqueue: Enqueue, run_count: int = 3) -> float:
    """Return the minimum milliseconds that the current stream spends on `enqueue`, after a warm-up."""
    stream = cupy.cuda.get_current_stream()
    events = [cupy.cuda.Event() for _ in range(run_count + 1)]
    for event in events:
        enqueue()
        event.record(stream)
    stream.synchronize()
    return float(min(map(cupy.cuda.get_elapsed_time, events, events[1:])))
