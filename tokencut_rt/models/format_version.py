"""The version check of stored files."""

from tokencut_rt.errors import TokenCutError


def check_format_version(path: object, version: int, max_version: int) -> None:
    """Raise TokenCutError if the file at `path` has a format `version` above `max_version`."""
    if version > max_version:
        raise TokenCutError(
            f"{path} is from a newer tokencut-rt (format version {version}, but this release "
            f"reads up to {max_version}): upgrade tokencut-rt"
        )
