import json

import pytest
from PIL import Image

from tests.support.samples import call_cli, load_photo
from tokencut_rt.diagnostics import latency


@pytest.fixture(autouse=True)
def short_throughput_run(monkeypatch):
    monkeypatch.setattr(latency, "_MIN_THROUGHPUT_SECONDS", 1e-9)


def run_bench(*arguments):
    options = "--frame", "64x64", "--size", 64, "--runs", 8, "--device", "cpu"
    return call_cli("bench", *options, *arguments)


def test_bench_reports_stage_latencies_and_mixed_size_throughput(tmp_path):
    process = run_bench("--out", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    stages = report["milliseconds"]
    assert (
        stages["end to end"]["p99"] >= stages["end to end"]["p50"] > stages["backbone"]["p50"] > 0
    )
    assert report["mixed"]["sizes"] > 1
    for word in ("0.32 s", "p95", "eigenvector", "throughput", "mixed sizes", "peak memory"):
        assert word in process.stdout


def test_bench_skips_unreadable_file_in_directory(tmp_path):
    for height in (32, 48, 64):
        Image.fromarray(load_photo("coffee", (height, 64))).save(tmp_path / f"{height}.png")
    (tmp_path / "0.png").write_text("not an image")
    process = run_bench(tmp_path, "--json")
    mixed = json.loads(process.stdout)["mixed"]
    assert (mixed["images"], mixed["sizes"], process.returncode) == (3, 3, 1)
    assert "0.png" in process.stderr


def test_bench_writes_plot_and_rejects_unknown_format(tmp_path):
    pytest.importorskip("matplotlib")
    assert run_bench("--plot", tmp_path / "plot.xyz").returncode == 2
    assert run_bench("--plot", tmp_path / "plot.png").returncode == 0
    assert Image.open(tmp_path / "plot.png").width > 500


def test_bench_does_not_overwrite_user_file(tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    process = run_bench("--out", tmp_path / "notes.json")
    assert (process.returncode, process.stdout) == (2, "")
    assert (tmp_path / "notes.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "exit_code", "message"),
    [
        ({}, 0, ""),
        ({"milliseconds": {"end to end": {"p50": 1e-6}}}, 1, "median latency rose"),
        ({"mixed": {"images": 4, "sizes": 4, "images_per_second": 1e9}}, 1, "mixed sizes rose"),
        ({"mixed": {"images": 9, "sizes": 4, "images_per_second": 1e9}}, 0, ""),
        ({"frame_wh": [9, 9]}, 2, "cannot be compared"),
        ({"backbone": "dino-b16"}, 2, "backbone changed"),
        ({"input_wh": [48, 48]}, 2, "input_wh changed"),
        ({"milliseconds": {}}, 2, "not a report"),
    ],
)
def test_bench_compares_with_baseline_report(tmp_path, change, exit_code, message):
    slow_baseline = {
        "format": 1,
        "frame_wh": [64, 64],
        "input_wh": [64, 64],
        "backbone": "dino-s16",
        "milliseconds": {"end to end": {"p50": 1e6}},
        "images_per_second": 1e-6,
    }
    (path := tmp_path / "old.json").write_text(json.dumps(slow_baseline | change))
    process = run_bench("--compare", path, "--out", path, "--overwrite")
    assert process.returncode == exit_code
    assert message in process.stderr
    assert ("throughput" in process.stdout) == (exit_code != 2)
    is_baseline_kept = json.loads(path.read_text()) == slow_baseline | change
    assert is_baseline_kept == (exit_code != 0)
