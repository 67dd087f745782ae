import io
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from scipy.spatial.distance import cdist

import lit_vision
from lit_vision.callbacks import feature_summary
from lit_vision.callbacks.feature_summary import interleave_classes
from lit_vision.commands.main import main
from lit_vision.metrics.ood import OODDetector, fit_feature_summary
from lit_vision.support.errors import InputError
from tests.inference.test_predict import read_csv_rows
from tests.samples import (
    TINY_RUN_ARGS,
    generate_image,
    read_checkpoint,
    read_summary,
    write_classes,
    write_image,
)


def generate_ood_image(seed):
    """Generate gray noise, in which no channel is brighter than the others."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8), dtype=np.uint8))


def read_feature_summary(run_directory):
    return read_checkpoint(run_directory, "best")["lit_vision"]["feature_summary"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ood")
    for seed, (split, count) in enumerate([("train", 20), ("val", 40), ("test", 30)]):
        write_classes(directory / split, count, seed, size=(8, 8))
    return directory


@pytest.fixture(scope="module")
def run_args(data_directory):
    return ["fit", *TINY_RUN_ARGS, "--data.source", str(data_directory), "--data.num_workers", "0"]


@pytest.fixture(scope="module")
def run_directory(run_args, tmp_path_factory):
    """Return a run whose best weights, by the highest loss, are not its last."""
    directory = tmp_path_factory.mktemp("run")
    flags = ["--monitor", "val/loss", "--monitor_mode", "max", "--ema", "0.5", "--run_dir", str(directory)]
    assert main([*run_args, *flags]) == 0
    assert read_summary(directory)["best_step"] < read_summary(directory)["steps"]
    return directory


def test_predict_rejects_only_out_of_distribution_images(cli, run_directory, data_directory):
    shutil.copytree(data_directory / "test", "photos/real")
    for seed in range(20):
        write_image(Path(f"photos/ood/{seed}.png"), generate_ood_image(seed))
    Path("photos/unreadable.png").write_bytes(b"nonsense")
    arguments = ["predict", "--ckpt_path", run_directory, "--input", "photos", "--top_k", 1]
    stdout = cli(*arguments, "--reject_ood", "true", status=2).out
    *rows, unreadable_row = read_csv_rows()
    assert list(rows[0]) == ["path", "label", "confidence", "ood_score", "status", "error"]
    assert (unreadable_row["ood_score"], unreadable_row["status"]) == ("", "")
    is_rejected = [row["status"] == "out_of_distribution" for row in rows]
    assert is_rejected == [float(row["ood_score"]) > 0 for row in rows]
    assert all(is_rejected[:20])
    assert np.mean(is_rejected[20:]) < 0.1
    assert f"{sum(is_rejected)} of 111, as out of distribution" in stdout

    cli(*arguments, status=2)
    assert [row["confidence"] for row in read_csv_rows()[:-1]] == [row["confidence"] for row in rows]
    predictor = lit_vision.load(run_directory)
    assert [result.is_ood for result in predictor.predict("photos", reject_ood=True)] == [*is_rejected, None]
    assert predictor.predict(generate_image(0, 0))[0].ood_score is None


def test_summary_describes_the_best_weights(run_directory, data_directory):
    predictor = lit_vision.load(run_directory)
    references = read_feature_summary(run_directory)["references"]
    distances = cdist(predictor.embed(data_directory / "train"), references, "cosine")
    assert distances.shape == (60, 60)
    assert distances.min(axis=0).max() < 1e-4
    results = predictor.predict(data_directory / "val", reject_ood=True)
    # P(Binomial(120, 0.05) <= 3) is 0.14 and P(<= 4) is 0.28, so the fourth highest score is the threshold.
    assert sum(result.is_ood for result in results) == 3


def test_summary_is_the_same_without_the_recorded_validation_features(cli, run_directory):
    """After a resume, and under DDP, the features of the best validation are recomputed."""
    shutil.copytree(run_directory, "run")
    Path("run/summary.json").unlink()
    content = read_checkpoint("run", "best")
    expected = content["lit_vision"].pop("feature_summary")
    torch.save(content, "run/checkpoints/best.ckpt")
    cli("fit", "--ckpt_path", "run")
    torch.testing.assert_close(read_feature_summary("run"), expected)


@pytest.mark.slow
def test_onnx_export_gives_the_score_as_a_second_output(cli, run_directory, data_directory):
    paths = sorted(data_directory.glob("val/*/*.png"))
    batches = [np.array(Image.open(path)).transpose(2, 0, 1)[None] for path in paths]

    def compute_scores(*flags):
        cli("export", "--ckpt_path", run_directory, "--output", "model.onnx", "--ood_score", *flags)
        session = onnxruntime.InferenceSession("model.onnx")
        assert [output.name for output in session.get_outputs()] == ["logits", "ood_score"]
        return np.concatenate([session.run(None, {"pixels": batch})[1] for batch in batches])

    results = lit_vision.load(run_directory).predict(paths, reject_ood=True)
    np.testing.assert_allclose(compute_scores(), [result.ood_score for result in results], atol=1e-3)
    assert (compute_scores("--int8", "--max_drop", 100) > 0).sum() == 3


@pytest.mark.slow
def test_linear_probe_needs_no_further_forward_pass(cli, data_directory, monkeypatch):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", img_size=16).state_dict(), "weights.pth")
    monkeypatch.delattr(feature_summary, "compute_logits_and_features")
    flags = ["--model", "TimmClassifier", "--model.name", "test_vit", "--model.weights", "weights.pth"]
    flags += ["--data.source", data_directory, "--data.image_size", 16, "--data.num_workers", 0]
    cli("fit", *flags, "--trainer.max_epochs", 0, "--run_dir", "run")
    features = lit_vision.load("run").embed(data_directory / "train")
    assert cdist(features, read_feature_summary("run")["references"], "cosine").min(axis=1).max() < 1e-4


def test_threshold_passes_the_stated_fraction_of_new_samples():
    generator = torch.Generator().manual_seed(0)
    pass_rates = []
    for _ in range(30):
        features = torch.randn(3400, 8, generator=generator)
        logits = features[:, :3]
        summary = fit_feature_summary(features[:100], logits[100:400], features[100:400], use_logits=True)
        pass_rates.append(float((OODDetector(**summary)(logits[400:], features[400:]) <= 0).float().mean()))
    assert 0.95 < np.mean(pass_rates) < 0.97


@pytest.mark.parametrize("feature_count", [768, 4096])
def test_summary_is_under_two_megabytes(feature_count):
    features = torch.randn(3000, feature_count, generator=torch.Generator().manual_seed(0))
    buffer = io.BytesIO()
    torch.save(fit_feature_summary(features, features[:20, :5], features[:20], use_logits=True), buffer)
    assert 1e6 < buffer.tell() < 2e6


def test_references_alternate_between_classes():
    labels = np.repeat([0, 1, 2], [100, 5, 30])
    order = interleave_classes(labels)
    assert sorted(order) == list(range(135))
    assert np.bincount(labels[order[:25]]).tolist() == [10, 5, 10]


def test_checkpoint_without_a_summary_is_rejected(cli, run_directory, data_directory):
    checkpoint = run_directory / "checkpoints/last.ckpt"
    flags = ["--ckpt_path", checkpoint, "--input", data_directory, "--reject_ood", "true"]
    assert f"{checkpoint} has no feature summary" in cli("predict", *flags, status=2).err
    assert not Path("predictions.csv").exists()
    flags = ["--ckpt_path", checkpoint, "--output", "model.onnx", "--ood_score", "true"]
    assert "has no feature summary" in cli("export", *flags, status=2).err
    with pytest.raises(InputError, match="no feature summary"):
        lit_vision.load(checkpoint).predict(generate_image(0, 0), reject_ood=True)


def test_failure_leaves_a_finished_run(cli, run_args, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("injected")

    monkeypatch.setattr(feature_summary, "pool_features", raise_memory_error)
    monkeypatch.setattr(feature_summary, "compute_logits_and_features", raise_memory_error)
    result = cli(*run_args, "--trainer.max_epochs", 1, "--run_dir", "run")
    assert "no feature summary, so --reject_ood is unavailable (MemoryError" in result.out + result.err
    assert read_summary("run")["test"]["count"] == 90
    assert Path("run/report.html").exists()


def test_linear_model_stores_no_pixels(cli, data_directory):
    Path("linear_net.py").write_text(
        "from torch import nn\n"
        "def build_net(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))\n"
    )
    flags = ["--model", "NetClassifier", "--model.net", "linear_net.build_net", "--trainer.max_epochs", 1]
    cli("fit", *flags, "--data.source", data_directory, "--data.num_workers", 0, "--run_dir", "run")
    assert "feature_summary" not in read_checkpoint("run", "best")["lit_vision"]
