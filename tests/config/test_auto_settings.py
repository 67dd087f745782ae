import json
from pathlib import Path

import pytest
import timm
import torch
import yaml
from timm.models import save_for_hf

from lit_vision import ImageData, TimmClassifier
from lit_vision.config import auto_settings
from lit_vision.config.auto_settings import compute_epoch_count
from lit_vision.config.loading import parse_config
from lit_vision.modules import backbone_selection
from lit_vision.modules.backbone_selection import DEFAULT_CANDIDATES, round_image_size
from tests.processes import run_process, start_process, wait_for_process
from tests.samples import have_same_weights, read_summary
from tests.training.test_distributed import build_srun_environments

UNCACHED_NAME = "test_convnext.r160_in1k"


@pytest.fixture(scope="module")
def candidates(tmp_path_factory):
    """Save a ResNet whose features are constant, and a ViT whose random features show the color."""
    directory = tmp_path_factory.mktemp("candidates")
    torch.manual_seed(0)
    constant_net = timm.create_model("test_resnet")
    torch.nn.init.zeros_(constant_net.conv1[0].weight)
    save_for_hf(constant_net, directory / "constant", safe_serialization=True)
    vit = timm.create_model("test_vit", img_size=32, depth=1, global_pool="avg")
    save_for_hf(vit, directory / "vit", safe_serialization=True, data_config={"input_size": (3, 32, 32)})
    return [f"local-dir:{directory / name}" for name in ("constant", "vit")]


@pytest.fixture(scope="module")
def auto_args(candidates, tiny_data):
    return [
        *("--config", "finetune", "--model.candidates", json.dumps([UNCACHED_NAME, *candidates])),
        *("--data.source", tiny_data, "--data.image_size", 40, "--data.batch_size", 18),
    ]


@pytest.fixture
def selection_calls(monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return backbone_selection.select_backbone(*arguments)

    monkeypatch.setattr(auto_settings, "select_backbone", record_call)
    return calls


def read_config(run_directory):
    return yaml.safe_load(Path(run_directory, "config.yaml").read_bytes())


@pytest.mark.parametrize(
    ("error_rate", "expected"), [(0, 2), (0.16, 2), (0.17, 3), (0.45, 4), (0.9, 5), (None, 5)]
)
def test_epoch_count_grows_with_the_error_rate(error_rate, expected):
    assert compute_epoch_count((2, 5), error_rate) == expected


@pytest.mark.slow
def test_image_size_is_rounded_up_to_the_stride_of_each_default_candidate():
    sizes = [round_image_size(196, {"name": name}) for name in DEFAULT_CANDIDATES]
    assert sizes == [196, 208, 224, 224]


@pytest.mark.slow
def test_fit_selects_the_best_available_backbone_and_stores_it(cli, auto_args, candidates):
    output = cli("fit", *auto_args, "--run_dir", "run").out
    config = read_config("run")
    assert config["model"]["init_args"]["name"].startswith("test_vit")
    assert (config["data"]["image_size"], config["trainer"]["max_epochs"]) == (48, 2)
    selection = read_summary("run")["selection"]
    constant_loss, vit_loss = (selection["scores"][name][-1]["loss"] for name in candidates)
    assert vit_loss < constant_loss == pytest.approx(1.1, abs=0.02)  # ln(3), for three equally likely classes
    for text in (output, Path("run/report.html").read_text()):
        assert f"{vit_loss:.3f}" in text
        assert f"{constant_loss:.3f}" in text
    assert f"chose among 2 available candidates, without {UNCACHED_NAME}: could not download" in output
    assert "2 epochs, for a probe's error rate" in output


@pytest.mark.slow
def test_resume_repeat_and_init_from_do_not_select_again(cli, run_until_sigterm, auto_args, selection_calls):
    fit_args = ["fit", *auto_args, "--trainer.callbacks+=tests.processes.FaultInjector"]
    run_until_sigterm(*fit_args, "--run_dir", "resumed", step=3)
    cli(*fit_args, "--run_dir", "resumed")
    assert "already finished" in cli(*fit_args, "--run_dir", "resumed").out
    assert read_summary("resumed")["selection"]["scores"]
    cli("fit", "--config", "resumed/config.yaml", "--run_dir", "repeated")
    assert have_same_weights("resumed", "repeated")
    cli("test", *auto_args, "--ckpt_path", "resumed")
    cli("fit", *auto_args, "--init_from", "resumed", "--trainer.max_epochs", 1, "--run_dir", "child")
    assert len(selection_calls) == 1


@pytest.mark.slow
def test_sweep_selects_once_for_all_runs_and_invocations(cli, auto_args, selection_calls):
    sweep_args = [
        "sweep",
        *auto_args,
        "--grid",
        "{model.lr: [1e-4, 1e-3]}",
        "--seeds",
        "[0, 1]",
        "--output",
        "sweep",
    ]
    assert "lowest cross-validated loss" in cli(*sweep_args, "--index", 0).out
    assert "1 of 4 runs are finished" in cli(*sweep_args, "--index", 0).out
    assert len(selection_calls) == 1
    (run_directory,) = Path("sweep").glob("*/seed0")
    assert read_config(run_directory)["model"]["init_args"]["name"].startswith("test_vit")
    assert read_summary(run_directory)["selection"] is None  # the subprocess ran no probes of its own


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["lightning", "srun"])
def test_two_ranks_share_one_selection(auto_args, launcher):
    arguments = ["fit", *auto_args, "--run_dir", "run"]
    if launcher == "lightning":
        outputs = [run_process(*arguments, "--trainer.devices", 2)]
    else:
        ranks = [start_process(*arguments, environment=variables) for variables in build_srun_environments()]
        outputs = [wait_for_process(rank) for rank in ranks]
    assert "2 devices" in outputs[0]
    summary = read_summary("run")
    assert summary["selection"]["name"].endswith("vit")
    assert summary["steps"] == 2 * 3  # two epochs of 54 images in batches of 18


def test_invalid_setting_is_rejected_before_the_probes(cli, auto_args, selection_calls):
    assert "top-5 needs six classes" in cli("fit", *auto_args, "--monitor", "val/top5_acc", status=2).err
    assert "1 <= MIN <= MAX" in cli("fit", *auto_args, "--auto_epochs", "[3, 2]", status=2).err
    assert not selection_calls


def test_random_weights_get_the_first_candidate_and_the_most_epochs(auto_args):
    config = parse_config("fit", [str(argument) for argument in [*auto_args, "--model.pretrained", False]])
    settings = auto_settings.apply_selection(config, auto_settings.run_selection(config)).settings
    assert (settings["model"]["init_args"]["name"], settings["trainer"]["max_epochs"]) == (UNCACHED_NAME, 5)


def test_fit_fails_if_no_candidate_is_available(cli, auto_args):
    error = cli("fit", *auto_args, "--model.candidates", f"[{UNCACHED_NAME}]", status=2).err
    assert f"could not download the weights of {UNCACHED_NAME}" in error
    assert "HF_HUB_OFFLINE is set" in error


def test_for_data_selects_from_training_images_only(candidates, tiny_data, monkeypatch):
    data = ImageData(tiny_data, image_size=32)
    opened_indices = set()
    open_sample = data.index.open
    monkeypatch.setattr(data.index, "open", lambda index: opened_indices.add(index) or open_sample(index))
    model = TimmClassifier.for_data(data, name="auto", candidates=candidates)
    assert model.hparams["name"].startswith("test_vit")
    assert opened_indices == set(data.splits["train"])
