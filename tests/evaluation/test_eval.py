import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import render_frame
from tests.support.samples import call_cli, get_data_path, load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.evaluation.datasets import open_dataset
from tokencut_rt.evaluation.paper import get_paper_scores
from tokencut_rt.evaluation.prompts import simulate_click
from tokencut_rt.evaluation.scoring import ImageScorer, PromptScorer, get_evaluation_settings
from tokencut_rt.evaluation.video_datasets import VideoScorer, open_video_dataset
from tokencut_rt.io.sinks.coco import encode_mask

VOC_XML = """<annotation><size><width>240</width><height>240</height></size><object>
<part><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
<bndbox><xmin>11</xmin><ymin>21.0</ymin><xmax>100</xmax><ymax>200</ymax></bndbox></object></annotation>"""


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        Image.fromarray(content).save(path)
    return path


def run_scorer(cut, dataset):
    scorer = ImageScorer(cut, dataset)
    assert not any(scorer.run())
    return scorer.compute_scores()


def test_open_dataset_reads_official_voc_layout(tmp_path):
    root = tmp_path / "VOC2007"
    for name in ("a", "b"):
        write_file(root / "Annotations" / f"{name}.xml", VOC_XML)
        write_file(root / "JPEGImages" / f"{name}.jpg", load_photo())
    write_file(root / "ImageSets/Main/trainval.txt", "b\n")
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.image.name, sample.boxes.tolist()) == ("b.jpg", [[10, 20, 100, 200]])
    windows_list = write_file(tmp_path / "list.txt", "\ufeffJPEGImages\\a.JPG \r\n\r\nb\r\nb\r\n")
    assert len(open_dataset(root, image_list=windows_list).samples) == 2
    with pytest.raises(TokenCutError, match="no entry for 'c'"):
        open_dataset(root, image_list=write_file(windows_list, "c"))
    write_file(root / "Annotations/b.xml", VOC_XML.replace("21.0", "21,0"))
    with pytest.raises(TokenCutError, match=r"b\.xml.*<ymin>.*21,0"):
        open_dataset(root)


def test_open_dataset_reads_official_coco_layout(tmp_path):
    images = [
        {"id": n, "file_name": f"COCO_{n}.jpg", "width": 240, "height": 240} for n in range(4)
    ]
    boxes = [{"image_id": n, "bbox": [1, 2, 3, 4], "iscrowd": int(n == 1)} for n in (0, 1, 3)]
    write_file(
        tmp_path / "annotations/instances_train2014.json",
        json.dumps({"images": images, "annotations": boxes}),
    )
    image = write_file(tmp_path / "train2014/COCO_0.jpg", load_photo())
    image_list = write_file(
        tmp_path / "20k.txt", "".join(f"train2014/COCO_{n}.jpg\n" for n in range(3))
    )
    sample, crowd, empty = open_dataset(tmp_path, image_list=image_list).samples
    assert len(crowd.boxes) == len(empty.boxes) == 0
    assert (sample.image, sample.boxes.tolist()) == (image, [[1, 2, 4, 6]])


def test_scorer_accepts_0_1_masks_that_ignore_exif_orientation(tmp_path, small_cut):
    cut, pixels, exif = small_cut, load_photo("coffee", (224, 320)), Image.Exif()
    exif[0x0112] = 6
    write_file(tmp_path / "DUTS-TE-Mask/a.png", cut(pixels).mask.astype(np.uint8))
    Image.fromarray(pixels).save(write_file(tmp_path / "DUTS-TE-Image/a.png", ""), exif=exif)
    assert run_scorer(cut, open_dataset(tmp_path)) == pytest.approx(
        {"max F": 100, "IoU": 100, "accuracy": 100, "thin-pixel recall": 100}
    )


