import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.output_manifest import FILE_NAME, filter_generated_images
from tokencut_rt.io.sinks.outputs import OutputDirectory, OutputFile


def run_command(directory, names, command="video", overwrite=False):
    with OutputDirectory(directory, command, overwrite) as outputs:
        outputs.check_writable(names)
        for name in names:
            outputs.write_text(name, "tool")
        outputs.remove_stale_files()


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_only_managed_files_are_replaced_or_deleted(tmp_path):
    run_command(tmp_path, ["a", "b", "nested/twice/c", os.fsdecode(b"\xff")])
    status = (tmp_path / "b").stat()
    (tmp_path / "b").write_text("user")
    os.utime(tmp_path / "b", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "d").write_text("tool")
    with pytest.raises(SettingsError, match=r"b was edited.*d exists.*--overwrite"):
        run_command(tmp_path, ["a", "b", "d"])
    with pytest.raises(SettingsError, match="a exists"):
        run_command(tmp_path, ["a"], command="detect")
    run_command(tmp_path, ["a"], overwrite=True)
    assert read_files(tmp_path) == {"a": "tool", "b": "user", "d": "tool"}
    assert not (tmp_path / "nested").exists()
    run_command(tmp_path, ["b"], overwrite=True)
    assert read_files(tmp_path) == {"b": "tool", "d": "tool"}


def test_manifest_is_valid_after_directory_copy(tmp_path):
    run_command(tmp_path / "original", ["a", "b"])
    shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copy)
    run_command(tmp_path / "copy", ["a"])
    assert read_files(tmp_path / "copy") == {"a": "tool"}


def test_file_created_during_run_is_not_replaced(tmp_path):
    with OutputDirectory(tmp_path, "video") as outputs:
        outputs.check_writable(["a"])
        (tmp_path / "a").write_text("user")
        with pytest.raises(TokenCutError, match="not replaced"):
            outputs.write_text("a", "tool")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"]


def test_symlink_target_and_special_files_are_not_written(tmp_path):
    (tmp_path / "user").write_text("user")
    (tmp_path / "a").symlink_to("user")
    with (
        OutputDirectory(tmp_path, "video", overwrite=True) as outputs,
        closing(outputs.open_appender("a")) as file,
    ):
        file.write(b"tool")
        file.commit()
    assert read_files(tmp_path) == {"a": "tool", "user": "user"}
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SettingsError, match="not a regular file"):
        OutputFile(tmp_path / "pipe", "fit", overwrite=True)
    with pytest.raises(SettingsError, match="user is not a directory"):
        OutputFile(tmp_path / "user/head.json", "fit")


@pytest.mark.parametrize(
    ("content", "is_managed"),
    [("first,", True), ("first,sec", True), ("first,second", True),
     ("first", False), ("First,sec", False), ("first,Second", False), ("first,second,", False)],
)  # fmt: skip
def test_append_that_a_kill_interrupted_differs_from_an_edit(tmp_path, content, is_managed):
    with OutputDirectory(tmp_path, "video") as killed, closing(killed.open_appender("a")) as file:
        for data in (b"first,", b"second"):
            file.write(data)
            file.commit()
        (tmp_path / "a").write_text(content)
        with OutputDirectory(tmp_path, "video") as next_run:
            assert next_run.is_managed("a") == is_managed


def test_moved_file_keeps_its_edit_status(tmp_path):
    run_command(tmp_path, ["old/a", "old/b"])
    (tmp_path / "old/b").write_text("user")
    with OutputDirectory(tmp_path, "video") as outputs:
        for name in "ab":
            outputs.move_file(f"old/{name}", f"new/{name}")
        assert (outputs.is_managed("new/a"), outputs.is_edited("new/b")) == (True, True)
        with pytest.raises(TokenCutError, match="which exists"):
            outputs.move_file("new/a", "new/b")
    assert read_files(tmp_path) == {"new/a": "tool", "new/b": "user"}


@pytest.mark.parametrize("cache", ["cache", "a file/cache"])
def test_output_file_creates_no_sibling_files(tmp_path, monkeypatch, cache):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / cache))
    path = tmp_path / "out/head.json"
    OutputFile(path, "fit").write_text("first")
    OutputFile(path, "fit", overwrite=cache != "cache").write_text("second")
    assert [file.read_text() for file in path.parent.iterdir()] == ["second"]
    path.write_text("user")
    with pytest.raises(SettingsError, match="--overwrite"):
        OutputFile(path, "fit")


def test_generated_images_are_filtered_from_input(tmp_path):
    run_command(tmp_path, ["sub/a_mask.png"], "detect")
    run_command(tmp_path / "run", ["images/a.jpg"], "label")
    with OutputDirectory(tmp_path / "run", "label") as outputs:
        outputs.set_source_directory(tmp_path)
    mask, link, photo = (tmp_path / n for n in ("sub/a_mask.png", "run/images/a.jpg", "b_mask.png"))
    assert list(filter_generated_images([mask, link, photo], tmp_path)) == [photo]
    assert list(filter_generated_images([mask, link], link.parent)) == [link]


def test_newer_manifest_version_is_rejected(tmp_path):
    run_command(tmp_path, ["a"])
    database = sqlite3.connect(tmp_path / FILE_NAME)
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(TokenCutError, match="newer tokencut-rt"):
        run_command(tmp_path, ["a"])
