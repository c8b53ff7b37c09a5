import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support.galleries import create_descriptors, create_gallery
from tokencut_rt import Gallery, TokenCutError
from tokencut_rt.models.gallery_file import validate_class_name

NAMES = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=20).filter(str.strip)


@given(st.lists(NAMES, max_size=4, unique=True))
def test_file_round_trips_any_names(tmp_path_factory, names):
    gallery = create_gallery(**{name: create_descriptors(i, 2) for i, name in enumerate(names)})
    loaded = Gallery.load(gallery.save(tmp_path_factory.getbasetemp() / "gallery.safetensors"))
    assert loaded.class_names == names
    for actual, expected in zip(loaded.examples, gallery.examples, strict=True):
        assert (actual.class_name, actual.xyxy) == (expected.class_name, expected.xyxy)
        np.testing.assert_array_equal(actual.descriptor, expected.descriptor)


@pytest.mark.parametrize("name", ["", " ", None, 7, "a\0", "\udc80", "x" * 201])
def test_invalid_class_name_is_rejected(name):
    with pytest.raises(TokenCutError, match="class_name must be"):
        validate_class_name(name)


@pytest.mark.parametrize(
    ("changes", "factor", "message"),
    [
        ({"format": 2}, 1, "newer"),
        ({"backbone": "dino-s16"}, 1, "for the backbone 'dino-s16'"),
        ({"examples": []}, 1, "descriptors have shape"),
        ({"examples": [{"class": "bolt"}]}, 1, "damaged"),
        ({}, np.nan, "out of range"),
    ],
)
def test_unusable_file_error_names_file_and_cause(tmp_path, changes, factor, message):
    descriptors = create_descriptors(0)
    path = create_gallery(bolt=descriptors).save(tmp_path / "parts.safetensors")
    with safe_open(path, "np") as file:
        metadata = json.loads(file.metadata()["gallery"]) | changes
    save_file({"descriptors": descriptors * factor}, path, {"gallery": json.dumps(metadata)})
    with pytest.raises(TokenCutError, match=rf"parts\.safetensors.*{message}"):
        Gallery.load(path)


def test_missing_truncated_and_foreign_files_are_rejected(tmp_path):
    path = tmp_path / "parts.safetensors"
    with pytest.raises(TokenCutError, match="cannot read the gallery"):
        Gallery.load(path)
    path.write_bytes(create_gallery(bolt=create_descriptors(0)).save(path).read_bytes()[:-9])
    with pytest.raises(TokenCutError, match="damaged"):
        Gallery.load(path)
    save_file({"weights": np.zeros(1)}, path)
    with pytest.raises(TokenCutError, match="not a gallery file"):
        Gallery.load(path)
