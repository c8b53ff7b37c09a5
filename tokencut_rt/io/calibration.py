"""Conversion of a calibration's named fields to a `Camera`, for files, bags and the ROS node."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.depth.camera import Camera, to_flat_floats

# Each tuple has the names that tools give to one field. Case and punctuation are ignored.
_MATRIX_NAMES = (
    "k",  # ROS's CameraInfo
    "camera_matrix",  # OpenCV, and ROS's calibration files
    "mtx",  # OpenCV's Python tutorial
    "cam_K",  # BOP
    "intrinsic_matrix",  # Open3D
    "intrinsics",  # Kalibr
)
_PROJECTION_NAMES = "p", "projection_matrix"
_CX_NAMES, _CY_NAMES = ("cx", "ppx", "x_offset"), ("cy", "ppy", "y_offset")
_WIDTH_NAMES = "width", "image_width", "img_width", "w"
_HEIGHT_NAMES = "height", "image_height", "img_height", "h"
_SIZE_NAMES = "resolution", "image_size"
_DISTORTION_NAMES = (
    *("d", "dist", "distortion", "coeffs"),
    *("distortion_coefficients", "distortion_coeffs", "dist_coeffs", "dist_coeff"),
)
_COEFFICIENT_NAMES = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4"
_METRES_NAMES = "metres_per_unit", "meters_per_unit"
_SCALE_NAMES = "depth_scale", "depth_units", "depth_unit", "depth_factor", "factor_depth"
# A field whose name matches this changes the geometry, so it must not be ignored.
_GEOMETRY_PATTERN = re.compile(
    r"distor|^dist(?!ance)|coef|skew|fisheye|binning|^crop|^[kps]\d$|^xi$|^(im(ag)?e?|img|frame)(size|shape)$"
    r"|^scale$|depth.*(scale|unit|factor)|(scale|factor).*depth"
)

# librealsense projects with its three Brown-Conrady models in OpenCV's direction, despite the name
# "inverse". They differ by less than 0.01 pixels for a D455. The digits are its enum's values.
_OPENCV_MODELS = re.compile(
    r"|plumbbob|rationalpolynomial|radtan|radialtangential|opencv|pinhole"
    r"|(inverse|modified)?brownconrady|[124]"
)
_FISHEYE_MODELS = re.compile(r"equidistant|equi|(opencv)?fisheye|kannalabrandt4?|5")
_BOOLEANS = {"true": 1.0, "false": 0.0}

Fields = Mapping[str, object]


def is_calibration(fields: Fields) -> bool:
    """Return whether `fields` itself has a camera matrix or a focal length."""
    reader = _FieldReader(fields)
    values = reader.get_values("fx", *_MATRIX_NAMES, *_PROJECTION_NAMES).values()
    return any(not isinstance(value, Mapping) for value in values)


def parse_camera(fields: Fields, rectified: bool = False) -> Camera:
    """Build the camera that `fields` describes, or raise an error that names an unusable field.

    If `rectified`, the image is the output of rectification, which the projection matrix describes.
    """
    reader = _FieldReader(fields)
    _check_projection_model(reader)
    matrix, projection = _read_matrix(reader), reader.read_array(*_PROJECTION_NAMES)
    if projection is not None and not projection.any():  # some drivers set only one of K and P
        projection = None
    if projection is not None and (rectified or matrix is None):
        matrix, rectified = _to_matrix(projection), True
    if matrix is None:
        raise TokenCutError("the camera matrix is missing or zero: the camera is not calibrated")
    distortion, model = _read_distortion(reader)
    camera = Camera.of(matrix) if rectified else _add_distortion(matrix, distortion, model)
    camera = replace(camera, size_hw=_read_size(reader), metres_per_unit=_read_depth_unit(reader))
    camera = _apply_crop_and_binning(camera, reader)
    reader.check_unread_fields()
    return camera


def parse_depth_unit(fields: Fields) -> float | None:
    """Return the metres in one depth unit, if `fields` states it."""
    return _read_depth_unit(_FieldReader(fields))


class _FieldReader:
    """Looks fields up by any of their names, and records which ones were read."""

    def __init__(self, fields: Fields) -> None:
        self._fields = [(_normalise_name(name), name, value) for name, value in fields.items()]
        self._read_keys: set[str] = set()

    def get_values(self, *names: str) -> dict[str, object]:
        """Return the non-empty fields that have one of `names`, by their stored names."""
        keys = set(map(_normalise_name, names))
        self._read_keys |= keys
        found = {name: _unwrap_matrix(value) for key, name, value in self._fields if key in keys}
        return {name: value for name, value in found.items() if not _is_null(value)}

    def read_array(self, *names: str) -> np.ndarray | None:
        values = self.get_values(*names)
        return _merge_arrays({name: _to_array(name, value) for name, value in values.items()})

    def read_number(self, *names: str) -> float | None:
        array = self.read_array(*names)
        if array is not None and len(array) != 1:
            raise TokenCutError(f"{names[0]} must be one number, got {array.tolist()}")
        return None if array is None else float(array[0])

    def read_group(self, *names: str) -> None:
        """Add the members of each mapping that has one of `names` to the fields."""
        for name, value in self.get_values(*names).items():
            if isinstance(value, Mapping):
                others = [field for field in self._fields if field[1] != name]
                self._fields = others + _FieldReader(value)._fields

    def check_unread_fields(self) -> None:
        for key, name, value in self._fields:
            is_relevant = key not in self._read_keys and _GEOMETRY_PATTERN.search(key)
            if is_relevant and not _is_null(value) and _to_floats(_unwrap_matrix(value)).any():
                raise TokenCutError(
                    f"the field {name!r} is not supported, and ignoring it could misplace objects: "
                    "remove it, or use the names of ROS's camera_info and metres_per_unit"
                )


def _read_matrix(reader: _FieldReader) -> np.ndarray | None:
    """Return the camera matrix as 9 row-major values, or None if it is missing or zero."""
    matrices = {}
    for name, value in reader.get_values(*_MATRIX_NAMES).items():
        if not isinstance(value, Mapping) and (values := _to_array(name, value)).any():
            is_column_major = _normalise_name(name) == "intrinsicmatrix" and len(values) == 9
            if is_column_major and not values[[2, 5]].any():
                values = values.reshape(3, 3).T.ravel()
            matrices[name] = _to_matrix(values)
    skew = reader.read_number("skew")
    if fx := reader.read_number("fx"):
        fy, cx, cy = (reader.read_number(*names) for names in (("fy",), _CX_NAMES, _CY_NAMES))
        if fy is None or cx is None or cy is None:
            raise TokenCutError(f"expected fx, fy, cx and cy, got {fx}, {fy}, {cx} and {cy}")
        matrices["fx, fy, cx, cy"] = _to_matrix(np.array([fx, fy, cx, cy]))
    matrix = _merge_arrays(matrices)
    if matrix is not None and skew:
        matrix[1] = skew
    return matrix


def _check_projection_model(reader: _FieldReader) -> None:
    """Reject the omnidirectional models of Kalibr, which prepend parameters to the pinhole's."""
    for name, model in reader.get_values("camera_model").items():
        if _normalise_name(str(model)) in ("omni", "mei", "ds", "eucm"):
            raise TokenCutError(f"{name} must be pinhole, got {model!r}: use a rectified image")


