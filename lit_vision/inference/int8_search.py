"""Searches for the fastest int8 model that agrees with the float model."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from lit_vision.inference.export import load_onnx
from lit_vision.inference.export_validation import (
    Comparison,
    Evaluation,
    ExportEvaluator,
    compute_probability_shift,
)
from lit_vision.inference.onnx_layers import Layer, find_layers
from lit_vision.inference.quantization import Precision, quantize_layers, quantize_statically
from lit_vision.inference.sensitivity import collect_input_statistics, measure_sensitivities
from lit_vision.support.console import log_info, log_warning, track_progress
from lit_vision.support.errors import RunError, require

CALIBRATION_IMAGE_COUNT = 64
SENSITIVITY_IMAGE_COUNT = 2
MIN_CONV_WEIGHT_FRACTION = 0.1  # static quantization is tried if convolutions hold more of the weights


class Level(NamedTuple):
    """The fractions of the weights, in the most sensitive layers, that get a higher precision."""

    float_arithmetic_fraction: float
    float16_fraction: float


# From the fastest to the most accurate. A third of the weights in float16 gives a third of the float32 size.
LEVELS = (
    Level(0, 0),
    Level(0.05, 0.05),
    Level(0.15, 0.1),
    Level(0.3, 0.2),
    Level(0.5, 1 / 3),
    Level(0.75, 1 / 3),
    Level(1, 1 / 3),
)


@dataclass(frozen=True)
class Int8Model:
    content: bytes
    method: Literal["static", "dynamic", "weights_only"]
    layer_counts: Counter[Precision]

    def describe(self) -> str:
        titles = {
            Precision.INT8_ARITHMETIC: f"{self.method} int8 arithmetic",
            Precision.INT8_WEIGHTS: "int8 weights with float arithmetic",
            Precision.FLOAT16_WEIGHTS: "float16 weights",
        }
        counts = self.layer_counts
        parts = [
            f"{title} in {counts[precision]}" for precision, title in titles.items() if counts[precision]
        ]
        prefix = "weights only, so smaller but not faster; " if self.method == "weights_only" else ""
        return f"{prefix}{', '.join(parts)} of {counts.total()} layers"

    def get_metadata(self) -> dict[str, Any]:
        return {"method": self.method, "layers": {name: self.layer_counts[name] for name in Precision}}


def quantize_without_data(content: bytes) -> Int8Model:
    """Quantize only the weights, and keep the smallest layers, usually the most sensitive, in float16."""
    onnx_model, layers = _load_layers(content)
    precisions = assign_precisions(sorted(layers, key=lambda layer: layer.weight.size), LEVELS[-1])
    quantized_content = quantize_layers(onnx_model, precisions, {})
    int8_model = Int8Model(quantized_content, "weights_only", Counter(precisions.values()))
    log_info(int8_model.describe(), topic="Quantized")
    return int8_model


def select_int8_model(
    content: bytes, evaluator: ExportEvaluator, reference: Evaluation, max_drop: float
) -> tuple[Int8Model, Comparison]:
    """Return the first candidate that passes validation, or else the most accurate one.

    Args:
        content: The serialized float model.
        evaluator: Provides the training images for the search, and the validation images.
        reference: The float model's evaluation.
        max_drop: The maximum drop of the primary metric, as a fraction.
    """
    # With a probability shift s, the drop on n images has a standard error of about sqrt(s / n). A large
    # validation split can therefore verify a larger shift: one that makes that error half of `max_drop`.
    tolerance = max(max_drop, len(evaluator.indices) * (max_drop / 2) ** 2)
    start_time = time.perf_counter()
    images = np.stack(list(evaluator.load_calibration_images(CALIBRATION_IMAGE_COUNT)))
    for candidate in generate_candidates(content, images, evaluator.model.task.apply_activation, tolerance):
        search_seconds = time.perf_counter() - start_time
        log_info(f"{candidate.describe()} (found in {search_seconds:.0f} s)", topic="Quantized")
        # The batch size is 1, because dynamic quantization shares its scales across a batch.
        comparison = Comparison(reference, evaluator.evaluate(load_onnx(candidate.content), 1), max_drop)
        log_info(comparison.describe(), topic="Compared")
        if comparison.is_passed:
            break
        start_time = time.perf_counter()
    return candidate, comparison


def require_accuracy(comparison: Comparison) -> None:
    """Raise `RunError` unless the model passed validation, or failed it only within the sampling noise."""
    if comparison.is_passed:
        return
    if comparison.is_within_noise:
        log_warning(
            "the drop exceeds --max_drop by less than its standard error, and the probabilities agree, "
            "so the file is written; more validation images would measure the drop precisely"
        )
        return
    reason = "" if comparison.drop > comparison.max_drop else "; a larger drop cannot be ruled out"
    raise RunError(
        f"{comparison.describe()}{reason}, so it was not written; remove --int8, or raise --max_drop"
    )


def generate_candidates(
    content: bytes, images: np.ndarray, apply_activation: Callable[[Tensor], Tensor], tolerance: float
) -> Iterator[Int8Model]:
    """Yield the fastest model whose probability shift on `images` is within `tolerance`, then fallbacks.

    The fallbacks are slower and more accurate. The last model is yielded whatever its shift.
    """
    onnx_model, layers = _load_layers(content)
    input_statistics, float_logits = collect_input_statistics(onnx_model, layers, images)
    float_probabilities = apply_activation(torch.from_numpy(float_logits))

    def is_within_tolerance(candidate: Int8Model) -> bool:
        compute_logits = load_onnx(candidate.content)
        batches = track_progress(torch.from_numpy(images).split(1), "Searching", len(images))
        probabilities = apply_activation(torch.cat([compute_logits(batch) for batch in batches]))
        return compute_probability_shift(float_probabilities, probabilities) <= tolerance

    if _benefits_from_static_quantization(layers):
        layer_counts = Counter({Precision.INT8_ARITHMETIC: len(layers)})
        candidate = Int8Model(quantize_statically(onnx_model, layers, images), "static", layer_counts)
        if is_within_tolerance(candidate):
            yield candidate

    sensitivities = measure_sensitivities(onnx_model, input_statistics, images[:SENSITIVITY_IMAGE_COUNT])
    ranking = sorted(layers, key=lambda layer: sensitivities[layer] / layer.weight.size, reverse=True)
    plans: list[dict[Layer, Precision]] = []
    for level in LEVELS[:-1]:
        precisions = assign_precisions(ranking, level)
        # Without int8 arithmetic, a level is no faster than the last one, and less accurate.
        if Precision.INT8_ARITHMETIC in precisions.values() and precisions not in plans:
            plans.append(precisions)
    plans.append(assign_precisions(ranking, LEVELS[-1]))

    @cache
    def build_candidate(index: int) -> Int8Model:
        layer_counts = Counter(plans[index].values())
        quantized_content = quantize_layers(onnx_model, plans[index], input_statistics)
        if layer_counts[Precision.INT8_ARITHMETIC]:
            return Int8Model(quantized_content, "dynamic", layer_counts)
        return Int8Model(quantized_content, "weights_only", layer_counts)

    last_index = len(plans) - 1
    first_index = bisect_left(
        range(last_index), True, key=lambda index: is_within_tolerance(build_candidate(index))
    )
    # Validation can reject it, since a fine-tuned model is more confident on its training images.
    yield from map(build_candidate, sorted({first_index, (first_index + last_index + 1) // 2, last_index}))


def assign_precisions(ranking: Sequence[Layer], level: Level) -> dict[Layer, Precision]:
    """Return each layer's precision at `level`. `ranking` starts with the most sensitive layer."""
    float16_layers = _select_layers(ranking, level.float16_fraction)
    float_arithmetic_layers = _select_layers(ranking, level.float_arithmetic_fraction)
    precisions = {}
    for layer in ranking:
        if layer in float16_layers:
            precisions[layer] = Precision.FLOAT16_WEIGHTS
        elif layer in float_arithmetic_layers or layer.op_type != "MatMul":
            precisions[layer] = Precision.INT8_WEIGHTS
        else:
            precisions[layer] = Precision.INT8_ARITHMETIC
    return precisions


