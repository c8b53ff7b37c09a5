"""Fixed cameras: the objects of the empty scene are not reported."""

import json
import runpy
from functools import cache

import numpy as np
import pytest
import skimage.data
from PIL import Image

from tests.support.footage import write_video
from tests.support.samples import ROOT, call_cli, load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.runtime.background.layout import SceneLayout
from tokencut_rt.runtime.structures.frame import Frame

FIXTURE_X, PART_X = 45, 140


@cache
def render_scene(part_x=None, fixture_x=FIXTURE_X):
    """Return a textured floor with a red ball that is always there, and perhaps a green one."""
    rows, columns = np.indices((140, 196))
    floor = np.roll(skimage.data.gravel(), fixture_x - FIXTURE_X, 1)
    image = (floor[:140, :196, None] // 8 + [150, 140, 120]).astype(np.uint8)
    for x, y, colour in ((fixture_x, 38, (230, 40, 30)), (part_x, 100, (40, 170, 40))):
        if x is not None:
            mask = np.hypot(columns - x, rows - y) < 24
            image[mask] = (1 - np.hypot(columns - x + 8, rows - y + 8)[mask, None] / 60) * colour
    return image


def dim_light(image):
    gains = np.linspace(0.6, 1, image.shape[1])[:, None] * (0.55, 0.65, 0.8)
    return (255 * (image / 255) ** 1.2 * gains).astype(np.uint8)


def list_columns(found):
    """Return the x of each object's centre, to the nearest 5 pixels, in ascending order."""
    return sorted(5 * round((left + right) / 10) for left, _, right, _ in found.xyxy.tolist())


@pytest.fixture
def detector(open_cut):
    cut = open_cut("objects")
    yield cut
    cut.configure(background=None)


def test_background_objects_are_not_reported_under_another_light(detector):
    assert list_columns(detector(render_scene(PART_X))) == [FIXTURE_X, PART_X]
    detector.configure(background=render_scene())
    images = render_scene(), render_scene(PART_X), dim_light(render_scene(PART_X))
    for results in (list(map(detector, images)), list(detector.map(images))):
        assert list(map(list_columns, results)) == [[], [PART_X], [PART_X]]
        assert not any(found.camera_moved for found in results)


def test_background_object_does_not_count_towards_max_objects(detector):
    for background, expected_x in (
        (render_scene(), PART_X),
        (render_scene(PART_X, -99), FIXTURE_X),
    ):
        detector.configure(background=[background, background], max_objects=1)
        assert list_columns(detector(render_scene(PART_X)))[:1] == [expected_x]


def test_prompt_selects_background_object(detector):
    detector.configure(background=render_scene())
    assert list_columns(detector(render_scene(PART_X), point=(FIXTURE_X, 38))) == [FIXTURE_X]


def test_background_applies_with_region_and_with_depth(detector):
    image = render_scene(PART_X)
    depth = np.where(np.ptp(image, axis=2) > 45, 0.72, 0.8).astype(np.float32)
    arguments = {"depth": depth, "intrinsics": (200, 200, 98, 70)}
    assert len(detector(image, **arguments)) == 2
    detector.configure(background=render_scene().repeat(2, 0).repeat(2, 1))
    assert list_columns(detector(image, **arguments)) == [PART_X]
    detector.configure(roi=(10, 0, 180, 135))
    assert list_columns(detector(image)) == [PART_X]


def test_moved_camera_is_reported_once_and_disables_background(detector, caplog):
    detector.configure(background=render_scene())
    moved = render_scene(PART_X, FIXTURE_X + 15)
    results = [detector(image) for image in (moved, moved, render_scene(PART_X))]
    assert list(map(len, results)) == [2, 2, 1]
    assert [found.to_dict().get("camera_moved") for found in results] == [True, True, None]
    assert caplog.text.count("the camera has moved") == 1


def test_learned_background_keeps_reporting_part_that_stops(detector):
    detector.configure(background="auto")
    frames = [render_scene()] * 48 + [render_scene(PART_X)] * 24 * 60  # a minute at 24 per second
    results = list(detector.video(frames, stride=24))
    assert list(map(len, results[:2])) == [0, 0]
    assert all(list_columns(found) == [PART_X] for found in results[5:])


def test_learned_background_is_learned_again_after_camera_moves(detector):
    detector.configure(background="auto")
    frames = [render_scene()] + [render_scene(PART_X, FIXTURE_X + 15)] * 42
    results = list(detector.video(frames, stride=7))  # 0.29 seconds apart
    assert [found.camera_moved for found in results] == [False] + [True] * 4 + [False] * 2
    assert len(results[-1]) == 0


@pytest.mark.parametrize("is_learned", [False, True])
def test_each_source_has_separate_background(detector, is_learned):
    other = render_scene(PART_X, FIXTURE_X + 15)
    detector.configure(background="auto" if is_learned else [other, render_scene()])
    sources = [render_scene()] + [render_scene(PART_X)] * 5, [other] * 6
    last = {found.source_index: found for found in detector.stream_many(sources)}
    assert [list_columns(last[index]) for index in (0, 1)] == [[PART_X], []]
    assert not any(found.camera_moved for found in last.values())


def test_warmup_does_not_use_background(detector, caplog):
    detector.configure(background="auto")
    detector.warmup((56, 28))
    assert not caplog.records


@pytest.mark.parametrize(
    ("background", "message"),
    [
        ("auto", "requires a video or a stream"),
        ("missing.png", "background missing.png cannot be read"),
        ([], "from 1 to 16 images, got none"),
        ([np.zeros((9, 9), np.uint8)] * 17, "from 1 to 16 images, got more"),
        (True, "background of type bool cannot be read"),
        (np.zeros((50, 50, 3), np.uint8), "aspect ratio of the 196 x 140 image, got 50 x 50"),
    ],
    ids=range(6),
)
def test_invalid_background_is_rejected(detector, background, message):
    with pytest.raises(TokenCutError, match=message):  # noqa: PT012
        detector.configure(background=background)
        detector(render_scene())


def test_background_requires_detector():
    with pytest.raises(TokenCutError, match="'detector' with a background"):
        TokenCut("paper", background="auto")


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
def test_layout_ignores_light_and_objects_but_not_motion(name):
    photo = load_photo(name, (240, 320))
    covered = photo.copy()
    covered[60:200, 100:260] = 200

    def matches_view(image):
        layouts = (SceneLayout.from_frame(Frame(pixels)) for pixels in (photo, image))
        return SceneLayout.matches_view(*layouts)

    assert all(map(matches_view, (dim_light(photo), covered, np.roll(photo, 3, 1))))
    assert not any(map(matches_view, (np.roll(photo, 16, 1), photo[::-1], photo * 0)))


@pytest.mark.slow
def test_gpu_does_not_download_tokens_of_each_frame(create_gpu_cut, monkeypatch):
    from tokencut_rt.runtime.pipelines.gpu.lazy_outputs import LazyOutputs

    cut = create_gpu_cut("objects", size=112, background=render_scene())
    downloads, get_array = [], LazyOutputs.get_device_array
    monkeypatch.setattr(
        LazyOutputs, "get_device_array", lambda *args: downloads.append(args[1]) or get_array(*args)
    )
    assert [len(cut(render_scene(PART_X))) for _ in range(2)] == [1, 1]
    assert downloads == ["tokens"]  # those of the empty scene


@pytest.mark.slow
def test_detect_command_takes_background_directory(tmp_path):
    (tmp_path / "empty").mkdir()
    for name, image in (("empty/a.png", render_scene()), ("b.png", render_scene(PART_X))):
        Image.fromarray(image).save(tmp_path / name)
    options = "--background", "empty", "--size", 196, "--precision", "fp32", "--json"
    record = json.loads(call_cli("detect", "b.png", *options, cwd=tmp_path).stdout)
    assert [item["xyxy"][0] > 100 for item in record["objects"]] == [True]


@pytest.mark.slow
def test_counting_example_counts_part_that_crosses_line(tmp_path, monkeypatch, capsys):
    pytest.importorskip("supervision")
    frames = [render_scene()] + [render_scene(x) for x in range(PART_X, 50, -12)]
    monkeypatch.setattr("sys.argv", ["", str(write_video(tmp_path / "belt.mp4", frames))])
    small = {"size": 196, "precision": "fp32"}
    monkeypatch.setattr("tokencut_rt.TokenCut", lambda *a, **k: TokenCut(*a, **k | small))
    runpy.run_path(str(ROOT / "examples/count_parts.py"))
    assert capsys.readouterr().out == "1 to the left, 0 to the right\n"
