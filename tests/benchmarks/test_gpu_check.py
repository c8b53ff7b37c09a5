"""A dry run of `make gpu-check`, so that a typo does not waste a run on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import scipy.sparse.linalg
from PIL import Image

from benchmarks import gpu_check, gpu_goals, gpu_pack, gpu_steps
from benchmarks.gpu_summary import format_summary
from tests.support.samples import ROOT, load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCut
from tokencut_rt.diagnostics import latency


def sum_file_sizes(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


def build_python_command(code):
    return [sys.executable, "-uc", code]


@pytest.mark.slow
def test_pack_holds_one_usable_backbone_within_64_mib(tmp_path, monkeypatch):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    checkout = sum_file_sizes(ROOT / name for name in tracked)
    carry = tmp_path / "carry"
    for preset in gpu_pack.PRESETS:
        gpu_pack.pack_inputs(carry, preset)
        assert checkout + sum_file_sizes(carry.rglob("*")) < 64 << 20
        (weights,) = carry.glob("*.safetensors")

    image = load_photo("coffee", (126, 168))
    settings = {"device": "cpu", "precision": "fp32", "size": "native"}
    expected = TokenCut("objects", **settings)(image)
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    actual = TokenCut("objects", backbone=weights, **settings)(image)
    assert actual.xyxy[0] == pytest.approx(expected.xyxy[0], abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in gpu_steps.STEPS if name != "YOLO"])
def test_each_step_measures_its_goals_on_emulated_gpu(
    name, emulated_gpu, emulated_cache, monkeypatch, tmp_path
):
    from tests.support import fake_cupy, fake_tensorrt

    def solve_eigsh(matrix, **options):
        return [*map(fake_cupy.cupy.asarray, scipy.sparse.linalg.eigsh(matrix.get(), **options))]

    fake_tensorrt.install_emulator(monkeypatch, "11")
    if module := {"peers": "timm", "video file": "av"}.get(name):
        pytest.importorskip(module)
    monkeypatch.setenv("TOKENCUT_CACHE", str(emulated_cache))
    monkeypatch.setitem(
        sys.modules, "cupyx.scipy.sparse.linalg", SimpleNamespace(eigsh=solve_eigsh)
    )
    monkeypatch.setattr(gpu_steps, "MAX_RUNS", 1)
    monkeypatch.setattr(gpu_steps, "VIDEO_FRAMES", 1)
    for size in ("FRAME_HW", "CAMERA_HW", "FULL_HD_HW", "VIDEO_HW"):
        monkeypatch.setattr(gpu_steps, size, (64, 224))
    monkeypatch.setattr(latency, "_GPU_IMAGES_IN_FLIGHT", 1)
    monkeypatch.setattr(latency, "_MIN_THROUGHPUT_SECONDS", 1e-9)
    (tmp_path / "images").mkdir()
    for width in (48, 64):
        Image.fromarray(load_photo("astronaut", (224, width))).save(
            tmp_path / f"images/{width}.png"
        )

    if preset := ({"peers": "default"} | dict.fromkeys(gpu_steps.DETECTOR_STEPS, "objects")).get(
        name
    ):
        weights = gpu_check.find_weights(preset)
    else:
        weights = str(save_tiny_vit(tmp_path))
    config = gpu_steps.StepConfig(weights, str(tmp_path / "images"), "tensorrt")
    figures = json.loads(json.dumps(dict(gpu_steps.STEPS[name](config))))

    assert figures
    if name in ("frame", "objects"):
        assert figures["captured"] is True
    if name in ("agreement", "objects"):
        assert figures["boxes as on the CPU"] == {"share": 1, "images": 2}
    goals = gpu_goals.evaluate_goals({name: figures}, "Emulated GPU")
    measured = {title for title, row in goals.items() if row["verdict"] != gpu_goals.NOT_MEASURED}
    assert measured == {goal.name for goal in gpu_goals.GOALS if goal.step == name}


@pytest.mark.slow
def test_yolo_step_compares_with_real_ultralytics(tmp_path):
    """In a subprocess, because importing Ultralytics patches OpenCV, Pillow and PyTorch."""
    if not (loaders := Path(sys.prefix, "loaders")).is_dir():
        pytest.skip(f"Ultralytics is not in {loaders}")
    script = """
