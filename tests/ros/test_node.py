"""The node under real rclpy. `bash .ci/ros.sh` installs it and runs these tests on loopback."""

import array
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import PIL.Image
import pytest

from tests.support.footage import render_frame
from tests.support.galleries import SCENE_HW, SCENE_POINTS, render_sprites, write_class_directories
from tests.support.ros_messages import (
    encode_video_packets,
    make_camera_info_fields,
    make_compressed_depth_fields,
    make_compressed_fields,
    make_image_fields,
)
from tests.support.samples import BACKBONE, ROOT, load_photo
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

pytestmark = pytest.mark.slow
if find_spec("rclpy"):
    import rclpy
    from diagnostic_msgs.msg import DiagnosticArray
    from geometry_msgs.msg import Point, PoseArray, TransformStamped
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.parameter import Parameter
    from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image
    from std_msgs.msg import Empty, Int32, String
    from tf2_msgs.msg import TFMessage
    from vision_msgs.msg import BoundingBox2D, Detection2DArray, Detection3DArray

PACKAGE_DIRECTORY = ROOT / "ros" / "tokencut_ros"
SMALL_PARAMETERS = {
    "warmup_size": [224, 160],
    "cut.size": 224,
    "cut.device": "cpu",
    "cut.backbone": BACKBONE,
}
DETECTOR_PARAMETERS = {
    "cut.preset": "objects",
    "cut.backbone": SHIPPED_BACKBONE,
    "warmup_size": [224, 112],
}
RGB, MASK = render_frame(10)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.02)
    return result


@contextmanager
def spin_in_thread(node):
    executor, stop = SingleThreadedExecutor(), threading.Event()
    executor.add_node(node)

    def run_executor():
        while not stop.is_set():
            executor.spin_once(timeout_sec=0.1)

    thread = threading.Thread(target=run_executor)
    thread.start()
    try:
        yield node
    finally:
        stop.set()
        thread.join()
        executor.shutdown()
        node.destroy_node()


class PeerNode:
    """Publishes the inputs of the node under test, and records its outputs."""

    def __init__(self, node):
        self.node, self.received, self.publishers, self.stamp = node, defaultdict(list), {}, 0

    def subscribe_to_topic(self, msg_type, name):
        topic = name if name.startswith("/") else f"/tokencut/{name}"
        self.node.create_subscription(msg_type, topic, self.received[name].append, 50)

    def create_publisher(self, msg_type, topic, qos=10):
        self.publishers[topic] = self.node.create_publisher(msg_type, topic, qos)
        wait_until(self.publishers[topic].get_subscription_count)

    def destroy_publisher(self, topic):
        self.node.destroy_publisher(self.publishers.pop(topic))

    def publish_message(self, topic, fields, frame_id="camera"):
        publisher = self.publishers[topic]
        for name, code in (("data", "B"), ("d", "d")):
            if name in fields:
                fields = fields | {name: array.array(code, fields[name].tobytes())}
        message = publisher.msg_type(**fields)
        message.header.stamp.sec, message.header.frame_id = self.stamp, frame_id
        publisher.publish(message)

    def get_result(self, name="detections"):
        """Return the output with the current stamp, or None if it has not arrived."""
        return next((m for m in self.received[name] if m.header.stamp.sec == self.stamp), None)

    def request_result(self, topic, fields, name="detections"):
        """Publish one image, and wait for its result."""
        self.stamp += 1
        self.publish_message(topic, fields)
        return wait_until(lambda: self.get_result(name))

    def publish_until_result(self, topic, fields):
        """Publish repeatedly until DDS discovery completes and a result arrives."""
        first = self.stamp + 1
        while not any(m.header.stamp.sec >= first for m in self.received["detections"]):
            assert self.stamp < first + 300
            self.stamp += 1
            self.publish_message(topic, fields)
            time.sleep(0.2)

    def get_subscription_reliabilities(self, topic):
        subscriptions = self.node.get_subscriptions_info_by_topic(topic)
        return [subscription.qos_profile.reliability.name for subscription in subscriptions]

    def wait_for_diagnostic(self, text):
        reports = self.received["/diagnostics"]
        wait_until(lambda: any(text in report.status[0].message for report in reports))
        reports.clear()


