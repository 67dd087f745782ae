"""Hard example mining: each epoch trains mostly on the samples with the highest recorded loss."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_vision.data.datamodule import Batch
from lit_vision.data.sampler import SubsetSelector
from lit_vision.support.errors import InputError

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier

RANDOM_FRACTION = 0.15  # of an epoch is drawn uniformly at random, so that easy samples are revisited


class HardExampleMining(Callback, SubsetSelector):
    """Computes the losses from the logits of the training step, so they cost no additional forward pass.

    Args:
        fraction: The fraction of the training split that makes one epoch.
        sample_count: The size of the training split.
    """

    def __init__(self, fraction: float, sample_count: int) -> None:
        self.fraction = fraction
        self.losses = np.full(sample_count, np.inf, np.float32)  # so every sample is drawn before any repeats
        self.pending_losses = torch.empty(0)  # applied at the epoch's end, so a resume draws the same epoch
        self.local_losses: list[Tensor] = []  # this rank's batches that are not yet in `pending_losses`
        self.logits: Tensor | None = None

    def select(self, count: int, generator: np.random.Generator) -> np.ndarray:
        shuffled = generator.permutation(len(self.losses))
        hardest_first = shuffled[np.argsort(-self.losses[shuffled], kind="stable")]
        hard_count = count if np.isinf(self.losses).any() else round(count * (1 - RANDOM_FRACTION))
        others = generator.permutation(hardest_first[hard_count:])
        return np.concatenate([hardest_first[:hard_count], others])[:count]

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self.hook = model.register_forward_hook(self._capture_logits)

    def on_train_end(self, trainer: Trainer, model: LightningModule) -> None:
        self.hook.remove()

    def _capture_logits(self, model: LightningModule, inputs: Any, output: Any) -> None:
        # Under DDP, the entire training step also passes through `forward`, and returns a scalar loss.
        if model.training and isinstance(output, Tensor) and output.ndim == 2:
            self.logits = output.detach()

    def on_train_batch_end(
        self, trainer: Trainer, model: Classifier, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        _, targets = batch
        if self.logits is None or len(self.logits) != len(targets):
            raise InputError(
                "hard_examples needs a training step that calls self(images); or add --hard_examples null"
            )
        self.local_losses.append(model.task.compute_sample_losses(self.logits, targets))
        self.logits = None
        if batch_idx + 1 >= trainer.num_training_batches:
            self._gather_local_losses(trainer)
            self._apply_pending_losses(trainer)

    def _gather_local_losses(self, trainer: Trainer) -> None:
        """Move the losses of all ranks to `pending_losses`. Only an epoch's end and a checkpoint need it."""
        if self.local_losses:
            losses_by_rank = trainer.strategy.all_gather(torch.cat(self.local_losses))
            losses = losses_by_rank.view(trainer.world_size, -1).T.flatten()  # the shards are interleaved
            self.pending_losses = torch.cat([self.pending_losses, losses.cpu()])
            self.local_losses = []

    def _apply_pending_losses(self, trainer: Any) -> None:
        losses = self.pending_losses.numpy()
        self.pending_losses = torch.empty(0)
        if not trainer.overfit_batches:  # which must repeat the same samples
            positions, _ = trainer.train_dataloader.sampler.plan_epoch(trainer.current_epoch)
            self.losses[positions.flatten()[: len(losses)]] = losses

    def on_save_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning has already called `state_dict`, which has no Trainer to gather with.
        self._gather_local_losses(trainer)
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"losses": torch.tensor(self.losses), "this_epoch": self.pending_losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses = state_dict["losses"].cpu().numpy()
        self.pending_losses = state_dict["this_epoch"].cpu()
