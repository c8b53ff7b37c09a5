"""`tokencut eval`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_error, print_table, track_progress
from tokencut_rt.cli.settings_options import with_settings, with_video_settings
from tokencut_rt.evaluation.datasets import ImageDataset, open_dataset
from tokencut_rt.evaluation.naming import NamingScorer
from tokencut_rt.evaluation.paper import get_paper_scores
from tokencut_rt.evaluation.prompts import PROMPT_KINDS
from tokencut_rt.evaluation.scoring import ImageScorer, PromptScorer, get_evaluation_settings
from tokencut_rt.evaluation.video_datasets import VideoDataset, VideoScorer, open_video_dataset
from tokencut_rt.io.sources.depth_pairs import DepthSource
from tokencut_rt.io.sources.resolve import resolve_source


@with_settings
@with_video_settings
def run_evaluate(
    settings: options.Values,
    video: options.Values,
    directory: Annotated[
        str, typer.Argument(help="VOC, COCO, DAVIS, FBMS, SegTrack v2, or images with labels.")
    ],
    annotations: Annotated[Path | None, typer.Option(help="A COCO instances file.")] = None,
    masks: Annotated[Path | None, typer.Option(help="Ground-truth masks for DIRECTORY.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="Ground-truth label images, with 0 for background.")
    ] = None,
    image_list: Annotated[
        Path | None,
        typer.Option("--list", help="A file that names one image or sequence per line."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help=f"Prompt from the ground truth: {', '.join(PROMPT_KINDS)}.")
    ] = None,
    examples: Annotated[
        int | None,
        typer.Option(min=1, help="Score naming from this many of the dataset's objects per class."),
    ] = None,
    depth: options.Depth = None,
    intrinsics: options.Intrinsics = None,
    metres_per_unit: options.MetresPerUnit = None,
    as_json: options.Json = False,
) -> None:
    """Score the method on a labelled dataset or, with --examples or --gallery, its naming."""
    label_paths = [option for option in (annotations, masks, labels) if option]
    if len(label_paths) > 1:
        raise typer.BadParameter("--annotations, --masks and --labels are mutually exclusive")
    if prompt not in (None, *PROMPT_KINDS):
        message = f"expected one of {', '.join(PROMPT_KINDS)}, got {prompt!r}"
        raise typer.BadParameter(message, param_hint="--prompt")
    root = resolve_source(directory).path
    depth_source = DepthSource(depth, intrinsics, metres_per_unit)
    video_dataset = None if label_paths else open_video_dataset(root, image_list)
    dataset = video_dataset or open_dataset(root, annotations, masks, image_list, labels)
    _validate_options(dataset, video, prompt, depth_source)
    if scores_naming := bool(examples or "gallery" in settings):
        _validate_naming_options(dataset, settings, examples, bool(prompt or depth_source))
        settings = {"preset": "objects"} | settings

    if isinstance(dataset, VideoDataset):
        unit, count = "sequences", len(dataset.sequences)
    else:
        unit, count = "images", len(dataset.samples)
        if not (prompt or scores_naming):
            settings = get_evaluation_settings(dataset, settings)
    failure_count = 0
    with TokenCut(**settings) as cut:
        scorer: VideoScorer | NamingScorer | PromptScorer | ImageScorer
        if isinstance(dataset, VideoDataset):
            scorer = VideoScorer(cut, dataset, prompt, **video)
        elif scores_naming:
            scorer = NamingScorer(cut, dataset, examples)
        elif prompt:
            scorer = PromptScorer(cut, dataset, prompt)
        else:
            scorer = ImageScorer(cut, dataset, depth_source)
        for error in filter(None, track_progress(scorer.run(), count, "scoring")):
            print_error(error)
            failure_count += 1
        scores = {name: round(score, 2) for name, score in scorer.compute_scores().items()}

    reference = None if prompt or scores_naming else get_paper_scores(dataset.kind, count, root)
    if as_json:
        paper = {"set": reference[0], "scores": reference[1]} if reference else None
        report = {"kind": dataset.kind, unit: count, "failed": failure_count, "scores": scores}
        print(json.dumps(report | {"paper": paper}))
    else:
        _print_scores(f"{dataset.kind}, {count} {unit}", scores, reference)
    raise typer.Exit(1 if failure_count else 0)


def _validate_options(
    dataset: ImageDataset | VideoDataset,
    video: options.Values,
    prompt: str | None,
    depth: DepthSource,
) -> None:
    if video and not isinstance(dataset, VideoDataset):
        raise typer.BadParameter("requires a video dataset", param_hint=f"--{min(video)}")
    if prompt and dataset.kind == "voc":
        raise typer.BadParameter("requires masks, but VOC has only boxes", param_hint="--prompt")
    if depth:
        if prompt or isinstance(dataset, VideoDataset):
            raise typer.BadParameter("requires images and no --prompt", param_hint="--depth")
        depth.validate_images([sample.image for sample in dataset.samples])


def _validate_naming_options(
    dataset: ImageDataset | VideoDataset,
    settings: options.Values,
    examples: int | None,
    has_prompt_or_depth: bool,
) -> None:
    if examples and "gallery" in settings:
        raise typer.BadParameter("--examples and --gallery are mutually exclusive")
    if isinstance(dataset, VideoDataset) or has_prompt_or_depth or settings.get("classes"):
        message = "requires images, and none of --prompt, --depth and --classes"
        raise typer.BadParameter(message, param_hint="--examples" if examples else "--gallery")


def _print_scores(
    title: str, scores: dict[str, float], reference: tuple[str, Mapping[str, object]] | None
) -> None:
    header = [title, "score"]
    rows = [[name, f"{score:.1f}"] for name, score in scores.items()]
    if reference:
        header.append(f"the paper, on {reference[0]}")
        rows = [[*row, str(reference[1].get(row[0], ""))] for row in rows]
    print_table(header, rows)
