"""The linear probe: a regularized logistic regression on a network's features initializes its head."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor, nn

from lit_vision.callbacks.base import ModelCallback
from lit_vision.data.datamodule import Batch, ImageData
from lit_vision.data.device_transfer import to_device
from lit_vision.data.sampler import count_predecessors
from lit_vision.data.splits.duplicates import get_split_group_ids
from lit_vision.metrics.buffer import SampleBuffer, gather_samples
from lit_vision.nets.features import pool_features
from lit_vision.optim.logistic_regression import fit_logistic_regression
from lit_vision.support.console import track_progress
from lit_vision.support.errors import require
from lit_vision.support.lightning_compat import get_train_loader

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier

Weights = dict[str, Tensor]


class ProbeInputs(NamedTuple):
    features: dict[str, Tensor]  # the input of each output layer, by layer name
    labels: Tensor
    sample_weights: Tensor
    group_ids: np.ndarray  # samples with equal IDs stay in one cross-validation fold


class LinearProbe(ModelCallback):
    """Fits the output layers before the first validation or training step.

    The best fit is validated. It is already confident on the training images, which would leave little to
    learn, so training starts from a more strongly regularized fit, multiplied by `head_scale`.

    Args:
        layer_names: The output layers of `model.net`.
        max_images: The maximum number of training images to fit on.
    """

    def __init__(self, layer_names: list[str], max_images: int, head_scale: float) -> None:
        self.layer_names = layer_names
        self.max_images = max_images
        self.head_scale = head_scale
        self.is_pending = False
        self.regularized_head: Weights = {}  # held from the fit until the first training step
        self.features: dict[str, Tensor] = {}  # of `sample_indices` in an ImageData, by layer name
        self.sample_indices = np.arange(0)

    def schedule(self) -> None:
        """Request a fit, because the network has received pretrained weights."""
        self.is_pending = True

    def restore(self, regularized_head: Weights) -> None:
        self.is_pending = False
        self.regularized_head = regularized_head

    def on_fit_start(self, trainer: Trainer, model: Classifier) -> None:
        if self.is_pending:
            best_head, self.regularized_head = self._fit_heads(trainer, model)
            _copy_weights(best_head, model.net)
            self.is_pending = False

    on_validation_start = on_fit_start  # type: ignore[assignment]

    def on_train_batch_start(self, trainer: Trainer, model: Classifier, *_: Any) -> None:
        scaled_head = {name: self.head_scale * value for name, value in self.regularized_head.items()}
        _copy_weights(scaled_head, model.net)
        self.regularized_head = {}

    def _fit_heads(self, trainer: Trainer, model: Classifier) -> tuple[Weights, Weights]:
        """Return the best and the regularized weights of the output layers."""
        inputs = self._collect_inputs(trainer, model)
        best_head: Weights = {}
        regularized_head: Weights = {}
        for layer_name, features in inputs.features.items():
            layer = model.net.get_submodule(layer_name)
            fits = fit_logistic_regression(
                features.to(model.device),
                inputs.labels.to(model.device),
                inputs.sample_weights.to(model.device),
                inputs.group_ids,
                len(model.classes),
                layer.bias is not None,
            )
            for head, fit in zip((best_head, regularized_head), fits, strict=True):
                for name, parameter in layer.named_parameters():
                    head[f"{layer_name}.{name}"] = getattr(fit, name).cpu().view_as(parameter)
        return trainer.strategy.broadcast((best_head, regularized_head))

    def _collect_inputs(self, trainer: Trainer, model: Classifier) -> ProbeInputs:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, ImageData):
            loader = get_train_loader(trainer)
            require(
                loader is not None, "the probe needs training images; call `fit` first, or pass probe=False"
            )
            with trainer.precision_plugin.forward_context():
                features, labels = extract_features(model, self.layer_names, loader or [], self.max_images)
            labels = labels if labels.ndim == 1 else labels.float()
            return ProbeInputs(features, labels, torch.ones(len(labels)), np.arange(len(labels)))

        model.record_lineage(data)
        strata = data.index.strata
        train_indices = data.splits["train"]
        indices = train_indices[sample_stratified(strata[train_indices], self.max_images)]
        loader = data.build_eval_loader(indices)  # sharded over the ranks
        with trainer.precision_plugin.forward_context():
            features, labels = extract_features(
                model, self.layer_names, loader, len(indices), trainer.world_size > 1
            )
        self.features = features
        self.sample_indices = indices
        is_balanced = data.balance or model.balances_classes
        sample_weights = compute_sample_weights(strata[indices], strata[train_indices], is_balanced)
        return ProbeInputs(features, labels, sample_weights, get_split_group_ids(data.index)[indices])


@torch.no_grad()
def extract_features(
    model: Classifier,
    layer_names: list[str],
    batches: Iterable[Batch],
    max_images: int,
    from_all_ranks: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the input of each output layer that evaluation uses, by layer name, and the labels."""
    buffer = SampleBuffer()
    batch_values: dict[str, Tensor] = {}

    def capture_input(name: str, layer: nn.Module, args: tuple[Tensor]) -> None:
        batch_values[name] = pool_features(layer, args[0])

    was_training = model.training
    image_count = 0
    with ExitStack() as hooks:
        for name in layer_names:
            layer = model.net.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(capture_input, name)))
        model.eval()
        for images, labels in track_progress(batches, "Probing", length_hint(batches) or None):
            batch_values["labels"] = labels.to(model.device)
            model(to_device(images, model.device))
            buffer.append(batch_values)
            image_count += len(labels)
            if image_count >= max_images:
                break
        model.train(was_training)
    features = gather_samples(buffer, from_all_ranks)
    labels = features.pop("labels")
    require(features, f"the probe cannot reach the last layer of {model.describe()}; add --model.probe false")
    return features, labels


def compute_sample_weights(sample_strata: np.ndarray, all_strata: np.ndarray, balance: bool) -> Tensor:
    """Return weights with which each class of a sample counts as it would in training on `all_strata`."""
    class_weights = 1 if balance else np.bincount(all_strata)[sample_strata]
    weights = class_weights / np.bincount(sample_strata)[sample_strata]
    return torch.from_numpy(weights / weights.mean()).float()


def sample_stratified(labels: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` positions, in proportion to the class sizes, with at least one of each class."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, sizes = np.unique(labels, return_counts=True)
    quantile_in_class = count_predecessors(labels[order]) / np.repeat(sizes, sizes)
    return np.sort(order[np.argsort(quantile_in_class, kind="stable")[: max(count, len(sizes))]])


def _copy_weights(weights: Weights, net: nn.Module) -> None:
    for name, value in weights.items():
        net.get_parameter(name).data.copy_(value)