import json
from benchmarks import gpu_steps as steps
steps.MAX_RUNS, steps.CAMERA_HW, steps.YOLO_DEVICE = 1, (64, 96), "cpu"
steps.StepConfig.open_gpu_cut = steps.StepConfig.open_cpu_cut
print(json.dumps(dict(steps.measure_yolo(steps.StepConfig("dinov2-small-reg", "", "auto")))))
"""
    environment = os.environ | {"PYTHONPATH": str(loaders), "YOLO_CONFIG_DIR": str(tmp_path)}
    output = subprocess.check_output(build_python_command(script), cwd=ROOT, env=environment)
    figures = json.loads(output.splitlines()[-1])
    assert "random" in figures["weights"]
    goals = gpu_goals.evaluate_goals({"YOLO": figures}, "CPU")
    assert goals["objects over YOLO26n-seg's predict"]["figure"] > 0


@pytest.mark.parametrize(
    ("gpu", "rate", "verdict"),
    [
        ("NVIDIA H100 80GB HBM3", 4100, "met"),
        ("NVIDIA H100 80GB HBM3", 3900, "missed"),
        ("Orin", 4100, "measured on another GPU"),
    ],
)
def test_goal_verdict_requires_h100_measurement(gpu, rate, verdict):
    goals = gpu_goals.evaluate_goals({"throughput": {"images/s": rate}}, gpu)
    assert goals.pop("images/s") == {"goal": 4000, "figure": rate, "verdict": verdict}
    assert {row["verdict"] for row in goals.values()} == {gpu_goals.NOT_MEASURED}


def test_report_keeps_figures_after_step_crash(tmp_path):
    report_path = tmp_path / "report.json"
    check = gpu_check.GpuCheck(report_path, seconds=60)
    check.run_step(
        "throughput",
        build_python_command(
            "import os, time\n"
            "print('figure: [\"images/s\", 5]')\n"
            f"while not os.path.exists({str(report_path)!r}): time.sleep(0.01)\n"
            "raise SystemExit('step crashed')"
        ),
    )
    report = json.loads(report_path.read_text())
    step = report["steps"]["throughput"]
    assert (step["status"], step["output"]) == ("failed", ["step crashed"])
    assert report["goals for an H100"]["images/s"]["figure"] == 5
    summary = format_summary(report)
    assert "| throughput | failed | images/s: 5 |" in summary
    assert "```\nstep crashed\n```" in summary
    assert not check.has_passed()


def test_hung_step_is_killed_at_timeout(tmp_path):
    check = gpu_check.GpuCheck(tmp_path / "report.json", seconds=1)
    check.run_step("hung", ["sh", "-c", "echo 'figure: [\"first\", 1]'; sleep 600 & sleep 600"])
    check.run_step("late", ["true"])
    assert (check.steps["hung"]["status"], check.steps["hung"]["figures"]) == (
        "stopped",
        {"first": 1},
    )
    assert "time limit was reached" in check.steps["late"]["reason"]


def test_missing_dependency_skips_step_without_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_steps, "find_spec", lambda module: module == "cupy")
    gpu_steps.main("frame", gpu_steps.StepConfig("dino-s16", "", "tensorrt"))
    check = gpu_check.GpuCheck(tmp_path / "report.json", seconds=60)
    check.run_step("frame, tensorrt", ["echo", capsys.readouterr().out])
    assert check.steps["frame, tensorrt"]["reason"] == "tensorrt is not installed"
    assert not check.has_passed()  # nothing has been measured yet
    check.run_step("frame, torch", ["echo", 'figure: ["captured", true]'])
    assert check.has_passed()


def test_find_weights_returns_name_of_cached_backbone(paper_cut):
    assert gpu_check.find_weights("default") == "dino-s16"


def test_configured_test_paths_exist():
    assert (ROOT / gpu_check.KERNEL_TESTS).exists()
    assert (ROOT / gpu_check.PIPELINE_TESTS).exists()


@pytest.mark.slow
def test_make_gpu_check_fails_cleanly_without_gpu_or_network(tmp_path):
    offline = {
        "CUDA_VISIBLE_DEVICES": "",
        "TOKENCUT_CACHE": str(tmp_path),
        "HF_HOME": str(tmp_path),
    }
    options = [
        "LIMIT=5",
        "WEIGHTS=dino-s16",
        f"PYTHON={sys.executable}",
        f"REPORT={tmp_path}/r.json",
    ]
    process = subprocess.run(
        ["make", "gpu-check", *options], cwd=ROOT, env=os.environ | offline, capture_output=True
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert process.returncode != 0
    assert b"FAILED" in process.stdout, process.stderr
    assert list(report["steps"])[-1] == "racecheck"
    assert {row["verdict"] for row in report["goals for an H100"].values()} == {"not measured"}


@pytest.mark.slow
def test_reference_outputs_need_no_openvino_or_format_libraries(tmp_path):
    pytest.importorskip("onnxruntime")
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["openvino", "pycocotools", "pillow_heif"]))
import benchmarks.gpu_check
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.validation import load_reference_outputs
print(len(load_reference_outputs(open_model({str(save_tiny_vit(tmp_path))!r}), (64, 64))["keys"]))
"""
    environment = os.environ | {"TOKENCUT_CACHE": str(tmp_path / "cache")}
    assert (
        subprocess.check_output(build_python_command(script), cwd=ROOT, env=environment).strip()
        == b"2"
    )
