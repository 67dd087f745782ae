import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import SingleDeviceStrategy

import lit_vision
from lit_vision import ImageData, ViTClassifier
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import have_same_weights, read_checkpoint, read_summary

MINING_ARGS = ["--hard_examples", 0.4]


def read_recorded_losses(run_directory):
    return read_checkpoint(run_directory)["callbacks"]["HardExampleMining"]["losses"]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_recorded_losses_match_per_sample_cross_entropy(cli, tiny_run_args, tiny_data, devices):
    flags = ["--model.lr", 1e-12, "--trainer.max_epochs", 3, "--trainer.devices", devices]
    run_command = cli if devices == 1 else run_process
    run_command("fit", *tiny_run_args, *MINING_ARGS, *flags, "--run_dir", "run")
    data = ImageData(str(tiny_data))
    model = ViTClassifier.restore("run")
    ((images, labels),) = data.build_eval_loader(data.splits["train"])
    expected = F.cross_entropy(model(images), labels, reduction="none")
    torch.testing.assert_close(read_recorded_losses("run"), expected)
    assert read_summary("run")["steps"] == 3 * 2  # 0.4 of 54 images, in batches of 12


def test_losses_are_gathered_once_per_epoch(cli, tiny_run_args, monkeypatch):
    gathered_counts = []

    def record_gather(strategy, losses):
        gathered_counts.append(len(losses))
        return losses

    monkeypatch.setattr(SingleDeviceStrategy, "all_gather", record_gather)
    cli("fit", *tiny_run_args, *MINING_ARGS, "--trainer.max_epochs", 2, "--run_dir", "run")
    assert gathered_counts == [24, 24]  # two batches of 12


@pytest.mark.slow
def test_two_ranks_resume_within_a_chunk_with_losses_pending(tiny_run_args):
    command = [
        *("fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--trainer.devices", 2, "--hard_examples", 0.8),
        *("--data.augment.trivial", True, "--data.batches_per_chunk", 3, "--trainer.max_epochs", 3),
    ]
    run_process(*command, "--run_dir", "reference")
    run_process(*command, "--run_dir", "resumed", step=5, signals=["SIGTERM"], status=143)
    assert len(read_checkpoint("resumed")["callbacks"]["HardExampleMining"]["this_epoch"]) == 2 * 12
    run_process(*command, "--run_dir", "resumed")
    assert have_same_weights("reference", "resumed")
    assert torch.equal(read_recorded_losses("reference"), read_recorded_losses("resumed"))


def test_overfit_batches_disables_loss_recording(cli, tiny_run_args):
    cli("fit", *tiny_run_args, *MINING_ARGS, "--trainer.overfit_batches", 1, "--run_dir", "run")
    assert read_recorded_losses("run").isinf().all()


class ForwardBypassClassifier(ViTClassifier):
    def loss(self, images, targets):
        return self.task.loss(self.net(self.normalise(images)), targets)


def test_training_step_that_bypasses_forward_is_rejected(cli, tiny_run_args):
    flags = ["--model", f"{__name__}.ForwardBypassClassifier", *tiny_run_args, *MINING_ARGS]
    assert "--hard_examples null" in cli("fit", *flags, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["cnn_cifar_fast", "vit_cifar_fast"])
def test_fast_recipe_converges_and_loads_without_trust(cli, tiny_data, recipe):
    flags = ["--data.source", tiny_data, "--data.batch_size", 9, "--data.image_size", 24, "--cpu_bf16", False]
    cli("fit", "--config", recipe, *flags, "--trainer.max_epochs", 5, "--run_dir", "run")
    assert read_summary("run")["test"]["acc"] > 0.9
    red_image = np.full((24, 24, 3), [180, 60, 60], np.uint8)
    assert lit_vision.load("run").embed([red_image]).shape == (1, 224)
