"""Measures the inputs of an ONNX model's layers, and each layer's sensitivity to quantization."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

from lit_vision.inference.export import ONNX_INPUT_NAME, create_onnx_session
from lit_vision.inference.onnx_layers import Layer, copy_with_outputs, remove_initializers, replace_nodes
from lit_vision.inference.quantization import (
    MAX_REDUCED_RANGE_VALUE,
    InputStatistics,
    compute_smoothing_factors,
    quantize_weight,
)
from lit_vision.support.console import track_progress


def collect_input_statistics(
    onnx_model: onnx.ModelProto, layers: Sequence[Layer], images: np.ndarray
) -> tuple[dict[Layer, InputStatistics], np.ndarray]:
    """Return the statistics of each layer's input, and the logits, from one pass over `images`."""
    input_names = [layer.input_name for layer in layers]
    session = create_onnx_session(copy_with_outputs(onnx_model, input_names).SerializeToString())
    output_names = [onnx_model.graph.output[0].name, *input_names]
    means: dict[Layer, list[np.ndarray]] = {layer: [] for layer in layers}
    max_magnitudes: dict[Layer, list[np.ndarray]] = {layer: [] for layer in layers}
    logits = []
    for image in track_progress(images, "Calibrating", len(images)):
        image_logits, *layer_inputs = session.run(output_names, {ONNX_INPUT_NAME: image[None]})
        logits.append(image_logits)
        for layer, values in zip(layers, layer_inputs, strict=True):
            channel_axis = 1 if layer.op_type == "Conv" else values.ndim - 1
            other_axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
            means[layer].append(values.mean(axis=other_axes))
            max_magnitudes[layer].append(np.abs(values).max(axis=other_axes))
    statistics = {
        layer: InputStatistics(np.mean(means[layer], axis=0), np.max(max_magnitudes[layer], axis=0))
        for layer in layers
    }
    return statistics, np.concatenate(logits)


def measure_sensitivities(
    onnx_model: onnx.ModelProto, input_statistics: Mapping[Layer, InputStatistics], images: np.ndarray
) -> dict[Layer, float]:
    """Return the squared error of the features when only one layer is quantized, for each layer.

    The features are the last layer's input. They have hundreds of dimensions, so two images give a stable
    ranking, which a few logits would not. The last layer's own sensitivity is infinite.
    """
    *layers, last_layer = input_statistics
    matmul_layers = [layer for layer in layers if layer.op_type == "MatMul"]
    output_names = [last_layer.input_name, *(layer.input_name for layer in matmul_layers)]
    probe_model = copy_with_outputs(onnx_model, output_names)
    float_feeds = {ONNX_INPUT_NAME: images} | _add_perturbation_inputs(probe_model.graph, layers)
    session = create_onnx_session(probe_model.SerializeToString())
    float_features, *matmul_inputs = session.run(output_names, float_feeds)
    layer_inputs = dict(zip(matmul_layers, matmul_inputs, strict=True))

    sensitivities = {}
    for layer in track_progress(layers, "Ranking layers", len(layers)):
        feeds = dict(float_feeds)
        row_factors = np.ones(1, np.float32)
        if layer in layer_inputs:
            factors = compute_smoothing_factors(layer, input_statistics[layer])
            feeds[_get_noise_name(layer)] = _compute_rounding_error(layer_inputs[layer] / factors) * factors
            row_factors = factors[:, None]
        values, scales = quantize_weight(
            layer.weight * row_factors, layer.output_axis, MAX_REDUCED_RANGE_VALUE
        )
        feeds[layer.weight_name] = values * scales / row_factors
        (features,) = session.run([last_layer.input_name], feeds)
        sensitivities[layer] = float(np.square(features - float_features).sum())
    return sensitivities | {last_layer: math.inf}


def _add_perturbation_inputs(graph: onnx.GraphProto, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Make each weight a graph input, and add a noise input to each MatMul. Return their neutral values.

    One session can then simulate the quantization of any layer.
    """
    feeds = {layer.weight_name: layer.weight for layer in layers}
    matmul_layers = {layer.name: layer for layer in layers if layer.op_type == "MatMul"}
    nodes = []
    for node in graph.node:
        if node.name in matmul_layers:
            noise_name = _get_noise_name(matmul_layers[node.name])
            feeds[noise_name] = np.zeros(1, np.float32)
            nodes.append(make_node("Add", [node.input[0], noise_name], [f"{node.name}.input"]))
            node.input[0] = f"{node.name}.input"
        nodes.append(node)
    replace_nodes(graph, nodes)
    remove_initializers(graph, set(feeds))
    graph.input.extend(make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in feeds)
    del graph.value_info[:]
    return feeds


def _get_noise_name(layer: Layer) -> str:
    return f"{layer.name}.noise"


def _compute_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return the error that DynamicQuantizeLinear adds to `values`."""
    step = np.float32((values.max(initial=0) - values.min(initial=0)) / 255) or np.float32(1)
    return np.round(values / step) * step - values
