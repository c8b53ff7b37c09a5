import io
import pickle

import numpy as np
import pytest
from PIL import Image

from tokencut_rt import Detections, TokenCutError
from tokencut_rt.runtime.structures.drawing import get_label_colour
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

GEOMETRY = Geometry((60, 90), (32, 48), 16)
BLACK = np.zeros((60, 90, 3), np.uint8)


@pytest.fixture(params=["patches", "packed masks"])
def found(request):
    masks = np.eye(6, dtype=bool)[[0, 2, 4]].reshape(3, 2, 3)
    objects = list(zip(masks, (0.9, 0.6, 0.3), strict=True))
    grid_detections = GridDetections.from_objects(objects, np.zeros((2, 3), np.float32), None)
    result = Detections.from_grid_detections(grid_detections, GEOMETRY, {}, None)
    if request.param == "packed masks":
        result.packed_masks = PackedMasks.from_patches(masks, GEOMETRY)
    result.load_rgb = BLACK.copy
    return result


def test_labels_match_masks(found):
    assert found.labels[[5, 5, 40, 40], [5, 80, 45, 5]].tolist() == [1, 2, 3, 0]
    assert np.array_equal(found.labels == np.arange(1, 4)[:, None, None], found.masks)


def test_indexing_and_iteration_select_objects(found):
    assert [item.xyxy.tolist() for item in found] == [[box] for box in found.xyxy.tolist()]
    assert np.array_equal(found[-1].mask, found.masks[2])
    for index in (slice(2), [0, 1], found.confidence > 0.5):
        assert np.array_equal(found[index].masks, found.masks[:2])
    assert len(found[[]]) == 0
    assert not found[[]].labels.any()
    with pytest.raises(IndexError):
        found[3]


def test_alpha_without_image_is_feathered_inside_mask(found):
    found.load_rgb = None
    alpha = found.alpha(2)
    assert np.array_equal(alpha > 0, found.masks[2])
    assert alpha[45, 45] == 255
    assert 0 < alpha[45, 30] < 230


def test_plot_and_save_use_label_colours(found, tmp_path):
    assert tuple(found.plot()[30, 45]) == get_label_colour(3)
    saved = np.array(Image.open(found.save(tmp_path / "new" / "overlay.png")))
    assert np.array_equal(saved, found.plot())
    assert Image.open(io.BytesIO(found._repr_jpeg_())).size == (90, 60)
    with pytest.raises(TokenCutError, match="must be uint8 RGB of shape"):
        found.plot(BLACK[1:])


def test_save_refuses_to_overwrite_input_image(found, tmp_path):
    found.source = str(tmp_path / "a.png")
    Image.fromarray(BLACK).save(found.source)
    with pytest.raises(TokenCutError, match="is the input image"):
        found.save(found.source)
    assert not np.array(Image.open(found.source)).any()


def test_pickle_omits_image(found):
    restored = pickle.loads(pickle.dumps(found))
    assert np.array_equal(restored.plot(BLACK), found.plot())
    with pytest.raises(TokenCutError, match="does not hold its image"):
        restored.plot()
