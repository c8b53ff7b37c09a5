"""Sequential reading of a bag file, without its index.

A recorder writes the index last, so a truncated file has none, and rosbags rejects it. Each reader
here yields the complete messages, and then raises `EOFError` if the file is truncated. The layouts
follow the MCAP specification, rosbag2's SQLite schema and ROS 1's format 2.0.
"""

import bz2
import mmap
import sqlite3
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tokencut_rt.errors import import_optional

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_MCAP_FOOTER, _MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK = 2, 3, 4, 5, 6
_ROS1_MAGIC = b"#ROSBAG V2.0\n"
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CONNECTION = b"\x02", b"\x05", b"\x07"
_SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_CHUNK_BYTES = 1 << 30  # recorders write about 1 MB, or one message if that is larger


class Channel(NamedTuple):
    topic: str
    message_type: str  # in ROS 2 notation
    is_ros1: bool


class SerialisedMessage(NamedTuple):
    channel: Channel
    log_time: int  # nanoseconds, by the recorder's clock
    data: bytes | memoryview


def import_zstd() -> ModuleType:
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    return import_optional(f"{package}.zstd", "bags")


def scan_messages(path: Path, types: Collection[str]) -> Iterator[SerialisedMessage]:
    """Yield the messages in `path` that have one of `types`, in file order."""
    with path.open("rb") as file:
        magic = file.read(len(_SQLITE_MAGIC))
        if len(magic) < len(_SQLITE_MAGIC):
            raise EOFError
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if magic.startswith(_MCAP_MAGIC):
        records = _scan_mcap(content[len(_MCAP_MAGIC) :])
    elif magic.startswith(_ROS1_MAGIC):
        records = _scan_ros1(content[len(_ROS1_MAGIC) :])
    elif magic == _SQLITE_MAGIC:
        records = _scan_sqlite(path, types)
    else:
        raise ValueError("expected an MCAP, SQLite or ROS 1 bag header")
    try:
        yield from (record for record in records if record.channel.message_type in types)
    except struct.error:  # a field extends beyond the end of the file
        raise EOFError from None


def has_write_ahead_log(database: Path) -> bool:
    """Return whether a killed recorder left messages in the write-ahead log of `database`."""
    log = database.with_name(f"{database.name}-wal")
    return log.exists() and log.stat().st_size > 0


def is_truncated(database: Path) -> bool:
    """Return whether the SQLite file `database` is shorter than its header declares."""
    with database.open("rb") as file:
        page_size, page_count = struct.unpack(">16xH10xI", file.read(32).ljust(32, b"\xff"))
    return database.stat().st_size < page_count * (65536 if page_size == 1 else page_size)


def _scan_mcap(content: memoryview) -> Iterator[SerialisedMessage]:
    schemas: dict[int, str] = {}
    channels: dict[int, Channel] = {}
    for opcode, body in _iter_mcap_records(content):
        if opcode == _MCAP_FOOTER:
            return
        if opcode == _MCAP_SCHEMA:
            (record_id,) = struct.unpack_from("<H", body)
            schemas[record_id] = _to_ros2_name(_split_field(body[2:])[0])
        elif opcode == _MCAP_CHANNEL:
            record_id, schema = struct.unpack_from("<HH", body)
            topic, rest = _split_field(body[4:])
            is_ros1 = _split_field(rest)[0] == b"ros1"
            channels[record_id] = Channel(str(topic, "utf-8"), schemas.get(schema, ""), is_ros1)
        elif opcode == _MCAP_MESSAGE:
            record_id, _, log_time, _ = struct.unpack_from("<HIQQ", body)
            yield SerialisedMessage(channels[record_id], log_time, body[22:])
    raise EOFError


def _iter_mcap_records(
    content: memoryview, in_chunk: bool = False
) -> Iterator[tuple[int, memoryview]]:
    """Yield each record's opcode and body, expanding chunks."""
    while len(content):
        opcode, length = struct.unpack_from("<BQ", content)
        body, content = content[9 : 9 + length], content[9 + length :]
        if opcode == _MCAP_CHUNK and not in_chunk:
            compression, rest = _split_field(body[28:])
            chunk = _decompress_chunk(rest[8:], bytes(compression))
            yield from _iter_mcap_records(chunk, in_chunk=True)
        elif opcode and len(body) == length:
            yield opcode, body
        else:  # a file system can leave zeros after a power failure
            raise EOFError


