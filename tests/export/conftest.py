import pytest

from tests.export.helpers import FRAME, SIZE
from tests.support.samples import BACKBONE, call_cli
from tokencut_rt import TokenCut


@pytest.fixture(scope="session")
def export_directory(tmp_path_factory):
    """A directory with `model.onnx` in float32, and `models/tokencut` for Triton."""
    directory = tmp_path_factory.mktemp("exported")
    result = call_cli(
        *("export", "--frame", FRAME, "--size", SIZE, "--backbone", BACKBONE),
        *("--onnx", directory / "model.onnx", "--triton", directory / "models" / "tokencut"),
    )
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="session")
def cut_224():
    """The runtime that the model in `export_directory` must agree with."""
    return TokenCut(size=SIZE, precision="fp32", device="cpu", backbone=BACKBONE)
