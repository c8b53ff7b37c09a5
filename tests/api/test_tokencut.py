import dataclasses
import inspect
from typing import Any, get_type_hints

import numpy as np
import pytest
from PIL import Image

from tests.support.samples import load_photo
from tokencut_rt import Follow, TokenCut, TokenCutError, TokenCutOptions, VideoOptions
from tokencut_rt.runtime.settings import ConfigureOptions, Settings
from tokencut_rt.runtime.structures.boxes import compute_box_iou
from tokencut_rt.runtime.video.offline.settings import VideoSettings


def test_call_returns_box_mask_confidence_and_timings(cut):
    result = cut(load_photo("coffee", (300, 450)))
    assert len(result) == 1
    assert compute_box_iou(result.xyxy, [126, 12, 310, 230]) > 0.7  # the cup
    assert (result.masks.shape, result.masks.dtype) == ((1, 300, 450), bool)
    assert (result.mask == result.masks[0]).all()
    assert result.attention[result.patch_masks[0]].min() > result.attention.mean()
    assert 0.5 < result.confidence[0] <= 1
    assert result.timings["total"] > result.timings["backbone"] > 0


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("size_hw", [(1, 1), (2, 700), (301, 403), (480, 640)])
def test_blank_frame_has_no_object_except_under_paper_preset(cut, paper_cut, size_hw, level):
    blank = np.full((*size_hw, 3), level, np.uint8)
    result = cut(blank)
    assert (result.xyxy.shape, result.masks.shape, result.confidence.shape) == (
        (0, 4),
        (0, *size_hw),
        (0,),
    )
    assert result.mask.shape == size_hw
    assert not result.mask.any()
    assert len(paper_cut(blank)) == 1


def test_fifty_megapixel_image_gives_scaled_box(cut, paper_cut):
    small_image = load_photo("coffee", (480, 640))
    large_image = small_image.repeat(13, 0).repeat(13, 1)
    assert (cut(large_image).xyxy == 13 * cut(small_image).xyxy).all()
    with pytest.raises(TokenCutError, match=r"limit of 16,384.*size"):
        paper_cut(large_image)


def test_map_returns_results_and_errors_in_input_order(cut, tmp_path):
    Image.fromarray(load_photo("coffee")).save(path := tmp_path / "coffee.png")
    (invalid_path := tmp_path / "notes.jpg").write_text("not an image")
    images = [path, load_photo(), invalid_path, Image.fromarray(load_photo("rocket"))]
    results = list(cut.map(images, return_errors=True))
    assert "notes.jpg: not an image" in str(results[2])
    for index in (0, 1, 3):
        assert results[index].to_dict() == cut(images[index]).to_dict()
    raising_results = cut.map(images)
    assert [next(raising_results).source, next(raising_results).source] == [str(path), None]
    with pytest.raises(TokenCutError, match=r"notes\.jpg"):
        next(raising_results)
    assert next(cut.map(tmp_path)).source == str(path)
    with pytest.raises(TokenCutError, match=r"images must be .* ndarray of shape \(240, 240, 3\)"):
        cut.map(load_photo())


@pytest.mark.parametrize(
    "settings",
    [{"preset": "quick"}, {"engine": "tf"}, {"tau": 2}, {"tau": float("nan")}, {"size": 0}, {"threads": 0},
     {"device": "tpu"}, {"colour": "bgr"}, {"backbone": "resnet"}, {"min_confidence": 50}],
    ids=str,
)  # fmt: skip
def test_invalid_setting_error_names_setting(settings):
    with pytest.raises(TokenCutError, match=next(iter(settings))):
        TokenCut(**settings)


def test_call_raises_after_close():
    with TokenCut() as cut:
        pass
    with pytest.raises(TokenCutError, match="closed"):
        cut(load_photo())


@pytest.mark.parametrize("cls", [TokenCut, Follow])
def test_public_parameters_are_typed_and_documented(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        hints, docstring = get_type_hints(method), method.__doc__ or cls.__doc__
        for parameter in list(inspect.signature(method).parameters)[1:]:
            assert hints[parameter] is not Any
            assert f"{parameter}: " in docstring, (name, parameter)


def test_option_types_list_and_document_every_setting():
    docstrings = ConfigureOptions.__doc__ + TokenCutOptions.__doc__ + VideoOptions.__doc__
    for options, settings in ((TokenCutOptions, Settings), (VideoOptions, VideoSettings)):
        names = {field.name for field in dataclasses.fields(settings)} - {"engine", "precision"}
        assert set(get_type_hints(options)) == names
        assert [name for name in names if f" {name}: " not in docstrings] == []
