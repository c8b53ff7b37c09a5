"""The two kinds of background model: given images of the empty scene, and a learned scene."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.models.detector import Detector
from tokencut_rt.runtime.background.layout import SceneLayout
from tokencut_rt.runtime.background.tokens import SceneTokens
from tokencut_rt.runtime.background.view import BackgroundView
from tokencut_rt.runtime.structures.boxes import Box
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.resampling import resize_nearest

log = logging.getLogger(__name__)

MAX_BACKGROUND_IMAGES = 16
_MAX_ASPECT_DIFFERENCE = 0.02  # as a log ratio; resizing rounds each side
_MAX_LAYOUT_SECONDS, _MAX_LAYOUT_FRAMES = 0.25, 8  # between two checks of the camera's position
_LEARNING_INTERVAL_SECONDS = 0.5  # each update downloads a frame's tokens from a GPU
_ADAPTATION_SECONDS = 30  # the time constant with which a learned scene follows slow changes
_RELEARNING_DELAY_SECONDS = 1  # for which a new view must be steady


class BackgroundImages:
    """Images of the empty scene, which all sources share. Each frame uses those that show its view."""

    def __init__(
        self,
        frames: Sequence[Frame],
        detector: Detector,
        run_engine: Callable[[Frame, Geometry], EngineOutputs],
    ) -> None:
        self._frames, self._detector, self._run_engine = frames, detector, run_engine
        self._layouts = list(map(SceneLayout.from_frame, frames))
        self._get_scene = lru_cache(4 * MAX_BACKGROUND_IMAGES)(self._compute_scene)

    def create_view(
        self, layout: SceneLayout, size_hw: tuple[int, int], box: Box | None, geometry: Geometry
    ) -> BackgroundView:
        """Return the background of a frame of `size_hw`, of which the engine sees the crop `box`."""
        matching, textures = [], []
        for index in self._find_images(size_hw):
            scene = self._get_scene(index, size_hw, box, geometry)
            if self._layouts[index].matches_view(layout):
                matching.append(scene)
            elif scene.is_uniform_texture:
                textures.append(scene)
        return BackgroundView(partial(_select_scenes, matching, textures))

    def _find_images(self, size_hw: tuple[int, int]) -> list[int]:
        sizes = [frame.size_hw for frame in self._frames]
        ratios = [width * size_hw[0] / (height * size_hw[1]) for height, width in sizes]
        if indices := [
            i for i, r in enumerate(ratios) if abs(math.log(r)) < _MAX_ASPECT_DIFFERENCE
        ]:
            return indices
        raise TokenCutError(
            f"background must have the aspect ratio of the {size_hw[1]} x {size_hw[0]} image, got "
            f"{sizes[0][1]} x {sizes[0][0]}"
        )

    def _compute_scene(
        self, index: int, size_hw: tuple[int, int], box: Box | None, geometry: Geometry
    ) -> SceneTokens:
        frame = self._frames[index]
        if box:
            frame = Frame(frame.to_rgb(size_hw)).crop_to_box(box)
        tokens = self._run_engine(Frame(frame.to_rgb(geometry.input_hw)), geometry)["tokens"]
        return SceneTokens(tokens.reshape(*geometry.grid_hw, -1).copy(), self._detector)


class LearnedBackground:
    """The empty scene of one source: its first frame, updated wherever no new object is reported.

    An object of the first frame is therefore reported only after it moves, and an object that
    arrives later is reported for as long as it stays.
    """

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._scene: SceneTokens | None = None
        self._layout: SceneLayout | None = None
        self._box: Box | None = None
        self._sample_counts = np.zeros((0, 0), np.float32)
        self._update_time = -math.inf
        self._new_view: tuple[SceneLayout, float] | None = None  # and the time of its first frame

    def create_view(
        self, layout: SceneLayout, box: Box | None, grid_hw: tuple[int, int], time_seconds: float
    ) -> BackgroundView:
        """Return the background of the next frame, of which the engine sees the crop `box`."""
        select_scenes = partial(self._select_scene, layout, box, grid_hw, time_seconds)
        is_due = abs(time_seconds - self._update_time) >= _LEARNING_INTERVAL_SECONDS
        learn_scene = partial(self._update_scene, layout, time_seconds) if is_due else None
        return BackgroundView(select_scenes, learn_scene)

    def _select_scene(
        self,
        layout: SceneLayout,
        box: Box | None,
        grid_hw: tuple[int, int],
        time_seconds: float,
        outputs: EngineOutputs,
    ) -> Sequence[SceneTokens]:
        if self._scene and self._layout and box == self._box:
            scene = self._resize_scene(self._scene, grid_hw)
            matching = [scene] if self._layout.matches_view(layout) else []
            if _select_scenes(matching, [scene] if scene.is_uniform_texture else [], outputs):
                self._new_view = None
                return [scene]
            if not (self._new_view and self._new_view[0].matches_view(layout)):
                self._new_view = layout, time_seconds
            if time_seconds - self._new_view[1] < _RELEARNING_DELAY_SECONDS:
                return []
        self._scene = SceneTokens(outputs["tokens"].reshape(*grid_hw, -1).copy(), self._detector)
        self._layout, self._box, self._new_view = layout, box, None
        self._sample_counts, self._update_time = np.zeros(grid_hw, np.float32), time_seconds
        return [self._scene]

    def _resize_scene(self, scene: SceneTokens, grid_hw: tuple[int, int]) -> SceneTokens:
        """Resample the scene to `grid_hw`, which `target_fps` changes, by nearest neighbours."""
        if scene.tokens.shape[:2] != grid_hw:
            scene = self._scene = replace(scene, tokens=resize_nearest(scene.tokens, grid_hw))
            self._sample_counts = np.zeros(grid_hw, np.float32)
        return scene

    def _update_scene(
        self,
        layout: SceneLayout,
        time_seconds: float,
        outputs: EngineOutputs,
        is_new_object: np.ndarray,
        is_background_object: np.ndarray,
    ) -> None:
        """Average the frame into the scene.

        Free patches start as a running mean, which soon erases the first frame's moving objects.
        Background objects adapt only slowly, so that one that creeps away is reported.
        """
        assert self._scene
        assert self._layout
        slow_rate = min(abs(time_seconds - self._update_time) / _ADAPTATION_SECONDS, 0.5)
        is_free = ~(is_new_object | is_background_object)
        self._sample_counts += is_free
        rates = np.maximum(is_free / np.maximum(self._sample_counts, 1), slow_rate) * ~is_new_object
        tokens = outputs["tokens"].reshape(self._scene.tokens.shape) - self._scene.tokens
        tokens *= rates[..., None]
        tokens += self._scene.tokens
        self._scene = replace(self._scene, tokens=tokens)
        layout_rate = max(1 / float(self._sample_counts.max() + 1), slow_rate)
        self._layout, self._update_time = self._layout.blend_with(layout, layout_rate), time_seconds


class SourceBackground:
    """The background of one source of frames, which logs when its camera moves."""

    def __init__(self, images: BackgroundImages | None, detector: Detector) -> None:
        self._images, self._learned = images, LearnedBackground(detector)
        self._has_camera_moved = False
        self._layout: SceneLayout | None = None
        self._layout_time, self._layout_use_count = 0.0, 0

    def create_view(
        self, frame: Frame, box: Box | None, geometry: Geometry, time_seconds: float | None
    ) -> BackgroundView:
        """Return the background of an uncropped `frame`. A single image has no `time_seconds`."""
        layout = self._get_layout(frame, time_seconds)
        if self._images:
            view = self._images.create_view(layout, frame.size_hw, box, geometry)
        elif time_seconds is None:
            raise SettingsError(
                "background='auto' requires a video or a stream; for single images, pass images of "
                "the empty scene as background"
            )
        else:
            view = self._learned.create_view(layout, box, geometry.grid_hw, time_seconds)
        return replace(view, select_scenes=partial(self._log_motion, view.select_scenes))

    def _get_layout(self, frame: Frame, time_seconds: float | None) -> SceneLayout:
        """Return the layout of `frame` or, in a sequence, that of a recent frame."""
        if time_seconds is None:
            return SceneLayout.from_frame(frame)
        is_recent = 0 <= time_seconds - self._layout_time < _MAX_LAYOUT_SECONDS
        if not (self._layout and is_recent and self._layout_use_count < _MAX_LAYOUT_FRAMES):
            self._layout = SceneLayout.from_frame(frame)
            self._layout_time, self._layout_use_count = time_seconds, 0
        self._layout_use_count += 1
        return self._layout

    def _log_motion(
        self,
        select_scenes: Callable[[EngineOutputs], Sequence[SceneTokens]],
        outputs: EngineOutputs,
    ) -> Sequence[SceneTokens]:
        scenes = select_scenes(outputs)
        if not (scenes or self._has_camera_moved):
            log.warning(
                "the camera has moved or is covered: the view does not match `background`, so all "
                "objects are reported until %s",
                "it does again" if self._images else "the view is steady and has been learned",
            )
        self._has_camera_moved = not scenes
        return scenes


def _select_scenes(
    matching: Sequence[SceneTokens], textures: Sequence[SceneTokens], outputs: EngineOutputs
) -> Sequence[SceneTokens]:
    """Return the scenes whose layout is `matching` or else the `textures` that the frame shows."""
    return matching or [scene for scene in textures if scene.matches_texture(outputs["tokens"])]
