import numpy as np
import pytest
from PIL import Image, ImageDraw

from tokencut_rt import TokenCut, TokenCutError, export_model
from tokencut_rt.runtime.structures.boxes import compute_box_iou

SETTINGS = {"size": 112, "tile_size": 112}
BOXES = np.array([(30, 35, 66, 71), (150, 40, 180, 70), (255, 30, 295, 70), (345, 45, 378, 78)])
COLOURS = "red", "blue", "blue", "red"


def render_discs():
    image = Image.new("RGB", (400, 112), (190, 190, 185))
    for box, colour in zip(BOXES, COLOURS, strict=True):
        ImageDraw.Draw(image).ellipse((box - (0, 0, 1, 1)).tolist(), colour)
    return np.array(image)


def match_discs(result):
    """Return the index in `BOXES` of each object of `result`."""
    iou = compute_box_iou(result.xyxy, BOXES)
    assert (iou.max(1) > 0.5).all()
    return iou.argmax(1).tolist()


@pytest.fixture
def cut(open_cut):
    return open_cut("objects", **SETTINGS)


def test_tiles_find_each_small_object_once(cut):
    result = cut(render_discs())
    assert sorted(match_discs(result)) == [0, 1, 2, 3]
    assert result.masks.sum(0).max() == 1
    assert result.patch_masks.any((1, 2)).all()
    assert (np.diff(result.confidence) <= 0).all()
    np.testing.assert_allclose(np.linalg.norm(result.embeddings, axis=1), 1, atol=1e-4)


def test_map_matches_single_calls_and_reports_unreadable_files(cut, tmp_path):
    image, path = render_discs(), tmp_path / "discs.png"
    Image.fromarray(image).save(path)
    error, *results = cut.map([tmp_path / "missing.png", path, image], return_errors=True)
    assert isinstance(error, TokenCutError)
    for result in results:
        np.testing.assert_array_equal(result.masks, cut(image).masks)


def test_image_within_one_tile_gives_the_untiled_result(cut, open_cut):
    image = render_discs()[:, :112]
    np.testing.assert_array_equal(cut(image).masks, open_cut("objects", size=112)(image).masks)


def test_limits_apply_to_the_merged_objects(cut):
    image = render_discs()
    expected = cut(image)
    areas = expected.masks.sum((1, 2))
    cut.configure(max_objects=2)
    np.testing.assert_array_equal(cut(image).xyxy, expected.xyxy[:2])
    cut.configure(max_objects=1, max_area=areas.min())
    np.testing.assert_array_equal(cut(image).xyxy, expected.xyxy[[areas.argmin()]])
    cut.configure(min_confidence=1)
    assert cut(image).embeddings.shape == (0, expected.embeddings.shape[1])


def test_region_limits_the_tiles(cut):
    cut.configure(roi=(96, 0, 400, 112), ignore=(235, 0, 315, 112))
    result = cut(render_discs())
    assert sorted(match_discs(result)) == [1, 3]
    assert not result.mask[:, 235:315].any()


@pytest.mark.slow
def test_gallery_names_and_filters_the_merged_objects(cut):
    image, gallery = render_discs(), cut.create_gallery()
    gallery.add_example("red", image[:, :112])
    gallery.add_example("blue", image[:, 216:328])
    cut.configure(gallery=gallery, classes=["blue"])
    result = cut(image)
    assert (sorted(match_discs(result)), result.class_names) == ([1, 2], ["blue", "blue"])


@pytest.mark.slow
def test_gpu_runs_tiles_as_a_batch(create_gpu_cut, cut, monkeypatch):
    gpu_cut, image, batch_sizes = create_gpu_cut("objects", **SETTINGS), render_discs()[:, :200], []
    start_plan = gpu_cut.pipeline._start_plan

    def record_batch(jobs, *arguments):
        batch_sizes.append(len(jobs))
        return start_plan(jobs, *arguments)

    monkeypatch.setattr(gpu_cut.pipeline, "_start_plan", record_batch)
    assert sorted(match_discs(gpu_cut(image))) == [0, 1]
    assert batch_sizes == [1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"tile_size": 63},
        {"tile_size": 640.0},
        {"preset": "paper"},
        {"preset": "best"},
        {"refine": "crf"},
        {"background": "auto"},
    ],
)
def test_unsupported_settings_are_rejected(settings):
    with pytest.raises(TokenCutError, match="tile_size"):
        TokenCut(**{"tile_size": 640} | settings)


def test_unsupported_calls_are_rejected(cut, tmp_path):
    image = render_discs()
    depth = {"depth": np.ones(image.shape[:2], np.float32), "intrinsics": (300, 300, 200, 56)}
    for call in (
        lambda: cut(image, point=(48, 53)),
        lambda: cut(image, **depth),
        lambda: cut.video([image]),
        lambda: cut.stream([image]),
        lambda: cut.stream_many([[image]]),
        lambda: cut.configure(background=image),
        lambda: export_model(onnx=tmp_path / "model.onnx", tile_size=640),
    ):
        with pytest.raises(TokenCutError, match="tile_size"):
            call()
