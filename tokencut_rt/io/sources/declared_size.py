"""The file size in a video's header. FFmpeg reports no error for truncated ASF or Matroska files."""

import struct
from uuid import UUID

HEADER_BYTES = 1 << 16

_ASF_HEADER = UUID("75B22630-668E-11CF-A6D9-00AA0062CE6C").bytes_le
_ASF_FILE_PROPERTIES = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_ASF_SIZE_AND_FLAGS = struct.Struct("<40xQ40xI")
_ASF_BROADCAST = 1
_EBML_HEADER, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def parse_declared_size(header: bytes) -> int:
    """Return the file size in bytes that `header` declares, or 0 for streams and other formats."""
    if header.startswith(_ASF_HEADER):
        start = header.find(_ASF_FILE_PROPERTIES)
        if 0 <= start <= len(header) - _ASF_SIZE_AND_FLAGS.size:
            size, flags = _ASF_SIZE_AND_FLAGS.unpack_from(header, start)
            return 0 if flags & _ASF_BROADCAST else size
    if header.startswith(_EBML_HEADER):
        before, _, rest = header.partition(_MATROSKA_SEGMENT)
        if rest and rest[0]:
            length = 9 - rest[0].bit_length()  # the leading zero bits encode the length
            unknown = (1 << 7 * length) - 1
            size = int.from_bytes(rest[:length], "big") & unknown
            return 0 if size == unknown else len(before) + len(_MATROSKA_SEGMENT) + length + size
    return 0