@pytest.mark.parametrize(
    ("kind", "root", "count", "name"),
    [
        ("voc", "v", 5011, "VOC07"),
        ("voc", "VOC2012", 100, None),
        ("saliency", "ECSSD", 1000, "ECSSD"),
        ("saliency", "mine", 1000, None),
    ],
)
def test_paper_scores_match_only_known_datasets(kind, root, count, name):
    entry = get_paper_scores(kind, count, Path(root))
    assert (entry and entry[0]) == name


def test_scorer_reports_coco_ap_and_any_box_corloc(tmp_path):
    cut = TokenCut("paper", max_objects=2, size=160)
    detections = cut(write_file(tmp_path / "a.png", load_photo()))
    left, top, right, bottom = detections.xyxy[1].tolist()
    second = {"image_id": "a", "category_id": 7, "bbox": [left, top, right - left, bottom - top]}
    second["segmentation"] = encode_mask(detections.masks[1])
    images = [{"id": "a", "file_name": "a.png", "width": 240, "height": 240}]
    write_file(tmp_path / "instances.json", json.dumps({"images": images, "annotations": [second]}))
    scores = run_scorer(cut, open_dataset(tmp_path))
    assert (scores["CorLoc, any box"], scores["mask AR"]) == (100, 100)
    assert {score for name, score in scores.items() if name.startswith("mask AR ")} == {100}
    assert scores["mask AP"] == pytest.approx(
        50 if detections.confidence[0] > detections.confidence[1] else 100
    )


def make_coco_json(**annotation):
    image = {"id": 1, "file_name": "a.png", "width": 240, "height": 240}
    annotation = {"id": 1, "image_id": 1, "bbox": [10, 20, 90, 180]} | annotation
    return json.dumps({"images": [image], "annotations": [annotation]})


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": None, "_annotations.coco.json": make_coco_json()},
        {"valid/a.png": None, "valid/_annotations.coco.json": make_coco_json()},
        {
            "images/a.png": None,
            "annotations/instances_default.json": make_coco_json(segmentation=[[]]),
        },
        {"a.png": None, "a.xml": VOC_XML, "unlabelled.png": None, "classes.txt": "object"},
        {"images/a.png": None, "labels/a.xml": VOC_XML},
    ],
    ids=[
        "Roboflow",
        "Roboflow, split directories",
        "CVAT",
        "LabelImg",
        "LabelImg, separate directories",
    ],
)
def test_open_dataset_reads_annotation_tool_layouts(tmp_path, files):
    for name, content in files.items():
        write_file(tmp_path / name, content or load_photo())
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.image.name, sample.boxes.tolist()) == ("a.png", [[10, 20, 100, 200]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("masks/a.png", np.zeros((240, 240), np.uint8), "1 empty"),
        ("masks/a.png", np.full((240, 240), 255, np.uint8), "1 full"),
        ("labels/a.png", np.zeros((240, 240), np.uint8), "1 empty"),
        ("masks/a.png", np.eye(24, dtype=np.uint8), "is for 24 x 24"),
        ("masks/a.png", "?", "not an image"),
        (
            "instances.json",
            make_coco_json(segmentation=[[None, 1, 9, 1, 9, 9]]),
            "annotation 1: .*null",
        ),
        ("instances.json", make_coco_json().replace("240", "480"), "is for 480 x 480"),
    ],
)
def test_open_dataset_rejects_invalid_ground_truth(tmp_path, name, content, cause):
    write_file(tmp_path / "images/a.png", load_photo())
    write_file(tmp_path / name, content)
    with pytest.raises(TokenCutError, match=cause):
        open_dataset(tmp_path)


def test_label_images_are_scored_only_at_valid_depth(tmp_path, small_cut):
    labels = small_cut(write_file(tmp_path / "rgb/0-color.png", render_frame(9)[0])).labels.astype(
        np.uint8
    )
    labels[:8] = 2
    write_file(tmp_path / "labels/0-color.png", labels)
    scores = run_scorer(small_cut, open_dataset(tmp_path))
    assert (scores["overlap F"] < 95, scores["%75"]) == (True, 50)
    write_file(tmp_path / "depth/0-depth.png", np.uint16(800) * (labels != 2))
    expected = {"overlap F": 100, "%75": 100, "thin-pixel recall": 100}
    assert run_scorer(small_cut, open_dataset(tmp_path)) == expected


