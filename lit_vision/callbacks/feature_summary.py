"""Adds a summary of the training features to best.ckpt, for out-of-distribution detection."""

import math
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from torch import Tensor

from lit_vision.callbacks.checkpointing import BestCheckpoint
from lit_vision.checkpoint.io import Checkpoint, update_metadata
from lit_vision.data.datamodule import Batch, ImageData
from lit_vision.data.sampler import count_predecessors, get_evaluated_indices
from lit_vision.metrics.buffer import SampleBuffer, gather_samples
from lit_vision.metrics.ood import METADATA_KEY, fit_feature_summary
from lit_vision.nets.features import compute_logits_and_features, get_first_head, pool_features, record_inputs
from lit_vision.support.console import log_warning, track_progress
from lit_vision.support.errors import require

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier

MIN_REFERENCES = 100
MAX_REFERENCES = 4000
# A forward pass costs a third of a training step, so the references add at most a twelfth to training.
REFERENCES_PER_TRAINED_IMAGE = 0.25
MAX_VALIDATION_SAMPLES = 2000


class FeatureSummaryWriter(callbacks.Checkpoint):
    """Keeps the features of the best validation, so that `write` needs a forward pass only for references.

    As a `Checkpoint` callback, it runs after `best_checkpoint`.
    """

    def __init__(self, model: Classifier, data: ImageData, best_checkpoint: BestCheckpoint) -> None:
        self.model = model
        self.data = data
        self.best_checkpoint = best_checkpoint
        self.stride = math.ceil(len(data.splits["val"]) / MAX_VALIDATION_SAMPLES)
        self.hooks = ExitStack()
        self.best_buffer: SampleBuffer | None = None

    def on_validation_start(self, *_: Any) -> None:
        self.buffer = SampleBuffer()
        self.sample_count = 0

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.head_inputs: list[Tensor] = []
        if trainer.world_size == 1:  # otherwise, this process has only a shard
            with suppress(Exception):  # `write` reports the cause
                self.head_inputs = self.hooks.enter_context(record_inputs(get_first_head(self.model.head)))

    def on_validation_batch_end(
        self, trainer: Trainer, model: LightningModule, logits: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        self.hooks.close()
        with suppress(Exception):  # a custom step leaves the buffer incomplete, and `write` then ignores it
            labels = batch[1]
            features = pool_features(get_first_head(self.model.head), self.head_inputs[0])
            if logits.shape == (len(labels), len(self.model.classes)) and len(features) == len(labels):
                rows = slice(-self.sample_count % self.stride, None, self.stride)
                self.buffer.append(
                    {"labels": labels[rows], "logits": logits[rows], "features": features[rows]}
                )
                self.sample_count += len(labels)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking and self.best_checkpoint.is_latest_best:
            self.best_buffer = self.buffer

    def write(self, trainer: Trainer, best: Checkpoint) -> None:
        """Update `best`, whose weights the model holds. It runs on one rank, and a failure is a warning."""
        if METADATA_KEY in best.metadata:  # the run was extended, but did not improve
            return
        try:
            self.model.to(trainer.strategy.root_device).eval()
            val_outputs = self._get_val_outputs(trainer, best)
            require(
                val_outputs["features"].shape[1] != self.data.dataset.load_image(0).size,
                "the input of the head is the image itself",
            )
            summary = fit_feature_summary(
                self._get_train_features(trainer, best),
                val_outputs["logits"].float(),
                val_outputs["features"],
                use_logits=len(self.model.classes) > 2 and not self.model.task.multi_label,
            )
            update_metadata(best.path, {METADATA_KEY: summary})
        except Exception as error:
            log_warning(
                f"best.ckpt has no feature summary, so --reject_ood is unavailable "
                f"({type(error).__name__}: {error})"
            )

    def _get_val_outputs(self, trainer: Trainer, best: Checkpoint) -> dict[str, Tensor]:
        assert best.val_metrics
        indices = self.data.splits["val"]
        indices = get_evaluated_indices(indices, int(best.val_metrics["count"]), trainer.world_size)
        indices = indices[:: self.stride]
        if self.best_buffer and self.best_buffer.sample_count == len(indices):
            return gather_samples(self.best_buffer, from_all_ranks=False)
        return self._compute_outputs(trainer, indices)

    def _get_train_features(self, trainer: Trainer, best: Checkpoint) -> Tensor:
        """Return the references. Classes alternate, so that a rare class is not rejected more often."""
        strata = self.data.index.strata
        probe = self.model.probe
        if probe and best.step == 0:  # the network is unchanged since the probe
            for name, features in probe.features.items():
                if self.model.net.get_submodule(name) is get_first_head(self.model.head):
                    return features[interleave_classes(strata[probe.sample_indices])[:MAX_REFERENCES]]
            count = min(probe.max_images, MAX_REFERENCES)
        else:
            batch_size = self.data.get_train_batch_size(trainer.world_size) * trainer.accumulate_grad_batches
            budget = int(REFERENCES_PER_TRAINED_IMAGE * trainer.global_step * batch_size)
            count = min(max(budget, MIN_REFERENCES), MAX_REFERENCES)
        indices = self.data.splits["train"]
        indices = indices[interleave_classes(strata[indices])[:count]]
        return self._compute_outputs(trainer, indices)["features"]

    @torch.no_grad()
    def _compute_outputs(self, trainer: Trainer, indices: np.ndarray) -> dict[str, Tensor]:
        buffer = SampleBuffer()
        loader = self.data.build_eval_loader(indices)
        for images, labels in track_progress(loader, "Summarizing features", len(loader)):
            with trainer.precision_plugin.forward_context():
                logits, features = compute_logits_and_features(
                    self.model, self.model.head, images.to(self.model.device)
                )
            buffer.append({"labels": labels.to(logits.device), "logits": logits, "features": features})
        return gather_samples(buffer, from_all_ranks=False)


def interleave_classes(labels: np.ndarray) -> np.ndarray:
    """Return a random permutation of the positions in `labels` that takes the classes round-robin."""
    generator = np.random.default_rng(0)
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    rank_in_class = count_predecessors(labels[order])
    return order[np.argsort(rank_in_class + generator.random(len(labels)))]