@pytest.fixture
def peer(monkeypatch):
    pytest.importorskip("rclpy")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("DDS multicasts, so this runs only where there is no network: use .ci/ros.sh")
    monkeypatch.syspath_prepend(PACKAGE_DIRECTORY)
    rclpy.init()
    with spin_in_thread(rclpy.create_node("robot")) as node:
        peer = PeerNode(node)
        peer.subscribe_to_topic(Detection2DArray, "detections")
        peer.subscribe_to_topic(DiagnosticArray, "/diagnostics")
        yield peer
    rclpy.shutdown()


def build_ros_arguments(parameters, **remappings):
    arguments = ["--ros-args", "--params-file", str(PACKAGE_DIRECTORY / "config" / "tokencut.yaml")]
    for flag, pairs in (("-p", SMALL_PARAMETERS | parameters), ("-r", remappings)):
        for name, value in pairs.items():
            arguments += [flag, f"{name}:={value}"]
    return arguments


def start_node_process(parameters):
    return subprocess.Popen(
        [sys.executable, "-m", "tokencut_ros.node", *build_ros_arguments(parameters)],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{PACKAGE_DIRECTORY}"},
        stderr=subprocess.PIPE,
        text=True,
    )


@contextmanager
def run_node_in_process(peer, parameters, **remappings):
    from tokencut_ros.node import TokenCutNode

    with spin_in_thread(
        TokenCutNode(cli_args=build_ros_arguments(parameters, **remappings))
    ) as node:
        for name, (publisher, _) in node.outputs.items():
            if name.removeprefix("~/") in peer.received:
                wait_until(publisher.get_subscription_count)
        yield node


def decode_pixels(message, dtype):
    return np.frombuffer(message.data, dtype).reshape(message.height, message.width, -1).squeeze()


def get_box_centre(detection):
    return detection.bbox.center.position.x, detection.bbox.center.position.y


def test_node_matches_qos_of_late_publishers_and_exits_cleanly_during_a_frame(peer):
    small = make_image_fields(RGB, "rgb8")
    large = make_image_fields(
        np.pad(RGB.repeat(6, 0).repeat(6, 1), ((60,), (288,), (0,)), "edge"), "rgb8"
    )
    assert (large["width"], large["height"]) == (1920, 1080)
    with start_node_process({"use_sim_time": True, "cut.size": 128, "preset": "fast"}) as process:
        try:
            peer.wait_for_diagnostic("no images on /image")  # though no clock is published
            peer.create_publisher(Image, "/image", qos_profile_sensor_data)
            peer.publish_until_result("/image", small)

            peer.destroy_publisher("/image")
            wait_until(lambda: peer.get_subscription_reliabilities("/image") == ["RELIABLE"])
            peer.create_publisher(Image, "/image")
            peer.publish_until_result("/image", small)
            for _ in range(6):  # best effort would lose these
                assert peer.request_result("/image", large).header.frame_id == "camera"

            for _ in range(3):
                peer.publish_message("/image", large)
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in log) == (0, False), log
    assert "the parameter preset is not used" in log


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"cut.sise": 224}, "no setting 'sise'"), ({"use_depth": "[1,"}, "use_depth")],
)
def test_invalid_parameter_exits_with_its_name(peer, parameters, cause):
    with start_node_process(parameters) as process:
        log = process.communicate(timeout=90)[1]
    assert (process.returncode, cause in log, "Traceback" in log) == (2, True, False), log


def test_node_decodes_compressed_images_and_drops_stale_frames(peer):
    topic, png = "/camera/image_raw/compressed", make_compressed_fields(RGB[:, :, ::-1], "png")
    for name in ("mask", "labels", "overlay"):
        peer.subscribe_to_topic(Image, name)
    with run_node_in_process(peer, {"compressed": True}, image="/camera/image_raw") as node:
        peer.create_publisher(CompressedImage, topic)
        peer.publish_message(topic, {"format": "png", "data": np.zeros(9, np.uint8)})
        peer.wait_for_diagnostic("not an image")

        (detection,) = peer.request_result(topic, png).detections
        mask, labels, overlay = (
            wait_until(lambda name=name: peer.get_result(name))
            for name in ("mask", "labels", "overlay")
        )
        foreground = decode_pixels(mask, np.uint8) == 255
        assert compute_mask_iou(foreground, MASK) > 0.6
        assert (decode_pixels(labels, "<i4") == foreground * int(detection.id)).all()
        assert (decode_pixels(overlay, np.uint8)[-1] == RGB[-1]).all()
        assert get_box_centre(detection) == pytest.approx((86, 80), abs=10)

        peer.received["detections"].clear()
        with node.worker._inference_lock:  # simulates a slow frame
            for _ in range(10):
                peer.stamp += 1
                peer.publish_message(topic, png)
            wait_until(lambda: node.worker._dropped_count >= 8)
        wait_until(peer.get_result)
        assert len(peer.received["detections"]) <= 2

        frames = [render_frame(10 + index)[0] for index in range(8)]
        for _, data in encode_video_packets(frames, tune="zerolatency"):
            peer.stamp += 1
            peer.publish_message(topic, {"format": "h264", "data": data})
        detection = wait_until(peer.get_result).detections[0]
        assert get_box_centre(detection) == pytest.approx((107, 80), abs=10)


