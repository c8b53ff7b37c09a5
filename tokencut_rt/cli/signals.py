"""Graceful shutdown on signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def raise_interrupt_on_termination() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that output files are finalised.

    An ignored signal, such as SIGHUP under nohup, remains ignored.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                signal_number = getattr(signal, name, None)
                if signal_number and signal.getsignal(signal_number) == signal.SIG_DFL:
                    signal.signal(signal_number, signal.default_int_handler)
                    stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield
