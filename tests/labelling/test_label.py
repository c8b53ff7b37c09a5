import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.labelling.helpers import SIZE_OPTION, list_files, run_label, write_image
from tests.support.footage import render_frame
from tests.support.samples import run_cli
from tokencut_rt import TokenCutError
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.labelling import coco_files, ray_backend
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.journal import JournalEntry, open_journal
from tokencut_rt.labelling.reader import read_label_run
from tokencut_rt.labelling.split import split_dataset
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

pytestmark = pytest.mark.usefixtures("engine_keywords")


@pytest.fixture(scope="module")
def image_tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for index in range(24):
        write_image(root / "abé"[index % 3] / f"{index // 3}.png", index)
    Image.new("RGB", (50, 50)).save(root / "a/blank.png")
    return root


@pytest.fixture(scope="module")
def finished_run(image_tree, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("labels")
    assert run_label(image_tree, output_directory, "--format", "yolo-seg").returncode == 0
    return output_directory


def test_pycocotools_loads_exact_masks(image_tree, finished_run, tiny_cut):
    coco = COCO(finished_run / "instances.json")
    assert (len(coco.imgs), len(coco.anns)) == (25, 24)
    assert coco.dataset["info"]["precision"] == tiny_cut.engine.precision
    for annotation in list(coco.anns.values())[::13]:
        detections = tiny_cut(image_tree / coco.imgs[annotation["image_id"]]["file_name"])
        assert (coco.annToMask(annotation) == detections.mask).all()
        assert annotation["score"] == pytest.approx(detections.confidence[0], abs=1e-4)


def test_subsets_have_expected_sizes_and_accurate_polygons(image_tree, finished_run, tiny_cut):
    train, val = (
        COCO(finished_run / f"annotations/instances_{name}.json") for name in ("train", "val")
    )
    assert (len(train.imgs), len(val.imgs)) == (22, 3)
    annotation = val.anns[1]
    image = finished_run / "images/val" / val.imgs[annotation["image_id"]]["file_name"]
    assert image.read_bytes() == (image_tree / "a/1.png").read_bytes()
    assert compute_mask_iou(val.annToMask(annotation) > 0, tiny_cut(image).mask) > 0.97


def test_supervision_loads_coco_and_yolo(image_tree, finished_run, tiny_cut):
    datasets = pytest.importorskip("supervision").DetectionDataset
    expected = tiny_cut(image_tree / "a/1.png")
    yolo = [str(finished_run / name) for name in ("images/val", "labels/val", "data.yaml")]
    loaded = datasets.from_yolo(*yolo, force_masks=True).annotations[f"{yolo[0]}/a_1.png"]
    np.testing.assert_allclose(loaded.xyxy, expected.xyxy, atol=1)
    assert compute_mask_iou(loaded.mask[0], expected.mask) > 0.95
    coco = datasets.from_coco(
        str(image_tree), str(finished_run / "instances.json"), force_masks=True
    )
    assert (coco.annotations[str(image_tree / "a/1.png")].mask == expected.masks).all()


def test_reader_falls_back_to_copies_when_sources_are_deleted(image_directory, tmp_path, tiny_cut):
    run_label(image_directory, tmp_path / "out")
    expected = tiny_cut(image_directory / "b.png")
    shutil.rmtree(image_directory)
    item = read_label_run(tmp_path / "out")[1]
    assert item.image == tmp_path / "out/images/val/b.png"
    assert (item.decode_masks() == expected.masks).all()
    assert item.scores == pytest.approx(expected.confidence, abs=1e-4)


def test_glob_names_are_relative_to_glob_root(image_tree, tmp_path):
    assert run_label(image_tree / "[ab]/0.png", tmp_path).returncode == 0
    expected = [image_tree / "a/0.png", image_tree / "b/0.png"]
    assert [item.image for item in read_label_run(tmp_path)] == expected
    assert run_label(image_tree / "a/0.png", tmp_path).returncode == 2


def test_edited_labels_are_preserved_by_later_runs(image_directory, tmp_path):
    output_directory = tmp_path / "out"
    run_label(image_directory, output_directory, "--format", "yolo")
    edits = {
        output_directory / "labels/train/a.txt": "0 0.5 0.5 0.1 0.1\n",
        output_directory / "data.yaml": "names: [cat]\n",
    }
    for path, text in edits.items():
        path.write_text(text)
    (image_directory / "c.png").unlink()
    (output_directory / "images/train/c.png").unlink()
    write_image(image_directory / "0.png", 4)
    process = run_label(image_directory, output_directory)
    assert (process.returncode, "a.txt was edited" in process.stderr) == (0, True)
    assert {path: path.read_text() for path in edits} == edits
    assert list_files(output_directory / "labels") == ["train/0.txt", "train/a.txt", "val/b.txt"]
    assert list_files(output_directory / "images") == ["train/0.png", "train/a.png", "val/b.png"]
    assert run_label(image_directory, output_directory, "--overwrite").returncode == 0
    assert "images/val" in (output_directory / "data.yaml").read_text()
    assert list_files(archive := output_directory / "superseded") == [
        "data.yaml",
        "labels/train/a.txt",
    ]
    assert (archive / "data.yaml").read_text() == "names: [cat]\n"


@pytest.mark.parametrize("name", ["instances.json", "annotations/instances_val.json"])
def test_edited_aggregate_file_aborts_run_before_inference(
    image_directory, tmp_path, name, engine_keywords
):
    run_label(image_directory, tmp_path / "out")
    (tmp_path / "out" / name).write_text("corrected")
    write_image(image_directory / "d.png", 4)
    process = run_label(image_directory, tmp_path / "out")
    assert (process.returncode, len(engine_keywords)) == (2, 1)
    assert "--overwrite" in process.stderr
    assert (tmp_path / "out" / name).read_text() == "corrected"


@pytest.mark.parametrize(
    "name", ["instances.json", "failed.jsonl", "labels/a.txt", "images/val/a.png"]
)
def test_foreign_dataset_is_not_overwritten(image_directory, tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("existing annotations")
    assert run_label(image_directory, tmp_path / "out", "--format", "yolo").returncode == 2
    assert (list_files(tmp_path / "out"), path.read_text()) == ([name], "existing annotations")


@pytest.mark.parametrize("output_directory", ["images", "images/run", "."])
def test_run_inside_source_directory_skips_generated_images(
    image_directory, tmp_path, output_directory
):
    image_directory = image_directory.rename(tmp_path / "images")
    for _ in range(2):
        assert "3 images labelled" in run_label(image_directory, tmp_path / output_directory).stderr


def test_resume_rejects_changed_settings_and_reuses_stored_precision(
    image_directory, tmp_path, tiny_cut, engine_keywords
):
    output_directory = tmp_path / "out"
    run_label(image_directory, output_directory)
    other_precision = "bf16" if tiny_cut.engine.precision == "fp32" else "fp32"
    for options, cause in (
        (["--precision", other_precision], f"precision was '{tiny_cut.engine.precision}'"),
        (["--tau", "0.3"], "tau was None"),
        (["--val", "0.5"], "--val 0.1"),
    ):
        process = run_label(image_directory, output_directory, *options)
        assert (process.returncode, cause in process.stderr) == (2, True), process.stderr
    write_image(image_directory / "d.png", 4)
    assert run_label(image_directory, output_directory).returncode == 0
    precisions = [keywords.get("precision") for keywords in engine_keywords]
    assert precisions == [None, tiny_cut.engine.precision]
    options = "--tau", "0.3", "--val", "0.5", "--overwrite"
    assert run_label(image_directory, output_directory, *options).returncode == 0
    assert list_files(output_directory / "images/val") == ["b.png", "c.png"]


def test_run_handles_unreadable_modified_and_colliding_files(image_tree, tmp_path):
    (images := tmp_path / "in").mkdir()
    for index, name in enumerate(["a.png", "a.k.png", "a.jpg", os.fsdecode(b"\xff.png")]):
        write_image(images / name, index)
    (images / "bad.jpg").write_text("?")
    (images / "dangling.jpg").symlink_to("nowhere")
    output_directory = tmp_path / "out"
    assert run_label(images, output_directory, "--format", "yolo", "--val", 0).returncode == 1
    assert list_files(output_directory / "labels/train") == ["_.txt", "a.k.txt", "a.txt", "a_2.txt"]
    failed = [
        json.loads(line)["file_name"]
        for line in (output_directory / "failed.jsonl").read_text().splitlines()
    ]
    assert failed == ["bad.jpg", "dangling.jpg"]

    for name in ("bad.jpg", "a.png"):
        shutil.copy(image_tree / "a/blank.png", images / name)
    (images / "a.jpg").unlink()
    (output_directory / "images/train/a.jpg").unlink()
    (images / "dangling.jpg").unlink()
    assert run_label(images, output_directory).returncode == 0
    coco = json.loads((output_directory / "instances.json").read_text())
    assert [image["width"] for image in coco["images"]] == [224, 50, 50, 224]
    assert len(coco["annotations"]) == 2
    assert Image.open(output_directory / "images/train/a_2.png").width == 50
    assert not list(output_directory.rglob(".tokencut-*.png"))


def test_edited_copy_is_preserved_and_deep_image_is_converted(tmp_path):
    write_image(phone_image := tmp_path / "in/phone.jpg", 0)
    phone_image.write_bytes(phone_image.read_bytes() + b"a trailer")
    pixels_16_bit = render_frame(0)[0][:, :, 0].astype(np.uint16) + 8000
    Image.fromarray(pixels_16_bit).save(tmp_path / "in/thermal.png")
    assert run_label(tmp_path / "in", tmp_path / "out").returncode == 0
    copy = tmp_path / "out/images/train/phone.jpg"
    assert (copy.read_bytes(), copy.samefile(phone_image)) == (phone_image.read_bytes(), False)
    copy.write_text("repaired by a loader")
    process = run_label(tmp_path / "in", tmp_path / "out")
    assert (process.returncode, "phone.jpg was edited" in process.stderr) == (0, True)
    assert copy.read_text() == "repaired by a loader"
    copied = np.asarray(Image.open(tmp_path / "out/images/val/thermal.png"))
    assert (copied.dtype, np.ptp(copied) > 128) == (np.uint8, True)


@pytest.mark.slow
def test_killed_run_resumes_to_identical_output(image_tree, finished_run, tmp_path):
    script = f"""
import os, sys
from tokencut_rt import cli
from tokencut_rt.labelling import journal, worker
journal._COMMIT_INTERVAL_SECONDS = 0
countdown, convert = iter(range(12, -1, -1)), worker.to_coco_annotation
worker.to_coco_annotation = lambda *args: convert(*args) if next(countdown) else os.kill(os.getpid(), 9)
sys.argv[1:] = ["label", {str(image_tree)!r}, "--out", {str(tmp_path)!r}, *{SIZE_OPTION}]
cli.main()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
        assert 0 < database.execute("SELECT count(label) FROM images").fetchone()[0] < 25
    assert run_label(image_tree, tmp_path).returncode == 0
    for name in ("instances.json", "annotations/instances_val.json"):
        assert (tmp_path / name).read_bytes() == (finished_run / name).read_bytes()


@pytest.mark.slow
def test_full_disk_is_reported_and_run_resumes(image_tree, finished_run, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    process = run_cli(
        "label", image_tree, "--out", tmp_path, *SIZE_OPTION, preexec_fn=limit_file_size
    )
    assert (process.returncode, "disk is full" in process.stderr) == (1, True)
    assert not (tmp_path / "instances.json").exists()
    assert run_label(image_tree, tmp_path).returncode == 0
    assert (tmp_path / "instances.json").read_bytes() == (
        finished_run / "instances.json"
    ).read_bytes()


def test_memory_does_not_grow_with_the_number_of_images(tmp_path, monkeypatch):
    # pathlib interns names, and a resize of the interned-string table would inflate the peak.
    monkeypatch.setattr("sys.intern", str)
    text = json.dumps({"width": 1, "height": 1, "objects": [{"bbox": [0, 0, 1, 1]}]})
    tracemalloc.start()
    with open_journal(tmp_path) as journal:
        journal.description = {"precision": "fp32"}
        journal.record_scan((f"{index}.jpg", "") for index in range(2000))
        journal.apply_scan()
        journal.record_entries(
            JournalEntry(entry.name, text, None) for entry in journal.iter_unlabelled()
        )
        split_dataset(Dataset(journal, OutputDirectory(tmp_path, "label"), tmp_path), 0.1)
        assert sum("bbox" in chunk for chunk in coco_files.serialise_instances(journal)) == 2000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5e5


def test_ray_client_address_is_rejected_with_hint(image_directory, tmp_path):
    process = run_label(image_directory, tmp_path / "out", "--ray", "ray://127.0.0.1:1")
    assert (process.returncode, "--ray auto" in process.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", ["method removed", "method not called", "loopback disabled"])
def test_incompatible_ray_version_is_rejected(monkeypatch, change):
    ray = pytest.importorskip("ray")
    from ray._private import node, ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", change == "loopback disabled")
    if change == "method removed":
        monkeypatch.delattr(node.Node, "start_api_server")
    if change == "method not called":
        monkeypatch.setattr(node.Node, "start_head_processes", lambda self: None)
    with (
        pytest.raises(TokenCutError, match="restricted to loopback"),
        ray_backend._disable_api_server(ray),
    ):
        pass


@pytest.mark.slow
def test_local_ray_stays_on_loopback_and_recovers_from_killed_worker(
    image_tree, finished_run, tmp_path
):
    pytest.importorskip("ray.data")
    psutil = pytest.importorskip("psutil")
    command = [
        sys.executable,
        "-m",
        "tokencut_rt",
        "label",
        image_tree,
        "--out",
        tmp_path,
        *SIZE_OPTION,
        "--ray",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        worker, listen_addresses, api_servers = None, set(), []
        while worker is None and process.poll() is None:
            time.sleep(0.05)
            for child in psutil.Process(process.pid).children(recursive=True):
                try:
                    title = " ".join(child.cmdline())
                    listen_addresses |= {
                        c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"
                    }
                except psutil.Error:
                    continue
                if "dashboard/dashboard.py" in title:
                    api_servers.append(title)
                if "_LabelWorker" in title and "submit" in title:
                    worker = child
        assert worker, process.stderr.read()
        worker.kill()
        errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors
    assert listen_addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not api_servers
    assert (tmp_path / "instances.json").read_bytes() == (
        finished_run / "instances.json"
    ).read_bytes()
