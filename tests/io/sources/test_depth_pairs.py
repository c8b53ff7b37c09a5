import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.depth_index import DepthFileIndex, list_depth_files
from tokencut_rt.io.sources.depth_pairs import DepthSource

INTRINSICS = "9,9,2,2"


def write_depth_files(directory, stems):
    """Write a file for each of `stems`. That of index i is at (1 + i) m."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, stem in enumerate(stems):
        np.save(directory / f"{stem}.npy", np.full((4, 4), 1000 * (1 + index), np.uint16))
    return directory


def read_distances(source, images, open_video=None):
    frames = source.attach_depth(images, open_video)
    return [f.load_depth and round(float(f.load_depth().metres[0, 0]), 3) for f in frames]


def make_video_frames(count, stamp=None):
    return [LazyFrame("clip", i / 30, lambda: None, stamp and stamp + i / 30) for i in range(count)]


@pytest.mark.parametrize(
    "format_name",
    [
        lambda ns: f"{1700000000 + ns / 1e9:.6f}",
        lambda ns: f"cam1_{1700000000_000 + ns // 10**6}",
        lambda ns: f"{1700000000 * 10**9 + ns}",
        lambda ns: f"{1700000000 + ns // 10**9}_{ns % 10**9:09d}",
        lambda ns: f"_Depth_{1700000000_000 + ns / 1e6:.4f}",
        lambda ns: f"frame-{9 + ns / 1e9:.3f}",
    ],
)
def test_image_takes_depth_with_nearest_stamp(tmp_path, caplog, format_name):
    stems = [format_name(ms * 10**6) for ms in (950, 983, 1016, 1049, 1249)]
    source = DepthSource(write_depth_files(tmp_path / "depth", stems), INTRINSICS)
    images = [tmp_path / f"{format_name(ms * 10**6)}.png" for ms in (975, 1008, 1120, 1255)]
    source.validate_images(images)
    assert read_distances(source, images) == [2, 3, None, 5]
    assert ["1 of 4 images" in record.message for record in caplog.records] == [True]
    with pytest.raises(TokenCutError, match="no depth file with a stamp near"):
        source.validate_images(images[2:3])


@pytest.mark.parametrize("pattern", ["{}", "{:010d}", "frame_{:04d}", "scene1.{:04d}"])
def test_frame_index_never_matches_neighbour(pattern):
    index = DepthFileIndex([Path(f"depth/{pattern.format(i)}.png") for i in (0, 1, 3)], "depth")
    assert index.find_depth_file(Path(f"rgb/{pattern.format(3)}.jpg")).stem == pattern.format(3)
    with pytest.raises(TokenCutError, match="no depth file that matches"):
        index.find_depth_file(Path(f"rgb/{pattern.format(2)}.jpg"))


def test_names_match_without_labels_and_padding_and_within_scene():
    files = [Path(name) for name in ("1/1/depth/d7.png", "1/2/depth/d7.png", "1/2/depth/d8.png")]
    index = DepthFileIndex(files, "depth")
    assert index.find_depth_file(Path("1/2/rgb/d007-color.jpg")) == files[1]
    with pytest.raises(TokenCutError, match="no depth file that matches"):
        index.find_depth_file(Path("1/1/rgb/d8.jpg"))


def test_colour_image_beside_float_depth_is_not_depth(tmp_path):
    for name in ("0.png", "0.exr"):
        (tmp_path / name).touch()
    assert list_depth_files(tmp_path) == [tmp_path / "0.exr"]


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        (["0", "1", "3", "4"], [1, 2, None, 3]),
        ([0, 1], [1, 2, None, None]),
        ([0, 2], [1, None, 2, None]),
        ([2, 3], [None, None, 1, 2]),
        ([9, 10, 12], [1, 2, None, 3]),
        ([0, 5, 10, 15], [1, 2, 3, 4]),
        ([1, 2, 3, 4, 5], [1, 2, 3, 4]),
        (["d435_001", "d435_003", "d435_004"], [1, None, 2, 3]),
        ([f"1700000000.{i}" for i in range(4)], [1, 2, 3, 4]),
    ],
)
def test_video_frame_takes_depth_with_its_index(tmp_path, caplog, stems, expected):
    source = DepthSource(write_depth_files(tmp_path, stems), INTRINSICS)
    assert read_distances(source, make_video_frames(4)) == expected
    assert ("without depth" in caplog.text) == (None in expected)
    selected = [replace(frame, number=i) for i, frame in enumerate(make_video_frames(4))][1::2]
    assert read_distances(source, selected, lambda: iter(make_video_frames(4))) == expected[1::2]


@pytest.mark.parametrize("stems", [[1, 2], [7, 8], [f"1700000000.{i}" for i in range(4)], ["a"]])
def test_ambiguous_video_depth_is_rejected_before_first_frame(tmp_path, stems):
    source = DepthSource(write_depth_files(tmp_path, stems), INTRINSICS)
    with pytest.raises(TokenCutError, match=f"{len(stems)} depth files .* for 3 frames"):
        next(source.attach_depth(make_video_frames(3)))


def test_stamped_frame_takes_depth_file_with_nearest_stamp(tmp_path):
    stems = [f"1700000000.{ms:03d}" for ms in (2, 19, 35, 52, 68)]
    source = DepthSource(write_depth_files(tmp_path, stems), INTRINSICS)
    assert read_distances(source, make_video_frames(3, 1700000000)) == [1, 3, 5]


def test_each_scene_and_frame_uses_its_calibration(tmp_path):
    for scene, scales in (("a", (1, 0.1)), ("b", (0.5, 2))):
        write_depth_files(tmp_path / scene / "depth", ["000000", "000001"])
        cameras = [{"cam_K": [9, 0, 2, 0, 9, 2, 0, 0, 1], "depth_scale": s} for s in scales]
        (tmp_path / scene / "scene_camera.json").write_text(json.dumps(dict(enumerate(cameras))))
    images = [tmp_path / f"{scene}/rgb/00000{index}.png" for scene in "ab" for index in (0, 1)]
    assert read_distances(DepthSource(tmp_path), images) == [1, 0.2, 0.5, 4]
    assert read_distances(DepthSource(tmp_path, metres_per_unit=0.01), images) == [10, 20, 10, 20]


def test_calibration_options_need_depth_or_bag():
    for option, source in (
        ("--intrinsics", DepthSource(None, INTRINSICS)),
        ("--metres-per-unit", DepthSource(metres_per_unit=1)),
    ):
        source.validate_images([], only_bags=True)
        with pytest.raises(TokenCutError, match=f"{option} needs --depth"):
            source.validate_images([Path("0.png")])