def _scan_ros1(content: memoryview) -> Iterator[SerialisedMessage]:
    channels: dict[bytes, Channel] = {}
    for header, data in _iter_ros1_records(content):
        if header[b"op"] == _ROS1_CONNECTION:
            message_type = _to_ros2_name(_parse_ros1_fields(data)[b"type"])
            channels[header[b"conn"]] = Channel(header[b"topic"].decode(), message_type, True)
        elif header[b"op"] == _ROS1_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            yield SerialisedMessage(channels[header[b"conn"]], seconds * 10**9 + nanoseconds, data)
    raise EOFError  # rosbags reads complete files, so this one is truncated


def _iter_ros1_records(
    content: memoryview, in_chunk: bool = False
) -> Iterator[tuple[dict[bytes, bytes], memoryview]]:
    """Yield each record's header and data, expanding chunks."""
    while len(content):
        fields, content = _split_field(content)
        header = _parse_ros1_fields(fields)
        if b"op" not in header:
            raise EOFError
        if header[b"op"] == _ROS1_CHUNK and not in_chunk:
            # An unfinished chunk has a length of zero.
            length = struct.unpack_from("<I", content)[0] or len(content)
            chunk, content = content[4 : 4 + length], content[4 + length :]
            chunk = _decompress_chunk(chunk, header[b"compression"])
            yield from _iter_ros1_records(chunk, in_chunk=True)
        else:
            data, content = _split_field(content)
            yield header, data


def _parse_ros1_fields(content: memoryview) -> dict[bytes, bytes]:
    fields = {}
    while len(content):
        field, content = _split_field(content)
        name, _, value = bytes(field).partition(b"=")
        fields[name] = value
    return fields


def _scan_sqlite(path: Path, types: Collection[str]) -> Iterator[SerialisedMessage]:
    mode = "mode=ro" if has_write_ahead_log(path) else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
            database.execute("PRAGMA writable_schema = ON")  # lets SQLite open a truncated file
            rows = database.execute("SELECT id, name, type FROM topics")
            channels = {row[0]: Channel(row[1], row[2], False) for row in rows if row[2] in types}
            # Fetch one row per query: a cursor reads ahead, and would lose the last complete row.
            query = (
                "SELECT id, topic_id, timestamp, data FROM messages "
                f"WHERE id > ? AND topic_id IN ({', '.join('?' * len(channels))}) ORDER BY id LIMIT 1"
            )
            last_id = -1
            while row := database.execute(query, (last_id, *channels)).fetchone():
                last_id, topic, log_time, data = row
                yield SerialisedMessage(channels[topic], log_time, data)
    except sqlite3.DatabaseError:
        if not is_truncated(path):
            raise
    if is_truncated(path):
        raise EOFError


def _split_field(content: memoryview) -> tuple[memoryview, memoryview]:
    """Split `content` into a field with a 32-bit length prefix, and the remainder."""
    end = 4 + struct.unpack_from("<I", content)[0]
    if end > len(content):
        raise EOFError
    return content[4:end], content[end:]


def _decompress_chunk(chunk: memoryview, compression: bytes) -> memoryview:
    """Decompress `chunk`, which may be truncated."""
    if compression in (b"", b"none"):
        return chunk
    if compression == b"zstd":
        decompressor = import_zstd().ZstdDecompressor()
    elif compression == b"lz4":
        decompressor = import_optional("lz4.frame", "bags").LZ4FrameDecompressor()
    elif compression == b"bz2":
        decompressor = bz2.BZ2Decompressor()
    else:
        raise ValueError(f"chunk compression must be zstd, lz4 or bz2, got {compression!r}")
    return memoryview(decompressor.decompress(chunk, _MAX_CHUNK_BYTES))


def _to_ros2_name(message_type: bytes | memoryview) -> str:
    components = str(message_type, "utf-8").split("/")
    return f"{components[0]}/msg/{components[-1]}"
