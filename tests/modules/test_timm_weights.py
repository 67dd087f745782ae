import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from lightning import Trainer
from safetensors.torch import save_file
from timm.models import save_for_hf

from lit_vision import ImageData, TimmClassifier
from lit_vision.support.errors import InputError
from tests.samples import generate_photo, read_checkpoint, read_summary

DATA_CONFIG = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "crop_mode": "border", "crop_pct": 0.8}


@pytest.fixture
def fit_args(tiny_data):
    return ["fit", "--model", "TimmClassifier", "--data.source", tiny_data, "--trainer.max_epochs", 1]


@pytest.fixture
def saved_net():
    """Save a two-block ViT with custom preprocessing to the directory `model`, and return it."""
    torch.manual_seed(0)
    net = timm.create_model("test_vit", img_size=32, depth=2, drop_path_rate=0.3)
    save_for_hf(net, "model", safe_serialization=True, data_config=DATA_CONFIG)
    return net


def test_weights_symlink_to_file_without_suffix_loads(cli, fit_args):
    state_dict = timm.create_model("test_resnet").state_dict()
    save_file(state_dict, "0123abcd")
    Path("model.safetensors").symlink_to("0123abcd")
    flags = ["--model.name", "test_resnet", "--model.weights", "model.safetensors", "--data.image_size", 32]
    cli(*fit_args, *flags, "--config", "linear_probe", "--run_dir", "run")
    assert torch.equal(
        read_checkpoint("run")["state_dict"]["net.conv1.0.weight"], state_dict["conv1.0.weight"]
    )


@pytest.mark.slow
def test_run_from_local_directory_restores_and_resumes_without_directory(cli, fit_args, saved_net):
    arguments = [*fit_args, "--model.name", "local-dir:model", "--config", "linear_probe", "--run_dir", "run"]
    cli(*arguments)
    assert "already finished" in cli(*arguments).out
    preprocess = read_summary("run")["preprocess"]
    assert (preprocess["size"], preprocess["resize"], preprocess["crop_fraction"]) == (32, "pad", 0.8)
    cli("fit", "--config", "run/config.yaml", "--run_dir", "repeated")
    assert read_summary("repeated")["preprocess"] == preprocess

    shutil.rmtree("model")
    net = TimmClassifier.restore("run").net
    assert torch.equal(net.blocks[1].attn.qkv.weight, saved_net.blocks[1].attn.qkv.weight)
    assert not any(getattr(module, "drop_prob", 0) for module in net.modules())
    cli("test", "--ckpt_path", "run")
    cli("fit", "--ckpt_path", "run", "--trainer.max_epochs", 1)
    assert read_summary("run")["steps"] == 1


def test_python_api_checkpoint_loads_without_local_directory(tiny_data, saved_net):
    data = ImageData(tiny_data)
    model = TimmClassifier.for_data(data, name="local-dir:model", probe=False)
    assert model.preprocess.mean == DATA_CONFIG["mean"]
    assert torch.equal(model.net.pos_embed, saved_net.pos_embed)
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    shutil.rmtree("model")
    torch.testing.assert_close(TimmClassifier.restore("model.ckpt").state_dict(), model.state_dict())
    loaded_model = TimmClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict())


def test_timm_export_round_trips_weights_head_and_preprocessing(cli, fit_args, tiny_data, saved_net):
    cli(*fit_args, "--model.name", "local-dir:model", "--run_dir", "run")
    cli("export", "--ckpt_path", "run", "--format", "timm", "--output", "exported")
    original = TimmClassifier.restore("run")
    reloaded = TimmClassifier.for_data(ImageData(tiny_data), name="local-dir:exported").eval()
    assert reloaded.preprocess == original.preprocess
    images = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(reloaded(images), original(images) / original.task.temperature)

    exported_net = timm.create_model("local-dir:exported")
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(exported_net), normalize=False
    )
    image = generate_photo(0, 0)
    np.testing.assert_array_equal(transform(image).permute(1, 2, 0), original.preprocess.resize_image(image))
    cli(*fit_args, "--model.name", "local-dir:exported", "--data.image_size", 48, "--run_dir", "resized")


@pytest.mark.parametrize(
    ("config_text", "settings", "message"),
    [
        (None, {"name": "local-dir:missing"}, "missing/config.json does not exist"),
        (None, {"name": "model"}, "--model.name local-dir:model"),
        (None, {"weights": "other.pth"}, "both select weights"),
        ("{", {}, "not a valid timm model config"),
        (json.dumps({"model_type": "vit"}), {}, "not a valid timm model config"),
        (json.dumps({"architecture": "test_vit", "input_size": [1, 32, 32]}), {}, "always RGB"),
    ],
)
def test_invalid_local_directory_is_rejected(saved_net, config_text, settings, message):
    if config_text:
        Path("model/config.json").write_text(config_text)
    with pytest.raises(InputError, match=message):
        TimmClassifier(["a", "b"], {"size": 32}, **{"name": "local-dir:model"} | settings)


def test_local_directory_without_weights_is_rejected(saved_net):
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match="contains no .safetensors"):
        TimmClassifier(["a", "b"], {"size": 32}, name="local-dir:model")
