import os
import re
import shutil
import signal
import subprocess
from contextlib import closing
from functools import cache
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from tests.io.sources.helpers import open_capture
from tests.support.footage import require_program
from tests.support.samples import load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.sources.connection import Timeouts

SINK_ELEMENTS = "videoconvert", "videoscale", "fdsink"
GREEN = "videotestsrc is-live=true pattern=solid-color foreground-color=0xff1eb43c"
SMALL = f"{GREEN} ! video/x-raw,width=64,height=48"


@pytest.fixture(autouse=True)
def gstreamer():
    require_program("gst-launch-1.0")


@cache
def has_element(name):
    command = [require_program("gst-inspect-1.0"), "--exists", name]
    return subprocess.run(command).returncode == 0


def require_elements(*names):
    if missing := [name for name in names if not has_element(name)]:
        pytest.skip(f"GStreamer elements are not installed: {', '.join(missing)}")


def require_pipeline(pipeline):
    """Skip the test unless the elements of `pipeline`, and those appended to it, are installed."""
    names = re.findall(r"(?:^|!)\s*(?!appsink)(\w+)(?![\w/])", pipeline)
    require_elements(*dict.fromkeys([*names, *SINK_ELEMENTS]))


def capture_frames(pipeline, count, **timeouts):
    require_pipeline(pipeline)
    with closing(open_capture(pipeline, timeouts=Timeouts(**timeouts))) as capture:
        return list(islice(capture, count))


def wrap_program(directory, monkeypatch, line):
    """Put a gst-launch wrapper on PATH that runs the shell command `line` and then execs it."""
    script = directory / "gst-launch-1.0"
    script.write_text(f'#!/bin/sh\n{line}\nexec {shutil.which(script.name)} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("caps", "size_hw"),
    [
        ("format=I420, width=(int)320, height=240", (240, 320)),
        ("format=I420,width=1280,height=720", (720, 1280)),
        ("format=NV12,width=1280,height=720,colorimetry=bt601", (720, 1280)),
        ("format=I420,width=65,height=49", (49, 65)),
        ("format=YUY2,width=66,height=49", (49, 66)),
        ("format=Y444,width=65,height=49", (49, 65)),
        ("format=BGRx,width=65,height=49", (49, 65)),
        ("format=RGB,width=32,height=48,pixel-aspect-ratio=2/1", (48, 64)),
    ],
)
def test_colours_and_sizes_match_caps(caps, size_hw):
    captured = capture_frames(f"{GREEN} ! video/x-raw,{caps} ! appsink drop=1", 2)[-1]
    np.testing.assert_allclose(
        captured.frame.to_rgb(), np.full((*size_hw, 3), (30, 180, 60)), atol=3
    )


@pytest.mark.parametrize(
    "caps",
    [
        "I420",
        "NV12",
        "UYVY",
        "BGR ! videoconvert ! video/x-raw,format=I420,colorimetry=1:4:0:0",
    ],
)
def test_photo_round_trips_through_pipeline(tmp_path, caps):
    Image.fromarray(rgb := load_photo("coffee", (90, 118))).save(tmp_path / "a.png")
    (captured,) = capture_frames(
        f"filesrc location={tmp_path}/a.png ! pngdec ! videoconvert ! video/x-raw,format={caps}", 2
    )
    assert np.abs(captured.frame.to_rgb() - np.int16(rgb)).mean() < 5


def test_pipeline_without_spaces_is_parsed():
    assert len(capture_frames("videotestsrc!video/x-raw,width=64,height=48!appsink", 1)) == 1


def test_grey_16_keeps_low_bits(tmp_path):
    ramp = np.tile(np.arange(64, dtype="<u2") * 4, (48, 1))
    (ramp + 7800).tofile(tmp_path / "counts")
    pipeline = (
        f"filesrc location={tmp_path}/counts ! rawvideoparse format=gray16-le width=64 height=48"
    )
    (captured,) = capture_frames(pipeline, 5)
    np.testing.assert_allclose(captured.frame.to_rgb()[:, :, 0], ramp, atol=3)


