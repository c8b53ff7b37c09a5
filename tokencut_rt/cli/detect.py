"""`tokencut detect`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, tee
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from tokencut_rt.api.input_types import ImageLike
from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_error, print_record, track_progress
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.sinks.coco import to_json_record
from tokencut_rt.io.sinks.image_directory import OUTPUT_KINDS, ImageDirectoryWriter, is_output_image
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.source_image import DecodedFileCache
from tokencut_rt.io.sources.bags import Bag
from tokencut_rt.io.sources.depth_pairs import DepthSource
from tokencut_rt.io.sources.images import get_image_name
from tokencut_rt.io.sources.paths import expand_glob
from tokencut_rt.io.sources.resolve import BagSequence, open_images
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.result import DetectionsOrError, unwrap_or_raise

T = TypeVar("T")


@with_settings
def run_detect(
    settings: options.Values,
    sources: Annotated[list[str], typer.Argument(help="Images, directories, globs or ROS bags.")],
    as_json: options.Json = False,
    rle: options.Rle = False,
    out: Annotated[Path | None, typer.Option(help="The output directory.", file_okay=False)] = None,
    save: Annotated[
        str | None,
        typer.Option(
            help=f"The outputs to write, from {','.join(OUTPUT_KINDS)}.",
            show_default="overlay,mask, and labels for several objects",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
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
    """Detect the objects in images."""
    resolved = Settings.from_preset(**settings)
    prompts = options.parse_prompts(point, box, mask, negative_point, prompt)
    max_objects = sum(map(len, prompts.values())) or resolved.max_objects
    kinds = _parse_output_kinds(save, out, max_objects)
    depth_source = DepthSource(depth, intrinsics, metres_per_unit)

    opened = (_open_source(source, topic, depth_source, out) for source in sources)
    groups = [group for group in opened if group is not None]
    failure_count = len(sources) - len(groups)
    files = [path for group in groups if isinstance(group, list) for path in group]
    bags = [path for g in groups if not isinstance(g, list) for path in _list_bag_paths(g)]
    depth_source.validate_images(files, only_bags=not files)
    if not (files or bags):
        raise typer.Exit(1)

    with ExitStack() as stack:
        writer = None
        if out:
            outputs = stack.enter_context(OutputDirectory(out, "detect", overwrite))
            writer = ImageDirectoryWriter(outputs, kinds, files, bags, max_objects)
        cache = DecodedFileCache(files if writer else [], resolved.pixel_range)
        cut = stack.enter_context(TokenCut(**settings))
        source_errors: list[TokenCutError] = []
        images = chain.from_iterable(
            _defer_error(depth_source.attach_depth(group), source_errors) for group in groups
        )
        inputs, input_copies = tee(images)
        inputs = map(cache.wrap_image, inputs)
        image_count = sum(map(len, groups))
        results = track_progress(_detect_objects(cut, inputs, prompts), image_count, "detecting")
        for result_or_error, image in zip(results, input_copies, strict=True):
            load_source = cache.pop_source_image(image)
            try:
                result = unwrap_or_raise(result_or_error)
                print_record(to_json_record(result, rle), result.source, as_json or rle)
                if writer:
                    writer.save_result(load_source, result, get_image_name(image) or "")
            except SettingsError:
                raise
            except TokenCutError as error:
                print_error(error)
                failure_count += 1
        for source_error in source_errors:
            print_error(source_error)
    raise typer.Exit(1 if failure_count or source_errors else 0)


def _parse_output_kinds(save: str | None, out: Path | None, max_objects: int) -> list[str]:
    if save is None:
        return ["overlay", "mask", "labels"] if max_objects > 1 else ["overlay", "mask"]
    kinds = list(dict.fromkeys(kind.strip() for kind in save.split(",")))
    if not (out and set(kinds) <= set(OUTPUT_KINDS)):
        message = f"expected any of {','.join(OUTPUT_KINDS)} together with --out, got {save!r}"
        raise typer.BadParameter(message, param_hint="--save")
    return kinds


def _open_source(
    source: str, topic: str | None, depth: DepthSource, out: Path | None
) -> Bag | BagSequence | list[Path] | None:
    """Open the images of `source`. If that fails, print the error and return None."""
    try:
        images = open_images(source, topic, depth.topic)
    except SettingsError:
        raise
    except TokenCutError as error:
        print_error(error)
        return None
    if not isinstance(images, list):
        return images
    if out and Path(source).resolve() in out.resolve().parents:
        # An output image under --out is from an earlier run, even if no manifest lists it.
        images = [path for path in images if not is_output_image(out, path)]
    return depth.filter_depth_files(images)


def _list_bag_paths(bags: Bag | BagSequence) -> list[Path]:
    return expand_glob(str(bags.path)) if isinstance(bags, BagSequence) else [bags.path]


def _defer_error(images: Iterable[T], errors: list[TokenCutError]) -> Iterator[T]:
    """Collect a truncated bag's error in `errors`, so that the later sources are still processed."""
    try:
        yield from images
    except SettingsError:
        raise
    except TokenCutError as error:
        errors.append(error)


def _detect_objects(
    cut: TokenCut, images: Iterable[ImageLike], prompts: options.Values
) -> Iterator[DetectionsOrError]:
    if not prompts:
        yield from cut.map(images, return_errors=True)
        return
    for image in images:
        try:
            yield cut(image, **prompts)
        except TokenCutError as error:
            yield error