def _to_matrix(values: np.ndarray) -> np.ndarray:
    """Convert (fx, fy, cx, cy), or a 3 x 3, 3 x 4 or 4 x 4 matrix, to 9 row-major values."""
    if len(values) == 4:
        fx, fy, cx, cy = values
        return np.array([fx, 0, cx, 0, fy, cy, 0, 0, 1])
    if len(values) in (12, 16):  # the fourth column is a stereo baseline, which changes no ray
        return values.reshape(-1, 4)[:3, :3].ravel()
    if len(values) != 9:
        raise TokenCutError(
            f"intrinsics must be fx,fy,cx,cy or a 3 x 3 camera matrix, got {len(values)} numbers"
        )
    return values.copy()


def _read_distortion(reader: _FieldReader) -> tuple[np.ndarray, str]:
    """Return the coefficients in OpenCV's order, and the name of their model."""
    reader.read_group(*_DISTORTION_NAMES)
    names = ("distortion_model", "distortion_type", "model", "camera_model")
    models = [model for name in names for model in reader.get_values(name).values()]
    model = (
        "fisheye" if reader.read_number("fisheye_model", "fisheye") else str(next(iter(models), ""))
    )

    values = reader.get_values(*_DISTORTION_NAMES)
    arrays = {name: _to_array(name, value) for name, value in values.items()}
    order = ("k1", "k2", "k3", "k4") if _is_fisheye(model) else _COEFFICIENT_NAMES
    named = {name: reader.read_number(name) for name in order}
    if not model and named["k4"] and named["p1"] is None:
        raise TokenCutError("k1 to k4 need a distortion_model: equidistant or rational_polynomial")
    if any(named.values()):
        arrays["k1, k2, ..."] = np.array([value or 0 for value in named.values()], float)
    coefficients = _merge_arrays(arrays)
    return np.zeros(0) if coefficients is None else coefficients, model


