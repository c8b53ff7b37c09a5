"""The choice of an engine, a device and a precision. An engine imports its library when it is tried."""

import logging
import math
import os
from collections.abc import Iterator
from functools import partial
from importlib.machinery import PathFinder

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.base import CpuEngine, Engine, GpuEngine, describe_cpu
from tokencut_rt.runtime.engines.cupy import CupyEngine
from tokencut_rt.runtime.engines.device import Gpu
from tokencut_rt.runtime.engines.numba import NumbaEngine
from tokencut_rt.runtime.engines.onnxruntime import OrtCpuEngine, OrtGpuEngine
from tokencut_rt.runtime.engines.openvino import OpenVinoEngine
from tokencut_rt.runtime.engines.ranking import Candidate, EngineRace, Errors
from tokencut_rt.runtime.engines.search_cache import SearchEffort, get_size_class, load_or_search
from tokencut_rt.runtime.engines.tensorrt import TensorRtEngine
from tokencut_rt.runtime.engines.torch import TorchCpuEngine, TorchGpuEngine
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.geometry import Geometry

log = logging.getLogger(__name__)

# The order in which engines are timed, and their ranking where they are not.
GPU_ENGINES: list[type[GpuEngine]] = [TensorRtEngine, CupyEngine, TorchGpuEngine, OrtGpuEngine]
CPU_ENGINES: list[type[CpuEngine]] = [NumbaEngine, OpenVinoEngine, OrtCpuEngine, TorchCpuEngine]
CAMERA_HW = (480, 640)  # a new engine is validated at the input size that such a frame gets

_TIMINGS_ENTRY = "engine_timings.json"


def open_engine(
    model: Model, settings: Settings, effort: SearchEffort = SearchEffort.FIRST_USE
) -> Engine:
    """Create the fastest engine for `model` that `settings` allow and that passes validation.

    A working GPU is preferred to the CPU. The engines of a device are timed once for each model and
    size class, within the budget of `effort`, and the cached timings then decide.
    """
    errors: Errors = {}
    gpu_names = [] if settings.device == "cpu" else driver.list_gpu_names()
    # A larger input is validated when it is first needed.
    size = settings.size if isinstance(settings.size, str) else min(settings.size, max(CAMERA_HW))
    geometry = Geometry.from_source_size(CAMERA_HW, size, model.architecture.patch)
    for gpu, classes in _list_devices(settings, gpu_names, errors):
        race = EngineRace(geometry.input_hw, effort)
        candidates = list(_list_candidates(model, settings, gpu, classes, errors))
        # On a GPU, float32 is only a fallback: it is slower, and TensorRT builds it for minutes.
        timed = [
            c
            for c in candidates
            if not (gpu and c.precision == "fp32" and settings.precision == "auto")
        ]
        timings: dict[str, float] = {}
        if len(timed) > 1:
            hardware = gpu.name if gpu else [describe_cpu(), settings.thread_count]
            software = [(c.label, *map(_get_install_time, c.engine_class.modules)) for c in timed]
            key = [model.get_cache_key(), hardware, software, get_size_class(geometry.node_count)]
            search = partial(race.time_candidates, timed)
            timings = load_or_search(model.cache, _TIMINGS_ENTRY, key, effort, search) or {}
        chosen = next(iter(timings), None)
        candidates.sort(key=lambda c: (c.label != chosen, timings.get(c.label, math.inf)))
        engine = next(filter(None, map(race.open_candidate, candidates)), None)
        device = "the GPU" if gpu else "the CPU"
        errors |= {f"{label} on {device}": error for label, error in race.errors.items()}
        if not engine:
            continue
        engine.candidate_timings = timings
        if gpu_names and not gpu and settings.engine not in ("openvino", "numba"):
            log.warning("%s is present but unused:%s", gpu_names[0], _format_errors(errors))
        elif any(label.startswith(f"{engine.name} ") for label in race.errors):
            log.warning("using %s:%s", engine, _format_errors(errors))
        return engine
    raise TokenCutError(
        f"engine={settings.engine!r}, precision={settings.precision!r} and device={settings.device!r} "
        f"cannot run here:{_format_errors(errors)}\n`tokencut doctor` shows what is missing."
    ) from next(iter(errors.values()), None)


def _list_devices(
    settings: Settings, gpu_names: list[str], errors: Errors
) -> Iterator[tuple[Gpu | None, list[type[Engine]]]]:
    """Yield each allowed device with its engines, and add to `errors` why a device is excluded."""

    def is_requested(engine_class: type[Engine]) -> bool:
        if settings.engine == "auto":
            return engine_class.is_auto_candidate(settings)
        return settings.engine == engine_class.name

    gpu_classes: list[type[Engine]] = list(filter(is_requested, GPU_ENGINES))
    cpu_classes: list[type[Engine]] = list(filter(is_requested, CPU_ENGINES))
    index, cpu_allowed = settings.gpu_index or 0, settings.gpu_index is None
    if settings.device == "cpu" and not cpu_classes:
        errors[settings.engine] = TokenCutError("this engine requires a GPU")
    elif not cpu_allowed and not gpu_classes:
        errors[settings.engine] = TokenCutError("this engine requires device='cpu' or 'auto'")
    elif gpu_classes and index < len(gpu_names):
        try:
            gpu = Gpu(index, gpu_names[index])
        except Exception as error:
            errors["CuPy"] = error
        else:
            yield gpu, gpu_classes
    elif not (cpu_allowed and cpu_classes):
        errors[f"GPU {index}"] = TokenCutError(f"the NVIDIA driver shows {len(gpu_names)} GPUs")
    if cpu_allowed:
        yield None, cpu_classes


def _list_candidates(
    model: Model, settings: Settings, gpu: Gpu | None, classes: list[type[Engine]], errors: Errors
) -> Iterator[Candidate]:
    """Yield each of `classes` in each precision that `settings` allow."""
    on_device = {"gpu": gpu} if gpu else {}
    for engine_class in classes:
        try:
            is_auto = settings.precision == "auto"
            precisions = engine_class.get_auto_precisions() if is_auto else (settings.precision,)
        except TokenCutError as error:
            errors[engine_class.name] = error
            continue
        for precision in precisions:
            create = partial(engine_class, model, precision, settings.threads, **on_device)
            yield Candidate(engine_class, precision, create)


def _get_install_time(module: str) -> float | None:
    """Return a value that changes when `module` is installed or upgraded, without importing it."""
    spec = PathFinder.find_spec(module)
    return os.path.getmtime(spec.origin) if spec and spec.origin else None


def _format_errors(errors: Errors) -> str:
    """Format one line for each distinct message, labelled with the first attempt that raised it."""
    by_message = {str(error).strip(): name for name, error in reversed(errors.items())}
    return "".join(f"\n  {name}: {message}" for message, name in reversed(by_message.items()))
