import re
import shutil
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest
import timm
import torch
from lightning import Trainer
from safetensors.torch import save_file

from lit_vision import ImageData, TimmClassifier
from lit_vision.checkpoint.transfer import resize_position_embeddings, transfer_weights
from lit_vision.commands.main import main
from lit_vision.experiments import launcher
from lit_vision.modules import timm_nets
from lit_vision.support.errors import InputError
from tests.samples import have_same_weights, read_checkpoint, read_metrics, read_summary, write_classes

MODEL_NAME = "test_vit.r160_in1k"  # timm's smallest ViT: 160 px, patch 16, six blocks
SWIN_SETTINGS = {
    "name": "swin_tiny_patch4_window7_224",
    "timm_args": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]},
}


class HubWeights(NamedTuple):
    path: Path
    state_dict: dict[str, torch.Tensor]


@pytest.fixture
def hub_weights(hub):
    """Serve random weights for MODEL_NAME from the mock hub."""
    torch.manual_seed(5)
    path = hub / f"timm/{MODEL_NAME}/resolve/main/model.safetensors"
    path.parent.mkdir(parents=True)
    state_dict = timm.create_model(MODEL_NAME).state_dict()
    save_file(state_dict, path)
    return HubWeights(path, state_dict)


@pytest.fixture
def finetune_args(tiny_data, hub_weights):
    model_flags = ["--model", "TimmClassifier", "--model.name", "test_vit"]
    data_flags = ["--data.source", tiny_data, "--data.image_size", 32]
    return ["fit", *model_flags, *data_flags, "--trainer.max_epochs", 1]


def build_model(image_size=32, **settings):
    defaults = {"name": MODEL_NAME, "pretrained": False}
    return TimmClassifier(["a", "b"], {"size": image_size}, **defaults | settings)


def read_head_weight(run_directory):
    return read_checkpoint(run_directory)["state_dict"]["net.head.weight"]


def test_fit_runs_probe_first_and_checkpoint_restores_offline(cli, finetune_args, hub):
    assert MODEL_NAME in cli(*finetune_args, "--run_dir", "run").out
    assert f"name: {MODEL_NAME}" in Path("run/config.yaml").read_text()
    probe_row, epoch_row = read_metrics("run")
    assert (probe_row["step"], probe_row["val/acc"], epoch_row["step"]) == (0, 1, 1)
    preprocess = read_summary("run")["preprocess"]
    assert (preprocess["size"], preprocess["mean"], preprocess["crop_fraction"]) == (32, [0.5] * 3, 0.95)

    shutil.rmtree(hub / "timm")
    shutil.rmtree("cache/weights")
    assert f"loss {read_summary('run')['test']['loss']:.4f}" in cli("test", "--ckpt_path", "run").out
    restored = TimmClassifier.load_from_checkpoint("run/checkpoints/best.ckpt", weights_only=True)
    assert torch.equal(restored.head.bias, read_checkpoint("run", "best")["state_dict"]["net.head.bias"])


def test_probe_remains_best_checkpoint_when_training_degrades_accuracy(cli, finetune_args):
    cli(*finetune_args, "--model.lr", 1, "--run_dir", "run")
    assert (read_summary("run")["best_step"], read_summary("run")["test"]["acc"]) == (0, 1)


def test_linear_probe_config_changes_only_head(cli, finetune_args, hub_weights):
    cli(*finetune_args, "--config", "linear_probe", "--run_dir", "run")
    assert (read_summary("run")["steps"], read_summary("run")["test"]["acc"]) == (0, 1)
    assert torch.equal(
        read_checkpoint("run")["state_dict"]["net.norm.weight"], hub_weights.state_dict["norm.weight"]
    )
    message = cli(*finetune_args, "--config", "linear_probe", "--model.pretrained", False, status=2).err
    assert "needs a probe" in message


def test_plain_trainer_uses_pretrained_preprocessing_and_probe(tiny_data, hub_weights):
    data = ImageData(str(tiny_data), batch_size=54)
    model = TimmClassifier.for_data(data, name=MODEL_NAME, lr=1e-9)
    Trainer(max_steps=1, enable_progress_bar=False, logger=False).fit(model, data)
    assert data.dataset.preprocess.size == 160
    assert Trainer(logger=False).test(model, data, verbose=False)[0]["test/acc"] == 1


