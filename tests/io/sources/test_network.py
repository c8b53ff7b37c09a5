import io
import json
import socket
import threading
import time
import traceback
from base64 import b64encode
from contextlib import closing, contextmanager
from itertools import islice, pairwise

import numpy as np
import pytest
from PIL import Image

from tests.io.sources.helpers import open_capture
from tests.support.footage import RtspCamera, render_frame, serve_http, wait_until, write_video
from tests.support.samples import call_cli
from tokencut_rt import TokenCutError
from tokencut_rt.io.sources.connection import Timeouts
from tokencut_rt.io.sources.recordings import read_recording

pytest.importorskip("av")

FRAME = render_frame(0)[0]
Image.fromarray(FRAME).save(_buffer := io.BytesIO(), "JPEG", quality=95)
JPEG = _buffer.getvalue()


@pytest.fixture
def camera(tmp_path):
    yield (camera := RtspCamera(tmp_path))
    camera.kill()


def capture_frames(source, count, **timeouts):
    with closing(open_capture(source, timeouts=Timeouts(**timeouts))) as capture:
        return list(islice(capture, count))


def get_traceback(source, **timeouts):
    """Return the full traceback of the error that capturing from `source` raises."""
    with pytest.raises(TokenCutError) as caught:
        capture_frames(source, 1, **timeouts)
    return "".join(traceback.format_exception(caught.value))


def create_mjpeg_handler(iter_jpegs, with_length=True):
    """Create an MJPEG request handler. `iter_jpegs()` yields the frames of one connection."""

    def handle_request(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        handler.end_headers()
        for jpeg in iter_jpegs():
            length = b"Content-Length: %d\r\n" % len(jpeg) if with_length else b""
            handler.wfile.write(
                b"--frame\r\nContent-Type: image/jpeg\r\n%s\r\n%s\r\n" % (length, jpeg)
            )

    return handle_request


def iter_with_delay(seconds, jpegs):
    for jpeg in jpegs:
        yield jpeg
        time.sleep(seconds)


@contextmanager
def serve_file(data, length=None):
    """Serve `data` with basic authentication and without range requests, and yield its URL."""

    def handle_request(handler):
        if handler.headers["Authorization"] != "Basic " + b64encode(b"me:p@ss").decode():
            handler.send_response(401)
            handler.send_header("WWW-Authenticate", 'Basic realm="files"')
            handler.send_header("Content-Length", "0")
            handler.end_headers()
            return
        handler.send_response(200)
        handler.send_header("Content-Length", str(length or len(data)))
        handler.end_headers()
        handler.wfile.write(data)

    with serve_http(handle_request) as url:
        yield url.replace("//", "//me:p%40ss@")


def test_rtsp_reconnects_after_restart_with_new_resolution(camera, caplog):
    camera.start()
    with closing(open_capture(camera.url)) as capture:
        frames = iter(capture)
        before = list(islice(frames, 3))
        camera.kill()
        camera.start((192, 320))
        after = list(islice(frames, 4))
    assert (before[-1].frame.size_hw, after[-1].frame.size_hw) == ((160, 224), (192, 320))
    assert all(a.frame_number < b.frame_number for a, b in pairwise(before + after))
    assert "reconnecting" in caplog.text
    assert "s3cret" not in caplog.text + capture.name


def test_rtsp_falls_back_to_udp(camera):
    camera.start(transport="udp")
    assert capture_frames(camera.url, 3)[-1].frame.size_hw == (160, 224)


@pytest.mark.slow
def test_late_key_frame_is_awaited_while_data_arrives(camera):
    camera.key_frames.clear()
    camera.start()
    assert "no key frame" in get_traceback(camera.url, connect=0, key_frame=1.5)
    threading.Timer(3.5, camera.key_frames.set).start()
    (captured,) = capture_frames(camera.url, 1, connect=0, read=3)
    assert (
        min(
            np.abs(captured.frame.to_rgb() - np.int16(render_frame(n)[0])).mean() for n in range(20)
        )
        < 8
    )


def test_authentication_error_redacts_password(camera):
    camera.start()
    error = get_traceback(camera.url.replace("s3cret", "wr@ng"), connect=0)
    assert "401" in error
    assert "ng!pw" not in error


@pytest.mark.parametrize("with_length", [True, False])
def test_http_camera_skips_corrupt_frame(with_length, caplog):
    jpegs = [JPEG] * 3 + [JPEG[:100]] + [JPEG] * 500
    with serve_http(create_mjpeg_handler(lambda: iter_with_delay(0.02, jpegs), with_length)) as url:
        captured = capture_frames(f"{url}/video?psw=hunter2", 8)
    assert np.abs(captured[-1].frame.to_rgb() - np.int16(FRAME)).mean() < 3
    # Importing torchvision enables FFmpeg's logging.
    assert not [record for record in caplog.records if not record.name.startswith("libav")]


@pytest.mark.slow
def test_slow_camera_does_not_trigger_stall_timeout(caplog):
    with serve_http(create_mjpeg_handler(lambda: iter_with_delay(0.25, [JPEG] * 100))) as url:
        assert len(capture_frames(url, 13, connect=0, stall=0.1)) == 13
    assert not caplog.text


def test_first_frame_is_yielded_before_second_is_sent():
    received = threading.Event()

    def iter_jpegs():
        yield JPEG
        received.wait(60)

    with serve_http(create_mjpeg_handler(iter_jpegs)) as url:
        assert len(capture_frames(url, 1, connect=0)) == 1
        received.set()


def test_stalled_fast_camera_reconnects(caplog):
    done = threading.Event()

    def iter_jpegs():
        yield from iter_with_delay(0.01, [JPEG] * 12)
        done.wait(120)

    with (
        serve_http(create_mjpeg_handler(iter_jpegs)) as url,
        closing(open_capture(url, timeouts=Timeouts(stall=0.3, read=100))) as capture,
    ):
        assert any(captured.frame_number >= 12 for captured in capture)
        done.set()
    assert "stalled" in caplog.text
    wait_until(lambda: "tokencut-capture" not in (thread.name for thread in threading.enumerate()))


def test_unresponsive_source_times_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/video?loginpas=" + "hunter" + "2"
        error = get_traceback(url, connect=0, read=0.5)
    assert "no response" in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.ts", {})]
)
def test_http_file_is_finite(tmp_path, name, options):
    # Larger than FFmpeg's buffer.
    frames = [render_frame(index, (320, 448), noise=40)[0] for index in range(6)]
    with serve_file(write_video(tmp_path / name, frames, **options).read_bytes()) as url:
        captured = capture_frames(f"{url}/{name}", 100)
        decoded = list(read_recording(f"{url}/{name}?token=hunter2"))
    assert (captured[0].frame_number, captured[-1].frame_number) == (0, 5)
    assert captured[-1].arrival_time - captured[0].arrival_time >= 0.2
    assert [frame.source for frame in decoded] == [
        f"{url}/{name}?token=***".replace("me:p%40ss", "***")
    ] * 6


