import struct
from fractions import Fraction
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import render_frame, write_video
from tests.support.samples import get_data_path
from tokencut_rt import TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.recordings import read_recording

FRAMES = [render_frame(4 * index)[0] for index in range(8)]


def assert_frames_match(decoded, frames=FRAMES, tolerance=5):
    assert [frame.rgb.shape for frame in decoded] == [frame.shape for frame in frames]
    for actual, frame in zip(decoded, frames, strict=True):
        assert np.abs(actual.rgb.astype(int) - frame).mean() < tolerance


def read_until_error(source, cause):
    decoded = []
    with pytest.raises(TokenCutError, match=cause):
        decoded.extend(read_recording(source))
    return decoded


def test_directory_is_read_in_natural_order_skipping_bad_frames(tmp_path):
    for number, frame in zip((1, 2, 10, 11), FRAMES, strict=False):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_bytes(b"")
    (tmp_path / "4.png").symlink_to("missing.png")
    decoded = read_until_error(tmp_path, r"skipped 2 frame.*3\.png.*4\.png.*broken symbolic link")
    assert [frame.frame_number for frame in decoded] == [0, 1, 4, 5]
    assert_frames_match(decoded, FRAMES[:4])


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.apng", "a.gif", "a.tiff"])
def test_animations_and_stacks_keep_frame_times(tmp_path, name):
    first, *rest = map(Image.fromarray, FRAMES[:3])
    first.save(
        tmp_path / name, save_all=True, append_images=rest, duration=[50, 200, 50], lossless=True
    )
    decoded = list(read_recording(tmp_path / name))
    assert_frames_match(decoded, FRAMES[:3])
    times = [0, 1 / 24, 2 / 24] if name == "a.tiff" else [0, 0.05, 0.25]
    assert [frame.time_seconds for frame in decoded] == pytest.approx(times)


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.tiff"])
def test_truncated_animation_raises(tmp_path, name):
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(path := tmp_path / name, save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    assert 3 <= len(read_until_error(path, "truncated")) < 8


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda frame: np.rot90(frame, 2).swapaxes(0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, transform):
    path = write_video(tmp_path / "phone.mp4", FRAMES[:2])
    data, (a, b, c, d) = bytearray(path.read_bytes()), (65536 * entry for entry in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    assert_frames_match(list(read_recording(path)), list(map(transform, FRAMES[:2])))


def test_pixel_aspect_ratio_is_applied(tmp_path):
    squeezed = [np.asarray(Image.fromarray(frame).resize((112, 160))) for frame in FRAMES[:2]]
    path = write_video(tmp_path / "a.mp4", squeezed, encoder={"sample_aspect_ratio": Fraction(2)})
    assert_frames_match(list(read_recording(path)), FRAMES[:2], tolerance=6)


@pytest.mark.parametrize("colorspace", ["ITU601", "ITU709"])
@pytest.mark.parametrize("color_range", ["MPEG", "JPEG"])
def test_colour_matrix_and_range_are_applied(tmp_path, colorspace, color_range):
    av = pytest.importorskip("av")
    green = av.VideoFrame.from_ndarray(np.full((32, 32, 3), (30, 180, 60), np.uint8))
    frame = green.reformat(format="yuv420p", dst_colorspace=colorspace, dst_color_range=color_range)
    tags = {"colorspace": 1 if colorspace == "ITU709" else 6, "color_range": 1 if color_range == "MPEG" else 2}  # fmt: skip
    (decoded,) = read_recording(write_video(tmp_path / "a.mp4", [frame], encoder=tags))
    np.testing.assert_allclose(decoded.rgb[16, 16], (30, 180, 60), atol=3)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.ts", "a.flv", "a.asf", "a.h264"])
def test_b_frames_have_increasing_times(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, encoder={"max_b_frames": 3})
    decoded = list(read_recording(path))
    assert_frames_match(decoded)
    assert [frame.time_seconds for frame in decoded] == pytest.approx(np.arange(8) / 25, abs=0.002)


def test_concatenated_files_have_increasing_times(tmp_path):
    path = write_video(tmp_path / "a.h264", FRAMES)
    path.write_bytes(path.read_bytes() * 2)
    times = [frame.time_seconds for frame in read_recording(path)]
    assert len(times) == 16
    assert all(earlier < later for earlier, later in pairwise(times))


@pytest.mark.parametrize(
    ("name", "video", "audio"),
    [("a.wmv", "wmv2", "wmav2"), ("a.mkv", "libx264", "aac"), ("a.mp4", "libx264", "aac"),
     ("a.flv", "libx264", "aac"), ("a.avi", "mpeg4", "pcm_s16le")],
)  # fmt: skip
def test_longer_audio_track_is_not_truncation(tmp_path, name, video, audio):
    path = write_video(tmp_path / name, FRAMES, codec=video, audio=(audio, 3))
    assert len(list(read_recording(path))) == 8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mkv", {}),
        ("a.avi", {}),
        ("a.flv", {}),
        ("a.asf", {}),
    ],
)
def test_truncated_file_yields_readable_frames(tmp_path, name, options):
    frames = [render_frame(index, noise=6)[0] for index in range(12)]
    path = write_video(tmp_path / name, frames, **options)
    content = path.read_bytes()
    for percent in (50, 60, 70, 90):
        path.write_bytes(content[: len(content) * percent // 100])
        assert 3 <= len(read_until_error(path, "truncated or damaged")) < 12


@pytest.mark.parametrize("container", ["matroska", "asf"])
def test_piped_file_without_declared_size_is_complete(tmp_path, container):
    av, path = pytest.importorskip("av"), tmp_path / "piped.video"
    with path.open("wb") as file, av.open(SimpleNamespace(write=file.write), "w", container) as out:
        stream = out.add_stream("mpeg4", 24, width=FRAMES[0].shape[1], height=FRAMES[0].shape[0])
        for frame in (*map(av.VideoFrame.from_ndarray, FRAMES), None):
            out.mux(stream.encode(frame))
    assert len(list(read_recording(path))) == len(FRAMES)


def test_frames_after_damaged_frame_are_read(tmp_path):
    path = write_video(tmp_path / "a.mov", FRAMES, codec="png", encoder={"pix_fmt": "rgb24"})
    before, header, after = path.read_bytes().partition(b"\x89PNG")
    path.write_bytes(before + header + after.replace(b"\x89PNG", b"oops", 1))
    decoded = read_until_error(path, "1 could not be decoded")
    assert_frames_match(decoded, FRAMES[:1] + FRAMES[2:])


def test_recording_may_start_between_key_frames(tmp_path):
    path = write_video(tmp_path / "a.ts", FRAMES, encoder={"gop_size": 4})
    path.write_bytes(path.read_bytes()[4 * 188 :])  # an MPEG-TS packet has 188 bytes
    assert_frames_match(list(read_recording(path)), FRAMES[4:])


def test_thermal_video_uses_automatic_or_fixed_range(tmp_path):
    av = pytest.importorskip("av")
    greys = [frame[:, :, 1] for frame in FRAMES[:3]]
    counts = [av.VideoFrame.from_ndarray(7800 + 4 * np.uint16(g), "gray16le") for g in greys]
    path = write_video(tmp_path / "a.mkv", counts, codec="ffv1", encoder={"pix_fmt": "gray16le"})
    assert all(np.ptp(frame.rgb) > 240 for frame in read_recording(path))
    fixed = read_recording(path, pixel_range=(7800, 7800 + 1024))
    np.testing.assert_array_equal([frame.rgb[:, :, 0] for frame in fixed], greys)


def test_pixel_range_is_stable_across_frames():
    baseline = 7800 + 2 * np.uint16(FRAMES[0][:, :, 1])
    hot = baseline.copy()
    hot[:30, :30] = 12000
    first, second = read_recording([baseline, hot])
    assert np.abs(first.rgb[30:].astype(int) - second.rgb[30:]).max() <= 3


def test_recording_passes_stamp_and_depth():
    lazy_frames = [
        LazyFrame("bag", 9 + n / 2, FRAMES[n].view, 100 + n, lambda n=n: n) for n in range(2)
    ]
    assert [(f.time_seconds, f.stamp, f.depth) for f in read_recording(lazy_frames)] == [
        (0, 100, 0),
        (0.5, 101, 1),
    ]


def test_invalid_recording_source_raises(tmp_path):
    pytest.importorskip("av")
    for name in ("notes.mp4", "more.mp4"):
        (tmp_path / name).write_text("hello")
    causes = {"notes.mp4": "cannot be read as a video", "missing.mp4": "No such file", "*.mp4": "matches 2 files"}  # fmt: skip
    for name, cause in causes.items():
        assert not read_until_error(tmp_path / name, cause)
    assert not read_until_error("videotestsrc ! appsink", "use `live`")


@pytest.mark.parametrize(
    "name", ["mirrored.mp4", "wide-pixels.mp4", "b-frames.avi", "long-sound.wmv", "animated.webp"]
)
def test_regression_clips_match_reference(name):
    pytest.importorskip("av")
    reference = [
        frame.rgb for frame in read_recording(get_data_path("cases", "clips", "clean.mp4"))
    ]
    decoded = list(read_recording(get_data_path("cases", "clips", name)))
    assert_frames_match(
        decoded, list(map(np.fliplr, reference)) if "mirrored" in name else reference, tolerance=8
    )
    assert [frame.time_seconds for frame in decoded] == pytest.approx(np.arange(8) / 24, abs=0.003)
