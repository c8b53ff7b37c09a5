"""`train`, which trains a detector on unlabelled images."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from tokencut_rt.errors import import_optional
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.io.sinks.outputs import OutputFile
from tokencut_rt.models.detector import FORMAT_VERSION, Detector
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.selection import open_engine
from tokencut_rt.runtime.model_loading import load_model
from tokencut_rt.runtime.settings import PathLike, Settings, is_positive_integer, validate_setting

log = logging.getLogger(__name__)

TRAINING_SETTINGS = (
    "engine", "precision", "device", "threads", "backbone", "heads", "detector", "pixel_range",
)  # fmt: skip
_SCENES_PER_IMAGE = 1.8
_MIN_SCENES, _MAX_SCENES = 150, 2400  # limits of the default
_STEPS_PER_SCENE = 2


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        path: The detector file, to pass as the `detector` setting.
        contact_sheet_path: A JPEG of sample scenes, initial labels and the detector's predictions.
        image_count: The number of images that the detector was trained on.
        failure_count: The number of images that could not be read.
    """

    path: Path
    contact_sheet_path: Path
    image_count: int
    failure_count: int


def train(
    source: PathLike | Iterable[object],
    out: PathLike = "detector.safetensors",
    *,
    adapt: bool = False,
    scenes: int | None = None,
    steps: int | None = None,
    rounds: int = 3,
    seed: int = 0,
    max_images: int = 2000,
    topic: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **settings: object,
) -> TrainResult:
    """Train a detector on unlabelled images or on a label run. This requires PyTorch.

    Intermediate files stay in the directory `<out>.training` until training completes, so repeating
    an interrupted call resumes it. A call with other images or arguments is refused, and so is a
    second call while the first is running.

    Args:
        source: A directory, a glob, a ROS bag, the output directory of `tokencut label`, or an
            iterable of images that `TokenCut` accepts.
        out: The path of the detector file to write. The contact sheet is written to `<out>.jpg`.
        adapt: Whether to fine-tune the shipped detector. The `detector` setting fine-tunes that
            detector instead.
        scenes: The number of synthetic scenes. The default is 1.8 per image, from 150 to 2,400.
        steps: The number of optimiser steps. The default is 2 per scene.
        rounds: The number of self-training rounds. The detector relabels the images between rounds.
        seed: The random seed of the scenes, the initial weights and the batches.
        max_images: The maximum number of images to use, sampled evenly from `source`.
        topic: The image topic, if `source` is a ROS bag.
        overwrite: Whether to replace output files that `train` did not write or that were edited.
        progress: A callback that wraps each stage's iteration, to report progress.
        **settings: These settings of `TokenCut`: `engine`, `precision`, `device`, `threads`,
            `backbone`, `heads`, `detector` and `pixel_range`.

    Returns:
        The paths of the detector and the contact sheet, and the numbers of images used and of
        unreadable images.

    Raises:
        SettingsError: An argument is invalid, an output file exists and may not be replaced, or
            `<out>.training` holds an unfinished run with other images or arguments.
        TokenCutError: PyTorch is missing, another run is writing to `out`, or no image shows a
            confident, untruncated object.

    Example:
        >>> result = train("images/", "parts.safetensors", adapt=True)
        >>> cut = TokenCut(detector=result.path)
    """
    expected_names = f"one of {', '.join(TRAINING_SETTINGS)}"
    for name in settings:
        validate_setting("a setting of train", name, name in TRAINING_SETTINGS, expected_names)
    counts = {"scenes": scenes, "steps": steps, "rounds": rounds, "max_images": max_images}
    for name, count in counts.items():
        validate_setting(
            name, count, count is None or is_positive_integer(count), "an integer >= 1"
        )
    validate_setting("seed", seed, isinstance(seed, int) and 0 <= seed < 2**63, "an integer >= 0")
    config = Settings.from_preset("objects", **settings)
    detector_file = OutputFile(out, "train", overwrite)
    sheet_file = OutputFile(f"{detector_file.path}.jpg", "train", overwrite)
    import_optional("torch", "torch")
    import_optional("cv2")
    from tokencut_rt.training.detector.contact_sheet import render_contact_sheet
    from tokencut_rt.training.detector.run import Schedule, TrainingRun, override_torch_threads
    from tokencut_rt.training.detector.teachers import TrainingImages
    from tokencut_rt.training.detector.workspace import lock_workspace

    with lock_workspace(Path(f"{detector_file.path}.training")) as workspace:
        initial = load_model(config).detector if adapt or config.detector else None
        model = open_model(config.backbone, config.heads)
        model = model.with_features(
            initial.taps if initial else _select_taps(model.architecture.depth)
        )
        progress = progress or (lambda items, count, description: items)
        patch_size = model.architecture.patch
        images = TrainingImages(source, topic, max_images, patch_size, progress, config.pixel_range)
        default_scenes = round(_SCENES_PER_IMAGE * len(images.sampler))
        scenes = scenes or min(max(default_scenes, _MIN_SCENES), _MAX_SCENES)
        steps = steps or round(_STEPS_PER_SCENE * scenes)
        schedule = Schedule(scenes, steps, min(rounds, steps), seed)

        metadata = {**asdict(schedule), "adapted_from": initial and initial.digest}
        run_identity = {
            "format": FORMAT_VERSION,
            "images": images.compute_digest(),
            "pixel_range": config.pixel_range,
            "model": model.digest,
        }
        workspace.check_config(run_identity | metadata)
        if workspace.is_resumed:
            log.info("resuming from %s", workspace.directory)
        with override_torch_threads(config.threads):
            run = TrainingRun(workspace, open_engine(model, config), schedule, initial, progress)
            run.add_images(images.iter_with_masks(config, use_cut=initial is None))
            run.encode_scenes()
            head = run.train()
            with sheet_file.write_atomically() as temporary_path:
                render_contact_sheet(run, head).save(temporary_path, quality=90)

        tensors = {name: tensor.cpu().numpy() for name, tensor in head.state_dict().items()}
        metadata["images"] = run.image_count
        # For local weights, store only the file name: the detector file must not reveal local paths.
        backbone = Path(model.name).name if Path(model.name).expanduser().exists() else model.name
        detector = Detector(tensors, backbone, model.fingerprint, model.taps, metadata)
        with detector_file.write_atomically() as temporary_path:
            temporary_path.write_bytes(detector.to_bytes())
        workspace.clear()
    failure_count = images.sampler.failure_count
    return TrainResult(detector_file.path, sheet_file.path, run.image_count, failure_count)


def _select_taps(depth: int) -> tuple[int, ...]:
    """Return the blocks to read: after 1/3 and 2/3 of `depth`, and the last that the keys need."""
    return tuple(sorted({max(1, depth // 3), max(1, 2 * depth // 3), depth - 1}))
