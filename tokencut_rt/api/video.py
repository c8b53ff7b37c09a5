"""Selection of the optical flow and the decoder for a video."""

import os
from dataclasses import replace
from pathlib import Path

from tokencut_rt.errors import SettingsError
from tokencut_rt.io.decoding.video_codec import DecoderOptions
from tokencut_rt.io.sources.flow_files import create_flow_reader
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import has_spare_threads
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.video.flow.estimators import DIS_NAMES
from tokencut_rt.runtime.video.offline.settings import VideoSettings


def resolve_flow_path(settings: VideoSettings, region: Region) -> VideoSettings:
    """Expand `~` in `settings.flow`, and replace a directory by a reader of its `.flo` files."""
    if not isinstance(settings.flow, str | os.PathLike) or settings.flow in DIS_NAMES:
        return settings
    path = Path(os.path.expanduser(settings.flow))
    if path.is_dir() and region.roi:
        raise SettingsError(f"roi must be None with flow='{path}': .flo files cover full frames")
    return replace(settings, flow=create_flow_reader(path) if path.is_dir() else str(path))


def select_decoder(pipeline: Pipeline, is_live: bool) -> DecoderOptions:
    """Use the engine's GPU and, unless that would add latency or exceed `threads`, frame threads."""
    gpu, uses_threads = pipeline.engine.gpu, has_spare_threads(pipeline) and not is_live
    return DecoderOptions(
        pipeline.settings.thread_count if uses_threads else 1, gpu.index if gpu else None
    )