def _select_layers(ranking: Sequence[Layer], weight_fraction: float) -> set[Layer]:
    """Select, in order, each layer that still fits into `weight_fraction` of all the weights."""
    remaining_count = weight_fraction * sum(layer.weight.size for layer in ranking)
    selected_layers = set()
    for layer in ranking:
        if layer.weight.size <= remaining_count:
            selected_layers.add(layer)
            remaining_count -= layer.weight.size
    return selected_layers


def _load_layers(content: bytes) -> tuple[onnx.ModelProto, list[Layer]]:
    onnx_model = onnx.load_from_string(content)
    layers = find_layers(onnx_model.graph)
    require(layers, "the network has no convolution or linear layer to quantize; remove --int8")
    return onnx_model, layers


def _benefits_from_static_quantization(layers: Sequence[Layer]) -> bool:
    """Return whether the network is a CNN without depthwise convolutions.

    In MobileNetV3 and EfficientNet, the channels of a tensor differ too much in range to share a scale, and
    the conversions around each activation function make int8 slower than float32.
    """
    conv_weight_count = sum(layer.weight.size for layer in layers if layer.op_type == "Conv")
    conv_fraction = conv_weight_count / sum(layer.weight.size for layer in layers)
    return conv_fraction > MIN_CONV_WEIGHT_FRACTION and not any(layer.is_depthwise for layer in layers)
