"""Loading a backbone from the hub, a file or an exported directory, and caching its ONNX graphs."""

import copy
import json
import logging
import os
import re
from dataclasses import asdict, replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.host import get_cache_directory
from tokencut_rt.models import hub
from tokencut_rt.models.backbones import BACKBONES, Architecture, iter_towers
from tokencut_rt.models.cache import BuildEntry, Cache, get_entry_digest, hash_file, is_intact
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.detector import (
    CANDIDATE_COUNT,
    KERNEL_CHANNELS,
    MASK_SCALE,
    PATCH_SCORE_COUNT,
    Detector,
)
from tokencut_rt.models.format_version import check_format_version
from tokencut_rt.models.positions import resample_positions
from tokencut_rt.models.quantisation.calibration import find_calibration

log = logging.getLogger(__name__)

MANIFEST_NAME = "tokencut.json"
FORMAT_VERSION = 1  # of an exported directory and of the weights file in it


class Model:
    """A backbone's converted weights, and the outputs that an engine computes from them.

    Attributes:
        name: The registry name, hub name or path that the backbone was opened by.
        architecture: The ViT's dimensions and input normalisation.
        spec: The registry entry, or None for a backbone that has none.
        digest: The hash of the weights file.
        fingerprint: The head count and a few key weights, which identify the backbone in any dtype.
        position: A function from a patch grid's `(rows, columns)` to the ONNX graph's `position`
            input, float32 (1, patches, channels).
    """

    def __init__(self, name: str, weights_path: Path, cache: Cache) -> None:
        self.name, self.weights_path, self.cache = name, weights_path, cache
        self.digest = get_entry_digest(weights_path)
        # These select the outputs besides the keys. The `with_` methods set them.
        self.class_attention = False
        self.taps: tuple[int, ...] = ()
        self.detector: Detector | None = None
        with safe_open(weights_path, "np") as file:
            self.architecture = Architecture.from_dict(json.loads(file.metadata()["architecture"]))
            names = file.keys()
            towers = [tower for _, tower in iter_towers(self.architecture, {n: n for n in names})]
            tables = [file.get_tensor(tower["position"]) for tower in towers]
            samples = np.hstack([file.get_tensor(tower["key.weight"])[0, :8] for tower in towers])
        self.spec = BACKBONES.get(name)
        if self.spec:
            self.architecture = replace(self.architecture, tau=self.spec.tau)
        self.fingerprint = [self.architecture.heads, *(float(f"{value:.5g}") for value in samples)]
        self.position = lru_cache(maxsize=4)(partial(_compute_position_input, tables))

    def get_cache_key(self, precision: str = "fp32") -> list[object]:
        """Return the cache key for a file that is built from this model in `precision`."""
        calibration = hash_file(self.get_calibration_path()) if precision == "int8" else None
        outputs = [self.class_attention, self.taps, self.detector and self.detector.digest]
        return [self.digest, _hash_graph_sources(), outputs, calibration]

    def output_shapes(self, batch: int, input_hw: tuple[int, int]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the ONNX graph's float32 outputs.

        Args:
            batch: The number of frames.
            input_hw: The (height, width) of the backbone's input, in pixels.

        Returns:
            The shape of each output by its name, in the graph's order.
        """
        rows, columns = self.architecture.get_grid_hw(*input_hw)
        channels = self.architecture.key_width
        if self.class_attention:
            channels += self.architecture.heads
        shapes: dict[str, tuple[int, ...]] = {"keys": (rows * columns, channels)}
        if self.detector:
            mask_hw = MASK_SCALE * rows, MASK_SCALE * columns
            shapes |= {
                "scores": (CANDIDATE_COUNT,),
                "masks": (CANDIDATE_COUNT, *mask_hw),
                "kernels": (rows * columns, KERNEL_CHANNELS),
                "mask_features": (KERNEL_CHANNELS, *mask_hw),
                "patch_scores": (rows * columns, PATCH_SCORE_COUNT),
                "tokens": (rows * columns, self.architecture.width),
                "colours": (mask_hw[0] * mask_hw[1], 3),
                "descriptors": (CANDIDATE_COUNT, self.architecture.width + COLOUR_BIN_COUNT),
            }
        elif self.taps:
            shapes["features"] = rows * columns, len(self.taps) * self.architecture.width
        return {name: (batch, *shape) for name, shape in shapes.items()}

    def has_fingerprint(self, other: list[float]) -> bool:
        """Compare `other` with `fingerprint`, to a tolerance that accepts a float16 copy."""
        expected = self.fingerprint
        return len(other) == len(expected) and np.allclose(other, expected, rtol=1e-2, atol=1e-5)

    def find_calibration(self) -> Path | None:
        """Return the path of the int8 calibration, or None if the backbone has none."""
        return find_calibration(self.cache, self.digest, self.has_fingerprint)

    def get_calibration_path(self) -> Path:
        """Return the path of the int8 calibration. Raise TokenCutError if the backbone has none."""
        if not (path := self.find_calibration()):
            raise TokenCutError(
                f"precision='int8' requires a calibration, and backbone={self.name!r} has none: "
                "run `tokencut export --calibrate DIRECTORY`"
            )
        return path

    def with_class_attention(self) -> "Model":
        """Return a copy that appends the class token's attention, per head, to each key."""
        model = self._copy_single_backbone("FOUND's teacher")
        model.class_attention = True
        return model

    def with_features(self, taps: tuple[int, ...]) -> "Model":
        """Return a copy that also outputs `features`: the tokens after the blocks in `taps`."""
        model = self._copy_single_backbone("a detector")
        model.taps = taps
        return model

    def with_detector(self, detector: Detector) -> "Model":
        """Return a copy that also runs the head and the decoding of `detector`."""
        model = self.with_features(detector.taps)
        model.detector = detector
        return model

    def load_tensors(self) -> dict[str, np.ndarray]:
        """Read the weights, under the names that `checkpoints` describes."""
        return load_file(self.weights_path)

    def get_onnx_path(
        self, precision: str = "fp32", onnxruntime_attention: bool = False, on_gpu: bool = False
    ) -> Path:
        """Return the path of the cached ONNX graph, building it on first use.

        Args:
            precision: "fp32", "fp16" or "int8".
            onnxruntime_attention: Use ONNX Runtime's fused `MultiHeadAttention` operator.
            on_gpu: Take float32 frames, and run an int8 graph's unquantised layers in float16.
        """
        int8 = precision == "int8"
        float16 = precision == "fp16" or (int8 and on_gpu)

        def build_graph(path: Path) -> None:
            from tokencut_rt.models.onnx.engine_graph import build_onnx
            from tokencut_rt.models.onnx.vit_graph import GraphOptions

            ranges = load_file(self.get_calibration_path()) if int8 else None
            options = GraphOptions(float16, onnxruntime_attention, self.class_attention, ranges)
            architecture, tensors = self.architecture, self.load_tensors()
            graph = build_onnx(architecture, tensors, options, self.taps, self.detector, on_gpu)
            path.write_bytes(graph.SerializeToString())

        suffix = ("_gpu" if on_gpu else "") + ("_onnxruntime" if onnxruntime_attention else "")
        name = f"keys_{precision}{suffix}.onnx"
        return self.cache.fetch_entry(name, self.get_cache_key(precision), build_graph)

    def format_manifest(self) -> str:
        """Return the JSON text of an exported directory's manifest."""
        fields = {"backbone": self.name, "weights": self.weights_path.name}
        return json.dumps({"format": FORMAT_VERSION, **fields}, indent=2)

    def _copy_single_backbone(self, purpose: str) -> "Model":
        if self.architecture.partner:
            raise SettingsError(f"{purpose} requires a single backbone, got backbone={self.name!r}")
        return copy.copy(self)


def list_graph_sources() -> list[Path]:
    """List the source files that determine the ONNX graph."""
    directory = Path(__file__).parent
    imported = "quantisation/static_int8.py", "backbones.py", "descriptors.py", "detector.py"
    return [*sorted(directory.glob("onnx/*.py")), *(directory / name for name in imported)]


@cache
def _hash_graph_sources() -> list[str]:
    """Hash the code that writes the ONNX graph, so that a change to it rebuilds the cached graph."""
    return [hash_file(source) for source in list_graph_sources()]


def _compute_position_input(tables: list[np.ndarray], grid_hw: tuple[int, int]) -> np.ndarray:
    return np.concatenate([resample_positions(table, grid_hw) for table in tables], axis=2)


def open_model(backbone: str | os.PathLike[str], heads: int | None = None) -> Model:
    """Open a backbone, downloading and converting its weights on first use.

    Args:
        backbone: A key of `BACKBONES`, an exported directory, a safetensors file, a directory that
            holds `model.safetensors`, or a Hugging Face repository.
        heads: The number of attention heads, for a checkpoint whose config does not state it.
    """
    name = os.fspath(backbone)
    path = Path(name).expanduser()
    spec = BACKBONES.get(name)
    if not spec and (path / MANIFEST_NAME).is_file():
        return _open_exported_model(path)

    build: BuildEntry
    origin: object
    if spec and spec.repository:
        origin = spec.repository
        build = partial(_download_weights, spec.repository, spec.revision, heads)
    elif spec:
        origin, build = name, partial(_concatenate_weights, spec.components)
    elif path.exists():
        checkpoint = path / "model.safetensors" if path.is_dir() else path
        config = next(checkpoint.parent.glob("config.json"), None)
        try:
            origin = [hash_file(file) for file in (checkpoint, config) if file]
        except OSError as error:
            raise TokenCutError(f"cannot read {error.filename}: {error.strerror}") from error
        build = partial(_convert_checkpoint, checkpoint, config, heads)
    else:
        origin = repository = name.removeprefix("hf-hub:")
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository) or path.suffix == ".safetensors":
            raise SettingsError(
                f"backbone {name!r} is not a file, an exported directory, a hub name such as "
                f"'timm/vit_base_patch16_224.mae', or one of {', '.join(BACKBONES)}"
            )
        build = partial(_download_weights, repository, None, heads)
    cache, key = Cache(get_cache_directory()), [FORMAT_VERSION, origin, heads]
    return Model(name, cache.fetch_entry("weights.safetensors", key, build), cache)


