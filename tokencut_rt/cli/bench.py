"""`tokencut bench`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_table, track_progress
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.diagnostics import latency
from tokencut_rt.diagnostics import report as reports
from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.samples import ImageSampler
from tokencut_rt.io.sinks.outputs import OutputFile
from tokencut_rt.runtime.engines.validation import create_probe_frame
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import check_pixel_limit


@with_settings
def run_bench(
    settings: options.Values,
    source: Annotated[
        str | None, typer.Argument(help="Images or a ROS bag. Defaults to a synthetic image.")
    ] = None,
    frame: Annotated[str, typer.Option(help="The timed frame's WIDTHxHEIGHT.")] = "480x480",
    runs: Annotated[int, typer.Option(min=1, help="The number of timed runs.")] = 100,
    as_json: options.Json = False,
    out: Annotated[Path | None, typer.Option(help="The output JSON file.", dir_okay=False)] = None,
    plot: Annotated[Path | None, typer.Option(help="The output plot file.", dir_okay=False)] = None,
    compare: Annotated[Path | None, typer.Option(help="Exit 1 if slower than this report.")] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The slowdown that --compare allows, as a fraction.")
    ] = 0.1,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure each stage's latency on one frame, and the throughput on images of mixed sizes."""
    size_hw = options.parse_size(frame, "--frame")
    check_pixel_limit(*size_hw)
    baseline = reports.read_report(compare) if compare else None
    if plot:
        reports.check_plot_format(plot)
    report_file = OutputFile(out, "bench", overwrite) if out else None
    plot_file = OutputFile(plot, "bench", overwrite) if plot else None

    with TokenCut(**settings) as cut:
        if baseline:
            reports.check_comparable(baseline, reports.describe_workload(cut, size_hw))
        image_count = latency.get_mixed_image_count(cut, runs)
        images, failure_count = _read_images(cut, source, topic, image_count)
        pixels = Frame(images[0]).to_rgb(size_hw)
        mixed = images if len(images) > 1 else latency.make_mixed_size_images(pixels, image_count)
        report = reports.run_benchmark(cut, pixels, mixed, runs)

    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)
    regressions = reports.find_regressions(baseline, report, tolerance) if baseline else []
    if regressions and compare and out and out.exists() and out.samefile(compare):
        report_file = None  # keep the baseline, against which the next run must also fail
    if report_file:
        report_file.write_text(json.dumps(report, indent=2) + "\n")
    if plot_file:
        with plot_file.write_atomically() as temporary_path:
            reports.plot_report(report, temporary_path)
    if regressions:
        raise TokenCutError(f"slower than {compare}: {'; '.join(regressions)}")
    raise typer.Exit(1 if failure_count else 0)


def _read_images(
    cut: TokenCut, source: str | None, topic: str | None, max_count: int
) -> tuple[list[np.ndarray], int]:
    """Return up to `max_count` images at the backbone's input size, and the count of unreadable ones."""
    if source is None:
        return [create_probe_frame()[0]], 0
    size, pixel_range = cut.settings.size, cut.settings.pixel_range
    patch = cut.model.architecture.patch
    sampler = ImageSampler(source, topic, max_count, size, patch, track_progress, pixel_range)
    if not (images := list(sampler)):
        raise TokenCutError(f"{source} has no readable image to benchmark")
    return images, sampler.failure_count


def _print_report(report: reports.Report) -> None:
    stages = report["milliseconds"]
    print(reports.format_title(report))
    rows = (
        [stage, *(f"{value:.2f}" for value in percentiles.values())]
        for stage, percentiles in stages.items()
    )
    print_table(["milliseconds", "p50", "p95", "p99"], rows)
    speedup = report["paper_milliseconds"] / stages[latency.END_TO_END]["p50"]
    print(f"{speedup:.1f}x the speed of the paper's 0.32 s, measured on other hardware")
    print(f"throughput: {report['images_per_second']:.1f} images/s")
    mixed = report["mixed"]
    print(
        f"mixed sizes: {mixed['images_per_second']:.1f} images/s, and "
        f"{mixed['first_pass_images_per_second']:.1f} on the first pass "
        f"({mixed['images']} images of {mixed['sizes']} sizes, decoded beforehand)"
    )
    for label, key in (("peak memory", "peak_memory_mb"), ("GPU buffers", "gpu_buffers_mb")):
        if report[key]:
            print(f"{label}: {report[key]} MB")
    if power := report["power"]:
        print(f"power: {power['watts']} W, {power['joules_per_frame']} J/frame ({power['of']})")
