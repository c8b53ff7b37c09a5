"""The parent's side of the child process in demuxer.py."""

import pickle
import subprocess
import sys
from collections.abc import Generator
from contextlib import suppress

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sources import demuxer
from tokencut_rt.io.sources.connection import Connection

_EXIT_TIMEOUT_SECONDS = 0.5


def receive_messages(
    url: str, options: dict[str, str], connection: Connection
) -> Generator[demuxer.Message, None, None]:
    """Yield `demuxer.read_messages` until the stream ends or `connection` is cancelled."""
    timeout = connection.timeouts.read
    if getattr(sys, "frozen", False) or not sys.executable:  # there is no interpreter to start
        yield from demuxer.read_messages(url, options, timeout)
        return
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", demuxer.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a traceback would show the URL's password
        start_new_session=True,  # Ctrl-C must signal only this process, not the child
    )
    requests, messages = process.stdin, process.stdout
    assert requests
    assert messages

    def send_request(data: bytes) -> None:
        with suppress(OSError, ValueError):  # the child has exited, or the pipe is closed
            requests.write(data)
            requests.flush()

    try:
        # The URL is not an argument, because other users can read those.
        send_request(pickle.dumps((sys.path, url, options, timeout)))
        connection.call_on_cancel(lambda: send_request(b"q"))
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(messages)
    finally:
        send_request(b"q")
        for pipe in (requests, messages):
            with suppress(OSError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_SECONDS)
        process.kill()
        status = process.wait()
    if status:
        raise TokenCutError(f"the process that receives the stream exited with status {status}")
