"""Precomputed optical flow: one Middlebury `.flo` file for each frame, in natural order."""

from pathlib import Path

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sources.paths import get_natural_sort_key
from tokencut_rt.runtime.video.flow.estimators import FlowEstimator, resize_flow


def create_flow_reader(directory: Path) -> FlowEstimator:
    names = sorted((path.name for path in directory.glob("[!.]*.flo")), key=get_natural_sort_key)

    def read_flow(first: np.ndarray, second: np.ndarray, index: int) -> np.ndarray:
        if index >= len(names):
            raise TokenCutError(f"{directory} has {len(names)} .flo files: none for frame {index}")
        return resize_flow(_read_flo_file(directory / names[index]), first.shape[:2])

    return read_flow


def _read_flo_file(path: Path) -> np.ndarray:
    try:
        data = path.read_bytes()
        width, height = np.frombuffer(data, "<u4", 2, 4)
        if data[:4] != b"PIEH" or not (width and height):
            raise ValueError("expected the magic PIEH and a non-zero size")
        return np.frombuffer(data, "<f4", offset=12).reshape(height, width, 2)
    except (OSError, ValueError) as error:
        raise TokenCutError(f"{path} is not a valid .flo file: {error}") from error
