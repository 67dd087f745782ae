"""Overrides in a subclass take effect, as they do in any LightningModule."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lit_vision
from lit_vision import ImageData, Training, ViTClassifier
from lit_vision.data.preprocess import Preprocess
from lit_vision.nets.vit import Attention
from lit_vision.support.errors import InputError
from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import (
    COLORS,
    generate_image,
    have_same_weights,
    read_checkpoint,
    read_metrics,
    read_summary,
    write_classes,
)
from tests.trainers import SMALL_VIT, build_quiet_trainer


class GainClassifier(ViTClassifier):
    def __init__(self, classes, preprocess, **settings):
        super().__init__(classes, preprocess, **settings)
        self.gain = nn.Parameter(torch.ones(len(classes)))

    def forward(self, images):
        return self.gain * super().forward(images)


class StepLRClassifier(ViTClassifier):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 15  # this calls `train_dataloader` early
        optimizer = torch.optim.SGD(self.parameters(), lr=0.4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class CosineHeadNet(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Conv2d(3, 5, 1)
        self.prototypes = nn.Parameter(torch.randn(5, num_classes))

    def forward(self, images):
        return nn.functional.normalize(self.body(images).mean((2, 3))) @ self.prototypes


def build_loader(count=12, transform=lambda images: images):
    images = torch.randint(256, (count, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(transform(images), torch.arange(count) % 3), batch_size=6)


def get_current_lr(trainer):
    return trainer.optimizers[0].param_groups[0]["lr"]


def test_subclass_parameter_is_trained_and_transferred_to_new_classes(cli, tiny_run_args, tmp_path):
    cli("fit", "--model", f"{__name__}.GainClassifier", *tiny_run_args, "--run_dir", "run")
    gain = read_checkpoint("run", "best")["state_dict"]["gain"]
    assert (gain != 1).all()
    write_classes(tmp_path / "new", 10, names=["blue", "mauve"], size=(8, 8))
    flags = ["--data.source", "new", "--model.lr", 1e-12, "--trainer.max_steps", 1, "--trust", "tests"]
    cli("fit", "--init_from", "run", *flags, "--run_dir", "next")
    assert read_checkpoint("next")["state_dict"]["gain"].tolist() == pytest.approx([gain[2].item(), 1])


def test_init_from_transfers_the_class_columns_of_a_cosine_head(cli, tiny_data, tmp_path):
    fit_args = ["fit", "--model", "NetClassifier", "--model.net", f"{__name__}.CosineHeadNet"]
    fit_args += ["--trainer.max_steps", 1]
    cli(*fit_args, "--data.source", tiny_data, "--run_dir", "run")
    write_classes(tmp_path / "new", 10, names=["blue", "mauve"], size=(8, 8))
    cli(*fit_args, "--init_from", "run", "--data.source", "new", "--model.lr", 1e-12, "--run_dir", "next")
    source_prototypes = read_checkpoint("run")["state_dict"]["net.prototypes"]
    transferred_prototypes = read_checkpoint("next")["state_dict"]["net.prototypes"]
    torch.testing.assert_close(transferred_prototypes[:, 0], source_prototypes[:, 2])


@pytest.mark.parametrize("settings", [{"precision": "bf16-mixed"}, {}])
def test_patched_attend_is_called_in_training(monkeypatch, settings):
    training_modes = []
    original_attend = Attention.attend

    def record_and_attend(self, *args):
        training_modes.append(self.training)
        return original_attend(self, *args)

    monkeypatch.setattr(Attention, "attend", record_and_attend)
    model = ViTClassifier(COLORS, {"size": 8}, dropout=0.1, **SMALL_VIT)
    build_quiet_trainer(max_steps=1, **settings).fit(model, build_loader())
    assert training_modes == [True]


def test_image_cache_is_invalidated_when_resize_image_changes(tiny_data, monkeypatch):
    original_images = next(iter(ImageData(str(tiny_data)).test_dataloader()))[0]
    resize_image = Preprocess.resize_image
    monkeypatch.setattr(
        Preprocess,
        "resize_image",
        lambda *args: resize_image(*args).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    )
    assert torch.equal(next(iter(ImageData(str(tiny_data)).test_dataloader()))[0], original_images.flip(-1))


@pytest.mark.slow
def test_custom_scheduler_is_applied_and_resumes_exactly(cli, tiny_run_args, monkeypatch):
    fit_args = ["fit", "--model", f"{__name__}.StepLRClassifier", *tiny_run_args, *FAULT_INJECTOR_ARGS]
    fit_args += ["--trainer.max_epochs", 3]
    cli(*fit_args, "--run_dir", "uninterrupted")
    assert [row["lr"] for row in read_metrics("uninterrupted")] == [0.4, 0.2, 0.1]
    for step in (4, 7):
        with monkeypatch.context() as patch:
            patch.setenv("FAULT_INJECTION", f'{{"step": {step}, "signals": ["SIGTERM"]}}')
            cli(*fit_args, "--run_dir", "resumed", status=143)
    cli(*fit_args, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")


def test_lr_finder_applies_the_reported_rates_and_fit_uses_its_suggestion(tiny_data):
    applied_lrs = []
    fit_lrs = []

    class LRRecordingClassifier(ViTClassifier):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            applied_lrs.append(get_current_lr(self.trainer))

    torch.manual_seed(0)
    data = ImageData(str(tiny_data), batch_size=12)
    model = LRRecordingClassifier.for_data(data, **SMALL_VIT)
    recorder = LambdaCallback(
        on_before_optimizer_step=lambda trainer, *_: fit_lrs.append(get_current_lr(trainer))
    )
    trainer = build_quiet_trainer(max_epochs=20, callbacks=recorder)
    finder = Tuner(trainer).lr_find(model, datamodule=data, num_training=40, min_lr=1e-5)
    assert applied_lrs[1:] == pytest.approx(finder.results["lr"][1:])
    assert 1e-5 < model.lr < 0.1
    trainer.fit(model, data)
    assert max(fit_lrs) == pytest.approx(model.lr)


@pytest.mark.parametrize(
    "transform", [lambda images: images / 255, lambda images: (images / 255 - 0.45) / 0.22]
)
def test_rescaled_batches_are_rejected_with_a_hint(transform):
    model = ViTClassifier(COLORS, {"size": 8}, **SMALL_VIT)
    with pytest.raises(InputError, match="PILToTensor"):
        build_quiet_trainer(max_steps=1).fit(model, build_loader(transform=transform))
    with pytest.raises(InputError, match="PILToTensor"):
        model.eval()(next(iter(build_loader(transform=transform)))[0])
    build_quiet_trainer(max_steps=1).fit(model.train(), build_loader(transform=lambda images: images.float()))


def test_additional_loaders_get_distinct_metric_prefixes():
    model = ViTClassifier(COLORS, {"size": 8}, **SMALL_VIT)
    trainer = build_quiet_trainer(max_epochs=1)
    trainer.fit(model, build_loader(), [build_loader(6), build_loader(9)])
    fit_metrics = trainer.callback_metrics
    assert (fit_metrics["val/count"], fit_metrics["val_1/count"], "train/acc" in fit_metrics) == (6, 9, False)
    test_metrics = trainer.test(model, {"near": build_loader(6), "far": build_loader(9)}, verbose=False)[0]
    assert (test_metrics["test/count"], test_metrics["test_far/count"]) == (6, 9)


def test_fp16_clips_unscaled_gradients_for_a_fused_optimizer():
    update_norms = []
    for fused in (False, True):
        torch.manual_seed(0)
        optimizer_settings = {
            "optimizer": "torch.optim.SGD",
            "optimizer_args": {"fused": fused},
            "weight_decay": 0,
        }
        model = ViTClassifier(COLORS, {"size": 8}, lr=1, **optimizer_settings, **SMALL_VIT)
        initial_weights = nn.utils.parameters_to_vector(model.parameters())
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
        trainer = build_quiet_trainer(max_steps=1, plugins=[precision], gradient_clip_val=0.01)
        trainer.fit(model, build_loader())
        update = nn.utils.parameters_to_vector(model.parameters()) - initial_weights
        update_norms.append(update.norm().item())
    assert update_norms == pytest.approx([0.01, 0.01], rel=0.01)


def test_changing_max_time_does_not_report_a_recomputed_schedule(cli, tiny_run_args):
    cli("fit", *tiny_run_args, "--run_dir", "run")
    output = cli("fit", "--ckpt_path", "run", "--trainer.max_time", "00:01:00:00").out
    assert "trainer.max_time" in output
    assert "recomputed" not in output


def test_evaluation_and_prediction_disable_tf32(cli, finished_run, monkeypatch):
    tf32_settings = set()
    original_forward = ViTClassifier.forward

    def record_and_forward(*args):
        tf32_settings.add(torch.backends.cudnn.allow_tf32)
        return original_forward(*args)

    monkeypatch.setattr(ViTClassifier, "forward", record_and_forward)
    cli("test", "--ckpt_path", finished_run)
    lit_vision.load(finished_run)(generate_image(0, 0))
    assert tf32_settings == {False}
    assert torch.backends.cudnn.allow_tf32


class CustomMetricClassifier(ViTClassifier):
    def __init__(self, names: Training[str] = "score", **settings):
        super().__init__(**settings)
        self.names = names.split(",")

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        for name in self.names:
            self.log(name, 1.0, on_step=True)

    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        self.log("score", 2.0)


class MissingSuperClassifier(ViTClassifier):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["custom"] = 1


def test_colliding_metric_names_are_rejected(cli, tiny_run_args):
    fit_args = ["fit", "--model", f"{__name__}.CustomMetricClassifier", *tiny_run_args]
    cli(*fit_args, "--run_dir", "run")
    assert [(row["step"], row["score"]) for row in read_metrics("run")] == [(5, 1), (10, 1)]
    assert (read_summary("run")["val"]["score"], read_summary("run")["test"]["score"]) == (1, 2)
    assert "the same key" in cli(*fit_args, "--model.names", "auc,val_auc", status=2).err
    assert "val/loss is a built-in metric" in cli(*fit_args, "--model.names", "val/loss", status=2).err


def test_hook_without_super_call_is_rejected_before_training(cli, tiny_run_args):
    result = cli("fit", "--model", f"{__name__}.MissingSuperClassifier", *tiny_run_args, status=2)
    assert "MissingSuperClassifier.on_save_checkpoint must call super()" in result.err
    assert "Epoch" not in result.out


def test_subclass_initializes_from_a_parent_class_checkpoint(cli, finished_run):
    flags = ["--model", f"{__name__}.GainClassifier", "--model.lr", 1e-12, "--trainer.max_steps", 1]
    cli("fit", "--init_from", finished_run, *flags, "--run_dir", "run")
    parent_weights = read_checkpoint(finished_run, "best")["state_dict"]
    subclass_weights = read_checkpoint("run")["state_dict"]
    torch.testing.assert_close(subclass_weights, parent_weights | {"gain": torch.ones(3)})
