import os

import numpy as np
import pytest
from PIL import Image

from tokencut_rt import TokenCutError, train
from tokencut_rt.training.detector.teachers import TrainingImages
from tokencut_rt.training.detector.workspace import lock_workspace

CONFIG = {"steps": 10, "pixel_range": (0, 255), "images": "a"}


def store_work(directory, **changes):
    with lock_workspace(directory) as workspace:
        workspace.check_config(CONFIG | changes)
        workspace.save_arrays("scene-0", values=np.arange(3))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_second_run_with_same_output_is_refused(tmp_path):
    pytest.importorskip("torch")
    store_work(tmp_path / "a.safetensors.training")
    with lock_workspace(tmp_path / "a.safetensors.training") as workspace:
        with pytest.raises(TokenCutError, match=r"another run is writing to .*a\.safetensors"):
            train(tmp_path / "missing", tmp_path / "a.safetensors")
        assert "scene-0" in workspace


def test_same_config_resumes(tmp_path):
    store_work(tmp_path / "work")
    with lock_workspace(tmp_path / "work") as workspace:
        workspace.check_config(CONFIG)
        assert workspace.is_resumed
        assert workspace.load_arrays("scene-0", "values")[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 20}, "steps was 10 and is now 20"),
        ({"images": "b"}, "the images or their labels"),
    ],
)
def test_changed_config_is_refused_by_name_and_loses_nothing(tmp_path, changes, message):
    store_work(tmp_path / "work")
    files = read_files(tmp_path / "work")
    with pytest.raises(TokenCutError, match=message):
        store_work(tmp_path / "work", **changes)
    assert read_files(tmp_path / "work") == files


@pytest.mark.parametrize("text", ["", "[1]", "\0\0"])
def test_damaged_config_is_refused_and_loses_nothing(tmp_path, text):
    store_work(tmp_path / "work")
    (tmp_path / "work" / "tokencut-training.json").write_text(text)
    files = read_files(tmp_path / "work")
    with pytest.raises(TokenCutError, match="json is missing or damaged"):
        store_work(tmp_path / "work")
    assert read_files(tmp_path / "work") == files


def test_user_file_is_never_read_replaced_or_deleted(tmp_path, caplog):
    store_work(tmp_path / "work")
    (tmp_path / "work" / "scene-1.npz").write_text("a user's file")
    with lock_workspace(tmp_path / "work") as workspace:
        assert "scene-1" not in workspace
        with pytest.raises(TokenCutError, match=r"scene-1\.npz exists"):
            workspace.save_arrays("scene-1", values=np.arange(3))
        workspace.clear()
    assert os.listdir(tmp_path / "work") == ["scene-1.npz"]
    assert "scene-1.npz" in caplog.text
    with pytest.raises(TokenCutError, match="not a training workspace"):
        store_work(tmp_path / "work")
    assert read_files(tmp_path / "work") == {"scene-1.npz": b"a user's file"}


def test_run_that_stored_nothing_leaves_no_directory(tmp_path):
    with lock_workspace(tmp_path / "work") as workspace:
        workspace.check_config(CONFIG)
    assert not list(tmp_path.iterdir())


def test_image_digest_depends_on_content_and_not_on_timestamps(tmp_path):
    def compute_digest():
        return TrainingImages(tmp_path, None, 10, 14, None, None).compute_digest()

    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    digest = compute_digest()
    os.utime(tmp_path / "a.png", (1, 1))
    assert compute_digest() == digest
    Image.new("RGB", (20, 20), "red").save(tmp_path / "a.png")
    assert compute_digest() != digest
