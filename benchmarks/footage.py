"""The time of offline video segmentation relative to its backbone passes, and its peak memory."""

import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks.common import get_data_directory, save_results
from benchmarks.timing import run_python, time_interleaved
from tokencut_rt import TokenCut
from tokencut_rt.diagnostics.machine import get_peak_memory_mb
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.resolve import find_image_files


def list_camel_frames() -> list[Path]:
    return find_image_files(get_data_directory() / "davis/JPEGImages/480p/camel")


def measure_short_video() -> dict[str, float]:
    cut = TokenCut(device="cpu")
    frames = [to_frame(path).to_rgb((320, 576)) for path in list_camel_frames()[:20]]
    times = time_interleaved({
        "40 backbone passes": partial(cut.pipeline.compute_keys, frames * 2),
        "video": lambda: list(cut.video(frames)),
        "video, one graph": lambda: list(cut.video(frames, window=20)),
    }, rounds=2, runs=1)  # fmt: skip
    return {name: round(value / times["40 backbone passes"], 2) for name, value in times.items()}


def measure_long_video(frame_count: int, window: int) -> str:
    """Run this in a new process, because it reports the process's peak memory."""
    paths = islice(cycle(list_camel_frames() + list_camel_frames()[::-1]), frame_count)
    timings = [found.timings for found in TokenCut(device="cpu").video(paths, window=window)]
    solve_ms = sum(stages["graph"] + stages["eigenvector"] for stages in timings)
    ratio = solve_ms / sum(stages["backbone"] for stages in timings)
    return f"graph and solve {ratio:.2f}x the backbone, peak {get_peak_memory_mb()} MB"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure_long_video(*map(int, sys.argv[1:])))
    else:
        save_results("20 frames, times their backbone passes", measure_short_video())
        save_results("long videos", {
            f"{frame_count} frames, window {window}":
                run_python("-m", "benchmarks.footage", frame_count, window).strip()
            for frame_count, window in ((90, 90), (90, 10), (900, 10))
        })  # fmt: skip
