"""The ROS 2 node: topics, parameters and timers. Inference is in `tokencut_rt.ros`."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from types import SimpleNamespace

import rclpy
from diagnostic_msgs import msg as diagnostic_msgs
from geometry_msgs import msg as geometry_msgs
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.logging import get_logger
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Empty, Header, Int32, String
from tf2_msgs.msg import TFMessage
from vision_msgs import msg as vision_msgs

from tokencut_ros.subscriptions import MatchingSubscription
from tokencut_rt import LiveDetections, TokenCut, TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.ros import topics
from tokencut_rt.ros import messages
from tokencut_rt.ros.parameters import CUT_PREFIX, DYNAMIC_SETTINGS, NodeOptions, parse_cut_settings
from tokencut_rt.ros.worker import InferenceWorker, warm_up_pipeline

TYPES = SimpleNamespace(
    **vars(diagnostic_msgs) | vars(geometry_msgs) | vars(vision_msgs), Image=Image
)
OUTPUTS = {
    "~/detections": (vision_msgs.Detection2DArray, messages.build_detections_2d),
    "~/mask": (Image, messages.build_mask_image),
    "~/labels": (Image, messages.build_label_image),
    "~/overlay": (Image, messages.build_overlay_image),
}
DEPTH_OUTPUTS = {
    "~/detections_3d": (vision_msgs.Detection3DArray, messages.build_detections_3d),
    "~/grasps": (vision_msgs.Detection3DArray, messages.build_grasps),
    "~/grasp_poses": (geometry_msgs.PoseArray, messages.build_grasp_poses),
}
# The worker keeps only the latest image. The DDS queue needs a few entries, or a new image would
# evict one whose lost fragments are being retransmitted.
RAW_QUEUE_DEPTH = 5
VIDEO_QUEUE_DEPTH = 30  # video cannot be decoded once a packet is lost
EDIT_QUEUE_DEPTH = 100  # each edit counts, whereas a prompt replaces the previous one
STATIC_TRANSFORM_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)  # tf2's
QOS_POLL_SECONDS = 0.1
RCLPY_PARAMETERS = ("use_sim_time", "start_type_description_service", "qos_overrides")


class TokenCutNode(Node):
    def __init__(self, **node_options: object) -> None:
        self.resources = ExitStack()  # rclpy also destroys a node that failed to start
        super().__init__(
            "tokencut", automatically_declare_parameters_from_overrides=True, **node_options
        )
        overrides = {name: p.value for name, p in self.get_parameters_by_prefix("").items()}
        options = NodeOptions.from_parameters(overrides)
        self.cut = self.resources.enter_context(TokenCut(**parse_cut_settings(overrides)))
        try:
            warm_up_pipeline(self.cut, options)
        except TokenCutError as error:  # for example, `roi` lies outside `warmup_size`
            self.log_warning(f"warm-up failed; set warmup_size to the camera's size: {error}")
        self.declare_node_parameters(overrides, options)

        self.outputs = {
            name: (self.create_publisher(msg_type, name, 1 if msg_type is Image else 10), build)
            for name, (msg_type, build) in (OUTPUTS | DEPTH_OUTPUTS).items()
            if options.use_depth or name in OUTPUTS
        }
        self.diagnostics = self.create_publisher(TYPES.DiagnosticArray, "/diagnostics", 10)

        # A remapping of `image` does not reach `image/compressed` unless it is applied first.
        image, depth = self.resolve_topic_name("image"), self.resolve_topic_name("depth")
        if options.compressed and not topics.is_compressed(image):
            image = self.resolve_topic_name(f"{image}/compressed")
        worker = InferenceWorker(self.cut, options, image, depth, self.on_result, self.log_warning)
        self.worker = worker
        self.resources.callback(worker.close)
        self.inputs = [self.subscribe_to_images(image, worker.on_image, options.compressed)]
        if options.use_depth:
            self.subscribe_to_depth(depth)
        self.create_subscription(TYPES.Point, "~/point", worker.on_point, 1)
        self.create_subscription(TYPES.BoundingBox2D, "~/box", worker.on_box, 1)
        self.create_subscription(String, "~/prompt", worker.on_prompt, 1)
        self.create_subscription(Empty, "~/clear", worker.on_clear, 1)
        for msg_type, name, callback in (
            (String, "~/add_object", worker.on_add_object),
            (String, "~/correct_object", worker.on_correct_object),
            (Int32, "~/remove_object", worker.on_remove_object),
        ):
            self.create_subscription(msg_type, name, callback, EDIT_QUEUE_DEPTH)
        self.add_on_set_parameters_callback(self.on_parameters)

        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # simulated time may be paused
        self.create_timer(QOS_POLL_SECONDS, self.update_subscription_qos, clock=steady_clock)
        self.create_timer(1.0, self.publish_diagnostics, clock=steady_clock)
        self.get_logger().info(f"following {image} with {self.cut.engine}")

    def declare_node_parameters(self, overrides: dict[str, object], options: NodeOptions) -> None:
        """Declare every parameter with its value, and warn about unused `overrides`."""
        values = asdict(options) | {
            CUT_PREFIX + name: getattr(self.cut.settings, name) for name in DYNAMIC_SETTINGS
        }
        for name, value in values.items():
            # A threshold may change from 0 to 0.5, and a region from a list to a file name.
            descriptor = ParameterDescriptor(dynamic_typing=True)
            if name in overrides:
                self.set_descriptor(name, descriptor)
            else:
                self.declare_parameter(name, "none" if value is None else value, descriptor)
        for name in overrides:
            if name not in values and not name.startswith((CUT_PREFIX, *RCLPY_PARAMETERS)):
                self.get_logger().warning(
                    f"the parameter {name} is not used; prefix settings with cut., as in cut.preset"
                )

    def subscribe_to_images(
        self, topic: str, callback: Callable[[Image], None], compressed: bool = False
    ) -> MatchingSubscription:
        if compressed or topics.is_compressed(topic):
            return MatchingSubscription(self, CompressedImage, topic, callback, VIDEO_QUEUE_DEPTH)
        return MatchingSubscription(self, Image, topic, callback, RAW_QUEUE_DEPTH)

    def subscribe_to_depth(self, topic: str) -> None:
        """Subscribe to the depth `topic`, and to the data that its registration needs."""
        self.inputs.append(self.subscribe_to_images(topic, self.worker.on_depth))
        for name, callback in (
            ("camera_info", self.worker.on_camera_info),
            (topics.get_camera_info_topic(topic), self.worker.on_depth_info),
        ):
            self.inputs.append(
                MatchingSubscription(self, CameraInfo, name, callback, 5, latched=True)
            )
        on_transforms = self.worker.on_static_transforms
        self.create_subscription(TFMessage, "/tf_static", on_transforms, STATIC_TRANSFORM_QOS)

    def update_subscription_qos(self) -> None:
        for subscription in self.inputs:
            subscription.update_qos()

    def on_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        changes = {p.name: p.value for p in parameters if not p.name.startswith(RCLPY_PARAMETERS)}
        dynamic_names = [CUT_PREFIX + name for name in DYNAMIC_SETTINGS]
        try:
            for name, value in changes.items():
                if name not in dynamic_names and value != self.get_parameter(name).value:
                    raise SettingsError(
                        f"{name} is read at startup; only {', '.join(dynamic_names)} can change"
                    )
            updates = {name: changes[name] for name in dynamic_names if name in changes}
            self.worker.configure(**parse_cut_settings(updates))
        except TokenCutError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    def on_result(self, header: Header, result: LiveDetections) -> None:
        for name, (publisher, build) in self.outputs.items():
            is_available = name in OUTPUTS or result.placement is not None
            if is_available and publisher.get_subscription_count():
                publisher.publish(build(TYPES, header, result))

    def log_warning(self, message: str) -> None:
        self.get_logger().warning(message, throttle_duration_sec=5.0)

    def publish_diagnostics(self) -> None:
        header = Header(stamp=self.get_clock().now().to_msg())
        values, warning = self.worker.collect_diagnostics()
        message = messages.build_diagnostics(TYPES, header, self.get_name(), values, warning)
        self.diagnostics.publish(message)

    def destroy_node(self) -> None:
        self.resources.close()
        super().destroy_node()


def spin_until_signal(node: Node) -> None:
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while not stop.is_set():
        executor.spin_once()  # the node's timers wake it


def main(args: list[str] | None = None) -> None:
    try:
        # rclpy's default handlers would shut the context down while a result is being published.
        rclpy.init(args=args, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:  # a malformed -p, or a parameter file that cannot be read
        get_logger("tokencut").fatal(str(error))
        sys.exit(2)
    try:
        node = TokenCutNode()
        try:
            spin_until_signal(node)
        finally:
            node.destroy_node()
    except TokenCutError as error:
        get_logger("tokencut").fatal(str(error))
        sys.exit(2 if isinstance(error, SettingsError) else 1)
    except KeyboardInterrupt:  # while the model loads
        pass
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
