import json
import signal
import subprocess
import sys
from itertools import islice

import pytest
from pycocotools import mask as coco_mask

from tests.support.footage import render_frame, write_video
from tests.support.samples import call_cli
from tokencut_rt.io.sources.recordings import read_recording


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """A ten-minute clip at 2 fps, which is longer than any test."""
    frames = [render_frame(0, (128, 160))[0]] * 1200
    path = tmp_path_factory.mktemp("clip") / "long.mkv"
    return write_video(path, frames, list(range(0, 600_000, 500)))


@pytest.mark.parametrize("extra_options", [[], ["--every-frame"]])
def test_live_records_prompted_object_and_protects_recording(tmp_path, extra_options):
    clip = write_video(
        tmp_path / "in.mp4", [render_frame(index)[0] for index in range(3)], [0, 300, 600]
    )
    command = [
        "live",
        clip,
        "--size",
        128,
        "--point",
        "56,80",
        "--record",
        tmp_path / "a.mp4",
        *extra_options,
    ]
    process = call_cli(*command, "--json")
    assert process.returncode == 0, process.stderr
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert [item["id"] for item in records[0]["objects"]] == [1]
    assert len(list(read_recording(tmp_path / "a.mp4"))) == len(records)

    recorded = (tmp_path / "a.mp4").read_bytes()
    assert call_cli(*command).returncode == 2
    assert call_cli("live", tmp_path / "a.mp4", *command[2:], "--overwrite").returncode == 2
    assert (tmp_path / "a.mp4").read_bytes() == recorded


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_recording_is_playable_after_signal(long_clip, tmp_path, stop_signal):
    def reset_signal_handlers():
        for signal_number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, signal.SIG_DFL)

    command = ["live", long_clip, "--size", "96", "--record", tmp_path / "live.mp4"]
    with subprocess.Popen(
        [sys.executable, "-m", "tokencut_rt", *command],
        stdout=subprocess.PIPE,
        preexec_fn=reset_signal_handlers,
    ) as process:
        assert len(list(islice(process.stdout, 4))) == 4
        process.send_signal(stop_signal)
        process.communicate(timeout=120)
    killed = stop_signal == signal.SIGKILL
    assert process.returncode == (-stop_signal if killed else 0)
    assert len(list(read_recording(tmp_path / "live.mp4"))) >= (3 if killed else 4)


def test_several_sources_are_printed_and_recorded_separately(tmp_path):
    sizes_hw = (160, 224), (128, 160)
    clips = [
        write_video(tmp_path / f"{height}.mp4", [render_frame(0, (height, width))[0]] * 2)
        for height, width in sizes_hw
    ]
    command = ["live", *clips, "--size", 128, "--record", tmp_path / "a.mp4"]
    process = call_cli(*command, "--json")
    assert process.returncode == 0, process.stderr
    records = [json.loads(line) for line in process.stdout.splitlines()]
    for index, clip in enumerate(clips):
        listed = [(r["source"], r["frame"]) for r in records if r["source_index"] == index]
        assert listed == [(str(clip), 0), (str(clip), 1)]
        recorded = read_recording(tmp_path / f"a-{index}.mp4")
        assert [frame.rgb.shape[:2] for frame in recorded] == [sizes_hw[index]] * 2
    assert call_cli(*command).returncode == 2
    assert "source 1 frame 0: " in call_cli(*command, "--overwrite").stdout


@pytest.mark.parametrize(
    "prompt_options",
    [
        ["--point", "56,80", "--negative-point", "80,60"],
        ["--prompt", '{"points": [56, 80], "negative_points": [80, 60]}'],
    ],
)
def test_live_takes_negative_points(tmp_path, prompt_options):
    clip = write_video(tmp_path / "in.mp4", [render_frame(0)[0]])
    process = call_cli("live", clip, "--size", 128, "--rle", *prompt_options)
    assert process.returncode == 0, process.stderr
    (item,) = json.loads(process.stdout)["objects"]
    mask = coco_mask.decode(item["segmentation"])
    assert (mask[80, 56], mask[60, 80]) == (1, 0)
