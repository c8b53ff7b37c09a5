import numpy as np
import pytest
from PIL import Image

from tests.io.sinks.interruptions import fill_disk_after
from tests.labelling.helpers import list_file_names, list_files, run_label
from tests.support.footage import render_frame, write_video
from tokencut_rt.labelling.reader import read_label_run

pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("engine_keywords")


@pytest.fixture
def clip(tmp_path):
    frames = [render_frame(index, noise=3)[0] for index in range(12)]
    return write_video(tmp_path / "clip.mp4", frames, movflags="faststart")


def list_frame_numbers(directory):
    return [int(name[-10:-4]) for name in list_files(directory)]


def test_selected_frames_become_labelled_images(clip, tmp_path):
    out, options = tmp_path / "out", ("--start", 2, "--stop", 11, "--stride", 3, "--format", "yolo")
    assert run_label(clip, out, *options).returncode == 0
    names = ["train/clip_000002.jpg", "train/clip_000005.jpg", "val/clip_000008.jpg"]
    assert list_files(out / "images") == names
    assert list_file_names(out / "instances.json") == [f"images/{name}" for name in names]
    assert list_frame_numbers(out / "labels") == [2, 5, 8]
    for number, item in zip((2, 5, 8), read_label_run(out), strict=True):
        rgb, mask = render_frame(number)
        assert np.abs(np.asarray(Image.open(item.image), int) - rgb).mean() < 4
        assert item.decode_masks()[0][mask].mean() > 0.8


def test_later_runs_reuse_frames_and_keep_one_boundary(clip, tmp_path, engine_keywords):
    out = tmp_path / "out"
    run_label(clip, out, "--stride", 4, "--format", "yolo")
    (out / "labels/train/clip_000004.txt").write_text("")
    renamed = clip.rename(tmp_path / "renamed.mp4")
    assert (run_label(renamed, out, "--stride", 4).returncode, len(engine_keywords)) == (0, 1)
    renamed.rename(clip)
    assert run_label(clip, out, "--stride", 2, "--stop", 9).returncode == 0
    assert list_frame_numbers(out / "images") == [0, 2, 4, 6, 8]  # train, and then val
    assert run_label(clip, out, "--start", 8, "--stop", 9).returncode == 0
    assert list_frame_numbers(out / "images") == list_frame_numbers(out / "labels") == [4, 8]


def test_run_resumes_after_full_disk(clip, tmp_path):
    run_label(clip, tmp_path / "expected", "--stride", 3)
    with fill_disk_after(5):
        assert run_label(clip, tmp_path / "out", "--stride", 3).returncode == 1
    assert run_label(clip, tmp_path / "out", "--stride", 3).returncode == 0
    assert list_files(tmp_path / "out") == list_files(tmp_path / "expected")
    assert len({path.read_text() for path in tmp_path.glob("*/instances.json")}) == 1


def test_videos_with_one_name_and_images_share_a_dataset(clip, image_directory, tmp_path):
    run_label(clip, out := tmp_path / "out", "--stop", 2)
    run_label(image_directory, out)
    write_video(clip, [render_frame(index, sprite="coffee")[0] for index in range(2)])
    assert run_label(clip, out).returncode == 0
    assert len({item.image.read_bytes() for item in read_label_run(out)}) == 7


def test_truncated_video_keeps_its_decoded_frames(clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 7 // 10])
    process = run_label(clip, tmp_path / "out", "--stride", 3)
    assert (process.returncode, "damaged" in process.stderr) == (1, True)
    assert 0 < len(read_label_run(tmp_path / "out")) < 4


@pytest.mark.parametrize("options", [["--start", -1], ["--stop", -1], ["--stride", 0]])
def test_invalid_selection_is_rejected(clip, tmp_path, options):
    process = run_label(clip, tmp_path / "out", *options)
    assert (process.returncode, options[0][2:] in process.stderr) == (2, True)
