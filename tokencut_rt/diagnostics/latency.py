"""Measurement of the latency and the throughput of a `TokenCut`."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.runtime.engines.tensorrt_builder import MAX_BATCH_SIZE
from tokencut_rt.runtime.structures.frame import Frame

END_TO_END = "end to end"
_WARMUP_RUNS = 3  # a GPU execution plan is built, then captured, then replayed
_GPU_IMAGES_IN_FLIGHT = 2 * MAX_BATCH_SIZE
_MIN_THROUGHPUT_SECONDS = 1.0  # a shorter run is dominated by filling and draining the queue


def compute_percentiles(milliseconds: Sequence[float]) -> dict[str, float]:
    """Return "p50", "p95" and "p99" of the samples in `milliseconds`."""
    return {f"p{rank}": round(float(np.percentile(milliseconds, rank)), 4) for rank in (50, 95, 99)}


def time_calls(call: Callable[[], object], runs: int, seconds: float = math.inf) -> list[float]:
    """Warm up `call`, then return the milliseconds of up to `runs` calls within `seconds`."""
    for _ in range(min(_WARMUP_RUNS, runs)):
        call()
    samples: list[float] = []
    deadline = perf_counter() + seconds
    while not samples or (len(samples) < runs and perf_counter() < deadline):
        start = perf_counter()
        call()
        samples.append((perf_counter() - start) * 1e3)
    return samples


def time_stages(
    cut: TokenCut, frame: np.ndarray, runs: int, seconds: float = math.inf
) -> dict[str, dict[str, float]]:
    """Return latency percentiles in milliseconds for each stage of `cut(frame)`, and `END_TO_END`.

    The end-to-end time is wall time on the host. `runs` and `seconds` are as in `time_calls`.
    """
    timings: list[dict[str, float]] = []

    def time_frames() -> list[float]:
        milliseconds = time_calls(lambda: timings.append(cut(frame).timings), runs, seconds)
        del timings[: -len(milliseconds)]
        return milliseconds

    end_to_end = time_frames()
    if cut.engine.gpu:  # CUDA events between the stages add latency, so profile in a separate run
        cut.pipeline.profile = True
        try:
            time_frames()
        finally:
            cut.pipeline.profile = False
    stages = dict.fromkeys(stage for frame_ms in timings for stage in frame_ms if stage != "total")
    samples = {stage: [ms[stage] for ms in timings if stage in ms] for stage in stages}
    samples[END_TO_END] = end_to_end
    return {stage: compute_percentiles(values) for stage, values in samples.items()}


def measure_batch_throughput(cut: TokenCut, frame: np.ndarray, runs: int) -> float:
    """Return the images per second of `cut.map` on at least `runs` copies of `frame`."""
    chunk_size = _GPU_IMAGES_IN_FLIGHT if cut.engine.gpu else 1
    _time_map(cut, [frame] * _WARMUP_RUNS * chunk_size)
    return _measure_throughput(cut, [frame] * math.ceil(runs / chunk_size) * chunk_size)


def get_mixed_image_count(cut: TokenCut, runs: int) -> int:
    """Return the number of mixed-size images to time, which on a GPU must fill the batches."""
    return max(runs // 2, 2 * cut.pipeline.lookahead)


def measure_mixed_throughput(cut: TokenCut, images: Sequence[np.ndarray]) -> dict[str, float]:
    """Measure `cut.map` on `images`, both on the first pass over their sizes and after it."""
    first_pass_rate = len(images) / _time_map(cut, images)
    if cut.engine.gpu:
        _time_map(cut, images)  # a shape is captured on its second use
    return {
        "images": len(images),
        "sizes": len({image.shape for image in images}),
        "first_pass_images_per_second": round(first_pass_rate, 2),
        "images_per_second": _measure_throughput(cut, images),
    }


def make_mixed_size_images(frame: np.ndarray, count: int) -> list[np.ndarray]:
    """Resize `frame` to `count` sizes with one long side and random short sides, 1 in 4 portrait."""
    random = np.random.default_rng(0)
    long_side = min(max(frame.shape[:2]), 1024)  # bounds the total memory
    images = []
    for index in range(count):
        short_side = math.ceil(long_side * random.uniform(0.55, 1))
        size_hw = (long_side, short_side) if index % 4 == 3 else (short_side, long_side)
        images.append(Frame(frame).to_rgb(size_hw))
    return images


def _measure_throughput(cut: TokenCut, images: Sequence[np.ndarray]) -> float:
    seconds = _time_map(cut, images)
    repeats = math.ceil(_MIN_THROUGHPUT_SECONDS / seconds)
    if repeats > 1:
        images = [*images] * repeats
        if cut.engine.gpu:
            _time_map(cut, images)  # a longer list makes fuller batches, which are captured anew
        seconds = _time_map(cut, images)
    return round(len(images) / seconds, 2)


def _time_map(cut: TokenCut, images: Sequence[np.ndarray]) -> float:
    """Return the seconds that `cut.map(images)` takes."""
    start = perf_counter()
    for _ in cut.map(images):
        pass
    return perf_counter() - start
