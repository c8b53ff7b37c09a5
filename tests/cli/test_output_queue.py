import threading
from types import SimpleNamespace

import pytest

from tokencut_rt.cli.output_queue import OutputQueue
from tokencut_rt.runtime.settings import Settings


def create_queue(threads):
    return OutputQueue(SimpleNamespace(settings=Settings(threads=threads)))


@pytest.mark.parametrize("threads", [None, 1])
def test_writes_run_in_order_until_the_first_error(threads):
    written = []

    def write_all():
        with create_queue(threads) as queue:
            for divisor in (4, 2, 0, 1):
                queue.submit(lambda divisor=divisor: written.append(4 // divisor))

    with pytest.raises(ZeroDivisionError):
        write_all()
    assert written == [1, 2]


def test_submit_returns_before_the_write_and_exit_waits_for_it():
    release, written = threading.Event(), []
    with create_queue(None) as queue:
        queue.submit(lambda: written.append(release.wait(60)))
        release.set()
    assert written == [True]
