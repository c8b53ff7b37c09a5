"""`start`, `stop` and `stride` select exactly the frames of a whole read."""

from itertools import accumulate, count, cycle, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.footage import render_frame, write_video
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources import video_reader
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.recordings import read_recording

FRAME_COUNT = 60
FRAMES = [np.roll(render_frame(0)[0][40:88, :64], index, 1) for index in range(FRAME_COUNT)]
VARIABLE_TIMES = list(islice(accumulate(cycle([40, 10, 200, 33]), initial=5000), FRAME_COUNT))
B_FRAMES = {"max_b_frames": 3, "gop_size": 8}
OPEN_GOP = B_FRAMES | {"options": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0:keyint=10"}}
INTRA_REFRESH = {"gop_size": 8, "options": {"x264-params": "intra-refresh=1:scenecut=0"}}
X265 = B_FRAMES | {"options": {"x265-params": "log-level=none:b-adapt=0:scenecut=0:pools=none"}}
# Each file's arguments for `write_video`, and whether its packets can be skipped.
VIDEOS = {
    "variable-rate.mp4": ({"milliseconds": VARIABLE_TIMES, "encoder": B_FRAMES}, True),
    "variable-rate.mkv": ({"milliseconds": VARIABLE_TIMES, "encoder": B_FRAMES}, True),
    "edit-list.mp4": ({"milliseconds": list(range(-120, 2280, 40)), "encoder": B_FRAMES}, True),
    "open-gop.ts": ({"encoder": OPEN_GOP}, True),
    "open-gop-hevc.mp4": ({"codec": "libx265", "encoder": X265}, True),
    "open-gop-mpeg2.ts": ({"codec": "mpeg2video", "encoder": B_FRAMES}, True),
    "with-audio.mp4": ({"codec": "mpeg4", "audio": ("aac", 1)}, True),
    "vp9.webm": ({"codec": "libvpx-vp9", "encoder": {"gop_size": 8}}, True),
    "mjpeg.avi": ({"codec": "mjpeg", "encoder": {"pix_fmt": "yuvj420p"}}, True),
    "b-frames.avi": ({"encoder": B_FRAMES}, False),
    "intra-refresh.mp4": ({"encoder": INTRA_REFRESH}, False),
    "raw.h264": ({"encoder": B_FRAMES}, False),
}
FRAME_RANGES = st.builds(
    lambda start, length, stride: FrameRange(start, length and start + length, stride),
    st.integers(0, FRAME_COUNT + 2),
    st.none() | st.integers(1, FRAME_COUNT),
    st.integers(1, 30),
)


def describe_frames(source, *frame_range):
    frames = read_recording(source, frame_range=FrameRange(*frame_range))
    return [(frame.frame_number, frame.time_seconds, frame.rgb.tobytes()) for frame in frames]


def assert_ranges_match_whole_read(source, frame_count=None):
    whole = describe_frames(source)
    assert [number for number, *_ in whole] == list(range(frame_count or len(whole)))

    @settings(max_examples=12)
    @given(FRAME_RANGES)
    def check_range(frames):
        actual = describe_frames(source, frames.start, frames.stop, frames.stride)
        assert actual == whole[frames.start : frames.stop : frames.stride]

    check_range()


@pytest.mark.parametrize("name", VIDEOS)
def test_video_range_matches_whole_read_and_skips_decoding(tmp_path, name):
    options, can_skip = VIDEOS[name]
    path = write_video(tmp_path / name, FRAMES, **options)
    assert_ranges_match_whole_read(path)
    with path.open("rb") as file, video_reader.open_file_container(file) as container:
        reader = video_reader.VideoTrackReader(container, name, FrameRange(50, 51))
        assert [frame.number for frame in reader.read_and_verify()] == [50]
    assert (reader.decoded_count < 20) == can_skip


def test_range_of_stream_that_starts_between_key_frames(tmp_path):
    path = write_video(tmp_path / "a.ts", FRAMES, encoder=B_FRAMES)
    path.write_bytes(path.read_bytes()[8 * 188 :])
    assert_ranges_match_whole_read(path)


def test_range_of_directory_and_animation(tmp_path):
    first, *rest = images = list(map(Image.fromarray, FRAMES[:12]))
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    assert_ranges_match_whole_read(tmp_path, 12)
    durations = [20, 50, 90] * 4
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=rest, duration=durations)
    assert_ranges_match_whole_read(path, 12)


def test_skipped_frames_are_not_loaded_and_iteration_ends_at_stop():
    numbers, loaded = count(), []

    def create_frame(number):
        return LazyFrame("bag", 7 + number / 2, lambda: loaded.append(number) or FRAMES[0])

    frames = describe_frames(map(create_frame, numbers), 2, 10, 3)
    assert [frame[:2] for frame in frames] == [(2, 1), (5, 2.5), (8, 4)]
    assert (loaded, next(numbers)) == ([2, 5, 8], 9)


def test_damaged_frame_keeps_its_number(tmp_path):
    path = write_video(tmp_path / "a.mov", FRAMES[:9], codec="png", encoder={"pix_fmt": "rgb24"})
    chunks = path.read_bytes().split(b"\x89PNG")
    path.write_bytes(b"\x89PNG".join(chunks[:4]) + b"oops" + b"\x89PNG".join(chunks[4:]))
    numbers = []
    with pytest.raises(TokenCutError, match="1 could not be decoded"):
        numbers.extend(f.frame_number for f in read_recording(path, frame_range=FrameRange(0, 6)))
    assert numbers == [0, 1, 2, 4, 5]
    assert describe_frames(path, 7, 8) == [(7, pytest.approx(7 / 25), FRAMES[7].tobytes())]


def test_truncation_is_reported_only_inside_range(tmp_path):
    path = write_video(tmp_path / "a.mkv", [render_frame(n, noise=6)[0] for n in range(12)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    assert len(describe_frames(path, 1, 3)) == 2
    with pytest.raises(TokenCutError, match="truncated"):
        describe_frames(path, 11)


def test_start_past_the_end_logs_warning(caplog):
    assert describe_frames(FRAMES[:3], 3) == []
    assert "start=3 is past the last frame" in caplog.text


@pytest.mark.parametrize(
    "keywords",
    [{"start": -1}, {"start": 1.5}, {"start": 5, "stop": 4}, {"stride": 0}, {"stride": True}],
)
def test_invalid_range_is_rejected(small_cut, keywords):
    with pytest.raises(SettingsError, match=f"{list(keywords)[-1]} must be"):
        small_cut.video(FRAMES, **keywords)
