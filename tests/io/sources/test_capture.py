import threading
import time
from contextlib import closing
from itertools import islice, repeat

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.io.sources.helpers import open_capture
from tests.support.footage import render_frame, write_video
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.connection import Timeouts
from tokencut_rt.io.sources.feeds import Feed
from tokencut_rt.io.sources.usb import CameraMode

FRAME = render_frame(0)[0]
MJPG = cv2.VideoWriter_fourcc(*"MJPG")


@pytest.fixture
def usb_camera(monkeypatch):
    """Mock a USB camera that supports 1280 x 720 only in MJPG, and fails every third read."""

    class Camera:
        released = False

        def __init__(self, index):
            self.index = index
            self.read_count = 0
            self.mode = {
                cv2.CAP_PROP_FRAME_WIDTH: 640,
                cv2.CAP_PROP_FRAME_HEIGHT: 480,
                cv2.CAP_PROP_FPS: 10,
            }
            self.get = self.mode.get

        def isOpened(self):
            return self.index == 2

        def set(self, name, value):
            if name == cv2.CAP_PROP_FOURCC or self.get(cv2.CAP_PROP_FOURCC) == MJPG:
                self.mode[name] = value

        def read(self):
            time.sleep(0.01)
            self.read_count += 1
            size_wh = self.get(cv2.CAP_PROP_FRAME_WIDTH), self.get(cv2.CAP_PROP_FRAME_HEIGHT)
            bgr = np.full((*size_wh[::-1], 3), (60, 180, 30), np.uint8)
            return (True, bgr) if self.read_count % 3 else (False, None)

        def release(self):
            Camera.released = True

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    return Camera


def test_camera_applies_mode_and_skips_failed_reads(usb_camera, caplog):
    with closing(open_capture("2", camera=CameraMode((1280, 720), 30, "mjpg"))) as capture:
        frame = list(islice(capture, 6))[-1].frame
    assert (frame.size_hw, frame.to_rgb()[0, 0].tolist()) == ((720, 1280), [30, 180, 60])
    assert usb_camera.released
    assert not caplog.text


def test_unsupported_camera_mode_logs_warning(usb_camera, caplog):
    with closing(open_capture(2, camera=CameraMode((1280, 720), 30))) as capture:
        next(iter(capture))
    assert "got 640x480, requested 1280x720; got 10 fps, requested 30" in caplog.text


def test_absent_camera_raises_after_connect_timeout(usb_camera):
    with pytest.raises(TokenCutError, match=r"camera 3 sent no frame.*absent"):
        next(iter(open_capture(3, timeouts=Timeouts(connect=0.3))))


@pytest.mark.parametrize(
    "mode", [{"size_wh": (0, 1)}, {"size_wh": "hd"}, {"fps": -1}, {"fourcc": "motion"}]
)
def test_invalid_camera_mode_is_rejected(mode):
    with pytest.raises(SettingsError, match="camera_"):
        CameraMode(**mode)


def test_invalid_source_is_rejected_before_connecting(tmp_path):
    with pytest.raises(SettingsError, match="require a USB camera"):
        open_capture(tmp_path, camera=CameraMode(fps=30))
    with pytest.raises(SettingsError, match="no such file"):
        open_capture(tmp_path / "missing.mp4")
    with pytest.raises(SettingsError, match="scheme"):
        open_capture("rstp://")


def test_file_plays_in_real_time_after_first_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", [render_frame(index)[0] for index in range(20)])
    thread_count, captured = threading.active_count(), []
    with closing(open_capture(path)) as capture:
        for frame in capture:
            captured.append(frame)
            time.sleep(1 if frame.frame_number == 0 else 0.15)
    assert (captured[0].frame_number, captured[-1].frame_number) == (0, 19)
    assert len(captured) < 12
    assert captured[-1].arrival_time - captured[0].arrival_time > 1 + 19 / 25
    assert np.abs(captured[-1].frame.to_rgb() - np.int16(render_frame(19)[0])).mean() < 5
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize("as_directory", [True, False])
def test_unreadable_frame_is_skipped_and_reported(tmp_path, caplog, as_directory):
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for number, path in enumerate(paths):
        Image.new("L", (8, 8), number).save(path)
    paths[1].write_bytes(b"")
    captured = []
    with pytest.raises(TokenCutError, match=r"skipped 1 frame.*1\.png"):
        captured.extend(open_capture(tmp_path if as_directory else paths))
    assert captured[-1].frame.to_rgb().max() == 3
    assert "1.png" in caplog.text


def test_unbounded_iterable_of_bad_frames_raises():
    with pytest.raises(TokenCutError, match="channels-first"):
        next(iter(open_capture(repeat(FRAME.transpose(2, 0, 1)))))


def test_capture_passes_stamp_depth_and_pixel_range():
    frame = LazyFrame(
        "bag", 0, lambda: np.uint16(FRAME) + 8000, stamp=12.5, load_depth=lambda: "depth"
    )
    (captured,) = open_capture([frame], pixel_range=(8000, 8256))
    assert (captured.stamp, captured.depth) == (12.5, "depth")
    np.testing.assert_array_equal(captured.frame.to_rgb(), FRAME)


def test_capture_can_be_closed_from_another_thread():
    def wait_for_cancel(connection):
        connection.cancelled.wait()
        yield from ()

    capture = open_capture(Feed("silent", wait_for_cancel))
    threading.Timer(0.1, capture.close).start()
    assert list(capture) == []
