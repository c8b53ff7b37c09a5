"""Conversion of results to ROS 2 messages.

`types` is a namespace of the message classes, so that this module does not import ROS at run time.
"""

from __future__ import annotations

import array
from types import SimpleNamespace as Types
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.runtime.structures.video_result import LiveDetections

if TYPE_CHECKING:
    from diagnostic_msgs.msg import DiagnosticArray
    from geometry_msgs.msg import PoseArray
    from sensor_msgs.msg import Image
    from std_msgs.msg import Header
    from vision_msgs.msg import Detection2DArray, Detection3DArray, ObjectHypothesisWithPose


def build_detections_2d(types: Types, header: Header, result: LiveDetections) -> Detection2DArray:
    message, fields = types.Detection2DArray(header=header), _build_object_fields(types, result)
    for index, (left, top, right, bottom) in enumerate(result.xyxy.astype(float).tolist()):
        detection = types.Detection2D(header=header, **fields[index])
        centre = detection.bbox.center.position
        centre.x, centre.y = (left + right) / 2, (top + bottom) / 2
        detection.bbox.size_x, detection.bbox.size_y = right - left, bottom - top
        message.detections.append(detection)
    return message


def build_detections_3d(types: Types, header: Header, result: LiveDetections) -> Detection3DArray:
    """Build each object's oriented box. The box's pose is also the object's pose."""
    assert result.placement is not None
    box = result.placement.box
    return _build_boxes_3d(types, header, result, np.hstack([box.centre, box.quaternion, box.size]))


def build_grasps(types: Types, header: Header, result: LiveDetections) -> Detection3DArray:
    """Build each object's grasp, as a degenerate box: the line segment between the fingers."""
    assert result.placement is not None
    grasp = result.placement.grasp
    boxes = np.hstack([grasp.position, grasp.quaternion, np.outer(grasp.width, [0, 1, 0])])
    return _build_boxes_3d(types, header, result, boxes)


def build_grasp_poses(types: Types, header: Header, result: LiveDetections) -> PoseArray:
    """Build the grasp poses as a message type that RViz draws without a plug-in."""
    poses = [detection.bbox.center for detection in build_grasps(types, header, result).detections]
    return types.PoseArray(header=header, poses=poses)


def build_mask_image(types: Types, header: Header, result: LiveDetections) -> Image:
    return _build_image(types, header, result.mask * np.uint8(255), "mono8")


def build_label_image(types: Types, header: Header, result: LiveDetections) -> Image:
    """Build an image of object ids, with 0 for background. Ids overflow 16 bits within days."""
    return _build_image(types, header, result.labels.astype("<i4"), "32SC1")


def build_overlay_image(types: Types, header: Header, result: LiveDetections) -> Image:
    return _build_image(types, header, result.plot(), "rgb8")


def build_diagnostics(
    types: Types, header: Header, name: str, values: dict[str, object], warning: str | None
) -> DiagnosticArray:
    status = types.DiagnosticStatus(name=name, message=warning or "running")
    status.level = types.DiagnosticStatus.WARN if warning else types.DiagnosticStatus.OK
    status.values = [types.KeyValue(key=key, value=str(value)) for key, value in values.items()]
    return types.DiagnosticArray(header=header, status=[status])


def _build_image(types: Types, header: Header, pixels: np.ndarray, encoding: str) -> Image:
    message = types.Image(header=header, encoding=encoding, step=pixels[0].nbytes)
    message.height, message.width = pixels.shape[:2]
    message.data = array.array("B", pixels.tobytes())  # rclpy validates other types byte by byte
    return message


def _build_boxes_3d(
    types: Types, header: Header, result: LiveDetections, boxes: np.ndarray
) -> Detection3DArray:
    """Convert (objects, 10) rows of position, quaternion and size, in pick order. Skip NaN rows."""
    assert result.placement is not None
    message, order = types.Detection3DArray(header=header), result.placement.pick_order
    fields, blockers = _build_object_fields(types, result), result.placement.pick_blockers
    for index in order[np.isfinite(boxes[order]).all(1)].tolist():
        detection = types.Detection3D(header=header, **fields[index])
        pose, size, values = detection.bbox.center, detection.bbox.size, boxes[index].tolist()
        pose.position.x, pose.position.y, pose.position.z = values[:3]
        pose.orientation.x, pose.orientation.y, pose.orientation.z, pose.orientation.w = values[3:7]
        size.x, size.y, size.z = values[7:]
        for entry in detection.results:
            entry.pose.pose = pose
        for blocker in blockers[index]:  # with score 0, so that none is taken for the class
            detection.results.append(_build_hypothesis(types, f"blocked:{blocker}", 0.0))
        message.detections.append(detection)
    return message


def _build_object_fields(types: Types, result: LiveDetections) -> list[dict[str, object]]:
    """Return each object's id and hypotheses: its class if one matches, and then its confidence."""
    arrays = result.ids, result.class_scores, result.confidence
    fields: list[dict[str, object]] = []
    for name, object_id, class_score, confidence in zip(result.class_names, *arrays, strict=True):
        entries = [] if name is None else [_build_hypothesis(types, name, class_score)]
        entries.append(_build_hypothesis(types, "object", confidence))
        fields.append({"id": str(object_id), "results": entries})
    return fields


def _build_hypothesis(types: Types, class_id: str, score: float) -> ObjectHypothesisWithPose:
    entry = types.ObjectHypothesisWithPose()
    entry.hypothesis.class_id, entry.hypothesis.score = class_id, float(score)
    return entry
