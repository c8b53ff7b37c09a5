"""`tokencut export --onnx`, on real weights."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from tests.export.helpers import FRAME, SIZE, SIZE_HW, SIZE_WH, load_runner
from tests.support.galleries import (
    create_descriptors,
    create_gallery,
    render_sprites,
    write_class_directories,
)
from tests.support.samples import BACKBONE, call_cli, load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.export import end_to_end, export_model
from tokencut_rt.runtime.structures.boxes import compute_box_iou, compute_mask_iou

PHOTO_NAMES = ("coffee", "astronaut", "rocket", "motorcycle")
# TensorRT's parser supports these since 8.5, except LayerNormalization (8.6) and Gelu (10.0).
TENSORRT_OPERATORS = {
    "Abs", "Add", "And", "ArgMax", "AveragePool", "Cast", "Clip", "Concat", "Conv", "DepthToSpace",
    "DequantizeLinear", "Div", "Equal", "Exp", "Expand", "Floor", "Gather", "GatherElements", "Gelu",
    "Greater", "GreaterOrEqual", "Identity", "LayerNormalization", "Less", "LessOrEqual", "Log", "MatMul",
    "Max", "MaxPool", "Min", "Mul", "Neg", "Pad", "Pow", "QuantizeLinear", "Reciprocal", "ReduceL2",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Resize", "Sigmoid",
    "Sign", "Slice", "Softmax", "Softplus", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "TopK", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip


def assert_static_and_standard(path):
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
    onnx.checker.check_model(model)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 20)]
    assert {node.op_type for node in model.graph.node} <= TENSORRT_OPERATORS
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    assert all(dim.dim_value for value in values for dim in value.type.tensor_type.shape.dim)
    assert {name for node in model.graph.node for name in node.output} <= {v.name for v in values}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime", "opencv"])
def test_single_file_matches_runtime(export_directory, cut_224, engine):
    run = load_runner(export_directory / "model.onnx", engine)
    for name in PHOTO_NAMES[: 1 if engine == "opencv" else None]:
        frame = load_photo(name, SIZE_HW)
        boxes, scores, masks, residual = run(frame[None])
        expected = cut_224(frame)
        np.testing.assert_array_equal(boxes[0, 0], expected.xyxy.sum(0))
        np.testing.assert_array_equal(masks[0, 0], expected.mask)
        assert scores[0, 0] == pytest.approx(expected.confidence.sum(), abs=5e-3)
        assert residual[0, 0] < 1e-4

    noise = np.random.default_rng(0).integers(0, 6, (1, *SIZE_HW, 3), np.uint8)
    for empty in (noise * 0, noise, noise + 128, noise * 0 + 255):
        assert not any(output.any() for output in run(empty)[:3])


@pytest.mark.slow
def test_single_file_is_static_and_has_metadata(export_directory):
    assert_static_and_standard(export_directory / "model.onnx")
    metadata = {
        entry.key: entry.value
        for entry in onnx.load(export_directory / "model.onnx").metadata_props
    }
    settings = json.loads(metadata["settings"])
    assert (metadata["format"], metadata["licence"]) == ("1", "Apache-2.0")
    assert (settings["size"], settings["precision"], settings["tau"]) == (SIZE, "fp32", 0.15)
    assert json.loads(metadata["inputs"])["frames"]["shape"] == [1, *SIZE_HW, 3]
    assert list(json.loads(metadata["outputs"])) == ["boxes", "scores", "masks", "residual"]


@pytest.mark.slow
def test_single_file_supports_channels_first_batch_of_padded_frames(paper_cut, tmp_path):
    path, size_hw = tmp_path / "paper.onnx", (150, 200)
    options = {"size_wh": size_hw[::-1], "batch": 3, "channels_first": True, "backbone": BACKBONE}
    export_model(onnx=path, preset="paper", **options)
    frames = np.stack([load_photo(name, size_hw) for name in PHOTO_NAMES[:3]])
    boxes, _, masks, _ = load_runner(path)(frames.transpose(0, 3, 1, 2) / np.float32(255))
    for index, frame in enumerate(frames):
        np.testing.assert_array_equal(boxes[index], paper_cut(frame).xyxy)
        np.testing.assert_array_equal(masks[index], paper_cut(frame).masks)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "max_bytes"), [("fp16", 50e6), ("int8", 30e6)])
def test_reduced_precision_builds_in_tensorrt_with_fused_attention(
    cut_224, tmp_path, precision, max_bytes
):
    pytest.importorskip("tensorrt_rtx")
    path, plan = tmp_path / "model.onnx", tmp_path / "model.plan"
    export_model(onnx=path, plan=plan, size_wh=SIZE_WH, size=SIZE, precision=precision)
    assert path.stat().st_size < max_bytes
    assert plan.read_bytes().count(b"_gemm_mha_v2") >= 11
    assert_static_and_standard(path)
    frame = load_photo("coffee", SIZE_HW)
    for engine in ("openvino", "onnxruntime"):
        assert compute_box_iou(load_runner(path, engine)(frame[None])[0], cut_224(frame).xyxy) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--refine crf --max-objects 3", "refine (expected None), max_objects=3"),
        ("--method lost", "method='lost'"),
        ("--preset best", "refine (expected None)"),
        ("--roi 0,0,9,9", "roi (expected None)"),
        ("--split kmeans", "split='kmeans'"),
        ("--solver lobpcg", "solver='lobpcg'"),
        ("--prior unioncut", "prior='unioncut'"),
        ("--precision bf16", "precision='bf16'"),
        ("--plan model.onnx", "must be different files"),
        ("--frame 20000x20000", "megapixels"),
    ],
)
def test_export_rejects_unsupported_option_by_name(tmp_path, options, message):
    result = call_cli("export", "--onnx", "model.onnx", *options.split(), cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_batch_requires_single_file_and_is_limited(tmp_path):
    with pytest.raises(TokenCutError, match="pass --onnx"):
        export_model(batch=2)
    with pytest.raises(TokenCutError, match="batch must be at most 186"):
        export_model(onnx=tmp_path / "model.onnx", batch=1000, backbone=BACKBONE)


@pytest.mark.parametrize(
    ("option", "target", "existing"),
    [("--onnx", "model", "model"), ("--plan", "model", "model"), ("--triton", ".", "config.pbtxt")],
)
def test_export_does_not_replace_user_file(tmp_path, option, target, existing):
    (tmp_path / existing).write_text("user data")
    result = call_cli("export", option, tmp_path / target, "--frame", FRAME)
    assert result.returncode == 2
    assert "--overwrite" in result.stderr
    assert (tmp_path / existing).read_text() == "user data"


@pytest.mark.slow
def test_export_writes_nothing_when_validation_fails(tmp_path, monkeypatch):
    get_correct_constants = end_to_end.get_cut_constants

    def get_wrong_constants(segmenter, geometry):
        cut = get_correct_constants(segmenter, geometry)
        return replace(cut, row_coverage=cut.row_coverage * (np.arange(cut.frame_hw[0]) % 100 < 10))

    monkeypatch.setattr(end_to_end, "get_cut_constants", get_wrong_constants)
    with pytest.raises(TokenCutError, match="where the runtime gives"):
        export_model(onnx=tmp_path / "model.onnx", size_wh=(160, 160), backbone=BACKBONE)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def detector_export(tmp_path_factory):
    """The detector's single file with a gallery, and the runtime that it must agree with."""
    path = tmp_path_factory.mktemp("detector") / "objects.onnx"
    gallery = write_class_directories(path.parent / "gallery", {"cat: <b>": "cat", "cup": "cup"})
    settings = {"preset": "objects", "size": 280, "gallery": gallery}
    export_model(onnx=path, size_wh=SIZE_WH, **settings)
    assert_static_and_standard(path)
    with TokenCut(**settings, precision="fp32", device="cpu") as cut:
        yield path, cut


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_detector_single_file_matches_runtime(detector_export, engine):
    path, cut = detector_export
    run = load_runner(path, engine)
    for name in PHOTO_NAMES[: 1 if engine == "opencv" else None]:
        frame = load_photo(name, SIZE_HW)
        expected = cut(frame)
        boxes, scores, masks, *_ = (output[0] for output in run(frame[None]))
        assert np.count_nonzero(scores) == len(expected)
        np.testing.assert_allclose(scores[: len(expected)], expected.confidence, atol=0.02)
        np.testing.assert_allclose(boxes[: len(expected)], expected.xyxy, atol=3)
        for logits, expected_mask in zip(masks, expected.masks, strict=False):
            assert compute_mask_iou(cv2.resize(logits, SIZE_WH) > 0, expected_mask) > 0.9
    assert len(cut(load_photo("coffee", SIZE_HW))) > 0
    assert not run(np.zeros((1, *SIZE_HW, 3), np.uint8))[1].any()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_single_file_names_objects_as_runtime_does(detector_export, engine):
    path, cut = detector_export
    frame = np.pad(render_sprites("cup", "cat"), ((79, 79), (68, 68), (0, 0)), "edge")
    expected, (class_ids, class_scores) = cut(frame), load_runner(path, engine)(frame[None])[3:]
    assert class_ids[0].tolist() == [*expected.class_ids, *[-1] * 98]
    np.testing.assert_allclose(class_scores[0], np.pad(expected.class_scores, (0, 98)), atol=0.02)
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["class_names"]) == ["cat: <b>", "cup"]
    assert set(expected.class_names) == {"cat: <b>", "cup"}


@pytest.mark.slow
def test_detector_single_file_builds_in_tensorrt_with_fused_attention(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    plan = tmp_path / "objects.plan"
    gallery = create_gallery(bolt=create_descriptors(0, 3), nut=create_descriptors(1))
    export_model(plan=plan, size_wh=SIZE_WH, gallery=gallery, size=SIZE, precision="fp16")
    assert plan.read_bytes().count(b"_gemm_mha_v2") >= 11
