import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from lit_vision import ImageData, TimmClassifier
from lit_vision.callbacks.lora import find_lora_layers
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import have_same_weights, read_checkpoint, read_summary
from tests.trainers import build_quiet_trainer

SMALL_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}


@pytest.fixture
def initial_weights():
    torch.manual_seed(0)
    state_dict = timm.create_model("test_vit", img_size=32).state_dict()
    save_file(state_dict, "initial.safetensors")
    return state_dict


@pytest.fixture
def fit_args(tiny_data, initial_weights):
    return [
        *("fit", "--model", "TimmClassifier", "--model.name", "test_vit"),
        *("--model.weights", "initial.safetensors", "--model.lora_rank", 2),
        *("--data.source", tiny_data, "--data.image_size", 32, "--data.batch_size", 12),
        *("--trainer.max_epochs", 1),
    ]


def test_checkpoints_and_exports_hold_merged_weights_with_a_low_rank_update(cli, fit_args, initial_weights):
    cli(*fit_args, "--model.probe", False, "--model.train_blocks", 4, "--run_dir", "run")
    best_checkpoint = read_checkpoint("run", "best")
    best_weights = best_checkpoint["state_dict"]
    last_weights = read_checkpoint("run")["state_dict"]
    assert "lora" not in best_checkpoint
    assert best_weights.keys() == last_weights.keys() == {f"net.{name}" for name in initial_weights}
    updates = {
        name: best_weights[f"net.{name}"] - weight
        for name, weight in initial_weights.items()
        if "blocks" in name
    }
    ranks = {
        name: int(torch.linalg.matrix_rank(update, atol=1e-6))
        for name, update in updates.items()
        if update.any()
    }
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    assert ranks == {f"blocks.{block}.{layer}.weight": 2 for block in (2, 3, 4, 5) for layer in layers}

    assert f"loss {read_summary('run')['val']['loss']:.4f}" in cli("validate", "--ckpt_path", "run").out
    cli("export", "--ckpt_path", "run", "--format", "timm", "--output", "exported")
    exported_net = timm.create_model("local-dir:exported", pretrained=True)
    assert torch.equal(exported_net.blocks[5].mlp.fc1.weight, best_weights["net.blocks.5.mlp.fc1.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--ema", 0.9, "--config", "low_memory", "--cpu_bf16", True]])
def test_interrupted_run_resumes_exactly(cli, fit_args, monkeypatch, flags):
    fit_args = [*fit_args, *flags, *FAULT_INJECTOR_ARGS]
    cli(*fit_args, "--run_dir", "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT_INJECTION", json.dumps({"step": 2, "signals": ["SIGTERM"]}))
        cli(*fit_args, "--run_dir", "resumed", status=143)
    cli(*fit_args, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert read_summary("uninterrupted")["test"] == read_summary("resumed")["test"]


@pytest.mark.slow
def test_two_ranks_match_one_rank(fit_args):
    for devices in (1, 2):
        run_process(*fit_args, "--model.probe", False, "--trainer.devices", devices, "--run_dir", devices)
    torch.testing.assert_close(
        read_checkpoint("1")["state_dict"], read_checkpoint("2")["state_dict"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "size", "timm_args"),
    [("swinv2_tiny_window8_256", 64, SMALL_SWIN), ("eva02_tiny_patch14_224", 28, {"depth": 1})],
)
def test_layers_whose_weight_is_read_directly_get_gradients_and_merge_to_equal_logits(name, size, timm_args):
    model = TimmClassifier(["a", "b"], {"size": size}, name, False, timm_args=timm_args, lora_rank=2).eval()
    trainer = build_quiet_trainer()
    model.lora.setup(trainer, model, "fit")
    layers = find_lora_layers(model).values()
    assert layers
    images = torch.randint(256, (2, 3, size, size))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    logits = model(images)
    logits.sum().backward()
    assert all(layer.lora_B.grad is not None for layer in layers)
    model.lora.teardown(trainer, model, "fit")
    assert not find_lora_layers(model)
    torch.testing.assert_close(model(images), logits, atol=1e-4, rtol=1e-4)


def test_plain_trainer_merges_adapters_after_each_fit(tiny_data):
    data = ImageData(tiny_data, image_size=32)
    model = TimmClassifier.for_data(data, name="test_vit", pretrained=False, lora_rank=2, layer_decay=1)
    for _ in range(2):
        previous_weight = model.net.blocks[0].attn.qkv.weight.clone()
        build_quiet_trainer(max_steps=1).fit(model, data)
        assert not find_lora_layers(model)
        assert not torch.equal(model.net.blocks[0].attn.qkv.weight, previous_weight)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--model.name", "test_resnet", "--model.weights", "null", "--model.pretrained", False],
            "transformers",
        ),
        (["--model.train_blocks", 0], "no linear layer in its trained blocks"),
        (["--model.lora_rank", 0], "lora_rank"),
        (["--model.muon_lr", 0.01], "muon_lr null"),
    ],
)
def test_unsupported_settings_are_rejected(cli, fit_args, flags, message):
    assert message in cli(*fit_args, *flags, status=2).err
    assert not list(Path().glob("runs/*/*"))
