"""The rates of `map`, `video`, `stream` and their commands, with the network replayed as on a GPU.

The engine sleeps without the GIL and returns recorded outputs. Each workload runs with `threads=1`,
which is serial, and with the default, beside the time of each stage alone. Four RTSP cameras are
compared with one on the real CPU engine.

    python -m benchmarks.overlap [stages] [rates] [latency] [cameras]
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.common import create_cpu_cut, load_sample_image, run_sections
from benchmarks.timing import time_call
from tests.support.footage import RtspCamera, write_video
from tests.support.samples import call_cli
from tokencut_rt import TokenCut
from tokencut_rt.api import tokencut
from tokencut_rt.host import get_cpu_count
from tokencut_rt.io.sources.recordings import read_recording

NETWORK_SECONDS = 0.0015
_FRAME_COUNT = 120
_BLOCK_LENGTH = 10  # longer than the bursts in which queues fill and drain
_CAMERA_HW = 480, 640
_SETTINGS = {"preset": "objects", "precision": "fp32"}
_INPUTS = TemporaryDirectory()


@cache
def get_frames() -> list[np.ndarray]:
    coins = load_sample_image(_CAMERA_HW, "coins")
    return [np.roll(coins, abs(index % 8 - 4), axis=1) for index in range(8)] * (_FRAME_COUNT // 8)


@cache
def get_jpeg_directory() -> Path:
    (directory := Path(_INPUTS.name, "images")).mkdir()
    for index, frame in enumerate(get_frames()):
        Image.fromarray(frame).save(directory / f"{index}.jpg", quality=90)
    return directory


@cache
def get_clip(fps: int = 25, repeat_count: int = 1) -> Path:
    frames = get_frames() * repeat_count
    milliseconds = [index * 1000 // fps for index in range(len(frames))]
    encoder = {"options": {"preset": "veryfast"}}
    return write_video(Path(_INPUTS.name, f"{fps}.mp4"), frames, milliseconds, encoder=encoder)


@cache
def get_recorded_outputs() -> dict[str, np.ndarray]:
    return create_cpu_cut(**_SETTINGS).engine.run(get_frames()[0][None])


@contextmanager
def replay_engine(seconds: float = NETWORK_SECONDS) -> Iterator[list[float]]:
    """Replay the engine of each new `TokenCut`, and yield the times at which its calls end."""
    outputs, open_engine, end_times = get_recorded_outputs(), tokencut.open_engine, []

    def replay_outputs(frames: np.ndarray) -> dict[str, np.ndarray]:
        time.sleep(seconds)
        end_times.append(time.perf_counter())
        return dict(outputs)

    def open_replaying_engine(*arguments: object) -> object:
        engine = open_engine(*arguments)
        engine.run = replay_outputs
        return engine

    with mock.patch.object(tokencut, "open_engine", open_replaying_engine):
        yield end_times


def create_workloads() -> dict[str, Callable[[int], object]]:
    """Return each workload as a function of `threads`."""

    def bind_call(method: str, source: object) -> Callable[[int], object]:
        def run_call(threads: int) -> None:
            deque(getattr(create_cpu_cut(**_SETTINGS, threads=threads), method)(source), 0)

        return run_call

    def bind_command(*arguments: object, output: str = "") -> Callable[[int], object]:
        def run_command(threads: int) -> None:
            options = [f"--{name}={value}" for name, value in _SETTINGS.items()]
            with TemporaryDirectory() as directory:
                options += [output.format(directory)] if output else []
                call_cli(*arguments, *options, "--device=cpu", f"--threads={threads}", "--json")

        return run_command

    camera = get_clip(250, 3)  # faster than the pipeline, so that a frame is always waiting
    return {
        "map, arrays": bind_call("map", get_frames()),
        "map, JPEG directory": bind_call("map", get_jpeg_directory()),
        "video, MP4": bind_call("video", get_clip()),
        "stream, arrays": bind_call("stream", get_frames()),
        "stream, 250 fps MP4": bind_call("stream", camera),
        "tokencut detect": bind_command("detect", get_jpeg_directory()),
        "tokencut detect --out": bind_command("detect", get_jpeg_directory(), output="--out={}"),
        "tokencut video": bind_command("video", get_clip()),
        "tokencut video --out": bind_command("video", get_clip(), output="--out={}"),
        "tokencut live": bind_command("live", camera),
        "tokencut live --record": bind_command("live", camera, output="--record={}/live.mp4"),
    }


def measure_period_ms(workload: Callable[[int], object], threads: int, seconds: float) -> float:
    """Return the milliseconds per call of the engine: the median over blocks of calls but the first."""
    with replay_engine(seconds) as end_times:
        workload(threads)
    return round(
        1e3 * float(np.median(np.diff(end_times[_BLOCK_LENGTH::_BLOCK_LENGTH]))) / _BLOCK_LENGTH, 2
    )


def measure_stages() -> dict[str, float]:
    """Return the milliseconds per frame of each stage alone, on one thread."""
    workloads = create_workloads()
    sleep_ms = [time_call(lambda: time.sleep(NETWORK_SECONDS)) for _ in range(50)]
    timings = {"network": round(float(np.median(sleep_ms)), 2)}
    for name, source in (("JPEG decoding", get_jpeg_directory()), ("MP4 decoding", get_clip())):
        milliseconds = time_call(lambda source=source: deque(read_recording(source), 0))
        timings[name] = round(milliseconds / _FRAME_COUNT, 2)
    for name, workload in (("detection", "map, arrays"), ("tracking", "stream, arrays")):
        timings[name] = min(measure_period_ms(workloads[workload], 1, 0) for _ in range(2))
    return timings


def measure_rates() -> dict[str, dict[str, float]]:
    modes = {"serial, ms": 1, "overlapped, ms": get_cpu_count()}
    return {
        name: {
            mode: measure_period_ms(run, count, NETWORK_SECONDS) for mode, count in modes.items()
        }
        for name, run in create_workloads().items()
    }


def measure_latency() -> dict[str, dict[str, float]]:
    """Return a 125 fps stream's median age and period, for a 10 ms network and several callers."""
    timings = {}
    for caller_ms in (0, 10, 30):
        for mode, threads in (("serial", 1), ("overlapped", None)):
            with replay_engine(0.01):
                cut, samples = create_cpu_cut(**_SETTINGS, threads=threads), []
            for found in islice(cut.stream(get_clip(125, 3)), 50):
                samples.append((time.time() - found.capture_time, time.perf_counter()))
                time.sleep(caller_ms / 1e3)
            ages, times = np.transpose(samples[10:]) * 1e3
            timings[f"caller {caller_ms} ms, {mode}"] = {
                "age, ms": round(float(np.median(ages)), 1),
                "period, ms": round(float(np.mean(np.diff(times))), 1),
            }
    return timings


