"""Where the examples that are named in the preview are saved."""

import shutil
from pathlib import Path

import pytest

from tests.support.galleries import get_replaying_cut, render_sprites
from tokencut_rt import Gallery, TokenCutError
from tokencut_rt.cli.gallery_editor import GalleryEditor


@pytest.fixture(scope="module")
def example():
    return get_replaying_cut()(render_sprites("cat", "cup"))[0]


@pytest.fixture
def open_editor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut = get_replaying_cut()

    def open_editor(source=None):
        cut.configure(gallery=source)
        return GalleryEditor(cut, source)

    yield open_editor
    cut.configure(gallery=None)


def read_class_names():
    return {path.name: Gallery.load(path).class_names for path in Path().iterdir()}


def test_each_run_without_a_gallery_saves_a_new_file(open_editor, example):
    open_editor()
    assert read_class_names() == {}
    open_editor().add_example("a", example)
    editor = open_editor()
    for name in "bcd":
        editor.add_example(name, example)
    editor.undo_example()
    assert read_class_names() == {"gallery.safetensors": ["a"], "gallery-2.safetensors": ["b", "c"]}


def test_gallery_file_is_extended_unless_another_program_changed_it(open_editor, example):
    Gallery().save("parts.safetensors")
    editor = open_editor("parts.safetensors")
    editor.add_example("a", example)
    assert read_class_names() == {"parts.safetensors": ["a"]}
    open_editor("parts.safetensors").add_example("other", example)
    editor.add_example("b", example)
    expected = {"parts.safetensors": ["a", "other"], "gallery.safetensors": ["a", "b"]}
    assert read_class_names() == expected
    with pytest.raises(TokenCutError, match="no example to undo"):
        open_editor("parts.safetensors").undo_example()


def test_example_applies_and_is_reported_if_saving_fails(open_editor, example, tmp_path):
    editor = open_editor()
    shutil.rmtree(tmp_path)
    editor.add_example("a", example)
    assert "NOT saved: cannot write" in editor.get_status()["message"]
    assert editor.get_status()["class_names"] == ["a"]


def test_cut_without_embeddings_has_no_editor(small_cut):
    assert GalleryEditor.create_if_supported(small_cut, None) is None
