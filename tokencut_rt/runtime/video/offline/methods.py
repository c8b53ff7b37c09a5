"""Selection of the method that processes a recording."""

from collections.abc import Iterable, Iterator

from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import count_workers, defer_error
from tokencut_rt.runtime.settings import validate_setting
from tokencut_rt.runtime.structures.frame import DecodedFrame
from tokencut_rt.runtime.structures.prompt import Prompts
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.flow.estimators import open_flow_estimator
from tokencut_rt.runtime.video.offline.frames import attach_flow, resize_recording
from tokencut_rt.runtime.video.offline.moving_objects import segment_moving_objects
from tokencut_rt.runtime.video.offline.settings import VideoSettings
from tokencut_rt.runtime.video.offline.tracked import track_recording
from tokencut_rt.runtime.video.offline.windows import WindowCut

_CUT_SHORT_SIDE_PIXELS = 320  # from the paper
_DETECTOR_SHORT_SIDE_PIXELS = 480  # moving objects are often small, and offline time is cheap


def segment_recording(
    pipeline: Pipeline,
    recording: Iterable[DecodedFrame],
    options: VideoSettings,
    prompts: Prompts = None,
) -> Iterator[VideoDetections]:
    """Return the result for each frame. A read error is raised after the frames that precede it.

    With `prompts`, follow the prompted objects. Otherwise the detector tracks every object or, with
    `max_objects=1`, segments the moving ones, and the cut runs the paper's video method.
    """
    method, max_objects = pipeline.settings.method, pipeline.settings.max_objects
    uses_detector = pipeline.segmenter.predicts_instances
    is_supported = uses_detector or method == "tokencut"
    validate_setting("method", method, is_supported, "'tokencut' or 'detector' for a video")
    errors: list[Exception] = []
    recording = defer_error(recording, errors)
    filters_objects = any(
        v is not None for v in (pipeline.settings.classes, pipeline.settings.background)
    )
    if prompts is not None or filters_objects or (uses_detector and max_objects > 1):
        return _emit_results(track_recording(recording, pipeline, prompts), errors)

    expected = "1 for the cut of a video, whose one mask covers all objects (see preset='objects')"
    validate_setting("max_objects", max_objects, max_objects == 1, expected)
    short_side = _DETECTOR_SHORT_SIDE_PIXELS if uses_detector else _CUT_SHORT_SIDE_PIXELS
    window_length = options.window_length
    frames = resize_recording(recording, pipeline, window_length + options.gap, short_side)
    if options.fusion != "appearance":
        estimator = open_flow_estimator(options.flow, pipeline.engine)
        lookahead = window_length if count_workers(pipeline) > 1 else 0  # one worker decodes
        frames = defer_error(attach_flow(frames, estimator, options.gap, lookahead), errors)
    if uses_detector:
        return _emit_results(segment_moving_objects(frames, pipeline, window_length), errors)
    return _emit_results(WindowCut(pipeline, options).segment_frames(frames), errors)


def _emit_results(
    results: Iterable[VideoDetections], errors: list[Exception]
) -> Iterator[VideoDetections]:
    """Yield `results`, then raise the first of the deferred `errors`."""
    for result in results:
        yield result
        result.load_rgb = None  # release the image, so that a list of results stays small
    if errors:
        raise errors[0]
