"""Optical flow between two RGB frames, as a float32 (H, W, 2) field of (x, y) in pixels."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError, import_optional
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.runtime.settings import PathLike
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.video.flow.visualisation import MIN_MOTION_PIXELS

FlowEstimator: TypeAlias = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""Maps (first frame, second frame, frame number of the first) to the flow from first to second."""

DIS_NAMES = ("dis", "dis-fine")
_MIN_TEXTURE_GRADIENT = 6  # grey levels per four pixels; a weaker gradient does not constrain flow
_MIN_CHANGE_LEVELS = 5.0
_JITTER_THRESHOLD_PIXELS = MIN_MOTION_PIXELS / 2  # a fixed camera's vibration, which shifts edges
_DIS_MIN_SIZE_PIXELS = 64
_MODEL_STRIDE = 64  # RAFT requires multiples of 8, and ARFlow multiples of 64


def create_dis_estimator(finest_level: int = 1) -> FlowEstimator:
    """Create OpenCV's DIS estimator, which stops at the resolution divided by 2 ** `finest_level`."""
    cv2 = import_optional("cv2")
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(finest_level)

    def estimate_flow(first: np.ndarray, second: np.ndarray, frame_number: int) -> np.ndarray:
        height, width = first.shape[:2]
        padding = [(0, max(0, _DIS_MIN_SIZE_PIXELS - length)) for length in (height, width)]
        greys = [
            np.pad(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), padding, "edge")
            for rgb in (first, second)
        ]
        return _suppress_noise(dis.calc(*greys, None), greys)[:height, :width]

    return estimate_flow


def _suppress_noise(flow: np.ndarray, greys: list[np.ndarray]) -> np.ndarray:
    """Return zero flow if the camera is static and no pixel changed by more than the noise level.

    On textureless surfaces, DIS turns sensor noise into displacements of many pixels.
    """
    cv2 = import_optional("cv2")
    first, second = (cv2.pyrDown(cv2.pyrDown(grey.astype(np.float32))) for grey in greys)
    gradient = np.hypot(*np.gradient(first))
    is_textured = gradient > _MIN_TEXTURE_GRADIENT
    speeds = np.hypot(*flow[::4, ::4][is_textured].T)
    if is_textured.mean() > 2e-3 and np.median(speeds) > _JITTER_THRESHOLD_PIXELS:
        return flow
    difference = first - second
    difference = np.abs(difference - np.median(difference))  # cancels exposure drift
    sensor_noise = max(_MIN_CHANGE_LEVELS, 8 * float(np.median(difference)))
    has_changed = difference > sensor_noise + gradient * _JITTER_THRESHOLD_PIXELS / 4
    return flow if has_changed.any() else np.zeros_like(flow)


def load_onnx_estimator(path: Path, engine: Engine) -> FlowEstimator:
    """Load a flow model with RAFT's inputs (two NCHW frames, 0..255) or ARFlow's (stacked, 0..1)."""
    import onnx

    try:
        graph = onnx.load(path, load_external_data=False).graph
        weight_names = {tensor.name for tensor in graph.initializer}
        input_shapes = {
            value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
            for value in graph.input
            if value.name not in weight_names
        }
        channels = [shape[1] if len(shape) == 4 else None for shape in input_shapes.values()]
        if channels not in ([3, 3], [6]):
            raise ValueError(
                f"expected inputs 2 x (1, 3, H, W) or (1, 6, H, W), got {input_shapes}"
            )
        run_model = engine.open_onnx(path)
    except Exception as error:  # ONNX, ONNX Runtime and OpenVINO have no common exception type
        raise TokenCutError(f"{path} is not a usable flow model: {error}") from error
    static_hw = next(iter(input_shapes.values()))[2:]  # 0 for a dynamic dimension

    def estimate_flow(first: np.ndarray, second: np.ndarray, frame_number: int) -> np.ndarray:
        height, width = (
            static_length or length + -length % _MODEL_STRIDE
            for static_length, length in zip(static_hw, first.shape, strict=False)
        )
        pair = [
            Frame(rgb).to_rgb((height, width)).transpose(2, 0, 1)[None].astype(np.float32, "C")
            for rgb in (first, second)
        ]
        inputs = pair if len(input_shapes) == 2 else [np.concatenate(pair, 1) / np.float32(255)]
        outputs = run_model(dict(zip(input_shapes, inputs, strict=True)))
        fields = [output for output in outputs if output.ndim == 4 and output.shape[1] == 2]
        if not fields:
            raise TokenCutError(f"the flow model {path} has no output of shape (1, 2, H, W)")
        finest = max(reversed(fields), key=np.size)  # among equal sizes, the last refinement step
        return resize_flow(finest[0].transpose(1, 2, 0), first.shape[:2])

    return estimate_flow


def resize_flow(flow: np.ndarray, size_hw: tuple[int, ...]) -> np.ndarray:
    """Resample `flow` to `size_hw`, and scale its vectors to the new pixel size."""
    cv2 = import_optional("cv2")
    # Middlebury files mark unknown flow with very large values.
    valid_flow = np.where(np.abs(flow) < 1e6, flow, 0).astype(np.float32)
    scale = np.array([size_hw[1] / flow.shape[1], size_hw[0] / flow.shape[0]], np.float32)
    return cv2.resize(valid_flow, size_hw[::-1], interpolation=cv2.INTER_AREA) * scale


def open_flow_estimator(flow: FlowEstimator | PathLike, engine: Engine) -> FlowEstimator:
    if callable(flow):
        return flow
    if flow in DIS_NAMES:
        # The detector averages the flow over each patch, so it needs less detail than the cut.
        return create_dis_estimator(0 if flow == "dis-fine" else 2 if engine.model.detector else 1)
    if not os.path.isfile(flow):
        raise SettingsError(
            f"flow must be 'dis', 'dis-fine', an ONNX file or a directory of .flo files, got {flow!r}"
        )
    return load_onnx_estimator(Path(flow), engine)
