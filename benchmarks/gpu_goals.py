"""The GPU pipeline's performance goals on an H100, and their keys in a `gpu-check` report."""

from typing import Any, NamedTuple

from tokencut_rt.diagnostics.latency import END_TO_END

NOT_MEASURED = "not measured"
JsonObject = dict[str, Any]


class Goal(NamedTuple):
    name: str
    step: str
    path: tuple[str, ...]  # the keys that lead to the value in the step's figures
    bound: float
    is_lower_bound: bool = False


GOALS = [
    Goal("frame in, box out, p50, ms", "frame", ("milliseconds", END_TO_END, "p50"), 1.0),
    Goal("frame in, box out, p99, ms", "frame", ("milliseconds", END_TO_END, "p99"), 1.3),
    Goal("keys to box, ms", "frame", ("keys to box, ms",), 0.25),
    Goal("GPU memory, MB", "frame", ("GPU memory, MB",), 300),
    Goal("images/s", "throughput", ("images/s",), 4000, True),
    Goal("images/s on mixed sizes", "throughput", ("mixed sizes", "images_per_second"), 2000, True),
    Goal("share of boxes as on the CPU", "agreement", ("boxes as on the CPU", "share"), 0.99, True),
    Goal("three objects, ms", "modes", ("three objects, ms", "p50"), 1.6),
    Goal("CRF, ms", "modes", ("with the CRF, ms", "refine", "p50"), 2),
    Goal("20 video frames, ms", "modes", ("a video window, given the flow, ms", "p50"), 100),
    Goal("objects at 640 x 480, ms", "objects", ("milliseconds", END_TO_END, "p50"), 2),
    Goal("objects over YOLO26n-seg's predict", "YOLO", ("ratio to YOLO26n-seg",), 0.5),
    Goal("tracking, ms", "features", ("tracking, ms", "p50"), 3),
    Goal("following, ms", "features", ("following, ms", "p50"), 3),
]


def evaluate_goals(figures_by_step: dict[str, JsonObject], gpu_name: str) -> dict[str, JsonObject]:
    """Return each goal with its measurement. The verdict is "met" or "missed" only on an H100."""
    rows = {}
    for goal in GOALS:
        figure = figures_by_step.get(goal.step)
        for key in goal.path:
            figure = figure.get(key) if figure else None
        if figure is None:
            verdict = NOT_MEASURED
        elif "H100" not in gpu_name:
            verdict = "measured on another GPU"
        else:
            met = figure >= goal.bound if goal.is_lower_bound else figure <= goal.bound
            verdict = "met" if met else "missed"
        rows[goal.name] = {"goal": goal.bound, "figure": figure, "verdict": verdict}
    return rows
