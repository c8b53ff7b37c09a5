"""`tokencut fit`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_message, sanitise_text, track_progress
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.training.fitting import fit
from tokencut_rt.training.prior import TEACHERS


@with_settings
def run_fit(
    settings: options.Values,
    source: Annotated[str, typer.Argument(help="A directory, glob or ROS bag of images.")],
    out: Annotated[Path, typer.Option(help="The output file.", dir_okay=False)] = Path("head.json"),
    teacher: Annotated[str, typer.Option(help=f"One of {', '.join(TEACHERS)}.")] = "unioncut",
    presence_only: Annotated[
        bool, typer.Option("--presence-only", help="Refit only the presence unit of --prior.")
    ] = False,
    max_images: options.MaxImages = 2000,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a foreground prior to your images, or to another backbone."""
    fitted = fit(
        source,
        out,
        teacher=teacher,
        presence_only=presence_only,
        max_images=max_images,
        topic=topic,
        overwrite=overwrite,
        progress=track_progress,
        **settings,
    )
    print(sanitise_text(fitted.path))
    print_message(f"fitted on {fitted.image_count} images; use it with --prior {fitted.path}")
    raise typer.Exit(1 if fitted.failure_count else 0)
