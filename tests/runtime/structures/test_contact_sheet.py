import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt.runtime.structures.contact_sheet import (
    Tile,
    render_contact_sheet,
    render_thumbnail,
)

WHITE = np.full((30, 40, 3), 255, np.uint8)


@given(st.integers(0, 39), st.integers(0, 29), st.integers(1, 40), st.integers(1, 30))
def test_thumbnail_shows_any_object_undimmed(left, top, width, height):
    right, bottom = min(left + width, 40), min(top + height, 30)
    mask = np.ones((bottom - top, right - left), bool)
    thumbnail = np.asarray(render_thumbnail(WHITE, (left, top, right, bottom), mask))
    assert thumbnail.shape == (160, 160, 3)
    assert thumbnail.max() > 220


def test_sheet_has_a_cell_and_a_caption_for_each_tile():
    thumbnail = render_thumbnail(WHITE, (10, 5, 30, 25), np.ones((20, 20), bool))
    assert thumbnail.getpixel((2, 80)) < (100, 100, 100)
    captions = [["bolt", ""], ["W" * 99, "<b>\n"]] * 5
    sheet = np.asarray(render_contact_sheet([Tile(thumbnail, lines) for lines in captions]))
    assert sheet.shape == (2 * 198 - 4, 8 * 164 - 4, 3)
    np.testing.assert_array_equal(sheet[198:358, 164:324], thumbnail)
    assert (sheet[160:194, :160] != sheet[160:194, 164:324]).any()
