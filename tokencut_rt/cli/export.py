"""`tokencut export`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_message, sanitise_text, track_progress
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.export import export_model


@with_settings
def run_export(
    settings: options.Values,
    out: Annotated[
        Path | None,
        typer.Option(help="A directory to use as --backbone offline.", file_okay=False),
    ] = None,
    onnx: Annotated[
        Path | None,
        typer.Option(help="An end-to-end ONNX model, which runs without Python.", dir_okay=False),
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(help="A TensorRT engine of that model.", dir_okay=False)
    ] = None,
    triton: Annotated[
        Path | None, typer.Option(help="A Triton directory for that model.", file_okay=False)
    ] = None,
    frame: Annotated[str, typer.Option(help="The frame's WIDTHxHEIGHT.")] = "640x480",
    batch: Annotated[int, typer.Option(min=1, help="The end-to-end model's batch size.")] = 1,
    channels_first: Annotated[
        bool,
        typer.Option(
            "--channels-first",
            help="Use float32 (batch, 3, H, W) input from 0 to 1, as DeepStream provides.",
        ),
    ] = False,
    motion: Annotated[
        bool, typer.Option("--motion", help="Also build the engines for `live --motion`.")
    ] = False,
    calibrate: Annotated[str | None, typer.Option(help="Images for int8 calibration.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Build this machine's engine, or export an offline directory or an end-to-end ONNX model."""
    height, width = options.parse_size(frame, "--frame")
    exported = export_model(
        out,
        onnx=onnx,
        plan=plan,
        triton=triton,
        size_wh=(width, height),
        batch=batch,
        channels_first=channels_first,
        motion=motion,
        calibrate=calibrate,
        overwrite=overwrite,
        progress=track_progress,
        **settings,
    )
    for path in exported.paths:
        print(sanitise_text(path))
    if out:
        print_message(f"use the directory with --backbone {out}")
    raise typer.Exit(1 if exported.failures else 0)
