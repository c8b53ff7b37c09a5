"""The guarantees for prompts, which hold for every method and every later stage."""

import numpy as np
import pytest

from tests.support.samples import load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.api.arguments import read_prompts
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.prompt import MAX_PROMPTS

PHOTO = load_photo("coffee", (90, 120))
REGION = {"roi": (4, 2, 118, 88), "ignore": [(30, 0), (70, 0), (50, 40)]}
CUP_POINT, CUP_BOX = (57, 42), (34, 4, 84, 68)


def make_depth():
    depth = np.full(PHOTO.shape[:2], 0.8, np.float32)
    depth[5:66, 36:82], depth[70:, :20] = 0.7, 0
    return {"depth": depth, "intrinsics": (110, 110, 60, 45)}


@pytest.mark.parametrize("preset", ["default", "best"])
@pytest.mark.parametrize("stage", ["plain", "crf", "bilateral", "region", "depth"])
def test_each_prompt_gives_one_object_that_has_its_point(open_cut, preset, stage):
    cut = open_cut(preset, refine={"crf": "crf", "bilateral": "bilateral"}.get(stage))
    cut.configure(min_area=10**6, **REGION if stage == "region" else {})
    points = np.random.default_rng(0).uniform((4, 40), (118, 88), (14, 2))
    points = np.vstack([points, points[:1], [(4, 2), (117.9, 87.9)]])
    arguments = {"point": points, "box": [CUP_BOX, (45, 35, 55, 41), (9, 9, 9.5, 9.5)]}
    arguments |= make_depth() if stage == "depth" else {}
    found = cut(PHOTO, **arguments)
    assert len(found) == len(points) + 3
    x, y = points.astype(int).T
    assert found.masks[np.arange(len(points)), y, x].all()
    assert found.masks.any((1, 2)).all()
    np.testing.assert_array_equal(found.masks[14], found.masks[0])
    np.testing.assert_array_equal(cut(PHOTO, **arguments).masks, found.masks)
    if stage == "region":
        assert not found.mask[:30, 48:52].any()


def test_refined_mask_does_not_depend_on_other_prompts(open_cut):
    cut = open_cut("best", refine="crf")
    both, alone = cut(PHOTO, point=CUP_POINT, box=CUP_BOX), cut(PHOTO, box=CUP_BOX)
    np.testing.assert_array_equal(both.masks[1], alone.mask)
    assert compute_mask_iou(*both.masks) > 0.3


def test_cached_image_is_refined_at_full_working_size(open_cut):
    cut, image = open_cut("best", refine="crf"), load_photo("coffee", (240, 320)).copy()
    first = cut(image, point=(150, 110))
    unchanged = image.copy()
    image[:] = 0  # the cache must not refer to the caller's array
    np.testing.assert_array_equal(cut(unchanged, point=(150, 110)).soft_mask, first.soft_mask)


def test_mask_prompt_with_only_ignored_pixels_is_rejected(open_cut):
    cut, mask = open_cut("best"), np.zeros(PHOTO.shape[:2], bool)
    mask[[5, 5], [5, 100]] = True
    cut.configure(ignore=[(0, 0, 10, 10), (90, 0, 110, 10)])
    with pytest.raises(TokenCutError, match="inside `ignore`"):
        cut(PHOTO, mask=mask)


@pytest.mark.parametrize("preset", ["default", "best"])
def test_empty_prompt_list_gives_no_object(open_cut, preset):
    cut = open_cut(preset)
    assert len(cut(PHOTO)) == len(cut(PHOTO, point=[], box=CUP_BOX)) == 1
    for prompts in (
        {"point": []},
        {"point": np.array([])},
        {"box": np.zeros((0, 4))},
        {"mask": ()},
    ):
        found = cut(PHOTO, **prompts)
        assert found.masks.shape == (0, *PHOTO.shape[:2])
    for results in (cut.video([PHOTO] * 2, point=[]), cut.stream([PHOTO] * 2, box=[])):
        assert [found.ids.tolist() for found in results] == [[], []]


def test_follower_reports_nothing_from_empty_prompts_until_cleared(open_cut):
    with open_cut("default").follower() as follow:
        counts = [len(follow(PHOTO, **prompts)) for prompts in ({}, {"point": []}, {})]
        counts.append(len(follow(PHOTO, point=CUP_POINT)))
        for change in (lambda: follow.choose(box=[]), follow.clear):
            change()
            counts.append(len(follow(PHOTO)))
    assert counts == [1, 0, 0, 1, 0, 1]


def test_prompts_up_to_limit_get_distinct_labels(open_cut):
    points = np.random.default_rng(0).uniform(0, (120, 90), (MAX_PROMPTS, 2))
    found = open_cut("default")(PHOTO, point=points)
    assert found.label_values == list(range(1, MAX_PROMPTS + 1))


@pytest.mark.parametrize(
    "prompts",
    [
        {"point": [(1, 1)] * MAX_PROMPTS, "box": (0, 0, 5, 5)},
        {"box": np.broadcast_to((0, 0, 5, 5), (10**9, 4))},
        {"mask": ["missing.png"] * (MAX_PROMPTS + 1)},
    ],
)
def test_too_many_prompts_are_rejected_before_they_are_read(prompts):
    with pytest.raises(TokenCutError, match="at most 1,000 prompts"):
        read_prompts(**prompts)


def test_one_tall_mask_is_one_prompt():
    assert len(read_prompts(mask=[[1, 0, 1]] * (MAX_PROMPTS + 1))) == 1


def assert_arrays_are_prompts(convert):
    points, mask = np.array([[3.0, 4], [5, 6]], np.float32), np.eye(5, dtype=bool)
    for point in (convert(points), list(map(convert, points))):
        assert [p.main_shape.values.tolist() for p in read_prompts(point)] == points.tolist()
    np.testing.assert_array_equal(read_prompts(mask=[convert(mask)])[0].mask.values, mask)
    assert read_prompts(box=convert(np.zeros((0, 4)))) == []


class DlpackArray:
    """A host array that has only the DLPack protocol."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_cupy_and_dlpack_arrays_are_prompts(cupy):
    assert_arrays_are_prompts(cupy.asarray)
    assert_arrays_are_prompts(DlpackArray)


@pytest.mark.slow
def test_pytorch_tensors_are_prompts():
    torch = pytest.importorskip("torch")
    assert_arrays_are_prompts(torch.tensor)
    point = torch.tensor([3, 4], dtype=torch.bfloat16, requires_grad=True)
    for value in (point, tuple(point)):
        assert read_prompts(value)[0].main_shape.values.tolist() == [3, 4]


def test_warmup_size_error_states_width_first(open_cut):
    with pytest.raises(TokenCutError, match="20000 x 9000"):
        open_cut("default").warmup((20_000, 9_000))
