"""The engine for the int8 CPU kernels, which need no calibration and no per-size build."""

import os
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load_file, save

from tokencut_rt.errors import TokenCutError
from tokencut_rt.host import get_cpu_count
from tokencut_rt.models.backbones import remove_key_bias
from tokencut_rt.models.cache import hash_file
from tokencut_rt.models.detector import NORM_EPSILON
from tokencut_rt.models.model import Model
from tokencut_rt.models.quantisation import static_int8
from tokencut_rt.runtime.engines.base import CpuEngine
from tokencut_rt.runtime.engines.openvino_builds import OpenVinoHead
from tokencut_rt.runtime.engines.validation import PROBE_HW
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs

if TYPE_CHECKING:
    from tokencut_rt.kernels.cpu.vit.network import Int8Weights
    from tokencut_rt.kernels.cpu.vit.runner import VitExecutor

_BLOCK_LAYERS = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
_LAYERS = "embed", *_BLOCK_LAYERS, "key"


class NumbaEngine(CpuEngine):
    name = "numba"
    needs_calibration = False

    def __init__(self, model: Model, precision: str, threads: int | None) -> None:
        super().__init__(model, precision, threads)
        self.require_precision("int8")
        _validate_model(model)
        import numba

        from tokencut_rt.kernels.cpu.vit.network import CACHE_KEY
        from tokencut_rt.kernels.cpu.vit.panels import MICROKERNEL

        sources = Path(__file__), Path(static_int8.__file__)
        self._build_key = [CACHE_KEY, *map(hash_file, sources)]
        self.version = f"{numba.__version__} ({MICROKERNEL.name})"
        self._weights = self._load_weights()
        self._head = OpenVinoHead(model, threads) if model.detector else None
        self._lock = threading.Lock()
        self._executor: VitExecutor | None = None

    @classmethod
    def get_auto_precisions(cls) -> tuple[str, ...]:
        return ("int8",)

    @classmethod
    def is_auto_candidate(cls, settings: Settings) -> bool:
        if not settings.allows_int8:
            return False
        from tokencut_rt.kernels.cpu.vit.microkernels import PORTABLE, select_microkernel

        return select_microkernel() is not PORTABLE

    def run(self, frames: np.ndarray) -> EngineOutputs:
        from tokencut_rt.kernels.cpu.vit.network import FrameBuffers

        position, taps = self.get_position(frames)[0], np.array(self.model.taps, np.int64)
        # Numba would compile a second specialisation for a read-only or a strided array.
        frames, position = (np.require(a, requirements=["C", "W"]) for a in (frames, position))
        patch_count, width = position.shape
        keys = np.empty((len(frames), patch_count, width), np.float32)
        features = np.empty((len(frames), patch_count, len(taps) * width), np.float32)
        with self._lock:
            executor = self._get_executor(patch_count)
            for index, rgb in enumerate(frames):
                executor(FrameBuffers(rgb, position, taps, keys[index], features[index]))
            if self._head:
                return {"keys": keys, **self._head(frames, features)}
        return {"keys": keys, "features": features} if len(taps) else {"keys": keys}

    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        self.compare_with_reference(self.run, PROBE_HW, build=self._build_key)

    def _get_executor(self, patch_count: int) -> "VitExecutor":
        from tokencut_rt.kernels.cpu.vit.panels import LANES
        from tokencut_rt.kernels.cpu.vit.runner import VitExecutor

        panel_count = -(-(len(self._weights.prefix) + patch_count) // LANES)
        if not self._executor or self._executor.panel_count != panel_count:
            heads, threads = self.model.architecture.heads, self.threads or get_cpu_count()
            self._executor = VitExecutor(self._weights, heads, panel_count, threads)
        return self._executor

    def _load_weights(self) -> "Int8Weights":
        from tokencut_rt.kernels.cpu.vit.network import Int8Weights
        from tokencut_rt.kernels.cpu.vit.products import QuantisedMatrix

        model, architecture = self.model, self.model.architecture
        identity, build = [model.digest, self._build_key], partial(_write_weights, model)
        stored = load_file(model.cache.fetch_entry("numba_int8.safetensors", identity, build))
        mean, std = (np.array(values)[:, None] for values in (architecture.mean, architecture.std))
        matrices = {
            name.split(".")[-1]: QuantisedMatrix(stored[f"{name}.quads"], stored[f"{name}.terms"])
            for name in _LAYERS
        }
        return Int8Weights(
            **matrices,
            norms=stored["norms"],
            prefix=stored["prefix"],
            pixel_table=((np.arange(256) / 255 - mean) / std).astype(np.float32),
            patch_size=architecture.patch,
            epsilon=architecture.epsilon,
            feature_epsilon=NORM_EPSILON,
        )


def _validate_model(model: Model) -> None:
    architecture = model.architecture
    if os.name != "posix":
        raise TokenCutError(f"engine='numba' requires Linux or macOS, got os.name={os.name!r}")
    if architecture.partner or model.class_attention:
        raise TokenCutError(
            f"engine='numba' requires a single backbone and no class attention, got {model.name!r}"
        )
    head_dim, patch_size = architecture.width // architecture.heads, architecture.patch
    if patch_size % 2 or head_dim % 8 or head_dim > 128 or architecture.depth < 2:
        raise TokenCutError(
            "engine='numba' requires an even patch_size, a head_dim of 8, 16, ... 128 and depth >= 2; "
            f"backbone={model.name!r} has {patch_size=}, {head_dim=} and depth={architecture.depth}"
        )


def _write_weights(model: Model, path: Path) -> None:
    """Quantise `model` and write the arrays of `Int8Weights` to `path` as safetensors."""
    from tokencut_rt.kernels.cpu.vit.products import quantise_matrix

    tensors, width = model.load_tensors(), model.architecture.width
    blocks = [f"blocks.{index}" for index in range(model.architecture.depth - 1)]
    for block in blocks:
        tensors[f"{block}.attn.qkv.bias"] = remove_key_bias(tensors[f"{block}.attn.qkv.bias"])
    mlp_widths = {len(tensors[f"{block}.mlp.fc1.bias"]) for block in blocks}
    if len(mlp_widths) > 1 or min(mlp_widths) % 8:
        raise TokenCutError(
            f"engine='numba' requires one MLP width divisible by 8, got {mlp_widths}"
        )

    def get_parameters(layer: str) -> list[np.ndarray]:
        return [tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]]

    norm_layer_pairs = [
        (f"{block}.{norm}", f"{block}.{layer}")
        for block in blocks
        for norm, layer in (("norm1", "attn.qkv"), ("norm2", "mlp.fc1"))
    ]
    norms = []
    for norm, layer in [*norm_layer_pairs, ("key_norm", "key")]:
        gain, bias = get_parameters(norm)
        factors = static_int8.compute_norm_smoothing_scale(gain, bias, tensors[f"{layer}.weight"])
        tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] / factors
        norms.append([gain * factors, bias * factors])
    norms.append([np.ones(width), np.zeros(width)])
    arrays = {"norms": np.array(norms, np.float32), "prefix": tensors["prefix"]}
    for name in _LAYERS:
        if name in _BLOCK_LAYERS:
            matrices = [quantise_matrix(*get_parameters(f"{block}.{name}")) for block in blocks]
            quads, terms = map(np.stack, zip(*matrices, strict=True))
        else:
            quads, terms = quantise_matrix(*get_parameters(name))
        arrays |= {f"{name}.quads": quads, f"{name}.terms": terms}
    path.write_bytes(save(arrays))
