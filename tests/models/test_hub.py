"""Downloads from the model hub."""

import json

import pytest

from tokencut_rt.models import hub
from tokencut_rt.models.backbones import BACKBONES


@pytest.mark.slow
def test_download_succeeds_with_very_long_etag_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    spec = BACKBONES["dino-s16"]
    config = hub.download_file(spec.repository, "config.json", spec.revision)
    assert json.loads(config.read_text())["num_features"] == 384
