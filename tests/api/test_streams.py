"""Several sources, asyncio, and closing a stream."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count, cycle, islice, repeat
from pathlib import Path

import numpy as np
import pytest

from tests.support.footage import RtspCamera, find_free_port, render_frame, write_video
from tests.support.samples import load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.sources import capture
from tokencut_rt.io.sources.connection import Timeouts

pytestmark = pytest.mark.usefixtures("replayed_engine")

FRAMES = [render_frame(4 * index)[0] for index in range(3)]
PHOTOS = [load_photo("coffee", (120, 224))] * 3


def list_resources():
    """Return this process's threads that the package named, file descriptors and child processes."""
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("tokencut")}
    files = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    children = {
        status.parent.name
        for status in Path("/proc").glob("[0-9]*/status")
        if f"PPid:\t{os.getpid()}\n" in read_if_present(status)
    }
    return threads | files | children


def read_if_present(path):
    try:
        return path.read_text()
    except OSError:
        return ""


@contextmanager
def assert_no_leak():
    before = list_resources()
    yield
    assert list_resources() <= before


@pytest.fixture
def cameras(tmp_path):
    """Two RTSP servers that are publishing."""
    pytest.importorskip("av")
    started = []
    try:
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
            started.append(RtspCamera(tmp_path / name))
            started[-1].start()
        yield started
    finally:
        for camera in started:
            camera.kill()


@pytest.fixture
def silent_url():
    """The URL of a server that accepts a connection and never responds, and its socket."""
    pytest.importorskip("av")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"rtsp://127.0.0.1:{listener.getsockname()[1]}/camera", listener


@pytest.fixture
def slow_clip(tmp_path):
    """A clip whose second frame comes after ten minutes."""
    return write_video(tmp_path / "slow.mkv", FRAMES[:2], [0, 600_000])


def describe_result(result):
    return result.frame_number, result.ids.tolist(), result.mask.tobytes()


def test_sources_alternate_with_separate_trackers(small_cut):
    sources = [FRAMES, PHOTOS, FRAMES[::-1]]
    results = list(small_cut.stream_many(sources))
    assert [result.source_index for result in results] == [0, 1, 2] * 3
    for index, source in enumerate(sources):
        expected = list(map(describe_result, small_cut.stream(source)))
        assert list(map(describe_result, results[index::3])) == expected
    assert results[1].to_dict()["source_index"] == 1


def test_blocked_and_failed_iterables_do_not_delay_others(small_cut, caplog):
    release = threading.Event()

    def iter_blocked():
        release.wait(60)
        yield FRAMES[0]

    def iter_failing():
        yield FRAMES[0]
        raise OSError("unplugged")

    with assert_no_leak():
        stream = small_cut.stream_many([iter_blocked(), iter_failing(), iter(FRAMES * 2)])
        assert Counter(result.source_index for result in islice(stream, 7)) == {1: 1, 2: 6}
        release.set()
        assert next(stream).source_index == 0
        with pytest.raises(TokenCutError, match="source 1: unplugged"):
            next(stream)
    assert "source 1 has ended: unplugged" in caplog.text


def test_invalid_prompt_ends_only_its_source(small_cut):
    results = []
    with pytest.raises(TokenCutError, match=r"source 0: .*no pixel"):
        results.extend(small_cut.stream_many([PHOTOS, FRAMES], point=(60, 120)))
    assert [result.source_index for result in results] == [1, 1, 1]


def test_reused_buffer_is_not_overwritten_before_next_request(small_cut):
    def iter_reused_buffer():
        buffer = FRAMES[0].copy()
        for frame in FRAMES * 2:
            buffer[:] = frame
            yield buffer

    for result in small_cut.stream_many([iter_reused_buffer(), iter_reused_buffer()]):
        time.sleep(0.01)
        np.testing.assert_array_equal(result.image, FRAMES[result.frame_number % 3])


def test_followers_control_one_source_each(small_cut):
    stream = small_cut.stream_many([FRAMES, FRAMES])
    stream.followers[1].set_roi((0, 0, 60, 160))
    first, second = islice(stream, 2)
    assert (first.geometry.crop, second.geometry.crop) == (None, (0, 0, 60, 160))


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ("rtsp://me:hunter2@camera", {}, "sources must be a list .* got str$"),
        ([], {}, "at least one source"),
        (FRAMES, {}, r"sources\[0\] must be"),
        ([FRAMES, "missing.mp4"], {}, "no such file"),
        ([FRAMES], {"fps": 3}, "no setting 'fps'"),
    ],
)
def test_invalid_arguments_are_rejected_by_the_call(small_cut, sources, options, cause):
    with pytest.raises(TokenCutError, match=cause):
        small_cut.stream_many(sources, **options)


