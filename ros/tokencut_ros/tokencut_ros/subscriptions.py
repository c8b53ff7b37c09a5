"""A subscription that matches its publishers' quality of service."""

from collections.abc import Callable

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks


class MatchingSubscription:
    """Reliable unless a publisher is best-effort. Call `update_qos` periodically.

    Best effort loses most large images, since one lost fragment drops the image, but a reliable
    subscriber receives nothing from a best-effort publisher. The initial policy is reliable, so a
    reliable camera that starts later is received from its first frame. `latched` also requests a
    transient-local message that was published before the node started.
    """

    def __init__(
        self,
        node: Node,
        msg_type: type,
        topic: str,
        callback: Callable[..., None],
        queue_depth: int,
        latched: bool = False,
    ) -> None:
        self._node, self._msg_type, self._topic = node, msg_type, topic
        self._callback, self._queue_depth, self._latched = callback, queue_depth, latched
        self._subscription: Subscription | None = None
        self._policies: tuple[ReliabilityPolicy, DurabilityPolicy] | None = None
        self.update_qos()

    def update_qos(self) -> None:
        offers = [info.qos_profile for info in self._node.get_publishers_info_by_topic(self._topic)]
        reliability, durability = ReliabilityPolicy.RELIABLE, DurabilityPolicy.VOLATILE
        if any(offer.reliability == ReliabilityPolicy.BEST_EFFORT for offer in offers):
            reliability = ReliabilityPolicy.BEST_EFFORT
        durabilities = {offer.durability for offer in offers}
        if self._latched and durabilities == {DurabilityPolicy.TRANSIENT_LOCAL}:
            durability = DurabilityPolicy.TRANSIENT_LOCAL
        if (reliability, durability) == self._policies:
            return
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._policies = reliability, durability
        self._subscription = self._node.create_subscription(
            self._msg_type,
            self._topic,
            self._callback,
            QoSProfile(depth=self._queue_depth, reliability=reliability, durability=durability),
            # rclpy would warn about a mismatch that the next update resolves.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )
