"""The inputs of the benchmarks, and their results files."""

import json
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data

from tokencut_rt import TokenCut
from tokencut_rt.diagnostics.machine import describe_machine
from tokencut_rt.io.sinks.atomic import write_text
from tokencut_rt.io.sources.images import to_frame

RESULTS_DIRECTORY = Path(__file__).with_name("results")
# The fastest configuration that is as accurate as the preset `paper`.
SMALL_BEST_SETTINGS = {"preset": "best", "size": 168, "refine": None}


@cache
def load_sample_image(size_hw: tuple[int, int] = (480, 480), name: str = "astronaut") -> np.ndarray:
    """Return the scikit-image sample `name` as RGB, resized to `size_hw`."""
    return to_frame(getattr(skimage.data, name)()).to_rgb(size_hw)


def create_cpu_cut(**keywords: object) -> TokenCut:
    return TokenCut(device="cpu", **keywords)


def get_data_directory() -> Path:
    if not os.environ.get("TOKENCUT_DATA"):
        raise SystemExit("set TOKENCUT_DATA to the directory that holds data/ and golden/")
    return Path(os.environ["TOKENCUT_DATA"], "data")


def get_results_path(hardware: str) -> Path:
    return RESULTS_DIRECTORY / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}.json"


def _get_cpu_results_path() -> Path:
    return get_results_path("{cpu} family {cpu_family} {cores} cores".format(**describe_machine()))


def load_results() -> dict[str, Any]:
    """Read the results file of this CPU model, by section."""
    return json.loads(path.read_text()) if (path := _get_cpu_results_path()).exists() else {}


def save_results(section: str, results: object) -> None:
    """Print `results`, and store them as `section` in the results file of this CPU model."""
    sections = load_results() | {"machine": describe_machine(), section: results}
    write_text(_get_cpu_results_path(), json.dumps(sections, indent=1) + "\n")
    print(json.dumps({section: results}))


def run_sections(prefix: str, sections: dict[str, Callable[[], object]]) -> None:
    """Run and save the `sections` that the command line names, with underscores; by default all."""
    for name, measure in sections.items():
        if name.replace(" ", "_") in sys.argv[1:] or not sys.argv[1:]:
            save_results(f"{prefix}: {name}", measure())
