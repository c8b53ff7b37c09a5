"""A `Capture` of one source, as an iterable."""

from tokencut_rt.io.sources.capture import Capture
from tokencut_rt.io.sources.connection import DEFAULT_TIMEOUTS
from tokencut_rt.io.sources.feeds import FeedOptions


class SingleCapture(Capture):
    @property
    def name(self):
        return self.readers[0].name

    def __iter__(self):
        while frames := self.wait_for_frames(1):
            yield from frames
            self.readers[0].resume_reading()
        self.raise_errors()


def open_capture(source, timeouts=DEFAULT_TIMEOUTS, **options):
    return SingleCapture([source], "rgb", FeedOptions(**options), True, timeouts)
