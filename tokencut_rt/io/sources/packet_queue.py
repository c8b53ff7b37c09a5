"""Seeking in a video by counting packets.

A seek by timestamp cannot tell the number of the frame that it reaches, if the frame rate varies.
So every packet is demultiplexed, and only those that a selected frame depends on are decoded.
"""

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import av

_MAX_QUEUED_BYTES = 64 << 20  # a stream may have only one key frame
_MAX_EMPTY_PACKET_BYTES = 8  # MPEG-4 marks a repeated frame with a header, which gives no frame


class PacketQueue:
    """The packets that are not decoded yet, in decoding order. Each must hold exactly one frame.

    `max_skipped` is the number of frames between those sent to the decoder and the next selected
    frame. Call `pop_skipped_packets` after each `append_packet`.
    """

    def __init__(self) -> None:
        self._packets: deque[av.Packet] = deque()
        self._byte_count = 0
        self._is_countable = True
        # The newest key packet, until a packet that is displayed after it fixes its frame number.
        self.key_packet: av.Packet | None = None

    def append_packet(self, packet: "av.Packet") -> None:
        self._packets.append(packet)
        self._byte_count += packet.size
        has_frame = packet.size > _MAX_EMPTY_PACKET_BYTES and not packet.is_discard
        self._is_countable &= has_frame and packet.pts is not None and not packet.is_corrupt

    def pop_skipped_packets(self, max_skipped: int) -> list["av.Packet"]:
        """Remove and return the packets that are displayed before a key frame, if none is selected."""
        key, newest = self.key_packet, self._packets[-1]
        if not self._is_countable:
            self.key_packet = None
            return []
        if key is not None and newest.pts < key.pts and not newest.is_keyframe:
            return []  # in an open GOP, it follows the key frame but is displayed before it
        self.key_packet = newest if newest.is_keyframe else None
        if key is None or len(self._packets) - 2 > max_skipped:
            return []
        skipped = [packet for packet in self._packets if packet is not key and packet is not newest]
        self._packets, self._byte_count = deque([key, newest]), key.size + newest.size
        return skipped

    def pop_required_packet(self, max_skipped: int) -> "av.Packet | None":
        """Remove and return the oldest packet, unless a later key frame may yet make it unnecessary."""
        preceding_count = len(self._packets) - (self.key_packet is not None)
        can_wait = self._is_countable and self._byte_count <= _MAX_QUEUED_BYTES
        if not self._packets or (can_wait and max(1, preceding_count) <= max_skipped):
            return None
        packet = self._packets.popleft()
        self._byte_count -= packet.size
        if packet is self.key_packet:
            self.key_packet = None
        self._is_countable |= not self._packets
        return packet
