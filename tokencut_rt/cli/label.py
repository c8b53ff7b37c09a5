"""`tokencut label`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_error, print_message, sanitise_text, track_progress
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.labelling.dataset_writer import FAILURES_FILE, INSTANCES_FILE
from tokencut_rt.labelling.ray_backend import LOCAL_ADDRESS
from tokencut_rt.labelling.run import create_dataset


@with_settings
def run_label(
    settings: options.Values,
    source: Annotated[
        str, typer.Argument(help="A directory tree of images, a glob, or a video file.")
    ],
    out: Annotated[Path, typer.Option(help="Output directory; rerun to resume.", file_okay=False)],
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    format: Annotated[
        str | None,
        typer.Option(
            help="coco; yolo or yolo-seg, in addition to coco; or instances, for instances.json only.",
            show_default="coco, or the resumed run's",
        ),
    ] = None,
    val: Annotated[
        float | None,
        typer.Option(help="The validation fraction.", show_default="0.1, or the resumed run's"),
    ] = None,
    clusters: Annotated[
        int | None,
        typer.Option(
            help="Group the unnamed objects into this many classes, with a contact sheet for each.",
            show_default="0, or the resumed run's",
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray, locally or on a cluster.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Label a directory tree of images, or a video, as training data for a detector."""
    summary = create_dataset(
        source,
        out,
        settings,
        frame_range=FrameRange(start, stop, stride),
        format=format,
        val_fraction=val,
        cluster_count=clusters,
        ray_address=ray,
        overwrite=overwrite,
        progress=track_progress,
        on_error=print_error,
    )
    note = f", {summary.unreadable_count} unreadable (listed in {FAILURES_FILE})"
    print_message(
        f"{summary.labelled_count} images labelled{note if summary.unreadable_count else ''}"
    )
    print(sanitise_text(out / INSTANCES_FILE))
    raise typer.Exit(1 if summary.unreadable_count or summary.other_error_count else 0)


def fill_ray_address(arguments: list[str]) -> list[str]:
    """Add the default address to a bare `--ray`, because Typer does not support optional values."""
    next_is_address = [":" in a or a in ("auto", LOCAL_ADDRESS) for a in (*arguments[1:], "")]
    return [
        f"--ray={LOCAL_ADDRESS}" if argument == "--ray" and not is_address else argument
        for argument, is_address in zip(arguments, next_is_address, strict=False)
    ]
