"""Extraction of a video's frames as the images of a dataset."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.scaling import PixelRange
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.locations import Source
from tokencut_rt.io.sources.recordings import read_recording
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.image_copies import encode_image
from tokencut_rt.labelling.journal import Presence, format_frame_name
from tokencut_rt.models.cache import hash_file
from tokencut_rt.runtime.structures.frame import DecodedFrame

_FRAME_SUFFIX = ".jpg"


class FrameExtractor:
    """Writes the frames of `video` in `frame_range` to images/train, from where the split moves them.

    A video is identified by its content, so it may be renamed, and a dataset may hold several.
    """

    def __init__(self, dataset: Dataset, video: Source, frame_range: FrameRange) -> None:
        self._dataset = dataset
        self._video = video
        self._frame_range = frame_range
        self._digest = hash_file(video.path)
        self._errors: list[TokenCutError] = []

    def extract_frames(
        self, pixel_range: PixelRange | None, progress: ProgressCallback
    ) -> list[TokenCutError]:
        """Write each frame that has no current image. Return the error of a damaged video, if any."""
        try:
            for frame in progress(self._read_frames(pixel_range), None, "extracting frames"):
                if not self._is_current(frame.frame_number):
                    self._write_frame(frame.frame_number, frame.rgb)
            if not self._errors:
                self._remove_unselected_frames()
        finally:
            self._dataset.journal.commit()
        return self._errors

    def _read_frames(self, pixel_range: PixelRange | None) -> Iterator[DecodedFrame]:
        """Yield the frames from the last one that precedes the first missing image."""
        start, stride = self._frame_range.start, self._frame_range.stride
        while start + stride in self._frame_range and all(
            map(self._is_current, (start, start + stride))
        ):
            start += stride
        remaining = replace(self._frame_range, start=start)
        try:
            yield from read_recording(
                self._video.path, pixel_range=pixel_range, frame_range=remaining
            )
        except TokenCutError as error:
            self._errors.append(error)

    def _remove_unselected_frames(self) -> None:
        """Remove the frames that earlier runs selected and this run does not, unless corrected."""
        prefix = format_frame_name(self._digest, 0).rstrip("0")
        for image in self._dataset.journal.iter_images(prefix):
            if int(image.name.removeprefix(prefix)) not in self._frame_range:
                self._dataset.remove_unless_corrected(image)

    def _is_current(self, frame_number: int) -> bool:
        image = self._dataset.journal.get_image(format_frame_name(self._digest, frame_number))
        return bool(image and image.presence and not image.is_outdated)

    def _write_frame(self, frame_number: int, rgb: np.ndarray) -> None:
        dataset, name = self._dataset, format_frame_name(self._digest, frame_number)
        file_name = f"{self._video.path.stem}_{frame_number:06d}{_FRAME_SUFFIX}"
        image = dataset.journal.get_image(name)
        location = (image and image.location) or dataset.assign_location(name, file_name, "train")
        image_path = location._replace(suffix=_FRAME_SUFFIX).image_path
        if not dataset.outputs.find_conflict(image_path):
            with dataset.replace_file(image_path, not location.suffix) as temporary_path:
                encode_image(rgb, temporary_path)
        dataset.journal.set_presence(name, Presence.COPY_ONLY)
        dataset.journal.record_copy(name, _FRAME_SUFFIX, None)
        dataset.journal.commit_periodically()
