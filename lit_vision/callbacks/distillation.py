"""Knowledge distillation (Hinton et al., 2015): a frozen teacher's probabilities as additional targets."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from torch import Tensor

from lit_vision.callbacks.base import ModelCallback
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.data.index import match_class_names
from lit_vision.support.errors import InputError, format_list, require, require_range
from lit_vision.support.files import hash_values
from lit_vision.support.image_size import format_size

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier

MAX_STRETCH = 4 / 3  # the aspect ratio jitter of a random resized crop


class Distillation(ModelCallback):
    """Holds the teacher outside the student's modules, and so outside its checkpoints, EMA and optimizer."""

    def __init__(self, path: str | Path, weight: float, temperature: float) -> None:
        require_range(0, 1, teacher_weight=weight)
        require_range(0.1, 100, teacher_temperature=temperature)
        self.path = Path(path)
        self.weight = weight
        self.temperature = temperature
        self.is_loaded = False  # only training needs the teacher
        self.was_called = False

    def load(self, student: Classifier, restore_model: Callable[[Checkpoint], Classifier]) -> None:
        """Load the teacher, and match its classes to the student's by name."""
        try:
            checkpoint = Checkpoint.read(self.path)
            with torch.random.fork_rng(devices=[]):
                teacher = restore_model(checkpoint).requires_grad_(False)
        except InputError as error:
            raise InputError(f"model.teacher: {error}") from error
        require(
            type(teacher.task) is type(student.task),
            "the teacher and the data must both be single-label, or both multi-label",
        )
        matches = match_class_names(student.classes, teacher.classes)
        require(
            len(matches) > 1,
            f"the teacher must share two class names with the data; it has {format_list(teacher.classes)}, "
            f"and the data has {format_list(student.classes)}",
        )
        self.unmatched_classes = [name for name in student.classes if name not in matches]
        aspect_ratios = sorted([teacher.preprocess.aspect_ratio, student.preprocess.aspect_ratio])
        self.is_stretched = aspect_ratios[1] > MAX_STRETCH * aspect_ratios[0]
        self.student_indices = _get_class_indices(matches.keys(), student.classes)
        self.teacher_indices = _get_class_indices(matches.values(), teacher.classes)
        self.model = teacher
        self.hash = hash_teacher(checkpoint)
        self.is_loaded = True

    def blend(self, label_loss: Tensor, logits: Tensor, images: Tensor) -> Tensor:
        """Return the weighted sum of `label_loss` and the distillation loss over the shared classes."""
        task = self.model.task
        student_logits = logits[:, self.student_indices].float() / self.temperature
        teacher_logits = self._compute_teacher_logits(images) / self.temperature
        soft_targets = task.apply_activation(teacher_logits)
        cross_entropy = task.compute_sample_losses(student_logits, soft_targets)
        teacher_entropy = task.compute_sample_losses(teacher_logits, soft_targets)
        divergence = cross_entropy - teacher_entropy
        return (1 - self.weight) * label_loss + self.weight * self.temperature**2 * divergence.mean()

    @torch.compiler.disable
    @torch.no_grad()
    def _compute_teacher_logits(self, images: Tensor) -> Tensor:
        """Return calibrated logits for the student's batch, resized to the teacher's input size."""
        self.was_called = True
        shape = self.model.preprocess.shape
        if images.shape[-2:] != shape:
            images = F.interpolate(images.float(), shape, mode="bicubic", antialias=True).clamp(0, 255)
        with self.model.skip_range_check():  # the student checks the same batch
            logits = self.model(images)
        return logits[:, self.teacher_indices].float() / self.model.task.temperature

    def get_warnings(self) -> list[str]:
        warnings = []
        if self.unmatched_classes:
            names = format_list(self.unmatched_classes)
            warnings.append(f"the teacher has no class {names}, so only labels train it")
        if self.is_stretched:
            warnings.append(
                f"each image is stretched to the teacher's {format_size(self.model.preprocess.size)} px, "
                "which can make its targets wrong; train the teacher at the aspect ratio of data.image_size"
            )
        return warnings

    def on_train_start(self, trainer: Trainer, student: LightningModule) -> None:
        self.model.to(student.device)
        self.student_indices = self.student_indices.to(student.device)
        self.teacher_indices = self.teacher_indices.to(student.device)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        require(
            self.was_called,
            "this model's custom loss ignores the teacher; return self.teacher.blend(loss, logits, images)",
        )

    def on_load_checkpoint(
        self, trainer: Trainer, student: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            is_same_teacher = checkpoint["lit_vision"].get("teacher") == self.hash
            require(is_same_teacher, f"the run did not start with the teacher that is now in {self.path}")


def hash_teacher(checkpoint: Checkpoint) -> str:
    """Return a hash of everything that determines the checkpoint's predictions, independent of its path."""
    weights_hash = hashlib.sha256()
    for tensor in checkpoint.weights.values():
        weights_hash.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
    temperature = checkpoint.metadata.get("temperature")
    return hash_values(weights_hash.hexdigest(), checkpoint.classes, checkpoint.preprocess, temperature)


def _get_class_indices(names: Iterable[str], classes: list[str]) -> Tensor:
    index_by_name = {name: index for index, name in enumerate(classes)}
    return torch.tensor([index_by_name[name] for name in names])
