import json

from PIL import Image

from tests.support.footage import render_frame
from tests.support.samples import call_cli

SIZE_OPTION = ["--size", "128"]


def run_label(directory, output_directory, *options):
    return call_cli("label", directory, "--out", output_directory, *SIZE_OPTION, *options)


def write_image(path, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(render_frame(index)[0]).save(path)


def list_files(directory):
    return sorted(
        p.relative_to(directory).as_posix() for p in directory.rglob("[!.]*") if p.is_file()
    )


def list_file_names(json_path):
    return [image["file_name"] for image in json.loads(json_path.read_text())["images"]]
