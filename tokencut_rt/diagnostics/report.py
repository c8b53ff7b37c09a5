"""The report of `tokencut bench`: creating, reading, comparing and plotting it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.diagnostics import latency
from tokencut_rt.diagnostics.jetson import describe_jetson
from tokencut_rt.diagnostics.machine import describe_machine, get_peak_memory_mb
from tokencut_rt.diagnostics.power import find_power_meter, measure_power
from tokencut_rt.errors import SettingsError, import_optional
from tokencut_rt.evaluation.paper import PAPER_LATENCY_MS
from tokencut_rt.models.format_version import check_format_version

FORMAT_VERSION = 1  # a report from 0.1.0 lacks "objects" and "mixed"
Report = dict[str, Any]


def run_benchmark(cut: TokenCut, frame: np.ndarray, mixed: list[np.ndarray], runs: int) -> Report:
    """Time `runs` calls on `frame`, batches of its copies, and the `mixed` images of many sizes."""
    engine = cut.engine
    cut.warmup((frame.shape[1], frame.shape[0]), batches=False)
    milliseconds = latency.time_stages(cut, frame, runs)
    detections = cut(frame)
    gpu_buffers_mb = round(engine.gpu.pool.total_bytes() / 1e6) if engine.gpu else None
    meter = find_power_meter(engine.gpu)
    power = measure_power(meter, lambda: cut(frame)) if meter else None
    images_per_second = latency.measure_batch_throughput(cut, frame, runs)
    peak_mb = get_peak_memory_mb()
    return {
        "format": FORMAT_VERSION,
        "machine": describe_machine(),
        "engine": engine.name,
        "engine_version": engine.version,
        "precision": engine.precision,
        "device": engine.device,
        **describe_workload(cut, (frame.shape[0], frame.shape[1])),
        "objects": len(detections),
        "runs": runs,
        "milliseconds": milliseconds,
        "images_per_second": images_per_second,
        "mixed": latency.measure_mixed_throughput(cut, mixed),
        "peak_memory_mb": peak_mb,
        "gpu_buffers_mb": gpu_buffers_mb,
        "jetson": describe_jetson(),
        "power": power,
        "paper_milliseconds": PAPER_LATENCY_MS,
    }


def read_report(path: Path) -> Report:
    """Read a report, and validate the fields that `find_regressions` uses."""
    try:
        report = json.loads(path.expanduser().read_bytes())
        check_format_version(path, report["format"], FORMAT_VERSION)
        find_regressions(report, report, 0)  # raises if a field is missing
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise SettingsError(f"{path} is not a report from `tokencut bench`: {error!r}") from error
    return report


def describe_workload(cut: TokenCut, size_hw: tuple[int, int]) -> Report:
    """Return the fields that two reports must have in common, for frames of `size_hw`."""
    geometry = cut(np.zeros((*size_hw, 3), np.uint8)).geometry
    return {
        "backbone": Path(cut.model.name).name,
        "frame_wh": list(size_hw[::-1]),
        "input_wh": list(geometry.input_hw[::-1]),
    }


def check_comparable(old: Report, new: Report) -> None:
    """Raise unless two reports, or results of `describe_workload`, have the same workload."""
    for key in ("backbone", "frame_wh", "input_wh"):
        if old[key] != new[key]:
            raise SettingsError(
                f"the reports cannot be compared: {key} changed from {old[key]} to {new[key]}"
            )


def find_regressions(old: Report, new: Report, tolerance: float) -> list[str]:
    """Describe each time that is longer in `new` than in `old` by more than the fraction `tolerance`."""
    check_comparable(old, new)
    old_ms, new_ms = (report["milliseconds"][latency.END_TO_END]["p50"] for report in (old, new))
    ratios = {
        "median latency": new_ms / old_ms,
        "time per image of a batch": old["images_per_second"] / new["images_per_second"],
    }
    if "mixed" in old and all(old["mixed"][k] == new["mixed"][k] for k in ("images", "sizes")):
        old_rate, new_rate = (report["mixed"]["images_per_second"] for report in (old, new))
        ratios["time per image of mixed sizes"] = old_rate / new_rate
    return [
        f"{name} rose by {ratio - 1:.0%}" for name, ratio in ratios.items() if ratio > 1 + tolerance
    ]


def format_title(report: Report) -> str:
    width, height = report["frame_wh"]
    return f"{width} x {height}, {report['engine']} {report['precision']} on {report['device']}"


def check_plot_format(path: Path) -> None:
    """Raise unless Matplotlib is installed and supports the suffix of `path`."""
    canvas = import_optional("matplotlib.backend_bases", "plot").FigureCanvasBase
    formats = canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise SettingsError(f"--plot must end in one of {', '.join(formats)}, not {path}")


def plot_report(report: Report, path: Path) -> None:
    """Save a bar chart of each stage's percentiles to `path`, with a line at the paper's latency."""
    figure_module = import_optional("matplotlib.figure", "plot")
    figure = figure_module.Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    stages = report["milliseconds"]
    for offset, rank in enumerate(("p50", "p95", "p99")):
        rows = np.arange(len(stages)) + (offset - 1) * 0.27
        axes.barh(rows, [stage[rank] for stage in stages.values()], 0.27, label=rank, log=True)
    axes.axvline(PAPER_LATENCY_MS, color="black", linestyle="--", label="the paper")
    axes.set_yticks(range(len(stages)), stages)
    axes.invert_yaxis()
    axes.set(xlabel="milliseconds", title=format_title(report))
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=130)
