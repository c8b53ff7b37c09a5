"""The CPU latency of one frame against the baselines, and of a whole `tokencut detect` process."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.baselines import OnnxRuntimeTokenCut, ReferenceTokenCut
from benchmarks.common import SMALL_BEST_SETTINGS, create_cpu_cut, load_sample_image, run_sections
from benchmarks.timing import run_python, time_interleaved

_PEAK_MEMORY_SCRIPT = """
import numpy as np
from benchmarks.common import load_sample_image
from tokencut_rt import TokenCut
from tokencut_rt.diagnostics.machine import get_peak_memory_mb
image, sizes = load_sample_image((640, 640)), np.random.default_rng(0).integers(100, 641, (1000, 2))
with TokenCut(device="cpu") as cut:
    sum(map(len, cut.map(image[:height, :width] for height, width in sizes)))
print(get_peak_memory_mb())
"""


def compare_with_reference(
    runners: dict[str, Callable[..., object]], frame: np.ndarray
) -> dict[str, object]:
    """Time `runners` on `frame`, with the median and the range of five speedups over the reference."""
    runners = {"recipe": ReferenceTokenCut(), **runners}
    calls = {name: partial(run, frame) for name, run in runners.items()}
    trials = [time_interleaved(calls, rounds=2) for _ in range(5)]
    results = {}
    for name, run in runners.items():
        ratios = sorted(round(times["recipe"] / times[name], 1) for times in trials)
        results[name] = {
            "engine": str(getattr(run, "engine", "")),
            "milliseconds": round(float(np.median([times[name] for times in trials])), 1),
            "times the recipe": ratios[2],
            "range": [ratios[0], ratios[-1]],
        }
    return results


def measure_exact_cut() -> dict[str, object]:
    cuts = {
        precision: create_cpu_cut(precision=precision) for precision in ("fp32", "auto", "int8")
    }
    cuts["int8, OpenVINO"] = create_cpu_cut(engine="openvino", precision="int8")
    cuts["int8, OpenVINO"].warmup((480, 480))
    timings = [cuts["auto"](load_sample_image()).timings for _ in range(30)]
    overhead = np.median([1 - stages["backbone"] / stages["total"] for stages in timings])
    runners = {"plain port": OnnxRuntimeTokenCut(cuts["fp32"].model), **cuts}
    results = compare_with_reference(runners, load_sample_image())
    return results | {"auto, share outside the backbone": round(float(overhead), 3)}


def measure_camera_frame() -> dict[str, object]:
    cuts = {name: create_cpu_cut(preset=name) for name in ("default", "fast", "best", "objects")}
    cuts["best, 168"] = create_cpu_cut(**SMALL_BEST_SETTINGS)
    return compare_with_reference(cuts, load_sample_image((480, 640)))


def measure_whole_process() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(load_sample_image()).save(path := Path(directory, "photo.jpg"))
        times = time_interleaved({
            "tokencut detect": partial(run_python, "-m", "tokencut_rt", "detect", path),
            "import torch, timm": partial(run_python, "-c", "import torch, timm"),
        }, rounds=2, runs=2)  # fmt: skip
    peak_mb = float(run_python("-c", _PEAK_MEMORY_SCRIPT))
    return {"milliseconds": times, "peak MB over 1,000 sizes": peak_mb}


if __name__ == "__main__":
    sections = {"exact cut": measure_exact_cut, "camera frame": measure_camera_frame}
    run_sections("frame", sections | {"whole process": measure_whole_process})
