"""`tokencut gallery`."""

import io
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from PIL import Image

from tokencut_rt.api.gallery import Gallery
from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_error, print_message, sanitise_text, track_progress
from tokencut_rt.cli.settings_options import with_selected_settings
from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.coco_annotations import Segmentation, decode_segmentation
from tokencut_rt.io.sinks.outputs import OutputFile
from tokencut_rt.io.sources.class_directories import list_class_images
from tokencut_rt.labelling.examples import select_run_examples
from tokencut_rt.labelling.reader import is_label_run
from tokencut_rt.models.gallery_file import serialise_gallery, validate_class_name
from tokencut_rt.runtime.recognition.example_set import validate_example_count
from tokencut_rt.runtime.structures.contact_sheet import (
    Tile,
    render_contact_sheet,
    render_thumbnail,
)

_SETTINGS = (
    "engine",
    "precision",
    "device",
    "threads",
    "backbone",
    "size",
    "detector",
    "pixel_range",
)
_GALLERY_SUFFIX = ".safetensors"
_TILES_PER_SHEET = 400
_JPEG_QUALITY = 90


class _ExampleImage(NamedTuple):
    class_name: str
    path: Path
    prompts: options.Values
    annotation: tuple[Segmentation, tuple[int, int]] | None = None  # with the image's (H, W)


class _Thumbnail(NamedTuple):
    class_name: str
    file_name: str
    jpeg: bytes  # 10,000 decoded thumbnails would take 1 GB


@with_selected_settings(_SETTINGS, preset="objects")
def run_gallery(
    settings: options.Values,
    sources: Annotated[
        list[Path],
        typer.Argument(
            help="A directory with a subdirectory of images for each class, `tokencut label` "
            "output, a gallery file to extend, or an image of the class --name.",
            exists=True,
        ),
    ],
    out: Annotated[Path, typer.Option(help="The output file.", dir_okay=False)] = Path(
        "gallery.safetensors"
    ),
    name: Annotated[
        str | None, typer.Option(help="The class of the images among the sources.")
    ] = None,
    max_examples: Annotated[
        int, typer.Option(min=1, help="The limit for each class of a label run.")
    ] = 20,
    point: options.Points = None,
    box: options.Boxes = None,
    mask: options.Masks = None,
    negative_point: options.NegativePoints = None,
    prompt: options.PromptTexts = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Build a gallery of named examples, with a contact sheet of the objects that it took."""
    prompts = options.parse_prompts(point, box, mask, negative_point, prompt)
    stored_paths = [path for path in sources if path.suffix == _GALLERY_SUFFIX and path.is_file()]
    new_paths = [path for path in sources if path not in stored_paths]
    _validate_options(sum(not path.is_dir() for path in new_paths), name, prompts)
    stored = [example for path in stored_paths for example in Gallery.load(path).examples]
    images = [i for path in new_paths for i in _list_images(path, name, prompts, max_examples)]
    validate_example_count(len(stored) + len(images))
    extends_output = out.exists() and any(map(out.samefile, stored_paths))
    gallery_file = OutputFile(out, "gallery", overwrite or extends_output)
    OutputFile(_get_sheet_path(out, 0), "gallery", overwrite)

    with TokenCut("objects", **settings) as cut:
        gallery = cut.create_gallery()
        gallery.insert_examples(stored)
        thumbnails = _add_images(gallery, images)
    sheet_paths = _write_contact_sheets(thumbnails, gallery.class_names, out, overwrite)
    with gallery_file.write_atomically() as temporary_path:
        temporary_path.write_bytes(serialise_gallery(gallery.backbone, gallery.examples))
    print(sanitise_text(gallery_file.path))
    for class_name, count in Counter(e.class_name for e in gallery.examples).items():
        print_message(f"{class_name!r}: {count} example{'s' * (count > 1)}")
    gallery.warn_of_confusable_classes()
    inspection = f"inspect {', '.join(map(str, sheet_paths))}, and " if sheet_paths else ""
    print_message(f"{inspection}use the gallery with --gallery {gallery_file.path}")


def _validate_options(image_count: int, name: str | None, prompts: options.Values) -> None:
    if name is not None:
        validate_class_name(name)
    if bool(image_count) != (name is not None):
        message = "is required for an image" if image_count else "requires an image as a source"
        raise typer.BadParameter(message, param_hint="--name")
    if prompts and image_count != 1:
        message = f"requires one image as a source, got {image_count}"
        raise typer.BadParameter(message, param_hint=f"--{min(prompts)}")


def _list_images(
    source: Path, name: str | None, prompts: options.Values, max_examples: int
) -> list[_ExampleImage]:
    if name and not source.is_dir():
        return [_ExampleImage(name, source, prompts)]
    if not is_label_run(source):
        return [_ExampleImage(*pair, {}) for pair in list_class_images(source)]
    return [
        _ExampleImage(
            category, item.image, {}, (item.annotations[index]["segmentation"], item.size_wh[::-1])
        )
        for category, item, index in select_run_examples(source, max_examples)
    ]


def _add_images(gallery: Gallery, images: list[_ExampleImage]) -> list[_Thumbnail]:
    """Add the objects of `images`. If any image fails, report them all and raise."""
    thumbnails, failure_count = [], 0
    for image in track_progress(images, len(images), "adding examples"):
        annotated = image.annotation and {"mask": decode_segmentation(*image.annotation)}
        try:
            objects = gallery.segment_examples(image.path, **annotated or image.prompts)
        except TokenCutError as error:
            if len(images) == 1:
                raise
            print_error(error)
            failure_count += 1
            continue
        gallery.add_objects(image.class_name, objects)
        assert objects.load_rgb
        rgb = objects.load_rgb()
        for index, xyxy in enumerate(objects.xyxy.tolist()):
            thumbnail, buffer = (
                render_thumbnail(rgb, xyxy, objects.mask_in_box(index)),
                io.BytesIO(),
            )
            thumbnail.save(buffer, "JPEG", quality=_JPEG_QUALITY)
            thumbnails.append(_Thumbnail(image.class_name, image.path.name, buffer.getvalue()))
    if failure_count:
        raise TokenCutError(
            f"{failure_count} of {len(images)} examples failed, so no gallery was written"
        )
    return thumbnails


def _write_contact_sheets(
    thumbnails: list[_Thumbnail], class_names: list[str], out: Path, overwrite: bool
) -> list[Path]:
    labels = {class_name: label for label, class_name in enumerate(class_names, 1)}
    thumbnails, paths = sorted(thumbnails, key=lambda item: labels[item.class_name]), []
    for index, start in enumerate(range(0, len(thumbnails), _TILES_PER_SHEET)):
        tiles = [
            Tile(Image.open(io.BytesIO(jpeg)), (class_name, file_name), labels[class_name])
            for class_name, file_name, jpeg in thumbnails[start : start + _TILES_PER_SHEET]
        ]
        sheet_file = OutputFile(_get_sheet_path(out, index), "gallery", overwrite)
        with sheet_file.write_atomically() as temporary_path:
            render_contact_sheet(tiles).save(temporary_path, quality=_JPEG_QUALITY)
        paths.append(sheet_file.path)
    return paths


def _get_sheet_path(out: Path, index: int) -> str:
    return f"{out}.{index + 1}.jpg" if index else f"{out}.jpg"