def test_finite_pipeline_terminates():
    assert (
        capture_frames("videotestsrc num-buffers=5 ! video/x-raw,width=64,height=48", 100)[
            -1
        ].frame_number
        == 4
    )


def test_verbose_stderr_does_not_block_pipeline(monkeypatch):
    monkeypatch.setenv("GST_DEBUG", "GST_SCHEDULING:9,GST_PADS:9,GST_REFCOUNTING:9")
    assert len(capture_frames(SMALL, 10, connect=0)) == 10


def test_stalled_pipeline_is_restarted(tmp_path, monkeypatch, caplog):
    require_pipeline(SMALL)
    wrap_program(tmp_path, monkeypatch, f"echo $$ >> {tmp_path}/pids")
    with closing(open_capture(SMALL, timeouts=Timeouts(stall=0.3))) as capture:
        frames = iter(capture)
        list(islice(frames, 12))
        os.kill(int((tmp_path / "pids").read_text().split()[-1]), signal.SIGSTOP)
        assert len(list(islice(frames, 10))) == 10
    assert "stalled" in caplog.text
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) >= 2
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_pipeline_without_output_times_out():
    with pytest.raises(TokenCutError, match="no response"):
        capture_frames(f"{SMALL} ! valve drop=true", 1, connect=0, read=0.5)


@pytest.mark.parametrize(
    ("pipeline", "elements", "cause"),
    [
        ("nosuchsrc user-pw=hunter2 ! appsink", [], 'no element "nosuchsrc"; check the name'),
        ("fakesrc num-buffers=1 ! nosuchdec", ["fakesrc"], 'no element "nosuchdec"'),
        ("fakesrc sizetype=fixed ! decodebin sink-caps=video/x-nosuch", ["fakesrc", "decodebin", *SINK_ELEMENTS], "Missing (element|decoder): video/x-nosuch"),
        ("uridecodebin uri=nosuch://a ! identity", ["uridecodebin", *SINK_ELEMENTS], 'No URI handler implemented for "nosuch"'),
        ("fakesrc ! ! identity", ["fakesrc"], "syntax error"),
        ("fakesrc nosuch=1 ! identity", ["fakesrc"], 'no property "nosuch"'),
        ("fakesrc ! identity dump=maybe", ["fakesrc"], r'could not set property "dump" in element "\w+"$'),
    ],
)  # fmt: skip
def test_invalid_pipeline_fails_without_retry(tmp_path, monkeypatch, pipeline, elements, cause):
    require_elements(*elements)
    wrap_program(tmp_path, monkeypatch, f"echo $$ >> {tmp_path}/pids")
    with pytest.raises(SettingsError, match=cause) as caught:
        list(open_capture(pipeline))
    assert "hunter2" not in str(caught.value)
    assert len((tmp_path / "pids").read_text().split()) == 1


def test_missing_base_plugins_are_named(tmp_path, monkeypatch):
    for name in ("GST_PLUGIN_SYSTEM_PATH_1_0", "GST_PLUGIN_PATH_1_0"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("GST_REGISTRY_1_0", str(tmp_path / "registry.bin"))
    with pytest.raises(SettingsError, match=r'no element "videotestsrc".*plugins-base'):
        list(open_capture(SMALL))


def test_runtime_error_is_retried(tmp_path, monkeypatch):
    # The element raises a run-time error in the first launch only.
    marker = tmp_path / "launched"
    fail_once = f"[ -e {marker} ] || set -- videotestsrc ! identity error-after=1 ! fakesink"
    wrap_program(tmp_path, monkeypatch, f"{fail_once}; echo >> {marker}")
    assert len(capture_frames(SMALL, 1, connect=60)) == 1
    assert marker.read_text() == "\n\n"


def test_unbalanced_quote_is_rejected():
    with pytest.raises(SettingsError, match="closing quotation"):
        open_capture('videotestsrc name="a ! appsink')
