"""Redaction of credentials in printed text.

Cameras accept credentials as `user:password@`, under any name in a query or a path, and as
properties of a GStreamer element. Every such value is therefore redacted, regardless of its name.
"""

import os
import re
from collections.abc import Iterator

PLACEHOLDER = "***"
_Span = tuple[int, int]

# Also matches a single slash (a URL normalised as a path) and credentials without a scheme.
_URL_START = re.compile(r"(?<![\w+.-])[\w+.-]{2,}://?|(?<![^\s'\"=])(?=[A-Za-z][\w.-]*:[^\s/]\S*@)")
_HOST_WITHOUT_CREDENTIALS = re.compile(r"[^:@/?\s]*[/?\s]")
_FIRST_VALUE = re.compile(r"[^\s?=]*[?=]")
_QUERY_START = re.compile(r"\?(?=[\w.-]+=)")
_FIELD_NAME = re.compile(r"[\w.\[\]-]*=")
# A value may contain spaces, so it extends to the next pipeline element or message clause.
_VALUES_END = re.compile(r"(?<=[=?&]\*\*\*)[\s'\"]| ! |: |$")
_STREAM_KEY = re.compile(r"(?i)\brtmp\w*://?[^/\s]+/[^/\s]+/([^\s?'\"]*[^\s?'\":,;])")
_SECRET_PROPERTY = re.compile(
    r"(?i)\s[\w-]*(?:pass|pw|token|auth|key|secret|cookie|header)[\w-]*\s*=\s*"
    r"(\"(?:\\.|[^\"\\])*\"|'[^']*'|(?:\\.|\S)+)"
)


def redact_text(text: object) -> str:
    """Return `text` with the credentials and query values of its URLs and pipelines redacted."""
    return "\n".join(map(_redact_line, str(text).split("\n")))


def redact_source(source: str | os.PathLike[str]) -> str:
    """Return the display name of `source`. The path of an existing file is not redacted."""
    text = os.fspath(source)
    redacted = _redact_line(text.replace("\n", " "))
    return redacted if PLACEHOLDER in redacted and not os.path.lexists(text) else text


def _redact_line(line: str) -> str:
    """Redact the union of the spans of every parse of `line`: a password may look like syntax."""
    segments: list[str] = []
    position = 0
    for start, end in sorted(_find_secret_spans(line)):
        if start > position or not segments:
            segments += [line[position:start], PLACEHOLDER]
        position = max(position, end)
    return "".join(segments) + line[position:]


def _find_secret_spans(line: str) -> Iterator[_Span]:
    for url in _URL_START.finditer(line):
        start, end = url.end(), _find_closing_quote(line, url.start())
        last_at = line.rfind("@", start, end)  # the last, because a password may contain "@"
        if last_at >= 0 and not _HOST_WITHOUT_CREDENTIALS.match(line, start):
            yield start, last_at
        for address in {start, max(start, last_at)}:
            if first := _FIRST_VALUE.match(line, address, end):
                has_name = first.group().endswith("=")
                yield from _find_value_spans(line, first.end() - has_name, end)
    for query in _QUERY_START.finditer(line):
        word = line.rfind(" ", 0, query.start()) + 1
        if not _URL_START.search(line, word, query.start()):
            yield from _find_value_spans(line, query.end(), _find_closing_quote(line, word + 1))
    yield from (match.span(1) for match in _STREAM_KEY.finditer(line))
    if "!" in line:
        yield from (match.span(1) for match in _SECRET_PROPERTY.finditer(line))


def _find_closing_quote(line: str, start: int) -> int:
    """Return the index of the last quote that matches the one before `start`, or the line length."""
    quote = line[start - 1 : start]
    closing = line.rfind(quote, start) if quote in ("'", '"') else -1
    return closing if closing >= 0 else len(line)


def _find_value_spans(line: str, start: int, end: int) -> Iterator[_Span]:
    """Yield the spans of the values in `name=value&name=value`, and of fields without a name."""
    stop = _VALUES_END.search(line, start, end)
    for field in line[start : stop.start() if stop else end].split("&"):
        name = _FIELD_NAME.match(field)
        if len(field) > (name_length := name.end() if name else 0):
            yield start + name_length, start + len(field)
        start += len(field) + 1
