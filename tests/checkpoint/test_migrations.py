"""Each `format_N*/run` is a run directory that was written in that format and interrupted.

`expected.json` holds the results of the code that wrote it. All runs use `format_1/data`. Never regenerate a
fixture: the current code cannot write an earlier format.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from lit_vision import Classifier, TimmClassifier, ViTClassifier
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.checkpoint.migrations import FORMAT
from lit_vision.support.errors import InputError
from tests.samples import read_checkpoint, read_metrics, read_summary, write_image

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
FORMAT_2_LORA = Path(__file__).with_name("format_2_lora")
FORMAT_3 = Path(__file__).with_name("format_3")
DATA_DIRECTORY = FORMAT_1 / "data"


def read_expected_results(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_bytes())


def compute_logits(model):
    return model(torch.arange(192).view(1, 3, 8, 8))[0].tolist()


def resume_fixture(cli, fixture_directory):
    """Copy the fixture's run directory to `run`, and train it to completion."""
    shutil.copytree(fixture_directory / "run", "run")
    cli("fit", "--ckpt_path", "run", "--data.source", DATA_DIRECTORY)


def test_format_1_restores_with_unchanged_logits():
    model = ViTClassifier.restore(FORMAT_1 / "run")
    assert model.classes == ["blue", "green", "red"]
    assert compute_logits(model) == pytest.approx(read_expected_results(FORMAT_1)["logits"], abs=1e-5)
    with pytest.raises(InputError, match="holds a ViTClassifier"):
        TimmClassifier.restore(FORMAT_1 / "run")


def test_format_1_resumes_to_the_uninterrupted_result(cli):
    resume_fixture(cli, FORMAT_1)
    assert [row["step"] for row in read_metrics("run")] == [3, 6]
    expected_loss = read_expected_results(FORMAT_1)["test_loss"]
    assert read_summary("run")["test"]["loss"] == pytest.approx(expected_loss, abs=1e-3)


def test_format_1_class_path_of_a_plain_trainer_checkpoint_is_migrated(cli):
    checkpoint = read_checkpoint(FORMAT_1 / "run")
    model_config = checkpoint["lit_vision"]["config"]["model"]
    model_config["class_path"] = "lit_vision.modules.vit.ViTClassifier"
    checkpoint["lit_vision"]["config"] = {"model": model_config}
    torch.save(checkpoint, "plain.ckpt")
    assert Checkpoint.read(Path("plain.ckpt")).config["model"]["class_path"] == "lit_vision.ViTClassifier"
    assert "(3 images)" in cli("test", "--ckpt_path", "plain.ckpt", "--data.source", DATA_DIRECTORY).out


@pytest.mark.parametrize("fixture_directory", [FORMAT_2, FORMAT_3], ids=lambda path: path.name)
def test_run_restores_resumes_and_matches_reencoded_images(cli, fixture_directory):
    expected = read_expected_results(fixture_directory)
    model = ViTClassifier.restore(fixture_directory / "run")
    assert compute_logits(model) == pytest.approx(expected["logits"], abs=1e-5)
    resume_fixture(cli, fixture_directory)
    assert read_summary("run")["test"]["loss"] == pytest.approx(expected["test_loss"], abs=1e-4)
    for path in DATA_DIRECTORY.glob("*/*.bmp"):
        write_image(Path("reencoded", path.parent.name, f"{path.stem}.png"), Image.open(path))
    assert (
        "(3 images)"
        in cli("test", "--ckpt_path", fixture_directory / "run", "--data.source", "reencoded").out
    )


def test_format_2_lora_with_ema_and_hard_example_mining_resumes_to_the_uninterrupted_result(cli):
    """The run was interrupted in its third epoch, after step 5 of 10, with sample losses pending."""
    expected = read_expected_results(FORMAT_2_LORA)
    resume_fixture(cli, FORMAT_2_LORA)
    checkpoint = read_checkpoint("run")
    assert checkpoint["lit_vision"]["format"] == FORMAT
    assert [row["step"] for row in read_metrics("run")] == [2, 4, 6, 8, 10]
    sample_losses = checkpoint["callbacks"]["HardExampleMining"]["losses"]
    assert sample_losses.tolist() == pytest.approx(expected["sample_losses"], abs=1e-4)
    final_model = Classifier.restore("run/checkpoints/last.ckpt")
    assert compute_logits(final_model) == pytest.approx(expected["logits"], abs=1e-4)
    assert read_summary("run")["test"]["loss"] == pytest.approx(expected["test_loss"], abs=1e-4)


def test_newer_format_is_rejected(cli, finished_run):
    checkpoint = read_checkpoint(finished_run)
    checkpoint["lit_vision"]["format"] = 99
    torch.save(checkpoint, "newer.ckpt")
    assert "newer lit_vision" in cli("test", "--ckpt_path", "newer.ckpt", status=2).err
