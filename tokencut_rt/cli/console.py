"""Messages, progress bars and tables. User input is printed as plain text, with passwords redacted."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tokencut_rt.io.redaction import redact_text

T = TypeVar("T")


def sanitise_text(text: object) -> str:
    """Redact the passwords in `text`, and escape the characters that are unsafe for a terminal."""
    return _escape_text(redact_text(text))


def print_message(message: object) -> None:
    print(sanitise_text(message), file=sys.stderr)


def print_error(error: object) -> None:
    print_message(f"error: {error}")


def print_record(
    record: Mapping[str, Any], source: str | None, as_json: bool, prefix: str = ""
) -> None:
    """Print one image's result on one line, which unless `as_json` starts with `prefix`.

    A result's `source` is already redacted.
    """
    if as_json:
        print(json.dumps(record), flush=True)
        return
    name = f"frame {record['frame']}" if "frame" in record else _escape_text(str(source))
    objects = "; ".join(map(_format_object, record["objects"])) or "no object"
    print(f"{prefix}{name}: {objects}".replace("\n", "\\n"), flush=True)


def _format_object(item: Mapping[str, Any]) -> str:
    text = f"{item['xyxy']} confidence {item['confidence']:.2f}"
    if class_name := item.get("class_name"):
        text = f"{_escape_text(class_name)} {text}"
    return f"id {item['id']} {text}" if "id" in item else text


def _escape_text(text: str) -> str:
    """Escape terminal control codes and unencodable characters, which a file name may contain."""
    escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            print_error(record.getMessage())
        elif record.levelno >= logging.WARNING:
            print_message(f"warning: {record.getMessage()}")
        else:
            print_message(record.getMessage())


def track_progress(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    if total == 1 or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    # By default Rich captures stdout, which would send redirected results to the terminal.
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=description)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], is_numeric: bool = True
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(name, justify="right" if is_numeric and index else "left", overflow="fold")
        for index, name in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(sanitise_text, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
