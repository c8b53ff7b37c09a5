"""The frame rate, result latency and memory use of live streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import psutil

from benchmarks.common import create_cpu_cut, get_data_directory, load_sample_image, run_sections
from benchmarks.footage import list_camel_frames
from tokencut_rt import TokenCut
from tokencut_rt.evaluation.video_datasets import VideoSequence, open_video_dataset
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

DAVIS_FPS = 24


@contextmanager
def create_temporary_video(frames: Iterable[np.ndarray], fps: float) -> Iterator[Path]:
    """Yield a temporary H.264 file of `frames`, which a stream plays in real time at `fps`."""
    with TemporaryDirectory() as directory:
        with VideoWriter(path := Path(directory, "clip.mp4")) as writer:
            for index, frame in enumerate(frames):
                writer.write(frame, index / fps)
        yield path


def load_camera_frames(count: int) -> list[np.ndarray]:
    frames = [to_frame(path).to_rgb((480, 640)) for path in list_camel_frames()[:30]]
    return list(islice(cycle(frames + frames[::-1]), count))


def compute_p99_ms(seconds: list[float]) -> float:
    return round(1e3 * float(np.percentile(seconds, 99)), 1)


def measure_relative_rate(cut: TokenCut, frames: list[np.ndarray]) -> float:
    """Return a stream's frame rate as a fraction of the rate of direct calls.

    The two alternate on each frame, because they differ by less than the machine's speed drifts.
    """
    stream, ratios = cut.stream(frames), []
    for frame in frames:
        start = perf_counter()
        cut(frame)
        middle = perf_counter()
        next(stream)
        ratios.append((middle - start) / (perf_counter() - middle))
    return float(np.median(ratios))


def measure_plain_stream() -> dict[str, float]:
    cut = create_cpu_cut(preset="fast")
    with create_temporary_video(load_camera_frames(600), 100) as path:
        ages, totals = zip(*((f.age, f.timings["total"]) for f in cut.stream(path)), strict=True)
    return {
        "share of the bare rate": round(measure_relative_rate(cut, load_camera_frames(300)), 3),
        "100 fps: p99 age, ms": compute_p99_ms(ages),
        "100 fps: two inferences and a frame, ms": round(2 * float(np.median(totals)) + 10, 1),
    }


def measure_every_frame() -> dict[str, float]:
    cut, count = create_cpu_cut(preset="objects"), 450
    with create_temporary_video(load_camera_frames(count), 30) as path:
        ages = [(found.age, found.inference_age) for found in cut.stream(path, every_frame=True)]
    return {
        "% of frames answered": round(100 * len(ages) / count, 1),
        "p99 age, ms": compute_p99_ms([age for age, _ in ages]),
        "p99 age of the last inference, ms": compute_p99_ms([age for _, age in ages]),
    }


def score_playback(cut: TokenCut, clip: VideoSequence, every_frame: bool) -> float:
    """Return the Jaccard index, scoring each frame by the last result ready before the next frame."""
    frames = (to_frame(path).to_rgb() for path in clip.frames)
    with create_temporary_video(frames, DAVIS_FPS) as path:
        results = list(cut.stream(path, mask=clip.read_ground_truth(0), every_frame=every_frame))
    ready = np.array([found.frame_number / DAVIS_FPS + found.age for found in results])
    scores = []
    for index in clip.masks:
        newest = np.searchsorted(ready, (index + 1) / DAVIS_FPS) - 1
        truth = clip.read_ground_truth(index)
        scores.append(compute_mask_iou(results[newest].mask, truth) if newest >= 0 else 0)
    return 100 * float(np.mean(scores))


def measure_davis_playback() -> dict[str, float]:
    cut, results = create_cpu_cut(preset="objects"), {}
    clips = open_video_dataset(get_data_directory() / "davis").sequences.values()
    for name, every_frame in (("plain", False), ("every frame", True)):
        scores = [score_playback(cut, clip, every_frame) for clip in clips]
        results[name] = round(float(np.mean(scores)), 1)
    return results


def run_soak_test() -> dict[int, str]:
    def generate_frames() -> Iterator[np.ndarray]:
        for index in range(20_000):
            yield np.roll(load_sample_image((96, 128)), index, axis=1)

    process, snapshots = psutil.Process(), {}
    for found in create_cpu_cut(size=64).stream(generate_frames()):
        if found.frame_number + 1 in (1000, 10_000, 20_000):
            megabytes, files = process.memory_info().rss / 1e6, process.num_fds()
            state = f"{megabytes:.0f} MB, {process.num_threads()} threads, {files} files"
            snapshots[found.frame_number + 1] = state
    return snapshots


if __name__ == "__main__":
    run_sections("live", {
        "plain stream": measure_plain_stream, "every frame": measure_every_frame,
        "davis as played": measure_davis_playback, "soak": run_soak_test,
    })  # fmt: skip
