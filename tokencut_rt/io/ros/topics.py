"""Topic naming conventions of image_transport and image_pipeline."""

import re

_TRANSPORTS = (
    *("compressed", "compressedDepth", "zstd", "avif", "depthz"),
    *("ffmpeg", "foxglove", "h264", "h265", "svtav1", "theora"),
)


def get_base_topic(topic: str) -> str:
    """Return `topic` without its transport suffix: /camera/image for /camera/image/compressed."""
    base, _, last = topic.rpartition("/")
    return base if base and last in _TRANSPORTS else topic


def get_camera_info_topic(image_topic: str) -> str:
    if image_topic.endswith("/image/data"):  # in a recording of the RealSense SDK
        return image_topic.removesuffix("/image/data") + "/info/camera_info"
    return get_base_topic(image_topic).rpartition("/")[0] + "/camera_info"


def is_compressed(topic: str) -> bool:
    return topic.endswith(("compressed", "compressedDepth", "/zstd"))


def is_rectified(image_topic: str) -> bool:
    """Return True unless the name `image_topic` indicates a raw image, as depth_image_proc assumes."""
    words = set(re.split(r"[/_]", image_topic.lower()))
    if words & {"rect", "rectified", "undistorted"}:
        return True
    debayered = get_base_topic(image_topic).endswith(("/image_color", "/image_mono"))
    return not (debayered or words & {"raw", "unrect", "unrectified", "distorted"})


def is_aligned(image_topic: str, image_frame: str, depth_topic: str, depth_frame: str) -> bool:
    """Return whether the depth image is registered to the image's optical frame."""
    if not (image_frame and depth_frame) or image_frame == depth_frame:
        return True
    same_camera = image_topic.split("/")[:2] == depth_topic.split("/")[:2]
    return same_camera and is_named_aligned(depth_topic)


def is_named_aligned(depth_topic: str) -> bool:
    return bool(re.search("(?<!un)(aligned|registered)", depth_topic))