def _open_exported_model(directory: Path) -> Model:
    manifest_path = directory / MANIFEST_NAME
    try:
        manifest = json.loads(manifest_path.read_bytes())
        check_format_version(directory, manifest["format"], FORMAT_VERSION)
        name, weights = manifest["backbone"], directory / manifest["weights"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TokenCutError(f"{manifest_path} is damaged ({error!r}): copy it again") from error
    if not is_intact(weights):
        raise TokenCutError(f"{weights} is missing or damaged: copy the exported directory again")
    return Model(name, weights, Cache(get_cache_directory(), export_directory=directory))


def _convert_checkpoint(
    checkpoint: Path, config: Path | None, heads: int | None, out: Path
) -> None:
    from tokencut_rt.models.checkpoints import read_checkpoint

    _write_weights(*read_checkpoint(checkpoint, config, heads), out)


def _concatenate_weights(names: tuple[str, ...], out: Path) -> None:
    from tokencut_rt.models.concatenation import concatenate_backbones

    first, second = ((model.architecture, model.load_tensors()) for model in map(open_model, names))
    _write_weights(*concatenate_backbones(first, second), out)


def _write_weights(architecture: Architecture, tensors: dict[str, np.ndarray], path: Path) -> None:
    path.write_bytes(save(tensors, {"architecture": json.dumps(asdict(architecture))}))


def _download_weights(repository: str, revision: str | None, heads: int | None, out: Path) -> None:
    from tokencut_rt.models.checkpoints import CorruptCheckpointError

    def fetch_file(filename: str, force: bool = False) -> Path:
        try:
            return hub.download_file(repository, filename, revision, force)
        except Exception as error:  # the hub client also raises its HTTP library's errors
            raise TokenCutError(
                f"cannot download {filename} of {repository}: {str(error).splitlines()[0]} "
                "With no network, pass a directory from `tokencut export --out` as `backbone`."
            ) from error

    log.info("downloading %s (first use only)", repository)
    checkpoint, config = "model.safetensors", "config.json"
    try:
        _convert_checkpoint(fetch_file(checkpoint), fetch_file(config), heads, out)
    except CorruptCheckpointError:  # the hub client does not verify the files in its cache
        _convert_checkpoint(fetch_file(checkpoint, True), fetch_file(config, True), heads, out)
