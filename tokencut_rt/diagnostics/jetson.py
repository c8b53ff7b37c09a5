"""Detection of a Jetson's model, JetPack version and power mode."""

from pathlib import Path

from tokencut_rt.host import read_jetson_release, search_file

# The first Jetson Linux release of each JetPack.
_JETPACK_BY_RELEASE = {
    (35,): "5",
    (36,): "6.0",
    (36, 4): "6.1",
    (36, 4, 3): "6.2",
    (38,): "7.0",
    (38, 4): "7.1",
    (39, 2): "7.2 or later",
}


def describe_jetson(root: Path = Path("/")) -> dict[str, str] | None:
    """Describe the Jetson whose file system is at `root`. Return None on any other machine."""
    if not (release := read_jetson_release(root)):
        return None
    jetpacks = [name for start, name in _JETPACK_BY_RELEASE.items() if release >= start]
    mode_id = search_file(root / "var/lib/nvpmodel/status", r"pmode:0*(\d+)")
    mode = search_file(root / "etc/nvpmodel.conf", rf"^< *POWER_MODEL ID={mode_id} NAME=(\S+)")
    return {
        "model": search_file(root / "proc/device-tree/model", r"([^\0]+)") or "Jetson",
        "jetpack": jetpacks[-1] if jetpacks else "4",
        "jetson_linux": ".".join(map(str, release)),
        "power_mode": mode or mode_id or "unknown",
    }
