"""Pairing of a command's images with their depth and calibration."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.depth_files import read_depth
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.bags import override_bag_calibration
from tokencut_rt.io.sources.depth_index import (
    DEPTH_SUFFIXES,
    DepthFileIndex,
    assign_files_to_frames,
    has_depth_suffix,
    list_depth_files,
    parse_stamp,
)
from tokencut_rt.io.sources.frame_range import DEFAULT_FPS
from tokencut_rt.io.sources.intrinsics import Calibration, read_calibration
from tokencut_rt.io.sources.paths import expand_glob
from tokencut_rt.runtime.depth.depth_map import DepthMap, validate_depth_unit
from tokencut_rt.runtime.settings import PathLike

log = logging.getLogger(__name__)

_Frames = Iterable[Path | LazyFrame]
_CALIBRATION_NAMES = "intrinsics.json", "scene_camera.json", "camera_params.json"


class DepthSource:
    """Depth files with their calibration, a bag's depth topic, or no depth.

    Depth files are matched to image files by name or stamp, and to video frames by index.
    `intrinsics` and `metres_per_unit` override the calibration of a bag.
    """

    def __init__(
        self,
        depth: PathLike | None = None,
        intrinsics: str | None = None,
        metres_per_unit: float | None = None,
    ) -> None:
        self._name = os.fspath(depth or "")
        self._calibration = read_calibration(intrinsics) if intrinsics else None
        self._unit = None if metres_per_unit is None else validate_depth_unit(metres_per_unit)
        self._find_calibration = cache(_read_nearest_calibration)
        self._is_single_file, self._warned = os.path.isfile(self._name), False
        self._files: list[Path] = []
        self.topic: str | None = None
        if self._is_single_file:
            self._files = [Path(self._name)]
        elif os.path.isdir(self._name):
            self._files = list_depth_files(Path(self._name))
        elif depth:
            self._files = list(filter(has_depth_suffix, expand_glob(self._name)))
            self.topic = None if self._files else self._name
        if depth and not self.topic:
            if not self._files:
                raise TokenCutError(f"{depth}: no depth files ({', '.join(DEPTH_SUFFIXES)}) found")
            self._get_calibration(self._files[0]).select_camera(self._files[0])  # fail early
        self._index = DepthFileIndex(self._files, self._name)

    def __bool__(self) -> bool:
        return bool(self._name or self._calibration or self._unit)

    def filter_depth_files(self, images: list[Path]) -> list[Path]:
        """Return `images` without the depth files, which may be in the same directory."""
        if not self._files:
            return images
        depths = {file.resolve() for file in self._files}
        if colour := [path for path in images if path.resolve() not in depths]:
            return colour
        raise SettingsError(f"--depth {self._name} matches every input image")

    def validate_images(self, images: list[Path], only_bags: bool = False) -> None:
        """Raise an error unless each file in `images` has a depth file, or a stamp among theirs."""
        if self.topic and not only_bags:
            raise SettingsError(f"--depth {self.topic}: no such file or directory")
        if self and not (self._name or only_bags):
            option = "--intrinsics" if self._calibration else "--metres-per-unit"
            raise SettingsError(f"{option} needs --depth")
        if not (self._files and images):
            return
        if len(images) > 1 and self._is_single_file:
            raise SettingsError(f"--depth is one file: for {len(images)} images, pass a directory")
        unpaired = [image for image in images if self._find_file(image) is None]
        if len(unpaired) == len(images):
            raise TokenCutError(
                f"{self._name} has no depth file with a stamp near that of {images[0]}"
            )
        if unpaired:
            self._warn_no_depth(
                f"the stamps of {len(unpaired)} of {len(images)} images, such as {unpaired[0]}"
            )

    def attach_depth(
        self, images: _Frames, open_video: Callable[[], _Frames] | None = None
    ) -> _Frames:
        """Return `images` as frames with a depth loader, or unchanged if there are no depth options.

        If `images` can be iterated only once, `open_video` must return all of its frames again.
        """
        if self._files:
            return self._iter_frames(images, partial(_count_frames, open_video or (lambda: images)))
        camera = self._calibration.select_camera() if self._calibration else None
        return override_bag_calibration(images, camera, self._unit)

    def _iter_frames(self, images: _Frames, count_frames: Callable[[], int]) -> Iterator[LazyFrame]:
        frame_files: dict[int, Path] = {}
        for index, image in enumerate(images):
            if not isinstance(image, LazyFrame):
                file = self._find_file(image)
                image = LazyFrame(str(image), index / DEFAULT_FPS, partial(decode_image, image))
            elif image.stamp and parse_stamp(self._files[0]) is not None:
                file = self._index.find_nearest_file(image.stamp)
            else:
                if not frame_files:
                    frame_files = assign_files_to_frames(self._files, count_frames, self._name)
                file = frame_files.get(index if image.number is None else image.number)
            if file is None:
                self._warn_no_depth(f"frame {image.number or index} of {image.name}")
            yield replace(image, load_depth=partial(self._read_map, file) if file else None)

    def _find_file(self, image: Path) -> Path | None:
        return self._files[0] if self._is_single_file else self._index.find_depth_file(image)

    def _warn_no_depth(self, frames: str) -> None:
        if not self._warned:
            message = "%s has no depth file for %s: such frames run without depth"
            log.warning(message, self._name, frames)
        self._warned = True

    def _get_calibration(self, file: Path) -> Calibration:
        return self._calibration or self._find_calibration(file.absolute().parent)

    def _read_map(self, file: Path) -> DepthMap:
        depth, camera = read_depth(file), self._get_calibration(file).select_camera(file)
        return DepthMap.from_array(depth, camera, (depth.shape[0], depth.shape[1]), self._unit)


def _count_frames(open_video: Callable[[], _Frames]) -> int:
    frames, count = open_video(), 0
    if isinstance(frames, Sized):
        return len(frames)
    with suppress(TokenCutError):  # the main iteration reports a damaged video
        for index, frame in enumerate(frames):
            count = 1 + (getattr(frame, "number", None) or index)
    return count


def _read_nearest_calibration(depth_directory: Path) -> Calibration:
    for directory in (depth_directory, depth_directory.parent):
        for name in _CALIBRATION_NAMES:
            if (directory / name).is_file():
                return read_calibration(directory / name)
    raise SettingsError(
        f"--depth needs --intrinsics (fx,fy,cx,cy or a calibration file), or one of "
        f"{', '.join(_CALIBRATION_NAMES)} in {depth_directory} or its parent"
    )
