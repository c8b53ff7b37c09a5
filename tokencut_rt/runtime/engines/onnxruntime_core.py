"""The import of ONNX Runtime, and a session for any ONNX model."""

import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.settings import Settings

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CUDA = "CUDAExecutionProvider"


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time
    onnxruntime = import_optional("onnxruntime", "onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(path: Path, threads: int | None, gpu: int | None = None) -> "InferenceSession":
    """Load the model at `path` on the GPU with index `gpu`, or on the CPU if that is None."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # By default it pins a thread to every core, including those outside the process's CPU set.
    options.intra_op_num_threads = Settings(threads=threads).thread_count
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would cache a pattern for every frame size
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the cut runs next
    provider = "CPUExecutionProvider" if gpu is None else (CUDA, {"device_id": gpu, "use_tf32": 0})
    return onnxruntime.InferenceSession(path, options, providers=[provider])
