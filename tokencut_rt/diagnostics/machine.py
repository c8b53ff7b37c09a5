"""The description of this machine that reports include."""

import platform
from typing import TypedDict

from tokencut_rt.host import search_file
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.runtime.settings import Settings


class MachineInfo(TypedDict):
    cpu: str
    cpu_family: str | None
    cores: int
    gpus: list[str]
    system: str
    python: str


def describe_machine() -> MachineInfo:
    return {
        "cpu": search_file("/proc/cpuinfo", r"^model name\s*: (.*)") or platform.machine(),
        "cpu_family": search_file("/proc/cpuinfo", r"^cpu family\s*: (.*)"),
        "cores": Settings().thread_count,
        "gpus": driver.list_gpu_names(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def get_peak_memory_mb() -> float | None:
    """Return this process's peak resident memory in megabytes, or None except on Linux."""
    kilobytes = search_file("/proc/self/status", r"^VmHWM:\s*(\d+)")
    return round(int(kilobytes) * 1024 / 1e6) if kilobytes else None
