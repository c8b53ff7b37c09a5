"""The single-file model in a C++ program and in a Triton server. `.ci/deploy` installs both."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.export.helpers import SIZE_HW, load_runner
from tests.support.samples import ROOT, load_photo

pytestmark = pytest.mark.slow
TOOLS_DIRECTORY = Path(os.environ.get("TOKENCUT_CI_TOOLS", ROOT / ".venv-tools"))


def require_tool(*names):
    if not (path := TOOLS_DIRECTORY.joinpath(*names)).exists():
        pytest.skip(f"{path} does not exist: run .ci/deploy")
    return path


def test_cpp_example_matches_runtime(export_directory, cut_224, tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={require_tool('onnxruntime')}"
    warning_flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    subprocess.run(
        ["cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, prefix, warning_flags], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    def run_example(pixels):
        Image.fromarray(pixels).save(tmp_path / "photo.png")
        command = [tmp_path / "detect", export_directory / "model.onnx", tmp_path / "photo.png"]
        return subprocess.run(command, capture_output=True, text=True)

    frame = load_photo("coffee", SIZE_HW)
    expected, printed = cut_224(frame), json.loads(run_example(frame).stdout)
    assert printed["xyxy"] == expected.xyxy[0].tolist()
    assert printed["confidence"] == pytest.approx(expected.confidence[0], abs=1e-3)
    assert printed["area"] == pytest.approx(expected.mask.mean(), abs=1e-3)

    empty = run_example(np.zeros((*SIZE_HW, 3), np.uint8))
    assert (empty.returncode, empty.stdout) == (0, "")
    wrong_size = run_example(load_photo("coffee", (40, 50)))
    assert wrong_size.returncode == 1
    assert "--frame 50x40" in wrong_size.stderr


@contextmanager
def run_triton_server(repository, backends):
    """Run Triton on loopback, and yield a function that sends it an HTTP request.

    NVIDIA's own ONNX Runtime backend ships only in its container images, so a Python backend is
    installed under that name. The server reads the unmodified model directory, and validates each
    tensor against its config.
    """
    server = require_tool("triton", "pytriton", "tritonserver")
    python = require_tool("triton-python")
    (backends / "onnxruntime").mkdir()
    shutil.copy(ROOT / "tests/support/triton_backend.py", backends / "onnxruntime" / "model.py")
    (backends / "python").symlink_to(server / "backends" / "python")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        server / "bin" / "tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--allow-vertex-ai=false",
    ]
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(python / "lib"),
        "PYTHONHOME": str(python),
        # The Python backend uses the environment of the first `python3` on PATH.
        "PATH": f"{python / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "ORT_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def send_request(path, body=None):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        with connection.getresponse() as response:
            return response.status, json.loads(response.read() or "null")

    with subprocess.Popen(command, env=environment) as process:
        try:
            deadline, status = time.monotonic() + 180, None
            while status != 200:
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
                with suppress(ConnectionError):
                    status, _ = send_request("/v2/health/ready")
            yield send_request
        finally:
            process.terminate()


def test_triton_serves_exported_model_directory(export_directory, tmp_path):
    frames = load_photo("coffee", SIZE_HW)[None]
    expected = load_runner(export_directory / "model.onnx", "onnxruntime")(frames)

    def build_request(frames):
        tensor = {"name": "frames", "datatype": "UINT8", "shape": frames.shape}
        return {"inputs": [tensor | {"data": frames.ravel().tolist()}]}

    with run_triton_server(export_directory / "models", tmp_path) as send_request:
        status, response = send_request("/v2/models/tokencut/infer", build_request(frames))
        invalid_status, _ = send_request("/v2/models/tokencut/infer", build_request(frames[:, :8]))
    assert (status, invalid_status) == (200, 400), response
    served = {out["name"]: np.reshape(out["data"], out["shape"]) for out in response["outputs"]}
    assert served["scores"][0, 0] > 0
    for name, values in zip(("boxes", "scores", "masks", "residual"), expected, strict=True):
        np.testing.assert_allclose(served[name], values, atol=1e-4)
