"""A `gpu-check` report as Markdown, short enough to paste into a bug report."""

from collections.abc import Iterator
from importlib import metadata

from benchmarks.gpu_goals import JsonObject
from tokencut_rt import __version__
from tokencut_rt.diagnostics.latency import END_TO_END

_LIBRARY_PREFIXES = "cupy", "tensorrt", "onnxruntime", "numba", "numpy"
_ERROR_LINE_COUNT = 5


def format_summary(report: JsonObject) -> str:
    """Return the machine, the libraries, each step's figures, the goals and the last lines of errors."""
    machine, steps = report["machine"], report["steps"]
    lines = [
        f"### tokencut-rt {__version__}: gpu-check",
        "",
        f"- GPU: {', '.join(machine['gpus']) or 'none'}",
        f"- Host: {machine['cpu']}, {machine['cores']} cores, {machine['system']}",
        f"- Python: {machine['python']}",
        *([f"- Jetson: {', '.join(machine['jetson'].values())}"] if machine["jetson"] else []),
        f"- Libraries: {', '.join(_list_libraries())}",
        "",
        "| Step | Status | Figures (times are medians) |",
        "|---|---|---|",
    ]
    for name, step in steps.items():
        details = step.get("reason") or "; ".join(_format_figures(step.get("figures", {})))
        lines.append(f"| {name} | {step['status']} | {details} |")
    lines += ["", "| Goal on an H100 | Goal | Here | |", "|---|---|---|---|"]
    for name, row in report["goals for an H100"].items():
        figure = "" if row["figure"] is None else f"{row['figure']:.4g}"
        lines.append(f"| {name} | {row['goal']} | {figure} | {row['verdict']} |")
    for name, step in steps.items():
        if step["status"] in ("failed", "stopped"):
            lines += ["", f"{name}:", "```", *step["output"][-_ERROR_LINE_COUNT:], "```"]
    return "\n".join([*lines, ""])


def _list_libraries() -> list[str]:
    versions = {d.name: d.version for d in metadata.distributions()}
    names = (n for n in versions if n == "torch" or n.startswith(_LIBRARY_PREFIXES))
    return [f"{name} {versions[name]}" for name in sorted(names)]


def _format_figures(figures: JsonObject) -> Iterator[str]:
    """Yield "name: value" for each figure that has one main value."""
    for name, value in figures.items():
        if isinstance(value, dict):
            value = value.get(END_TO_END, value)
            keys = "p50", "images_per_second", "share"
            value = next((value[key] for key in keys if key in value), None)
        if isinstance(value, str | int | float):
            yield f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}"
