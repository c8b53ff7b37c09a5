import copy
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests.support.samples import load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.models.cache import Cache
from tokencut_rt.models.calibrator import calibrate_model
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines import base, openvino, openvino_builds, openvino_core
from tokencut_rt.runtime.engines.onnxruntime import OrtCpuEngine
from tokencut_rt.runtime.engines.onnxruntime_core import import_onnxruntime
from tokencut_rt.runtime.engines.openvino_core import create_cpu_config, open_onnx
from tokencut_rt.runtime.engines.validation import PROBE_HW, compare_outputs, create_probe_frames
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

MODULES = {"openvino": "openvino", "onnxruntime": "onnxruntime", "torch": "timm"}


@pytest.mark.slow
@pytest.mark.parametrize("engine", MODULES)
def test_keys_match_timm_dino(engine):
    pytest.importorskip("timm")
    pytest.importorskip(MODULES[engine])
    from benchmarks.baselines import ReferenceTokenCut

    reference, cut = ReferenceTokenCut(), TokenCut(engine=engine, precision="fp32", device="cpu")
    for size_hw in ((1, 1), (224, 224), (75, 131)):
        frames = np.stack([load_photo("coffee", size_hw), load_photo("rocket", size_hw)])
        expected = [reference.compute_keys(frame)[0].numpy() for frame in frames]
        np.testing.assert_allclose(cut.engine.compute_keys(frames), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("onnxruntime", "fp16"),
        ("torch", "bf16"),
        ("openvino", "auto"),
        ("openvino", "int8"),
        ("onnxruntime", "int8"),
    ],
)
def test_reduced_precision_finds_float32_box(cut, engine, precision):
    pytest.importorskip(MODULES[engine])
    reduced = TokenCut(engine=engine, precision=precision, device="cpu", threads=1)
    assert reduced(load_photo("coffee")).xyxy.tolist() == cut(load_photo("coffee")).xyxy.tolist()


@pytest.mark.parametrize(
    "settings", [{"engine": "tensorrt"}, {"device": "cuda"}, {"engine": "torch", "device": 1}]
)
def test_requested_gpu_never_falls_back_to_cpu(settings, monkeypatch):
    monkeypatch.setattr(driver, "list_gpu_names", list)
    with pytest.raises(TokenCutError, match="shows 0 GPUs"):
        TokenCut(**settings)


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(TokenCutError, match=r"\.\[onnxruntime\]"):
        TokenCut(engine="onnxruntime", device="cpu")


def test_gpu_without_cupy_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(driver, "list_gpu_names", lambda: ["Orin"])
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert TokenCut().engine.device == "cpu"
    assert "Orin is present but unused" in caplog.text


@pytest.mark.slow
def test_cpu_without_bfloat16_uses_float32_and_supports_int8(cut, isolated_cache, monkeypatch):
    monkeypatch.setattr(openvino_core, "list_native_precisions", lambda: ["fp32"])
    assert TokenCut(device="cpu").engine.precision == "fp32"
    int8 = TokenCut(device="cpu", precision="int8")
    assert compute_mask_iou(int8(load_photo("coffee")).mask, cut(load_photo("coffee")).mask) > 0.9
    with pytest.raises(TokenCutError, match="precision must be fp32 or int8 on cpu, got 'bf16'"):
        TokenCut(engine="openvino", precision="bf16")


@pytest.mark.slow
def test_warm_run_imports_no_network_client_or_pytorch(cut):
    script = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