def test_absent_camera_is_retried_until_the_other_sources_end(small_cut, monkeypatch, caplog):
    pytest.importorskip("av")
    monkeypatch.setattr(capture.Capture.__init__, "__defaults__", (False, Timeouts(connect=0)))

    def iter_until_warning():
        while "is unavailable" not in caplog.text:
            yield FRAMES[0]

    sources = [iter_until_warning(), f"rtsp://127.0.0.1:{find_free_port()}/camera"]
    with assert_no_leak(), pytest.raises(TokenCutError, match=r"source 1: .*refused"):
        list(small_cut.stream_many(sources))


@pytest.mark.slow
def test_rtsp_camera_that_stalls_or_dies_does_not_delay_the_other(small_cut, cameras, caplog):
    def wait_for_results(index, result_count):
        assert list(islice((r for r in stream if r.source_index == index), result_count))

    with assert_no_leak(), small_cut.stream_many([c.url for c in cameras]) as stream:
        wait_for_results(0, 2)
        wait_for_results(1, 2)
        cameras[0].process.send_signal(signal.SIGSTOP)
        wait_for_results(1, 10)
        assert "reconnecting" not in caplog.text  # so the stall had not timed out
        cameras[0].kill()
        wait_for_results(1, 10)
        cameras[0].start((192, 320))
        assert next(r for r in stream if r.size_wh == (320, 192)).source_index == 0
        cameras[0].kill()
        cameras[1].process.send_signal(signal.SIGSTOP)  # closing must interrupt this read
    assert "s3cret" not in caplog.text


def test_close_from_another_thread_ends_waiting_loop(small_cut, slow_clip):
    with assert_no_leak():
        stream = small_cut.stream(slow_clip)
        next(stream)
        (closer := threading.Timer(0.1, stream.close)).start()
        assert list(stream) == []
        closer.join()


def test_close_interrupts_connection_to_silent_server(small_cut, silent_url):
    url, listener = silent_url
    received = []

    def close_when_connected():
        with closing(listener.accept()[0]) as connection:
            stream.close()
            connection.settimeout(0)
            received.extend(iter(lambda: connection.recv(4096), b""))  # raises unless disconnected
            received.append("end")

    with assert_no_leak():
        stream = small_cut.stream(url)
        (closer := threading.Thread(target=close_when_connected)).start()
        assert list(stream) == []
        closer.join()
    assert received[-1] == "end"


def test_close_during_inference_discards_its_result(small_cut, replayed_engine):
    stream = small_cut.stream(repeat(FRAMES[0]))
    replayed_engine.on_run = stream.close
    assert list(stream) == []


def test_leaving_the_loop_closes_the_sources(small_cut, slow_clip):
    with assert_no_leak():
        for index, _ in enumerate(small_cut.stream_many([slow_clip, cycle(FRAMES)])):
            if index == 8:
                break


def test_stream_async_matches_stream_without_blocking_the_loop(small_cut, replayed_engine):
    async def collect_results():
        loop = asyncio.get_running_loop()
        # This deadlocks if the engine runs on the event loop's thread.
        replayed_engine.on_run = lambda: asyncio.run_coroutine_threadsafe(
            asyncio.sleep(0), loop
        ).result(60)
        return [describe_result(result) async for result in small_cut.stream_async(iter(FRAMES))]

    expected = list(map(describe_result, small_cut.stream(FRAMES)))
    with assert_no_leak():
        assert asyncio.run(collect_results()) == expected


@pytest.mark.parametrize("action", ["cancel", "aclose", "close"])
def test_waiting_task_can_be_cancelled_or_closed(small_cut, slow_clip, action):
    async def interrupt_task():
        with assert_no_leak():
            stream = small_cut.stream_async(slow_clip)
            await anext(stream)
            task = asyncio.ensure_future(anext(stream, "ended"))
            await asyncio.sleep(0.05)
            if action == "aclose":
                await stream.aclose()
            else:
                (task.cancel if action == "cancel" else stream.close)()
            await asyncio.wait([task], timeout=60)
        assert task.cancelled() if action == "cancel" else task.result() == "ended"

    asyncio.run(interrupt_task())


def test_stream_async_raises_the_error_of_its_source(small_cut):
    async def collect_results(source):
        return [result async for result in small_cut.stream_async(source)]

    with pytest.raises(ZeroDivisionError):
        asyncio.run(collect_results(FRAMES[1 // index] for index in count(1, -1)))
    with pytest.raises(SettingsError, match="no such file"):
        asyncio.run(collect_results("missing.mp4"))
