import json

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import render_frame, write_video
from tests.support.samples import call_cli
from tokencut_rt.io.sinks.coco import decode_mask
from tokencut_rt.io.sources.recordings import read_recording

pytest.importorskip("av")


def run_video(source, *options):
    return call_cli("video", source, "--size", 128, *options)


def write_clip(path, frame_count, **options):
    return write_video(
        path, [render_frame(index, noise=4)[0] for index in range(frame_count)], **options
    )


def read_output_files(directory):
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in directory.rglob("[!.]*.*")}


def test_all_outputs_describe_same_prompted_object(tmp_path):
    source, out = write_clip(tmp_path / "a.mkv", 3, milliseconds=[0, 30, 200]), tmp_path / "out"
    process = run_video(source, "--out", out, "--point", "56,80", "--mot", "--rle")
    assert (process.returncode, process.stdout) == (0, (out / "results.jsonl").read_text())
    assert "frames: 3; ids issued: 1" in process.stderr
    assert [round(1000 * frame.time_seconds) for frame in read_recording(out / "overlay.mp4")] == [
        0,
        30,
        200,
    ]
    tracks = np.loadtxt(out / "mot.txt", delimiter=",")
    for index, record in enumerate(map(json.loads, process.stdout.splitlines())):
        (item,) = record["objects"]
        left, top, right, bottom = item["xyxy"]
        box = [left + 1, top + 1, right - left, bottom - top]
        assert tracks[index] == pytest.approx(
            [index + 1, item["id"], *box, item["confidence"], -1, -1, -1]
        )
        mask = decode_mask(item["segmentation"])
        assert mask[80, 56 + 3 * index]
        assert (np.asarray(Image.open(out / f"labels/{index:06d}.png")) == mask * item["id"]).all()
        assert (np.asarray(Image.open(out / f"masks/{index:06d}.png")) == mask * 255).all()


def test_rerun_removes_only_generated_files_and_rejects_edited_ones(tmp_path):
    out = tmp_path / "out"
    run_video(write_clip(tmp_path / "long.mp4", 3), "--out", out, "--mot")
    (out / "masks/notes.png").write_text("mine")
    short = write_clip(tmp_path / "short.mp4", 1)
    assert run_video(short, "--out", out).returncode == 0
    assert sorted(read_output_files(out)) == [
        "labels/000000.png", "masks/000000.png", "masks/notes.png", "overlay.mp4", "results.jsonl",
    ]  # fmt: skip

    for name in ("masks/000000.png", "masks/000007.png"):
        (out / name).write_text("mine")
    before = read_output_files(out)
    process = run_video(short, "--out", out)
    assert (process.returncode, process.stdout, read_output_files(out)) == (2, "", before)
    assert run_video(out / "overlay.mp4", "--out", out, "--overwrite").returncode == 2
    assert run_video(tmp_path / "missing.mp4", "--out", out, "--overwrite").returncode == 1
    assert read_output_files(out) == before
    assert run_video(short, "--out", out, "--overwrite").returncode == 0
    assert (out / "masks/000007.png").read_text() == "mine"
    assert Image.open(out / "masks/000000.png").size == (224, 160)


def test_outputs_inside_frame_directory_are_not_read_as_frames(tmp_path):
    Image.fromarray(render_frame(0)[0]).save(tmp_path / "0.png")
    for _ in range(2):
        assert "frames: 1;" in run_video(tmp_path, "--out", tmp_path / "out").stderr


def test_truncated_video_keeps_results_of_decoded_frames(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 8, movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    process = run_video(path, "--out", tmp_path / "out", "--fusion", "appearance")
    assert (process.returncode, "damaged" in process.stderr) == (1, True)
    mask_count = len(list(tmp_path.glob("out/masks/*.png")))
    assert 2 <= mask_count == len(list(read_recording(tmp_path / "out/overlay.mp4"))) < 8


@pytest.mark.parametrize("source", ["rgb", "a.mp4"])
def test_video_pairs_depth_with_each_frame(tmp_path, source):
    write_clip(tmp_path / "a.mp4", 2)
    for index in range(2):
        frame, mask = render_frame(index)
        depth = np.uint16(np.where(mask, 800 + 100 * index, 1200))
        for directory, pixels in (("rgb", frame), ("depth", depth)):
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / directory / f"{index}.png")
    options = ["--depth", tmp_path / "depth", "--intrinsics", "200,200,112,80", "--point", "56,80"]
    process = run_video(tmp_path / source, *options, "--json")
    grasps = [json.loads(record)["objects"][0]["grasp"] for record in process.stdout.splitlines()]
    assert [grasp["position"][2] for grasp in grasps] == pytest.approx([0.8, 0.9], abs=0.01)


def test_range_keeps_frame_numbers_and_prompts_its_first_frame(tmp_path):
    source, out = write_clip(tmp_path / "a.mp4", 30, encoder={"gop_size": 5}), tmp_path / "out"
    frames = ["--start", 20, "--stop", 26, "--stride", 3]
    process = run_video(source, *frames, "--point", "116,80", "--out", out, "--json")
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(record["frame"], record["time"]) for record in records] == [(20, 0.8), (23, 0.92)]
    assert records[0]["objects"][0]["xyxy"][0] > 50
    assert sorted(path.stem for path in out.glob("masks/*")) == ["000020", "000023"]
    assert len(list(read_recording(out / "overlay.mp4"))) == 2
    assert run_video(source, "--stride", 0).returncode == 2