import numpy, tokencut_rt
tokencut_rt.TokenCut(precision="fp32", device="cpu")(numpy.zeros((8, 8), "uint8"))
print([name for name in sys.modules if "telemetry" in name or name in ("torch", "huggingface_hub")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.fixture
def tiny_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    return open_model(save_tiny_vit(tmp_path))


@pytest.fixture
def requested_precisions(monkeypatch):
    """Report bfloat16 support but compute in float32, and return the precisions requested."""
    precisions = []

    def create_config(precision, threads):
        precisions.append(precision)
        return create_cpu_config("fp32", threads)

    monkeypatch.setattr(openvino_core, "list_native_precisions", lambda: ["fp32", "bf16"])
    for module in (openvino_core, openvino_builds):
        monkeypatch.setattr(module, "create_cpu_config", create_config)
    return precisions


def test_prepared_shape_gets_fixed_int8_build(tiny_model, requested_precisions, monkeypatch):
    frames = create_probe_frames((70, 100))
    calibrate_model(tiny_model, list(frames), partial(open_onnx, threads=1))
    engine = openvino.OpenVinoEngine(tiny_model, "int8", 1)
    before = engine.compute_keys(frames[:1])
    engine.prepare_shape(1, (70, 100))
    assert len(list(tiny_model.cache.directory.glob("openvino_int8-*"))) == 2
    monkeypatch.setattr(engine, "_dynamic_build", None)
    np.testing.assert_allclose(engine.compute_keys(frames[:1]), before, atol=0.1 * before.std())


@pytest.mark.slow
def test_detector_head_stays_float32_with_bfloat16_backbone(request, tmp_path):
    reference = TokenCut("objects", precision="fp32", device="cpu")
    frames = load_photo("coffee", (70, 100))[None]
    requested_precisions, model = (
        request.getfixturevalue("requested_precisions"),
        copy.copy(reference.model),
    )
    model.cache = Cache(tmp_path)  # keeps these mislabelled builds out of the real cache
    outputs = openvino.OpenVinoEngine(model, "bf16", 1).run(frames)
    assert requested_precisions == ["fp32", "bf16"]
    expected = reference.engine.run(frames)
    assert compare_outputs("test", "fp32", outputs, expected) < 1e-4
    np.testing.assert_allclose(outputs["scores"], expected["scores"], atol=1e-3)


def test_cached_validation_does_not_apply_to_another_cpu(tiny_model, monkeypatch):
    engine = openvino.OpenVinoEngine(tiny_model, "fp32", 1)

    def run_incorrectly(frames):
        return {"keys": -engine.compute_keys(frames)}

    engine.compare_with_reference(engine.run, (32, 32), build=None)
    engine.compare_with_reference(run_incorrectly, (32, 32), build=None)  # the success is cached
    monkeypatch.setattr(base, "describe_cpu", lambda: ["x86_64", "another CPU"])
    with pytest.raises(TokenCutError, match="differs from the float32 reference"):
        engine.compare_with_reference(run_incorrectly, (32, 32), build=None)


def test_compare_outputs_checks_every_output_of_every_image():
    random = np.random.default_rng(0)
    expected = {name: random.normal(size=(2, 9, 4)) for name in ("keys", "kernels")}
    expected["masks"] = np.tile(np.eye(9).reshape(9, 3, 3) - 0.5, (2, 1, 1, 1))
    reordered = expected | {"masks": expected["masks"][:, ::-1]}
    assert compare_outputs("test", "fp16", reordered, expected) == 0
    with pytest.raises(TokenCutError, match="'kernels' of test differs"):
        compare_outputs(
            "test", "fp16", expected | {"kernels": expected["kernels"][[0, 0]]}, expected
        )
    with pytest.raises(TokenCutError, match=r"'masks' of test differs .* by 100%"):
        compare_outputs("test", "fp16", expected | {"masks": expected["masks"][:, 1:]}, expected)
    with pytest.raises(TokenCutError, match="'masks' of test is not finite"):
        compare_outputs("test", "fp16", expected | {"masks": expected["masks"] * np.nan}, expected)


@pytest.mark.multicore
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="requires Linux")
def test_onnxruntime_threads_stay_in_cpu_set(tiny_model):
    pytest.importorskip("onnxruntime")
    import_onnxruntime()
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, {min(allowed)})
    try:
        engine = OrtCpuEngine(tiny_model, "fp32", None)
        engine.compute_keys(create_probe_frames((32, 32)))
        threads = {os.getpid(), *map(int, set(os.listdir("/proc/self/task")) - before)}
        assert set().union(*map(os.sched_getaffinity, threads)) == {min(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("factor", [0, 0.5, 2])
def test_engine_with_incorrect_scores_is_rejected(factor):
    engine = TokenCut("objects", precision="fp32", device="cpu").engine

    def run_incorrectly(frames):
        outputs = engine.run(frames)
        return outputs | {"scores": factor * outputs["scores"]}

    with pytest.raises(TokenCutError, match=r"'scores' of .* differs"):
        engine.compare_with_reference(run_incorrectly, PROBE_HW, build="incorrect scores")
