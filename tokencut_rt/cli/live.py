"""`tokencut live`."""

import os
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_message, print_record
from tokencut_rt.cli.gallery_editor import GalleryEditor
from tokencut_rt.cli.output_queue import OutputQueue
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.cli.signals import raise_interrupt_on_termination
from tokencut_rt.io.sinks.coco import to_json_record
from tokencut_rt.io.sinks.outputs import OutputFile
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.io.sources.usb import CameraMode
from tokencut_rt.runtime.structures.video_result import LiveDetections

_PANEL = "USB cameras"


@with_settings
def run_live(
    settings: options.Values,
    sources: Annotated[
        list[str],
        typer.Argument(
            help="A camera's index or device, a URL, a GStreamer pipeline, a file or a bag. "
            "env:NAME reads it from an environment variable. Several sources share one model."
        ),
    ],
    as_json: options.Json = False,
    rle: options.Rle = False,
    motion: Annotated[bool, typer.Option("--motion", help="Add optical flow.")] = False,
    target_fps: Annotated[
        float | None, typer.Option(help="Use the largest size that sustains this rate.")
    ] = None,
    every_frame: Annotated[
        bool, typer.Option("--every-frame", help="Warp the latest masks to every frame.")
    ] = False,
    record: Annotated[
        Path | None,
        typer.Option(
            help="Save the overlay as NAME.mp4, or several as NAME-0.mp4, NAME-1.mp4...",
            dir_okay=False,
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    preview: Annotated[
        bool,
        typer.Option("--preview", help="Serve the overlay on a page that takes clicks and names."),
    ] = False,
    host: Annotated[
        str, typer.Option(help="The preview's address. It has no authentication.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The preview's port; 0 selects a free one.")
    ] = 8080,
    max_frames: Annotated[
        int | None, typer.Option(min=1, help="The result count limit, over all sources.")
    ] = None,
    topic: options.Topic = None,
    depth: Annotated[
        str | None, typer.Option(help="A bag's depth topic, or none.", show_default="aligned")
    ] = None,
    intrinsics: options.Intrinsics = None,
    metres_per_unit: options.MetresPerUnit = None,
    point: options.Points = None,
    box: options.Boxes = None,
    mask: options.Masks = None,
    negative_point: options.NegativePoints = None,
    prompt: options.PromptTexts = None,
    camera_size: Annotated[
        str | None, typer.Option(help="Request this WIDTHxHEIGHT.", rich_help_panel=_PANEL)
    ] = None,
    camera_fps: Annotated[
        float | None, typer.Option(help="Request this rate.", rich_help_panel=_PANEL)
    ] = None,
    camera_format: Annotated[
        str | None, typer.Option(help="Request this format, such as MJPG.", rich_help_panel=_PANEL)
    ] = None,
) -> None:
    """Track the objects in live streams until Ctrl-C. Prompts apply to each one's first frame."""
    prompts = options.parse_prompts(point, box, mask, negative_point, prompt)
    size_wh = options.parse_size(camera_size, "--camera-size")[::-1] if camera_size else None
    camera = CameraMode(size_wh, camera_fps, camera_format)
    paths = _list_recording_paths(record, len(sources)) if record else []
    recorders = [_Recorder(_open_recording_file(path, sources, overwrite)) for path in paths]

    with raise_interrupt_on_termination(), suppress(KeyboardInterrupt), ExitStack() as stack:
        cut = stack.enter_context(TokenCut(**settings))
        recording_stack = stack.enter_context(ExitStack())
        results = cut.stream_many(
            sources,
            motion=motion,
            target_fps=target_fps,
            every_frame=every_frame,
            topic=topic,
            depth_topic=depth,
            intrinsics=intrinsics,
            metres_per_unit=metres_per_unit,
            camera_size=camera.size_wh,
            camera_fps=camera.fps,
            camera_format=camera.fourcc,
            **prompts,
        )
        stack.enter_context(results)
        server = None
        if preview:
            from tokencut_rt.io.sinks.preview import PreviewServer

            editor = GalleryEditor.create_if_supported(cut, settings.get("gallery"))
            server = stack.enter_context(PreviewServer(results.followers, host, port, editor))
            print_message(f"preview at {server.url}")
        for result in islice(results, max_frames):
            if server:
                server.publish_result(result)
            if recorders:
                recorders[result.source_index].add_result(result, cut, recording_stack)
            prefix = f"source {result.source_index} " if len(sources) > 1 else ""
            print_record(to_json_record(result, rle), result.source, as_json or rle, prefix)


class _Recorder:
    """Writes one source's overlay. It opens the file late, so a failing source destroys no old one."""

    def __init__(self, file: OutputFile) -> None:
        self._file, self._writer = file, VideoWriter(file.path)
        self._queue: OutputQueue | None = None

    def add_result(self, result: LiveDetections, cut: TokenCut, stack: ExitStack) -> None:
        """Queue the overlay of `result`. `stack` finishes the file."""
        if self._queue is None:
            stack.enter_context(self._file.write_incrementally())
            stack.enter_context(self._writer)
            self._queue = stack.enter_context(OutputQueue(cut.pipeline))
        self._queue.submit(lambda: self._writer.write(result.plot(result.image), result.time))


def _list_recording_paths(path: Path, source_count: int) -> list[Path]:
    if source_count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{index}") for index in range(source_count)]


def _open_recording_file(path: Path, sources: list[str], overwrite: bool) -> OutputFile:
    """Require `overwrite` even for an earlier output, because a live recording is not reproducible."""
    if os.path.lexists(path) and not overwrite:
        message = f"{path} exists: choose another path, or pass --overwrite"
        raise typer.BadParameter(message, param_hint="--record")
    if path.exists() and any(
        os.path.exists(source) and path.samefile(source) for source in sources
    ):
        raise typer.BadParameter(f"{path} is also the input", param_hint="--record")
    return OutputFile(path, "live", overwrite)
