import numpy as np
import pytest

from tests.support.samples import load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.runtime.settings import Settings

COINS = load_photo("coins", (303, 384))[20:160, 20:220]
PHOTO = load_photo("coffee", (90, 120))


@pytest.mark.parametrize("region", [{}, {"roi": (10, 0, 200, 140), "ignore": (0, 25, 200, 35)}])
def test_limits_are_inclusive_and_apply_before_max_objects(open_cut, region):
    cut = open_cut("objects")
    cut.configure(**region)
    everything = cut(COINS)
    areas = everything.masks.sum((1, 2))
    low, high = np.sort(areas)[[1, -2]]
    expected = everything[(areas >= low) & (areas <= high)]
    assert 1 < len(expected) < len(everything)
    cut.configure(min_area=low, max_area=high)
    np.testing.assert_array_equal(cut(COINS).masks, expected.masks)
    assert [len(found) for found in cut.video([COINS])] == [len(expected)]

    cut.configure(min_area=None, max_area=areas.min(), max_objects=1)
    assert cut(COINS).xyxy.tolist() == [everything.xyxy[areas.argmin()].tolist()]


@pytest.mark.parametrize(
    ("preset", "refine"), [("default", None), ("default", "crf"), ("best", "crf")]
)
def test_main_object_outside_limits_is_discarded_unless_followed(open_cut, preset, refine):
    cut = open_cut(preset, refine)
    area = cut(PHOTO).mask.sum()
    cut.configure(min_area=area, max_area=area)
    assert cut(PHOTO).mask.sum() == area
    for limits in ({"min_area": area + 1, "max_area": None}, {"min_area": 0, "max_area": area - 1}):
        cut.configure(**limits)
        assert len(cut(PHOTO)) == 0
    cut.configure(min_area=10**6, max_area=None)
    assert [len(found) for found in cut.stream([PHOTO] * 2)] == [0, 0]
    assert [len(found) for found in cut.stream([PHOTO] * 2, point=(57, 42))] == [1, 1]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_area": -1}, "min_area must be a number of pixels"),
        ({"min_area": "200"}, "min_area must be a number of pixels"),
        ({"max_area": 0.5}, "max_area must be at least 1 pixel"),
        ({"max_area": float("nan")}, "max_area must be at least 1 pixel"),
        ({"min_area": 200, "max_area": 100}, "max_area must be at least min_area=200"),
    ],
)
def test_invalid_limits_are_rejected(limits, message):
    with pytest.raises(TokenCutError, match=message):
        Settings(**limits)
