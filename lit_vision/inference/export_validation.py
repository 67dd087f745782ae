"""Measures an exported model's latency, its primary metric, and its agreement with the float model."""

import math
from collections.abc import Collection, Iterator
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_vision.callbacks.linear_probe import sample_stratified
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.build import build_data_and_classifier
from lit_vision.config.loading import parse_config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.factory import is_available_locally
from lit_vision.inference.export import LogitFunction
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.evaluation import evaluate_model
from lit_vision.support.console import log_warning, track_progress
from lit_vision.support.errors import InputError, pluralize, require

MAX_VALIDATION_SAMPLES = 5000
# Changed predictions are near ties, which turn right almost as often as wrong, so the expected drop is well
# below the probability shift. A shift of up to this multiple of `max_drop` counts as agreement.
MAX_SHIFT_RATIO = 2
MIN_SHIFT_LIMIT = 0.005  # no int8 model has a shift of 0, which `max_drop=0` would require


class Evaluation(NamedTuple):
    metric_value: float
    probabilities: Tensor  # (images, classes)
    predictions: Tensor  # (images,), or (images, classes) for multi-label


def compute_probability_shift(expected: Tensor, actual: Tensor) -> float:
    """Return the mean, over the images, of the largest change in a class's probability.

    For a calibrated model it estimates the fraction of changed predictions, with far less sampling noise.
    """
    return float((actual - expected).abs().amax(dim=1).mean())


class Comparison:
    """Judges a quantized model by its drop in the primary metric, and its agreement with the float model.

    On a few images the drop is mostly noise, so the agreement determines the burden of proof. A model that
    disagrees must be within `max_drop` by a standard error; one that agrees may exceed it by as much.
    All values are fractions.
    """

    def __init__(self, reference: Evaluation, evaluation: Evaluation, max_drop: float) -> None:
        self.evaluation = evaluation
        self.max_drop = round(max_drop, 6)
        self.image_count = len(reference.predictions)
        is_changed = (evaluation.predictions != reference.predictions).reshape(self.image_count, -1)
        self.changed_count = int(is_changed.any(dim=1).sum())
        self.probability_shift = compute_probability_shift(reference.probabilities, evaluation.probabilities)
        self.drop = round(reference.metric_value - evaluation.metric_value, 6)

    @property
    def is_in_agreement(self) -> bool:
        return self.probability_shift <= max(MAX_SHIFT_RATIO * self.max_drop, MIN_SHIFT_LIMIT)

    @property
    def standard_error(self) -> float:
        """The standard error of the drop, to which each changed prediction contributes at most one image."""
        changed_count = max(self.probability_shift * self.image_count, self.changed_count)  # keeps a NaN
        return math.sqrt(changed_count) / self.image_count

    @property
    def is_passed(self) -> bool:
        if self.is_in_agreement:
            return self.drop <= self.max_drop
        return max(self.drop, 0) + self.standard_error <= self.max_drop  # a gain is only noise

    @property
    def is_within_noise(self) -> bool:
        """Whether the model agrees, and sampling noise can explain a drop above `max_drop`."""
        return self.is_in_agreement and round(self.drop - self.standard_error, 6) <= self.max_drop

    def get_metadata(self) -> dict[str, float]:
        return {
            "images": self.image_count,
            "drop": self.drop,
            "changed_predictions": self.changed_count,
            "probability_shift": round(self.probability_shift, 6),
        }

    def describe(self) -> str:
        return (
            f"int8 {'gains' if self.drop < 0 else 'loses'} {100 * abs(self.drop):.1f} points on validation, "
            f"changes {self.changed_count:,} of {pluralize(self.image_count, 'prediction')}, "
            f"and shifts the probabilities by {100 * self.probability_shift:.2f} points on average"
        )


class ExportEvaluator:
    """Evaluates exported models on a stratified sample of `indices`."""

    def __init__(self, model: Classifier, data: ImageData, indices: np.ndarray) -> None:
        self.model = model
        self.data = data
        self.indices = indices[sample_stratified(data.index.strata[indices], MAX_VALIDATION_SAMPLES)]
        self.primary_metric = model.task.primary_metric

    @staticmethod
    def from_checkpoint(
        checkpoint: Checkpoint, source: str | None, trust: Collection[str]
    ) -> ExportEvaluator | None:
        """Use the samples of `validate`. Without `source`, return None if the stored source is unusable."""
        if not source and not is_available_locally(checkpoint.data_source):
            return None
        flags = [f"--ckpt_path={checkpoint.path}", *(f"--trust={module}" for module in trust)]
        if source:
            flags += [f"--data.source={source}", f"--data.multi_label={str(checkpoint.multi_label).lower()}"]
        try:
            config = parse_config("validate", flags)
            data, model = build_data_and_classifier(config, checkpoint)
            data.restrict_to_unseen("val", checkpoint.data_state)
        except InputError as error:
            require(not source, str(error))
            log_warning(f"the checkpoint's data cannot be used: {error}")
            return None
        return ExportEvaluator(model.eval(), data, data.splits["val"])

    def load_calibration_images(self, image_count: int) -> Iterator[np.ndarray]:
        """Prefer training images, so that quantization is not calibrated on the images that evaluate it."""
        candidate_indices = self.data.splits["train"] if len(self.data.splits["train"]) else self.indices
        indices = np.random.default_rng(0).permutation(candidate_indices)[:image_count]
        return map(self.data.dataset.load_image, indices)

    @torch.no_grad()
    def evaluate(self, exported_model: LogitFunction, batch_size: int) -> Evaluation:
        task = self.model.task
        batch_probabilities = []

        def compute_logits(images: Tensor) -> Tensor:
            scaled_logits = torch.cat([exported_model(batch) for batch in images.split(batch_size)])
            batch_probabilities.append(task.apply_activation(scaled_logits))
            return scaled_logits * task.temperature

        batches = track_progress(self.data.build_eval_loader(self.indices), "Evaluating", None)
        metric_value = evaluate_model(compute_logits, task, batches).metrics[self.primary_metric]
        probabilities = torch.cat(batch_probabilities)
        return Evaluation(metric_value, probabilities, task.predict_labels(probabilities)[0])


@torch.no_grad()
def measure_latencies(
    models: list[LogitFunction], image_shape: tuple[int, int], budget_seconds: float = 3.0
) -> list[float]:
    """Return each model's median latency in seconds at batch size 1, excluding one warm-up call.

    The calls are interleaved, so that a drift in CPU speed affects all models equally.
    """
    images = torch.zeros(1, 3, *image_shape, dtype=torch.uint8)
    timings: list[list[float]] = []  # (repetitions, models)
    while len(timings) < 8 or (len(timings) < 100 and np.sum(timings) < budget_seconds):
        timings.append([timeit(partial(model, images), number=1) for model in models])
    return np.median(timings[1:], axis=0).tolist()
