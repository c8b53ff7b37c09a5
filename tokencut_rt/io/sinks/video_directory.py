"""Writer for the output of `tokencut video`: per-frame images, result files and an overlay video."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.sinks import rendering
from tokencut_rt.io.sinks.atomic import AtomicAppender
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.sinks.video_writer import VideoWriter
from tokencut_rt.runtime.structures.video_result import VideoDetections

OVERLAY_FILE_NAME = "overlay.mp4"
FRAME_DIRECTORIES = {"masks": rendering.render_mask, "labels": rendering.render_labels}
_RESULTS_FILE_NAME = "results.jsonl"
_MOT_FILE_NAME = "mot.txt"


class VideoDirectoryWriter:
    """The constructor checks the directory for conflicts. The first `add_frame` call modifies it."""

    def __init__(self, outputs: OutputDirectory, mot: bool) -> None:
        self._outputs = outputs
        self._text_names = [_RESULTS_FILE_NAME, _MOT_FILE_NAME] if mot else [_RESULTS_FILE_NAME]
        self._appenders: dict[str, AtomicAppender] = {}
        self._exit_stack = ExitStack()
        outputs.check_writable([])
        if outputs.path.is_dir():
            outputs.acquire_lock()
        outputs.check_writable([OVERLAY_FILE_NAME, *self._text_names, *self._list_frame_files()])
        self._video = VideoWriter(outputs.path / OVERLAY_FILE_NAME, outputs)

    def add_frame(self, rgb: np.ndarray, result: VideoDetections, record: JsonObject) -> None:
        if not self._appenders:
            self._open_files()
        for directory, render in FRAME_DIRECTORIES.items():
            name = f"{directory}/{result.frame_number:06d}.png"
            with self._outputs.write_atomically(name) as temporary:
                render(rgb, result).save(temporary, compress_level=1)
        self._video.write(result.plot(rgb), result.time)
        for name, file in self._appenders.items():
            text = format_mot_lines(result) if name == _MOT_FILE_NAME else json.dumps(record) + "\n"
            file.write(text.encode())
            file.commit()

    def __enter__(self) -> "VideoDirectoryWriter":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def _open_files(self) -> None:
        self._outputs.acquire_lock()
        self._outputs.remove_stale_files()  # first, so that a killed run leaves no older output
        for name in self._text_names:
            appender = self._outputs.open_appender(name)
            self._appenders[name] = self._exit_stack.enter_context(closing(appender))
        self._exit_stack.enter_context(self._video)

    def _list_frame_files(self) -> Iterator[str]:
        """Yield every file that is named like a frame, since the frame count is not yet known."""
        for directory in FRAME_DIRECTORIES:
            for path in sorted((self._outputs.path / directory).glob("*.png")):
                if re.fullmatch(r"\d{6,}", path.stem):
                    yield f"{directory}/{path.name}"


def format_mot_lines(result: VideoDetections) -> str:
    """Format `result` as MOTChallenge lines, in which frames and pixels are 1-based."""
    ids, boxes = result.label_values, result.xyxy.tolist()
    objects = zip(ids, boxes, result.confidence.tolist(), strict=True)
    return "".join(
        f"{result.frame_number + 1},{object_id},{left + 1},{top + 1},{right - left},{bottom - top},"
        f"{confidence:.4f},-1,-1,-1\n"
        for object_id, (left, top, right, bottom), confidence in objects
    )
