"""The ROS node's latency from image to labels, against a direct call: `bash .ci/ros.sh bench`."""

import socket
import threading
from functools import partial

import rclpy
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from benchmarks.common import create_cpu_cut, load_sample_image, save_results
from benchmarks.timing import time_interleaved
from tests.ros.test_node import PeerNode, spin_in_thread, start_node_process
from tests.support.ros_messages import make_image_fields
from tokencut_rt.models.detector import SHIPPED_BACKBONE

SIZES = {"640 x 480": (480, 640), "1080p": (1080, 1920)}
PARAMETERS = {"cut.preset": "objects", "cut.size": "auto", "cut.backbone": SHIPPED_BACKBONE}


def measure_latency(peer: PeerNode) -> dict[str, dict[str, float]]:
    cut, received, results = create_cpu_cut(preset="objects"), threading.Semaphore(0), {}
    peer.subscribe_to_topic(Detection2DArray, "detections")
    peer.create_publisher(Image, "/image")
    peer.node.create_subscription(Image, "/tokencut/labels", lambda _: received.release(), 10)

    def run_round_trip(fields: dict[str, object]) -> None:
        peer.publish_message("/image", fields)
        if not received.acquire(timeout=30):
            raise SystemExit("the node published no labels within 30 s")

    for name, size_hw in SIZES.items():
        frame = load_sample_image(size_hw, "coins")
        fields = make_image_fields(frame, "rgb8")
        peer.publish_until_result("/image", fields)
        while received.acquire(timeout=1):
            pass
        node_call, direct_call = partial(run_round_trip, fields), lambda rgb=frame: cut(rgb).labels
        results[name] = time_interleaved({"node": node_call, "bare call": direct_call})
    return results


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("DDS multicasts, so run this with `bash .ci/ros.sh bench`")
    rclpy.init()
    with (
        start_node_process(PARAMETERS) as process,
        spin_in_thread(rclpy.create_node("peer")) as node,
    ):
        try:
            save_results("node, milliseconds", measure_latency(PeerNode(node)))
        finally:
            process.terminate()
