"""The head's optimiser and its checkpoints."""

import copy
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from tokencut_rt.runtime.detector.head import DetectorHead, HeadPrediction
from tokencut_rt.runtime.engines.base import get_cpu_flags
from tokencut_rt.training.detector.loss import TrainingExample, build_targets, compute_loss
from tokencut_rt.training.detector.workspace import FEATURE_SCALE

_WARMUP_FRACTION = 0.04  # of the steps
_WEIGHT_DECAY = 0.1
_EMA_WINDOW_FRACTION = 0.04  # of the steps
_CHANNEL_DROPOUT = 0.1


class Optimiser:
    """AdamW with a cosine schedule. The result is `ema_head`, a moving average of the weights."""

    def __init__(self, head: DetectorHead, total_steps: int, learning_rate: float) -> None:
        self.head, self.ema_head = head, copy.deepcopy(head).requires_grad_(False)
        self.total_steps, self.completed_steps, self._learning_rate = total_steps, 0, learning_rate
        self._use_bfloat16 = head.mean.is_cpu and "avx512_bf16" in get_cpu_flags()  # twice as fast
        matrices = [parameter for parameter in head.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in head.parameters() if parameter.ndim == 1]
        self._adam = torch.optim.AdamW(matrices, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY)
        self._adam.add_param_group({"params": vectors, "weight_decay": 0.0})

    def run_step(self, examples: Iterable[TrainingExample], rng: np.random.Generator) -> float:
        """Update the weights from `examples`, which may differ in size, and return the mean loss."""
        device, losses = self.head.mean.device, []
        for example in examples:
            keep = rng.random(example.features.shape[2]) >= _CHANNEL_DROPOUT
            scale = torch.tensor(keep * FEATURE_SCALE / (1 - _CHANNEL_DROPOUT), device=device)
            features = torch.from_numpy(example.features).to(device)[None] * scale.float()
            with torch.autocast(device.type, torch.bfloat16, self._use_bfloat16):
                prediction = HeadPrediction(*(tensor.float() for tensor in self.head(features)))
            loss = compute_loss(prediction, build_targets(example, rng, device))
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), len(losses))

        self.completed_steps += 1
        progress = self.completed_steps / self.total_steps
        factor = min(1, progress / _WARMUP_FRACTION) * (0.51 + 0.49 * math.cos(math.pi * progress))
        for group in self._adam.param_groups:
            group["lr"] = self._learning_rate * factor
        self._adam.step()
        self._adam.zero_grad()
        ema_weight = 1 / max(1, min(self.completed_steps, _EMA_WINDOW_FRACTION * self.total_steps))
        for ema, current in zip(self.ema_head.parameters(), self.head.parameters(), strict=True):
            ema.lerp_(current.detach(), ema_weight)
        return float(torch.stack(losses).mean())

    def save_checkpoint(self, path: Path) -> None:
        states = self.head.state_dict(), self.ema_head.state_dict(), self._adam.state_dict()
        with path.open("wb") as file:
            torch.save([self.completed_steps, *states], file)

    def load_checkpoint(self, path: Path) -> None:
        checkpoint = torch.load(path, self.head.mean.device, weights_only=True)
        self.completed_steps, head_state, ema_state, adam_state = checkpoint
        self.head.load_state_dict(head_state)
        self.ema_head.load_state_dict(ema_state)
        self._adam.load_state_dict(adam_state)
