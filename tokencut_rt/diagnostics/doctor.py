"""The checks of `tokencut doctor`: the hardware, the installed libraries, and how to fix them."""

from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tokencut_rt.diagnostics.jetson import describe_jetson
from tokencut_rt.diagnostics.machine import describe_machine
from tokencut_rt.errors import get_install_hint, get_library_hint
from tokencut_rt.host import get_cache_directory
from tokencut_rt.runtime.engines.base import Engine


class Check(NamedTuple):
    """A row of the report. The field names are the keys of `tokencut doctor --json`."""

    part: str
    found: str
    fix: str = ""


class _Library(NamedTuple):
    name: str
    modules: tuple[str, ...]  # alternatives: one is sufficient
    purpose: str
    extra: str | None = None
    wheels_conflict: bool = False  # several distributions install the same files


_LIBRARIES = [
    _Library("OpenVINO", ("openvino",), "fast CPU inference"),
    _Library("ONNX Runtime", ("onnxruntime",), "inference", "onnxruntime", wheels_conflict=True),
    _Library("PyTorch", ("torch",), "training or engine='torch'", "torch"),
    _Library("timm", ("timm",), "engine='torch'", "torch"),
    _Library("CuPy", ("cupy",), "a GPU", wheels_conflict=True),
    _Library("TensorRT", ("tensorrt", "tensorrt_rtx"), "engine='tensorrt'"),
    _Library("PyAV", ("av",), "video files and network cameras", "video"),
    _Library("OpenCV", ("cv2",), "motion and USB cameras", wheels_conflict=True),
    _Library("pillow-heif", ("pillow_heif",), "HEIC images (its wheels are GPLv2)", "heic"),
    _Library("rosbags", ("rosbags",), "ROS bags", "bags"),
    _Library("Ray", ("ray",), "labelling on a cluster", "ray"),
    _Library("Matplotlib", ("matplotlib",), "plots", "plot"),
]


def run_checks(root: Path = Path("/")) -> Iterator[Check]:
    """Check the machine, each library and the cache. `root` is the root of the file system."""
    machine = describe_machine()
    yield Check("Python", f"{machine['python']} on {machine['system']}")
    yield Check("CPU", f"{machine['cpu']}, {machine['cores']} cores")
    driver_hint = "" if machine["gpus"] else "if there is one, check the driver with `nvidia-smi`"
    yield Check("GPU", ", ".join(machine["gpus"]) or "none", driver_hint)
    if jetson := describe_jetson(root):
        yield from _check_jetson(jetson, root)

    distributions = metadata.packages_distributions()
    for library in _LIBRARIES:
        installed = [module for module in library.modules if find_spec(module)]
        if not installed:
            hint = get_library_hint(library.modules[0], library.extra, root)
            yield Check(library.name, "missing", f"for {library.purpose}, {hint}")
            continue
        wheels = sorted({name for module in installed for name in distributions.get(module, [])})
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in wheels)
        fix = _describe_conflict(library, wheels, root if jetson else None)
        yield Check(library.name, versions or "system package", fix)
    yield Check("cache", str(get_cache_directory()))


def describe_timings(engine: Engine) -> Iterator[Check]:
    """Yield a row with the timings that selected `engine`, and one for each of its tuned sizes."""
    if timings := engine.candidate_timings:
        yield Check(
            "timed engines", ", ".join(f"{name}: {ms:.4g} ms" for name, ms in timings.items())
        )
    yield from (Check("tile sizes", line) for line in engine.describe_kernels())


def _check_jetson(jetson: dict[str, str], root: Path) -> Iterator[Check]:
    release = f"JetPack {jetson['jetpack']} (Jetson Linux {jetson['jetson_linux']})"
    yield Check("Jetson", f"{jetson['model']}, {release}")
    mode = jetson["power_mode"]
    power_hint = "" if "MAXN" in mode else "for full speed, choose MAXN with `sudo nvpmodel -m`"
    yield Check("power mode", mode, power_hint)
    numpy_version = metadata.version("numpy")
    numpy_hint = f"JetPack's own packages need NumPy 1: {get_install_hint(None, root)}"
    yield Check("NumPy", numpy_version, "" if numpy_version.startswith("1.") else numpy_hint)


def _describe_conflict(library: _Library, wheels: list[str], jetson_root: Path | None) -> str:
    uninstall = f"`pip uninstall {' '.join(wheels)}`"
    if library.wheels_conflict and len(wheels) > 1:
        return f"these packages overwrite each other: {uninstall}, then install only one"
    system_opencv = jetson_root and any(jetson_root.glob("usr/lib/python3*/dist-packages/cv2*"))
    if library.name == "OpenCV" and wheels and system_opencv:
        return f"it shadows JetPack's OpenCV, and has no GStreamer: {uninstall}"
    return ""
