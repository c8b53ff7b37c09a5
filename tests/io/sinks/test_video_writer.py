import resource
import shutil

import numpy as np
import pytest

from tests.support.footage import render_frame
from tokencut_rt import TokenCutError
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.io.sources.recordings import read_recording

av = pytest.importorskip("av")


@pytest.mark.parametrize("milliseconds", [[0], [0, 30, 200, 210, 700]])
def test_timestamps_and_colours_survive_odd_size(tmp_path, milliseconds):
    colour = np.full((161, 223, 3), (30, 180, 60), np.uint8)
    with VideoWriter(tmp_path / "a.mp4") as writer:
        for time in milliseconds:
            writer.write(colour, time / 1000)
    assert b"moof" not in (tmp_path / "a.mp4").read_bytes()
    with av.open(str(tmp_path / "a.mp4")) as video:
        stream = video.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.width) == ("h264", "yuv420p", 224)
        assert stream.frames == len(milliseconds)
    frames = list(read_recording(tmp_path / "a.mp4"))
    assert [round(1000 * frame.time_seconds) for frame in frames] == milliseconds
    assert frames[0].rgb[80, 80] == pytest.approx([30, 180, 60], abs=3)


def test_unfinished_file_is_playable(tmp_path):
    with VideoWriter(tmp_path / "a.mp4") as writer:
        for index in range(6):
            writer.write(render_frame(index)[0], index / 10)
            if index:
                shutil.copy(tmp_path / "a.mp4", tmp_path / "killed.mp4")
                assert len(list(read_recording(tmp_path / "killed.mp4"))) >= index


def test_full_disk_leaves_complete_frames(tmp_path):
    frames = [render_frame(index, noise=20)[0] for index in range(20)]
    written = []

    def write_frames():
        with VideoWriter(tmp_path / "a.mp4") as writer:
            for index, frame in enumerate(frames):
                writer.write(frame, index / 10)
                written.append(index)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.raises(TokenCutError, match=r"cannot write .*a\.mp4"):
            write_frames()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(read_recording(tmp_path / "a.mp4"))) >= len(written) - 1 >= 2
