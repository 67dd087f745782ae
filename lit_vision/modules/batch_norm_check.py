"""An early check for batch norm layers that cannot train on one image per device."""

from functools import partial

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lit_vision.data.datamodule import ImageData
from lit_vision.modules.classifier import Classifier
from lit_vision.support.errors import require

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


def check_batch_norm_inputs(
    trainer: Trainer, model: Classifier, data: ImageData, sync_batchnorm: bool = False
) -> None:
    """Raise InputError if a batch norm layer would compute its statistics from one value per channel.

    `model` must be in training mode. Its weights, its buffers and the random state do not change.
    """
    if data.get_train_batch_size(trainer.world_size) > trainer.world_size:
        return
    if 0 in (trainer.max_epochs, trainer.max_steps) or (sync_batchnorm and trainer.world_size > 1):
        return
    hooks = [
        module.register_forward_pre_hook(partial(_require_multiple_values, name))
        for name, module in model.named_modules()
        if isinstance(module, BatchNorm) and module.training  # a frozen layer uses its running statistics
    ]
    try:
        if hooks:
            _run_single_image(model, model.preprocess.shape)
    finally:
        for hook in hooks:
            hook.remove()


def _require_multiple_values(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    shape = inputs[0].shape
    require(
        shape.numel() > shape[1],
        f"batch norm layer {name} cannot train on an input of shape {tuple(shape)}, which has one value per "
        "channel. Each device gets 1 image per forward pass and needs at least 2: "
        "raise data.batch_size, or lower micro_batches or trainer.devices",
    )


def _run_single_image(model: LightningModule, image_shape: tuple[int, int]) -> None:
    """Run a forward pass in evaluation mode, which updates no statistics, and restore each module's mode."""
    training_modes = {module: module.training for module in model.modules()}
    cuda_devices = [model.device] if model.device.type == "cuda" else []
    images = torch.zeros(1, 3, *image_shape, dtype=torch.uint8, device=model.device)
    try:
        with torch.no_grad(), torch.random.fork_rng(cuda_devices):
            model.eval()(images)
    finally:
        model.train()  # also clears what a layer caches in evaluation mode, such as LeViT's attention biases
        for module, is_training in training_modes.items():
            module.training = is_training
