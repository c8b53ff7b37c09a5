"""Static types of ROS messages. The classes that rosbags generates have the same fields."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from sensor_msgs import msg
    from tf2_msgs import msg as tf2_msg

ImageMessage: TypeAlias = "msg.Image | msg.CompressedImage"
CameraInfo: TypeAlias = "msg.CameraInfo"
CameraMessage: TypeAlias = "ImageMessage | CameraInfo"
TransformMessage: TypeAlias = "tf2_msg.TFMessage"
