"""Installation, installation hints and the demo."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.machines import ORIN_NANO, THOR, create_fake_root, make_desktop_files
from tests.support.samples import ROOT, load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.errors import get_library_hint, import_optional

# For each machine: its system files, the expected GPU extra and the expected constraints file.
MACHINES = {
    "no driver": (make_desktop_files("has failed"), None, None),
    "CUDA 11": (
        make_desktop_files("470.256  Driver Version: 470.256  CUDA Version: 11.4"),
        None,
        None,
    ),
    "CUDA 12": (
        make_desktop_files("570.133  Driver Version: 570.133  CUDA Version: 12.8"),
        "gpu12",
        None,
    ),
    "CUDA 13": (
        make_desktop_files("580.159  Driver Version: 580.159  CUDA Version: 13.0"),
        "gpu13",
        None,
    ),
    "driver 610": (
        make_desktop_files("610.43  KMD Version: 610.43  CUDA UMD Version: 13.3"),
        "gpu13",
        None,
    ),
    "JetPack 6": (ORIN_NANO, "gpu12", "constraints/jetpack6.txt"),
    "JetPack 7": (THOR, "gpu13", "constraints/jetpack7.txt"),
}


@pytest.fixture(params=MACHINES)
def machine(request, tmp_path, monkeypatch):
    files, extra, constraints = MACHINES[request.param]
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return create_fake_root(tmp_path, files), extra, constraints


def test_make_selects_extra_and_constraints_for_machine(machine):
    root, extra, constraints = machine
    command = [
        "make",
        "-n",
        "demo",
        f"VENV={root}/env",
        f"TEGRA_RELEASE={root}/etc/nv_tegra_release",
    ]
    # Clear the environment, through which an outer make exports its variables.
    dry_run = subprocess.check_output(
        command, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]}
    )
    assert (f'".[test,{extra}]"' if extra else '".[test]"') in dry_run
    assert ("--system-site-packages" in dry_run) == ("--constraint" in dry_run) == bool(constraints)
    if constraints:
        assert constraints in dry_run
        assert (ROOT / constraints).exists()


def test_install_hints_match_machine(machine):
    root, extra, constraints = machine
    hints = {module: get_library_hint(module, root=root) for module in ("cupy", "cv2", "tensorrt")}
    assert f'".[{extra or "gpu13"}]"' in hints["cupy"]
    if constraints:
        assert constraints in hints["cupy"]
        assert constraints in get_library_hint("av", "video", root)
        assert "apt install" in hints["cv2"]
        assert "apt install" in hints["tensorrt"]
        assert "NVIDIA's torch" in get_library_hint("torch", "torch", root)
    else:
        assert "pip install opencv-python-headless" in hints["cv2"]
        assert hints["tensorrt"] == hints["cupy"]


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(TokenCutError, match=r'av cannot be imported .* "\.\[video\]"'):
        import_optional("av", "video")


@pytest.mark.slow
def test_read_only_base_install_detects_and_caches_kernels(tmp_path, cut):
    uv = shutil.which("uv") or pytest.skip("uv is not installed")
    subprocess.run([uv, "build", "-q", "--out-dir", tmp_path, ROOT], check=True)
    environment = tmp_path / "env"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, environment], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    subprocess.run([uv, "pip", "install", "-q", "--python", environment, wheel], check=True)
    packages = next(environment.glob("lib/*/site-packages"))
    assert not (packages / "torch").exists()
    tracked = subprocess.check_output(["git", "ls-files", "tokencut_rt"], cwd=ROOT, text=True)
    assert [name for name in tracked.splitlines() if not (packages / name).exists()] == []

    # Root ignores permission bits, so block each directory by creating a file at its path.
    (packages / "tokencut_rt/kernels/cpu/__pycache__").touch()
    (tmp_path / "home").touch()
    from huggingface_hub.constants import HF_HUB_CACHE

    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "NUMBA_CACHE_DIR")}
    variables |= {
        "TOKENCUT_CACHE": str(tmp_path / "cache"),
        "XDG_CACHE_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "HF_TOKEN_PATH": str(tmp_path / "no token"),
    }
    Image.fromarray(load_photo("coffee")).save(tmp_path / "cup.png")
    command = [environment / "bin/tokencut", "detect", "cup.png", "--json", "--precision", "fp32"]
    record = json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))
    assert record["objects"][0]["xyxy"] == cut(load_photo("coffee")).xyxy[0].tolist()

    variables["NUMBA_DEBUG_CACHE"] = "1"
    second_run = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert "data loaded from" in second_run
    assert "data saved to" not in second_run


@pytest.mark.slow
def test_demo_writes_image(tmp_path):
    stdout = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path / "demo.jpg"], text=True
    )
    assert "0.32 s" in stdout
    assert Image.open(tmp_path / "demo.jpg").size == (600, 400)
