"""Parsing of the prompts that the node receives as JSON, since ROS has no message type for them."""

import json
import re

from tokencut_rt.errors import SettingsError
from tokencut_rt.runtime.settings import validate_setting
from tokencut_rt.runtime.structures.prompt import Prompt, check_prompt_count


def parse_prompt_list(text: str) -> list[Prompt]:
    """Parse a JSON object with the fields of a `Prompt`, or a list that has one for each object."""
    values = _load_json(text)
    items = values if isinstance(values, list) else [values]
    check_prompt_count(None, None, None, len(items))
    return [Prompt.from_dict(item) for item in items]


def parse_prompt(text: str) -> Prompt:
    """Parse a JSON object with the fields of a `Prompt`."""
    return Prompt.from_dict(_load_json(text))


def parse_correction(text: str) -> tuple[int, Prompt]:
    """Parse a JSON object with an "object_id" and the fields of a `Prompt`."""
    values = _load_json(text)
    object_id = values.pop("object_id", None) if isinstance(values, dict) else None
    is_valid = re.fullmatch(r"[0-9]{1,18}", str(object_id)) is not None  # a detection's id is text
    validate_setting("object_id", object_id, is_valid, "the id of a detection")
    return int(str(object_id)), Prompt.from_dict(values)


def _load_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"a prompt must be JSON, got {text[:200]!r}: {error}") from None
