"""Migration of the two runs in release_0_1_0/, made by 0.1.0 at --size 128, with SQL journal dumps."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from tests.labelling.helpers import run_label
from tests.support.footage import render_frame
from tests.support.samples import call_cli
from tokencut_rt.labelling.reader import read_label_run

STORED_RUNS = Path(__file__).with_name("release_0_1_0")


def restore_run(name, tmp_path, **settings):
    """Recreate the stored run `name`. Return its two directories and a function that resumes it."""
    image_directory, output_directory = tmp_path / "images", tmp_path / "out"
    (image_directory / "b").mkdir(parents=True)
    shutil.copytree(STORED_RUNS / name, output_directory)
    with closing(sqlite3.connect(output_directory / "journal.sqlite")) as database, database:
        database.executescript((output_directory / "journal.sql").read_text())
        description = json.loads(database.execute("SELECT * FROM run").fetchone()[0])
        description |= {"folder": str(image_directory.resolve()), **settings}
        database.execute("UPDATE run SET description = ?", [json.dumps(description)])
        for index, image in enumerate(["a.png", "b/c.png", "d.png"]):
            Image.fromarray(render_frame(9 * index)[0]).save(image_directory / image)
            status = (image_directory / image).stat()
            stamp = f"{status.st_size} {status.st_mtime_ns}"
            database.execute(
                "UPDATE images SET stamp = ? WHERE name = ?", [stamp, os.fsencode(image)]
            )
    return (
        image_directory,
        output_directory,
        lambda *options: call_cli(
            "label", image_directory, "--out", output_directory, "--size", 128, *options
        ),
    )


def read_annotations(directory):
    return json.loads((directory / "instances.json").read_text())["annotations"]


def test_version_1_run_resumes_with_labels_and_edits(tmp_path):
    image_directory, output_directory, run_label = restore_run("default", tmp_path)
    assert [item.decode_masks().sum() for item in read_label_run(output_directory)] == [8960] * 3
    (output_directory / "labels/a.txt").touch()
    (output_directory / "labels/b/c.txt").write_text(corrected := "0 0.1 0.1 0.9 0.1 0.5 0.9\n")
    Image.fromarray(render_frame(4)[0]).save(image_directory / "e.png")
    for _ in range(2):
        process = run_label("--format", "yolo-seg")
        assert process.returncode == 0, process.stderr
    assert read_annotations(output_directory)[:3] == read_annotations(STORED_RUNS / "default")
    assert len(read_annotations(output_directory)) == 4
    assert (output_directory / "labels/b/c.txt").read_text() == corrected
    assert (output_directory / "labels/val/b_c.txt").read_text() == corrected
    assert len((output_directory / "labels/train/a.txt").read_text()) < len(
        (output_directory / "labels/a.txt").read_text()
    )
    assert "images/train" in (output_directory / "data.yaml").read_text()


def test_version_1_edited_files_are_preserved(tmp_path):
    _, output_directory, run_label = restore_run("default", tmp_path)
    (output_directory / "data.yaml").write_text(
        edited_yaml := "nc: 1\nnames: [object]\ntrain: custom\n"
    )
    original = (output_directory / "instances.json").read_text()
    (output_directory / "instances.json").write_text(edited := original.replace("8960", "8961"))
    assert run_label("--format", "yolo").returncode == 2
    assert (output_directory / "instances.json").read_text() == edited
    (output_directory / "instances.json").unlink()
    assert run_label("--format", "yolo").returncode == 0
    assert (output_directory / "instances.json").read_text() == original
    assert (output_directory / "data.yaml").read_text() == edited_yaml


def test_version_1_paper_run_resumes_with_fp32_preset(tmp_path):
    _, output_directory, run_label = restore_run(
        "default", tmp_path, prior=None, min_confidence=0.0
    )
    assert run_label().returncode == 2
    assert run_label("--preset", "paper").returncode == 0
    assert read_annotations(output_directory) == read_annotations(STORED_RUNS / "default")


@pytest.mark.slow
def test_version_1_best_run_resumes_with_original_settings(tmp_path):
    _, output_directory, run_label = restore_run("best", tmp_path)
    rejected = run_label("--preset", "best")
    assert rejected.returncode == 2
    assert "contains a run with other settings" in rejected.stderr
    original = "--preset default --backbone dino-s16+dinov2-small --refine crf"
    assert run_label(*original.split()).returncode == 0
    assert (output_directory / "instances.json").read_text() == (
        STORED_RUNS / "best/instances.json"
    ).read_text()


def test_version_2_hard_links_become_copies(image_directory, tmp_path, engine_keywords):
    run_label(image_directory, out := tmp_path / "out")
    with closing(sqlite3.connect(out / "journal.sqlite")) as database:
        database.executescript("""
            DROP INDEX places_by_digest; ALTER TABLE images DROP scanned_stamp;
            ALTER TABLE places DROP target_subset; ALTER TABLE places DROP digest;
            ALTER TABLE places DROP is_outdated; ALTER TABLE run DROP clusters;
            PRAGMA user_version = 2;""")
    for copy in (copies := sorted(out.glob("images/*/*"))):
        copy.unlink()
        copy.hardlink_to(image_directory / copy.name)
    (image_directory / "a.png").rename(tmp_path / "elsewhere.png")
    Image.new("RGB", (50, 50)).save(image_directory / "b.png")
    contents = [copy.read_bytes() for copy in copies]
    process = run_label(image_directory, out)
    assert (process.returncode, "edited" in process.stderr) == (0, False)
    assert [(copy.stat().st_nlink, copy.read_bytes()) for copy in copies] == [
        (1, c) for c in contents
    ]
    assert [item.size_wh[0] for item in read_label_run(out)] == [224, 50, 224]


def test_newer_journal_is_rejected(image_directory, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer tokencut-rt" in run_label(image_directory, tmp_path).stderr
