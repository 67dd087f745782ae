"""Rewrites the layers of an ONNX model in int8, each in a given precision."""

import io
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

from lit_vision.inference.export import ONNX_INPUT_NAME
from lit_vision.inference.onnx_layers import (
    Layer,
    copy_with_outputs,
    find_logit_nodes,
    remove_initializers,
    replace_nodes,
)

MAX_INT8_VALUE = 127
MAX_REDUCED_RANGE_VALUE = 64
WEIGHT_OPTIONS: dict[str, Any] = {
    "weight_type": quantization.QuantType.QInt8,
    "per_channel": True,
    "reduce_range": True,  # 7 bits, because 8 saturate the 16-bit sums on x86 CPUs without VNNI
}


class Precision(StrEnum):
    INT8_ARITHMETIC = "int8_arithmetic"  # the input is quantized too, which makes the layer faster
    INT8_WEIGHTS = "int8_weights"  # stored in int8, computed in float32
    FLOAT16_WEIGHTS = "float16_weights"  # stored in float16, computed in float32


class InputStatistics(NamedTuple):
    """Per-channel statistics of a layer's input on the calibration images."""

    means: np.ndarray
    max_magnitudes: np.ndarray


def quantize_weight(weight: np.ndarray, output_axis: int, max_value: int) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values and a scale for each output channel, whose product approximates `weight`."""
    other_axes = tuple(axis for axis in range(weight.ndim) if axis != output_axis)
    max_magnitudes = np.abs(weight).max(axis=other_axes, keepdims=True)
    scales = np.maximum(max_magnitudes / max_value, np.finfo(np.float32).tiny)
    return np.round(weight / scales).astype(np.int8), scales


def compute_smoothing_factors(layer: Layer, statistics: InputStatistics) -> np.ndarray:
    """Return the factors that divide a MatMul's input channels and multiply its weight's rows.

    The input has one scale, which a few outlier channels would set. The factors move half of that imbalance
    into the weight (SmoothQuant, with alpha = 0.5).
    """

    def apply_floor(magnitudes: np.ndarray) -> np.ndarray:
        # A channel that is inactive on the calibration images must not be amplified without limit.
        return np.maximum(magnitudes, 0.1 * magnitudes.mean() + 1e-12)

    row_magnitudes = np.abs(layer.weight).max(axis=1)
    return np.sqrt(apply_floor(statistics.max_magnitudes) / apply_floor(row_magnitudes))


def quantize_layers(
    onnx_model: onnx.ModelProto,
    precisions: Mapping[Layer, Precision],
    input_statistics: Mapping[Layer, InputStatistics],
) -> bytes:
    """Return the serialized model with each layer in its precision.

    `INT8_ARITHMETIC` requires a MatMul with `input_statistics`. Other layers use them for bias correction.
    """
    onnx_model = copy_with_outputs(onnx_model, [])
    editor = _GraphEditor(onnx_model.graph)
    for layer, precision in precisions.items():
        if precision is Precision.FLOAT16_WEIGHTS:
            editor.store_weight(layer, layer.weight.astype(np.float16))
            continue
        if precision is Precision.INT8_WEIGHTS:
            values, scales = quantize_weight(layer.weight, layer.output_axis, MAX_INT8_VALUE)
            editor.store_weight(layer, values, scales)
            rounded_weight = values * scales
        else:
            factors = compute_smoothing_factors(layer, input_statistics[layer])
            row_factors = factors[:, None]
            values, scales = quantize_weight(layer.weight * row_factors, 1, MAX_REDUCED_RANGE_VALUE)
            editor.scale_input(layer, 1 / factors, values * scales)  # onnxruntime recovers the same values
            rounded_weight = values * scales / row_factors
        # Zero padding makes the mean error depend on the position.
        if layer in input_statistics and layer.bias_node_name and not layer.is_padded:
            means = input_statistics[layer].means
            editor.add_to_bias(layer.bias_node_name, _compute_mean_error(layer, rounded_weight, means))
    editor.apply_edits()
    integer_layers = [layer for layer in precisions if precisions[layer] is Precision.INT8_ARITHMETIC]
    return _quantize_dynamically(onnx_model, integer_layers).SerializeToString()


def quantize_statically(onnx_model: onnx.ModelProto, layers: Sequence[Layer], images: np.ndarray) -> bytes:
    """Return the serialized model with int8 arithmetic in all layers.

    Convolutions are fast only with static activation scales, which are computed from `images`.
    """
    onnx_model = _run_quantizer(
        quantization.quantize_static,
        copy_with_outputs(onnx_model, []),
        calibration_data_reader=_CalibrationReader(images),
        calibrate_method=quantization.CalibrationMethod.Percentile,  # clips outliers
        extra_options={"CalibStridedMinMax": math.gcd(len(images), 8)},  # images in memory at once
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "Gemm", "Add", "Relu", "MaxPool"],
        nodes_to_quantize=[node.name for node in find_logit_nodes(onnx_model.graph)],
    )
    matmul_layers = [layer for layer in layers if layer.op_type == "MatMul"]
    return _quantize_dynamically(onnx_model, matmul_layers).SerializeToString()


def _quantize_dynamically(onnx_model: onnx.ModelProto, layers: Sequence[Layer]) -> onnx.ModelProto:
    if not layers:  # an empty `nodes_to_quantize` selects all nodes
        return onnx_model
    return _run_quantizer(
        quantization.quantize_dynamic,
        onnx_model,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=[layer.name for layer in layers],
    )


def _run_quantizer(
    quantize: Callable[..., None], onnx_model: onnx.ModelProto, **options: Any
) -> onnx.ModelProto:
    del onnx_model.graph.value_info[:]  # the quantizer transposes weights, then fails on their stale shapes
    # The quantizer recommends a preprocessing step that torch's exporter has already applied.
    logging.getLogger().setLevel(logging.ERROR)
    with TemporaryDirectory() as temporary_directory, redirect_stdout(io.StringIO()):
        path = Path(temporary_directory, "int8.onnx")
        quantize(onnx_model, path, **WEIGHT_OPTIONS, **options)
        return onnx.load(path)


def _compute_mean_error(layer: Layer, rounded_weight: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """Return the mean amount by which `rounded_weight` lowers each output channel."""
    errors = np.moveaxis(layer.weight - rounded_weight, layer.output_axis, 0)  # (outputs, inputs, *kernel)
    output_count, group_input_count = errors.shape[:2]
    group_means = input_means.reshape(-1, group_input_count)
    group_errors = errors.reshape(len(group_means), output_count // len(group_means), group_input_count, -1)
    return np.einsum("goik,gi->go", group_errors, group_means).ravel()


class _GraphEditor:
    """Collects edits of a graph's layers, which take effect in `apply_edits`."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.node}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.preceding_nodes: dict[str, list[onnx.NodeProto]] = {}
        self.replaced_names: set[str] = set()

    def store_weight(self, layer: Layer, values: np.ndarray, scales: np.ndarray | None = None) -> None:
        """Compute the weight from `values`, with nodes that onnxruntime folds when it loads the model.

        DequantizeLinear is never folded: it would run on every call, and disable the fastest convolutions.
        """
        weight_name = f"{layer.name}.cast"
        values_name = self._add_initializer(f"{layer.name}.values", values)
        nodes = [make_node("Cast", [values_name], [weight_name], to=onnx.TensorProto.FLOAT)]
        if scales is not None:
            scales_name = self._add_initializer(f"{layer.name}.scales", scales)
            nodes.append(make_node("Mul", [weight_name, scales_name], [f"{layer.name}.weight"]))
        self.preceding_nodes[layer.name] = nodes
        self._replace_input(layer.name, 1, nodes[-1].output[0])

    def scale_input(self, layer: Layer, factors: np.ndarray, weight: np.ndarray) -> None:
        """Multiply the layer's input channels by `factors`, and replace its weight."""
        factors_name = self._add_initializer(f"{layer.name}.factors", factors)
        node = make_node("Mul", [layer.input_name, factors_name], [f"{layer.name}.input"])
        self.preceding_nodes[layer.name] = [node]
        self._replace_input(layer.name, 0, node.output[0])
        self._replace_input(layer.name, 1, self._add_initializer(f"{layer.name}.weight", weight))

    def add_to_bias(self, node_name: str, offsets: np.ndarray) -> None:
        bias = numpy_helper.to_array(self.initializers[self.nodes[node_name].input[-1]])
        # The bias gets a new name, because torch's exporter merges equal initializers.
        self._replace_input(node_name, -1, self._add_initializer(f"{node_name}.bias", bias + offsets))

    def apply_edits(self) -> None:
        nodes = []
        for node in self.graph.node:
            nodes += [*self.preceding_nodes.get(node.name, []), node]
        replace_nodes(self.graph, nodes)
        used_names = {name for node in self.graph.node for name in node.input}
        remove_initializers(self.graph, self.replaced_names - used_names)
        del self.graph.value_info[:]  # it describes removed tensors, and adds to the file's size

    def _add_initializer(self, name: str, values: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def _replace_input(self, node_name: str, index: int, tensor_name: str) -> None:
        inputs = self.nodes[node_name].input
        self.replaced_names.add(inputs[index])
        inputs[index] = tensor_name


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self.images = images
        self.set_range(0, len(self))

    def __len__(self) -> int:
        return len(self.images)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.feeds = ({ONNX_INPUT_NAME: image[None]} for image in self.images[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)
