import array

import pytest

from tokencut_rt.errors import SettingsError
from tokencut_rt.ros.parameters import NodeOptions, parse_cut_settings


def test_parameters_convert_to_keyword_arguments():
    parameters = {
        "motion": True,
        "cut.preset": "fast",
        "cut.prior": "none",
        "cut.roi": array.array("q", [1, 2, 30, 40]),
        "cut.ignore": [0.0, 0.0, 9.0, 0.0, 0.0, 9.0],
        "warmup_size": array.array("q", [320, 240]),
        "intrinsics": array.array("d", [300, 300, 160, 120]),
        "use_sim_time": True,
    }
    assert NodeOptions.from_parameters(parameters) == NodeOptions(
        intrinsics="300.0,300.0,160.0,120.0", motion=True, warmup_size=(320, 240)
    )
    assert parse_cut_settings(parameters) == {
        "preset": "fast",
        "prior": None,
        "roi": (1, 2, 30, 40),
        "ignore": [(0, 0), (9, 0), (0, 9)],
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_depth", "yes please"),
        ("compressed", 1),
        ("rectified", "maybe"),
        ("depth_tolerance", "soon"),
        ("depth_tolerance", float("nan")),
        ("target_fps", -1),
        ("metres_per_unit", 0),
        ("intrinsics", "missing.yaml"),
        ("intrinsics", 525),
        ("warmup_size", 640),
    ],
)
def test_invalid_option_error_names_the_option(name, value):
    with pytest.raises(SettingsError, match=f"{name} must be"):
        NodeOptions.from_parameters({name: value})


def test_region_list_is_parsed_as_json():
    shapes = [[0, 0, 9, 9], [[20, 0], [30, 0], [20, 9]]]
    assert parse_cut_settings({"cut.ignore": str(shapes)}) == {"ignore": shapes}
    with pytest.raises(SettingsError, match="ignore is not valid JSON"):
        parse_cut_settings({"cut.ignore": "[[0, 0"})


def test_polygon_rejects_odd_coordinate_count():
    with pytest.raises(SettingsError, match="x, y pairs"):
        parse_cut_settings({"cut.roi": [1, 2, 3, 4, 5]})
