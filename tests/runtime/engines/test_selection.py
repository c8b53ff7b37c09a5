"""`auto` times the real engines on a tiny ViT. The tests then substitute each engine's duration."""

import json

import pytest

from tests.support import fake_tensorrt
from tests.support.samples import call_cli, load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCut, TokenCutError, export_model
from tokencut_rt.runtime.engines import openvino_core, ranking
from tokencut_rt.runtime.engines.onnxruntime import OrtCpuEngine
from tokencut_rt.runtime.engines.search_cache import BUDGET_VARIABLE

pytest.importorskip("onnxruntime")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(BUDGET_VARIABLE)
    monkeypatch.setattr(ranking, "_MAX_TIMED_RUNS", 2)
    monkeypatch.setattr(ranking, "perf_counter", lambda: 0.0)  # no budget runs out
    return {"backbone": save_tiny_vit(tmp_path), "device": "cpu", "precision": "fp32", "size": 64}


@pytest.fixture
def durations(monkeypatch):
    """Each engine's milliseconds, and under "timed" the engines that have been timed."""
    table = {"openvino": 10.0, "onnxruntime": 5.0, "torch": 1.0, "timed": []}

    def time_engine(race, engine, real_time_engine=ranking.EngineRace._time_engine):
        real_time_engine(race, engine)
        table["timed"].append(str(engine))
        return table.get(engine.name, 100.0)

    monkeypatch.setattr(ranking.EngineRace, "_time_engine", time_engine)
    return table


def test_fastest_engine_is_chosen_once_for_each_size_class(settings, durations):
    engine = TokenCut(**settings).engine
    assert engine.name == "onnxruntime"
    assert engine.candidate_timings == {"onnxruntime fp32": 5, "openvino fp32": 10}
    durations.update(onnxruntime=50.0, timed=[])
    assert TokenCut(**settings).engine.name == "onnxruntime"
    assert not durations["timed"]
    assert TokenCut(**settings | {"size": 192}).engine.name == "openvino"


def test_difference_within_noise_keeps_the_earlier_engine(settings, durations):
    durations["onnxruntime"] = 9.5
    assert [TokenCut(**settings).engine.name for _ in range(2)] == ["openvino"] * 2


def test_engine_that_fails_validation_is_not_timed(settings, durations, monkeypatch):
    def reject_outputs(engine, size_hw):
        raise TokenCutError("incorrect outputs")

    monkeypatch.setattr(OrtCpuEngine, "validate_outputs", reject_outputs)
    assert TokenCut(**settings).engine.name == "openvino"
    assert durations["timed"] == ["openvino fp32 on cpu"]


def test_only_the_precisions_of_the_preset_are_timed(settings, durations, monkeypatch):
    monkeypatch.setattr(openvino_core, "list_native_precisions", lambda: ["fp32", "bf16"])
    del settings["precision"]
    TokenCut("paper", **settings)
    assert durations["timed"] == ["openvino fp32 on cpu", "onnxruntime fp32 on cpu"]


def test_no_further_engine_is_opened_after_half_the_budget(settings, durations, monkeypatch):
    monkeypatch.setattr(ranking, "perf_counter", lambda: 6.0 * len(durations["timed"]))
    assert list(TokenCut(**settings).engine.candidate_timings) == ["openvino fp32"]


@pytest.mark.slow
def test_export_searches_further_and_later_runs_follow_it(settings, durations, tmp_path):
    pytest.importorskip("timm")
    assert TokenCut(**settings).engine.name == "onnxruntime"
    export_model(out=tmp_path / "exported", **settings)
    assert TokenCut(**settings).engine.name == "torch"


def test_invalid_budget_is_rejected(settings, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "soon")
    with pytest.raises(TokenCutError, match=f"{BUDGET_VARIABLE} must be .* got 'soon'"):
        TokenCut(**settings)


def test_doctor_shows_the_timings(settings, durations):
    TokenCut(**settings)
    options = [f"--{name}={value}" for name, value in settings.items()]
    rows = json.loads(call_cli("doctor", "--json", *options).stdout)
    assert "onnxruntime fp32: 5 ms, openvino fp32: 10 ms" in [
        v for row in rows for v in row.values()
    ]


@pytest.mark.slow
def test_turing_gpu_with_tensorrt_rtx_ends_on_the_cupy_engine(
    emulated_gpu, emulated_cache, monkeypatch
):
    monkeypatch.setenv("TOKENCUT_CACHE", str(emulated_cache))
    fake_tensorrt.install_emulator(monkeypatch, "rtx")
    emulated_gpu.compute_capability, emulated_gpu.shared_memory_bytes = 75, 64 << 10
    image, common = load_photo("coffee", (48, 64)), {"size": 64, "min_confidence": 0}
    cut = TokenCut(**common)
    assert str(cut.engine) == "cupy fp16 on cuda:0"
    expected = TokenCut(device="cpu", precision="fp32", **common)(image)
    assert cut(image).xyxy.tolist() == expected.xyxy.tolist()
