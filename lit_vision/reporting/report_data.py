"""The report data that needs the model and the images. A run stores it, so later reports need neither."""

import base64
import io
import statistics
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lit_vision.data.datamodule import ImageData
from lit_vision.data.multilabel import count_class_samples, format_label
from lit_vision.inference.saliency import compute_saliency_maps, render_overlay
from lit_vision.metrics.intervals import compute_score_interval
from lit_vision.metrics.predictions import Predictions
from lit_vision.metrics.results import Result
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.evaluation import evaluate_model
from lit_vision.support.precision import full_precision

MAX_ERROR_EXAMPLES = 12
MAX_SALIENCY_EXAMPLES = 6
THUMBNAIL_SIZE = (256, 256)
NO_LABEL = "(none)"  # shown for an empty set of labels


def collect_report_data(
    model: Classifier, data: ImageData, indices: np.ndarray, result: Result | None
) -> dict[str, Any]:
    """Return the content of evidence.json for the samples at `indices`; evaluate them if `result` is None."""
    model.eval()
    result = result or _evaluate_samples(model, data, indices)
    assert np.array_equal(result.labels, data.dataset.labels[indices])
    order = result.error_confidences.argsort(descending=True, stable=True)
    error_rows = order[~result.is_correct[order]][:MAX_ERROR_EXAMPLES].tolist()
    report_data = compute_class_metrics(data, result)
    if groups := build_predictions(data, indices, result).groups:
        report_data["interval"] = compute_score_interval(result.sample_scores, groups)
    report_data["mistakes"] = render_examples(data, indices, result, error_rows)
    report_data["explained"] = _render_saliency_examples(model, data, indices, result)
    with suppress(Exception):  # FlopCounterMode does not support every operation
        report_data |= profile_model(model)
    if thresholds := model.task.get_decision_parameters().get("thresholds"):
        report_data["cut_offs"] = dict(zip(model.classes, thresholds, strict=True))
    if model.task.threshold is not None:
        report_data["operating_point"] = model.task.get_decision_parameters()
    return report_data


def build_predictions(data: ImageData, indices: np.ndarray, result: Result) -> Predictions:
    """Attach the content hashes and group hashes of the samples at `indices` to their `result`."""
    group_hashes = None if data.index.groups is None else data.index.group_hashes[indices]
    return Predictions(data.index.digests[indices], result, group_hashes)


def compute_class_metrics(data: ImageData, result: Result) -> dict[str, Any]:
    """Return the statistics of `result`, with each class's training sample count."""
    train_counts = count_class_samples(data.dataset.labels[data.splits["train"]], len(data.dataset.classes))
    return result.compute_statistics() | {"train_counts": train_counts.tolist()}


def render_examples(
    data: ImageData, indices: np.ndarray, result: Result, rows: list[int]
) -> list[dict[str, Any]]:
    """Return the thumbnail, label and prediction for each of `rows`, which index `indices` and `result`."""
    examples = []
    for row in rows:
        image = render_overlay(data.dataset.load_image(indices[row]))
        examples.append(_build_example(data, indices, result, row, {"image": image}))
    return examples


def render_saliency_maps(
    model: Classifier, data: ImageData, indices: np.ndarray
) -> list[tuple[str, dict[str, Image.Image]]]:
    """Return each sample's prediction as a caption, with its image and its saliency map for each method."""
    examples = []
    for image in map(data.dataset.load_image, indices):
        logits, saliency_maps = compute_saliency_maps(model, torch.tensor(image[None], device=model.device))
        (label,), (confidence,) = model.task.predict_labels(model.task.compute_probabilities(logits))
        overlays = {method: render_overlay(image, maps[0]) for method, maps in saliency_maps.items()}
        caption = f"{format_label(label, model.classes) or NO_LABEL} {confidence:.0%}"
        examples.append((caption, {"image": render_overlay(image)} | overlays))
    return examples


@torch.no_grad()
def profile_model(model: Classifier) -> dict[str, Any]:
    """Measure the FLOPs of matrix products and convolutions, and the median latency, for one image."""
    images = torch.zeros(1, 3, *model.preprocess.shape, device=model.device)
    # The counter misses the fused attention kernels of the CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(images)
    latencies: list[float] = []
    while len(latencies) < 3 or (len(latencies) < 30 and sum(latencies) < 0.3):
        start_time = time.perf_counter()
        model(images).cpu()  # the copy synchronizes with a GPU
        latencies.append(time.perf_counter() - start_time)
    return {
        "flops": counter.get_total_flops(),
        "latency": statistics.median(latencies),
        "device": model.device.type,
    }


def _evaluate_samples(model: Classifier, data: ImageData, indices: np.ndarray) -> Result:
    batches = data.build_eval_loader(indices)
    with full_precision(model.device):
        return evaluate_model(lambda images: model(images.to(model.device)), model.task, batches)


def _render_saliency_examples(
    model: Classifier, data: ImageData, indices: np.ndarray, result: Result
) -> list[dict[str, Any]]:
    """Return saliency maps for one random sample from each of up to MAX_SALIENCY_EXAMPLES classes."""
    strata = data.index.strata[indices].tolist()
    row_by_class = {strata[row]: row for row in np.random.default_rng(0).permutation(len(strata)).tolist()}
    examples = []
    for row in list(row_by_class.values())[:MAX_SALIENCY_EXAMPLES]:
        with suppress(Exception):  # a network may have no feature map or no gradients
            ((_, images),) = render_saliency_maps(model, data, indices[[row]])
            examples.append(_build_example(data, indices, result, row, images))
    return examples


def _build_example(
    data: ImageData, indices: np.ndarray, result: Result, row: int, images: dict[str, Image.Image]
) -> dict[str, Any]:
    return {
        "path": data.index.get_name(indices[row]),
        "label": format_label(result.labels[row], data.dataset.classes) or NO_LABEL,
        "predicted": format_label(result.predictions[row], data.dataset.classes) or NO_LABEL,
        "confidence": float(result.confidences[row]),
        "pictures": {name: _encode_thumbnail(image) for name, image in images.items()},
    }


def _encode_thumbnail(image: Image.Image) -> str:
    image.thumbnail(THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
