"""The stages of a training run. Each saves its results, so an interrupted run can resume."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

import cv2
import numpy as np
import torch

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.models.detector import Detector
from tokencut_rt.runtime.detector.head import DetectorHead
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.training.detector.labels import is_cutout, predict_labels, rasterise_masks
from tokencut_rt.training.detector.loss import TrainingExample
from tokencut_rt.training.detector.optimiser import Optimiser
from tokencut_rt.training.detector.provenance import Provenance
from tokencut_rt.training.detector.scenes import SceneComposer, SourceImages
from tokencut_rt.training.detector.teachers import MaskLoader
from tokencut_rt.training.detector.workspace import Workspace, quantise_features

log = logging.getLogger(__name__)

_STATISTICS_IMAGE_COUNT = 32
_BATCH_SIZE = 4
_SOURCE_IMAGE_FRACTION = 0.2  # of the examples after relabelling; the remainder are scenes
_LEARNING_RATE = 2.5e-3
_FINE_TUNING_LEARNING_RATE = 4e-4  # lower, to avoid catastrophic forgetting
_CHECKPOINT_INTERVAL_SECONDS = 20
_CHECKPOINT_FILE = "checkpoint.pt"


@dataclass(frozen=True)
class Schedule:
    """The size of a training run. The field names are keys in a detector file's metadata."""

    scenes: int
    steps: int
    rounds: int  # the head relabels the source images between rounds
    seed: int


@contextmanager
def override_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Set PyTorch's process-wide thread count, and restore it on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


