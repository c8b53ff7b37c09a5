"""Reader for the camera messages in a bag's files."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.ros import recovery
from tokencut_rt.io.ros.messages import CameraMessage
from tokencut_rt.io.ros.recovery import Channel, SerialisedMessage

if TYPE_CHECKING:
    from rosbags.interfaces import Connection
    from rosbags.typesys.store import Typestore

CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
RAW_IMAGE = "sensor_msgs/msg/Image"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
# With these definitions built in, a bag needs none, and those of other topics are never parsed.
_VIDEO_DEFINITIONS = {
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\n"
        "uint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data"
    ),
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
}
IMAGE_TYPES = (RAW_IMAGE, "sensor_msgs/msg/CompressedImage", *_VIDEO_DEFINITIONS)
_TYPES = (CAMERA_INFO, TRANSFORMS, *IMAGE_TYPES)


class BagMessage(NamedTuple):
    topic: str
    log_time: int  # nanoseconds, by the recorder's clock
    content: CameraMessage


def read_file_list(directory: Path) -> list[Path]:
    """Return the files listed in metadata.yaml, or none if a killed recorder did not write it."""
    yaml = import_optional("ruamel.yaml", "bags")
    try:
        metadata = yaml.YAML(typ="safe").load((directory / "metadata.yaml").read_bytes())
        names = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        return [directory / PurePath(name).name for name in names]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return []


class BagStorage:
    """The files of a bag, in order. A damaged file does not affect the readable messages.

    `message_counts` and `message_types` cover the non-empty topics. `open_errors` describes the
    errors that occurred while the files were indexed.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        import_optional("rosbags", "bags")
        self.message_counts: Counter[str] = Counter()
        self.message_types: dict[str, str] = {}
        self.open_errors: list[str] = []
        self._files = {path: self._decompress_file(path) for path in paths}
        for path, readable_path in self._files.items():
            try:
                for channel, count in _count_messages(readable_path):
                    self.message_counts[channel.topic] += count
                    self.message_types[channel.topic] = channel.message_type
            except Exception as error:  # each storage format has different exception types
                self.open_errors.append(_describe_error(path, error))

    def read_messages(self, topics: Collection[str], errors: list[str]) -> Iterator[BagMessage]:
        """Yield the messages of `topics` in recorded order, and append read errors to `errors`."""
        for path, readable_path in self._files.items():
            try:
                for record in _read_records(readable_path, topics):
                    topic = record.channel.topic
                    if (content := _deserialise_message(record)) is not None:
                        yield BagMessage(topic, record.log_time, content)
                    else:
                        errors.append(f"{path.name} has a damaged message on {topic}")
            except Exception as error:
                errors.append(_describe_error(path, error))

    def read_first_message(self, topic: str) -> CameraMessage:
        """Return the first readable message of `topic`, or None."""
        return next((message.content for message in self.read_messages([topic], [])), None)

    def _decompress_file(self, path: Path) -> Path:
        """Return the path to read: a temporary copy if rosbag2 compressed the entire file."""
        if path.suffix != ".zstd":
            return path
        directory = tempfile.mkdtemp(prefix="tokencut-bag-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        copy, zstd = Path(directory, path.stem), recovery.import_zstd()
        try:
            # A truncated copy is reported when it is read.
            with (
                copy.open("wb") as target,
                suppress(EOFError, zstd.ZstdError, FileNotFoundError),
                zstd.open(path) as source,
            ):
                while block := source.read1():
                    target.write(block)
        except OSError as error:
            raise TokenCutError(f"cannot decompress {path} to {copy}: {error.strerror}") from error
        return copy if path.exists() else path


def _count_messages(path: Path) -> Iterator[tuple[Channel, int]]:
    if (reader := _open_indexed(path)) is None:
        yield from ((record.channel, 1) for record in recovery.scan_messages(path, _TYPES))
        return
    with closing(reader):
        for connection in reader.connections:
            if connection.msgtype in _TYPES and connection.msgcount:
                yield _to_channel(path, connection), connection.msgcount


def _read_records(path: Path, topics: Collection[str]) -> Iterator[SerialisedMessage]:
    if (reader := _open_indexed(path)) is None:
        yield from (r for r in recovery.scan_messages(path, _TYPES) if r.channel.topic in topics)
        return
    with closing(reader):
        selected = [c for c in reader.connections if c.topic in topics and c.msgtype in _TYPES]
        if selected:  # rosbags treats an empty list as all connections
            for connection, log_time, data in reader.messages(selected):
                yield SerialisedMessage(_to_channel(path, connection), log_time, data)


def _open_indexed(path: Path) -> Any:
    """Open a rosbags reader, or return None if no index covers the entire file."""
    from rosbags import rosbag1, rosbag2

    is_sqlite = path.suffix == ".db3"
    if is_sqlite and (recovery.has_write_ahead_log(path) or recovery.is_truncated(path)):
        return None
    try:
        reader: Any = rosbag1.Reader(path) if path.suffix == ".bag" else rosbag2.Reader(path)
        reader.open()
    except Exception:  # the sequential scan then reports the cause
        return None
    if path.suffix == ".mcap" and not any(chunk.channel_count for chunk in reader.storage.chunks):
        reader.close()
        return None
    return reader


def _to_channel(path: Path, connection: "Connection") -> Channel:
    return Channel(connection.topic, connection.msgtype, is_ros1=path.suffix == ".bag")


def _deserialise_message(record: SerialisedMessage) -> "CameraMessage | None":
    """Deserialise `record`, or return None if it is damaged."""
    data, store = bytes(record.data), _get_type_store(record.channel.is_ros1)
    try:
        if record.channel.is_ros1:
            return store.deserialize_ros1(data, record.channel.message_type)
        if data.startswith(recovery.ZSTD_MAGIC):  # rosbag2's per-message compression
            data = recovery.import_zstd().decompress(data)
        return store.deserialize_cdr(data, record.channel.message_type)
    except Exception:  # the generated parsers raise many types
        return None


@cache
def _get_type_store(is_ros1: bool) -> "Typestore":
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, definition in _VIDEO_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    if TRANSFORMS not in store.types:
        store.register(
            get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TRANSFORMS)
        )
    return store


def _describe_error(path: Path, error: Exception) -> str:
    if isinstance(error, EOFError):
        return f"{path.name} is truncated"
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    return f"{path.name} cannot be read: {reason}"
