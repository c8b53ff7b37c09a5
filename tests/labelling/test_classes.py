"""`label --gallery` and `label --clusters`."""

import json
import sqlite3
import tracemalloc
from contextlib import closing, contextmanager

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.labelling.helpers import list_files
from tests.support.galleries import get_replaying_cut, render_sprites, write_class_directories
from tests.support.samples import call_cli
from tokencut_rt.labelling import clustering, run
from tokencut_rt.labelling.yolo_files import format_data_yaml

CAT = "no: #ü [x]"


@pytest.fixture
def run_label(tmp_path, monkeypatch):
    """Return a function that labels three scenes into `tmp_path / "out"`."""

    @contextmanager
    def reuse_cut(gallery=None, **keywords):
        (cut := get_replaying_cut()).configure(gallery=gallery)
        yield cut
        cut.configure(gallery=None)

    monkeypatch.setattr(run, "TokenCut", reuse_cut)
    (tmp_path / "source").mkdir()
    for name, sprites in {"a": ("cat", "cup"), "b": ("cat",), "c": ("cup",)}.items():
        Image.fromarray(render_sprites(*sprites)).save(tmp_path / f"source/{name}.png")
    options = "--out", tmp_path / "out", "--format", "yolo", "--val", 0, "--size", 224
    return lambda *more: call_cli("label", tmp_path / "source", *options, *more)


def read_classes(directory):
    """Return each image's class names from left to right, on which the COCO and YOLO files agree."""
    names = yaml.safe_load((directory / "data.yaml").read_text())["names"]
    classes = {}
    for path in directory.glob("labels/*/*"):
        rows = sorted(map(str.split, path.read_text().splitlines()), key=lambda row: row[1])
        classes[path.stem] = [names[int(row[0])] for row in rows]
    for file_name in ("instances.json", "annotations/instances_train.json"):
        coco = json.loads((directory / file_name).read_text())
        assert [(item["id"], item["name"]) for item in coco["categories"]] == [*enumerate(names, 1)]
        objects = sorted(coco["annotations"], key=lambda item: (item["image_id"], item["bbox"]))
        expected = [name for stem in sorted(classes) for name in classes[stem]]
        assert [names[item["category_id"] - 1] for item in objects] == expected
    return classes


def test_gallery_names_classes_and_must_not_change(run_label, tmp_path):
    gallery = write_class_directories(tmp_path / "gallery", {CAT: "cat"})
    assert run_label("--gallery", gallery).returncode == 0
    assert read_classes(tmp_path / "out") == {"a": [CAT, "object"], "b": [CAT], "c": ["object"]}
    assert run_label("--gallery", gallery, "--clusters", 1).returncode == 0
    assert read_classes(tmp_path / "out")["a"] == [CAT, "cluster_0"]

    write_class_directories(gallery, {"cup": "cup"})
    for options in (("--gallery", gallery), ()):
        assert "other settings (gallery was" in run_label(*options).stderr
    assert run_label("--gallery", gallery, "--overwrite").returncode == 0
    assert read_classes(tmp_path / "out") == {"a": [CAT, "cup"], "b": [CAT], "c": ["cup"]}
    assert not (tmp_path / "out/clusters").exists()


def test_unnamed_objects_do_not_join_a_gallery_class_of_the_same_name(run_label, tmp_path):
    run_label("--gallery", write_class_directories(tmp_path / "gallery", {"object": "cat"}))
    assert read_classes(tmp_path / "out")["a"] == ["object", "object_2"]


def test_clusters_group_like_objects_and_keep_their_ids(run_label, tmp_path):
    assert run_label("--clusters", 2).returncode == 0
    classes = read_classes(out := tmp_path / "out")
    assert classes["a"] == classes["b"] + classes["c"]
    assert sorted(classes["a"]) == ["cluster_0", "cluster_1"]
    assert list_files(out / "clusters") == ["cluster_0.jpg", "cluster_1.jpg"]
    assert np.asarray(Image.open(out / "clusters/cluster_1.jpg")).std() > 20

    for name, original in (("d", "b"), ("e", "c"), ("f", "c")):
        Image.open(tmp_path / f"source/{original}.png").save(tmp_path / f"source/{name}.bmp")
    assert run_label().returncode == 0
    assert read_classes(out) == classes | {"d": classes["b"], "e": classes["c"], "f": classes["c"]}

    (out / "labels/train/b.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    assert "b.txt was edited, and --clusters 3" in run_label("--clusters", 3).stderr


def test_run_without_stored_embeddings_is_clustered(run_label, tmp_path):
    run_label("--preset", "objects")
    with closing(sqlite3.connect(tmp_path / "out/journal.sqlite")) as database, database:
        database.execute("UPDATE images SET label = json_remove(label, '$.embeddings')")
    process = run_label("--clusters", 9)
    assert (process.returncode, "only 4 of the 9" in process.stderr) == (0, True)
    assert len({name for names in read_classes(tmp_path / "out").values() for name in names}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--clusters", -1), "from 0 to 500"), (("--clusters", 2, "--preset", "paper"), "'detector'")],
)
def test_invalid_clusters_are_refused(run_label, tmp_path, options, message):
    assert message in run_label(*options).stderr
    assert not (tmp_path / "out").exists()


def test_class_names_stay_text_in_data_yaml():
    names = ["no", "1e3", "~", " a ", "🔩", "!!python/name:os", "word " * 40]
    names += [f"{chr(code)}a{chr(code)}" for code in (*range(1, 256), 0x2028, 0xFEFF, 0xFFFF)]
    text = format_data_yaml(True, names)
    assert (text.isascii(), yaml.safe_load(text)["names"]) == (True, names)


def test_k_means_finds_unequal_groups_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_SAMPLED_OBJECTS", 300)
    random, centres = np.random.default_rng(0), np.eye(4, 64)
    groups = np.repeat([3, 2, 1, 0], [500, 1000, 2000, 4000])
    tracemalloc.start()
    rows = (centres[group] + random.normal(0, 0.03, 64) for group in groups)
    centroids = clustering.compute_centroids(rows, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(centroids, centres, atol=0.05)
    assert peak < 1e6
