"""The metadata of the single-file model. docs/deploy.md describes the format."""

import json
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

import onnx

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.export.constants import HARDWARE_SETTINGS
from tokencut_rt.export.graph.assembly import InputSpec
from tokencut_rt.export.graph.lanczos import MAX_RESIDUAL

FORMAT_VERSION = 1
_OUTPUT_DESCRIPTIONS = {
    "boxes": "left, top, right, bottom, in the frame's pixels; right and bottom are exclusive",
    "scores": "confidence from 0 to 1, descending; 0 in unused slots, whose box and mask are empty",
    "masks": "each spans the frame and is positive on its object; upsample a smaller one bilinearly",
    "class_ids": "an index into the metadata's class_names; -1 for an unnamed object or unused slot",
    "class_scores": "from 0 to 1; a named object has at least 0.5",
    "residual": f"of the eigensolver; above {MAX_RESIDUAL:g} it has not converged, and the score is 0",
}


def write_metadata(model: onnx.ModelProto, cut: TokenCut, spec: InputSpec, precision: str) -> None:
    """Write the format version, the settings, the tensor descriptions and the licence to `model`."""
    from tokencut_rt import __version__

    backbone = cut.model.spec
    layout = "(batch, 3, H, W) from 0 to 1" if spec.channels_first else "(batch, H, W, 3)"
    model.producer_version = __version__
    properties = {
        "format": str(FORMAT_VERSION),
        "settings": json.dumps(_describe_settings(cut) | {"precision": precision}),
        "inputs": _describe_tensors(model.graph.input, {"frames": f"RGB, {layout}"}),
        "outputs": _describe_tensors(model.graph.output, _OUTPUT_DESCRIPTIONS),
        "licence": backbone.licence if backbone else "unknown: see the source of the weights",
    }
    if cut.gallery:
        properties["class_names"] = json.dumps(cut.gallery.class_names)
    onnx.helper.set_model_props(model, properties)


def _describe_settings(cut: TokenCut) -> dict[str, object]:
    names = (field.name for field in fields(cut.settings) if field.name not in HARDWARE_SETTINGS)
    values = {name: getattr(cut.settings, name) for name in names}
    values["backbone"] = cut.model.name
    values["gallery"] = cut.gallery and f"{len(cut.gallery)} examples"
    if cut.model.detector:
        values["detector_digest"] = cut.model.detector.digest
    else:
        values["tau"] = round(cut.pipeline.cut_segmenter.tau, 6)
    return {"preset": cut.preset} | {name: _to_json_value(value) for name, value in values.items()}


def _to_json_value(value: object) -> object:
    """Convert NumPy scalars, and reduce a path to its name so that no local directory is stored."""
    if isinstance(value, str | Path) and Path(value).expanduser().exists():
        return Path(value).name
    return value.item() if hasattr(value, "item") else value


def _describe_tensors(values: Iterable[onnx.ValueInfoProto], descriptions: dict[str, str]) -> str:
    tensors = {}
    for value in values:
        tensor_type = value.type.tensor_type
        tensors[value.name] = {
            "type": onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name,
            "shape": [dim.dim_value for dim in tensor_type.shape.dim],
            "meaning": descriptions[value.name],
        }
    return json.dumps(tensors)
