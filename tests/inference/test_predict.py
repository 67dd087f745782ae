import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lit_vision
from lit_vision.support.errors import InputError
from tests.samples import COLORS, generate_image, read_checkpoint, read_summary, write_classes, write_image


def read_csv_rows(path="predictions.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_are_sorted_and_match_the_test_command(cli, finished_run):
    write_classes(Path("photos"), count=5, seed=7)
    for seed in range(2):
        write_image(Path(f"photos/red/mislabeled{seed}.png"), generate_image(1, seed))
    Path("photos/notes.txt").write_text("not an image")
    cli("predict", "--ckpt_path", finished_run, "--input", "photos", "--probabilities")
    rows = read_csv_rows()
    assert Path("predictions.csv").read_text().startswith("path,label,confidence,label_2,confidence_2,")
    assert [row["path"] for row in rows] == sorted(map(str, Path("photos").rglob("*.png")))
    true_labels = [Path(row["path"]).parent.name for row in rows]
    accuracy = np.mean(
        [row["label"] == true_label for row, true_label in zip(rows, true_labels, strict=True)]
    )
    probabilities = np.array([[float(row[f"p({name})"]) for name in COLORS] for row in rows])
    probabilities **= read_summary(finished_run)["temperature"]  # the loss uses the unscaled logits
    loss = -np.log(
        probabilities[range(17), [*map(COLORS.index, true_labels)]] / probabilities.sum(axis=1)
    ).mean()
    stdout = cli("test", "--ckpt_path", finished_run, "--data.source", "photos").out
    assert accuracy == 15 / 17
    assert f"accuracy {accuracy:.2%}" in stdout
    assert f"loss {loss:.4f}" in stdout
    for row in rows:
        assert float(row["confidence"]) >= float(row["confidence_2"]) >= float(row["confidence_3"])


def test_unreadable_image_gets_an_error_row_and_prediction_continues(cli, finished_run):
    write_classes(Path("photos"), count=1)
    Path("photos/green/corrupt.jpg").write_bytes(b"nonsense")
    assert "1 of 4" in cli("predict", "--ckpt_path", finished_run, "--input", "photos", status=2).err
    assert [row["label"] for row in read_csv_rows()] == ["blue", "green", "", "red"]
    assert [bool(row["error"]) for row in read_csv_rows()] == [False, False, True, False]


def test_spreadsheet_formulas_are_escaped(cli, finished_run):
    content = read_checkpoint(finished_run, "best")
    content["lit_vision"]["classes"] = ["=1+1", '@é,"x', "007"]
    torch.save(content, "formulas.ckpt")
    write_image(Path("=cmd/-a.png"), generate_image(0, 0))
    cli("predict", "--ckpt_path", "formulas.ckpt", "--input", "=cmd", "--probabilities", "true")
    (row,) = read_csv_rows()
    assert {row["label"], row["label_2"], row["label_3"]} == {"'=1+1", "'@é,\"x", "007"}
    assert row["path"] == "./=cmd/-a.png"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "missing"], "does not exist"),
        (["--input", "empty"], "holds no images"),
        (["--output", "a.png"], "not written by this command"),
        (["--output", "empty"], "is a directory"),
        (["--output", "a.png/b.csv"], "cannot write"),
        (["--top_k", "0"], "at least 1"),
        (["--device", "abacus"], "cannot use the device"),
        (["--flipp"], "--help"),
    ],
)
def test_invalid_input_exits_with_status_2_and_modifies_no_file(cli, finished_run, flags, message):
    Path("empty").mkdir()
    generate_image(0, 0).save("a.png")
    assert message in cli("predict", "--ckpt_path", finished_run, "--input", "a.png", *flags, status=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "empty"]
    assert Image.open("a.png").size == (8, 8)


def test_paths_and_pillow_images_give_equal_results_without_modifying_the_image(finished_run):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright_image = generate_image(2, 0, (10, 16))
    upright_image.transpose(Image.Transpose.ROTATE_90).convert("RGBA").save("rotated.png", exif=exif)
    predictor = lit_vision.load(finished_run)
    opened_image = Image.open("rotated.png")
    results = predictor(["rotated.png", opened_image, upright_image])
    assert [result.label for result in results] == ["blue"] * 3
    np.testing.assert_allclose(
        [result.probabilities for result in results], [results[2].probabilities] * 3, atol=1e-6
    )
    assert (opened_image.size, opened_image.mode) == ((16, 10), "RGBA")
    assert predictor.classes == COLORS
    assert "No such file" in predictor("missing.png")[0].error


def test_flip_averages_both_orientations(finished_run):
    predictor = lit_vision.load(finished_run)
    image = generate_image(0, 0)
    predictions = predictor([image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)])
    assert predictions[0].confidence != predictions[1].confidence
    expected = (predictions[0].probabilities + predictions[1].probabilities) / 2
    np.testing.assert_allclose(predictor(image, flip=True)[0].probabilities, expected, atol=1e-6)


def test_embeddings_are_the_input_of_the_head(finished_run):
    predictor = lit_vision.load(finished_run)
    images = [generate_image(label, 0) for label in range(3)]
    predictor.batch_size = 2
    features = predictor.embed(images)
    assert features.shape == (3, 16)
    logits = predictor.model.head(torch.tensor(features)).detach()
    probabilities = (logits / read_summary(finished_run)["temperature"]).softmax(1)
    np.testing.assert_allclose(
        probabilities, [result.probabilities for result in predictor(images)], atol=1e-6
    )
    with pytest.raises(InputError, match="missing.png"):
        predictor.embed("missing.png")


def test_stream_has_bounded_prefetch_and_leaves_autograd_enabled(finished_run):
    def generate_images():
        for seed in range(2000):
            yield generate_image(0, seed)
        raise AssertionError("the stream consumed its entire input")

    stream = lit_vision.load(finished_run).stream(generate_images())
    assert next(stream).label == "red"
    assert torch.is_grad_enabled()


def test_unlistable_directory_gets_an_error_row_and_prediction_continues(cli, finished_run, monkeypatch):
    write_classes(Path("photos"), count=1)
    scandir = os.scandir

    def deny_green_directory(path):
        if str(path).endswith("green"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_green_directory)
    cli("predict", "--ckpt_path", finished_run, "--input", "photos", status=2)
    assert [row["label"] or row["error"] for row in read_csv_rows()] == [
        "blue",
        "this directory cannot be listed",
        "red",
    ]
    assert "cannot list" in cli("audit", "--source", "photos", status=2).err
