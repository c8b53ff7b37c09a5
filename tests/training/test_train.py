from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.runtime.detector.test_detector import render_discs
from tests.support.samples import call_cli, load_photo
from tokencut_rt import TokenCut, TokenCutError, train
from tokencut_rt.models.detector import Detector
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.training.detector import scenes
from tokencut_rt.training.detector.provenance import (
    IGNORE_LABEL,
    LABEL_CELLS_PER_PATCH,
    LABEL_MAP_SIZE,
    Provenance,
)
from tokencut_rt.training.detector.scenes import SourceImages


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Write three small images, and reduce the scene sizes to match."""
    pytest.importorskip("torch")
    from tokencut_rt.training.detector import teachers

    monkeypatch.setattr(teachers, "_IMAGE_SIZE", 168)
    monkeypatch.setattr(teachers, "_TEACHER_INPUT_SIZE", 160)
    monkeypatch.setattr(scenes, "_GRIDS", [(9, 12)])
    monkeypatch.setattr(scenes, "_LARGE_GRIDS", [(12, 16)])
    (tmp_path / "images").mkdir()
    images = render_discs()[0], render_discs()[0][90:, 150:], load_photo("motorcycle", (160, 240))
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def make_white_square_images():
    rgb, labels = (
        np.zeros((64, 64, 3), np.uint8),
        np.zeros((2, LABEL_MAP_SIZE, LABEL_MAP_SIZE), np.uint8),
    )
    rgb[16:48, 16:48], labels[:, 64:192, 64:192] = 255, 1
    return SourceImages(lambda index: rgb, labels, np.arange(2), np.eye(2))


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_scene_labels_cover_objects_and_are_deterministic(seed):
    images = make_white_square_images()
    # An untextured background can be white, which the check below would take for an object.
    with mock.patch.object(scenes.SceneComposer, "_remove_background_texture"):
        (rgb, provenance), (repeated_rgb, _) = (
            scenes.SceneComposer(images, 6, seed, seed).compose() for _ in range(2)
        )
    instance_map = provenance.compute_instance_map(images.labels)[: len(rgb), : rgb.shape[1]]
    assert instance_map.shape == rgb.shape[:2]
    assert ((rgb[:, :, 1] > 128) & (instance_map == 0)).mean() < 0.02
    assert np.array_equal(rgb, repeated_rgb)


def test_relabelling_splits_pasted_cutout():
    labels = make_white_square_images().labels
    reference = Provenance.from_image(0, (4, 4))
    foreground = labels.reshape(-1)[reference.sources]
    pasted = Provenance(foreground, np.where(foreground, reference.sources, scenes.NO_SOURCE), 1)
    assert pasted.compute_instance_map(labels).shape == (4 * LABEL_CELLS_PER_PATCH,) * 2
    for right_half_label, object_count in ((0, 1), (IGNORE_LABEL, 1), (2, 2)):
        labels[0, 64:192, 128:192] = right_half_label
        assert len(np.unique(pasted.compute_instance_map(labels))) == 1 + object_count


@pytest.mark.slow
def test_interrupted_run_resumes_to_identical_detector(image_directory, tmp_path, monkeypatch):
    from tokencut_rt.training.detector import run

    monkeypatch.setattr(run, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    options = {"scenes": 6, "steps": 12, "rounds": 2, "threads": 1, "precision": "fp32"}
    stages = []

    def interrupt_in_round_two(items, count, description):
        for index, item in enumerate(items):
            if (description, index) == ("round 2 of 2", 3):
                raise KeyboardInterrupt
            yield item

    def record_stage(items, count, description):
        stages.append((description, count))
        return items

    reference = train(image_directory, tmp_path / "reference.safetensors", **options)
    with pytest.raises(KeyboardInterrupt):
        train(
            image_directory,
            tmp_path / "resumed.safetensors",
            progress=interrupt_in_round_two,
            **options,
        )
    resumed = train(
        image_directory, tmp_path / "resumed.safetensors", progress=record_stage, **options
    )
    assert Detector.from_file(resumed.path).digest == Detector.from_file(reference.path).digest
    assert stages[-1] == ("round 2 of 2", 3)
    assert "composing scenes" not in dict(stages)
    assert not list(tmp_path.glob("*.training"))
    assert np.asarray(Image.open(reference.contact_sheet_path)).std() > 20


@pytest.mark.slow
def test_train_command_learns_from_label_run(image_directory, tmp_path):
    assert (
        call_cli(
            "label", image_directory, "--out", tmp_path / "run", "--preset", "objects"
        ).returncode
        == 0
    )
    output_path = tmp_path / "detector.safetensors"
    process = call_cli(
        "train",
        tmp_path / "run",
        "--out",
        output_path,
        "--scenes",
        12,
        "--steps",
        90,
        "--rounds",
        1,
    )
    assert (process.returncode, process.stdout.strip()) == (0, str(output_path))
    image, expected_masks = render_discs()
    detections = TokenCut(detector=output_path, size=168, min_confidence=0.1)(image)
    assert max(compute_mask_iou(mask, expected_masks[2]) for mask in detections.masks) > 0.7


@pytest.mark.slow
def test_fine_tuning_preserves_shipped_detections(image_directory, tmp_path):
    (image_directory / "broken.jpg").write_bytes(b"not an image")
    output_path = tmp_path / "adapted.safetensors"
    process = call_cli(
        "train", image_directory, "--out", output_path, "--adapt", "--scenes", 4, "--steps", 4
    )
    assert process.returncode == 1
    assert process.stderr.count("broken.jpg") == 1
    adapted, shipped = Detector.from_file(output_path), Detector.from_file(None)
    assert adapted.training["adapted_from"] == shipped.digest != adapted.digest
    assert len(TokenCut(detector=output_path)(render_discs()[0])) == 3


@pytest.mark.slow
def test_train_rejects_existing_output_and_blank_images(image_directory, tmp_path):
    (tmp_path / "detector.safetensors").write_text("a user's file")
    with pytest.raises(TokenCutError, match="overwrite"):
        train(image_directory, tmp_path / "detector.safetensors")
    with pytest.raises(
        TokenCutError, match="none of the 2 images has a confident, untruncated object"
    ):
        train([np.zeros((50, 50), np.uint8)] * 2, tmp_path / "blank.safetensors", adapt=True)
