import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.galleries import (
    SCENE_HW,
    get_replaying_cut,
    render_sprites,
    write_class_directories,
)
from tests.support.samples import call_cli
from tokencut_rt import Gallery
from tokencut_rt.io.sinks.coco import encode_mask

OPTIONS = "--size", SCENE_HW[1], "--precision", "fp32", "--device", "cpu"


@pytest.fixture(autouse=True)
def _share_engine(monkeypatch, tmp_path):
    engine = get_replaying_cut().engine
    monkeypatch.setattr("tokencut_rt.api.tokencut.open_engine", lambda *arguments: engine)
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "parts", {"cat": "cat", "[b]cup": "cup"})
    Image.fromarray(render_sprites("cat", "cup")).save("scene.png")


def detect_names(*options):
    process = call_cli("detect", "scene.png", "--preset", "objects", "--json", *OPTIONS, *options)
    objects = sorted(json.loads(process.stdout)["objects"], key=lambda item: item["xyxy"])
    return [item["class_name"] for item in objects]


def test_gallery_of_a_directory_names_objects():
    process = call_cli("gallery", "parts", *OPTIONS)
    assert (process.returncode, process.stdout) == (0, "gallery.safetensors\n")
    assert "'[b]cup': 1 example\n" in process.stderr
    assert "warning" not in process.stderr
    assert Image.open("gallery.safetensors.jpg").size == (324, 194)
    assert detect_names("--gallery", "gallery.safetensors") == ["cat", "[b]cup"]
    assert detect_names("--gallery", "parts", "--classes", "cat") == ["cat"]


def test_confusable_classes_get_a_warning():
    shutil.copytree("parts/cat", "parts/kitten")
    process = call_cli("gallery", "parts", *OPTIONS)
    assert "warning: the examples do not tell 'cat' from 'kitten'" in process.stderr


def test_failed_examples_are_all_named_and_keep_the_old_gallery(tmp_path):
    call_cli("gallery", "parts", *OPTIONS)
    expected = (tmp_path / "gallery.safetensors").read_bytes()
    Image.new("RGB", SCENE_HW[::-1], "white").save("parts/cat/blank.png")
    (tmp_path / "parts/cat/broken.jpg").write_text("no image")
    process = call_cli("gallery", "parts", *OPTIONS)
    assert process.returncode == 1
    assert all(text in process.stderr for text in ("blank.png", "broken.jpg", "2 of 4 examples"))
    assert (tmp_path / "gallery.safetensors").read_bytes() == expected


def test_prompt_extends_a_gallery_that_a_rebuild_does_not_replace():
    get_replaying_cut().create_gallery("parts").save("gallery.safetensors")
    assert "--overwrite" in call_cli("gallery", "parts", *OPTIONS).stderr
    arguments = "gallery.safetensors", "scene.png", "--name", "cat", "--point", "56,56"
    assert call_cli("gallery", *arguments, *OPTIONS).returncode == 0
    examples = Gallery.load("gallery.safetensors").examples
    assert [example.source for example in examples] == ["1.png", "1.png", "scene.png"]
    np.testing.assert_allclose(examples[-1].xyxy, (16, 16, 96, 96), atol=6)


@pytest.mark.parametrize(
    "arguments",
    [
        ["scene.png"],
        ["scene.png", "--name", " "],
        ["parts", "--name", "cat"],
        ["parts", "--point", "1,2"],
        ["missing"],
    ],
)
def test_invalid_arguments_are_usage_errors(arguments):
    assert call_cli("gallery", *arguments).returncode == 2


@pytest.mark.slow
def test_label_run_gives_its_renamed_categories(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("1.png", "2.png"):
        shutil.copy("scene.png", f"photos/{name}")
    assert (
        call_cli("label", "photos", "--out", "run", "--preset", "objects", *OPTIONS).returncode == 0
    )
    assert "has no named object" in call_cli("gallery", "run", *OPTIONS).stderr
    path = tmp_path / "run/instances.json"
    coco = json.loads(path.read_text())
    coco["categories"].append({"id": 7, "name": "cup"})
    for annotation in coco["annotations"]:
        annotation["category_id"] = 7 if annotation["bbox"][0] > 100 else 1
    path.write_text(json.dumps(coco))
    assert call_cli("gallery", "run", "--max-examples", 1, *OPTIONS).returncode == 0
    assert len(Gallery.load("gallery.safetensors")) == 1
    assert detect_names("--gallery", "gallery.safetensors") == [None, "cup"]


def write_dataset(directory):
    """Write three copies of the scene with instance and class images, and as a COCO file."""
    scene = render_sprites("cat", "cup")
    labels = np.uint8((scene != 205).any(2) * (1 + (np.arange(SCENE_HW[1]) > 112)))
    for name, pixels in (("rgb", scene), ("labels", labels), ("classes", labels * 4)):
        (directory / name).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    annotations = [
        {"image_id": 1, "category_id": label, "segmentation": encode_mask(labels == label)}
        for label in (1, 2)
    ]
    images = [{"id": 1, "file_name": "rgb/0.png", "width": SCENE_HW[1], "height": SCENE_HW[0]}]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "mug"}]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco.json").write_text(json.dumps(coco))


def test_eval_scores_drawn_examples_and_a_gallery(tmp_path):
    write_dataset(tmp_path / "data")
    expected = {"closed-set accuracy": 100, "right name": 100, "wrong name": 0}
    process = call_cli("eval", "data", "--examples", 1, "--json", *OPTIONS)
    assert json.loads(process.stdout)["scores"] == expected | {"unknown stays unnamed": 100}
    arguments = "eval", "data", "--gallery", "parts", "--json", *OPTIONS
    process = call_cli(*arguments, "--annotations", "data/coco.json")
    assert json.loads(process.stdout)["scores"] == expected | {"unknown stays unnamed": 0}
    assert "none of the dataset's classes ('4', '8')" in call_cli(*arguments).stderr
    assert call_cli(*arguments, "--examples", 1).returncode == 2
    assert "at least 4 images each" in call_cli("eval", "data", "--examples", 2, *OPTIONS).stderr
    shutil.rmtree("data/classes")
    assert "has no masks with classes" in call_cli(*arguments).stderr
