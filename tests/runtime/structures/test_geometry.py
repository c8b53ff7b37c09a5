import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.geometry import Geometry


@pytest.mark.parametrize(
    ("source_hw", "size", "input_hw"),
    [
        ((375, 500), "auto", (375, 500)),
        ((1080, 1920), "auto", (368, 640)),
        ((50, 100), "auto", (112, 224)),
        ((1, 1), "auto", (224, 224)),
        ((3, 9000), "auto", (16, 640)),
        ((480, 640), 320, (240, 320)),
        ((1080, 1920), "native", (1080, 1920)),
    ],
)
def test_size_setting_selects_input_size(source_hw, size, input_hw):
    assert Geometry.from_source_size(source_hw, size, 16).input_hw == input_hw


@given(
    st.integers(1, 900),
    st.integers(1, 900),
    st.sampled_from(["auto", "native", 100]),
    st.integers(0, 999),
)
def test_mapped_box_equals_bounding_box_of_mapped_mask(height, width, size, seed):
    geometry = Geometry.from_source_size((height, width), size, 16)
    cells = np.random.default_rng(seed).random(geometry.grid_hw) < 0.01
    cells.flat[seed % cells.size] = True
    mask = geometry.map_cells_to_pixels(cells)
    assert mask.shape == (height, width)
    assert geometry.map_boxes_to_pixels(np.array([compute_bounding_box(cells)])).tolist() == [
        list(compute_bounding_box(mask))
    ]
