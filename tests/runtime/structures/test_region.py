import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.samples import BACKBONE, load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.api.arguments import read_prompts, read_region
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.prompt import compute_prompt_coverage

BOX = 30, 20, 90, 60


@pytest.fixture(scope="module")
def small_cut():
    return TokenCut(size=128, device="cpu", backbone=BACKBONE, min_confidence=0)


@pytest.fixture
def cut(small_cut):
    yield small_cut
    small_cut.configure(roi=None, ignore=None)


def test_box_polygon_mask_and_file_give_equal_crops(tmp_path):
    mask = np.zeros((80, 120), bool)
    mask[20:60, 30:90] = True
    Image.fromarray(mask).save(tmp_path / "bin.png")
    polygon = [(30, 20), (89, 20), (89, 59), (30, 59)]
    for roi in (BOX, [BOX], np.array(BOX), polygon, mask, mask * 255, tmp_path / "bin.png"):
        crop = read_region(roi).get_crop((80, 120))
        assert (crop.xyxy, crop.allowed) == (BOX, None)


def test_region_is_union_of_mixed_shapes():
    crop = read_region(ignore=[BOX, [(0, 0), (10, 0), (0, 10)]]).get_crop((80, 120))
    assert crop.xyxy == (0, 0, 120, 80)
    assert [crop.allowed[y, x] for x, y in ((2, 2), (9, 9), (50, 40))] == [False, True, False]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"roi": (1, 2, 3)}, "roi must be a box"),
        ({"roi": (50, 50, 20, 20)}, "not a size"),
        ({"ignore": (0, 0, np.nan, 5)}, "ignore must be a box"),
        ({"roi": (200, 200, 300, 300)}, "no pixel in the 120 x 80 image"),
        ({"ignore": np.ones((8, 12), bool)}, "is 12 x 8, but the image is 120 x 80"),
    ],
)
def test_invalid_region_raises_with_cause(keywords, message):
    with pytest.raises(TokenCutError, match=message):
        read_region(**keywords).get_crop((80, 120))


def test_roi_result_equals_crop_result_in_image_coordinates(cut):
    image = np.full((500, 700, 3), 90, np.uint8)
    image[100:340, 400:640] = load_photo()
    expected = cut(load_photo())
    cut.configure(roi=(400, 100, 640, 340))
    for found in (cut(image), *cut.map([image])):
        assert found.size_wh == (700, 500)
        assert found.xyxy.tolist() == np.add(expected.xyxy, (400, 100, 400, 100)).tolist()
        assert np.array_equal(found.mask[100:340, 400:640], expected.mask)
        assert found.mask.sum() == expected.mask.sum()


def test_masks_exclude_ignored_pixels(cut):
    ignored = np.tri(240, 240, 7, dtype=bool)
    assert (cut(load_photo()).mask & ignored).any()
    cut.configure(ignore=ignored)
    found = cut(load_photo())
    assert len(found)
    assert not (found.mask & ignored).any()
    cut.configure(ignore=(0, 0, 240, 240))
    assert not len(cut(load_photo()))


def test_prompt_outside_image_or_roi_raises(cut):
    with pytest.raises(TokenCutError, match=r"point=\(300, 5\) has no pixel in the 240 x 240"):
        cut(load_photo(), point=(300, 5))
    cut.configure(roi=BOX)
    with pytest.raises(TokenCutError, match="outside `roi`"):
        cut(load_photo(), point=(5, 5))


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from([1, 2]), st.data())
def test_box_coverage_equals_coverage_of_its_mask(height, width, scale, data):
    left, top = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    box = (
        left,
        top,
        data.draw(st.integers(left + 1, width)),
        data.draw(st.integers(top + 1, height)),
    )
    geometry = Geometry.from_source_size((height, width), "auto", 14)
    point, box = (prompt.main_shape for prompt in read_prompts(point=(left, top), box=box))
    mask = read_prompts(mask=box.to_mask((height, width)))[0].main_shape
    np.testing.assert_allclose(
        compute_prompt_coverage(box, geometry, scale),
        compute_prompt_coverage(mask, geometry, scale),
        1e-6,
    )
    assert compute_prompt_coverage(point, geometry, scale).sum() == 1
    assert (
        compute_prompt_coverage(point, geometry, scale)
        * compute_prompt_coverage(box, geometry, scale)
    ).any()
