"""`tokencut train`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_message, sanitise_text, track_progress
from tokencut_rt.cli.settings_options import with_selected_settings
from tokencut_rt.training.detector.training import TRAINING_SETTINGS, train


@with_selected_settings(TRAINING_SETTINGS, preset="objects")
def run_train(
    settings: options.Values,
    source: Annotated[
        str, typer.Argument(help="A directory, glob or ROS bag, or `tokencut label` output.")
    ],
    out: Annotated[
        Path, typer.Option(help="The output file. Rerun to resume.", dir_okay=False)
    ] = Path("detector.safetensors"),
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Start from the bundled detector, or from --detector.")
    ] = False,
    scenes: Annotated[
        int | None, typer.Option(min=1, help="Scenes to compose.", show_default="1.8 per image")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps.", show_default="2 per scene")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The number of self-training rounds.")] = 3,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
    max_images: options.MaxImages = 2000,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a class-agnostic detector on unlabelled images."""
    trained = train(
        source,
        out,
        adapt=adapt,
        scenes=scenes,
        steps=steps,
        rounds=rounds,
        seed=seed,
        max_images=max_images,
        topic=topic,
        overwrite=overwrite,
        progress=track_progress,
        **settings,
    )
    print(sanitise_text(trained.path))
    print_message(
        f"trained on {trained.image_count} images; inspect {trained.contact_sheet_path}, "
        f"and use it with --detector {trained.path}"
    )
    raise typer.Exit(1 if trained.failure_count else 0)
