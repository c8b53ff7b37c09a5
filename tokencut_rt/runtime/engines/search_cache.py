"""The time budgets of searches for the fastest engine or kernel, and their cached results."""

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.models.cache import Cache

BUDGET_VARIABLE = "TOKENCUT_SEARCH_SECONDS"
ResultT = TypeVar("ResultT")


class SearchEffort(IntEnum):
    """The occasion of a search. Its value is the budget in seconds."""

    LOOKUP = 0  # in the middle of a job, where only a cached result may be used
    FIRST_USE = 10
    WARMUP = 30
    EXPORT = 600


def load_or_search(
    cache: Cache, name: str, key: object, effort: SearchEffort, search: Callable[[float], ResultT]
) -> ResultT | None:
    """Return the cached result of the most thorough search, running one if none had this `effort`.

    Args:
        cache: Stores the result, so that later processes make the same choice.
        name: The entry's name.
        key: Identifies the device, the model and the size class.
        effort: The minimum effort of the result.
        search: Takes a budget in seconds, and returns a JSON-serialisable result.

    Returns:
        The result. It is None if searching is disabled, or if nothing is cached and nothing can be
        stored: a choice that is not stored could differ from run to run.
    """
    if not (max_seconds := _read_max_seconds()):
        return None

    def write_result(path: Path) -> None:
        path.write_text(json.dumps(search(min(float(effort), max_seconds))))

    for stored_effort in sorted(SearchEffort, reverse=True)[:-1]:
        entry_key = [key, stored_effort.name]
        if (stored_effort == effort and cache.is_writable) or cache.find_entry(name, entry_key):
            with suppress(TokenCutError):
                return json.loads(cache.fetch_entry(name, entry_key, write_result).read_text())
    return None


def get_size_class(patch_count: int, classes_per_octave: int = 1) -> int:
    """Return the index of the logarithmic range that holds `patch_count`."""
    return round(classes_per_octave * math.log2(patch_count))


def _read_max_seconds() -> float:
    text = os.environ.get(BUDGET_VARIABLE) or "inf"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise SettingsError(f"{BUDGET_VARIABLE} must be a number of seconds from 0, got {text!r}")
