import os
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from tests.support.samples import get_data_path
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.output_manifest import FILE_NAME, OutputManifest
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.locations import SourceKind
from tokencut_rt.io.sources.prefetch import prefetch_images
from tokencut_rt.io.sources.resolve import find_image_files, open_images, resolve_source


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def create_images(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(name, "PNG")


def list_names(source):
    return [path.name for path in find_image_files(source)]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (0, SourceKind.CAMERA),
        ("00", SourceKind.CAMERA),
        ("/dev/video93", SourceKind.CAMERA),
        ("/dev/shm/missing.mp4", SourceKind.VIDEO),
        (Path("0"), SourceKind.VIDEO),
        ("RTSP://127.0.0.1/a?x=[1]", SourceKind.URL),
        ("videotestsrc!appsink", SourceKind.PIPELINE),
        ("v4l2src device=/dev/video0!image/jpeg,width=[1,640]!jpegdec", SourceKind.PIPELINE),
        ("wow!cat.jpg", SourceKind.IMAGE),
        ("my frames/[!a]*.png", SourceKind.GLOB),
        ("run.MCAP", SourceKind.BAG),
    ],
)
def test_nonexistent_source_is_classified_by_syntax(source, kind):
    assert resolve_source(source).kind is kind


@pytest.mark.parametrize("name", ["00", "a ! b", "env:HOME", "[x]", "~", "http://x"])
def test_existing_path_takes_precedence(name):
    create_images(f"{name}/1.png")
    assert (resolve_source(name).kind, list_names(name)) == (SourceKind.DIRECTORY, ["1.png"])


def test_file_in_dev_shm_is_not_camera():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert resolve_source(file.name).kind is SourceKind.VIDEO


def test_home_glob_and_file_url_are_resolved(tmp_path):
    create_images("clips/only one.mp4", "run [1]/a.png", "run [1]/b.png")
    for source in (
        "~/clips/*.mp4",
        "~/clips/only one.mp4",
        (tmp_path / "clips/only one.mp4").as_uri(),
    ):
        assert (resolve_source(source).kind, resolve_source(source).path) == (
            SourceKind.VIDEO,
            tmp_path / "clips/only one.mp4",
        )
    assert list_names("~/run [1]/*.png") == ["a.png", "b.png"]
    assert to_frame("~/run [1]/a.png").size_hw == (4, 4)


def test_source_is_read_from_environment(monkeypatch):
    with pytest.raises(SettingsError, match="DOOR is not set"):
        resolve_source("env:DOOR")
    monkeypatch.setenv("DOOR", url := "rtsp://me:hunter2@127.0.0.1/a")
    source = resolve_source("env:DOOR")
    assert (source.kind, source.location) == (SourceKind.URL, url)
    assert "hunter2" not in repr(source)


def test_directory_and_glob_list_images_in_natural_order(tmp_path):
    create_images(
        "10.PNG", "2.jpg", "sub [x]/1.webp", "notes.txt", "._2.jpg", ".thumbs/1.jpg", "Thumbs.db"
    )
    Path("loop").symlink_to(tmp_path)
    os.mkfifo("pipe.jpg")
    assert list_names(tmp_path) == ["2.jpg", "10.PNG", "1.webp"]
    assert list_names("sub [x]") == ["1.webp"]
    assert list_names("*.*") == ["2.jpg", "10.PNG"]
    with pytest.raises(TokenCutError, match="no images found"):
        find_image_files("*.gif")


def test_bag_directory_is_detected_without_metadata():
    create_images("killed/run_0.mcap", "mixed/run.bag", "mixed/photos/a.png")
    assert (resolve_source("killed").kind, resolve_source("mixed").kind) == (
        SourceKind.BAG,
        SourceKind.DIRECTORY,
    )


def test_bag_glob_continues_after_unreadable_bag():
    pytest.importorskip("rosbags")
    create_images("1/run.mcap")
    for name in "23":
        Path(name).symlink_to(get_data_path("cases", "bags", "colour-stamps"))
    frames = []
    with pytest.raises(TokenCutError, match="1 is not a readable bag"):
        frames.extend(open_images("?"))
    assert len({frame.name for frame in frames}) == 16


def test_unreadable_entries_are_listed_and_fail_with_cause(monkeypatch):
    create_images("a.png", "blocked/b.png", "open/c.png")
    Path("dead.png").symlink_to("missing.png")
    Path("disk").symlink_to("unmounted")
    Path("loop.png").symlink_to("loop.png")

    def mock_scandir(path, real=os.scandir):  # root, which CI may run as, ignores permission bits
        if Path(path).name == "blocked":
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    assert list_names(".") == ["a.png", "blocked", "dead.png", "disk", "loop.png", "c.png"]
    assert sorted(list_names("*")) == sorted(list_names("."))
    for name, cause in {
        "blocked": "Permission",
        "dead.png": "broken symbolic link to missing.png",
        "disk": "broken symbolic link",
    }.items():
        with pytest.raises(TokenCutError, match=cause):
            to_frame(name)


def test_generated_images_are_read_only_when_named():
    create_images("a.png", "out/a_mask.png")
    manifest = OutputManifest(Path("out", FILE_NAME))
    manifest.record_file("a_mask.png", "detect", "run", "fingerprint", None)
    manifest.close()
    assert list_names(".") == list_names("**/*.png") == ["a.png"]
    assert list_names("out/a_mask.png") == ["a_mask.png"]
    for source in ("out", "out/*.png"):
        with pytest.raises(TokenCutError, match="all images are tokencut outputs"):
            find_image_files(source)


def test_prefetch_yields_images_before_source_error():
    def iter_truncated():
        yield from ("a", "b", "c")
        raise TokenCutError("truncated")

    loaded = []
    with pytest.raises(TokenCutError, match="truncated"):
        loaded.extend(prefetch_images(str.upper, iter_truncated(), workers=2))
    assert loaded == ["A", "B", "C"]
