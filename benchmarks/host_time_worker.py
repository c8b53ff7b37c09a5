"""One side of `benchmarks.host_time`: it times workloads with the engine's outputs replayed.

It runs as a script under either version of the package, so it uses only the documented API. For each
workload name on standard input, it prints a JSON line with the timings and the object count.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from tokencut_rt import Detections, TokenCut

_SECONDS_PER_ROUND = 0.15
_PERSON_POINT = 160, 260
_FINGERPRINT_STRIDE = 37  # pixels; sampling keeps the lookup's cost out of the timings

Workload = Callable[[], Iterable[Detections]]

_recorded_outputs: dict[object, dict[str, np.ndarray]] = {}


@cache
def open_replaying_cut(preset: str, **settings: int) -> TokenCut:
    """Open a `TokenCut` whose engine computes each distinct input once, and then replays it."""
    cut = TokenCut(preset, precision="fp32", device="cpu", **settings)
    run_engine = cut.engine.run

    def replay_outputs(frames: np.ndarray) -> dict[str, np.ndarray]:
        key = frames.shape, frames[:, ::_FINGERPRINT_STRIDE, ::_FINGERPRINT_STRIDE].tobytes()
        if key not in _recorded_outputs:
            _recorded_outputs[key] = {name: a.copy() for name, a in run_engine(frames).items()}
        return dict(_recorded_outputs[key])

    cut.engine.run = replay_outputs
    return cut


def create_workloads(scenes: dict[str, np.ndarray]) -> dict[str, tuple[Workload, str]]:
    """Return each workload, with the attribute of its results that the caller reads."""

    def bind_image(name: str, **settings: int) -> Workload:
        return lambda: [open_replaying_cut("objects", **settings)(scenes[name])]

    def bind_video(preset: str = "objects", point_count: int = 0) -> Workload:
        prompts = {"point": scenes["points"][:point_count]} if point_count else {}
        return lambda: open_replaying_cut(preset).video(list(scenes["clip"]), **prompts)

    def follow_person() -> Iterable[Detections]:
        return open_replaying_cut("objects").video(list(scenes["person_clip"]), point=_PERSON_POINT)

    def detect_with_depth() -> list[Detections]:
        depth = {"depth": scenes["depth"], "intrinsics": scenes["intrinsics"]}
        found = open_replaying_cut("objects")(scenes["blocks"], **depth)
        return [found] if found.placement.grasp else []

    return {
        "boxes": (bind_image("coins"), "xyxy"),
        "labels": (bind_image("coins"), "labels"),
        "labels_1080p": (bind_image("coins_1080p"), "labels"),
        "tracking": (bind_video(), "ids"),
        "following": (bind_video(point_count=1), "mask"),
        "following_large": (follow_person, "mask"),
        "following_10": (bind_video(point_count=10), "mask"),
        "depth": (detect_with_depth, "placement"),
        "best_video": (bind_video("best"), "mask"),
        "labels_8": (bind_image("crowd", max_objects=8), "labels"),
        "labels_80": (bind_image("crowd", max_objects=80), "labels"),
    }


def time_workload(workload: Workload, attribute: str) -> dict[str, object]:
    """Run `workload` once untimed, then for a round. Return its milliseconds per frame."""

    def count_objects() -> list[int]:
        return [len(found) for found in workload() if getattr(found, attribute) is not None]

    counts, samples = count_objects(), []
    deadline = time.perf_counter() + _SECONDS_PER_ROUND
    while (start := time.perf_counter()) < deadline:
        count_objects()
        samples.append((time.perf_counter() - start) * 1e3 / len(counts))
    return {"milliseconds": samples, "objects": max(counts)}


if __name__ == "__main__":
    workloads = create_workloads(dict(np.load(sys.argv[1])))
    for line in sys.stdin:
        print(json.dumps(time_workload(*workloads[line.strip()])), flush=True)
