import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support.samples import load_photo
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.matting import cut_out_object


def cut_out(pixels, mask):
    left, top, right, bottom = box = compute_bounding_box(mask)
    rgba, (left, top, right, bottom) = cut_out_object(pixels, mask[top:bottom, left:right], box)
    return np.pad(rgba, ((top, len(mask) - bottom), (left, mask.shape[1] - right), (0, 0)))


def render_ring(side):
    """Return the alpha of a ring with a blurred edge and a thin spoke."""
    rows, columns = np.mgrid[:side, :side] / side - 0.5
    is_spoke = (abs(rows) < 0.008) & (abs(columns - 0.35) < 0.1)
    shape = (abs(np.hypot(rows, columns) - 0.22) < 0.1) | is_spoke
    return cv2.GaussianBlur(np.float32(shape), (0, 0), side / 400)


@pytest.mark.parametrize("side", [300, 900])
def test_matte_recovers_alpha_and_colour_from_an_offset_mask(side):
    alpha, foreground = render_ring(side), load_photo("chelsea", (side, side))
    background = load_photo("rocket", (side, side)) // 2 + np.uint8([0, 100, 100])
    image = np.uint8(alpha[..., None] * foreground + (1 - alpha[..., None]) * background + 0.5)
    mask = np.roll(alpha > 0.5, side // 200, axis=1)
    rgba, is_edge = cut_out(image, mask), (alpha > 0.1) & (alpha < 0.9)
    assert abs(rgba[..., 3] / 255 - alpha).sum() < 0.5 * abs(mask - alpha).sum()
    visible = is_edge & (rgba[..., 3] > 0)
    errors = [
        abs(pixels[..., :3] - np.float32(foreground))[visible].mean() for pixels in (rgba, image)
    ]
    assert errors[0] < 0.4 * errors[1]
    assert rgba[side // 2, [side // 2, side * 9 // 10], 3] == pytest.approx([0, 255], abs=20)


def test_edge_follows_mask_where_colours_are_uniform():
    mask = render_ring(300) > 0.5
    alpha = cut_out(np.full((300, 300, 3), 90, np.uint8), mask)[..., 3]
    assert np.mean((alpha > 127) != mask) < 0.002
    assert not alpha[cv2.dilate(np.uint8(mask), np.ones((9, 9))) == 0].any()


def test_input_that_is_already_cut_out_is_unchanged():
    alpha = np.uint8(255 * render_ring(200))
    rgba = np.dstack([np.full((200, 200, 3), 255, np.uint8), alpha]) * (alpha > 0)[..., None]
    assert abs(cut_out(rgba, alpha > 127) - np.float32(rgba))[..., 3].mean() < 0.3


@settings(derandomize=True, max_examples=40, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=24)), st.sampled_from([3, 4]))
def test_any_mask_gives_a_valid_cutout(mask, channel_count):
    pixels = np.random.default_rng(0).integers(0, 256, (*mask.shape, channel_count), np.uint8)
    rgba = cut_out(pixels, mask)
    assert not rgba[rgba[..., 3] == 0].any()
    assert (rgba[..., 3] <= (pixels[..., 3] if channel_count == 4 else 255)).all()
    if mask.all():
        assert (rgba[..., :3] == pixels[..., :3])[rgba[..., 3] > 0].all()
        assert rgba[..., 3].any()
