"""Constant folding, which makes a graph with fixed input shapes fully static."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

_UNFOLDED_OPS = ("QuantizeLinear", "DequantizeLinear")  # they mark the layers to run in int8
_MAX_SHAPE_ELEMENTS = 64  # a larger constant is not a shape, so inference does not need its values


def fold_constants(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Replace each `Shape` node, and each node with only constant inputs, by its value, in place.

    Return the type and the shape of each tensor, by name.
    """
    graph, opset = model.graph, model.opset_import[0].version
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {value.name: value.type for value in graph.input}
    types |= {name: _get_tensor_type(tensor) for name, tensor in constants.items()}
    nodes = []
    for node in graph.node:
        inputs = [name for name in node.input if name]
        if node.op_type == "Shape":
            shape = [dim.dim_value for dim in types[inputs[0]].tensor_type.shape.dim]
            feeds = {inputs[0]: np.broadcast_to(0, shape)}
        elif node.op_type not in _UNFOLDED_OPS and all(name in constants for name in inputs):
            feeds = {name: numpy_helper.to_array(constants[name]) for name in inputs}
        else:
            types |= _infer_output_types(node, opset, types, constants)
            nodes.append(node)
            continue
        values = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
        for name, value in zip(node.output, values, strict=True):
            constants[name] = numpy_helper.from_array(np.asarray(value), name)
            types[name] = _get_tensor_type(constants[name])
    _remove_dead_nodes(graph, nodes, constants)
    return types


def _infer_output_types(
    node: onnx.NodeProto,
    opset: int,
    types: dict[str, onnx.TypeProto],
    constants: dict[str, onnx.TensorProto],
) -> dict[str, onnx.TypeProto]:
    tensors = [constants[name] for name in node.input if name in constants]
    return shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        node,
        {name: types[name] for name in node.input if name},
        {tensor.name: tensor for tensor in tensors if np.prod(tensor.dims) <= _MAX_SHAPE_ELEMENTS},
    )


def _remove_dead_nodes(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], constants: dict[str, onnx.TensorProto]
) -> None:
    """Set `graph` to those of `nodes` and `constants` that its outputs depend on."""
    live_names = {output.name for output in graph.output}
    live_nodes: list[onnx.NodeProto] = []
    for node in reversed(nodes):
        if live_names.intersection(node.output):
            live_names.update(node.input)
            live_nodes.insert(0, node)
    tensors = [tensor for name, tensor in constants.items() if name in live_names]
    graph.CopyFrom(helper.make_graph(live_nodes, graph.name, graph.input, graph.output, tensors))


def _get_tensor_type(tensor: onnx.TensorProto) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
