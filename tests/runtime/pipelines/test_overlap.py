import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt.runtime.pipelines import overlap
from tokencut_rt.runtime.settings import Settings


@given(st.lists(st.integers(0, 3), max_size=30), st.integers(0, 3))
def test_map_keeps_order_and_bounds_its_lookahead(delays, worker_count):
    requested = []

    def iter_items():
        for item in enumerate(delays):
            requested.append(item)
            yield item

    def run_item(item):
        time.sleep(item[1] / 1e4)
        return item[0]

    results = overlap.map_in_order(
        run_item, iter_items(), worker_count, None, lambda item: not item[1]
    )
    for index, result in zip(range(len(delays)), results, strict=True):
        assert result == index
        assert len(requested) <= index + 1 + 2 * worker_count


def test_map_uses_every_worker_for_slow_items():
    barrier = threading.Barrier(4, timeout=60)
    assert len(list(overlap.map_in_order(lambda _: barrier.wait(), range(8), 4))) == 8


def test_closed_map_ends_its_threads_but_not_the_callers_generator():
    items, thread_count = (number for number in range(100)), threading.active_count()
    results = overlap.map_in_order(str, items, 2)
    assert next(results) == "0"
    results.close()
    assert (threading.active_count(), next(items) < 10) == (thread_count, True)


def test_read_ahead_yields_items_before_an_error():
    def iter_names():
        yield from (threading.current_thread().name for _ in range(2))
        raise OSError("truncated")

    names = []
    with pytest.raises(OSError, match="truncated"):
        names.extend(overlap.read_ahead(iter_names()))
    assert names == ["tokencut-worker_0"] * 2


@pytest.mark.parametrize(
    ("threads", "has_gpu", "expected"),
    [(1, True, 0), (3, True, 2), (3, False, 0), (8, False, 8)],
)
def test_workers_stay_within_threads(monkeypatch, threads, has_gpu, expected):
    monkeypatch.setattr(overlap, "get_cpu_count", lambda: 8)
    pipeline = SimpleNamespace(
        settings=Settings(threads=threads), engine=SimpleNamespace(gpu=has_gpu)
    )
    assert overlap.count_workers(pipeline) == expected