def _add_distortion(matrix: np.ndarray, coefficients: np.ndarray, model: str) -> Camera:
    if _is_fisheye(model):  # librealsense stores five coefficients for every model
        significant = np.trim_zeros(coefficients, "b")
        return Camera.of(matrix, np.pad(significant, (0, max(0, 4 - len(significant)))), True)
    if coefficients.any() and not _OPENCV_MODELS.fullmatch(_normalise_model(model)):
        raise TokenCutError(
            "distortion_model must be plumb_bob, rational_polynomial or equidistant, or an "
            f"equivalent, got {model!r} with {coefficients.tolist()}: use a rectified image"
        )
    return Camera.of(matrix, coefficients.tolist())


def _read_size(reader: _FieldReader) -> tuple[int, int] | None:
    reader.read_group(*_SIZE_NAMES)
    width, height = reader.read_number(*_WIDTH_NAMES), reader.read_number(*_HEIGHT_NAMES)
    sizes = {name: _to_array(name, size) for name, size in reader.get_values(*_SIZE_NAMES).items()}
    if width or height:
        sizes["width, height"] = np.array([width or 0, height or 0])
    size = _merge_arrays(sizes)
    if size is None or not size.any():
        return None
    if len(size) != 2 or size.min() < 1 or (size % 1).any():
        raise TokenCutError(f"the image size must be a width and a height, got {size.tolist()}")
    return int(size[1]), int(size[0])


def _read_depth_unit(reader: _FieldReader) -> float | None:
    """Return the metres in one depth unit.

    Three conventions use the name depth_scale, and their values do not overlap: RealSense stores
    metres per count (0.001), BOP millimetres per count (0.1 or 1), and Open3D counts per metre (1000).
    """
    unit, scale = reader.read_number(*_METRES_NAMES), reader.read_number(*_SCALE_NAMES)
    if unit is not None and unit <= 0:
        raise TokenCutError(f"metres_per_unit must be above 0, got {unit}")
    if unit or scale is None:
        return unit
    if scale <= 0 or 10 < scale < 100:
        raise TokenCutError(f"depth_scale={scale:g} is ambiguous: replace it with metres_per_unit")
    return scale if scale < 0.01 else scale / 1000 if scale <= 10 else 1 / scale


def _apply_crop_and_binning(camera: Camera, reader: _FieldReader) -> Camera:
    """Convert a calibration in full-sensor pixels, as REP 104 defines it, to the image's pixels."""
    binning_x, binning_y = (reader.read_number(f"binning_{axis}") or 1 for axis in "xy")
    roi = next(iter(reader.get_values("roi").values()), {})
    if not isinstance(roi, Mapping) or (roi and "x_offset" not in roi):
        raise TokenCutError(f"roi must have x_offset, y_offset, width and height, got {roi!r}")
    names = "x_offset", "y_offset", "width", "height"
    left, top, width, height = map(_FieldReader(roi).read_number, names)
    full_height, full_width = camera.size_hw or (0, 0)
    size_hw = int((height or full_height) // binning_y), int((width or full_width) // binning_x)
    if min(binning_x, binning_y) < 1 or min(size_hw) < 0:
        raise TokenCutError(f"invalid binning {binning_x:g} x {binning_y:g} or roi {roi!r}")
    return replace(
        camera,
        fx=camera.fx / binning_x,
        fy=camera.fy / binning_y,
        cx=(camera.cx - (left or 0)) / binning_x,
        cy=(camera.cy - (top or 0)) / binning_y,
        skew=camera.skew / binning_x,
        size_hw=size_hw if all(size_hw) else None,
    )


def _merge_arrays(arrays: dict[str, np.ndarray]) -> np.ndarray | None:
    """Return the first of `arrays`, which are copies of one field and must agree up to rounding."""
    if len(arrays) > 1:
        first, *others = (np.trim_zeros(array, "b") for array in arrays.values())
        if not all(len(a) == len(first) and np.allclose(a, first, 1e-3, 1e-4) for a in others):
            raise TokenCutError(f"the fields {' and '.join(map(repr, arrays))} disagree")
    return next(iter(arrays.values()), None)


def _to_array(name: str, value: object) -> np.ndarray:
    array = _to_floats(value)
    if not np.isfinite(array).all():
        raise TokenCutError(f"{name} must be finite numbers, got {value!r:.200}")
    return array


def _to_floats(value: object) -> np.ndarray:
    return to_flat_floats(_BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value)


def _unwrap_matrix(value: object) -> object:
    """Return the elements of a matrix that ROS or OpenCV stored with its shape."""
    return value["data"] if isinstance(value, Mapping) and "data" in value else value


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and value in ("", "~", "null"))


def _is_fisheye(model: str) -> bool:
    return bool(_FISHEYE_MODELS.fullmatch(_normalise_model(model)))


def _normalise_model(model: str) -> str:
    return re.sub("^(rs2)?distortion", "", _normalise_name(model))


@lru_cache(maxsize=256)  # the node parses a calibration for every frame
def _normalise_name(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())
