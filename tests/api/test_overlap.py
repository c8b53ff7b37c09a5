"""The stages of consecutive frames overlap, with the results and the latency of serial execution."""

import threading
import time
from dataclasses import replace
from itertools import islice

import pytest
from PIL import Image

from tests.support.footage import render_frame, write_video
from tokencut_rt.io.sources.feeds import Feed

FRAMES = [render_frame(4 * index)[0] for index in range(3)] * 4


def iter_reused_buffer():
    buffer = FRAMES[0].copy()
    for frame in FRAMES:
        buffer[:] = frame
        yield buffer


def write_directory(directory):
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


CALLS = {
    "map of arrays": lambda cut, _: cut.map(iter_reused_buffer()),
    "map of files": lambda cut, directory: cut.map(write_directory(directory)),
    "following in a directory": lambda cut, path: cut.video(write_directory(path), point=(56, 80)),
    "following in arrays": lambda cut, _: cut.video(iter_reused_buffer(), point=(56, 80)),
    "cut of a file": lambda cut, path: cut.video(write_video(path / "a.mp4", FRAMES[:3]), window=2),
    "stream": lambda cut, _: cut.stream(FRAMES),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_match_those_of_one_thread(small_cut, replayed_engine, monkeypatch, tmp_path, name):
    def run_call():
        results = CALLS[name](small_cut, tmp_path)
        return [(r.mask.tobytes(), r.confidence.tolist(), r.label_values) for r in results]

    actual = run_call()  # records the outputs, since the engine may start threads of its own
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tokencut")]
    with monkeypatch.context() as patch:
        segmenter = small_cut.pipeline.segmenter.with_settings(
            replace(small_cut.settings, threads=1)
        )
        patch.setattr(small_cut.pipeline, "segmenter", segmenter)
        patch.setattr(small_cut, "settings", segmenter.settings)
        patch.setattr(threading.Thread, "start", None)
        assert run_call() == actual


@pytest.mark.parametrize("name", ["map of arrays", "following in a directory", "stream"])
def test_engine_runs_while_the_caller_handles_a_result(small_cut, replayed_engine, tmp_path, name):
    is_handling, overlaps = False, []
    list(small_cut.map(FRAMES[:3]))
    replayed_engine.on_run = lambda: time.sleep(0.02) or overlaps.append(is_handling)
    for _ in CALLS[name](small_cut, tmp_path):
        is_handling = True
        time.sleep(0.04)
        is_handling = False
    assert any(overlaps)


def test_stream_does_not_overlap_an_engine_that_uses_the_cpu(
    small_cut, replayed_engine, monkeypatch
):
    monkeypatch.setattr("tokencut_rt.api.stream_scheduler.thread_time", time.monotonic)
    list(small_cut.stream(FRAMES))
    assert set(replayed_engine.thread_names) == {threading.current_thread().name}


def test_stream_applies_roi_and_prompts_to_a_frame_that_ran_ahead(small_cut, replayed_engine):
    follow = small_cut.follower()
    stream = follow.stream(FRAMES * 2)
    next(result for result in stream if "tokencut-inference" in replayed_engine.thread_names)
    follow.set_roi((0, 0, 150, 160))
    assert next(stream).geometry.crop == (0, 0, 150, 160)
    follow.choose(box=(120, 130, 140, 150))
    assert "following" not in next(stream).timings
    assert "following" in next(stream).timings


def test_stream_discards_a_frame_that_ran_ahead_if_the_caller_pauses(small_cut, replayed_engine):
    sent = []

    def send_frames(connection):
        while not connection.cancelled.wait(0.002):
            yield FRAMES[0]
            sent.append(None)

    follow = small_cut.follower()
    with follow.stream(Feed("camera", send_frames)) as stream:
        list(islice(stream, 6))
        assert "tokencut-inference" in replayed_engine.thread_names
        time.sleep(0.5)
        newest_number = len(sent) - 1
        assert next(stream).frame_number >= newest_number
