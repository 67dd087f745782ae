"""Finds the convolutions and linear layers of an ONNX graph, and exposes their inputs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, Gemm or MatMul node with a constant weight."""

    name: str
    op_type: str
    input_name: str
    weight_name: str
    weight: np.ndarray
    output_axis: int  # the axis of `weight` that indexes the output channels
    is_padded: bool
    bias_node_name: str | None  # the node whose last input is the bias: the layer, or the Add after it

    @property
    def is_depthwise(self) -> bool:
        return self.op_type == "Conv" and self.weight.shape[1] == 1


def find_logit_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that the first output depends on, in topological order."""
    required_names = {graph.output[0].name}
    nodes = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    """Return the layers that compute the logits, in topological order, except those that share a weight."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)

    def find_bias_node_name(node: onnx.NodeProto, channel_count: int) -> str | None:
        if node.op_type == "MatMul":
            if [consumer.op_type for consumer in consumers[node.output[0]]] != ["Add"]:
                return None
            node = consumers[node.output[0]][0]
        elif len(node.input) < 3:
            return None
        bias = initializers.get(node.input[-1])
        return node.name if bias and list(bias.dims) == [channel_count] else None

    layers = []
    for node in find_logit_nodes(graph):
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in initializers:
            continue
        weight = numpy_helper.to_array(initializers[node.input[1]])
        if len(consumers[node.input[1]]) > 1 or (node.op_type != "Conv" and weight.ndim != 2):
            continue
        attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        output_axis = 0 if node.op_type == "Conv" or attributes.get("transB") else 1
        layer = Layer(
            name=node.name,
            op_type=node.op_type,
            input_name=node.input[0],
            weight_name=node.input[1],
            weight=weight,
            output_axis=output_axis,
            is_padded=any(attributes.get("pads", [])),
            bias_node_name=find_bias_node_name(node, weight.shape[output_axis]),
        )
        layers.append(layer)
    return layers


def copy_with_outputs(onnx_model: onnx.ModelProto, tensor_names: Iterable[str]) -> onnx.ModelProto:
    """Return a copy of the model that also outputs the intermediate tensors `tensor_names`."""
    model_copy = onnx.ModelProto()
    model_copy.CopyFrom(onnx_model)
    outputs = model_copy.graph.output
    new_names = set(tensor_names) - {output.name for output in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(new_names))
    return model_copy


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Set the nodes of `graph`, which may include its current ones."""
    old_node_count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:old_node_count]


def remove_initializers(graph: onnx.GraphProto, names: set[str]) -> None:
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            del graph.initializer[index]
