"""The single-file model's agreement with the runtime, and its time relative to its backbone."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from openvino import CompiledModel

from benchmarks.common import get_data_directory, load_sample_image, save_results
from benchmarks.timing import time_interleaved
from tokencut_rt import TokenCut
from tokencut_rt.export import export_model
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.openvino_core import create_cpu_config, get_core
from tokencut_rt.runtime.structures.boxes import compute_box_iou
from tokencut_rt.runtime.structures.geometry import Geometry

IMAGE_DIRECTORIES = ("duts/images", "pascal-s/images", "voc", "coco/images", "tabletop/rgb")
FRAME_HW = 480, 640


def has_same_first_box(cut: TokenCut, run: CompiledModel, frame: np.ndarray) -> bool:
    """Return whether both find nothing, or their first boxes have an IoU of at least 0.9."""
    found, outputs = cut(frame), run(frame[None])
    if not (len(found) and outputs["scores"][0, 0]):
        return not (len(found) or outputs["scores"][0, 0])
    return bool(compute_box_iou(outputs["boxes"][0, 0], found.xyxy[0]) >= 0.9)


def measure_time_ratio(cut: TokenCut, run: CompiledModel) -> float:
    """Return the time of `run` over that of its backbone alone, at the same size in OpenVINO."""
    model = open_model(cut.settings.backbone)
    geometry = Geometry.from_source_size(FRAME_HW, cut.settings.size, model.architecture.patch)
    frames = load_sample_image(FRAME_HW)[None]
    resized = load_sample_image(geometry.input_hw)[None]
    feeds = {"frames": resized, "position": model.position(geometry.grid_hw)}
    graph = get_core().read_model(model.get_onnx_path())
    graph.reshape({name: list(values.shape) for name, values in feeds.items()})
    backbone = get_core().compile_model(graph, "CPU", create_cpu_config("fp32", None))
    times = time_interleaved({"file": partial(run, frames), "backbone": partial(backbone, feeds)})
    return round(times["file"] / times["backbone"], 3)


def measure_preset(preset: str, images: list[Path], path: Path) -> dict[str, float]:
    export = partial(export_model, onnx=path, size_wh=FRAME_HW[::-1], preset=preset, overwrite=True)
    export(precision="fp16")
    megabytes = round(path.stat().st_size / 1e6, 1)
    export()
    run = get_core().compile_model(path, "CPU", create_cpu_config("fp32", None))
    with TokenCut(preset, precision="fp32", device="cpu") as cut:
        matches = [has_same_first_box(cut, run, to_frame(p).to_rgb(FRAME_HW)) for p in images]
        return {
            "images": len(matches),
            "same first box": sum(matches),
            "times the backbone": measure_time_ratio(cut, run),
            "MB in float16": megabytes,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["default", "fast", "paper", "objects"])
    parser.add_argument("--every", type=int, default=4, help="use every Nth image")
    options = parser.parse_args()
    root = get_data_directory()
    files = [file for name in IMAGE_DIRECTORIES for file in sorted((root / name).rglob("*"))]
    images = [file for file in files if file.suffix in (".jpg", ".png")][:: options.every]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        results = {preset: measure_preset(preset, images, path) for preset in options.presets}
    save_results("single file", results)
