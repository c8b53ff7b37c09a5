"""The backbone at 480 x 480 with each int8 microkernel that this CPU can run, against OpenVINO.

Each comparison runs in a new process, in which Numba and OpenVINO have the same instruction set.
"""

import json
import sys
from functools import partial

from benchmarks.common import create_cpu_cut, load_sample_image, save_results
from benchmarks.timing import run_python, time_interleaved
from tokencut_rt.kernels.cpu.vit import microkernels

# For each x86 microkernel: oneDNN's name of the instruction set, and the prefixes of the LLVM
# features that are disabled.
_AVX512 = "avx512", "avx10", "evex512", "amx"
ISA_LIMITS = {
    "avx512-vnni": ("AVX512_CORE_VNNI", ()),
    "avx-vnni": ("AVX2_VNNI", _AVX512),
    "avx512": ("AVX512_CORE", ("avx512vnni", "avxvnni", "avx10")),
    "avx2": ("AVX2", (*_AVX512, "avxvnni")),
}


def build_environment(name: str) -> dict[str, str]:
    """Return the variables that restrict Numba and OpenVINO to the microkernel `name`."""
    if name not in ISA_LIMITS:
        return {}
    onednn_isa, disabled = ISA_LIMITS[name]
    flags = microkernels.get_cpu_features()
    flags = [f"-{flag[1:]}" if flag[1:].startswith(disabled) else flag for flag in flags]
    return {"ONEDNN_MAX_CPU_ISA": onednn_isa, "NUMBA_CPU_FEATURES": ",".join(flags)}


def measure_backbone(name: str) -> dict[str, float]:
    if (selected := microkernels.select_microkernel().name) != name:
        raise SystemExit(f"expected the {name} microkernel, but this process selected {selected}")
    frames = load_sample_image()[None]
    calls = {}
    for engine, precision in (("numba", "int8"), ("openvino", "fp32")):
        cut = create_cpu_cut(engine=engine, precision=precision)
        calls[f"{engine} {precision}, ms"] = partial(cut.engine.run, frames)
    times = time_interleaved(calls)
    return times | {"speed-up": round(times["openvino fp32, ms"] / times["numba int8, ms"], 2)}


def measure_microkernels() -> dict[str, dict[str, float]]:
    results = {}
    for kernel in microkernels.MICROKERNELS:
        if kernel.is_supported() and kernel is not microkernels.PORTABLE:
            output = run_python("-m", __spec__.name, kernel.name, **build_environment(kernel.name))
            results[kernel.name] = json.loads(output)
    return results


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_backbone(sys.argv[1])))
    else:
        save_results("int8 backbone", measure_microkernels())
