"""Reseeds torch before each training batch, so that a checkpoint needs no random state."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU's and `device`'s generators. torch.manual_seed visits every backend, and is slow."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@dataclass
class SamplerState:
    """The progress of training. On resume, Lightning may start a sampler before it restores its counters."""

    total_batch_count: int = 0
    epoch: int = 0  # of the next batch
    batch_index: int = 0  # of the next batch, within its epoch

    def advance(self, epoch: int, batches_per_epoch: float) -> None:
        """Count one more batch of `epoch`."""
        next_index = self.batch_index + 1 if epoch == self.epoch else 1
        is_epoch_complete = next_index >= batches_per_epoch
        self.epoch = epoch + 1 if is_epoch_complete else epoch
        self.batch_index = 0 if is_epoch_complete else next_index
        self.total_batch_count += 1


class BatchSeeding(Callback):
    """Derives each batch's random stream (augmentation, then dropout) from the seed, its number and the rank.

    `ImageData` attaches it to the Trainer, and checkpoints its `sampler_state`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
        self.sampler_state = SamplerState()

    def restore(self, sampler_state: SamplerState) -> None:
        self.sampler_state = sampler_state

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Without `seed_everything`, each rank would shuffle differently, and their shards would overlap.
        self.seed = trainer.strategy.broadcast(self.seed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Augmentation runs in a batch transfer hook, and Lightning has no callback hook ahead of those.
        strategy = trainer.strategy

        def seed_and_transfer(*args: Any, **kwargs: Any) -> Any:
            if trainer.training:
                self._seed_batch(trainer)
            return type(strategy).batch_to_device(strategy, *args, **kwargs)

        vars(strategy)["batch_to_device"] = seed_and_transfer

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        vars(trainer.strategy).pop("batch_to_device", None)

    on_exception = on_train_end

    def _seed_batch(self, trainer: Trainer) -> None:
        entropy = (self.seed, self.sampler_state.total_batch_count, trainer.global_rank)
        seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        seed_generators(seed, trainer.strategy.root_device)
        self.sampler_state.advance(trainer.current_epoch, trainer.num_training_batches)
