"""Runs a trained model on files, Pillow images, arrays and tensors."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.data.decode import describe_decode_error, to_pil_image, to_rgb
from lit_vision.data.multilabel import get_label_names
from lit_vision.data.preprocess import Preprocess, to_channels_first
from lit_vision.data.readers.file_index import find_image_paths
from lit_vision.data.threads import map_in_threads
from lit_vision.inference.ood import load_ood_detector, require_ood_detector
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.task import Task
from lit_vision.nets.features import compute_logits_and_features
from lit_vision.support.errors import InputError, require, require_range
from lit_vision.support.precision import full_precision
from lit_vision.training.hardware import check_gpu_compatibility, get_default_device

Input = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Inputs = Input | Iterable[Input]

PIXELS_PER_BATCH = 2**19  # determines the default batch size
MAX_DEFAULT_BATCH_SIZE = 256


@dataclass(frozen=True)
class Prediction:
    """The result for one image. For an unreadable image, `error` is the reason and `label` is None."""

    path: str | None
    label: str | None = None
    confidence: float = math.nan
    top: dict[str, float] = field(default_factory=dict)  # the top-k classes, by descending probability
    probabilities: np.ndarray | None = field(default=None, repr=False, compare=False)  # in class order
    error: str | None = None
    labels: tuple[str, ...] = ()  # of any length for a multi-label model; `label` joins them with |
    ood_score: float | None = None  # only with `reject_ood`

    @property
    def is_ood(self) -> bool | None:
        """Whether the image is out of the training distribution. It is None without an `ood_score`."""
        return None if self.ood_score is None else not self.ood_score <= 0


class PreprocessedImage(NamedTuple):
    path: str | None
    array: np.ndarray  # (3, size, size), uint8; zeros if the image is unreadable
    error: str | None


class BatchOutputs(NamedTuple):
    probabilities: Tensor  # (batch, classes), calibrated
    ood_scores: Tensor | None  # (batch,)


def load_predictor(
    path: str | os.PathLike[str], device: str | None = None, trust: Collection[str] = (), **objects: Any
) -> Predictor:
    """Load one checkpoint. `lit_vision.load` has the same arguments, and also takes several."""
    checkpoint = Checkpoint.read(Path(path))
    return Predictor(Classifier.restore(checkpoint, trust, **objects), device, checkpoint)


class BasePredictor(ABC):
    """Each method accepts a file, a directory, a Pillow image, an array, a tensor or an iterable of those."""

    classes: list[str]
    task: Task
    batch_size: int
    is_calibrated: bool
    data_sources: list[str]  # of the training data, which commands do not overwrite

    def predict(
        self, images: Inputs, top_k: int = 5, flip: bool = False, reject_ood: bool = False
    ) -> list[Prediction]:
        """Return one prediction per image.

        Args:
            top_k: The number of classes in each prediction's `top`.
            flip: Average the probabilities of each image and its horizontal flip.
            reject_ood: Set each prediction's `ood_score` and `is_ood`.
        """
        return list(self.stream(images, top_k, flip, reject_ood))

    __call__ = predict

    @torch.inference_mode()
    def stream(
        self, images: Inputs, top_k: int = 5, flip: bool = False, reject_ood: bool = False
    ) -> Iterator[Prediction]:
        """Yield the results of `predict` lazily, in constant memory."""
        require_range(1, top_k=top_k)
        for samples, (probabilities, ood_scores) in self._iterate_outputs(images, flip, reject_ood):
            require(
                probabilities.isfinite().all(), "the model's outputs are not finite; its training diverged"
            )
            top_indices = probabilities.topk(min(top_k, len(self.classes))).indices.tolist()
            labels, confidences = self.task.predict_labels(probabilities)
            rows = zip(
                samples,
                probabilities.cpu().numpy(),
                top_indices,
                labels.cpu().numpy(),
                confidences.tolist(),
                [None] * len(samples) if ood_scores is None else ood_scores.tolist(),
                strict=True,
            )
            for sample, class_probabilities, class_indices, label, confidence, ood_score in rows:
                if sample.error:
                    yield Prediction(sample.path, error=sample.error)
                    continue
                top = {self.classes[index]: float(class_probabilities[index]) for index in class_indices}
                names = get_label_names(label, self.classes)
                yield Prediction(
                    sample.path,
                    "|".join(names),
                    confidence,
                    top,
                    class_probabilities,
                    labels=names,
                    ood_score=ood_score,
                )

    @abstractmethod
    def _iterate_outputs(
        self, images: Inputs, flip: bool, reject_ood: bool
    ) -> Iterator[tuple[list[PreprocessedImage], BatchOutputs]]:
        """Yield each batch's samples and outputs."""


