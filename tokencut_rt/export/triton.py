"""The model directory for NVIDIA's Triton Inference Server."""

import onnx

CONFIG_PATH = "config.pbtxt"
MODEL_PATH = "1/model.onnx"
_DATA_TYPES = {onnx.TensorProto.UINT8: "TYPE_UINT8", onnx.TensorProto.FLOAT: "TYPE_FP32"}
_DISABLE_TF32 = (
    "optimization { execution_accelerators { gpu_execution_accelerator "
    '{ name: "cuda" parameters { key: "use_tf32" value: "0" } } } }'
)


def format_config(model: onnx.ModelProto) -> str:
    """Return the text of config.pbtxt. It has no `name`, so Triton uses the directory's."""
    lines = [
        'backend: "onnxruntime"',
        "# The batch is fixed in the file, so it is the first of the dims.",
        "max_batch_size: 0",
        "# On a GPU, ONNX Runtime would otherwise compute the float32 parts in TF32.",
        _DISABLE_TF32,
    ]
    for section, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_value for dim in tensor.shape.dim]
            fields = f'name: "{value.name}" data_type: {_DATA_TYPES[tensor.elem_type]} dims: {dims}'
            lines.append(f"{section} {{ {fields} }}")
    return "\n".join(lines) + "\n"