def test_missing_hub_weights_exit_2_and_suggest_local_file(cli, finetune_args, hub_weights):
    hub_weights.path.unlink()
    assert "--model.weights" in cli(*finetune_args, status=2).err


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_weights_file_loads_at_other_image_size_but_not_into_other_architecture(hub_weights, suffix):
    path = "file" + suffix
    if suffix == ".safetensors":
        shutil.copy(hub_weights.path, path)
    else:
        torch.save(hub_weights.state_dict, path)
    model = build_model(64, weights=path)
    assert torch.equal(
        model.net.blocks[0].attn.qkv.weight, hub_weights.state_dict["blocks.0.attn.qkv.weight"]
    )
    assert model.net.pos_embed.shape[1] == 17
    with pytest.raises(InputError, match="another network"):
        build_model(name="test_resnet", weights=path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("swin_tiny_patch4_windw7_224", "did you mean swin_tiny_patch4_window7_224"),
        ("resnet18.b1", "resnet18.a1_in1k"),
    ],
)
def test_misspelled_name_error_lists_suggestions(name, message):
    with pytest.raises(InputError, match=message):
        build_model(name=name)


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "pvt_v2_b0", "nest_tiny", "test_resnet"])
def test_zero_drop_path_overrides_timm_default(name):
    net = timm_nets.create_network(name, False, 224, 0.0)
    assert not any(getattr(module, "drop_prob", 0) for module in net.modules())


def test_image_size_must_be_multiple_of_patch_size():
    with pytest.raises(ValueError, match="use 32 or 48"):
        build_model(40)


def test_preprocessing_follows_model_name_and_deprecated_aliases():
    def get_preprocess(name):
        return TimmClassifier.get_pretrained_preprocess({"name": name})

    assert get_preprocess("vit_base_patch16_384").size == 384
    assert get_preprocess("vit_small_patch16_224").std == (0.5, 0.5, 0.5)
    assert get_preprocess("swin_base_patch4_window7_224_in22k").std == (0.229, 0.224, 0.225)


def test_layer_decay_sets_learning_rate_per_layer(tiny_data):
    data = ImageData(str(tiny_data), image_size=32)
    model = TimmClassifier.for_data(data, name=MODEL_NAME, pretrained=False, lr=1e-3, layer_decay=0.5)
    trainer = Trainer(max_steps=1, logger=False, enable_progress_bar=False)
    trainer.fit(model, data)
    learning_rates = {
        parameter: group["lr"]
        for group in trainer.optimizers[0].param_groups
        for parameter in group["params"]
    }
    net = model.net
    parameters = [net.head.weight, net.blocks[5].mlp.fc1.weight, net.blocks[4].norm1.bias, net.pos_embed]
    actual_rates = [learning_rates[parameter] for parameter in parameters]
    assert actual_rates == pytest.approx([1e-3, 5e-4, 2.5e-4, 1e-3 / 2**7])


def test_gradient_checkpointing_computes_gradients_after_frozen_blocks():
    model = build_model(train_blocks=2, grad_checkpointing=True)
    model.loss(torch.randint(256, (2, 3, 32, 32)), torch.tensor([0, 1])).backward()
    trained = {
        ".".join(name.split(".")[:2])
        for name, parameter in model.net.named_parameters()
        if parameter.grad is not None
    }
    assert trained == {"blocks.4", "blocks.5", "norm.weight", "norm.bias", "head.weight", "head.bias"}


def test_frozen_batch_norm_keeps_running_statistics():
    model = build_model(name="resnet18", small_stem=True, train_blocks=1).train()
    assert model.net.forward_features(torch.randn(2, 3, 32, 32)).shape[-1] == 4
    assert (model.net.bn1.num_batches_tracked, model.net.layer4[1].bn1.num_batches_tracked) == (0, 1)


