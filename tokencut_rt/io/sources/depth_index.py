"""Lookup of a frame's depth file by the name, the stamp or the frame index in its file name."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.ros.pairing import DEFAULT_TOLERANCE_SECONDS
from tokencut_rt.io.sources.paths import get_natural_sort_key

_DEPTH_ONLY_SUFFIXES = (".npy", ".exr", ".pfm")
DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", *_DEPTH_ONLY_SUFFIXES)
_MAX_STAMP_GAP = Decimal(str(DEFAULT_TOLERANCE_SECONDS))
_STREAM_LABELS = re.compile(r"depth|colou?r|rgb|image|img|[-_. ]")
# Unix time in seconds, ms, µs or ns, with an optional fraction; or seconds since a simulation began.
_UNIX_STAMP = re.compile(r"(?<!\d)([12]\d{9})((?:\d{3}){0,3})(?:\.(\d+)|[-_](\d{9}))?(?!\d)")
_DECIMAL_STAMP = re.compile(r"(?<![a-z\d])\d+\.\d+(?!.*\d)")


class DepthFileIndex:
    """Finds the depth files of image files. `source_name` is used in errors.

    Names may differ in the stream label, as in 0001-color.jpg and 1-depth.png. If they have stamps, as
    in 1305031102.175304.png, the nearest one matches.
    """

    def __init__(self, files: list[Path], source_name: object) -> None:
        self._source_name = source_name
        by_directory = defaultdict(list)
        for file in files:
            by_directory[file.absolute().parent].append(file)
        self._directories = {path: _DepthDirectory(group) for path, group in by_directory.items()}
        self._select_directories = cache(self._list_nearest_directories)

    def find_depth_file(self, image: Path) -> Path | None:
        """Return the depth file of `image`, or None if no depth was recorded near its stamp."""
        directories = self._select_directories(image.absolute().parent)
        stamp = parse_stamp(image)
        files = [file for directory in directories for file in directory.match_name(image)]
        if not files and stamp is not None and any(d.stamps for d in directories):
            files = [file for directory in directories for file in directory.match_stamp(stamp)]
        elif not files:
            raise TokenCutError(f"{self._source_name} has no depth file that matches {image}")
        return _get_only_file(files, image)

    def find_nearest_file(self, seconds: float) -> Path | None:
        """Return the depth file whose stamp is nearest to `seconds`, or None if it is too far."""
        stamp, directories = Decimal(seconds), self._directories.values()
        return _get_only_file([f for d in directories for f in d.match_stamp(stamp)], seconds)

    def _list_nearest_directories(self, image_directory: Path) -> list["_DepthDirectory"]:
        """Select the image's scene: the directories whose paths have the most names in common."""
        names = Counter(image_directory.parts)
        overlaps = {path: (names & Counter(path.parts)).total() for path in self._directories}
        best = max(overlaps.values(), default=0)
        return [self._directories[path] for path in overlaps if overlaps[path] == best]


class _DepthDirectory:
    """The depth files of one directory, by name and by stamp."""

    def __init__(self, files: list[Path]) -> None:
        self._by_key: dict[str, list[Path]] = defaultdict(list)
        self._by_stamp: dict[Decimal, list[Path]] = defaultdict(list)
        for file in files:
            self._by_key[_get_match_key(file)].append(file)
            if (stamp := parse_stamp(file)) is not None:
                self._by_stamp[stamp].append(file)
        self.stamps = sorted(self._by_stamp)
        # Depth that is a frame period or more from the image belongs to another frame.
        periods = [second - first for first, second in pairwise(self.stamps)]
        self._tolerance = min(_MAX_STAMP_GAP, median(periods or [_MAX_STAMP_GAP]))

    def match_name(self, image: Path) -> list[Path]:
        files = self._by_key.get(_get_match_key(image), [])
        return [file for file in files if file.resolve() != image.resolve()]

    def match_stamp(self, stamp: Decimal) -> list[Path]:
        index = bisect_left(self.stamps, stamp)
        neighbours = self.stamps[max(0, index - 1) : index + 1]
        nearest = min(neighbours, key=lambda other: abs(other - stamp), default=None)
        if nearest is None or abs(nearest - stamp) >= self._tolerance:
            return []
        return self._by_stamp[nearest]


def list_depth_files(directory: Path) -> list[Path]:
    """List the depth files under `directory` in natural order, without the colour images beside them."""
    files = list(filter(has_depth_suffix, directory.rglob("[!.]*")))
    named = [path for path in files if "depth" in str(path.relative_to(directory)).lower()]
    if not named:  # 0.png beside 0.exr is its colour image
        stems = {path.with_suffix("") for path in files if _is_depth_only(path)}
        files = [f for f in files if _is_depth_only(f) or f.with_suffix("") not in stems]
    return sorted(named or files, key=lambda path: get_natural_sort_key(str(path)))


def assign_files_to_frames(
    files: list[Path], count_frames: Callable[[], int], source_name: object
) -> dict[int, Path]:
    """Return `files` by the index of their video frame. A missing index is a frame without depth.

    `count_frames` is called only if the names leave the pairing ambiguous, since it reads the video.
    """
    numbers = _parse_frame_numbers(files)
    first, last = min(numbers, default=0), max(numbers, default=0)
    if not (first == 0 and 1 in numbers):
        count = count_frames()
        is_offset = numbers and (last - first + 1 == count or (first == 1 and last > count))
        if not is_offset and len(files) == count:
            return dict(enumerate(files))
        if not is_offset and (not numbers or first == 1 or last >= count):
            raise TokenCutError(
                f"{source_name} has {len(files)} depth files ({files[0].name} to {files[-1].name}) for "
                f"{count} frames, so their pairing is ambiguous: number them by frame, from 0"
            )
        first = first if is_offset else 0
    return {number - first: file for number, file in zip(numbers, files, strict=True)}


def _parse_frame_numbers(files: list[Path]) -> list[int]:
    """Return the one number that distinguishes the names of `files`, or [] if there is none."""
    if parse_stamp(files[0]) is not None:
        return []
    rows = [[int(number) for number in re.findall(r"\d+", file.stem)] for file in files]
    varying = [column for column in zip(*rows, strict=False) if len(set(column)) > 1]
    return list(varying[0]) if len(varying) == 1 and len(set(varying[0])) == len(files) else []


def has_depth_suffix(path: Path) -> bool:
    return path.suffix.lower() in DEPTH_SUFFIXES


def parse_stamp(path: Path) -> Decimal | None:
    """Return the seconds in the name of `path`, or None if it has no stamp."""
    if match := _UNIX_STAMP.search(path.stem):
        return Decimal(f"{match[1]}.{match[2]}{match[3] or match[4] or 0}")
    match = _DECIMAL_STAMP.search(path.stem.lower())
    return Decimal(match[0]) if match else None


def _is_depth_only(path: Path) -> bool:
    return path.suffix.lower() in _DEPTH_ONLY_SUFFIXES


def _get_only_file(files: list[Path], frame: object) -> Path | None:
    if len(files) > 1:
        raise TokenCutError(f"{frame} matches two depth files: {files[0]} and {files[1]}")
    return files[0] if files else None


def _get_match_key(path: Path) -> str:
    """Return the name of `path` without stream labels, and without an index's leading zeros."""
    name = re.sub(r"^0+(?=\d)|(?<=[^\d.])0+(?=\d)", "", path.stem.lower())
    return " ".join(_STREAM_LABELS.sub(" ", name).split())