@pytest.mark.slow
def test_grasps_are_scored_with_depth(tmp_path):
    directory = get_data_path("data", "tabletop")
    options = [
        "--list",
        write_file(tmp_path / "list.txt", "learn0\nlearn10"),
        "--depth",
        directory / "depth",
    ]
    process = call_cli("eval", directory, "--preset", "objects", "--size", 322, *options, "--json")
    scores = json.loads(process.stdout)["scores"]
    assert scores["overlap F"] > 80
    assert scores["grasps on their object"] == 100


def test_simulated_click_is_on_medial_axis_of_ring():
    y, x = np.mgrid[:100, :100]
    ring = abs(np.hypot(x - 50, y - 50) - 30) < 8
    x, y = simulate_click(ring)
    assert np.hypot(x - 50, y - 50) == pytest.approx(30, abs=1)


@pytest.mark.parametrize("prompt", ["click", "box", "mask"])
def test_prompt_scorer_skips_small_objects(tmp_path, small_cut, prompt):
    frame, mask = render_frame(9)
    labels = mask.astype(np.uint8)
    labels[:8, :8] = 2
    write_file(tmp_path / "rgb/a.png", frame)
    write_file(tmp_path / "labels/a.png", labels)
    scorer = PromptScorer(small_cut, open_dataset(tmp_path), prompt)
    assert not any(scorer.run())
    assert scorer.compute_scores()["mean IoU"] > 60


def test_coco_evaluation_lowers_default_detector_confidence(tmp_path):
    write_file(tmp_path / "a.png", load_photo())
    write_file(tmp_path / "instances.json", make_coco_json())
    dataset = open_dataset(tmp_path)
    assert get_evaluation_settings(dataset, {"preset": "objects"})["min_confidence"] == 0.05
    for keywords in ({"preset": "objects", "min_confidence": 0.5}, {"preset": "best"}, {}):
        assert get_evaluation_settings(dataset, keywords) == keywords


def make_video_layout(kind, index, mask):
    grey = mask * np.uint8(255)
    half_masks = grey * (np.arange(160) < 80)[:, None], grey * (np.arange(160) >= 80)[:, None]
    return {
        "davis": (f"JPEGImages/480p/cat/{index:05d}.jpg", {f"Annotations/480p/cat/{index:05d}.png": mask.astype(np.uint8)}),
        "segtrack": (f"JPEGImages/cat/c_{index:05d}.png", {f"GroundTruth/cat/{n}/{index:03d}.png": h for n, h in enumerate(half_masks)}),
        "fbms": (f"Testset/cat/cat_{index:04d}.jpg", {
            f"Testset/cat/GroundTruth/cat_{index:04d}_gt.ppm": np.dstack([255 - grey, 255 - grey, grey | 255]),
            f"Testset/cat/GroundTruth/cat_{index:04d}_PROB_gt.ppm": np.dstack([grey * 0] * 3),
        } if index % 2 else {}),
        "fbms, pgm": (f"cat/cat_{index:02d}.jpg", {f"cat/GroundTruth/cat_{index:03d}.pgm": grey // 4}),
    }[kind]  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "prompt"),
    [
        ("davis", None),
        ("davis", "click"),
        ("segtrack", None),
        ("fbms", "mask"),
        ("fbms, pgm", None),
    ],
)
def test_video_scorer_reads_each_dataset_layout(small_cut, tmp_path, kind, prompt):
    for index in range(2):
        frame, mask = render_frame(index)
        frame_name, masks = make_video_layout(kind, index, mask)
        for name, pixels in {frame_name: frame, **masks}.items():
            write_file(tmp_path / name, pixels)
    scorer = VideoScorer(small_cut, open_video_dataset(tmp_path), prompt)
    assert not any(scorer.run())
    assert scorer.compute_scores()["Jaccard"] > 50
