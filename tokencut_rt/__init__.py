"""TokenCut in real time: find and segment objects with no labels."""

from tokencut_rt.api.gallery import Gallery
from tokencut_rt.api.live_stream import LiveStream
from tokencut_rt.api.stream_options import StreamOptions
from tokencut_rt.api.stream_session import Follow
from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.export import export_model
from tokencut_rt.runtime.settings import TokenCutOptions
from tokencut_rt.runtime.structures.prompt import Prompt
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.video_result import LiveDetections, VideoDetections
from tokencut_rt.runtime.video.offline.settings import VideoOptions
from tokencut_rt.training.detector.training import train
from tokencut_rt.training.fitting import fit

__version__ = "0.2.0"
__all__ = [
    "Detections",
    "Follow",
    "Gallery",
    "LiveDetections",
    "LiveStream",
    "Prompt",
    "StreamOptions",
    "TokenCut",
    "TokenCutError",
    "TokenCutOptions",
    "VideoDetections",
    "VideoOptions",
    "export_model",
    "fit",
    "train",
]
