import json
import pickle
from itertools import islice, repeat

import numpy as np
import pytest
from PIL import Image

from tests.support.galleries import (
    SCENE_HW,
    SCENE_POINTS,
    get_replaying_cut,
    render_sprites,
    write_class_directories,
)
from tokencut_rt import Gallery, TokenCut, TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.runtime.settings import Settings

SCENE = render_sprites("cat", "cup")


@pytest.fixture
def detector_cut():
    cut = get_replaying_cut()
    defaults = {"max_objects": cut.settings.max_objects, "min_area": None, "roi": None}
    yield cut
    cut.configure(gallery=None, classes=None, **defaults)


@pytest.fixture
def gallery(detector_cut):
    gallery = detector_cut.create_gallery()
    for name in ("cat", "cup"):
        gallery.add_example(name, render_sprites(name))
    detector_cut.configure(gallery=gallery)
    return gallery


def list_names_left_to_right(found):
    return [found.class_names[index] for index in np.argsort(found.xyxy[:, 0])]


def test_embeddings_are_unit_vectors_without_gallery(detector_cut):
    found, swapped = detector_cut(SCENE), detector_cut(render_sprites("cup", "cat"))
    np.testing.assert_allclose(np.linalg.norm(found.embeddings, axis=1), 1, atol=1e-4)
    assert found.class_names == [None, None]
    assert found.class_ids.tolist() == [-1, -1]
    assert "class_name" not in found.to_dict()["objects"][0]
    nearest = (found.embeddings @ swapped.embeddings.T).argmax(1)
    assert ((found.xyxy[:, 0] < 100) != (swapped.xyxy[nearest, 0] < 100)).all()
    np.testing.assert_allclose(found[1].embeddings[0], found.embeddings[1], atol=1e-6)
    assert found[:0].embeddings.shape == (0, found.embeddings.shape[1])


def test_embeddings_of_the_cut_raise(cut):
    with pytest.raises(TokenCutError, match="embeddings require the detector"):
        _ = cut(SCENE).embeddings
    with pytest.raises(SettingsError, match="a gallery requires a detector"):
        cut.create_gallery()


def test_examples_name_objects_and_unknown_objects_stay_unnamed(detector_cut, gallery):
    assert list_names_left_to_right(detector_cut(SCENE)) == ["cat", "cup"]
    found = detector_cut(render_sprites("face", "cup"))
    assert list_names_left_to_right(found) == [None, "cup"]
    assert sorted(found.class_ids) == [-1, 1]
    assert ((found.class_scores >= 0.5) == (found.class_ids >= 0)).all()


def test_names_reach_json_overlay_and_pickle(detector_cut, gallery):
    found = detector_cut(SCENE)
    objects = json.loads(json.dumps(found.to_dict()))["objects"]
    assert [item["class_name"] for item in objects] == found.class_names
    assert [item["class_id"] for item in objects] == found.class_ids.tolist()
    restored = pickle.loads(pickle.dumps(found))
    assert restored.class_names == found.class_names
    np.testing.assert_array_equal(restored.embeddings, found.embeddings)
    detector_cut.configure(gallery=None)
    assert (found.plot() != detector_cut(SCENE).plot()).any()


def test_names_reach_supervision(detector_cut, gallery):
    pytest.importorskip("supervision")
    found = detector_cut(SCENE)
    converted = found.to_supervision()
    assert converted.class_id.tolist() == found.class_ids.tolist()
    assert converted["class_name"].tolist() == found.class_names


@pytest.mark.parametrize("name", ["cat", "cup"])
@pytest.mark.parametrize("min_area", [None, 10])
def test_classes_filter_precedes_max_objects(detector_cut, gallery, name, min_area):
    detector_cut.configure(classes=[name], max_objects=1, min_area=min_area)
    assert detector_cut(SCENE).class_names == [name]


def test_prompted_object_is_named_and_not_filtered(detector_cut, gallery):
    detector_cut.configure(classes=["cat"])
    assert detector_cut(SCENE, point=SCENE_POINTS["cup"]).class_names == ["cup"]


