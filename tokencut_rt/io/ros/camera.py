"""Conversion of a depth image and its calibration to a depth map that is aligned to an image."""

from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.calibration import parse_camera
from tokencut_rt.io.ros import topics
from tokencut_rt.io.ros.images import decode_depth_message
from tokencut_rt.io.ros.messages import CameraInfo
from tokencut_rt.io.ros.pairing import DepthMessages, read_frame_id
from tokencut_rt.io.ros.transforms import StaticTransforms
from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
from tokencut_rt.runtime.depth.registration import register_depth

# Two calibrations whose matrices differ by less than this fraction of fx describe the same camera.
_MAX_MATRIX_DIFFERENCE = 0.005
_MIN_AXIS_COSINE = 0.5  # below it, the views hardly overlap, or one frame is not an optical frame


@dataclass(frozen=True)
class DepthConverter:
    """Creates the depth maps for the images of `image_topic`, registering depth that is not aligned.

    `camera` replaces the image's `CameraInfo`, and `metres_per_unit` the units of REP 118.
    """

    image_topic: str
    depth_topic: str
    transforms: StaticTransforms
    rectified: bool
    camera: Camera | None = None
    metres_per_unit: float | None = None

    def create_depth_map(
        self, messages: DepthMessages, image_frame: str, size_hw: tuple[int, int]
    ) -> DepthMap:
        """Return the depth of an image of `size_hw` whose frame id is `image_frame`."""
        transform = self.find_transform(messages, image_frame)
        camera = self._get_image_camera(messages, image_frame, transform is not None)
        values = decode_depth_message(messages.depth)
        depth_hw = values.shape[0], values.shape[1]
        if transform is None and self._needs_resampling(messages, image_frame, size_hw, depth_hw):
            transform = np.eye(4)
        if transform is None:
            return DepthMap.from_array(values, camera, size_hw, self.metres_per_unit)
        depth_camera = parse_camera_info(messages.depth_info, topics.is_rectified(self.depth_topic))
        depth_camera = replace(depth_camera, metres_per_unit=camera.metres_per_unit)
        depth = DepthMap.from_array(values, depth_camera, depth_hw, self.metres_per_unit)
        return register_depth(depth, camera, size_hw, transform)

    def find_transform(self, messages: DepthMessages, image_frame: str) -> np.ndarray | None:
        """Return the transform from the depth's frame to the image's, or None if they are the same.

        Raise an error if the depth needs registration, but the data for it is missing.
        """
        depth_frame = read_frame_id(messages.depth)
        if topics.is_aligned(self.image_topic, image_frame, self.depth_topic, depth_frame):
            return None
        transform = self.transforms.find_transform(depth_frame, image_frame)
        if transform is None:
            reason = "registration needs their transform on /tf_static"
        elif transform[2, 2] < _MIN_AXIS_COSINE:
            reason = "their z axes are over 60 degrees apart"
        elif not _describes_frame(messages.depth_info, depth_frame):
            reason = f"registration needs {topics.get_camera_info_topic(self.depth_topic)}"
        else:
            return transform
        raise self._create_alignment_error(
            f"its frame_id is {depth_frame!r} and the image's is {image_frame!r}, and {reason}"
        )

    def _get_image_camera(
        self, messages: DepthMessages, image_frame: str, is_unaligned: bool
    ) -> Camera:
        if self.camera:
            return self.camera
        info = messages.image_info
        is_depth_info = is_unaligned and _describes_frame(info, read_frame_id(messages.depth))
        if info is None or (is_depth_info and not _describes_frame(info, image_frame)):
            topic = topics.get_camera_info_topic(self.image_topic)
            raise TokenCutError(
                f"the image has no camera_info, such as {topic}: publish one, or set intrinsics"
            )
        return parse_camera_info(info, self.rectified)

    def _needs_resampling(
        self,
        messages: DepthMessages,
        image_frame: str,
        size_hw: tuple[int, int],
        depth_hw: tuple[int, int],
    ) -> bool:
        """Return whether depth that has the image's frame has another field of view or size."""
        depth, image_info, info = messages
        depth_frame, is_same_size = read_frame_id(depth), depth_hw == size_hw
        # A driver that aligns depth in place may still publish the depth sensor's calibration.
        if not _describes_frame(info, depth_frame) or image_info is None:
            return False
        if is_same_size and topics.is_named_aligned(self.depth_topic):
            return False
        if _has_baseline(image_info) and not _has_baseline(info):
            raise self._create_alignment_error("the image is from a stereo pair's second camera")
        try:
            first = parse_camera_info(image_info, self.rectified).scale_to_size(size_hw)
            second = parse_camera_info(info, self.rectified).scale_to_size(depth_hw)
        except TokenCutError:  # an unusable calibration is no evidence against alignment
            return False
        differences = [getattr(first, n) - getattr(second, n) for n in ("fx", "fy", "cx", "cy")]
        if is_same_size and max(map(abs, differences)) <= _MAX_MATRIX_DIFFERENCE * first.fx:
            return False
        if not (image_frame and read_frame_id(info)):
            raise self._create_alignment_error("their calibrations differ, and name no frame_id")
        return True

    def _create_alignment_error(self, reason: str) -> TokenCutError:
        return TokenCutError(
            f"{self.depth_topic} is not aligned to {self.image_topic}: {reason}; "
            "use the driver's aligned depth topic"
        )


def parse_camera_info(info: CameraInfo, rectified: bool) -> Camera:
    """Return the camera of `info`: from P if `rectified`, and otherwise from K and D."""
    names = "width", "height", "distortion_model", "k", "d", "p", "binning_x", "binning_y"
    roi = {name: getattr(info.roi, name) for name in ("x_offset", "y_offset", "width", "height")}
    try:
        return parse_camera(
            {name: _get_field(info, name) for name in names} | {"roi": roi}, rectified
        )
    except TokenCutError as error:
        raise TokenCutError(f"camera_info: {error}") from None


def _describes_frame(info: "CameraInfo | None", frame_id: str) -> bool:
    return info is not None and read_frame_id(info) in (frame_id, "")


def _has_baseline(info: CameraInfo) -> bool:
    return bool(np.asarray(_get_field(info, "p"))[[3, 7]].any())


def _get_field(info: CameraInfo, name: str) -> object:
    """Return the field `name`. ROS 1 has upper-case names for the matrices."""
    return getattr(info, name if hasattr(info, name) else name.upper())
