"""Foreground priors, which mark the patches of any object, and the linear heads that predict them."""

import json
import logging
import math
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.models.format_version import check_format_version
from tokencut_rt.models.model import Model

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 has no presence unit
_HEADS_DIRECTORY = Path(__file__).with_name("heads")


@dataclass(frozen=True)
class ForegroundPrior:
    """An image's prior on the patch grid: UnionCut's foreground union, or a head's estimate of it."""

    mask: np.ndarray
    heatmap: np.ndarray  # from 0 to 1; `mask` is its thresholded form
    presence_logits: np.ndarray | None = None  # (2, rows, columns): for the mask, and for the image
    ignored: np.ndarray | None = None

    @classmethod
    def from_logits(cls, logits: np.ndarray) -> "ForegroundPrior":
        """Create a prior from the (units, rows, columns) `logits` of `PriorHead.units`."""
        logits = logits.reshape(-1, *logits.shape[-2:])
        return cls(logits[0] > 0, sigmoid(logits[0]), logits[1:] if len(logits) > 1 else None)

    def remove_ignored(self, ignored: np.ndarray | None) -> "ForegroundPrior":
        """Return the prior with zeros at the `ignored` patches."""
        if ignored is None:
            return self
        mask, heatmap = self.mask & ~ignored, self.heatmap * ~ignored
        return ForegroundPrior(mask, heatmap, self.presence_logits, ignored)

    def compute_presence_probability(self, mask: np.ndarray) -> float:
        """Return the probability that `mask` is an object, or 1 if there is no presence unit."""
        if self.presence_logits is None:
            return 1.0
        mask_logits, image_logits = self.presence_logits
        if self.ignored is not None:
            image_logits = image_logits[~self.ignored]
        # Python floats: on a GPU, NumPy's `mean` and scalars would be a fifth of the host's time.
        inside = mask_logits[mask]
        logit = (
            float(inside.sum()) / max(inside.size, 1)
            + float(image_logits.sum()) / image_logits.size
        )
        return 0.5 + 0.5 * math.tanh(logit / 2)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


@dataclass(frozen=True)
class PriorHead:
    """Linear units on a backbone's keys: the prior, as in UnionSeg and FOUND, and the presence unit.

    The presence unit is a logistic regression on the mean key inside a mask and the mean key of the
    image. By linearity it is stored as two per-patch units, whose means sum to its logit.

    The field names are keys of the head file.
    """

    parameters: np.ndarray  # a weight for each channel, then the bias
    backbone: str
    fingerprint: list[float]
    teacher: str
    images: int  # the number of images that it was fitted on
    presence: np.ndarray | None = None  # (2, channels + 1): for the mask, then for the image

    @cached_property
    def units(self) -> np.ndarray:
        """float32 (1 or 3, channels + 1): the prior's parameters, then the presence unit's."""
        if self.presence is None:
            return self.parameters[None]
        return np.vstack([self.parameters, self.presence])

    def predict_prior(
        self, kernels: Kernels, keys: Array, grid_hw: tuple[int, int]
    ) -> ForegroundPrior:
        """Apply the units to (patches, channels) `keys` on the device of `kernels`."""
        weights = kernels.xp.asarray(self.units[:, :-1])
        logits = kernels.to_host(kernels.xp.einsum("nd,ud->un", keys, weights)) + self.units[:, -1:]
        return ForegroundPrior.from_logits(logits.reshape(-1, *grid_hw))

    def is_compatible_with(self, model: Model) -> bool:
        has_key_width = len(self.parameters) - 1 == model.architecture.key_width
        return has_key_width and model.has_fingerprint(self.fingerprint)

    def to_json(self) -> str:
        prior, *presence = ([float(f"{value:.7g}") for value in unit] for unit in self.units)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"parameters": prior, "presence": presence or None}
        return json.dumps({"format": FORMAT_VERSION, **values}) + "\n"

    @classmethod
    def read(cls, path: Path) -> "PriorHead":
        """Read a head file of any format version up to FORMAT_VERSION."""
        try:
            values = json.loads(path.read_bytes())
            check_format_version(path, values.pop("format"), FORMAT_VERSION)
            parameters = np.asarray_chkfinite(values.pop("parameters"), np.float32).ravel()
            if (presence := values.pop("presence", None)) is not None:
                presence = np.asarray_chkfinite(presence, np.float32).reshape(2, len(parameters))
            return cls(parameters, **values, presence=presence)
        except OSError as error:
            raise TokenCutError(
                "prior must be auto, unionseg, unioncut, none or the path of a fitted head; "
                f"cannot read {path}: {error.strerror}"
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TokenCutError(f"{path} is not a head from `tokencut fit`: {error!r}") from error


def find_shipped_head(kind: str, model: Model) -> PriorHead | None:
    """Return the shipped head of `kind`, "unionseg" or "found", that matches the weights of `model`."""
    paths = sorted(_HEADS_DIRECTORY.glob(f"{kind}-*.json"))
    if kind == "unionseg" and model.spec:
        paths = [_HEADS_DIRECTORY / model.spec.prior_filename] if model.spec.prior_filename else []
    heads = map(PriorHead.read, paths)
    return next((head for head in heads if head.is_compatible_with(model)), None)


def resolve_prior_head(prior: str | os.PathLike[str] | None, model: Model) -> PriorHead | None:
    """Return the head that the `prior` setting selects for `model`, or None if it selects no head."""
    if prior is None or prior == "unioncut":
        return None
    if prior in ("auto", "unionseg"):
        if head := find_shipped_head("unionseg", model):
            return head
        message = (
            f"no prior is shipped for the backbone {model.name}. Create one with `tokencut fit`, "
            "or set prior to unioncut or none"
        )
        if prior == "unionseg":
            raise SettingsError(message)
        log.warning("%s. Without a prior, an empty scene may give a false detection.", message)
        return None
    head = PriorHead.read(Path(prior).expanduser())
    if not head.is_compatible_with(model):
        raise TokenCutError(
            f"the head {prior} was fitted for the backbone {head.backbone}, not {model.name}"
        )
    return head
