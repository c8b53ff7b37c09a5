"""`fit`, which fits a prior head for a backbone on unlabelled images."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.samples import ImageSampler, ProgressCallback
from tokencut_rt.io.sinks.outputs import OutputFile
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.cut.segmenter import resolve_tau
from tokencut_rt.runtime.engines.selection import open_engine
from tokencut_rt.runtime.priors.linear import PriorHead, resolve_prior_head
from tokencut_rt.runtime.settings import PathLike, Settings, is_positive_integer, validate_setting
from tokencut_rt.training.presence import MIN_IMAGE_COUNT, PresenceTrainingSet
from tokencut_rt.training.prior import TEACHERS, PriorTrainingSet, label_patches

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`.

    Attributes:
        path: The head file, to pass as the `prior` setting.
        image_count: The number of images that the head was fitted on.
        failure_count: The number of images that could not be read.
    """

    path: Path
    image_count: int
    failure_count: int


def fit(
    source: PathLike | Iterable[object],
    out: PathLike = "head.json",
    *,
    teacher: str = "unioncut",
    presence_only: bool = False,
    max_images: int = 2000,
    topic: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    preset: str = "default",
    **settings: object,
) -> FitResult:
    """Fit a foreground prior and a presence unit on unlabelled images, and save them as a head.

    Args:
        source: A directory, a glob, a ROS bag, or an iterable of images that `TokenCut` accepts.
        out: The path of the head file to write.
        teacher: The method that labels the patches: "unioncut", "found" or "found+union".
        presence_only: Whether to keep the prior of the head that the `prior` setting selects, and
            fit only a new presence unit for it.
        max_images: The maximum number of images to use, sampled evenly from `source`.
        topic: The image topic, if `source` is a ROS bag.
        overwrite: Whether to replace a file at `out` that `fit` did not write or that was edited.
        progress: A callback that wraps the iteration over images, to report progress.
        preset: The preset that `settings` override.
        **settings: Settings of `TokenCut`, such as `backbone` and `size`.

    Returns:
        The path of the head file, and the numbers of images used and of unreadable images.

    Raises:
        SettingsError: An argument is invalid, or `out` exists and may not be replaced.
        TokenCutError: The teacher finds no object, or `presence_only` is set and too few images
            show both an object and background.

    Example:
        >>> result = fit("images/", "head.json", backbone="dinov2-small")
        >>> cut = TokenCut(backbone="dinov2-small", prior=result.path)
    """
    from tokencut_rt.kernels.cpu import CpuKernels

    validate_setting("teacher", teacher, teacher in TEACHERS, f"one of {', '.join(TEACHERS)}")
    validate_setting("max_images", max_images, is_positive_integer(max_images), "an integer >= 1")
    config = Settings.from_preset(preset, **settings)
    output_file = OutputFile(out, "fit", overwrite)
    model = open_model(config.backbone, config.heads)
    head = resolve_prior_head(config.prior, model) if presence_only else None
    expected_prior = "a fitted or shipped head when presence_only is set"
    validate_setting("prior", config.prior, bool(head) == presence_only, expected_prior)
    patch_size, key_width = model.architecture.patch, model.architecture.key_width
    sampler = ImageSampler(
        source, topic, max_images, config.size, patch_size, progress, config.pixel_range
    )
    needs_attention = "found" in teacher and not head
    engine = open_engine(model.with_class_attention() if needs_attention else model, config)
    kernels = CpuKernels(config.thread_count)

    def encode_image(rgb: np.ndarray) -> list[np.ndarray]:
        """Return the keys and the class token's attention, which is empty unless requested."""
        return np.hsplit(engine.compute_keys(rgb[None])[0], [key_width])

    prior_set = PriorTrainingSet(len(sampler), key_width)
    tau = resolve_tau(config, model.architecture.tau, has_prior=True)
    presence_set = PresenceTrainingSet(kernels, lambda rgb: encode_image(rgb)[0], patch_size, tau)
    for rgb in sampler:
        keys, attention = encode_image(rgb)
        grid_hw = model.architecture.get_grid_hw(*rgb.shape[:2])
        if head:
            labels = head.predict_prior(kernels, keys, grid_hw).mask
        else:
            labels = label_patches(teacher, kernels, keys, attention, grid_hw, config.thread_count)
            prior_set.add_image(keys, labels)
        presence_set.add_image(rgb, keys, labels.reshape(grid_hw))

    image_count, backbone = len(sampler) - sampler.failure_count, Path(model.name).name
    head = head or PriorHead(prior_set.fit(), backbone, model.fingerprint, teacher, image_count)
    if (presence := presence_set.fit()) is None:
        reason = f"fewer than {MIN_IMAGE_COUNT} images show both an object and a background region"
        if presence_only:
            raise TokenCutError(f"no presence unit can be fitted: {reason}")
        log.warning("the head has no presence unit, so empty scenes may give objects: %s", reason)
    output_file.write_text(replace(head, presence=presence).to_json())
    return FitResult(output_file.path, image_count, sampler.failure_count)
