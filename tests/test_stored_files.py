"""Files that earlier releases stored still open. tests/stored/README.md says how they were made."""

import json
import lzma
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
from PIL import Image

from benchmarks.gpu_goals import evaluate_goals
from tests.export.helpers import load_runner
from tests.support.samples import ROOT, call_cli
from tokencut_rt import TokenCut, export_model
from tokencut_rt.labelling.reader import read_label_run
from tokencut_rt.models import hub

STORED = ROOT / "tests/stored"
RELEASES = ["0.1.0", "0.2.0"]
ANSWERS = json.loads((STORED / "0.2.0/answers.json").read_text())
# Release 0.1.0's results for scikit-image's `coffee`.
COFFEE_BOX = [75, 80, 375, 400]
COFFEE_BOX_WITH_HEAD = [375, 320, 450, 400]
IMAGE_MTIME_NS = 10**18  # of the images when release 0.2.0 labelled them
LABEL_COMMAND = (
    *("label", "images", "--out", "labelled", "--device", "cpu"),
    *("--backbone", "tiny-vit", "--detector", "detector.safetensors"),
)


@pytest.fixture
def release():
    return "0.2.0"


@pytest.fixture(autouse=True)
def stored_copy(release, tmp_path, monkeypatch):
    """Change to a copy of the release's files, with an empty cache and no access to the hub."""
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "download_file", lambda *_: pytest.fail("the hub was contacted"))
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / "stored"))
    shutil.copytree(STORED / "0.1.0/tiny-vit", "tiny-vit", dirs_exist_ok=True)
    for path in Path().glob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))


@pytest.fixture
def label_run():
    """Restore the image directory's absolute path and the modification times, which Git loses."""
    for image in Path("images").iterdir():
        os.utime(image, ns=(IMAGE_MTIME_NS, IMAGE_MTIME_NS))
    with closing(sqlite3.connect("labelled/journal.sqlite")) as journal, journal:
        description = json.loads(journal.execute("SELECT description FROM run").fetchone()[0])
        description["folder"] = str(Path("images").resolve())
        journal.execute("UPDATE run SET description = ?", [json.dumps(description)])
    return Path("labelled")


def read_files(directory, pattern="*"):
    paths = (path for path in Path(directory).glob(pattern) if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_json(path):
    return json.loads(Path(path).read_text())


def find_coffee_box(backbone, **settings):
    cut = TokenCut("paper", backbone=backbone, size=128, device="cpu", **settings)
    return cut(skimage.data.coffee()).xyxy[0].tolist()


def assert_matches_answer(answer, boxes, scores, masks):
    np.testing.assert_allclose(boxes, answer["xyxy"], atol=1)
    np.testing.assert_allclose(scores, answer["confidence"], atol=2e-3)
    np.testing.assert_allclose(masks.sum((1, 2)), answer["area"], rtol=0.01)


def assert_reproduces_answers(case, **settings):
    cut = TokenCut(device="cpu", **settings)
    for name, answer in ANSWERS[case].items():
        found = cut(Path("images", name))
        assert_matches_answer(answer, found.xyxy, found.confidence, found.masks)
    return cut


@pytest.mark.parametrize("release", ["0.1.0"])
class TestRelease010:
    @pytest.mark.parametrize("precision", ["fp32", "int8"])
    def test_exported_directory_reproduces_box_and_is_not_modified(self, precision):
        assert find_coffee_box("exported", precision=precision) == COFFEE_BOX
        assert read_files("exported") == read_files(STORED / "0.1.0/exported")

    @pytest.mark.parametrize("backbone", ["tiny-vit", "exported"])
    def test_prior_head_reproduces_box(self, backbone):
        assert find_coffee_box(backbone, prior="head.json") == COFFEE_BOX_WITH_HEAD


@pytest.mark.parametrize("release", RELEASES)
def test_calibration_is_found_in_exported_directory_and_in_cache(tmp_path):
    (calibration,) = Path("exported").glob("calibration-*")
    settings = {"precision": "int8", "device": "cpu"}
    assert TokenCut(backbone="exported", **settings).model.get_calibration_path() == calibration
    cached = Path(shutil.copy(calibration, tmp_path / "cache"))
    assert TokenCut(backbone="tiny-vit", **settings).model.get_calibration_path() == cached
    assert find_coffee_box("tiny-vit", precision="int8") == COFFEE_BOX


@pytest.mark.parametrize("release", RELEASES)
def test_bench_compares_with_stored_report():
    options = "--frame", "64x64", "--runs", 1, "--precision", "fp32", "--prior", "none", "--json"
    comparison = "--compare", "bench.json", "--tolerance", 1e6
    result = call_cli("bench", "--backbone", "tiny-vit", *options, *comparison)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout).keys() >= read_json("bench.json").keys()