def test_objects_from_depth_are_named(detector_cut, gallery):
    depth = np.where((SCENE != 205).any(2), 0.9, 1.0).astype(np.float32)
    found = detector_cut(SCENE, depth=depth, intrinsics=(200, 200, 112, 56))
    assert list_names_left_to_right(found) == ["cat", "cup"]


def test_invalid_classes_change_nothing(detector_cut, gallery):
    with pytest.raises(SettingsError, match=r"classes must be in the gallery .*got 'dog'"):
        detector_cut.configure(classes=["dog"])
    assert len(detector_cut(SCENE)) == 2
    with pytest.raises(SettingsError, match="classes must be None without a gallery"):
        Settings.from_preset("objects", classes=["cat"])


def test_prompts_on_one_image_take_one_backbone_pass(detector_cut, monkeypatch):
    calls, run = [], detector_cut.engine.run
    monkeypatch.setattr(detector_cut.engine, "run", lambda frames: calls.append(1) or run(frames))
    gallery, image = detector_cut.create_gallery(), render_sprites("cup", "cat")
    gallery.add_example("cup", image, point=(56, 56))
    gallery.add_example("cat", image, box=(128, 16, 208, 96))
    assert len(calls) == 1
    detector_cut.configure(gallery=gallery)
    assert list_names_left_to_right(detector_cut(SCENE)) == ["cat", "cup"]


def test_examples_ignore_the_camera_region(detector_cut):
    detector_cut.configure(roi=(0, 0, 40, 40), min_area=100_000)
    [example] = detector_cut.create_gallery().add_example("cup", render_sprites("cup"))
    np.testing.assert_allclose(example.xyxy, (72, 16, 152, 96), atol=6)


def test_examples_change_while_a_stream_runs(detector_cut):
    gallery, names = detector_cut.create_gallery(), []
    detector_cut.configure(gallery=gallery)
    for found in islice(detector_cut.stream(repeat(SCENE)), 200):
        if (current := list_names_left_to_right(found)) not in names[-1:]:
            names.append(current)
            if len(names) == 1:
                added = gallery.add_example("cup", render_sprites("cup"))
            elif len(names) == 2:
                gallery.remove_example(added)
            else:
                break
    assert names == [[None, None], [None, "cup"], [None, None]]


def test_directory_and_file_give_the_same_names(detector_cut, tmp_path):
    classes = {"<b>cat: #1": "cat", "café": "cup"}
    directory = write_class_directories(tmp_path / "classes", classes)
    (directory / ".DS_Store").touch()
    detector_cut.configure(gallery=directory)
    expected = detector_cut(SCENE)
    assert list_names_left_to_right(expected) == list(classes)
    detector_cut.configure(gallery=str(detector_cut.gallery.save(tmp_path / "new/g.safetensors")))
    assert detector_cut(SCENE).to_dict() == expected.to_dict()


def test_example_with_no_object_names_its_file_and_adds_nothing(detector_cut, tmp_path):
    write_class_directories(tmp_path, {"cat": "cat"})
    Image.new("RGB", SCENE_HW[::-1], "white").save(tmp_path / "cat/blank.png")
    gallery = detector_cut.create_gallery()
    with pytest.raises(TokenCutError, match=r"blank\.png.*no object"):
        gallery.add_directory(tmp_path)
    assert len(gallery) == 0


def test_directory_without_subdirectories_is_rejected(detector_cut, tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "1.png")
    with pytest.raises(TokenCutError, match="must have a subdirectory of images for each class"):
        detector_cut.configure(gallery=tmp_path)


def test_gallery_without_tokencut_cannot_read_images():
    with pytest.raises(TokenCutError, match="no open TokenCut"):
        Gallery().add_example("cat", SCENE)


@pytest.mark.slow
def test_gallery_implies_detector_and_outlives_a_closed_tokencut(gallery):
    with TokenCut(gallery=gallery, precision="fp32", device="cpu", size=224) as cut:
        assert cut.gallery is gallery
        assert cut.settings.uses_detector
    assert gallery.add_example("cat", SCENE, point=SCENE_POINTS["cat"])
