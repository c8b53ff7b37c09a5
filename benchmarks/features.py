"""The time of each feature, in Python and on the command line, relative to its lower bound.

That bound, the "floor", is the work that no implementation can skip: decoding the input with
Pillow, and the backbone passes. A command's also includes starting Python, loading the engine, and
encoding the output images.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from PIL import Image

from benchmarks.common import create_cpu_cut, load_sample_image, save_results
from benchmarks.timing import Call, run_python, time_call, time_interleaved
from tests.support.scenes import create_block, render_scene
from tokencut_rt import TokenCut
from tokencut_rt.io.ros import images as ros_images
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.ros import messages as ros_messages

Case = tuple[str, Call, Call]  # a name, the feature and its floor
SIZES = {
    "64 x 64": (64, 64),
    "1080p": (1080, 1920),
    "20:1 panorama": (500, 10_000),
    "50 MP": (5776, 8656),
}
VARIANTS: dict[str, dict[str, object]] = {
    "lobpcg": {"solver": "lobpcg"}, "em": {"split": "em"}, "energy": {"split": "energy"},
    "lost": {"method": "lost"}, "found": {"method": "found"}, "unioncut": {"prior": "unioncut"},
    "10 objects": {"max_objects": 10}, "crf": {"refine": "crf"}, "bilateral": {"refine": "bilateral"},
    "fast": {"preset": "fast"}, "best": {"preset": "best"}, "int8": {"precision": "int8"},
    "dino-b16": {"backbone": "dino-b16"}, "dinov2-small": {"backbone": "dinov2-small"},
    "onnxruntime": {"engine": "onnxruntime"}, "torch": {"engine": "torch"},
}  # fmt: skip
_OPEN_ENGINE_SCRIPT = """
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.selection import Settings, open_engine
open_engine(open_model("dino-s16"), Settings(device="cpu"))
"""


def make_scene(size_hw: tuple[int, int]) -> np.ndarray:
    image = Image.fromarray(load_sample_image((300, 451), "chelsea"))
    return np.asarray(image.resize(size_hw[::-1]))


def bind_backbone(cut: TokenCut, image: np.ndarray | Path, count: int = 1) -> Call:
    """Return a call that runs only the backbone, `count` times, at the input size for `image`."""
    frame = np.zeros((*cut(image).geometry.input_hw, 3), np.uint8)
    return partial(run_all, *[partial(cut.pipeline.compute_keys, [frame])] * count)


def bind_decoding(paths: list[Path], *calls: Call) -> Call:
    """Return a call that decodes `paths` with Pillow, and then runs `calls`."""
    return partial(run_all, *(lambda path=path: Image.open(path).load() for path in paths), *calls)


def run_all(*calls: Call) -> None:
    for call in calls:
        call()


def bind_command(*arguments: object, **environment: str) -> Call:
    return partial(run_python, "-m", "tokencut_rt", *arguments, **environment)


def iter_library_cases(directory: Path) -> Iterator[Case]:
    cut, crf_cut = TokenCut(device="cpu"), TokenCut(device="cpu", refine="crf")
    for name, size_hw in SIZES.items():
        image, path = make_scene(size_hw), directory / f"{size_hw[1]}.jpg"
        yield f"array, {name}", partial(cut, image), bind_backbone(cut, image)
        floor = bind_decoding([path], bind_backbone(cut, image))
        yield f"file and mask, {name}", lambda p=path: cut(p).mask, floor
        yield f"file and crf mask, {name}", lambda p=path: crf_cut(p).mask, floor
    image = make_scene((540, 720))
    for name, keywords in VARIANTS.items():
        variant = TokenCut(device="cpu", **keywords)
        yield f"{name}, 720 x 540", partial(variant, image), bind_backbone(variant, image)
    clip = [image, np.roll(image, 5, axis=1)]
    floor = bind_backbone(cut, make_scene((320, 432)), 4)
    yield "video, 2 frames", lambda: list(cut.video(clip)), floor
    floor = bind_backbone(cut, image, 7)
    yield "stream with motion", lambda: list(cut.stream(clip * 2, motion=True)), floor

    found, types = cut(make_scene((480, 640))), SimpleNamespace(Image=SimpleNamespace)
    message = SimpleNamespace(
        encoding="yuv422", height=480, width=640, step=1280, is_bigendian=0, data=bytes(614_400)
    )
    frame = partial(cut, make_scene((480, 640)))

    def convert_messages() -> None:
        ros_images.decode_image_message(message)
        ros_messages.build_mask_image(types, None, found[:])

    yield "ROS conversions alone, against a frame", convert_messages, frame


def iter_detector_cases(directory: Path) -> Iterator[Case]:
    cut = TokenCut("objects", device="cpu")
    backbone = create_cpu_cut(backbone=SHIPPED_BACKBONE, prior=None, precision=cut.engine.precision)
    crowd = np.tile(load_sample_image((240, 320), "coins"), (2, 2, 1))
    yield "96 coins, label image", lambda: cut(crowd).labels, bind_backbone(backbone, crowd)
    for name, size_hw in SIZES.items():
        path = directory / f"{size_hw[1]}.jpg"
        floor = bind_decoding([path], bind_backbone(backbone, path))
        yield f"objects, file and label image, {name}", lambda p=path: cut(p).labels, floor

    def run_clicks() -> None:
        os.utime(path)  # so that the previous run's cached features are not reused
        for x in (2000, 4000, 6000):
            cut(path, point=(x, 3000)).mask.any()

    yield "three clicks with their masks, 50 MP", run_clicks, floor

    blocks = [create_block(x, y, (0.07, 0.06, 0.09)) for x in (-0.2, 0, 0.2) for y in (-0.05, 0.1)]
    scene, rgb = render_scene(blocks, size_wh=(1920, 1080)), make_scene((1080, 1920)).copy()
    rgb[scene.labels == 0] = 170
    depth = {"depth": np.uint16(1000 * scene.metres), "intrinsics": scene.intrinsics}
    floor = bind_backbone(backbone, rgb)
    yield "depth and grasps, 1080p", lambda: cut(rgb, **depth).placement.grasp, floor

    coins = load_sample_image((480, 640), "coins")
    clip = [np.roll(coins, 2 * shift, axis=1) for shift in range(10)]
    best, floor = TokenCut("best", device="cpu"), bind_backbone(backbone, coins, len(clip))
    yield "tracking two dozen", lambda: [found.labels for found in cut.video(clip)], floor
    yield "following one", lambda: [found.mask for found in cut.video(clip, point=(80, 85))], floor
    yield "best on a video", lambda: [found.mask for found in best.video(clip)], floor


def iter_command_cases(directory: Path) -> Iterator[Case]:
    cut, open_engine = TokenCut(device="cpu"), partial(run_python, "-c", _OPEN_ENGINE_SCRIPT)
    for name, path in (("64 x 64", directory / "64.jpg"), ("50 MP", directory / "8656.jpg")):
        floor = bind_decoding([path], open_engine, bind_backbone(cut, path))
        yield f"detect, {name}", bind_command("detect", path), floor
        image, mask = Image.open(path).copy(), Image.fromarray(cut(path).mask * np.uint8(255))
        save_image = partial(image.save, directory / "a.jpg", quality=92)
        save_mask = partial(mask.save, directory / "a.png", compress_level=1)
        command = bind_command("detect", path, "--out", directory / "out")
        yield f"detect --out, {name}", command, partial(run_all, floor, save_image, save_mask)

    (images := directory / "many").mkdir()
    scene = make_scene((168, 224))
    for index in range(2000):
        Image.fromarray(np.roll(scene, index, axis=1)).save(images / f"{index}.jpg")
    paths = sorted(images.iterdir())
    floor = bind_decoding(paths, open_engine, bind_backbone(cut, paths[0], len(paths)))
    yield "detect, 2,000 images", bind_command("detect", images), floor
    yield "map, 2,000 images", (map_images := lambda: sum(1 for _ in cut.map(images))), floor
    command = bind_command("label", images, "--out", directory / "labels")
    yield "label, 2,000 images, against map", command, map_images

    floor = bind_decoding(paths[:10], open_engine, bind_backbone(cut, make_scene((320, 432)), 20))
    command = bind_command("video", images / "1?.jpg", "--out", directory / "video")
    yield "video --out, 10 frames", command, floor
    coins = load_sample_image((240, 320), "coins")
    with VideoWriter(video := directory / "long.mp4") as writer:
        for index in range(900):
            writer.write(np.roll(coins, index, axis=1), index / 30)
    backbone = create_cpu_cut(backbone=SHIPPED_BACKBONE, prior=None)
    floor = partial(run_all, open_engine, bind_backbone(backbone, coins, 900))
    command = bind_command("video", video, "--preset=objects", "--mot", "--out", directory / "mot")
    yield "video --preset objects --out, 900 frames", command, floor
    caches = {"TOKENCUT_CACHE": f"{directory}/cache", "NUMBA_CACHE_DIR": f"{directory}/numba"}
    floor = partial(open_engine, TOKENCUT_CACHE=f"{directory}/floor-cache")
    yield "detect, cold start", bind_command("detect", directory / "64.jpg", **caches), floor


def format_result(elapsed_ms: float, floor_ms: float) -> str:
    return f"{elapsed_ms / floor_ms:.3g}x the floor ({elapsed_ms:.4g} ms, {floor_ms:.4g} ms)"


def time_library_cases(cases: Iterator[Case]) -> dict[str, str]:
    return {
        name: format_result(*time_interleaved({"feature": call, "floor": floor}, 2, 2).values())
        for name, call, floor in cases
    }


def time_command_cases(cases: Iterator[Case]) -> dict[str, str]:
    """Time each call once, and reuse the time of a call that several cases include."""
    time_once = cache(time_call)
    return {name: format_result(time_once(call), time_once(floor)) for name, call, floor in cases}


if __name__ == "__main__":
    sections = sys.argv[1:] or ["library", "detector", "commands"]
    with TemporaryDirectory() as name:
        directory = Path(name)
        for size_hw in SIZES.values():
            Image.fromarray(make_scene(size_hw)).save(directory / f"{size_hw[1]}.jpg", quality=92)
        if "library" in sections:
            save_results("library", time_library_cases(iter_library_cases(directory)))
        if "detector" in sections:
            save_results("library, detector", time_library_cases(iter_detector_cases(directory)))
        if "commands" in sections:
            save_results("commands", time_command_cases(iter_command_cases(directory)))
