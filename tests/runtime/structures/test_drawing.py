"""Overlays and their tags."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt.runtime.structures import drawing
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.text_rendering import render_text


def draw_boxes(size_hw, boxes, captions, wireframes=None):
    crops = [
        (np.ones((bottom - top, right - left), bool), (left, top))
        for left, top, right, bottom in boxes
    ]
    masks, rgb = PackedMasks.from_crops(crops, size_hw), np.full((*size_hw, 3), 100, np.uint8)
    return drawing.draw_objects(rgb, masks, range(1, len(boxes) + 1), captions, wireframes)


def compute_luminance(colour):
    values = np.divide(colour, 255)
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return linear @ (0.2126, 0.7152, 0.0722)


def test_tag_text_has_wcag_contrast():
    for label in range(1, 400):
        colour = drawing.get_label_colour(label)
        dark, light = sorted(map(compute_luminance, (colour, drawing.get_text_colour(colour))))
        assert (light + 0.05) / (dark + 0.05) >= 4.5


def test_mask_is_tinted_and_the_rest_is_unchanged():
    canvas = draw_boxes((40, 400), [(10, 5, 390, 30)], [])
    expected = 100 + (np.array(drawing.get_label_colour(1)) - 100) * 110 / 256
    assert np.abs(canvas[7:28, 12:388] - expected).max() <= 1
    canvas[5:30, 10:390] = 100
    assert (canvas == 100).all()


@pytest.mark.parametrize(("size_hw", "tag_height"), [((120, 160), 15), ((1080, 1920), 40)])
def test_tag_scales_with_the_image_and_shows_its_caption(size_hw, tag_height):
    box = 20, 60, 150, 110
    first, second = (
        draw_boxes(size_hw, [box], [drawing.format_caption(1, score)]) for score in (0.41, 0.97)
    )
    assert np.flatnonzero((first[:60] != 100).any((1, 2)))[0] == 60 - tag_height
    assert (first[:60] != second[:60]).any()
    assert np.array_equal(first[60:], second[60:])


def test_tags_of_one_box_do_not_overlap():
    boxes, caption = [(40, 40, 200, 100)] * 3, ["#1", "0.50"]
    tagged, plain = draw_boxes((140, 240), boxes, [caption] * 3), draw_boxes((140, 240), boxes, [])
    area = sum(render_text(field, 12).size for field in caption)
    assert np.count_nonzero((tagged != plain).any(2)) > 2.9 * area


def test_different_names_render_differently_in_any_script():
    names = "螺栓", "螺母", "болт", "Mutter ä", "Mutter ö", "🔩", "🔧", "\x00", "\ud800"
    assert len({render_text(name, 16).tobytes() for name in names}) == len(names)
    assert np.array_equal(render_text("a\nb", 16), render_text("a b", 16))
    assert render_text("x" * 10_000, 16).shape[1] < 400


@given(st.text(), st.integers(1, 90), st.integers(1, 90), st.integers(0, 2**32 - 1))
def test_any_caption_and_wireframe_draws_on_any_size(name, height, width, seed):
    values = np.random.default_rng(seed).choice(
        [0, 30.5, -200, 1e30, np.inf, np.nan], (1, 16, 2, 2), p=[0.4, 0.4, 0.17, 0.01, 0.01, 0.01]
    )
    wireframes = drawing.Wireframes(values[:, :12], values[:, 12:], np.array([seed % 2 == 0]))
    canvas = draw_boxes(
        (height, width), [(0, 0, width, height)], [drawing.format_caption(1, 1, name)], wireframes
    )
    assert canvas.shape == (height, width, 3)
    assert (canvas != 100).any()
