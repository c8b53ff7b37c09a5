"""Baseline implementations of TokenCut. Each maps an RGB array to a box."""

import os
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.sparse.linalg

from tokencut_rt.kernels import Array
from tokencut_rt.models import hub
from tokencut_rt.models.backbones import BACKBONES
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.onnxruntime_core import import_onnxruntime

if TYPE_CHECKING:
    import torch

TAU, EPSILON, PATCH = 0.2, 1e-5, 16


def extract_box(vector: np.ndarray, grid_hw: tuple[int, int]) -> list[int]:
    seed = np.abs(vector).argmax()
    foreground = (vector > vector.mean()) == (vector[seed] > vector.mean())
    labels, _ = scipy.ndimage.label(foreground.reshape(grid_hw))
    rows, columns = scipy.ndimage.find_objects(labels)[labels.flat[seed] - 1]
    return [PATCH * edge for edge in (columns.start, rows.start, columns.stop, rows.stop)]


class ReferenceTokenCut:
    """The paper's method: eager float32 PyTorch, then a dense generalised `eigh` on the host."""

    def __init__(self, weights: str = "dino-s16", device: "str | torch.device" = "cpu") -> None:
        import timm

        spec = BACKBONES["dino-s16"]
        if not os.path.isfile(weights):
            weights = str(hub.download_file(spec.repository, "model.safetensors", spec.revision))
        name, overlay = spec.repository.removeprefix("timm/"), {"file": weights}
        vit = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
        self.vit, self.device = vit.eval().requires_grad_(False).to(device), device
        for block in self.vit.blocks:
            block.attn.fused_attn = False

    def compute_keys(self, rgb: np.ndarray) -> tuple["torch.Tensor", tuple[int, int]]:
        import torch
        from torch.nn import functional

        vit, config = self.vit, self.vit.pretrained_cfg
        mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
        pixels = ((torch.tensor(rgb).permute(2, 0, 1) / 255 - mean) / std).to(self.device)
        pixels = functional.pad(pixels, (0, -rgb.shape[1] % PATCH, 0, -rgb.shape[0] % PATCH))
        patches = vit.patch_embed.proj(pixels[None])
        rows, columns = patches.shape[2:]
        table = vit.pos_embed[:, 1:].reshape(1, 14, 14, -1).permute(0, 3, 1, 2)
        if (rows, columns) != (14, 14):
            factors = (rows + 0.1) / 14, (columns + 0.1) / 14
            table = functional.interpolate(table, scale_factor=factors, mode="bicubic")
        class_token = vit.cls_token + vit.pos_embed[:, :1]
        tokens = vit.blocks[:-1](torch.cat([class_token, (patches + table).flatten(2).mT], 1))
        # The authors' code runs the last block's attention, and captures the keys with a hook.
        captured, last_block = [], vit.blocks[-1]
        with last_block.attn.qkv.register_forward_hook(lambda _, __, qkv: captured.append(qkv)):
            last_block.attn(last_block.norm1(tokens))
        return captured[0][0, 1:].chunk(3, dim=1)[1], (rows, columns)

    def __call__(self, rgb: np.ndarray) -> list[int]:
        keys, grid_hw = self.compute_keys(rgb)
        unit = keys / keys.norm(dim=1, keepdim=True)
        weights = np.where((unit @ unit.T).cpu().numpy() > TAU, 1.0, EPSILON)
        degrees = np.diag(weights.sum(1))
        _, vectors = scipy.linalg.eigh(degrees - weights, degrees, subset_by_index=[1, 2])
        return extract_box(vectors[:, 0], grid_hw)


def compute_normalised_affinity(keys: Array, xp: ModuleType = np) -> tuple[Array, Array]:
    """Return D^-1/2 W D^-1/2 as a dense float32 matrix, and the diagonal of D^-1/2."""
    unit = keys / xp.sqrt((keys * keys).sum(1, keepdims=True))
    weights = xp.where(unit @ unit.T > TAU, np.float32(1), np.float32(EPSILON))
    scale = 1 / xp.sqrt(weights.sum(1))
    weights *= scale
    weights *= scale[:, None]
    return weights, scale


def solve_with_eigsh(keys: np.ndarray) -> np.ndarray:
    matrix, scale = compute_normalised_affinity(keys)
    return scipy.sparse.linalg.eigsh(matrix, k=2, which="LA")[1][:, 0] * scale


class OnnxRuntimeTokenCut:
    """The standard ONNX graph in ONNX Runtime float32, then SciPy's `eigsh`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.session = import_onnxruntime().InferenceSession(
            model.get_onnx_path(), providers=["CPUExecutionProvider"]
        )

    def __call__(self, rgb: np.ndarray) -> list[int]:
        grid_hw = self.model.architecture.get_grid_hw(*rgb.shape[:2])
        feeds = {"frames": rgb[None], "position": self.model.position(grid_hw)}
        keys = self.session.run(None, feeds)[0][0]
        return extract_box(solve_with_eigsh(keys), grid_hw)