def test_depth_yields_poses_and_grasps_and_depth_errors_keep_2d_results(peer):
    image, depth = "/camera/image_rect", "/camera/depth/compressedDepth"
    colour = make_image_fields(RGB, "rgb8")
    millimetres = np.where(MASK, 1000, 1500).astype(np.uint16)
    depth_fields = make_compressed_depth_fields(millimetres, "png")
    peer.subscribe_to_topic(Detection3DArray, "detections_3d")
    peer.subscribe_to_topic(Detection3DArray, "grasps")
    peer.subscribe_to_topic(PoseArray, "grasp_poses")
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    peer.publishers["/camera_info"] = peer.node.create_publisher(
        CameraInfo, "/camera_info", latched
    )
    info = make_camera_info_fields(
        MASK.shape, (300, 300, 112, 80), (200, 200, 150, 80), (-0.2, 0, 0, 0, 0)
    )
    peer.publish_message("/camera_info", info)

    with run_node_in_process(peer, {"use_depth": True}, image=image, depth=depth) as node:
        peer.create_publisher(Image, image)
        peer.create_publisher(CompressedImage, depth)
        peer.publish_message(depth, depth_fields)
        wait_until(lambda: node.worker._depth_history.can_pair(0))  # camera_info has arrived
        peer.stamp += 1
        peer.publish_message(image, colour)
        peer.publish_message(depth, depth_fields)  # after its image

        (box,) = wait_until(lambda: peer.get_result("detections_3d")).detections
        position, size = box.bbox.center.position, box.bbox.size
        assert (position.x, position.y) == pytest.approx((-64.5 / 200, 0), abs=0.04)
        assert sorted([size.x, size.y, size.z])[1] == pytest.approx(0.4, abs=0.11)
        assert box.results[0].pose.pose == box.bbox.center
        (grasp,) = wait_until(lambda: peer.get_result("grasps")).detections
        assert grasp.id == box.id == wait_until(peer.get_result).detections[0].id
        assert grasp.bbox.center.position.z == pytest.approx(1)
        assert grasp.bbox.size.y == pytest.approx(0.4, abs=0.11)
        poses = wait_until(lambda: peer.get_result("grasp_poses")).poses
        assert list(poses) == [grasp.bbox.center]

        assert len(peer.request_result(image, colour).detections) == 1
        peer.wait_for_diagnostic("past the tolerance")
        peer.stamp += 1
        peer.publish_message(depth, make_compressed_depth_fields(millimetres[::2, ::2], "png"))
        wait_until(lambda: node.worker._depth_history.can_pair(peer.stamp * 10**9))
        peer.publish_message(image, colour)
        assert len(wait_until(peer.get_result).detections) == 1
        peer.wait_for_diagnostic("the depth is 112 x 80")
        assert len(peer.received["detections_3d"]) == 1


