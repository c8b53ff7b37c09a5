"""The CPU time that the detector's head, prompts, tracking and depth add to a 640 x 480 frame."""

import sys
from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.common import create_cpu_cut, get_data_directory, load_sample_image, save_results
from benchmarks.timing import run_python, time_interleaved
from tokencut_rt.diagnostics.machine import get_peak_memory_mb
from tokencut_rt.io.decoding.depth_files import read_depth
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.intrinsics import read_intrinsics

FRAME_HW = 480, 640


def measure_crowded_frame(precision: str) -> dict[str, float]:
    """Time a frame of 24 coins, including access to their masks."""
    cut = create_cpu_cut(preset="objects", precision=precision)
    backbone = create_cpu_cut(backbone=cut.settings.backbone, prior=None, precision=precision)
    frame = load_sample_image(FRAME_HW, "coins")
    found, session = cut(frame), cut.follower()
    left, top, right, bottom = found.xyxy[0]
    point = (left + right) // 2, (top + bottom) // 2
    session(frame, point=point)
    shifted_frames = cycle([np.roll(frame, shift, axis=1) for shift in (3, 6, 3, 0)])
    resized = load_sample_image(found.geometry.input_hw, "coins")
    times = time_interleaved({
        "backbone": partial(backbone.pipeline.compute_keys, [resized]),
        "frame": lambda: cut(frame).labels,
        "prompt": lambda: cut(frame, point=point).labels,
        "following": lambda: session(next(shifted_frames)).labels,
    }, rounds=7)  # fmt: skip
    return {
        "objects": len(found),
        "milliseconds": times["frame"],
        "times the backbone": round(times["frame"] / times["backbone"], 2),
        "a further prompt, as a share": round(times["prompt"] / times["frame"], 3),
        "following, times a frame": round(times["following"] / times["frame"], 2),
    } | measure_depth_overhead(precision)


def measure_depth_overhead(precision: str) -> dict[str, float]:
    """Return the median slowdown from depth and from grasps, on every 11th tabletop frame."""
    cut = create_cpu_cut(preset="objects", precision=precision)
    directory = get_data_directory() / "tabletop"
    intrinsics, ratios = read_intrinsics(str(directory / "intrinsics.json")), []

    def compute_grasps(rgb: np.ndarray, depth: np.ndarray) -> object:
        return cut(rgb, depth=depth, intrinsics=intrinsics).placement.grasp

    for path in sorted(directory.glob("rgb/*"))[::11]:
        rgb = to_frame(path).to_rgb()
        depth = read_depth(next(directory.glob(f"depth/{path.stem}.*")))
        times = time_interleaved({
            "plain": partial(cut, rgb),
            "depth": partial(cut, rgb, depth=depth, intrinsics=intrinsics),
            "grasps": partial(compute_grasps, rgb, depth),
        }, rounds=2, runs=2)  # fmt: skip
        ratios.append([times["depth"] / times["plain"], times["grasps"] / times["plain"]])
    depth_ratio, grasp_ratio = np.median(ratios, 0).round(2).tolist()
    return {"depth, times a frame": depth_ratio, "with every grasp": grasp_ratio}


def print_peak_memory() -> None:
    cut = create_cpu_cut(preset="objects")
    for _ in range(20):
        cut(load_sample_image(FRAME_HW, "coins")).masks.any()
    print(get_peak_memory_mb())


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        print_peak_memory()
    else:
        results = {precision: measure_crowded_frame(precision) for precision in ("int8", "bf16")}
        peak_mb = float(run_python("-m", "benchmarks.detector", "memory"))
        save_results("detector", results | {"peak MB": peak_mb})
