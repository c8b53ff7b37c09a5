"""The `cupy` engine: the backbone as this package's tensor-core kernels, launched through CuPy."""

import math
from functools import partial

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.kernels.cuda.vit import tilings
from tokencut_rt.kernels.cuda.vit.network import WIDTH_MULTIPLE, CudaVit, FeatureTaps
from tokencut_rt.kernels.cuda.vit.search import search_tilings
from tokencut_rt.kernels.cuda.vit.weights import HEAD_DIM
from tokencut_rt.models.backbones import remove_key_bias
from tokencut_rt.models.detector import NORM_EPSILON
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.base import Enqueue, GpuEngine
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.search_cache import SearchEffort, get_size_class, load_or_search
from tokencut_rt.runtime.engines.torch_cuda import TorchCuda
from tokencut_rt.runtime.engines.torch_network import load_detector_head
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs

_SIZE_CLASSES_PER_OCTAVE = 4  # a single frame's speed depends on how its tiles fill the last wave

LayerChoices = dict[str, tuple[list[int], float]]
"""For each layer, the fields of its fastest tiling, and that tiling's microseconds."""


class CupyEngine(GpuEngine):
    """The backbone requires only CuPy. The detector's head runs in PyTorch."""

    name = "cupy"
    modules = "cupy", "torch"
    attention_fused = True

    def __init__(self, model: Model, precision: str, threads: int | None, gpu: Gpu) -> None:
        super().__init__(model, precision, threads, gpu)
        self.require_precision("fp16")
        architecture = model.architecture
        if (capability := driver.get_compute_capability(gpu.index)) < 75:
            raise TokenCutError(f"compute capability must be 7.5 or later, got {capability / 10}")
        if model.class_attention or architecture.partner:
            raise TokenCutError("engine='cupy' supports no class attention and no joined backbones")
        tensors, head_dim = model.load_tensors(), architecture.width // architecture.heads
        widths = {len(t) for name, t in tensors.items() if name.endswith(("fc1.bias", "key.bias"))}
        if head_dim != HEAD_DIM or any(width % WIDTH_MULTIPLE for width in widths):
            raise TokenCutError(
                f"engine='cupy' requires head_dim={HEAD_DIM} and layer widths divisible by "
                f"{WIDTH_MULTIPLE}; backbone={model.name!r} has {head_dim=} and widths {sorted(widths)}"
            )

        self._torch: TorchCuda | None = None
        if model.detector:
            self._torch = TorchCuda(import_optional("torch", "torch"), gpu)
            self._head = load_detector_head(model, self._torch.device)
        for name in tensors:
            if name.endswith("attn.qkv.bias"):
                tensors[name] = remove_key_bias(tensors[name])
        colour = np.r_[255 * np.array(architecture.mean), 1 / (255 * np.array(architecture.std))]
        with gpu.select_stream():
            self._network = CudaVit(
                tensors, architecture.depth - 1, architecture.patch, colour, architecture.epsilon
            )
            gpu.stream.synchronize()
        self.version = self._network.version
        self._choices: dict[int, LayerChoices] = {}  # by size class
        self._efforts: dict[int, SearchEffort] = {}

    @classmethod
    def get_auto_precisions(cls) -> tuple[str, ...]:
        return ("fp16",)

    def run(self, frames: np.ndarray) -> EngineOutputs:
        """Pad `frames` to a multiple of the patch size, as the kernels require, and run the model."""
        return super().run(self.pad_frames(frames))

    def prepare_batch(self, batch_size: int, size_hw: tuple[int, int]) -> bool:
        self.tune_kernels(self.get_max_batch_size(size_hw), size_hw, SearchEffort.FIRST_USE)
        return super().prepare_batch(batch_size, size_hw)

    def tune_kernels(self, batch_size: int, size_hw: tuple[int, int], effort: SearchEffort) -> None:
        token_count = self._count_tokens(size_hw)
        size_class = self._get_size_class(batch_size * token_count)
        if self._efforts.get(size_class, -1) >= effort:
            return
        self._efforts[size_class] = effort

        def search_choices(budget_seconds: float) -> LayerChoices:
            with self.gpu.select_stream():  # the other half of the budget is for other engines
                timings = search_tilings(self._network, batch_size, token_count, budget_seconds / 2)
            self.gpu.release_cached_memory()
            fastest = {name: min(times, key=times.__getitem__) for name, times in timings.items()}
            return {
                n: (list(tiling), round(timings[n][tiling], 2)) for n, tiling in fastest.items()
            }

        key = [self.model.digest, self.gpu.name, self.version, size_class]
        if choices := load_or_search(self.model.cache, "tilings.json", key, effort, search_choices):
            if effort:
                bind = partial(self._bind_tilings, _to_tilings(choices))
                run = partial(self.run_with_binding, bind)
                build = [fields for fields, _ in choices.values()]
                self.compare_with_reference(
                    lambda frames: run(self.pad_frames(frames)), size_hw, build
                )
            self._choices = self._choices | {size_class: choices}

    def describe_kernels(self) -> list[str]:
        return [
            f"about {2 ** (size_class / _SIZE_CLASSES_PER_OCTAVE):.0f} tokens: "
            + ", ".join(
                f"{name} {tuple(fields)} {time:g} us" for name, (fields, time) in choices.items()
            )
            for size_class, choices in sorted(self._choices.items())
        ]

    def _count_tokens(self, size_hw: tuple[int, int]) -> int:
        return self._network.prefix_count + math.prod(self.model.architecture.get_grid_hw(*size_hw))

    def _get_size_class(self, row_count: int) -> int:
        """Return the class of `row_count` tokens. All batches that saturate the GPU are in one."""
        saturating = self._network.saturating_row_count
        return get_size_class(min(row_count, 2 * saturating), _SIZE_CLASSES_PER_OCTAVE)

    def bind_buffers(self, frames: DeviceArray, outputs: DeviceTensors, stream: Stream) -> Enqueue:
        """Bind with the tilings of the nearest size class that has been tuned."""
        batch_size, size_hw = len(frames), (frames.shape[1], frames.shape[2])
        self.tune_kernels(batch_size, size_hw, SearchEffort.LOOKUP)
        size_class, tuned = (
            self._get_size_class(batch_size * self._count_tokens(size_hw)),
            self._choices,
        )
        nearest = min(tuned, key=lambda other: abs(other - size_class), default=None)
        chosen = tilings.PORTABLE_TILINGS if nearest is None else _to_tilings(tuned[nearest])
        return self._bind_tilings(chosen, frames, outputs, stream)

    def _bind_tilings(
        self, chosen: tilings.Tilings, frames: DeviceArray, outputs: DeviceTensors, stream: Stream
    ) -> Enqueue:
        keys, features = outputs["keys"], outputs.get("features")
        if self._torch:
            channels = len(self.model.taps) * keys.shape[2]
            features = self.gpu.cupy.empty((*keys.shape[:2], channels), np.float32)
        taps = None if features is None else FeatureTaps(self.model.taps, NORM_EPSILON, features)
        position = self.upload_position(frames, stream)
        enqueue_backbone = self._network.bind_buffers(frames, position, keys, taps, chosen, stream)
        if not self._torch or features is None:
            return enqueue_backbone

        head_outputs = {name: array for name, array in outputs.items() if name != "keys"}
        enqueue_head = self._torch.bind_buffers(
            self._head, [frames, features], head_outputs, stream
        )

        def enqueue_model() -> None:
            enqueue_backbone()
            enqueue_head()

        return enqueue_model

    def capture_graph(self, enqueue: Enqueue, stream: Stream) -> Enqueue:
        capture = self._torch.capture_graph if self._torch else super().capture_graph
        return capture(enqueue, stream)

    def release_memory(self) -> None:
        super().release_memory()
        if self._torch:
            self._torch.release_memory()


def _to_tilings(choices: LayerChoices) -> tilings.Tilings:
    return {name: tilings.create_tiling(name, fields) for name, (fields, _) in choices.items()}
