"""Frame-by-frame tracking in a recording, of every object or of the prompted ones."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import run_engine_ahead
from tokencut_rt.runtime.structures.frame import DecodedFrame, Frame, Stopwatch
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, Prompts
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.offline.frames import VideoFrame
from tokencut_rt.runtime.video.tracking.sequence import SequenceProcessor, TrackedObjects
from tokencut_rt.runtime.video.tracking.tracker import CONFIRMATION_FRAMES


def track_recording(
    recording: Iterable[DecodedFrame], pipeline: Pipeline, prompts: Prompts
) -> Iterator[VideoDetections]:
    """Yield each frame's result, delayed so that a new track is reported from its first frame."""
    sequence = SequenceProcessor(pipeline)
    sequence.clear_targets(resumes_detection=prompts is None)
    pending: deque[tuple[VideoFrame, TrackedObjects]] = deque()
    delay_frames = 0 if prompts else CONFIRMATION_FRAMES - 1
    frames = _create_frames(recording, pipeline, prompts or ())
    for (frame, pixels), outputs in run_engine_ahead(pipeline, frames, lambda item: item[0].job):
        tracked = sequence.update_tracks(frame.job, pixels, frame.time_seconds, outputs)
        pending.append((frame, tracked))
        if len(pending) > delay_frames:
            yield _create_result(*pending.popleft())
    while pending:
        yield _create_result(*pending.popleft())


def _create_frames(
    recording: Iterable[DecodedFrame], pipeline: Pipeline, prompts: Sequence[ParsedPrompt]
) -> Iterator[tuple[VideoFrame, Frame]]:
    """Yield each frame with its uncropped pixels. The first one has the `prompts`."""
    stopwatch = Stopwatch()
    for decoded in recording:
        yield (
            VideoFrame.from_decoded(decoded, pipeline, stopwatch, prompts=prompts),
            Frame(decoded.rgb),
        )
        prompts, stopwatch = (), Stopwatch()


def _create_result(frame: VideoFrame, tracked: TrackedObjects) -> VideoDetections:
    return frame.create_result(*tracked.select_confirmed(), tracked.followed_ids)