def test_objects_are_published_in_pick_order_with_classes_and_blockers(peer, tmp_path):
    rgb, gallery = render_sprites("cat", "cup"), write_class_directories(tmp_path, {"pet": "cat"})
    millimetres = np.full(rgb.shape[:2], 500, np.uint16)
    rows, columns = np.indices(millimetres.shape)
    for name, distance in (("cat", 450), ("cup", 300)):  # 90 mm and 60 mm wide
        x, y = SCENE_POINTS[name]
        millimetres[np.hypot(columns - x, rows - y) < 40] = distance
    parameters = DETECTOR_PARAMETERS | {"use_depth": True, "intrinsics": [400, 400, 112, 56]}
    parameters |= {"cut.gallery": gallery, "cut.gripper_width": 0.08}
    for name in ("detections_3d", "grasps"):
        peer.subscribe_to_topic(Detection3DArray, name)

    def request_class_ids():
        for _ in range(3):  # until the tracks are confirmed
            peer.stamp += 1
            peer.publish_message("/depth", make_image_fields(millimetres, "16UC1"))
            peer.publish_message("/image", make_image_fields(rgb, "rgb8"))
            detections = wait_until(lambda: peer.get_result("detections_3d")).detections
        return [[entry.hypothesis.class_id for entry in item.results] for item in detections]

    with run_node_in_process(peer, parameters) as node:
        for topic in ("/image", "/depth"):
            peer.create_publisher(Image, topic)
        assert request_class_ids() == [["object"], ["pet", "object", "blocked:too_wide"]]
        (grasp,) = wait_until(lambda: peer.get_result("grasps")).detections
        assert grasp.bbox.size.y == pytest.approx(0.06, abs=0.005)

        changes = {"cut.classes": ["pet"], "cut.gripper_width": 0.11}
        for name, value in changes.items():
            assert node.set_parameters([Parameter(name, value=value)])[0].successful
        assert request_class_ids() == [["pet", "object"]]
        (detection,) = wait_until(peer.get_result).detections
        assert detection.results[0].hypothesis.class_id == "pet"


def test_unaligned_depth_is_refused_until_its_transform_arrives(peer):
    image, depth, info = "/colour/image", "/depth/image", "/depth/camera_info"
    peer.subscribe_to_topic(Detection3DArray, "detections_3d")
    # The depth camera is 0.1 m to the left, which is 20 pixels at the object's distance of 1 m.
    counts = np.where(np.roll(MASK, 20, 1), 10000, 15000).astype(np.uint16)[::2, ::2]
    transform = TransformStamped(child_frame_id="sensor")
    transform.header.frame_id, transform.transform.translation.x = "camera", -0.1
    parameters = {"use_depth": True, "intrinsics": [200, 200, 112, 80], "metres_per_unit": 0.0001}

    def request_result():
        peer.stamp += 1
        peer.publish_message(depth, make_image_fields(counts, "16UC1"), "sensor")
        peer.publish_message(image, make_image_fields(RGB, "rgb8"))
        return wait_until(peer.get_result)

    with run_node_in_process(peer, parameters, image=image, depth=depth) as node:
        for msg_type, topic in ((Image, image), (Image, depth), (CameraInfo, info)):
            peer.create_publisher(msg_type, topic)
        assert len(request_result().detections) == 1
        peer.wait_for_diagnostic("is not aligned")
        assert not peer.received["detections_3d"]

        peer.publish_message(
            info, make_camera_info_fields(counts.shape, (100, 100, 56, 40)), "sensor"
        )
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        peer.create_publisher(TFMessage, "/tf_static", latched)
        peer.publishers["/tf_static"].publish(TFMessage(transforms=[transform]))
        transforms = node.worker._depth_converter.transforms
        wait_until(lambda: transforms.find_transform("sensor", "camera") is not None)
        request_result()
        (box,) = wait_until(lambda: peer.get_result("detections_3d")).detections
    position = box.bbox.center.position
    assert (position.x / position.z, position.y) == pytest.approx((-26.5 / 200, 0), abs=0.03)


