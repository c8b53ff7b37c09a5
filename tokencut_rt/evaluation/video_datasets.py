"""Readers of DAVIS, FBMS and SegTrack v2 in their official layouts, and their scorer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.evaluation.datasets import read_name_list, select_names
from tokencut_rt.evaluation.ground_truth import validate_masks
from tokencut_rt.evaluation.prompts import simulate_prompt
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.mask_files import read_labels, read_mask
from tokencut_rt.io.sources.paths import get_natural_sort_key, is_image_name, list_images
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.result import add_error_source


@dataclass(frozen=True)
class VideoSequence:
    frames: list[Path]
    masks: dict[int, list[Path]]  # by annotated frame index: one file per object, or one for all

    def read_ground_truth(self, index: int) -> np.ndarray:
        """Return the union of the masks of frame `index`."""
        return np.any([_read_frame_mask(path) for path in self.masks[index]], axis=0)


@dataclass(frozen=True)
class VideoDataset:
    kind: str  # "davis", "fbms" or "segtrack"
    sequences: dict[str, VideoSequence]


def open_video_dataset(root: Path, sequence_list: Path | None = None) -> VideoDataset | None:
    """Open and validate the dataset at `root`, or return None if it has no known video layout.

    `sequence_list` is a text file that names the sequences to evaluate, one per line.
    """
    names = read_name_list(sequence_list) if sequence_list else None
    fbms_root = root / "Testset" if (root / "Testset").is_dir() else root
    if (root / "JPEGImages/480p").is_dir():
        kind, frame_root, mask_root = "davis", root / "JPEGImages/480p", root / "Annotations/480p"
        names = _read_davis_validation_split(root) if names is None else names
    elif (root / "JPEGImages").is_dir() and (root / "GroundTruth").is_dir():
        kind, frame_root, mask_root = "segtrack", root / "JPEGImages", root / "GroundTruth"
    elif any(fbms_root.glob("*/GroundTruth/")):
        kind, frame_root, mask_root = "fbms", fbms_root, fbms_root
    else:
        return None
    available = [path.name for path in frame_root.glob("[!.]*") if path.is_dir()]
    names = select_names(available, names, frame_root)
    sequences = {name: _open_sequence(kind, frame_root / name, mask_root / name) for name in names}
    return VideoDataset(kind, sequences)


def _read_davis_validation_split(root: Path) -> list[str] | None:
    if (sequence_list := root / "ImageSets/2016/val.txt").is_file():
        return read_name_list(sequence_list)
    if (frame_list := root / "ImageSets/480p/val.txt").is_file():
        names = re.findall(r"JPEGImages/480p/([^/]+)/", frame_list.read_text("utf-8"))
        return list(dict.fromkeys(names))
    return None


def _open_sequence(kind: str, frame_directory: Path, mask_directory: Path) -> VideoSequence:
    names = filter(is_image_name, (path.name for path in frame_directory.iterdir()))
    frames = [frame_directory / name for name in sorted(names, key=get_natural_sort_key)]
    if kind == "fbms":
        paths = [p for p in mask_directory.glob("GroundTruth/*_gt.ppm") if "PROB" not in p.name]
        paths = paths or list(mask_directory.glob("GroundTruth/*.pgm"))
    else:
        paths = list_images(mask_directory)
    frame_indices = {_parse_frame_number(path): index for index, path in enumerate(frames)}
    masks: dict[int, list[Path]] = {}
    for path in paths:
        if (number := _parse_frame_number(path)) not in frame_indices:
            raise TokenCutError(f"{path} is for frame {number}, which is not in {frame_directory}")
        masks.setdefault(frame_indices[number], []).append(path)
    if not masks:
        raise TokenCutError(f"{mask_directory} contains no masks")
    pairs = ((frames[index], path) for index in masks for path in masks[index])
    validate_masks(pairs, _read_frame_mask, mask_directory)
    return VideoSequence(frames, masks)


def _parse_frame_number(path: Path) -> int | str:
    """Return the last number in the stem: frames and masks differ in prefix and zero padding."""
    numbers = re.findall(r"\d+", path.stem)
    return int(numbers[-1]) if numbers else path.stem


def _read_frame_mask(path: Path) -> np.ndarray:
    if path.suffix == ".pgm":  # in FBMS, every non-zero grey level is an object id
        return read_labels(path) > 0
    if not path.name.endswith("_gt.ppm"):
        return read_mask(path)
    try:  # in FBMS's colour masks the background is white, and an object may be black
        return decode_image(path).min(2) < 255
    except TokenCutError as error:
        raise add_error_source(str(path), error) from error


class VideoScorer:
    """Computes the Jaccard index, averaged over each sequence's frames and then over sequences.

    With a `prompt_kind`, each sequence starts at its first frame with an annotated object. `options`
    are passed to `TokenCut.video`.
    """

    def __init__(
        self,
        cut: TokenCut,
        dataset: VideoDataset,
        prompt_kind: str | None = None,
        **options: object,
    ) -> None:
        self.cut, self.dataset, self.prompt_kind, self.options = cut, dataset, prompt_kind, options
        self._scores = dict.fromkeys(dataset.sequences, 0.0)

    def run(self) -> Iterator[TokenCutError | None]:
        """Score each sequence, and yield its error or None."""
        for name, sequence in self.dataset.sequences.items():
            try:
                self._score_sequence(name, sequence)
            except SettingsError:
                raise
            except TokenCutError as error:
                yield error
            else:
                yield None

    def compute_scores(self) -> dict[str, float]:
        """Return the mean as "Jaccard", followed by each sequence's score, in percent."""
        return {"Jaccard": float(np.mean(list(self._scores.values())))} | self._scores

    def _score_sequence(self, name: str, sequence: VideoSequence) -> None:
        options: dict[str, Any] = dict(self.options)
        if options.get("flow") and Path(options["flow"], name).is_dir():
            options["flow"] = Path(options["flow"], name)
        start, masks = 0, sequence.masks
        if self.prompt_kind:
            start = next(
                index for index in sorted(masks) if sequence.read_ground_truth(index).any()
            )
            options |= simulate_prompt(self.prompt_kind, sequence.read_ground_truth(start))
        frame_count = sum(index >= start for index in masks)
        for result in self.cut.video(sequence.frames[start:], **options):
            if (index := start + result.frame_number) in masks:
                true_mask = sequence.read_ground_truth(index)
                if true_mask.shape != (shape := result.mask.shape):
                    raise TokenCutError(f"{masks[index][0]} must have its frame's shape, {shape}")
                self._scores[name] += 100 * compute_mask_iou(result.mask, true_mask) / frame_count
