"""The measurements of `make gpu-check`. Each runs in a subprocess and prints results as they come."""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import load_sample_image
from tokencut_rt import TokenCut
from tokencut_rt.diagnostics import latency
from tokencut_rt.diagnostics.power import find_power_meter, measure_power
from tokencut_rt.io.samples import ImageSampler
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.models.backbones import BACKBONES
from tokencut_rt.runtime.engines.onnxruntime_core import import_onnxruntime
from tokencut_rt.runtime.structures.boxes import compute_box_iou

# A timing ends at the first limit that it reaches, so a slow device does fewer runs.
MAX_RUNS = 1000
MAX_SECONDS = 2.0
AGREEMENT_IMAGES = 200
AGREEMENT_SECONDS = 30.0

FRAME_HW = 480, 480
CAMERA_HW = 480, 640
FULL_HD_HW = 1080, 1920
VIDEO_HW = 320, 576
VIDEO_FRAMES = 20
YOLO_DEVICE = "cuda:0"

# The prefixes of the lines that gpu_check parses.
FIGURE_PREFIX = "figure: "
SKIP_PREFIX = "skipped: "
Figures = Iterator[tuple[str, object]]


class SkipStep(Exception):
    """A dependency of the step is missing on this machine."""


@dataclass(frozen=True)
class StepConfig:
    weights: str
    image_directory: str
    engine: str

    def open_gpu_cut(self, preset: str = "default", **settings: object) -> TokenCut:
        if preset == "objects" and self.engine == "cupy":
            check_installed("torch")  # PyTorch runs the head
        return TokenCut(preset, self.engine, "fp16", device=0, backbone=self.weights, **settings)

    def open_cpu_cut(self, preset: str) -> TokenCut:
        return TokenCut(preset, precision="fp32", device="cpu", backbone=self.weights)

    def load_images(self, cut: TokenCut, count: int) -> list[np.ndarray]:
        """Decode up to `count` images of the directory or, without one, resize the sample images."""
        if os.path.exists(self.image_directory):
            patch = cut.model.architecture.patch
            return list(ImageSampler(self.image_directory, None, count, "auto", patch))
        names = "astronaut", "chelsea", "coffee", "rocket"
        frames = [load_sample_image((400, 400), name) for name in names]
        return [image for f in frames for image in latency.make_mixed_size_images(f, count // 4)]


def measure_frame(config: StepConfig) -> Figures:
    """Measure the latency, memory and power of single frames under the default settings."""
    import cupy

    cupy.zeros(1)  # creates the CUDA context, so that its memory is not counted
    free_before, _ = cupy.cuda.runtime.memGetInfo()
    image = load_sample_image(FRAME_HW)
    with config.open_gpu_cut() as cut:
        yield "engine", str(cut.engine)
        cut.warmup(FRAME_HW[::-1], batches=False)
        stages = latency.time_stages(cut, image, MAX_RUNS, MAX_SECONDS)
        yield "milliseconds", stages
        cut_stages = "graph", "eigenvector", "partition"
        yield "keys to box, ms", sum(stages[name]["p50"] for name in cut_stages)
        yield "kernels", cut.engine.describe_kernels()
        yield "captured", cut.pipeline.replayed
        yield "attention fused", cut.engine.attention_fused
        yield "GPU memory, MB", round((free_before - cupy.cuda.runtime.memGetInfo()[0]) / 1e6)
        device_image = cupy.asarray(image)
        yield "frame already on the GPU, ms", _time_call(lambda: cut(device_image))
        if meter := find_power_meter(cut.engine.gpu):
            yield "power", measure_power(meter, lambda: cut(image))


def measure_throughput(config: StepConfig) -> Figures:
    """Measure the throughput on images of one size, and on images of mixed sizes."""
    with config.open_gpu_cut() as cut:
        yield "images/s", latency.measure_batch_throughput(cut, load_sample_image(FRAME_HW), runs=1)
        images = config.load_images(cut, latency.get_mixed_image_count(cut, MAX_RUNS))
        yield "mixed sizes", latency.measure_mixed_throughput(cut, images)


def measure_agreement(config: StepConfig) -> Figures:
    """Compare the cut's box in float16 on the GPU with float32 on the CPU."""
    with config.open_gpu_cut("paper") as cut:
        yield from _compare_with_cpu(config, cut, "paper")


def measure_modes(config: StepConfig) -> Figures:
    """Time three objects, the CRF, and a video window."""
    image = load_sample_image(FRAME_HW)
    with config.open_gpu_cut(max_objects=3) as cut:
        cut.warmup(FRAME_HW[::-1], batches=False)
        yield "three objects, ms", _time_call(lambda: cut(image))
        yield "objects found", len(cut(image))
    with config.open_gpu_cut(refine="crf") as cut:
        cut.warmup(FRAME_HW[::-1], batches=False)
        yield "with the CRF, ms", latency.time_stages(cut, image, MAX_RUNS, MAX_SECONDS)
    with config.open_gpu_cut() as cut:
        image = load_sample_image(VIDEO_HW)
        frames = [np.roll(image, 3 * index, axis=1) for index in range(VIDEO_FRAMES)]
        flow = np.dstack([frames[0][:, :, 0] / np.float32(40)] * 2)
        times = _time_call(lambda: [*cut.video(frames, flow=lambda *_: flow, window=VIDEO_FRAMES)])
        yield "a video window, given the flow, ms", times


def measure_detector(config: StepConfig) -> Figures:
    """Time the detector at `CAMERA_HW`, and compare its first box with float32 on the CPU."""
    image = load_sample_image(CAMERA_HW, "coffee")
    with config.open_gpu_cut("objects") as cut:
        yield "engine", str(cut.engine)
        cut.warmup(CAMERA_HW[::-1], batches=False)
        yield "milliseconds", latency.time_stages(cut, image, MAX_RUNS, MAX_SECONDS)
        yield "kernels", cut.engine.describe_kernels()
        yield "captured", cut.pipeline.replayed
        yield "attention fused", cut.engine.attention_fused
        yield "objects found", len(cut(image))
        yield from _compare_with_cpu(config, cut, "objects")


def measure_features(config: StepConfig) -> Figures:
    """Time what a robot calls after the detector: label images, tracking, following and depth."""
    image = load_sample_image(CAMERA_HW, "coins")
    with config.open_gpu_cut("objects") as cut:
        cut.warmup(CAMERA_HW[::-1], batches=False)
        found = cut(image)
        yield "objects found", len(found)
        yield "boxes, ms", _time_call(lambda: cut(image).xyxy)
        frames = itertools.cycle([np.roll(image, shift, axis=1) for shift in (0, 2, 4, 2)])
        with cut.follower() as follow:
            yield "tracking, ms", _time_call(lambda: follow(next(frames)).ids)
        with cut.follower() as follow:
            follow.choose(point=(CAMERA_HW[1] // 2, CAMERA_HW[0] // 2))
            yield "following, ms", _time_call(lambda: follow(next(frames)).xyxy)
        depth = np.where(found.mask, 560, 600).astype(np.uint16)  # 40 mm objects on a table
        camera = {"depth": depth, "intrinsics": (525, 525, CAMERA_HW[1] / 2, CAMERA_HW[0] / 2)}
        yield "depth with every grasp, ms", _time_call(lambda: cut(image, **camera).to_dict())
        large = load_sample_image(FULL_HD_HW, "coins")
        cut.warmup(FULL_HD_HW[::-1], batches=False)
        yield "label image at 1080p, ms", _time_call(lambda: cut(large).labels)


def measure_jpeg_directory(config: StepConfig) -> Figures:
    """Measure `map` over a directory of JPEGs in mixed sizes, decoding included."""
    with config.open_gpu_cut() as cut, tempfile.TemporaryDirectory() as directory:
        images = config.load_images(cut, MAX_RUNS)
        for index, image in zip(range(MAX_RUNS), itertools.cycle(images)):
            Image.fromarray(image).save(f"{directory}/{index}.jpg", quality=90)
        yield "images/s", _measure_rate(lambda: cut.map(directory))


def measure_video_file(config: StepConfig) -> Figures:
    """Measure the tracking of every object through an H.264 file, decoding included."""
    require_module("av")
    image = load_sample_image(CAMERA_HW, "coins")
    with config.open_gpu_cut("objects") as cut, tempfile.TemporaryDirectory() as directory:
        with VideoWriter(path := Path(directory, "clip.mp4")) as writer:
            for index in range(10 * VIDEO_FRAMES):
                writer.write(np.roll(image, index // 4, axis=1), index / 30)
        yield "frames/s", _measure_rate(lambda: cut.video(path))


def measure_yolo(config: StepConfig) -> Figures:
    """Time Ultralytics' YOLO26n-seg beside the detector, each from an array to boxes on the host."""
    require_module("ultralytics")
    os.environ["YOLO_OFFLINE"] = "1"  # no telemetry and no download
    from ultralytics import YOLO

    image, yolo = load_sample_image(CAMERA_HW, "coffee"), YOLO("yolo26n-seg.yaml")
    options = {"device": YOLO_DEVICE, "imgsz": max(CAMERA_HW), "quantize": 16, "verbose": False}
    yield "weights", "random, from the YAML, so it detects nothing and builds no mask"
    theirs = _time_call(lambda: yolo.predict(image, **options)[0].boxes.xyxy.cpu())
    yield "YOLO26n-seg predict, ms", theirs
    with config.open_gpu_cut("objects") as cut:
        cut.warmup(CAMERA_HW[::-1], batches=False)
        ours = _time_call(lambda: cut(image).xyxy)
    yield "ratio to YOLO26n-seg", round(ours["p50"] / theirs["p50"], 3)


def measure_baselines(config: StepConfig) -> Figures:
    """Time the paper's reference implementation, and library eigensolvers on its matrix."""
    import cupy
    import torch
    from cupyx.scipy.sparse.linalg import eigsh

    from benchmarks.baselines import ReferenceTokenCut, compute_normalised_affinity

    image = load_sample_image(FRAME_HW)
    device = torch.from_dlpack(cupy.zeros(1)).device
    reference = ReferenceTokenCut(_find_checkpoint(config.weights), device)
    yield "paper's recipe, ms", _time_call(lambda: reference(image))
    keys = cupy.asarray(reference.compute_keys(image)[0].cpu().numpy())
    matrix, _ = compute_normalised_affinity(keys, cupy)
    tensor = torch.from_dlpack(matrix)
    yield "torch.linalg.eigh, ms", _time_call(lambda: torch.linalg.eigh(tensor)[1][:, -2].cpu())
    yield "cupyx eigsh, ms", _time_call(lambda: eigsh(matrix, k=2, which="LA")[1].get())


def _compare_with_cpu(config: StepConfig, cut: TokenCut, preset: str) -> Figures:
    images = config.load_images(cut, AGREEMENT_IMAGES)
    np.random.default_rng(0).shuffle(images)  # a slow CPU processes only the first few
    matches = []
    with config.open_cpu_cut(preset) as cpu_cut:
        deadline = time.monotonic() + AGREEMENT_SECONDS
        for expected, actual in zip(cpu_cut.map(images), cut.map(images), strict=True):
            if len(expected) and len(actual):
                matches.append(compute_box_iou(expected.xyxy[:1], actual.xyxy).max() >= 0.9)
            else:
                matches.append(len(expected) == len(actual))
            yield "boxes as on the CPU", {"share": float(np.mean(matches)), "images": len(matches)}
            if time.monotonic() > deadline:
                break


def _time_call(call: Callable[[], object]) -> dict[str, float]:
    samples = latency.time_calls(call, MAX_RUNS, MAX_SECONDS)
    return latency.compute_percentiles(samples) | {"runs": len(samples)}


def _measure_rate(iterate: Callable[[], Iterable[object]]) -> float:
    """Return the results per second of a second pass, once the first has built what it needs."""
    for _ in range(2):
        start = time.perf_counter()
        count = sum(1 for _ in iterate())
    return round(count / (time.perf_counter() - start), 1)


def require_module(*alternatives: str) -> None:
    if not any(map(find_spec, alternatives)):
        raise SkipStep(f"{alternatives[0]} is not installed")


def _find_checkpoint(weights: str) -> str:
    """Return the path of the full checkpoint, which timm requires and the cache does not hold."""
    from huggingface_hub import try_to_load_from_cache

    if record := BACKBONES.get(weights):
        cached = try_to_load_from_cache(
            record.repository, "model.safetensors", revision=record.revision
        )
        weights = cached if isinstance(cached, str) else ""
    if not os.path.isfile(weights):
        raise SkipStep("the backbone's checkpoint was not found: pass its path as WEIGHTS")
    return weights


def check_installed(engine: str) -> None:
    """Raise `SkipStep` unless CuPy and a CUDA build of the engine are installed."""
    modules = {"tensorrt": ["tensorrt", "tensorrt_rtx"], "torch": ["timm"], "auto": ["cupy"]}
    require_module("cupy")
    require_module(*modules.get(engine, [engine]))
    if engine == "torch":
        import torch

        if not torch.cuda.is_available():  # as with PyPI's build on a Jetson
            raise SkipStep("this build of PyTorch cannot use the GPU")
    if engine == "onnxruntime":
        providers = import_onnxruntime().get_available_providers()
        if "CUDAExecutionProvider" not in providers:
            raise SkipStep("this build of ONNX Runtime has no CUDA")


DETECTOR_STEPS = "objects", "features", "video file", "YOLO"
STEPS = {
    "frame": measure_frame,
    "throughput": measure_throughput,
    "agreement": measure_agreement,
    "modes": measure_modes,
    "objects": measure_detector,
    "features": measure_features,
    "JPEG directory": measure_jpeg_directory,
    "video file": measure_video_file,
    "YOLO": measure_yolo,
    "peers": measure_baselines,
}


def main(name: str, config: StepConfig) -> None:
    try:
        check_installed(config.engine)
        for figure in STEPS[name](config):
            print(f"\n{FIGURE_PREFIX}{json.dumps(figure)}", flush=True)  # ends any partial line
    except SkipStep as reason:
        print(f"\n{SKIP_PREFIX}{reason}")


if __name__ == "__main__":
    main(sys.argv[1], StepConfig(*sys.argv[2:]))
