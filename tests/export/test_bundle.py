"""`tokencut export --out` and `--calibrate`."""

import json
import os

import pytest
import xxhash
from PIL import Image

from tests.support.samples import call_cli, load_photo, run_cli
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.export import export_model
from tokencut_rt.export.bundle import BundleWriter
from tokencut_rt.models.model import open_model


def write_cache_entry(directory, kind, content):
    """Write `content` under a valid cache entry name."""
    key = xxhash.xxh3_64_hexdigest(content[::-1])
    path = directory / f"{kind}-{key}-{xxhash.xxh3_64_hexdigest(content)}.bin"
    path.write_bytes(content)
    return path


@pytest.fixture
def unrecorded_export(tmp_path):
    """An exported directory as release 0.1.0 wrote it, with no output manifest."""
    (directory := tmp_path / "model").mkdir()
    weights = write_cache_entry(directory, "weights", b"old weights")
    manifest = {"format": 1, "backbone": "dino-s16", "weights": weights.name}
    (directory / "tokencut.json").write_text(json.dumps(manifest, indent=2))
    return directory


@pytest.mark.slow
def test_exported_directory_runs_offline_with_empty_cache(tmp_path, cut):
    result = call_cli(
        "export", "--out", tmp_path / "model", "--precision", "fp32", "--frame", "64x48"
    )
    assert result.returncode == 0
    assert len(list(tmp_path.glob("model/*.onnx"))) == 3
    Image.fromarray(load_photo()).save(image := tmp_path / "photo.png")
    offline = os.environ | {
        "TOKENCUT_CACHE": str(tmp_path / "empty"),
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    result = run_cli("detect", image, "--json", "--backbone", tmp_path / "model", env=offline)
    assert json.loads(result.stdout)["objects"][0]["xyxy"] == cut(load_photo()).xyxy[0].tolist()
    result = run_cli("detect", image, env=offline)
    assert result.returncode == 1
    assert "tokencut export" in result.stderr

    next(tmp_path.glob("model/weights*")).write_bytes(b"truncated")
    with pytest.raises(TokenCutError, match="copy the exported directory again"):
        TokenCut(backbone=tmp_path / "model")
    (tmp_path / "model" / "tokencut.json").write_text('{"format": 99}')
    with pytest.raises(TokenCutError, match="newer tokencut-rt"):
        TokenCut(backbone=tmp_path / "model")


def test_export_removes_only_outdated_entries_that_it_wrote(unrecorded_export):
    directory = unrecorded_export
    outdated = next(directory.glob("weights-*"))
    calibration = write_cache_entry(directory, "calibration", b"user calibration")
    (notes := directory / "weights-notes.txt").write_text("user data")
    for _ in range(2):
        BundleWriter(directory, overwrite=False).write(open_model("dino-s16"))
    assert not outdated.exists()
    assert calibration.exists()
    assert notes.read_text() == "user data"
    assert open_model(directory).digest == open_model("dino-s16").digest


@pytest.mark.parametrize("pattern", ["tokencut.json", "weights-*"])
def test_export_rejects_edited_file_before_building(unrecorded_export, pattern):
    BundleWriter(unrecorded_export, overwrite=False)
    (path := next(unrecorded_export.glob(pattern))).write_text("{}")
    result = call_cli("export", "--out", unrecorded_export)
    assert result.returncode == 2
    assert f"{path.name} was edited" in result.stderr
    assert path.read_text() == "{}"


@pytest.mark.slow
def test_calibration_is_stored_in_export_or_else_in_cache(tmp_path, isolated_cache, cut):
    images = [load_photo(name) for name in ("astronaut", "coffee", "rocket")]
    shipped = open_model("dino-s16").get_calibration_path()
    export_model(tmp_path / "model", calibrate=images, size_wh=(64, 48), device="cpu")
    assert open_model("dino-s16").get_calibration_path() == shipped
    int8 = TokenCut(precision="int8", backbone=tmp_path / "model", device="cpu")
    assert int8.model.get_calibration_path().parent == tmp_path / "model"
    image = load_photo("camera")  # on some others, int8 rounding moves the box on some CPUs
    assert int8(image).xyxy.tolist() == cut(image).xyxy.tolist()
    with pytest.raises(TokenCutError, match="whose calibration takes precedence"):
        export_model(calibrate=images, backbone=tmp_path / "model")

    export_model(calibrate=images, size_wh=(64, 48), device="cpu")
    assert open_model("dino-s16").get_calibration_path().parent == isolated_cache
