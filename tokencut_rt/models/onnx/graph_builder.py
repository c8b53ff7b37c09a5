"""A builder of ONNX graphs. Its methods take and return tensors by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

Shape = Sequence[int | str | None]  # a str names a dynamic axis

_OPSET = 20  # the first with Gelu, and within what TensorRT 10.3 parses
_IR_VERSION = 9
_SLICE_END = 2**31 - 1


class GraphBuilder:
    """Appends nodes to `model`. `dtype` is the type that `add_floats` and `add_cast` produce."""

    def __init__(self, name: str, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION,
            opset_import=[helper.make_opsetid("", _OPSET)],
            producer_name="tokencut-rt",
        )
        self.model.graph.name = name

    def with_dtype(self, dtype: DTypeLike) -> "GraphBuilder":
        """Return a builder that appends to the same graph with another `dtype`."""
        builder = GraphBuilder(self.model.graph.name, dtype)
        builder.model = self.model
        return builder

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.model.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_output(self, value: str, name: str, shape: Shape) -> None:
        """Expose the float32 tensor `value` as the output `name`."""
        self.model.graph.node.append(helper.make_node("Identity", [value], [name], name))
        info = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        self.model.graph.output.append(info)

    def add_op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        """Add a node with one output, and return that output."""
        return self.add_node(1, op_type, *inputs, **attributes)[0]

    def add_node(
        self, output_count: int, op_type: str, *inputs: str, **attributes: Any
    ) -> list[str]:
        """Add a node, import its `domain` if it has one, and return its outputs."""
        name = f"{op_type}_{len(self.model.graph.node)}"
        outputs = [f"{name}_{index}" for index in range(output_count)]
        self.model.graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        domain, opsets = attributes.get("domain", ""), self.model.opset_import
        if all(opset.domain != domain for opset in opsets):
            opsets.append(helper.make_opsetid(domain, 1))
        return outputs

    def add_quantise_dequantise(self, values: str, scale: float) -> str:
        """Add a symmetric int8 Q/DQ pair, which an engine fuses with the following `MatMul`."""
        parameters = self.add_floats(scale), self.add_constant(np.array(0, np.int8))
        quantised = self.add_op("QuantizeLinear", values, *parameters)
        return self.add_op("DequantizeLinear", quantised, *parameters)

    def add_int8_matrix(self, matrix: np.ndarray, scales: np.ndarray) -> str:
        """Add an int8 (inputs, outputs) `matrix`, dequantised by one of `scales` per column."""
        zero_points = self.add_constant(np.zeros(len(scales), np.int8))
        inputs = self.add_constant(matrix), self.add_floats(scales), zero_points
        return self.add_op("DequantizeLinear", *inputs, axis=1)

    def add_cast(self, value: str) -> str:
        return self.add_op("Cast", value, to=helper.np_dtype_to_tensor_dtype(self.dtype))

    def add_threshold(self, values: str, threshold: float = 0) -> str:
        """Return floats that are 1 where `values` exceed `threshold`, and 0 elsewhere."""
        return self.add_cast(self.add_op("Greater", values, self.add_floats(threshold)))

    def add_transpose(self, matrices: str) -> str:
        """Transpose (batch, rows, columns) to (batch, columns, rows)."""
        return self.add_op("Transpose", matrices, perm=[0, 2, 1])

    def add_row_sum(self, matrices: str) -> str:
        """Sum (batch, rows, columns) to (batch, rows, 1)."""
        return self.add_op("ReduceSum", matrices, self.add_ints(2))

    def add_slice(self, value: str, axis: int, start: int, end: int = _SLICE_END) -> str:
        return self.add_op("Slice", value, *map(self.add_ints, (start, end, axis)))

    def add_split(self, value: str, axis: int, *sizes: int) -> list[str]:
        return self.add_node(len(sizes), "Split", value, self.add_ints(*sizes), axis=axis)

    def add_floats(self, values: ArrayLike) -> str:
        return self.add_constant(np.asarray(values, self.dtype))

    def add_ints(self, *values: int) -> str:
        """Add a one-dimensional int64 constant, such as a shape or a list of axes."""
        return self.add_constant(np.array(values, np.int64))

    def add_constant(self, values: np.ndarray) -> str:
        name = f"constant_{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name