def test_prompts_and_settings_apply_at_run_time(peer):
    two_objects = make_image_fields(
        np.hstack([render_frame(10)[0], render_frame(10, sprite="coffee")[0]]), "rgb8"
    )
    left, right = (86, 80), (310, 80)

    def wait_for_centres(*centres):
        """Return whether the boxes reach `centres`. A change can take a few frames to apply."""
        for _ in range(12):
            actual = sorted(
                map(get_box_centre, peer.request_result("/image", two_objects).detections)
            )
            if len(actual) == len(centres) and np.allclose(actual, centres, atol=20):
                return True
        return False

    def set_parameter(name, value):
        return node.set_parameters([Parameter(name, value=value)])[0]

    with run_node_in_process(
        peer, {"cut.size": 256, "cut.min_confidence": 0, "cut.max_objects": 2}
    ) as node:
        peer.create_publisher(Image, "/image")
        inputs = (Point, "point"), (BoundingBox2D, "box"), (String, "prompt"), (Empty, "clear")
        for msg_type, name in inputs:
            peer.create_publisher(msg_type, f"/tokencut/{name}")
        peer.publishers["/tokencut/point"].publish(Point(x=310.0, y=80.0))
        assert wait_for_centres(right)
        box = BoundingBox2D(size_x=80.0, size_y=80.0)
        box.center.position.x, box.center.position.y = 86.0, 80.0
        peer.publishers["/tokencut/box"].publish(box)
        assert wait_for_centres(left)
        hints = '{"points": [[310, 80]], "negative_points": [[86, 80]], "box": [270, 40, 350, 120]}'
        peer.publishers["/tokencut/prompt"].publish(String(data=hints))
        assert wait_for_centres(right)
        peer.publishers["/tokencut/prompt"].publish(String(data='{"point": [86, 80]}'))
        peer.wait_for_diagnostic("keys among points")
        assert wait_for_centres(right)

        peer.publishers["/tokencut/clear"].publish(Empty())
        assert set_parameter("cut.max_objects", 1).successful
        assert set_parameter("cut.roi", [224, 0, 448, 160]).successful
        assert wait_for_centres(right)
        assert set_parameter("cut.roi", "none").successful
        assert set_parameter(
            "cut.ignore", [224.0, 0.0, 448.0, 0.0, 448.0, 160.0, 224.0, 160.0]
        ).successful
        assert wait_for_centres(left)
        assert set_parameter("cut.min_confidence", 1.0).successful
        assert wait_for_centres()

        assert set_parameter("cut.depth_range", [0.2, 1.2]).successful
        assert set_parameter("cut.gripper_width", 0.085).successful
        assert (node.cut.settings.depth_range, node.cut.settings.gripper_width) == (
            (0.2, 1.2),
            0.085,
        )

        assert "from 0 to 1" in set_parameter("cut.min_confidence", 7).reason
        assert node.get_parameter("cut.min_confidence").value == 1
        assert "read at startup" in set_parameter("use_depth", True).reason


def test_background_hides_its_objects_until_the_view_changes(peer, tmp_path, caplog):
    scene, path = render_sprites("cat", "cup"), tmp_path / "empty.png"
    PIL.Image.fromarray(scene).save(path)
    parameters = DETECTOR_PARAMETERS | {"cut.background": path}

    def count_objects(rgb):
        results = [peer.request_result("/image", make_image_fields(rgb, "rgb8")) for _ in range(3)]
        return len(results[-1].detections)

    with run_node_in_process(peer, parameters) as node:
        peer.create_publisher(Image, "/image")
        assert count_objects(scene) == 0
        assert "has moved" not in caplog.text
        for _ in range(3):  # the view is checked at least every eighth frame
            count_objects(load_photo("astronaut", SCENE_HW))
        peer.wait_for_diagnostic("does not match cut.background")
        assert node.set_parameters([Parameter("cut.background", value="none")])[0].successful
        assert count_objects(scene) == 2


def test_objects_are_added_corrected_and_removed_by_id(peer):
    image = make_image_fields(render_sprites("cat", "cup"), "rgb8")

    def send_edit(name, data, expected_names):
        """Publish an edit, and return the ids once the objects are those of `expected_names`."""
        publisher = peer.publishers[f"/tokencut/{name}"]
        publisher.publish(publisher.msg_type(data=data))

        def get_ids():
            detections = peer.request_result("/image", image).detections
            ids = {"cat" if get_box_centre(d)[0] < 112 else "cup": d.id for d in detections}
            return sorted(ids) == expected_names and ids

        return wait_until(get_ids)

    with run_node_in_process(peer, DETECTOR_PARAMETERS):
        peer.create_publisher(Image, "/image")
        for msg_type, name in ((String, "add"), (String, "correct"), (Int32, "remove")):
            peer.create_publisher(msg_type, f"/tokencut/{name}_object")
        cat_id = send_edit("add_object", '{"points": [56, 56]}', ["cat"])["cat"]
        ids = send_edit("add_object", '{"points": [168, 56]}', ["cat", "cup"])
        assert ids["cat"] == cat_id
        assert send_edit("remove_object", int(ids["cup"]), ["cat"]) == {"cat": cat_id}
        correction = f'{{"object_id": {cat_id}, "box": [128, 16, 208, 96]}}'
        assert send_edit("correct_object", correction, ["cup"]) == {"cup": cat_id}


def test_every_frame_mode_tracks_moving_object(peer):
    with run_node_in_process(peer, {"every_frame": True}):
        peer.create_publisher(Image, "/image")
        results = [
            peer.request_result("/image", make_image_fields(render_frame(i)[0], "rgb8"))
            for i in range(8, 16)
        ]
    assert get_box_centre(results[-1].detections[0]) == pytest.approx((101, 80), abs=12)
