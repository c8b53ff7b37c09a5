"""The step of a sequence's frame that runs the engine, batched over several sequences."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import TypeAlias

from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections


class EngineStep(Enum):
    """What is computed before a frame's tracks are updated."""

    OUTPUTS = auto()  # the engine's outputs, which do not depend on earlier frames
    CUT = auto()  # the cut, in the engine's CUDA graph; it needs the previous frame's eigenvector
    NOTHING = auto()  # the motion cut runs the engine itself, on a frame and its flow


Inference: TypeAlias = EngineOutputs | GridDetections | None
"""The result of each `EngineStep`."""


def run_engine_step(
    pipeline: Pipeline, requests: Sequence[tuple[EngineStep, ImageJob]]
) -> list[Inference]:
    """Return each request's result. Requests with the same step and patch grid are one batch."""
    groups: dict[tuple[EngineStep, tuple[int, int]], list[int]] = defaultdict(list)
    for index, (step, job) in enumerate(requests):
        if step is not EngineStep.NOTHING:
            groups[step, job.geometry.grid_hw].append(index)
    results: dict[int, Inference] = {}
    for (step, _), indices in groups.items():
        run_batch = (
            pipeline.detect_candidates_batch
            if step is EngineStep.CUT
            else pipeline.run_engine_batch
        )
        batch_size = min(pipeline.get_max_batch_size(requests[index][1]) for index in indices)
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            results.update(
                zip(batch, run_batch([requests[index][1] for index in batch]), strict=True)
            )
    return [results.get(index) for index in range(len(requests))]
