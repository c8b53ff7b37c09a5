"""Downloads from the Hugging Face hub."""

import os
from pathlib import Path

# Some mirrors set HF_HUB_ETAG_TIMEOUT to years, and httpcore2 2.19 crashes above 24 days.
_MAX_TIMEOUT_SECONDS = 86_400


def download_file(repository: str, name: str, revision: str | None, force: bool = False) -> Path:
    """Return the path of a repository's file in the hub's cache. With `force`, download it again."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return Path(hf_hub_download(repository, name, revision=revision, force_download=force))
