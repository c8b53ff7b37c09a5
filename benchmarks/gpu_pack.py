"""Fill carry/ with what `make gpu-check` needs on a machine with no network.

It holds one preset's backbone in float16 and some evaluation images, so that the checkout with it
stays under 64 MiB.
"""

import argparse
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.common import get_data_directory
from tokencut_rt.models import hub
from tokencut_rt.models.backbones import BACKBONES
from tokencut_rt.runtime.settings import Settings

PRESETS = "default", "objects"
MAX_BYTES = 50_000_000  # leaves 17 MB for the checkout, with its detector


def get_weights_path(directory: Path, backbone: str) -> Path:
    return directory / f"{backbone}.safetensors"


def pack_inputs(directory: Path, preset: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for backbone in BACKBONES:
        get_weights_path(directory, backbone).unlink(missing_ok=True)
    weights = _pack_weights(directory, str(Settings.from_preset(preset).backbone))
    if os.environ.get("TOKENCUT_DATA"):
        _pack_images(directory, MAX_BYTES - weights.stat().st_size)


def _pack_weights(directory: Path, backbone: str) -> Path:
    record = BACKBONES[backbone]
    checkpoint = hub.download_file(record.repository, "model.safetensors", record.revision)
    tensors = {name: tensor.astype(np.float16) for name, tensor in load_file(checkpoint).items()}
    save_file(tensors, get_weights_path(directory, backbone))
    return get_weights_path(directory, backbone)


def _pack_images(directory: Path, free_bytes: int) -> None:
    """Copy the authors' reference answers, and as many of their images as fit in `free_bytes`."""
    source = get_data_directory().parent
    answers = [path.relative_to(source) for path in (source / "golden").glob("*.json")]
    keys = json.loads((source / "golden/tokencut.json").read_text())
    images = [Path("data", key) for key in keys]
    random.Random(0).shuffle(images)
    for path in answers + images:
        free_bytes -= (source / path).stat().st_size
        if free_bytes < 0:
            (directory / path).unlink(missing_ok=True)  # from a run with smaller weights
        else:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / path, directory / path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="default")
    pack_inputs(Path("carry"), parser.parse_args().preset)
