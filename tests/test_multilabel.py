"""Multi-label classification through every command."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from lightning import Trainer
from torchmetrics.functional.classification import multilabel_average_precision

import lit_vision
from lit_vision import ImageData, ViTClassifier
from lit_vision.commands.main import main
from lit_vision.metrics.intervals import compute_score_interval
from lit_vision.metrics.multilabel import fit_threshold
from lit_vision.metrics.results import MultilabelResult
from lit_vision.support.output_manifest import MANIFEST_NAME
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import (
    COLORS,
    TINY_RUN_ARGS,
    generate_multilabel_sample,
    have_same_weights,
    read_docs_example,
    read_summary,
    write_image,
)

STOCHASTIC_ARGS = ["--data.mix.mixup", 0.2, "--data.mix.cutmix", 1, "--hard_examples", 0.7, "--ema", 0.9]


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilabel")
    lines = ["path,labels,split"]
    for sample_index in range(160):
        image, names = generate_multilabel_sample(sample_index)
        split = "train" if sample_index < 96 else "val" if sample_index < 128 else "test"
        write_image(directory / split / f"{sample_index}.png", image)
        lines.append(f"{split}/{sample_index}.png,{'|'.join(names)},{split}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def run_args(source):
    return [*TINY_RUN_ARGS, "--data.source", str(source), "--data.multi_label", "true"]


@pytest.fixture(scope="module")
def trained_run(run_args, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    assert main(["fit", *run_args, "--trainer.max_epochs", "8", "--run_dir", str(directory)]) == 0
    return directory


def test_fit_learns_and_reports_map(cli, trained_run):
    summary = read_summary(trained_run)
    assert summary["test"]["map"] > 0.95 and summary["val"]["map"] > 0.95 and len(summary["thresholds"]) == 3
    assert "monitor: val/map" in (trained_run / "config.yaml").read_text()
    page = (trained_run / "report.html").read_text()
    assert "Test mAP" in page and "Average precision" in page and "Confusion" not in page
    for command, split in [("test", "test"), ("validate", "val")]:
        output = cli(command, "--ckpt_path", trained_run, "--output", "page.html").out
        assert f"mAP {summary[split]['map']:.2%}, macro F1 {summary[split]['f1']:.2%}" in output


def test_predict_matches_the_test_metrics(cli, trained_run, source):
    for _ in range(2):  # the second call replaces the output of the first
        cli("predict", "--ckpt_path", trained_run, "--input", source.parent / "test", "--probabilities")
    csv_rows = read_csv_rows("predictions.csv")
    classes = sorted(COLORS)
    expected_names = [generate_multilabel_sample(int(Path(row["path"]).stem))[1] for row in csv_rows]
    matches = [
        row["labels"] == "|".join(sorted(names)) for row, names in zip(csv_rows, expected_names, strict=True)
    ]
    assert np.mean(matches) == read_summary(trained_run)["test"]["exact_match"] > 0.8
    probabilities = torch.tensor([[float(row[f"p({name})"]) for name in classes] for row in csv_rows])
    labels = torch.tensor([[int(name in names) for name in classes] for names in expected_names])
    assert multilabel_average_precision(probabilities, labels, 3) == pytest.approx(
        read_summary(trained_run)["test"]["map"]
    )
    (prediction,) = lit_vision.load(trained_run).predict(generate_multilabel_sample(7)[0])
    assert prediction.labels == tuple(classes)


def test_explain_renders_a_map_for_each_label(cli, trained_run, source):
    cli("explain", "--ckpt_path", trained_run, "--input", source.parent / "train/7.png")
    expected = [f"7.png.{index}_{name}.gradcam.png" for index, name in enumerate(sorted(COLORS))]
    assert sorted(path.name for path in Path("heat_maps").iterdir()) == [MANIFEST_NAME, *expected]
    assert len({path.read_bytes() for path in Path("heat_maps").glob("*.png")}) == 3


@pytest.mark.slow
def test_an_export_has_the_thresholds(cli, trained_run):
    assert "mAP" in cli("export", "--ckpt_path", trained_run, "--output", "model.onnx").out
    session = onnxruntime.InferenceSession("model.onnx")
    predictor = lit_vision.load(trained_run)
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    for sample_index in range(8):
        image = generate_multilabel_sample(sample_index)[0]
        (logits,) = session.run(None, {"pixels": np.asarray(image).transpose(2, 0, 1)[None]})
        is_predicted = 1 / (1 + np.exp(-logits[0])) >= thresholds
        assert tuple(np.array(predictor.classes)[is_predicted]) == predictor.predict(image)[0].labels
    image.save("photo.jpg", "PNG")  # it has all three labels
    exec(read_docs_example("using.md", "onnxruntime"), example := {})
    assert example["label"] == predictor.predict(image)[0].label
    assert "|" in example["label"]


def test_a_task_mismatch_raises_an_error_that_names_the_flag(cli, source, trained_run, finished_run):
    for data in (source, source.parent):
        assert "--data.multi_label true" in cli("fit", *TINY_RUN_ARGS, "--data.source", data, status=2).err
    multilabel_args = ["--data.source", source, "--data.multi_label", "true"]
    assert (
        "--data.multi_label false" in cli("test", "--ckpt_path", finished_run, *multilabel_args, status=2).err
    )


def test_a_multiclass_monitor_is_rejected(cli, run_args):
    assert "val/map" in cli("fit", *run_args, "--monitor", "val/acc", status=2).err


def test_a_linear_probe_reaches_high_map_and_cross_validates(cli, source):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit").state_dict(), "weights.pth")
    probe_args = ["--model", "TimmClassifier", "--model.name", "test_vit", "--model.weights", "weights.pth"]
    probe_args += ["--data.source", source, "--data.image_size", 32, "--data.multi_label", "true"]
    cli("fit", *probe_args, "--config", "linear_probe", "--run_dir", "run")
    assert read_summary("run")["test"]["map"] > 0.95
    cli("export", "--ckpt_path", "run", "--format", "timm", "--output", "exported")
    assert (
        json.loads(Path("exported/config.json").read_text())["thresholds"]
        == read_summary("run")["thresholds"]
    )

    shutil.copytree(source.parent, "data")
    Path("data/labels.csv").write_text(source.read_text().replace("train/3.png,red|green", "train/3.png,red"))
    cli(
        "crossval",
        *probe_args,
        "--config",
        "linear_probe",
        "--data.source",
        "data/labels.csv",
        "--output",
        "cv",
    )
    suspect = read_csv_rows("cv/suspects.csv")[0]
    assert (Path(suspect["path"]).name, suspect["label"], suspect["suggested"]) == (
        "3.png",
        "red",
        "green|red",
    )


def test_a_plain_trainer_keeps_the_task_and_its_thresholds(source):
    data = ImageData(source, batch_size=12, multi_label=True, balance=True)
    model = ViTClassifier.for_data(data, patch_size=2, width=16, depth=1, heads=2, lr=1e-2)
    trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, data)
    assert model.task.temperature != 1
    model.task.thresholds = [0.2, 0.4, 0.6]
    trainer.save_checkpoint("model.ckpt")
    for restored in (lit_vision.load("model.ckpt").model, ViTClassifier.load_from_checkpoint("model.ckpt")):
        assert restored.task.state_dict() == model.task.state_dict()


@pytest.mark.slow
def test_sweeps_and_folds_compare_by_map(cli, run_args):
    output = cli(
        "sweep", *run_args, "--grid", "{model.lr: [1e-2, 1e-6]}", "--seeds", "[0]", "--output", "s"
    ).out
    best, worst = read_csv_rows("s/results.csv")
    assert "In validation mAP" in output and "Validation mAP" in Path("s/report.html").read_text()
    difference = float(worst["val_map_mean"]) - float(best["val_map_mean"])
    assert (
        float(worst["difference"]) == pytest.approx(difference, abs=1e-5)
        and float(worst["difference_high"]) < 0
    )
    assert "mAP" in cli("crossval", *run_args, "--folds", 2, "--output", "cv").out
    assert len(read_csv_rows("cv/predictions.csv")) == 128


@pytest.mark.slow
def test_resume_is_exact_and_two_ranks_match_one(run_args):
    fit_args = ["fit", *run_args, *FAULT_INJECTOR_ARGS]
    run_process(*fit_args, *STOCHASTIC_ARGS, "--run_dir", "uninterrupted")
    run_process(*fit_args, *STOCHASTIC_ARGS, "--run_dir", "resumed", step=8, signals=["SIGTERM"], status=143)
    run_process(*fit_args, *STOCHASTIC_ARGS, "--run_dir", "resumed")
    assert (
        have_same_weights("uninterrupted", "resumed")
        and read_summary("uninterrupted")["thresholds"] == read_summary("resumed")["thresholds"]
    )
    run_process(*fit_args, "--run_dir", "one_rank")
    run_process(*fit_args, "--run_dir", "two_ranks", "--trainer.devices", 2)
    assert read_summary("two_ranks")["test"] == pytest.approx(read_summary("one_rank")["test"], abs=1e-3)


def generate_result(count, seed, decimals=6):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.rand(count, 3, generator=generator) < torch.tensor([0.5, 0.3, 0.15])
    probabilities = (
        (1.5 * labels + torch.randn(count, 3, generator=generator)).sigmoid().round(decimals=decimals)
    )
    return MultilabelResult({}, labels, probabilities > 0.5, torch.ones(count), probabilities)


@pytest.mark.parametrize("decimals", [6, 1])
def test_map_matches_torchmetrics_with_and_without_ties(decimals):
    result = generate_result(200, 0, decimals)
    expected = float(multilabel_average_precision(result.probabilities, result.labels.long(), 3))
    assert result.compute_metrics(3)["map"] == pytest.approx(expected)
    assert float(result.sample_scores.mean()) == pytest.approx(expected)


def test_the_map_interval_has_nominal_coverage():
    population_map = float(generate_result(100_000, 1000).sample_scores.mean())
    intervals = [compute_score_interval(generate_result(300, seed).sample_scores) for seed in range(200)]
    assert 0.9 <= np.mean([low <= population_map <= high for low, high in intervals]) <= 0.99


def test_threshold_maximizes_f1_unless_positives_are_too_few():
    probabilities = torch.linspace(0, 0.38, 20)
    assert fit_threshold(probabilities, (torch.arange(20) >= 12).long()) == pytest.approx(0.23)
    assert fit_threshold(probabilities, (torch.arange(20) >= 17).long()) == 0.5
