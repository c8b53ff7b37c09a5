"""No change to the source, the options or the dataset loses an image or a correction."""

import os
import shutil

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tests.io.sinks.interruptions import record_killed_states
from tests.labelling.helpers import list_file_names, list_files, run_label, write_image
from tokencut_rt.labelling.reader import read_label_run

pytestmark = pytest.mark.usefixtures("engine_keywords")
CORRECTION = "0 0.5 0.5 0.1 0.1\n"
IMAGES = ["train/a.png", "train/c.png", "val/b.png"]


@pytest.fixture
def originals(image_directory):
    return {path.stem: path.read_bytes() for path in image_directory.iterdir()}


@pytest.fixture
def out(image_directory, originals, tmp_path):
    """Return a finished run, in which the label of a.png was corrected."""
    assert run_label(image_directory, tmp_path / "out", "--format", "yolo").returncode == 0
    (tmp_path / "out/labels/train/a.txt").write_text(CORRECTION)
    return tmp_path / "out"


def resume_run(source, out, *options):
    """Run again, and check that the images, the labels and the annotations agree."""
    process = run_label(source, out, *options)
    assert process.returncode == 0, process.stderr
    images = list_files(out / "images")
    assert list_files(out / "labels") == [name.replace(".png", ".txt") for name in images]
    assert images == sorted(
        f"{path.stem.removeprefix('instances_')}/{name}"
        for path in out.glob("annotations/[!.]*")
        for name in list_file_names(path)
    )
    assert sorted(item.image.read_bytes() for item in read_label_run(out)) == sorted(
        (out / "images" / name).read_bytes() for name in images
    )
    return images


def assert_correction_has_its_image(out, originals):
    (label,) = (path for path in out.glob("labels/*/*") if path.read_text() == CORRECTION)
    assert (out / f"images/{label.parent.name}/{label.stem}.png").read_bytes() == originals["a"]


def test_editing_a_copy_in_place_leaves_its_source_unchanged(image_directory, out, originals):
    Image.new("RGB", (8, 8)).save(out / "images/train/a.png")
    assert (image_directory / "a.png").read_bytes() == originals["a"]


@pytest.mark.parametrize(
    "options", [[], ["--overwrite"], ["--overwrite", "--tau", 0.3], ["--overwrite", "--val", 0.5]]
)
def test_images_stay_in_dataset_after_sources_are_deleted(image_directory, out, originals, options):
    shutil.rmtree(image_directory)
    write_image(image_directory / "d.png", 4)
    for _ in range(2):
        images = resume_run(image_directory, out, *options)
        assert sorted(name[-5] for name in images) == list("abcd")
        assert_correction_has_its_image(out, originals)
    assert len(list_files(out / "images/val")) == (2 if "--val" in options else 1)


def test_format_without_images_deletes_no_image(image_directory, out):
    (image_directory / "c.png").unlink()
    assert run_label(image_directory, out, "--format", "instances").returncode == 0
    assert resume_run(image_directory, out, "--format", "yolo") == IMAGES


def test_broken_link_counts_as_deleted_source(image_directory, out):
    (image_directory / "c.png").unlink()
    (image_directory / "c.png").symlink_to("unmounted/c.png")
    assert resume_run(image_directory, out) == IMAGES


def test_reused_file_names_lose_no_image(image_directory, out, originals):
    for index, name in enumerate("ac"):
        write_image(image_directory / f"{name}.png", 1 + index)
    assert resume_run(image_directory, out) == sorted([*IMAGES, "train/a_2.png"])
    assert_correction_has_its_image(out, originals)
    assert (out / "superseded/images/train/c.png").read_bytes() == originals["c"]


def test_corrupted_source_does_not_replace_its_copy(image_directory, out, originals):
    (image_directory / "c.png").write_bytes(originals["c"][:99])
    assert run_label(image_directory, out).returncode == 1
    assert (out / "superseded/images/train/c.png").read_bytes() == originals["c"]


def test_renamed_and_swapped_sources_keep_their_labels(
    image_directory, out, originals, engine_keywords
):
    os.renames(image_directory / "a.png", image_directory / "sorted/first.png")
    for old, new in ("ba", "cb", "ac"):
        (image_directory / f"{old}.png").rename(image_directory / f"{new}.png")
    moved_directory = image_directory.rename(image_directory.with_name("moved"))
    assert (resume_run(moved_directory, out), len(engine_keywords)) == (IMAGES, 1)
    assert list_file_names(out / "instances.json") == ["b.png", "c.png", "sorted/first.png"]
    assert_correction_has_its_image(out, originals)


def test_changed_metadata_keeps_correction(image_directory, out):
    (metadata := PngInfo()).add_text("Author", "me")
    Image.open(image_directory / "a.png").copy().save(image_directory / "a.png", pnginfo=metadata)
    assert resume_run(image_directory, out) == IMAGES
    assert (out / "labels/train/a.txt").read_text() == CORRECTION
    assert not (out / "superseded").exists()


def test_narrower_selection_removes_only_uncorrected_images(image_directory, out):
    assert resume_run(image_directory, out, "--start", 1, "--stop", 2) == [
        "train/a.png",
        "val/b.png",
    ]
    assert resume_run(image_directory, out) == IMAGES


def test_image_moved_to_other_subset_stays_there(image_directory, out, originals):
    (out / "images/train/a.png").rename(out / "images/val/a.png")
    assert resume_run(image_directory, out) == ["train/c.png", "val/a.png", "val/b.png"]
    assert_correction_has_its_image(out, originals)


def test_image_added_by_hand_keeps_its_name(image_directory, out):
    (out / "images/val/d.jpg").write_text("mine")
    write_image(image_directory / "d.png", 4)
    assert run_label(image_directory, out, "--overwrite").returncode == 0
    assert list_files(out / "images") == sorted([*IMAGES, "train/d_2.png", "val/d.jpg"])


def test_deleted_journal_loses_no_image(image_directory, out, originals):
    shutil.rmtree(image_directory)
    write_image(image_directory / "a.png", 4)
    (out / "journal.sqlite").unlink()
    assert run_label(image_directory, out, "--overwrite").returncode == 0
    archived = {path.stem: path.read_bytes() for path in out.glob("superseded/images/*/*")}
    assert archived == originals


def test_subset_directory_is_rejected_as_source(out):
    assert run_label(out / "images/train", out, "--overwrite").returncode == 2


@pytest.mark.slow
def test_run_resumes_after_kill_at_any_write(image_directory, out, originals):
    for name in "ab":
        (image_directory / f"{name}.png").unlink()
    for index, name in enumerate("cd"):
        write_image(image_directory / f"{name}.png", 1 + index)
    options = "--val", 0.7, "--overwrite"
    for state in record_killed_states(lambda: run_label(image_directory, out, *options), out):
        assert resume_run(image_directory, state, *options) == list_files(out / "images")
        assert_correction_has_its_image(state, originals)
        assert [path.read_bytes() for path in state.glob("superseded/*/*/*")] == [originals["c"]]
        assert run_label(image_directory, state).stderr.count("edited") == 1
