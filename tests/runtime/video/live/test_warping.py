import numpy as np
import pytest

from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.video.live.runner import LiveFrame
from tokencut_rt.runtime.video.live.warping import AccumulatedFlow, WarpableMasks


@pytest.mark.parametrize("object_count", [0, 300, 1000])
def test_warping_keeps_each_of_many_objects(object_count):
    size_hw, grid_hw = (480, 640), (30, 40)
    masks = np.eye(1200, dtype=bool)[:object_count].reshape(-1, *grid_hw)
    grid = GridDetections.from_objects([(mask, 1.0) for mask in masks], np.zeros(grid_hw), None)
    detections = Detections.from_grid_detections(grid, Geometry(size_hw, size_hw, 16), {}, None)
    frame = LiveFrame(Frame(np.zeros((*size_hw, 3), np.uint8)), 0, 0, 0, Stopwatch(), None, ())
    result = frame.create_result(detections, np.arange(1, object_count + 1), (), 0)

    flow = AccumulatedFlow((120, 160))
    flow.append_flow(np.full((120, 160, 2), (1, 0), np.float32))  # 4 image pixels to the left
    warped = WarpableMasks(result).apply_flow(flow, Region(), Stopwatch())
    np.testing.assert_array_equal(warped.ids, result.ids)
    np.testing.assert_array_equal(warped.labels[:, :-4], result.labels[:, 4:])