class TrainingRun:
    """Trains a head on the features of `engine`, or fine-tunes `initial_detector` if one is given."""

    def __init__(
        self,
        workspace: Workspace,
        engine: Engine,
        schedule: Schedule,
        initial_detector: Detector | None,
        progress: ProgressCallback,
    ) -> None:
        self.workspace, self.engine, self.schedule = workspace, engine, schedule
        self.progress, self.is_fine_tuning = progress, initial_detector is not None
        self.image_count, self._architecture = 0, engine.model.architecture
        with torch.random.fork_rng([]):
            torch.manual_seed(schedule.seed)
            if initial_detector:
                self.head = DetectorHead.from_detector(initial_detector)
            else:
                self.head = DetectorHead(len(engine.model.taps) * self._architecture.width)
        self.head.to(engine.device if torch.cuda.is_available() else "cpu")

    def add_images(self, images: Iterable[tuple[np.ndarray, MaskLoader | None]]) -> None:
        """Save each RGB image with its features and labels. Without a loader, the head labels it."""
        for index, (rgb, load_masks) in enumerate(images):
            self.image_count += 1
            if f"photo-{index}" in self.workspace:
                continue
            if load_masks:
                masks, confidence = load_masks()
                labels = rasterise_masks(masks, confidence)
            else:
                self._save_features(f"features-{index}", rgb)
                labels, confidence = predict_labels(self.head, self.load_features(index))
            self.workspace.save_arrays(
                f"photo-{index}", rgb=rgb, labels=labels, confidence=confidence
            )
        if not self.image_count:
            raise TokenCutError("source contains no readable image to train on")
        if not self.is_fine_tuning:
            self._set_feature_statistics()
        for index in self._iter_missing("features", self.image_count, "encoding images"):
            self._save_features(f"features-{index}", self.load_rgb(index))

    def encode_scenes(self) -> None:
        """Compose the scheduled scenes, and save their features and provenance."""
        images = self.load_source_images()
        for index in self._iter_missing("scene", self.schedule.scenes, "composing scenes"):
            rgb, provenance = self.compose_scene(images, index)
            self._save_features(f"scene-{index}", rgb, **vars(provenance))

    def train(self) -> DetectorHead:
        """Run the remaining steps, and return the head with the averaged weights."""
        step_count, round_count = self.schedule.steps, self.schedule.rounds
        learning_rate = _FINE_TUNING_LEARNING_RATE if self.is_fine_tuning else _LEARNING_RATE
        optimiser, saved_at = Optimiser(self.head, step_count, learning_rate), monotonic()
        if self.workspace.has_file(_CHECKPOINT_FILE):
            optimiser.load_checkpoint(self.workspace.directory / _CHECKPOINT_FILE)
        for index in range(optimiser.completed_steps * round_count // step_count, round_count):
            labels = (
                self._relabel_images(index, optimiser.ema_head)
                if index
                else self._map_initial_labels()
            )
            steps = range(optimiser.completed_steps, -(-(index + 1) * step_count // round_count))
            description, total_loss = f"round {index + 1} of {round_count}", 0.0
            use_images = index > 0 or round_count == 1
            for step in self.progress(steps, len(steps), description):
                rng = np.random.default_rng([self.schedule.seed, 1, step])
                batch = [self._sample_example(labels, rng, use_images) for _ in range(_BATCH_SIZE)]
                total_loss += optimiser.run_step(batch, rng)
                if monotonic() - saved_at > _CHECKPOINT_INTERVAL_SECONDS or step == steps[-1]:
                    with self.workspace.outputs.write_atomically(_CHECKPOINT_FILE) as path:
                        optimiser.save_checkpoint(path)
                    saved_at = monotonic()
            log.info("%s: mean loss %.3f", description, total_loss / max(1, len(steps)))
        return optimiser.ema_head

    def load_source_images(self) -> SourceImages:
        """Return the images with their initial labels, and the mean feature of each cut-out."""
        cutouts, descriptors = [], []
        for index in range(self.image_count):
            if is_cutout(*self.workspace.load_arrays(f"photo-{index}", "labels", "confidence")):
                last_tap = self.load_features(index)[:, :, -self._architecture.width :]
                descriptor = np.einsum("yx,yxc->c", self._load_salience(index, last_tap), last_tap)
                cutouts.append(index)
                descriptors.append(descriptor / np.linalg.norm(descriptor))
        if not cutouts:
            self.workspace.clear()  # this run can never complete, and must not block the next one
            raise TokenCutError(
                f"none of the {self.image_count} images has a confident, untruncated object; add "
                "images with one salient object that does not touch the border"
            )
        labels = self._map_initial_labels()
        return SourceImages(self.load_rgb, labels, np.array(cutouts), np.array(descriptors))

    def compose_scene(self, images: SourceImages, index: int) -> tuple[np.ndarray, Provenance]:
        return SceneComposer(images, self._architecture.patch, self.schedule.seed, index).compose()

    def load_rgb(self, index: int) -> np.ndarray:
        return self.workspace.load_arrays(f"photo-{index}", "rgb")[0]

    def load_features(self, index: int) -> np.ndarray:
        return self.workspace.load_arrays(f"features-{index}", "features")[0]

    def sample_image_indices(self, max_count: int) -> np.ndarray:
        """Return at most `max_count` evenly spaced image indices."""
        return np.unique(np.linspace(0, self.image_count - 1, max_count).astype(int))

    def _sample_example(
        self, labels: np.ndarray, rng: np.random.Generator, use_images: bool
    ) -> TrainingExample:
        if use_images and rng.random() < _SOURCE_IMAGE_FRACTION:
            features = self.load_features(index := int(rng.integers(self.image_count)))
            provenance = Provenance.from_image(index, features.shape[:2])
            # In fine-tuning, the initial labels are the head's and do not identify the main object.
            salience = None if self.is_fine_tuning else self._load_salience(index, features)
        else:
            name = f"scene-{rng.integers(self.schedule.scenes)}"
            keys = "features", "layers", "sources", "tiles"
            features, layers, sources, tile_count = self.workspace.load_arrays(name, *keys)
            provenance, salience = Provenance(layers, sources, int(tile_count)), None
        return TrainingExample(features, provenance.compute_instance_map(labels), salience)

    def _load_salience(self, index: int, features: np.ndarray) -> np.ndarray:
        """Return the fraction of each patch of `features` that object 1 of image `index` covers."""
        mask = (self.workspace.load_arrays(f"photo-{index}", "labels")[0] == 1).astype(np.float32)
        return cv2.resize(mask, features.shape[1::-1], interpolation=cv2.INTER_AREA)

    def _map_initial_labels(self) -> np.ndarray:
        indices = range(self.image_count)
        label_maps = (
            self.workspace.load_arrays(f"photo-{index}", "labels")[0] for index in indices
        )
        return self.workspace.map_labels("labels-0", label_maps)

    def _relabel_images(self, round_index: int, head: DetectorHead) -> np.ndarray:
        indices = self.progress(range(self.image_count), self.image_count, "relabelling")
        label_maps = (predict_labels(head, self.load_features(index))[0] for index in indices)
        return self.workspace.map_labels(f"labels-{round_index}", label_maps)

    def _set_feature_statistics(self) -> None:
        if "statistics" not in self.workspace:
            indices = self.sample_image_indices(_STATISTICS_IMAGE_COUNT)
            grids = (self._compute_features(self.load_rgb(index)) for index in indices)
            features = np.concatenate([grid.reshape(-1, grid.shape[2]) for grid in grids])
            scale = 1 / np.maximum(features.std(0), 1e-3)
            self.workspace.save_arrays("statistics", mean=features.mean(0), scale=scale)
        mean, scale = self.workspace.load_arrays("statistics", "mean", "scale")
        self.head.mean.copy_(torch.from_numpy(mean))
        self.head.scale.copy_(torch.from_numpy(scale))

    def _compute_features(self, rgb: np.ndarray) -> np.ndarray:
        outputs = self.engine.run(np.ascontiguousarray(rgb)[None])
        return outputs["features"].reshape(*self._architecture.get_grid_hw(*rgb.shape[:2]), -1)

    def _save_features(self, name: str, rgb: np.ndarray, **arrays: np.ndarray) -> None:
        """Save the standardised int8 features of `rgb`, together with `arrays`."""
        mean, scale = self.head.mean.cpu().numpy(), self.head.scale.cpu().numpy()
        features = quantise_features((self._compute_features(rgb) - mean) * scale)
        self.workspace.save_arrays(name, features=features, **arrays)

    def _iter_missing(self, prefix: str, count: int, description: str) -> Iterable[int]:
        """Iterate, with progress, over the indices under `count` that have no workspace file yet."""
        indices = [index for index in range(count) if f"{prefix}-{index}" not in self.workspace]
        return self.progress(indices, len(indices), description) if indices else ()
