"""The detector's file format: the weights of its head, and the identity of its backbone.

It is a safetensors file. The metadata entry "detector" is JSON with the format version, the
backbone's name and fingerprint, the tapped blocks, and the training settings.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.format_version import check_format_version

FORMAT_VERSION = 1
SHIPPED_BACKBONE = "dinov2-small-reg"
SHIPPED_DETECTOR_PATH = Path(__file__).with_name("detectors") / "objects.safetensors"

# These are part of the format: the ONNX graph and the PyTorch module both depend on them.
MASK_SCALE = 2  # mask cells per patch, along each axis
MASK_CHANNELS = 48
KERNEL_CHANNELS = MASK_CHANNELS + 5  # followed by 1, x, y, x^2 and y^2, with x and y in patches
PATCH_SCORE_COUNT = 3  # objectness, the predicted IoU of the patch's mask, and salience
DILATIONS = (1, 2, 1)  # of each residual block's 5 x 5 depthwise convolution
NORM_EPSILON = 1e-5
OFFSET_UNIT_PATCHES = 2.0  # the unit of a mask's predicted centre offset
WIDTH_UNIT_PATCHES = 4.0  # the unit of its predicted width

DEFAULT_MIN_CONFIDENCE = 0.4

# Decoding has static shapes.
SEED_COUNT = 320  # patches whose masks enter non-maximum suppression
CANDIDATE_COUNT = 100  # masks that it outputs
MERGE_IOU = 0.7  # masks with a higher IoU are averaged
NMS_IOU = 0.5
NMS_ITERATIONS = 4  # of Cluster-NMS (Zheng et al., 2021), which converges to greedy suppression


@dataclass(frozen=True)
class Detector:
    """The contents of a detector file. The fields after `tensors` are the keys of its metadata."""

    tensors: dict[str, np.ndarray]
    backbone: str
    fingerprint: list[float]
    taps: tuple[int, ...]  # the head reads the tokens after these blocks, counted from 1
    training: dict[str, object]

    @property
    def digest(self) -> str:
        """The hash of the taps and the tensors. Label journals store it."""
        digest = xxhash.xxh3_64(repr(self.taps).encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].tobytes())
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        """Serialise the detector as a safetensors file."""
        metadata = {"format": FORMAT_VERSION, **vars(self)}
        del metadata["tensors"]
        return save(self.tensors, {"detector": json.dumps(metadata)})

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] | None) -> "Detector":
        """Read the detector at `path`, or the shipped detector if `path` is None."""
        path = SHIPPED_DETECTOR_PATH if path is None else path
        try:
            with safe_open(Path(path).expanduser(), "np") as file:
                metadata, names = json.loads(file.metadata()["detector"]), file.keys()
                check_format_version(path, metadata.pop("format"), FORMAT_VERSION)
                tensors = {name: np.asarray_chkfinite(file.get_tensor(name)) for name in names}
            return cls(tensors, **metadata | {"taps": tuple(metadata["taps"])})
        except OSError as error:
            raise TokenCutError(f"cannot read the detector {path}: {error}") from error
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise TokenCutError(
                f"{path} is not a detector from `tokencut train`, or is damaged: {error!r}"
            ) from error
