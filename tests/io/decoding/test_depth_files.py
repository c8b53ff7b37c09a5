import numpy as np
import OpenEXR
import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.io.decoding.depth_files import read_depth

METRES = np.arange(1, 49, dtype=np.float32).reshape(6, 8) / 16
ONES = np.ones_like(METRES)


def write_exr(path, channels, **header):
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, **header}, channels).write(str(path))
    return path


@pytest.mark.parametrize(
    "channels",
    [
        {"Y": METRES},
        {"distance": METRES.astype(np.float16)},
        {"R": METRES, "G": METRES, "B": METRES, "A": ONES},
        {"R": METRES, "G": 0 * ONES, "B": 0 * ONES},
        {"R": ONES, "G": 2 * ONES, "B": ONES, "Z": METRES},
        {"ViewLayer.Normal.Z": ONES, "ViewLayer.Depth.Z": METRES},
        {"depth.R": METRES, "depth.G": METRES, "depth.A": ONES, "R": ONES},
    ],
)
def test_exr_depth_channel_is_selected(tmp_path, channels):
    np.testing.assert_array_equal(read_depth(write_exr(tmp_path / "0.EXR", channels)), METRES)


def test_exr_data_window_is_positioned_in_display_window(tmp_path):
    data, display = np.int32([(2, -1), (9, 4)]), np.int32([(0, 0), (7, 5)])
    windows = {"dataWindow": tuple(data), "displayWindow": tuple(display)}
    depth = read_depth(write_exr(tmp_path / "0.exr", {"Z": METRES}, **windows))
    np.testing.assert_array_equal(depth, np.pad(METRES[1:, :6], ((0, 1), (2, 0))))


@pytest.mark.parametrize(("magic", "order"), [("Pf", "<"), ("Pf", ">"), ("PF", "<")])
def test_pfm_rows_are_read_bottom_up(tmp_path, magic, order):
    rows = METRES[::-1].repeat(3 if magic == "PF" else 1, 1).astype(f"{order}f4")
    header = f"{magic}\n8 6\n{-1.0 if order == '<' else 1.0}\n"
    (tmp_path / "0.pfm").write_bytes(header.encode() + rows.tobytes())
    np.testing.assert_array_equal(read_depth(tmp_path / "0.pfm"), METRES)


def test_unusable_depth_file_error_names_cause(tmp_path):
    write_exr(tmp_path / "colour.exr", {"R": METRES, "G": ONES, "B": ONES})
    write_exr(tmp_path / "layers.exr", {f"normal.{name}": ONES for name in "XYZW"})
    (tmp_path / "cut.exr").write_bytes((tmp_path / "colour.exr").read_bytes()[:-20])
    (tmp_path / "cut.pfm").write_bytes(b"Pf\n8 6\n-1\n1234")
    causes = {
        "colour.exr": "3 different channels",
        "layers.exr": "named Z or depth",
        **dict.fromkeys(["cut.exr", "cut.pfm"], "damaged or truncated"),
        **dict.fromkeys(["no.exr", "no.pfm", "no.npy"], "No such file"),
    }
    for name, cause in causes.items():
        with pytest.raises(TokenCutError, match=f"{name}: .*{cause}"):
            read_depth(tmp_path / name)
