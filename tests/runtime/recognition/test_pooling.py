import numpy as np
import pytest

from tests.support.samples import load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.runtime.engines.openvino_builds import OpenVinoHead
from tokencut_rt.runtime.engines.validation import compare_outputs
from tokencut_rt.runtime.recognition.pooling import pool_descriptors
from tokencut_rt.runtime.structures.engine_outputs import select_image_outputs

SIZE_HW = 72, 100  # the last row and the last column of cells lie in the padding
FRAMES = np.stack([load_photo("coffee", SIZE_HW), load_photo("chelsea", SIZE_HW)])


@pytest.fixture(scope="module")
def detector_cut():
    return TokenCut("objects", precision="fp32", device="cpu")


@pytest.fixture(scope="module")
def outputs(detector_cut):
    return detector_cut.engine.run(FRAMES)


def test_numpy_pooling_matches_graph(outputs):
    image_outputs = select_image_outputs(outputs, 1)
    descriptors = pool_descriptors(image_outputs, image_outputs["masks"] > 0)
    np.testing.assert_allclose(descriptors, image_outputs["descriptors"], atol=1e-4)
    assert descriptors[0, -COLOUR_BIN_COUNT:].sum() == pytest.approx(1)


def test_colours_are_cell_centres_then_padding(detector_cut, outputs):
    colours = outputs["colours"].reshape(2, 12, 16, 3)
    np.testing.assert_array_equal(colours[:, :10, :14], FRAMES[:, 3::7, 3::7])
    padding = 255 * np.array(detector_cut.model.architecture.mean)
    assert np.allclose(colours[:, 10:], padding)
    assert np.allclose(colours[:, :, 14:], padding)


def test_empty_mask_has_zero_descriptor(outputs):
    assert not pool_descriptors(select_image_outputs(outputs, 0), np.zeros((1, 12, 16), bool)).any()


@pytest.mark.parametrize("columns", [slice(-COLOUR_BIN_COUNT), slice(-COLOUR_BIN_COUNT, None)])
def test_validation_rejects_wrong_descriptors(outputs, columns):
    descriptors = outputs["descriptors"].copy()
    descriptors[:, :, columns] = 0
    with pytest.raises(TokenCutError, match="output 'descriptors'"):
        compare_outputs("test", "int8", outputs | {"descriptors": descriptors}, outputs)


@pytest.mark.slow
def test_separate_head_matches_graph(detector_cut, outputs):
    model = detector_cut.model
    features = np.tile(outputs["tokens"], len(model.taps))
    actual = OpenVinoHead(model, 1)(FRAMES, features)
    assert ["keys", *actual] == list(model.output_shapes(2, SIZE_HW))
    for name in ("tokens", "colours"):
        np.testing.assert_array_equal(actual[name], outputs[name])
    expected = pool_descriptors(select_image_outputs(outputs, 0), actual["masks"][0] > 0)
    np.testing.assert_allclose(actual["descriptors"][0], expected, atol=1e-4)


@pytest.mark.slow
def test_torch_pooling_matches_graph(detector_cut, outputs):
    torch = pytest.importorskip("torch")
    from tokencut_rt.runtime.recognition.torch_pooling import DescriptorPooling

    pool = DescriptorPooling(detector_cut.model.architecture, torch.device("cpu"))
    for name, actual in pool(
        *map(torch.tensor, (FRAMES, outputs["tokens"], outputs["masks"]))
    ).items():
        np.testing.assert_allclose(actual, outputs[name], atol=1e-4)
