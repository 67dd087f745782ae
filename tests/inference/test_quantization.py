"""Tests int8 quantization on small ONNX graphs, against the float graph's outputs."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from lit_vision.inference.export import create_onnx_session, load_onnx
from lit_vision.inference.export_validation import Comparison, Evaluation
from lit_vision.inference.int8_search import (
    generate_candidates,
    quantize_without_data,
    require_accuracy,
    select_int8_model,
)
from lit_vision.inference.onnx_layers import find_layers
from lit_vision.inference.quantization import Precision, quantize_layers
from lit_vision.inference.sensitivity import collect_input_statistics, measure_sensitivities
from lit_vision.support.errors import InputError, RunError

WIDTH = 96
IMAGES = np.random.default_rng(0).integers(256, size=(32, 3, 8, 8), dtype=np.uint8)
apply_softmax = partial(torch.softmax, dim=1)


class GraphBuilder:
    """Builds a chain of nodes from uint8 images to logits."""

    def __init__(self):
        self.generator = np.random.default_rng(1)
        self.nodes = []
        self.initializers = []
        self.output_name = "pixels"
        self.add_node("Cast", to=TensorProto.FLOAT)
        self.add_node("Div", np.float32(255))

    def add_node(self, op_type, *constants, name=None, **attributes):
        name = name or f"node_{len(self.nodes)}"
        tensors = [
            numpy_helper.from_array(np.asarray(constant), f"{name}_{index}")
            for index, constant in enumerate(constants)
        ]
        inputs = [self.output_name, *(tensor.name for tensor in tensors)]
        self.output_name = f"{name}_output"
        self.initializers += tensors
        self.nodes.append(helper.make_node(op_type, inputs, [self.output_name], name, **attributes))

    def generate_weight(self, *shape, fan_in):
        return self.generator.normal(0, fan_in**-0.5, shape).astype(np.float32)

    def add_linear(self, weight, name=None):
        self.add_node("MatMul", weight, name=name)
        self.add_node("Add", np.zeros(weight.shape[1], np.float32))

    def add_conv(self, input_count, group_count=1, kernel_size=1, padding=0):
        shape = (input_count // group_count, kernel_size, kernel_size)
        weight = self.generate_weight(WIDTH, *shape, fan_in=np.prod(shape))
        self.add_node("Conv", weight, np.zeros(WIDTH, np.float32), group=group_count, pads=[padding] * 4)

    def add_head(self):
        self.add_node("Gemm", self.generate_weight(4, WIDTH, fan_in=WIDTH), np.zeros(4, np.float32), transB=1)

    def build_model(self):
        inputs = [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", 3, 8, 8])]
        outputs = [helper.make_tensor_value_info(self.output_name, TensorProto.FLOAT, ["batch", None])]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def build_mlp(outlier=0.0):
    """Build 12 linear layers. One input channel of the layer "outlier" has `outlier` added, and no weight."""
    builder = GraphBuilder()
    builder.add_node("Flatten")
    builder.add_linear(builder.generate_weight(192, WIDTH, fan_in=192))
    for index in range(10):
        weight = np.linalg.qr(builder.generate_weight(WIDTH, WIDTH, fan_in=WIDTH)).Q
        if index == 5:
            builder.add_node("Add", outlier * np.eye(WIDTH, dtype=np.float32)[0])
            weight[0] = 0
        builder.add_linear(weight, "outlier" if index == 5 else None)
    builder.add_head()
    return builder.build_model()


def build_cnn(group_count):
    builder = GraphBuilder()
    builder.add_conv(3)
    builder.add_conv(WIDTH, group_count, kernel_size=3, padding=1)
    for _ in range(8):
        builder.add_node("Relu")
        builder.add_conv(WIDTH)
    builder.add_node("GlobalAveragePool")
    builder.add_node("Flatten")
    builder.add_head()
    return builder.build_model()


def compute_logits(content):
    return torch.cat([*map(load_onnx(content), torch.from_numpy(IMAGES).split(1))])


def compute_error(onnx_model, content):
    return compute_logits(content) - compute_logits(onnx_model.SerializeToString())


def collect_statistics(onnx_model):
    return collect_input_statistics(onnx_model, find_layers(onnx_model.graph), IMAGES)[0]


def list_op_types(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def list_candidates(onnx_model, tolerance):
    return list(generate_candidates(onnx_model.SerializeToString(), IMAGES, apply_softmax, tolerance))


@pytest.mark.parametrize("build_model", [build_mlp, partial(build_cnn, WIDTH)])
def test_weights_only_model_is_smaller_and_loads_as_the_float_graph(build_model):
    onnx_model = build_model()
    content = quantize_without_data(onnx_model.SerializeToString()).content
    onnx.checker.check_model(content, full_check=True)
    assert onnx_model.ByteSize() > 2.5 * len(content)
    assert 0 < compute_error(onnx_model, content).abs().max() < 0.05

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    op_types = []
    for serialized_model in (content, onnx_model.SerializeToString()):
        onnxruntime.InferenceSession(serialized_model, options)
        op_types.append(sorted(node.op_type for node in onnx.load("optimized.onnx").graph.node))
    assert op_types[0] == op_types[1]


@pytest.mark.parametrize("layer_type", ["matmul", "conv", "grouped_conv", "depthwise_conv"])
def test_bias_correction_removes_the_mean_error(layer_type):
    builder = GraphBuilder()
    if layer_type == "matmul":
        builder.add_node("Flatten")
        builder.add_linear(builder.generate_weight(192, WIDTH, fan_in=192))
    else:
        builder.add_conv(3)
        builder.add_conv(WIDTH, {"conv": 1, "grouped_conv": 4, "depthwise_conv": WIDTH}[layer_type])
        builder.add_node("GlobalAveragePool")
        builder.add_node("Flatten")
    builder.add_head()
    onnx_model = builder.build_model()
    statistics = collect_statistics(onnx_model)
    precisions = dict.fromkeys(statistics, Precision.INT8_WEIGHTS)
    corrected_error = compute_error(onnx_model, quantize_layers(onnx_model, precisions, statistics))
    uncorrected_error = compute_error(onnx_model, quantize_layers(onnx_model, precisions, {}))
    assert corrected_error.mean(dim=0).norm() < 0.05 * uncorrected_error.mean(dim=0).norm()


def test_smoothing_reduces_the_error_from_an_outlier_channel():
    onnx_model = build_mlp(outlier=100)
    statistics = collect_statistics(onnx_model)
    precisions = {layer: Precision.INT8_ARITHMETIC for layer in statistics if layer.name == "outlier"}
    content = quantize_layers(onnx_model, precisions, statistics)
    assert list_op_types(content).count("MatMulInteger") == 1
    onnxruntime.quantization.quantize_dynamic(
        build_mlp(outlier=100),
        "stock.onnx",
        per_channel=True,
        reduce_range=True,
        nodes_to_quantize=["outlier"],
    )
    stock_error = compute_error(onnx_model, onnx.load("stock.onnx").SerializeToString())
    assert compute_error(onnx_model, content).norm() < 0.25 * stock_error.norm()


def test_layer_with_outlier_inputs_is_the_most_sensitive():
    onnx_model = build_mlp(outlier=1e4)
    *sensitivities, _ = measure_sensitivities(onnx_model, collect_statistics(onnx_model), IMAGES[:2]).items()
    assert max(sensitivities, key=lambda item: item[1])[0].name == "outlier"


def test_search_keeps_the_sensitive_layer_in_float_and_the_others_in_int8():
    onnx_model = build_mlp(outlier=1e4)
    candidates = list_candidates(onnx_model, tolerance=0.01)
    nodes = onnx.load_from_string(candidates[0].content).graph.node
    assert "outlier" in [node.name for node in nodes if node.op_type == "MatMul"]
    integer_count = list_op_types(candidates[0].content).count("MatMulInteger")
    assert integer_count >= 8
    assert candidates[0].get_metadata()["layers"]["int8_arithmetic"] == integer_count
    assert compute_error(onnx_model, candidates[0].content).abs().mean() < 0.05
    assert [candidate.method for candidate in candidates] == ["dynamic", "dynamic", "weights_only"]


def test_tolerance_selects_between_all_int8_and_weights_only():
    assert list_op_types(list_candidates(build_mlp(), tolerance=1)[0].content).count("MatMulInteger") == 11
    assert [candidate.method for candidate in list_candidates(build_mlp(), tolerance=0)] == ["weights_only"]


@pytest.mark.parametrize(
    ("group_count", "tolerance", "method"),
    [(1, 1, "static"), (1, 0, "weights_only"), (WIDTH, 1, "weights_only")],
)
def test_static_quantization_requires_agreement_and_no_depthwise_convolution(group_count, tolerance, method):
    content = build_cnn(group_count).SerializeToString()
    candidate = next(generate_candidates(content, IMAGES[:4], apply_softmax, tolerance))
    assert candidate.method == method
    assert ("QuantizeLinear" in list_op_types(candidate.content)) == (method == "static")


def test_second_output_keeps_its_float_weights():
    onnx_model = build_mlp()
    weight = np.random.default_rng(2).normal(size=(4, 5)).astype(np.float32)
    graph = onnx_model.graph
    graph.initializer.append(numpy_helper.from_array(weight, "score_weight"))
    graph.node.append(helper.make_node("MatMul", [graph.output[0].name, "score_weight"], ["score"], "scorer"))
    graph.output.append(helper.make_tensor_value_info("score", TensorProto.FLOAT, None))
    for candidate in list_candidates(onnx_model, tolerance=1):
        logits, scores = create_onnx_session(candidate.content).run(None, {"pixels": IMAGES})
        np.testing.assert_allclose(scores, logits @ weight, atol=1e-5)


def test_network_without_layers_is_rejected():
    with pytest.raises(InputError, match="remove --int8"):
        quantize_without_data(GraphBuilder().build_model().SerializeToString())


def test_model_that_fails_validation_is_replaced_by_a_more_accurate_one(capsys):
    """The calibration images are black, so they reveal no error."""
    builder = GraphBuilder()
    builder.add_node("Flatten")
    builder.add_node("Mul", np.where(np.arange(192) == 0, 1e4, 1).astype(np.float32))
    weight = builder.generate_weight(192, WIDTH, fan_in=192)
    weight[0] = 0
    builder.add_linear(weight)
    builder.add_head()
    content = builder.build_model().SerializeToString()
    labels = compute_logits(content).argmax(dim=1)

    def evaluate_model(exported_model, batch_size):
        probabilities = apply_softmax(exported_model(torch.from_numpy(IMAGES)))
        predictions = probabilities.argmax(dim=1)
        return Evaluation(float((predictions == labels).float().mean()), probabilities, predictions)

    evaluator = SimpleNamespace(
        indices=np.arange(len(IMAGES)),
        load_calibration_images=lambda image_count: np.zeros_like(IMAGES),
        model=SimpleNamespace(task=SimpleNamespace(apply_activation=apply_softmax)),
        evaluate=evaluate_model,
    )
    int8_model, comparison = select_int8_model(
        content, evaluator, evaluate_model(load_onnx(content), 1), 0.01
    )
    assert "dynamic" in capsys.readouterr().out.splitlines()[0]
    assert int8_model.method == "weights_only"
    assert comparison.is_passed


def compare_models(image_count, shift, changed_count, lost_count):
    """Compare with a model whose probabilities differ by `shift`, and which gets `lost_count` fewer right."""
    probabilities = torch.full((image_count, 2), 0.5)
    reference = Evaluation(0.9, probabilities, torch.zeros(image_count, dtype=torch.long))
    predictions = (torch.arange(image_count) < changed_count).long()
    shifted_probabilities = probabilities + torch.tensor([shift, -shift])
    evaluation = Evaluation(0.9 - lost_count / image_count, shifted_probabilities, predictions)
    return Comparison(reference, evaluation, max_drop=0.01)


@pytest.mark.parametrize(
    ("image_count", "shift", "changed_count", "lost_count", "has_warning"),
    [
        pytest.param(40, 0.005, 0, 0, False, id="agreement"),
        pytest.param(40, 0.005, 1, 1, True, id="one_near_tie"),
        pytest.param(200, 0.005, 2, 2, False, id="exactly_max_drop"),
        pytest.param(5000, 0.04, 200, 10, False, id="disagreement_with_verified_accuracy"),
    ],
)
def test_validation_accepts(capsys, image_count, shift, changed_count, lost_count, has_warning):
    require_accuracy(compare_models(image_count, shift, changed_count, lost_count))
    assert ("standard error" in capsys.readouterr().out) == has_warning


@pytest.mark.parametrize(
    ("image_count", "shift", "changed_count", "lost_count"),
    [
        pytest.param(40, 0.08, 0, 0, id="disagreement_with_equal_predictions"),
        pytest.param(40, 0.08, 3, -3, id="disagreement_with_chance_gain"),
        pytest.param(40, 0.005, 4, 4, id="drop_beyond_noise"),
        pytest.param(5000, 0.015, 90, 70, id="small_drop_on_many_images"),
        pytest.param(40, float("nan"), 0, 0, id="nan_probabilities"),
    ],
)
def test_validation_rejects(image_count, shift, changed_count, lost_count):
    with pytest.raises(
        RunError, match=f"changes {changed_count} of {image_count:,} predictions.*not written"
    ):
        require_accuracy(compare_models(image_count, shift, changed_count, lost_count))


def test_multi_label_prediction_counts_as_changed_once_per_image():
    predictions = torch.zeros(3, 4, dtype=torch.bool)
    changed_predictions = predictions.clone()
    changed_predictions[1, :2] = True
    reference = Evaluation(1, predictions.float(), predictions)
    comparison = Comparison(reference, Evaluation(1, changed_predictions.float(), changed_predictions), 0.01)
    assert comparison.changed_count == 1
    assert comparison.probability_shift == pytest.approx(1 / 3)
