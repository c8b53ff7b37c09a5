"""`tokencut detect`, and the behaviour common to all commands."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.io.sources.test_bags import IMAGE, write_bag
from tests.support.ros_messages import make_image_fields
from tests.support.samples import call_cli, load_photo
from tokencut_rt.io.sinks.coco import decode_mask

SMALL_MODEL_OPTIONS = ["--size", "224", "--device", "cpu"]


def save_image(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(load_photo("coffee") if pixels is None else pixels).save(path)
    return path


def run_detect(*arguments):
    return call_cli("detect", *arguments, *SMALL_MODEL_OPTIONS)


def render_two_objects():
    frame = np.dstack(
        [load_photo("gravel", (160, 320))[:, :, 0] // 3 + tint for tint in (70, 110, 90)]
    )
    frame[40:120, 30:110] = load_photo("chelsea", (100, 150))[10:90, 25:105]
    frame[40:120, 200:280] = load_photo("coffee", (80, 80))
    return frame


def test_detect_continues_after_unreadable_files(tmp_path, small_cut):
    valid_path = save_image(tmp_path / "in" / "[bold]é\x1b[2J.PNG")
    (tmp_path / "in" / "0.jpg").write_bytes(b"")
    process = run_detect(tmp_path / "in", tmp_path / "missing.jpg", "--json")
    assert process.returncode == 1
    assert [json.loads(line) for line in process.stdout.splitlines()] == [
        small_cut(valid_path).to_dict()
    ]
    assert "0.jpg: not an image" in process.stderr
    assert "missing.jpg: No such file" in process.stderr
    assert "[bold]é\\x1b[2J.PNG: [" in run_detect(valid_path).stdout


def test_detect_writes_overlay_mask_attention_and_cutout(tmp_path, small_cut):
    image = save_image(tmp_path / "cup.png")
    process = run_detect(
        image, "--out", tmp_path / "out", "--save", "overlay,mask,attention,cutout"
    )
    assert process.returncode == 0
    outputs = {
        p.stem.removeprefix("cup_"): np.asarray(Image.open(p)) for p in tmp_path.glob("out/cup*")
    }
    mask = small_cut(image).mask
    assert ((outputs["mask"] == 255) == mask).all()
    alpha = outputs["cutout"][:, :, 3]
    assert (alpha == small_cut(image).alpha(0)).all()
    assert np.median(alpha[mask]) == 255 > alpha[mask].min()
    assert (outputs["cutout"][:, :, :3] == load_photo("coffee"))[alpha == 255].all()
    assert not outputs["cutout"][alpha == 0].any()
    assert outputs["attention"][mask].mean() > outputs["attention"][~mask].mean()
    difference = abs(outputs["overlay"].astype(int) - load_photo("coffee"))
    assert difference[mask].mean() > 3 * difference[~mask].mean()


def test_detect_writes_each_prompted_object_and_removes_stale_outputs(tmp_path):
    image, out = save_image(tmp_path / "two.png", render_two_objects()), tmp_path / "out"
    prompt_mask = np.zeros((160, 320), np.uint8)
    prompt_mask[40:120, 30:110] = 1
    options = ["--out", out, "--save", "labels,cutout,crop", "--rle", "--point", "240,80"]
    process = run_detect(
        image,
        *options,
        "--box",
        "30,40,110,120",
        "--mask",
        save_image(tmp_path / "m.png", prompt_mask),
    )
    objects = json.loads(process.stdout)["objects"]
    masks = [decode_mask(item["segmentation"]) > 0 for item in objects]
    assert [(mask[80, 240], mask[80, 70]) for mask in masks] == [(1, 0), (0, 1), (0, 1)]
    labels = np.asarray(Image.open(out / "two_labels.png"))
    assert (labels[80, 240], labels[80, 70], labels[0, 160]) == (1, 2, 0)
    for number, (item, mask) in enumerate(zip(objects, masks, strict=True), 1):
        cutout = Image.open(out / f"two_cutout_{number}.png")
        assert ((np.asarray(cutout)[:, :, 3] > 127) == mask).mean() > 0.98
        assert (
            Image.open(out / f"two_crop_{number}.png").tobytes()
            == cutout.crop(item["xyxy"]).tobytes()
        )

    (out / "two_crop_3.png").write_text("retouched")
    assert run_detect(image, *options).returncode == 0
    names = sorted(path.name for path in out.glob("two*"))
    assert names == ["two_crop.png", "two_crop_3.png", "two_cutout.png", "two_labels.png"]


def test_detect_pairs_depth_files_by_name(tmp_path):
    for name, millimetres in (("1", 700), ("2", 1400)):
        save_image(tmp_path / f"{name}-color.png")
        save_image(tmp_path / f"{name}-depth.png", np.full((240, 240), millimetres, np.uint16))
    process = run_detect(tmp_path, "--depth", tmp_path, "--intrinsics", "200,200,120,120", "--json")
    grasps = [json.loads(line)["objects"][0]["grasp"] for line in process.stdout.splitlines()]
    assert [grasp["position"][2] for grasp in grasps] == pytest.approx([0.7, 1.4], abs=0.01)
    for options, cause in (
        (["--depth", tmp_path], "needs --intrinsics"),
        (["--depth", tmp_path / "1-depth.png", "--intrinsics", "200,200,120,120"], "for 3 images"),
        (["--depth", tmp_path / "missing"], "no such file"),
    ):
        process = run_detect(tmp_path, *options)
        assert (process.returncode, cause in process.stderr) == (2, True), process.stderr


def test_outputs_do_not_collide_and_are_not_read_as_inputs(tmp_path):
    inputs = [
        save_image(tmp_path / name) for name in ("dog.jpg", "dog.png", "dog_mask.png", "b/dog.jpg")
    ]
    before = [path.read_bytes() for path in inputs]
    runs = [run_detect(tmp_path, "--out", tmp_path, "--overwrite").stdout for _ in range(2)]
    assert runs[0] == runs[1] != ""
    assert [path.read_bytes() for path in inputs] == before
    assert len(list(tmp_path.rglob("[!.]*.*"))) == 3 * len(inputs)


def test_detect_writes_one_directory_per_bag(tmp_path):
    message = "/image", IMAGE, 10**9, "camera", make_image_fields(load_photo("coffee"), "rgb8")
    for day in ("monday", "tuesday"):
        (tmp_path / day).mkdir()
        write_bag(tmp_path / day / "bag", [message])
    command = tmp_path / "*day/bag", "--out", tmp_path / "out", "--save", "mask"
    assert run_detect(*command).returncode == 0
    saved = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png"))
    assert saved == ["out/monday/bag/000000_mask.png", "out/tuesday/bag/000000_mask.png"]
    (tmp_path / saved[1]).write_text("mine")
    assert run_detect(*command).returncode == 2


def test_detect_exits_before_inference_if_user_file_conflicts(tmp_path):
    images = [save_image(tmp_path / name) for name in ("a.jpg", "b.jpg")]
    user_bytes = save_image(tmp_path / "out/b_mask.png").read_bytes()
    process = run_detect(*images, "--out", tmp_path / "out")
    assert (process.returncode, process.stdout, "b_mask.png exists" in process.stderr) == (
        2,
        "",
        True,
    )
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [user_bytes]
    assert run_detect(*images, "--out", tmp_path / "out", "--overwrite").returncode == 0
    assert Image.open(tmp_path / "out/b_mask.png").mode == "L"


@pytest.mark.parametrize(
    "arguments",
    [
        "detect",
        "detect a.jpg --tau 7",
        "detect a.jpg --save mask",
        "detect a.jpg --size big",
        "detect a.jpg --point 7",
        "detect a.jpg --box 1,2,3,nan",
        "detect a.jpg --intrinsics 1,1,1,1",
        "video a.mp4 --mot",
        "live a.mp4 --camera-size big",
        "label . --out out --format xml",
        "eval . --prompt wish",
        "bench --frame 7",
    ],
)
def test_usage_error_exits_with_status_2(arguments, tmp_path):
    process = call_cli(*arguments.split(), cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