@pytest.mark.parametrize("size", [32, 72, 256])
def test_swin_loads_weights_from_other_image_size(size):
    source = build_model(224, **SWIN_SETTINGS).net
    for name, table in source.named_parameters():
        if name.endswith("bias_table"):  # a ramp over the 13 x 13 offsets, from -1 to 1 along each row
            table.data = torch.linspace(-1, 1, 13).repeat(13)[:, None].expand_as(table).clone()
    torch.save(source.state_dict(), "weights.pth")
    from_file = build_model(size, weights="weights.pth", **SWIN_SETTINGS).eval()
    from_checkpoint = build_model(size, **SWIN_SETTINGS).eval()
    weights = {f"net.{name}": tensor for name, tensor in source.state_dict().items()}
    transfer_weights(resize_position_embeddings(weights, from_checkpoint, 224, size), from_checkpoint, {})
    for model in (from_file, from_checkpoint):
        attention = model.net.layers[1].blocks[0].attn
        table_size = 2 * min(7, size // 8) - 1
        table = attention.relative_position_bias_table[:, 0].view(table_size, table_size)
        assert (table.diff(dim=1) > 0).all()
        torch.testing.assert_close(table, -table.flip(0, 1), atol=1e-3, rtol=0)
        torch.testing.assert_close(table[0], table[-1], atol=1e-3, rtol=0)
        assert torch.equal(attention.qkv.weight, source.layers[1].blocks[0].attn.qkv.weight)
        assert model(torch.randint(256, (2, 3, size, size))).shape == (2, 2)


def test_timm_args_parse_as_numbers_after_switching_model_class(cli, tiny_run_args):
    flags = ["--model", "TimmClassifier", "--model.name", MODEL_NAME, "--model.pretrained", False]
    cli("fit", *tiny_run_args, *flags, "--model.timm_args.patch_size=4", "--run_dir", "run")
    settings = read_checkpoint("run")["hyper_parameters"]
    assert settings["timm_args"] == {"patch_size": 4}
    assert (settings["lr"], settings["weight_decay"]) == (1e-2, 0.05)


def test_init_from_probes_new_classes_without_download(cli, finetune_args, hub, tmp_path):
    cli(*finetune_args, "--run_dir", "first")
    shutil.rmtree(hub / "timm")
    shutil.rmtree("cache/weights")
    write_classes(tmp_path / "new", 10, names=["x", "y"])
    flags = ["--data.source", "new", "--data.image_size", 48, "--trainer.max_epochs", 0]
    cli("fit", "--init_from", "first", *flags, "--run_dir", "second")
    assert read_summary("second")["test"]["acc"] == 1
    assert read_checkpoint("second")["state_dict"]["net.pos_embed"].shape[1] == 10


@pytest.mark.slow
def test_gradient_checkpointing_halves_swin_peak_activation_memory():
    peak_bytes = []
    for checkpointing in (False, True):
        model = build_model(224, name=SWIN_SETTINGS["name"], grad_checkpointing=checkpointing)
        batch = torch.randint(256, (2, 3, 224, 224)), torch.tensor([0, 1])
        model.loss(*batch).backward()  # allocate the gradients before profiling
        with torch.profiler.profile(profile_memory=True) as profile:
            model.loss(*batch).backward()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak_bytes.append(max(accumulate(event.nbytes() for event in events)))
    assert peak_bytes[1] < peak_bytes[0] / 2


def test_collapse_after_probe_appears_in_console_report_and_sweep_table(cli, finetune_args, monkeypatch):
    monkeypatch.setattr(launcher, "_run_fit_subprocess", lambda cell, _: main(["fit", *cell.argv]))
    flags = [*finetune_args[1:], "--data.val_fraction", 0.4, "--data.batch_size", 12]
    output = cli("sweep", *flags, "--grid", "{model.lr: [3, 1e-6]}", "--output", "out").out
    assert "training collapsed: validation accuracy fell from 100.0%" in output
    assert "Training collapsed" in Path("out/model.lr=3/seed0/report.html").read_text()
    low_lr_row, high_lr_row = Path("out/results.csv").read_text().splitlines()[1:]
    assert "collapsed" not in low_lr_row
    assert "collapsed" in high_lr_row
    assert "the probe stayed best" in high_lr_row
    assert "training collapsed to" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "levit_128s", "caformer_s18", "resnetv2_18", "repvit_m0_9"]
)
def test_probe_supports_nonstandard_heads(tiny_data, name):
    data = ImageData(str(tiny_data), image_size=64)
    model = TimmClassifier.for_data(data, name=name, pretrained=False, probe_images=24)
    model.probe.schedule()
    (metrics,) = Trainer(logger=False, enable_progress_bar=False).validate(model, data, verbose=False)
    assert metrics["val/acc"] == 1


@pytest.mark.parametrize("name", ["maxvit_pico_rw_256", "pvt_v2_b0", "efficientformerv2_s0", "mvitv2_tiny"])
def test_train_blocks_counts_blocks_when_timm_groups_by_stage(name):
    net = build_model(224, name=name, train_blocks=3).net
    trained_names = [key for key, parameter in net.named_parameters() if parameter.requires_grad]
    matches = [re.match(r"stages.\d.blocks.\d+", key) for key in trained_names]
    assert len({match[0] for match in matches if match}) == 3


def test_default_image_size_need_not_be_multiple_of_patch_size():
    timm_args = {"depth": 1, "embed_dim": 16, "num_heads": 2}
    model = build_model(384, name="vit_so400m_patch14_siglip_384", timm_args=timm_args)
    assert model.net.patch_embed.grid_size == (27, 27)


@pytest.mark.parametrize("image_size", [32, 160])
def test_single_channel_model_is_rejected_because_input_is_rgb(image_size):
    with pytest.raises(InputError, match="in_chans is 1, but the input is always RGB"):
        build_model(image_size, name="test_resnet", timm_args={"in_chans": 1})


def test_training_starts_from_regularized_head_also_when_probe_run_is_extended(cli, finetune_args):
    finetune_args = [*finetune_args, "--model.lr", 1e-9, "--model.min_lr", 0]
    cli(*finetune_args, "--run_dir", "uninterrupted")
    cli(*finetune_args, "--config", "linear_probe", "--run_dir", "extended")
    probe_weight = read_head_weight("extended")
    cli(*finetune_args, "--run_dir", "extended")
    assert have_same_weights("uninterrupted", "extended")
    assert read_head_weight("uninterrupted").norm() < 0.9 * probe_weight.norm()
    cli(*finetune_args, "--model.head_scale", 0.5, "--run_dir", "scaled")
    torch.testing.assert_close(2 * read_head_weight("scaled"), read_head_weight("uninterrupted"))
