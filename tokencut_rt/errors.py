"""The public exception types, and installation hints for missing libraries."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from tokencut_rt import host

_JETPACK_7_MIN_RELEASE = (38,)  # the Jetson Linux release number
_JETPACK_HINT = (
    "run `sudo apt install nvidia-jetpack`, and create the venv with --system-site-packages"
)


class TokenCutError(Exception):
    """Invalid input or an unusable environment. The message states the cause and any known fix."""


class SettingsError(TokenCutError, ValueError):
    """A setting or an argument has an invalid value."""


def import_optional(module: str, extra: str | None = None) -> ModuleType:
    """Import `module`, or raise a `TokenCutError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        hint = get_library_hint(module, extra)
        raise TokenCutError(f"{module} cannot be imported ({error}): {hint}") from error


def get_library_hint(module: str, extra: str | None = None, root: Path = Path("/")) -> str:
    """Return the instruction that installs `module` on the machine whose file system is at `root`.

    `extra` is the package extra that provides the module. Omit it for base dependencies, and for
    CuPy and TensorRT, whose extra is selected by the machine's CUDA version.
    """
    library = module.partition(".")[0]
    jetson = host.read_jetson_release(root)
    if jetson and library in ("cv2", "tensorrt"):
        return _JETPACK_HINT
    if jetson and library in ("torch", "timm"):
        return (
            "install NVIDIA's torch and torchvision for this JetPack (PyPI's may not use its GPU), "
            f"then {get_install_hint('torch', root)}"
        )
    if library == "cv2":
        return "run `pip install opencv-python-headless`"
    if library in ("cupy", "tensorrt"):
        cuda12 = jetson < _JETPACK_7_MIN_RELEASE if jetson else host.read_driver_cuda_major() == 12
        extra = "gpu12" if cuda12 else "gpu13"
    return get_install_hint(extra, root)


def get_install_hint(extra: str | None, root: Path = Path("/")) -> str:
    """Return the command that installs `extra`, constrained to JetPack's NumPy on a Jetson."""
    command = "pip install"
    if jetson := host.read_jetson_release(root):
        jetpack = 6 if jetson < _JETPACK_7_MIN_RELEASE else 7
        command += f" -c constraints/jetpack{jetpack}.txt"
    target = f'".[{extra}]"' if extra else "."
    return f"run `{command} {target}` in the tokencut-rt checkout"
