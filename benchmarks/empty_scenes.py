"""The rate of false detections in empty scenes, and of misses where an object is always visible."""

import sys
from collections.abc import Callable, Iterable

import numpy as np
import skimage.data

from benchmarks.common import create_cpu_cut, get_data_directory, load_results, save_results
from tokencut_rt import Detections, TokenCut
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.recordings import read_recording

EMPTY_ROAD_FRAMES = [*range(49), *range(112, 177), *range(240, 313)]
TEXTURES = "brick", "grass", "gravel"
MODES: dict[str, Callable[[TokenCut, list[np.ndarray]], Iterable[Detections]]] = {
    "detect": TokenCut.map,
    "video": TokenCut.video,
    "live": TokenCut.stream,
}


def load_video(name: str) -> list[np.ndarray]:
    return [frame.rgb for frame in read_recording(get_data_directory() / "video" / name, "rgb")]


def make_texture_pans() -> list[list[np.ndarray]]:
    """Return a ten-frame horizontal pan across each texture, at two magnifications."""
    images = [to_frame(getattr(skimage.data, name)()).to_rgb() for name in TEXTURES]
    windows = [(image, width) for image in images for width in (240, 440)]
    return [
        [image[: width * 3 // 4, x : x + width] for x in range(0, 60, 6)]
        for image, width in windows
    ]


def compute_percentage(flags: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(flags))), 1)


def measure_preset(preset: str) -> dict[str, object]:
    cut, road, results = create_cpu_cut(preset=preset), load_video("car-detection.mp4"), {}
    for name, run in MODES.items():
        ids = [getattr(found, "ids", range(len(found))) for found in run(cut, road)]
        road_empty = (not len(ids[index]) for index in EMPTY_ROAD_FRAMES)
        texture_empty = (not len(found) for pan in make_texture_pans() for found in run(cut, pan))
        results[name] = {
            "empty road, % with nothing": compute_percentage(road_empty),
            "textures, % with nothing": compute_percentage(texture_empty),
        }
        if preset == "objects" and name != "detect":
            results[name]["ids for four cars"] = len(set(np.concatenate(ids)))
    has_object = (len(found) > 0 for found in cut.map(get_data_directory() / "duts/images"))
    results["duts, % with an object"] = compute_percentage(has_object)
    if preset == "default":
        areas = [found.mask.mean() for found in cut.video(load_video("bottle-detection.mp4"))]
        results["bottles, % of frames lost"] = compute_percentage(area == 0 for area in areas)
        results["bottles, % of frames inverted"] = compute_percentage(area > 0.5 for area in areas)
    return results


if __name__ == "__main__":
    new_results = {
        preset: measure_preset(preset) for preset in sys.argv[1:] or ("default", "objects")
    }
    save_results("empty scenes", load_results().get("empty scenes", {}) | new_results)
