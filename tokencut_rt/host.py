"""Host properties: the cache directory, the CPU count, and the Jetson and CUDA versions."""

import os
import re
import subprocess
from pathlib import Path


def get_cache_directory() -> Path:
    """Return the directory for built models and engines, which may not exist yet."""
    if override := os.environ.get("TOKENCUT_CACHE"):
        return Path(override).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokencut-rt"


def search_file(path: str | Path, pattern: str) -> str | None:
    """Return the first group of `pattern` in a file, or None if it is unreadable or has no match."""
    try:
        match = re.search(pattern, Path(path).read_text("utf-8", "replace"), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def read_jetson_release(root: Path = Path("/")) -> tuple[int, ...] | None:
    """Return the Jetson Linux release, such as (36, 4, 3), or None on any other machine."""
    release = root / "etc/nv_tegra_release"
    if not (major := search_file(release, r"R(\d+) \(release\)")):
        return None
    revision = search_file(release, r"REVISION: (\d+(?:\.\d+)*)") or "0"
    return int(major), *map(int, revision.split("."))


def read_driver_cuda_major() -> int | None:
    """Return the highest major CUDA version that the NVIDIA driver supports, or None without one."""
    try:
        banner = subprocess.run(["nvidia-smi"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"CUDA (?:UMD )?Version: *(\d+)", banner)  # "UMD" from driver 610
    return int(match[1]) if match else None


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
