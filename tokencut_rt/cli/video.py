"""`tokencut video`."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_message, print_record, track_progress
from tokencut_rt.cli.output_queue import OutputQueue
from tokencut_rt.cli.settings_options import with_settings, with_video_settings
from tokencut_rt.cli.signals import raise_interrupt_on_termination
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sinks.coco import to_json_record
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.sinks.video_directory import (
    FRAME_DIRECTORIES,
    OVERLAY_FILE_NAME,
    VideoDirectoryWriter,
)
from tokencut_rt.io.sources.depth_pairs import DepthSource
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.locations import Source, SourceKind
from tokencut_rt.io.sources.recordings import open_recording, read_recording
from tokencut_rt.io.sources.resolve import resolve_source

_Frames = Iterable[Path | LazyFrame]


@with_settings
@with_video_settings
def run_video(
    settings: options.Values,
    video: options.Values,
    source: Annotated[
        str,
        typer.Argument(
            help="A video file or its URL, a directory of frames, or a ROS bag. "
            "env:NAME reads it from an environment variable."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The directory for masks, results and overlay.", file_okay=False),
    ] = None,
    mot: Annotated[bool, typer.Option("--mot", help="Also save the tracks as mot.txt.")] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    rle: options.Rle = False,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    topic: options.Topic = None,
    point: options.Points = None,
    box: options.Boxes = None,
    mask: options.Masks = None,
    negative_point: options.NegativePoints = None,
    prompt: options.PromptTexts = None,
    depth: options.Depth = None,
    intrinsics: options.Intrinsics = None,
    metres_per_unit: options.MetresPerUnit = None,
) -> None:
    """Segment or track the objects in a recording. Prompts apply to the frame --start."""
    if mot and not out:
        raise typer.BadParameter("requires --out", param_hint="--mot")
    prompts = options.parse_prompts(point, box, mask, negative_point, prompt)
    depth_source = DepthSource(depth, intrinsics, metres_per_unit)
    resolved = resolve_source(source)
    frame_range = FrameRange(start, stop, stride)
    frames: _Frames = open_recording(resolved, topic, depth_source.topic, frame_range)
    if isinstance(frames, list):
        frames = depth_source.filter_depth_files(frames)
    files = frames if isinstance(frames, list) else []
    depth_source.validate_images(files, resolved.kind is SourceKind.BAG)
    if out and resolved.kind in (SourceKind.VIDEO, SourceKind.DIRECTORY, SourceKind.GLOB):
        _reject_output_overlap(files[0].parent if files else resolved.path, out)

    with raise_interrupt_on_termination(), ExitStack() as stack:
        writer = None
        if out:
            outputs = stack.enter_context(OutputDirectory(out, "video", overwrite))
            writer = stack.enter_context(VideoDirectoryWriter(outputs, mot))
        cut = stack.enter_context(TokenCut(**settings))
        output_queue = stack.enter_context(OutputQueue(cut.pipeline))
        if writer:
            frames, overlay_source = _duplicate_frames(frames, resolved, topic, frame_range)
            overlay_frames = read_recording(
                overlay_source, pixel_range=cut.settings.pixel_range, frame_range=frame_range
            )
        # Given a file's name, `video` decodes it on worker threads or on the GPU.
        is_plain_file = resolved.kind is SourceKind.VIDEO and not depth_source
        reopen = partial(open_recording, resolved, topic, "none")
        images = source if is_plain_file else depth_source.attach_depth(frames, reopen)
        results = cut.video(images, start=start, stop=stop, stride=stride, **prompts, **video)
        frame_count, total = 0, frame_range.count_frames(len(files)) or None
        ids: set[int] = set()
        for result in track_progress(results, total, "segmenting"):
            record = to_json_record(result, rle)
            print_record(record, result.source, as_json or rle)
            if writer:
                if result.load_rgb and resolved.kind is not SourceKind.URL:
                    rgb = result.load_rgb()
                else:
                    rgb = next(
                        f for f in overlay_frames if f.frame_number == result.frame_number
                    ).rgb
                output_queue.submit(partial(writer.add_frame, rgb, result, record))
            frame_count += 1
            ids.update(result.label_values)
    print_message(f"frames: {frame_count}; ids issued: {len(ids)}")


def _duplicate_frames(
    frames: _Frames, source: Source, topic: str | None, frame_range: FrameRange
) -> tuple[_Frames, ...]:
    """Return a second iterable for the overlay, for results that do not retain their image."""
    if source.kind is SourceKind.URL:
        return tee(frames)  # a second request may return different frames; both must be consumed
    if isinstance(frames, list):
        return frames, frames
    return frames, open_recording(source, topic, "none", frame_range)


def _reject_output_overlap(source: Path, out: Path) -> None:
    output_paths = (out / name for name in (*FRAME_DIRECTORIES, OVERLAY_FILE_NAME))
    if any(source.resolve().is_relative_to(path.resolve()) for path in output_paths):
        raise typer.BadParameter(f"the output would overwrite {source}", param_hint="--out")
