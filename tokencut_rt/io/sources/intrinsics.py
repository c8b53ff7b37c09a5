"""Reader for `intrinsics` that are given as text, as a calibration file or as its content."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeAlias

from numpy.typing import ArrayLike

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.calibration import Fields, is_calibration, parse_camera, parse_depth_unit
from tokencut_rt.io.decoding.calibration_files import decode_calibration, parse_number_list
from tokencut_rt.runtime.depth.camera import Camera
from tokencut_rt.runtime.settings import PathLike
from tokencut_rt.runtime.structures.result import add_error_source

_MAX_FILE_MEGABYTES = 32
_MAX_NESTING = 4
_MAX_LISTED_NAMES = 6
_RECTIFIED = "rectified"

IntrinsicsLike: TypeAlias = PathLike | ArrayLike | Camera | Fields
"""(fx, fy, cx, cy) in pixels, a 3 x 3 camera matrix, a `Camera`, or a calibration file or its fields."""


class Calibration:
    """The cameras of a calibration: one, one for each sensor, or one for each frame.

    `source_name` is used in errors. `camera_name` selects a camera, and `rectified` its rectified image.
    """

    def __init__(
        self, document: object, source_name: str, camera_name: str = "", rectified: bool = False
    ) -> None:
        self._source_name, self._rectified = source_name, rectified
        if isinstance(document, list) and not any(isinstance(item, Mapping) for item in document):
            document = {"intrinsics": document}
        self._groups = list(_iter_groups(document, (), {}))
        self._cameras = {
            ".".join(path): fields for path, fields in self._groups if is_calibration(fields)
        }
        if not self._cameras:
            raise TokenCutError(
                f"{source_name} has no camera: expected the fields fx, fy, cx and cy, or a matrix "
                "named K, camera_matrix, cam_K, intrinsic_matrix or intrinsics"
            )
        if camera_name:
            names = [name for name in self._cameras if f".{camera_name}." in f".{name}."]
            if not names:
                raise TokenCutError(
                    f"{source_name} has no camera {camera_name!r}: {self._get_hint()}"
                )
            self._cameras = {name: self._cameras[name] for name in names}

    def select_camera(self, depth_file: PathLike | None = None) -> Camera:
        """Return the camera of the frame whose index is in the name of `depth_file`, or the only one."""
        numbers = re.findall(r"\d+", Path(depth_file or "").stem)
        if numbers and (name := self._frame_names.get(int(numbers[-1]))):
            return self._parse_camera(name)
        return self._default_camera

    @cached_property
    def _frame_names(self) -> dict[int, str]:
        """The cameras that are named by a frame index, as in BOP's scene_camera.json."""
        return {int(name): name for name in self._cameras if name.isdecimal()}

    @cached_property
    def _default_camera(self) -> Camera:
        """The colour camera, to which depth is aligned, or the camera that all entries describe."""
        colour_names = [
            name
            for name, fields in self._cameras.items()
            if re.search("colou?r|rgb(?!d)", f"{name} {fields.get('rostopic')}".lower())
        ]
        cameras = map(self._parse_camera, colour_names or self._cameras)
        camera = next(cameras)
        if any(other != camera for other in cameras):
            raise TokenCutError(f"{self._source_name} has several cameras: {self._get_hint()}")
        return camera

    def _parse_camera(self, name: str) -> Camera:
        try:
            camera = parse_camera(self._cameras[name], self._rectified)
            return camera if camera.metres_per_unit else replace(camera, metres_per_unit=self._unit)
        except TokenCutError as error:
            raise add_error_source(self._source_name, error) from None

    @cached_property
    def _unit(self) -> float | None:
        """The depth unit of any other entry, such as that of the depth sensor."""
        units = {unit for _, fields in self._groups if (unit := parse_depth_unit(fields))}
        if len(units) > 1:
            raise TokenCutError(f"its entries have different depth units: {sorted(units)} m")
        return next(iter(units), None)

    def _get_hint(self) -> str:
        names = [f"#{name}" for name in self._cameras if name][:_MAX_LISTED_NAMES]
        return f"append one of {', '.join(names or [f'#{_RECTIFIED}'])} to the path"


def read_calibration(intrinsics: PathLike | Fields) -> Calibration:
    """Read "fx,fy,cx,cy", a mapping of fields, or a calibration file.

    A path may end in "#NAME", which selects one of the file's cameras, and then in "#rectified".
    """
    if isinstance(intrinsics, Mapping):
        return Calibration(intrinsics, "intrinsics")
    text = os.fspath(intrinsics)
    if (numbers := parse_number_list(text)) is not None:
        return Calibration(numbers, f"intrinsics {text!r}")
    path, selectors = os.path.expanduser(text), []
    while "#" in os.path.basename(path) and not os.path.exists(path):
        path, _, selector = path.rpartition("#")
        selectors.append(selector)
    return _decode_file(_read_file(path), path, tuple(selectors))


def read_intrinsics(intrinsics: IntrinsicsLike, depth_file: PathLike | None = None) -> Camera:
    """Return the camera of `intrinsics`. `depth_file` selects it if there is one for each frame."""
    if isinstance(intrinsics, str | os.PathLike | Mapping):
        return read_calibration(intrinsics).select_camera(depth_file)
    return Camera.of(intrinsics)


def _read_file(path: str) -> bytes:
    try:
        if os.path.getsize(path) > _MAX_FILE_MEGABYTES << 20:
            raise TokenCutError(f"{path} is not a calibration: it exceeds {_MAX_FILE_MEGABYTES} MB")
        return Path(path).read_bytes()
    except OSError as error:
        raise TokenCutError(
            f"intrinsics must be fx,fy,cx,cy or a calibration file, got {path!r}: {error.strerror}"
        ) from error


@lru_cache(maxsize=4)  # a program may pass the same path with every frame
def _decode_file(content: bytes, path: str, selectors: tuple[str, ...]) -> Calibration:
    try:
        document = decode_calibration(content, Path(path).suffix.lower())
    except TokenCutError as error:
        raise add_error_source(path, error) from None
    name = ".".join(selector for selector in reversed(selectors) if selector != _RECTIFIED)
    return Calibration(document, path, name, _RECTIFIED in selectors)


def _iter_groups(
    node: object, path: tuple[str, ...], inherited: Fields
) -> Iterator[tuple[tuple[str, ...], Fields]]:
    """Yield each mapping in `node` with its path. It inherits its parents' fields, such as the size."""
    if len(path) > _MAX_NESTING:
        return
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from _iter_groups(child, (*path, f"item{index}"), inherited)
    elif isinstance(node, Mapping):
        yield path, {**inherited, **node}
        if is_calibration(node):
            return
        is_camera = {name: isinstance(v, Mapping) and is_calibration(v) for name, v in node.items()}
        inherited = {**inherited, **{name: v for name, v in node.items() if not is_camera[name]}}
        for name, child in node.items():
            yield from _iter_groups(child, (*path, str(name)), inherited)