class Predictor(BasePredictor):
    """Runs one model. `checkpoint` is its origin, and provides the feature summary."""

    def __init__(
        self,
        model: Classifier,
        device: str | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        if str(device).startswith("cuda") and torch.cuda.is_available():
            incompatibility = check_gpu_compatibility()
            require(not incompatibility, incompatibility)
        try:
            self.model = model.to(device or get_default_device()).eval()
        except (RuntimeError, AssertionError) as error:  # a torch build without CUDA raises AssertionError
            raise InputError(f"cannot use the device {device}: {error}") from error
        ood_detector = load_ood_detector(checkpoint) if checkpoint else None
        self.ood_detector = ood_detector.to(model.device) if ood_detector else None
        self.name = str(checkpoint.path) if checkpoint else "the model"
        self.data_sources = [checkpoint.data_source] if checkpoint else []
        self.classes = model.classes
        self.task = model.task
        self.is_calibrated = model.task.temperature != 1
        self.batch_size = max(
            1, min(MAX_DEFAULT_BATCH_SIZE, PIXELS_PER_BATCH // model.preprocess.pixel_count)
        )

    def _iterate_outputs(
        self, images: Inputs, flip: bool, reject_ood: bool
    ) -> Iterator[tuple[list[PreprocessedImage], BatchOutputs]]:
        for samples, batch in self.iterate_batches(images, "Predicting"):
            yield samples, self.compute_outputs(batch, flip, reject_ood)

    def compute_outputs(self, batch: Tensor, flip: bool, reject_ood: bool) -> BatchOutputs:
        """Run the model on a batch of preprocessed images."""
        probabilities = None
        ood_scores = None
        if reject_ood:
            detector = require_ood_detector(self.ood_detector, self.name)
            with full_precision(batch.device):
                logits, features = compute_logits_and_features(self.model, self.model.head, batch)
                ood_scores = detector(logits, features)
            if type(self.model).predict_step is Classifier.predict_step:  # saves a second forward pass
                probabilities = self.task.compute_probabilities(logits)
        if probabilities is None:
            probabilities = self.model.predict_step(batch)
        if flip:
            probabilities = (probabilities + self.model.predict_step(batch.flip(-1))) / 2
        return BatchOutputs(probabilities, ood_scores)

    @torch.inference_mode()
    def embed(self, images: Inputs) -> np.ndarray:
        """Return the input of the model's head, with shape (images, features)."""
        # One contiguous buffer: keeping an array from each batch would fragment the heap.
        buffer = bytearray()
        for samples, batch in self.iterate_batches(images, "Embedding"):
            for sample in samples:
                require(not sample.error, f"cannot read {sample.path or 'an image'}: {sample.error}")
            with full_precision(batch.device):
                _, features = compute_logits_and_features(self.model, self.model.head, batch)
            buffer += features.cpu().numpy().tobytes()
        require(buffer, "there are no images to embed")
        return np.frombuffer(buffer, np.float32).reshape(-1, features.shape[1])

    def iterate_batches(
        self, images: Inputs, description: str
    ) -> Iterator[tuple[list[PreprocessedImage], Tensor]]:
        """Yield each batch's samples and its tensor on the device. `description` labels the progress bar."""
        load_image = partial(preprocess_image, self.model.preprocess)
        sample_iterator = map_in_threads(load_image, expand_inputs(images), description)
        while samples := list(islice(sample_iterator, self.batch_size)):
            yield samples, stack_images(samples).to(self.model.device)


def preprocess_image(preprocess: Preprocess, image: str | Image.Image) -> PreprocessedImage:
    path = image if isinstance(image, str) else None
    try:
        if isinstance(image, Image.Image):
            resized_image = preprocess.resize_image(to_rgb(image, preprocess.white_level))
            return PreprocessedImage(path, to_channels_first(resized_image), None)
        with Path(image).open("rb") as file:
            return PreprocessedImage(path, preprocess(file), None)
    except Exception as error:  # Pillow's plugins raise many exception types for a corrupt file
        placeholder = np.zeros((3, *preprocess.shape), np.uint8)
        return PreprocessedImage(path, placeholder, describe_decode_error(error, path or ""))


def stack_images(samples: Iterable[PreprocessedImage]) -> Tensor:
    return torch.from_numpy(np.stack([sample.array for sample in samples]))


def expand_inputs(images: Inputs) -> Iterator[str | Image.Image]:
    """Yield a path or a Pillow image for each image in `images`."""
    is_single_input = isinstance(images, str | os.PathLike | Image.Image | np.ndarray | Tensor)
    inputs: Any = [images] if is_single_input else images
    return chain.from_iterable(map(_expand_input, inputs))


def _expand_input(item: Input) -> Iterable[str | Image.Image]:
    """Expand a batch or a directory into single images."""
    if isinstance(item, np.ndarray | Tensor) and item.ndim == 4:
        return map(to_pil_image, item)
    if not isinstance(item, str | os.PathLike):
        return [to_pil_image(item).copy()]  # a Pillow image is not thread-safe
    path = Path(item).expanduser()
    return find_image_paths(path) if path.is_dir() else [str(path)]
