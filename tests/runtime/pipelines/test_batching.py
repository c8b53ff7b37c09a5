from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt import TokenCutError
from tokencut_rt.runtime.pipelines import batching
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry


def create_job(width):
    frame = Frame(np.zeros((16, width, 3), np.uint8))
    return ImageJob(frame, Geometry.from_source_size(frame.size_hw, "native", 16), Stopwatch())


def create_echo_pipeline(lookahead, max_batch_size):
    """Create a pipeline that returns each job as its result, and records its batches."""
    pipeline = SimpleNamespace(lookahead=lookahead, max_pending_batches=2, batches=[])
    pipeline.settings = Settings()
    pipeline.get_max_batch_size = lambda job: max_batch_size
    pipeline.submit_batch = lambda jobs: pipeline.batches.append(jobs) or (lambda: jobs)
    return pipeline


@given(st.lists(st.integers(0, 60), max_size=60), st.integers(1, 12), st.integers(1, 5))
def test_results_keep_input_order_and_jobs_submit_within_lookahead(
    widths, lookahead, max_batch_size
):
    jobs = [create_job(width) if width else TokenCutError("unreadable") for width in widths]
    pipeline = create_echo_pipeline(lookahead, max_batch_size)

    def iter_checked_jobs():
        for index, job in enumerate(jobs):
            submitted = {id(other) for batch in pipeline.batches for other in batch}
            due = jobs[: max(0, index + 1 - lookahead)]
            assert all(id(other) in submitted for other in due if isinstance(other, ImageJob))
            yield job

    assert list(map(id, batching.run_in_order(pipeline, iter_checked_jobs()))) == list(
        map(id, jobs)
    )
    for batch in pipeline.batches:
        assert len(batch) <= max_batch_size
        assert len({job.geometry.grid_hw for job in batch}) == 1


def test_queued_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(batching, "MAX_QUEUED_BYTES", 2 * create_job(16).frame.pixels.nbytes)
    pipeline = create_echo_pipeline(256, 16)
    list(batching.run_in_order(pipeline, [create_job(16) for _ in range(7)]))
    assert list(map(len, pipeline.batches)) == [3, 3, 1]


def test_results_before_generator_error_are_yielded():
    def iter_failing_jobs():
        yield from (create_job(16), create_job(40))
        raise OSError("camera disconnected")

    results = batching.run_in_order(create_echo_pipeline(256, 16), iter_failing_jobs())
    assert [next(results).frame.size_hw[1] for _ in range(2)] == [16, 40]
    with pytest.raises(OSError, match="camera disconnected"):
        next(results)
