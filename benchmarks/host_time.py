"""The host's time for each frame, with the engine's outputs replayed, beside release 0.2.0.

This is the time that remains on a GPU when the network takes none. Each version runs in its own
process with its own detector, and the two alternate, so that the machine's noise affects both.

    python -m benchmarks.host_time [--save] [ROW ...]
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import skimage.data

from benchmarks.common import load_sample_image, save_results
from tests.support.scenes import create_block, render_scene
from tokencut_rt.host import get_cache_directory

RELEASE_COMMIT = "9e98f48"
_ROOT = Path(__file__).parents[1]
_CAMERA_HW = 480, 640
_CLIP_SHIFTS = (0, 3, 6, 9, 6, 3) * 4  # pixels; the engine runs once for each distinct frame
_COIN_CENTRES = [(x, 83) for x in (75, 167, 258, 358, 460, 557)] + [
    (x, 195) for x in (75, 170, 256, 343)
]


class Measurement(NamedTuple):
    version: str  # "release" or "current"
    workload: str  # a name in `host_time_worker.create_workloads`


class Row(NamedTuple):
    """A target for the ratio of two times: a minimum for a speedup, and otherwise a maximum."""

    numerator: Measurement
    denominator: Measurement
    target: float

    @property
    def is_speedup(self) -> bool:
        return self.numerator.version == "release"


_MIN_SPEEDUPS = {
    "boxes": 10, "labels": 8, "labels_1080p": 5,
    "tracking": 8, "following": 10, "following_large": 10, "depth": 3, "best_video": 3,
}  # fmt: skip
_MAX_SLOWDOWNS = {
    "object_scaling": ("labels_80", "labels_8", 10),
    "following_scaling": ("following_10", "following", 3),
}
ROWS = {
    name: Row(Measurement("release", name), Measurement("current", name), target)
    for name, target in _MIN_SPEEDUPS.items()
} | {
    name: Row(Measurement("current", many), Measurement("current", few), target)
    for name, (many, few, target) in _MAX_SLOWDOWNS.items()
}

RunRound = Callable[[str], dict]


def create_scenes() -> dict[str, np.ndarray]:
    """Return the inputs: 24 and 96 coins, clips of the 24 and of a person, and six blocks with depth."""
    coins, person = (load_sample_image(_CAMERA_HW, name) for name in ("coins", "camera"))
    blocks = [create_block(x, y, (0.07, 0.06, 0.09)) for x in (-0.2, 0, 0.2) for y in (-0.05, 0.1)]
    scene = render_scene(blocks, size_wh=_CAMERA_HW[::-1])
    colours = np.random.default_rng(0).integers(0, 200, (len(blocks) + 1, 3), np.uint8)
    colours[0] = 170
    texture = np.resize(skimage.data.gravel(), _CAMERA_HW)[:, :, None] // 8
    return {
        "coins": coins,
        "coins_1080p": load_sample_image((1080, 1920), "coins"),
        "crowd": np.tile(load_sample_image((240, 320), "coins"), (2, 2, 1)),
        "clip": np.stack([np.roll(coins, shift, axis=1) for shift in _CLIP_SHIFTS]),
        "person_clip": np.stack([np.roll(person, shift, axis=1) for shift in _CLIP_SHIFTS]),
        "points": np.array(_COIN_CENTRES),
        "blocks": colours[scene.labels] + texture,
        "depth": np.uint16(1000 * scene.metres),
        "intrinsics": np.array(scene.intrinsics),
    }


def extract_release() -> Path:
    """Return a directory with the release's package. It is kept, with its compiled kernels."""
    directory = get_cache_directory() / f"release-{RELEASE_COMMIT}"
    if not directory.exists():
        command = ["git", "-C", _ROOT, "archive", RELEASE_COMMIT, "tokencut_rt"]
        archive = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory.parent) as temporary:
            (staging := Path(temporary, "release")).mkdir()
            subprocess.run(["tar", "-x", "-C", staging], input=archive, check=True)
            staging.rename(directory)
    return directory


@contextmanager
def start_worker(package_root: Path, scenes_path: Path) -> Iterator[RunRound]:
    """Start a worker on the package in `package_root`, and yield a function that times one round."""
    command = [sys.executable, Path(__file__).with_name("host_time_worker.py"), scenes_path]
    environment = os.environ | {"PYTHONPATH": str(package_root), "TOKENCUT_SEARCH_SECONDS": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def run_round(workload: str) -> dict:
            print(workload, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit(f"the workload {workload!r} failed in {package_root}")
            return json.loads(line)

        yield run_round


def measure_row(row: Row, workers: dict[str, RunRound], round_count: int) -> dict[str, object]:
    """Return the median milliseconds and the object count of both sides, and their ratio."""
    rounds = [
        [workers[side.version](side.workload) for side in row[:2]] for _ in range(round_count)
    ]
    medians = [
        float(np.median(np.concatenate([result["milliseconds"] for result in results])))
        for results in zip(*rounds, strict=True)
    ]
    ratio = medians[0] / medians[1]
    return {
        "milliseconds": [round(median, 3) for median in medians],
        "objects": [result["objects"] for result in rounds[0]],
        "ratio": round(ratio, 2),
        "target": f"at {'least' if row.is_speedup else 'most'} {row.target}",
        "met": ratio >= row.target if row.is_speedup else ratio <= row.target,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often the two sides alternate")
    parser.add_argument("--save", action="store_true", help="store the rows in benchmarks/results")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}; expected one of {', '.join(ROWS)}")
    with ExitStack() as stack:
        scenes_path = Path(stack.enter_context(TemporaryDirectory()), "scenes.npz")
        np.savez(scenes_path, **create_scenes())
        workers = {
            version: stack.enter_context(start_worker(root, scenes_path))
            for version, root in (("release", extract_release()), ("current", _ROOT))
        }
        for name in arguments.rows or ROWS:
            results = measure_row(ROWS[name], workers, arguments.rounds)
            if arguments.save:
                save_results(f"host time: {name}", results)
            else:
                print(json.dumps({name: results}), flush=True)


if __name__ == "__main__":
    main()
