import json

import pytest
import torch

from lit_vision import TimmClassifier
from lit_vision.modules import timm_lora
from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import have_same_weights, read_checkpoint


@pytest.fixture
def lora_args(tiny_data):
    model_flags = ["--model", "TimmClassifier", "--model.name", "test_vit", "--model.pretrained", False]
    data_flags = ["--data.source", tiny_data, "--data.image_size", 32, "--data.batch_size", 12]
    return ["fit", *model_flags, "--model.lora_rank", 2, *data_flags, "--trainer.max_epochs", 1]


def test_lora_trains_final_norm_and_header_counts_optimizer_parameters(cli, lora_args):
    output = cli(*lora_args, "--run_dir", "run").out
    checkpoint = read_checkpoint("run")
    assert (checkpoint["state_dict"]["net.norm.weight"] != 1).all()
    assert (checkpoint["state_dict"]["net.blocks.5.norm2.weight"] == 1).all()

    optimizer_state = checkpoint["optimizer_states"][0]["state"]
    trained_count = sum(state["exp_avg"].numel() for state in optimizer_state.values())
    adapter_count = 6 * 2 * ((64 + 192) + (64 + 64) + (64 + 192) + (192 + 64))  # blocks x rank x layers
    assert trained_count == adapter_count + 2 * 64 + 3 * (64 + 1)
    total_count = adapter_count + sum(tensor.numel() for tensor in checkpoint["state_dict"].values())
    frozen_count = total_count - trained_count
    assert (
        f"{total_count:,} parameters, {frozen_count:,} of them frozen and {trained_count:,} trained" in output
    )


@pytest.mark.parametrize(
    ("name", "timm_args", "expected_modules"),
    [
        ("deit_tiny_distilled_patch16_224", {}, {"norm", "head", "head_dist"}),
        ("vit_small_patch14_reg4_dinov2", {}, {"norm", "head"}),
        ("test_vit", {"pre_norm": True}, {"norm", "head"}),
        ("test_vit", {"global_pool": "avg"}, {"fc_norm", "head"}),
        ("swin_tiny_patch4_window7_224", {}, {"norm", "head.fc"}),
        ("test_convnext", {"head_norm_first": True}, {"norm_pre", "head.fc"}),
        ("pvt_v2_b0", {}, {"stages.3.norm", "head"}),
        ("coat_lite_tiny", {}, {"norm4", "head"}),
        ("crossvit_tiny_240", {}, {"norm.0", "norm.1", "head.0", "head.1"}),
        ("mobilevit_xxs", {}, {"final_conv.bn", "head.fc"}),
    ],
)
def test_lora_unfreezes_only_head_and_final_norm(name, timm_args, expected_modules):
    preprocess = TimmClassifier.get_pretrained_preprocess({"name": name})
    with torch.device("meta"):
        model = TimmClassifier(["a", "b"], preprocess, name, False, timm_args=timm_args, lora_rank=2)
    trained_names = [key for key, parameter in model.net.named_parameters() if parameter.requires_grad]
    assert {key.rpartition(".")[0] for key in trained_names} == expected_modules


def test_checkpoint_without_lora_trains_norm_resumes_with_frozen_norm(cli, lora_args, monkeypatch):
    arguments = [*lora_args, *FAULT_INJECTOR_ARGS]
    with monkeypatch.context() as patch:  # reproduce the runs of versions that froze the final norm
        patch.setattr(timm_lora, "find_final_norm_parameters", lambda _: set())
        cli(*arguments, "--run_dir", "uninterrupted")
        patch.setenv("FAULT_INJECTION", json.dumps({"step": 2, "signals": ["SIGTERM"]}))
        cli(*arguments, "--run_dir", "resumed", status=143)
    checkpoint = read_checkpoint("resumed")
    del checkpoint["lit_vision"]["lora_trains_norm"]
    checkpoint["lit_vision"]["format"] = 2
    torch.save(checkpoint, "resumed/checkpoints/last.ckpt")

    cli(*arguments, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert read_checkpoint("resumed")["lit_vision"]["lora_trains_norm"] is False