def count_results(cut: TokenCut, urls: list[str], seconds: float) -> Counter[int]:
    """Count each source's results in `seconds`, from the time when every source has delivered."""
    with cut.stream_many(urls) as stream:
        pending = set(range(len(urls)))
        while pending:
            pending.discard(next(stream).source_index)
        deadline, counts = time.perf_counter() + seconds, Counter[int]()
        while time.perf_counter() < deadline:
            counts[next(stream).source_index] += 1
    return counts


def measure_cameras(round_count: int = 3, seconds: float = 4) -> dict[str, object]:
    """Alternate between one and four 25 fps cameras, each of which is faster than the engine."""
    cut, totals = create_cpu_cut(preset="objects"), {1: Counter[int](), 4: Counter[int]()}
    with ExitStack() as stack:
        cameras = [RtspCamera(Path(stack.enter_context(TemporaryDirectory()))) for _ in range(4)]
        for camera in cameras:
            stack.callback(camera.kill)
            camera.start(_CAMERA_HW)
        for _ in range(round_count):
            for count, total in totals.items():
                total += count_results(cut, [camera.url for camera in cameras[:count]], seconds)
    one, four = (total.total() / (round_count * seconds) for total in totals.values())
    return {
        "one source, frames/s": round(one, 1),
        "four sources, frames/s": round(four, 1),
        "% of one source's rate": round(100 * four / one, 1),
        "results of each source": [totals[4][index] for index in range(4)],
    }


if __name__ == "__main__":
    run_sections("overlap", {
        "stages": measure_stages, "rates": measure_rates,
        "latency": measure_latency, "cameras": measure_cameras,
    })  # fmt: skip
