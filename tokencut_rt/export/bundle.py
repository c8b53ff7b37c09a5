"""The exported directory, from which the Python runtime starts with no network."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.io import output_manifest
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.models.cache import is_intact
from tokencut_rt.models.model import MANIFEST_NAME, Model
from tokencut_rt.runtime.engines.search_cache import SearchEffort
from tokencut_rt.runtime.engines.selection import open_engine
from tokencut_rt.runtime.model_loading import load_model
from tokencut_rt.runtime.settings import PathLike, Settings
from tokencut_rt.runtime.structures.geometry import Geometry

log = logging.getLogger(__name__)

COMMAND = "export"  # the owner of the exported files in the output manifest
_CACHE_ENTRY_PATTERN = f"*-{'?' * 16}-{'?' * 16}.*"


def build_cache_entries(keywords: dict[str, Any], size_wh: tuple[int, int], motion: bool) -> Model:
    """Build and validate the engine of `TokenCut(**keywords)`, and ONNX graphs for other machines."""
    settings = Settings.from_preset(**keywords)
    open_engine(load_model(settings), settings, SearchEffort.EXPORT)  # caches the choice for `cut`
    with TokenCut(**keywords) as cut:
        geometry = Geometry.from_source_size(
            size_wh[::-1], settings.size, cut.model.architecture.patch
        )
        cut.engine.tune_kernels(1, geometry.input_hw, SearchEffort.EXPORT)
        cut.warmup(size_wh, motion=motion)
        cut.model.get_onnx_path("fp32")
        cut.model.get_onnx_path("fp16")
        if cut.model.find_calibration():
            cut.model.get_onnx_path("int8")
        log.info("ready for %s", cut.engine)
        return cut.model


class BundleWriter:
    """Writes an exported directory. The constructor raises on a file that may not be replaced."""

    def __init__(self, path: PathLike, overwrite: bool) -> None:
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        with OutputDirectory(self.path, COMMAND, overwrite) as outputs:
            outputs.check_writable([])
            intact = {path.name: is_intact(path) for path in self.path.glob(_CACHE_ENTRY_PATTERN)}
            if self._is_unrecorded_export():
                for name in [MANIFEST_NAME, *filter(intact.get, intact)]:
                    outputs.register_file(name)
            outputs.check_writable([MANIFEST_NAME, *(name for name in intact if not intact[name])])

    def write(self, model: Model) -> list[Path]:
        """Copy the weights and the cache entries that `model` used, and remove their old versions."""
        entries = {path.name: path for path in (model.weights_path, *model.cache.used_entries)}
        with OutputDirectory(self.path, COMMAND, self.overwrite) as outputs:
            for name, entry in sorted(entries.items()):
                if is_intact(self.path / name):
                    outputs.register_file(name)
                else:
                    with outputs.write_atomically(name) as temporary_path:
                        shutil.copyfile(entry, temporary_path)
            outputs.write_text(MANIFEST_NAME, model.format_manifest())
            # Entries of other kinds remain, such as a calibration or an engine for other hardware.
            for name in entries:
                outputs.remove_stale_files(name.partition("-")[0] + "-")
        return [self.path / name for name in sorted(entries)]

    def _is_unrecorded_export(self) -> bool:
        """Detect an export with no output manifest: one from release 0.1.0, or a partial copy."""
        if (self.path / output_manifest.FILE_NAME).exists():
            return False
        try:
            manifest = json.loads((self.path / MANIFEST_NAME).read_bytes())
            has_keys = set(manifest) == {"format", "backbone", "weights"}
            return has_keys and is_intact(self.path / manifest["weights"])
        except (OSError, ValueError, TypeError):
            return False