def test_snapshot_url_yields_one_result(small_cut):
    with serve_file(JPEG) as url:
        assert [result.frame_number for result in small_cut.stream(f"{url}/snapshot.jpg")] == [0]


@pytest.mark.slow
def test_cli_reads_camera_from_environment_and_redacts_password(camera, monkeypatch):
    camera.start()
    monkeypatch.setenv("DOOR", f"{camera.url}?psw=hunter2")
    process = call_cli("live", "env:DOOR", "--json", "--size", 128, "--max-frames", 2)
    sources = [json.loads(line)["source"] for line in process.stdout.splitlines()]
    assert sources == [f"rtsp://***@127.0.0.1:{camera.port}/camera?psw=***"] * 2
    assert (process.returncode, process.stderr) == (0, "")


def test_interrupted_download_raises(tmp_path):
    frames = [render_frame(index, noise=20)[0] for index in range(12)]
    data = write_video(tmp_path / "a.mkv", frames).read_bytes()
    with (
        serve_file(data[: len(data) // 2], len(data)) as url,
        pytest.raises(TokenCutError, match="truncated"),
    ):
        capture_frames(url, 100)


def test_read_recording_rejects_live_stream():
    with (
        serve_http(create_mjpeg_handler(lambda: iter_with_delay(0.02, [JPEG] * 100))) as url,
        pytest.raises(TokenCutError, match="live stream"),
    ):
        next(read_recording(url))
