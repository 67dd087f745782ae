import pytest
import torch

from lit_vision import Classifier
from tests.samples import have_same_weights, read_checkpoint, read_summary


@pytest.mark.slow
def test_ema_warms_up_and_is_evaluated_and_saved_without_affecting_training(cli, tiny_run_args, monkeypatch):
    bias_history = []
    monkeypatch.setattr(
        Classifier, "on_train_batch_start", lambda model, *_: bias_history.append(model.head.bias.clone())
    )
    cli("fit", *tiny_run_args, "--run_dir", "baseline")
    final_weights = read_checkpoint("baseline")["state_dict"]
    expected_average = bias_history[0]
    for step, bias in enumerate([*bias_history[1:], final_weights["net.head.bias"]], 1):
        expected_average = bias.lerp(expected_average, min(0.4, step / (step + 9)))

    cli("fit", *tiny_run_args, "--ema", 0.4, "--monitor", "val/loss", "--run_dir", "ema")
    torch.testing.assert_close(read_checkpoint("ema")["trained_weights"], final_weights, rtol=0, atol=0)
    for name in ("last", "best"):
        saved_bias = read_checkpoint("ema", name)["state_dict"]["net.head.bias"]
        torch.testing.assert_close(saved_bias, expected_average)
    assert f"loss {read_summary('ema')['val']['loss']:.4f}" in cli("validate", "--ckpt_path", "ema").out


@pytest.mark.slow
@pytest.mark.parametrize("use_compile", [False, True])
@pytest.mark.parametrize("model_name", ["ViT", "test_resnet"])
def test_training_options_combine_and_the_checkpoint_loads_without_them(
    cli, tiny_run_args, model_name, use_compile
):
    flags = [
        *("--trainer.precision", "bf16-mixed", "--micro_batches", 2, "--trainer.gradient_clip_val", 1),
        *("--ema", 0.9, "--model.grad_checkpointing", True, "--model.compile", use_compile),
    ]
    timm_flags = [
        *("--model", "TimmClassifier", "--model.name", model_name, "--model.pretrained", False),
        *("--data.image_size", 64),
    ]
    model_flags = [] if model_name == "ViT" else timm_flags
    cli("fit", *tiny_run_args, *model_flags, *flags, "--trainer.max_epochs", 8, "--run_dir", "run")
    overrides = ["--model.compile", False, "--model.grad_checkpointing", False]
    assert "accuracy 100.00%" in cli("test", "--ckpt_path", "run/checkpoints/last.ckpt", *overrides).out


@pytest.mark.slow
def test_gradient_clipping_changes_weights_only_when_the_norm_exceeds_the_limit(cli, tiny_run_args):
    for name, max_norm in [("unclipped", 0), ("high_limit", 1e9), ("low_limit", 1e-3)]:
        cli("fit", *tiny_run_args, "--trainer.gradient_clip_val", max_norm, "--run_dir", name)
    assert have_same_weights("unclipped", "high_limit")
    assert not have_same_weights("unclipped", "low_limit")