@pytest.mark.parametrize(("case", "precision"), [("exported", "fp32"), ("calibration", "int8")])
def test_exported_directory_starts_offline_with_outdated_graph_key(case, precision, tmp_path):
    shutil.rmtree("tiny-vit")
    settings = {"preset": "paper", "engine": "openvino", "precision": precision}
    cut = assert_reproduces_answers(case, backbone="exported", **settings)
    assert cut.model.get_onnx_path(precision).parent == tmp_path / "cache"
    assert read_files("exported") == read_files(STORED / "0.2.0/exported")


def test_export_replaces_outdated_files_listed_in_output_manifest():
    outdated_graphs = set(Path("exported").glob("*.onnx"))
    (calibration,) = Path("exported").glob("calibration-*")
    export_model("exported", backbone="tiny-vit", preset="paper", size_wh=(128, 96), device="cpu")
    assert {path.name.partition("-")[0] for path in outdated_graphs if path.exists()} == {
        "keys_int8"
    }
    assert calibration.exists()
    assert_reproduces_answers("exported", preset="paper", backbone="exported")


@pytest.mark.parametrize("backbone", ["tiny-vit", "exported"])
def test_prior_head_with_presence_unit_reproduces_answers(backbone):
    settings = {"backbone": backbone, "precision": "fp32", "size": 224}
    cut = assert_reproduces_answers("head", prior="head.json", **settings)
    stored = read_json("head.json")
    units = cut.pipeline.cut_segmenter.prior_head.units
    np.testing.assert_array_equal(units, np.float32([stored["parameters"], *stored["presence"]]))


@pytest.mark.parametrize("engine", ["openvino", pytest.param("torch", marks=pytest.mark.slow)])
def test_detector_reproduces_answers(engine):
    if engine == "torch":
        pytest.importorskip("timm")
    settings = {"backbone": "tiny-vit", "engine": engine, "precision": "fp32", "size": 224}
    cut = assert_reproduces_answers("detector", detector="detector.safetensors", **settings)
    assert cut.model.detector.training["images"] == 48


@pytest.mark.slow
def test_single_file_model_reproduces_answers_and_has_same_interface_as_new_export():
    export_model(onnx="new.onnx", backbone="tiny-vit", preset="paper", size_wh=(128, 96))
    for run in map(load_runner, ("model.onnx", "new.onnx")):
        for name, answer in ANSWERS["model.onnx"].items():
            boxes, scores, masks, _ = run(np.asarray(Image.open(Path("images", name)))[None])
            assert_matches_answer(answer, boxes[0], scores[0], masks[0])
    old, new = onnx.load("model.onnx"), onnx.load("new.onnx")
    assert [*old.graph.input, *old.graph.output] == [*new.graph.input, *new.graph.output]
    assert {item.key for item in old.metadata_props} <= {item.key for item in new.metadata_props}


def test_label_run_is_read_as_training_data(label_run):
    areas = [area for item in read_label_run(label_run) for area in item.decode_masks().sum((1, 2))]
    assert areas == [
        item["area"] for item in read_json(label_run / "instances.json")["annotations"]
    ]
    assert len(areas) == 3


def test_label_run_resumes_with_its_labels_split_and_corrections(label_run):
    (label_run / "labels/train/0.txt").write_text("0 0.1 0.1 0.9 0.1 0.5 0.9\n")
    labels = read_files(label_run, "labels/*/*")
    annotations = read_json(label_run / "instances.json")["annotations"]
    shutil.copy("images/3.png", "images/4.png")
    result = call_cli(*LABEL_COMMAND)
    assert result.returncode == 0, result.stderr
    assert read_json(label_run / "instances.json")["annotations"][:-1] == annotations
    assert read_files(label_run, "labels/*/[0-3].txt") == labels
    assert len(read_files(label_run, "labels/*/4.txt")) == 1


def test_output_manifest_detects_edited_file(label_run):
    (label_run / "instances.json").write_text("{}")
    result = call_cli(*LABEL_COMMAND)
    assert result.returncode == 2
    assert "edited" in result.stderr
    assert (label_run / "instances.json").read_text() == "{}"


def test_gpu_check_report_yields_stored_goal_values():
    report = read_json("gpu-check.json")
    figures = {name: step.get("figures", {}) for name, step in report["steps"].items()}
    figures["frame"] = figures[f"frame, {report['fastest engine']}"]
    goals = evaluate_goals(figures, report["machine"]["gpus"][0])
    for name, stored in report["goals for an H100"].items():
        assert (goals[name]["figure"], goals[name]["verdict"]) == (
            stored["figure"],
            stored["verdict"],
        )
