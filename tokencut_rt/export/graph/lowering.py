"""Lowering of a static float32 graph to the operators that OpenCV 4.8's `cv2.dnn` implements.

JetPack 6 ships that version. It has no `TopK`, `GatherElements` or `And`, does not broadcast a
`MatMul`, and stores every computed tensor as float32. Each replacement is standard ONNX with the
same values, so one file serves every engine.
"""

import itertools
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tokencut_rt.export.graph.constant_folding import fold_constants
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


def lower_operators(model: onnx.ModelProto) -> None:
    """Fold the constants of `model`, and rewrite it in place. Each tensor keeps its name."""
    lowering = _Lowering(model, fold_constants(model))
    for node in lowering.nodes:
        rule = lowering.rules.get(node.op_type)
        if replacements := rule and rule(node):
            for value, name in zip(replacements, node.output, strict=True):
                model.graph.node.append(helper.make_node("Identity", [value], [name], name))
        else:
            model.graph.node.append(node)
    fold_constants(model)


class _Builder(GraphBuilder):
    """Appends to a folded graph, in which the names that `GraphBuilder` would choose may be in use."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model.graph.name)
        self.model, self.names = model, map("lowered_{}".format, itertools.count())

    def add_op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = next(self.names)
        node = self.model.graph.node.add(op_type=op_type, input=inputs, output=[name], name=name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return name

    def add_constant(self, values: np.ndarray) -> str:
        name = next(self.names)
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name


class _Lowering:
    """Each rule adds a node's replacement and returns its outputs, or returns [] to keep the node."""

    def __init__(self, model: onnx.ModelProto, types: dict[str, onnx.TypeProto]) -> None:
        self.graph, self.types = _Builder(model), types
        self.op, self.nodes = self.graph.add_op, list(model.graph.node)
        del model.graph.node[:]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.rules: dict[str, Callable[[onnx.NodeProto], list[str]]] = {
            "Add": self.lower_integer_operator,
            "And": self.lower_and,
            "Conv": self.lower_convolution,
            "Equal": self.lower_integer_operator,
            "GatherElements": self.lower_gather_elements,
            "MatMul": self.lower_matmul,
            "TopK": self.lower_top_k,
            "Unsqueeze": self.lower_unsqueeze,
            "Where": self.lower_where,
        }

    def lower_integer_operator(self, node: onnx.NodeProto) -> list[str]:
        """Compute on indices in float32, which is exact below 2^24."""
        if self.types[node.input[0]].tensor_type.elem_type != onnx.TensorProto.INT64:
            return []
        result = self.op(node.op_type, *map(self.graph.add_cast, node.input))
        return [self.op("Cast", result, to=self.types[node.output[0]].tensor_type.elem_type)]

    def lower_and(self, node: onnx.NodeProto) -> list[str]:
        product = self.op("Mul", *map(self.graph.add_cast, node.input))
        return [self.op("Greater", product, self.graph.add_floats(0))]

    def lower_convolution(self, node: onnx.NodeProto) -> list[str]:
        """State the kernel's shape, which ONNX makes optional."""
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        attributes["kernel_shape"] = self.get_shape(node.input[1])[2:]
        return [self.op("Conv", *node.input, **attributes)]

    def lower_gather_elements(self, node: onnx.NodeProto) -> list[str]:
        """Gather whole rows. The node's indices must be (batch, n, 1), expanded to the rows' width."""
        batch, row_count, width = self.get_shape(node.input[0])
        indices = self.add_reshape(self.producers[node.input[1]].input[0], batch, -1)
        return [self.gather_rows(node.input[0], indices, batch, row_count, width)]

    def lower_matmul(self, node: onnx.NodeProto) -> list[str]:
        """Make a constant first operand the second, or give it the second's batch axes."""
        first, second = node.input
        batch_shape = self.get_shape(second)[:-2]
        if first not in self.constants or self.get_shape(first)[:-2] == batch_shape:
            return []
        matrix = numpy_helper.to_array(self.constants[first])
        if matrix.ndim > 2:
            matrices = np.broadcast_to(matrix, (*batch_shape, *matrix.shape[-2:]))
            return [self.op("MatMul", self.graph.add_constant(matrices), second)]
        order = [*range(len(batch_shape)), len(batch_shape) + 1, len(batch_shape)]
        transposed = self.op("Transpose", second, perm=order)
        product = self.op("MatMul", transposed, self.graph.add_constant(matrix.T))
        return [self.op("Transpose", product, perm=order)]

    def lower_top_k(self, node: onnx.NodeProto) -> list[str]:
        """Rank each of (batch, n) values by counting those that are larger, or equal and earlier."""
        graph, op, floats, values = self.graph, self.op, self.graph.add_floats, node.input[0]
        (batch, count), k = self.get_shape(values), self.get_shape(node.output[0])[1]
        column, row = self.add_reshape(values, batch, -1, 1), self.add_reshape(values, batch, 1, -1)
        indices = np.arange(count)[None, None]
        signs = op("Mul", op("Sign", op("Sub", row, column)), floats(count))
        precedes = op("Greater", op("Add", signs, floats(indices.swapaxes(1, 2))), floats(indices))
        ranks = self.add_reshape(graph.add_row_sum(graph.add_cast(precedes)), batch, 1, -1)
        one_hot = graph.add_cast(op("Equal", ranks, floats(np.arange(k)[None, :, None])))
        order = op("ArgMax", one_hot, axis=2, keepdims=0)
        top_values = self.gather_rows(values, order, batch, count, 1)
        return [self.add_reshape(top_values, batch, k), order]

    def lower_unsqueeze(self, node: onnx.NodeProto) -> list[str]:
        return [self.add_reshape(node.input[0], *self.get_shape(node.output[0]))]

    def lower_where(self, node: onnx.NodeProto) -> list[str]:
        """Blend finite values by a constant condition, because OpenCV cannot read a bool constant."""
        if node.input[0] not in self.constants:
            return []
        condition = numpy_helper.to_array(self.constants[node.input[0]])
        pairs = zip(node.input[1:], (condition, ~condition), strict=True)
        terms = [self.op("Mul", values, self.graph.add_floats(mask)) for values, mask in pairs]
        return [self.op("Add", *terms)]

    def gather_rows(self, values: str, indices: str, batch: int, row_count: int, width: int) -> str:
        """Gather from (batch, row_count, width) `values` at the (batch, n) row `indices`."""
        offsets = self.graph.add_floats(row_count * np.arange(batch)[:, None])
        indices = self.op("Add", self.graph.add_cast(indices), offsets)
        indices = self.op("Cast", indices, to=onnx.TensorProto.INT64)
        return self.op("Gather", self.add_reshape(values, -1, width), indices, axis=0)

    def add_reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.graph.add_ints(*shape))

    def get_shape(self, name: str) -> list[int]:
        return [dim.dim_value for dim in self.types[name].tensor_type.shape.dim]
