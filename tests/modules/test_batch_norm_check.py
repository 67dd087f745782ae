from copy import deepcopy
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from torch import nn

from lit_vision import ImageData, NetClassifier, TimmClassifier
from lit_vision.modules.batch_norm_check import check_batch_norm_inputs
from lit_vision.support.errors import InputError


class NoisyNet(nn.Module):
    """Consumes random numbers in evaluation mode too, and counts its forward passes."""

    def __init__(self, feature_size):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(feature_size)
        self.norm = nn.BatchNorm2d(3)
        self.dropout = nn.Dropout().eval()
        self.head = nn.Linear(3, 3)
        self.call_count = 0

    def forward(self, images):
        self.call_count += 1
        features = self.norm(self.pool(images + torch.rand_like(images)))
        return self.head(self.dropout(features.mean((2, 3))))


def build_trainer(**arguments):
    return Trainer(accelerator="cpu", logger=False, **{"max_epochs": 1} | arguments)


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.batch_size", 1],
        ["--data.batch_size", 4, "--config", "low_memory"],
        ["--data.batch_size", 2, "--trainer.devices", 2],
    ],
)
def test_fit_rejects_one_image_per_device_before_training(cli, tiny_data, flags):
    model_flags = ["--model", "TimmClassifier", "--model.name", "test_resnet", "--model.pretrained", False]
    data_flags = ["--data.source", tiny_data, "--data.image_size", 32]
    run_flags = ["--trainer.max_epochs", 1, "--run_dir", "run"]
    message = cli("fit", *model_flags, *data_flags, *flags, *run_flags, status=2).err
    assert "batch norm" in message
    assert "data.batch_size" in message
    assert "micro_batches" in message
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize("feature_size", [1, 2])
def test_check_preserves_weights_statistics_modes_and_random_state(tiny_data, feature_size):
    data = ImageData(tiny_data, batch_size=1)
    model = NetClassifier.for_data(data, net=NoisyNet(feature_size))
    trainer = build_trainer()
    state_dict = deepcopy(model.state_dict())
    training_modes = [module.training for module in model.modules()]
    random_state = torch.get_rng_state()
    if feature_size == 1:
        with pytest.raises(InputError, match=r"net.norm .* \(1, 3, 1, 1\)"):
            check_batch_norm_inputs(trainer, model, data)
    else:
        check_batch_norm_inputs(trainer, model, data)
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == training_modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.eval()(torch.zeros(1, 3, 8, 8)).shape == (1, 3)  # the hooks are removed


@pytest.mark.parametrize(
    ("batch_size", "trainer_arguments", "sync_batchnorm"),
    [(2, {}, False), (1, {"max_epochs": 0}, False), (2, {"devices": 2}, True)],
)
def test_check_runs_no_forward_pass_when_not_needed(tiny_data, batch_size, trainer_arguments, sync_batchnorm):
    data = ImageData(tiny_data, batch_size=batch_size)
    model = NetClassifier.for_data(data, net=NoisyNet(1))
    model.net.call_count = 0
    check_batch_norm_inputs(build_trainer(**trainer_arguments), model, data, sync_batchnorm)
    assert model.net.call_count == 0


def test_frozen_batch_norm_trains_with_batch_size_one(tiny_data):
    data = ImageData(tiny_data, batch_size=1, image_size=32)
    with pytest.warns(match="frozen"):
        model = TimmClassifier.for_data(data, name="test_resnet", pretrained=False, train_blocks=0)
    trainer = build_trainer(max_steps=1, limit_val_batches=0, enable_checkpointing=False)
    check_batch_norm_inputs(trainer, model, data)
    trainer.fit(model, data)
    assert trainer.global_step == 1
