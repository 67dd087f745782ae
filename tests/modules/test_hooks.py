"""Overriding a LightningModule hook changes nothing else, or fails before training."""

import inspect
from pathlib import Path

import pytest
import timm
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from safetensors.torch import save_file

from lit_vision import ImageData, TimmClassifier, ViTClassifier
from lit_vision.commands.main import main
from lit_vision.modules.hook_check import CHECKPOINT_HOOKS, EVALUATION_HOOKS, LOOP_HOOKS
from lit_vision.support.errors import InputError
from tests.samples import have_same_weights, read_metrics, read_summary

ALL_HOOKS = sorted(
    {name for cls in (ModelHooks, DataHooks, CheckpointHooks) for name in vars(cls) if name[0] != "_"}
    | {"configure_callbacks", "configure_gradient_clipping", "predict_step", *LOOP_HOOKS, *EVALUATION_HOOKS}
)
REJECTED_HOOKS = [*CHECKPOINT_HOOKS, *EVALUATION_HOOKS, *LOOP_HOOKS]
# Lightning forbids the deprecated configure_sharded_model together with configure_model.
FREE_HOOKS = [name for name in ALL_HOOKS if name not in (*REJECTED_HOOKS, "configure_sharded_model")]
NETWORK = {"name": "test_vit", "timm_args": {"depth": 1}}


class Overriding(TimmClassifier):
    """Each test adds its overrides."""


def override_with_no_op(monkeypatch, name):
    def return_batch(self, batch, *args, **kwargs):
        return batch

    def do_nothing(self, *args, **kwargs):
        pass

    takes_batch = "batch" in inspect.signature(getattr(TimmClassifier, name)).parameters
    hook = return_batch if takes_batch and "transfer" in name else do_nothing
    monkeypatch.setattr(Overriding, name, hook, raising=False)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    save_file(timm.create_model("test_vit", img_size=32, depth=1).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def fit_args(tiny_data, weights_path, finished_run):
    """Return a run with the probe, LoRA, a teacher, EMA and augmentation."""
    return [
        *("fit", "--model", "tests.modules.test_hooks.Overriding", "--model.name", "test_vit"),
        *("--model.timm_args.depth", "1", "--model.weights", str(weights_path), "--model.lora_rank", "2"),
        *("--model.teacher", str(finished_run), "--ema", "0.9", "--data.augment.flip", "true"),
        *("--data.source", str(tiny_data), "--data.image_size", "32", "--data.batch_size", "27"),
        *("--trainer.max_epochs", "2"),
    ]


@pytest.fixture(scope="module")
def reference_run(fit_args, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    assert main([*fit_args, "--run_dir", str(directory)]) == 0
    return directory


def test_all_free_hooks_can_be_overridden_at_once(cli, fit_args, reference_run, monkeypatch):
    assert {"setup", "teardown", "on_fit_start", "on_train_batch_start", "configure_callbacks"} < {
        *FREE_HOOKS
    }
    for name in FREE_HOOKS:
        override_with_no_op(monkeypatch, name)
    cli(*fit_args, "--run_dir", "run")
    assert have_same_weights(reference_run, "run")
    for split in ("train", "val", "test"):
        assert read_summary("run")[split] == read_summary(reference_run)[split]


@pytest.mark.parametrize("name", REJECTED_HOOKS)
def test_no_op_override_of_a_required_hook_is_rejected_before_training(cli, fit_args, monkeypatch, name):
    override_with_no_op(monkeypatch, name)
    result = cli(*fit_args, "--run_dir", "run", status=2)
    assert f"Overriding.{name}" in result.err
    assert not Path("run").exists()


def test_plain_trainer_keeps_the_probe_and_lora_under_overridden_hooks(tiny_data, weights_path, monkeypatch):
    def train_model():
        torch.manual_seed(0)
        data = ImageData(tiny_data, image_size=32, batch_size=27)
        model = Overriding.for_data(data, weights=weights_path, lora_rank=2, **NETWORK)
        trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(model, data)
        assert trainer.callback_metrics["val/acc"] == trainer.callback_metrics["train/acc"] == 1
        return model.state_dict()

    expected_weights = train_model()
    for name in FREE_HOOKS:
        override_with_no_op(monkeypatch, name)
    monkeypatch.setattr(Overriding, "configure_callbacks", lambda self: [Callback()])
    torch.testing.assert_close(train_model(), expected_weights, rtol=0, atol=0)

    override_with_no_op(monkeypatch, "on_save_checkpoint")
    with pytest.raises(InputError, match=r"must call super\(\).on_save_checkpoint"):
        train_model()


def test_on_fit_start_runs_once(cli, fit_args, monkeypatch):
    calls = []
    monkeypatch.setattr(Overriding, "on_fit_start", lambda self: calls.append(self), raising=False)
    cli(*fit_args, "--run_dir", "run")
    assert len(calls) == 1


class LossLogger(ViTClassifier):
    def __init__(self, on_step: bool = True, **settings):
        super().__init__(**settings)
        self.on_step = on_step

    def training_step(self, batch, batch_idx):
        self.log("train/loss", 7.0 + batch_idx, on_step=self.on_step, on_epoch=not self.on_step)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("on_step", "expected"), [(True, {2: 8, 4: 10, 5: 11, 6: 7, 8: 9, 10: 11}), (False, {5: 9, 10: 9})]
)
def test_custom_train_loss_replaces_the_builtin_curve(cli, tiny_run_args, on_step, expected):
    model_flags = ["--model", "tests.modules.test_hooks.LossLogger", "--model.on_step", on_step]
    cli("fit", *model_flags, *tiny_run_args, "--trainer.log_every_n_steps", 2, "--run_dir", "run")
    assert {row["step"]: row["train/loss"] for row in read_metrics("run") if "train/loss" in row} == expected


def test_step_and_counts_are_not_averaged_over_ranks(cli, tiny_run_args, monkeypatch):
    """A float32 mean over 24 ranks is not exact, so simulate the error that any reduction could add."""

    def reduce_inexactly(self, tensor, *args, **kwargs):
        return tensor * (1 - 1e-3)

    monkeypatch.setattr("lightning.pytorch.strategies.SingleDeviceStrategy.reduce", reduce_inexactly)
    cli("fit", *tiny_run_args, "--run_dir", "run")
    assert [(row["step"], row["val/count"]) for row in read_metrics("run")] == [(5, 6), (10, 6)]


def test_interrupted_evaluation_does_not_affect_the_next(tiny_data):
    def interrupt(*args):
        raise InterruptedError

    data = ImageData(tiny_data, batch_size=12)
    model = ViTClassifier.for_data(data, patch_size=2, width=8, depth=1, heads=1)
    with pytest.raises(InterruptedError):
        Trainer(logger=False, callbacks=LambdaCallback(on_test_batch_end=interrupt)).test(model, data)
    assert Trainer(logger=False).test(model, data, verbose=False)[0]["test/count"] == 21
