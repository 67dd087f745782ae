import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import lit_vision
from lit_vision import ViTClassifier
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.inference.export_validation import ExportEvaluator
from lit_vision.support.output_manifest import MANIFEST_NAME
from lit_vision.support.outputs import OutputWriter
from tests.samples import COLORS, generate_image, read_docs_example

TIMM_RUN_ARGS = [
    "--config",
    "vit_flowers",
    "--config",
    "debug",
    "--data.num_workers",
    0,
    "--model.pretrained",
    False,
]
TIMM_RUN_ARGS += ["--model.train_blocks", "null", "--model.layer_decay", 1, "--run_dir", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--data.crop_fraction", 0.8],
        ["--data.crop_fraction", 0.8, "--data.image_size", "[6, 12]"],
        [
            *("--data.resize", "pad", "--model.stem", "conv"),
            *("--model.rotary", True, "--model.pool", "mean"),
        ],
    ],
)
def test_documented_onnx_example_matches_predict(cli, tiny_run_args, flags):
    cli("fit", *tiny_run_args, *flags, "--run_dir", "run")
    cli("export", "--ckpt_path", "run", "--format", "onnx", "--output", "model.onnx")
    assert [path.name for path in Path().glob("*onnx*")] == ["model.onnx"]
    assert b"lit_vision/nets" not in Path("model.onnx").read_bytes()
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == COLORS
    assert "random weights" in metadata["license"]

    exif = Image.Exif()
    exif[0x0112] = 6
    image = generate_image(1, 0, (40, 30)).resize((4000, 3000), Image.Resampling.NEAREST)
    image.paste("red", (0, 0, 1500, 1200))
    image.save("photo.jpg", exif=exif)
    translucent_image = generate_image(2, 0, (9, 14))
    translucent_image.putalpha(100)
    translucent_image.save("translucent.png")
    exec(read_docs_example("using.md", "onnxruntime"), example := {})
    expected = lit_vision.load("run")(["photo.jpg", "translucent.png"])
    assert example["label"] == expected[0].label
    images = np.stack([example["prepare"](name) for name in ("photo.jpg", "translucent.png")])
    probabilities = torch.tensor(example["session"].run(None, {"pixels": images})[0]).softmax(1)
    np.testing.assert_allclose(
        probabilities, [prediction.probabilities for prediction in expected], atol=1e-5
    )


def test_export_with_different_logits_is_not_written(cli, finished_run, monkeypatch):
    def forward(model, images):
        return images.float().mean(dim=(2, 3)) + torch.compiler.is_exporting()

    monkeypatch.setattr(ViTClassifier, "forward", forward)
    Path("model.onnx").write_text("earlier")
    assert (
        "failed verification"
        in cli("export", "--ckpt_path", finished_run, "--output", "model.onnx", "--overwrite", status=1).err
    )
    assert Path("model.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.name", "test_vit", "--model.timm_args.patch_size", 8, "--data.crop_fraction", 0.5],
        ["--model.name", "test_resnet", "--data.resize", "stretch", "--data.mean", "[0.1, 0.2, 0.3]"],
    ],
)
def test_plain_timm_loads_the_directory_with_its_preprocessing(cli, tiny_data, flags):
    cli("fit", *TIMM_RUN_ARGS, "--data.source", tiny_data, "--data.image_size", 32, *flags)
    for _ in range(2):
        cli("export", "--ckpt_path", "run", "--format", "timm", "--output", "my_model")
    assert sorted(path.name for path in Path("my_model").iterdir()) == [
        MANIFEST_NAME,
        "config.json",
        "model.safetensors",
    ]
    generate_image(0, 0, (96, 64)).save("photo.jpg")
    exec(read_docs_example("using.md", "local-dir"), example := {})
    assert example["net"].pretrained_cfg["label_names"] == COLORS
    model = lit_vision.Classifier.restore("run")
    expected = model.normalise(
        torch.tensor(np.asarray(model.preprocess.resize_image(Image.open("photo.jpg")))).permute(2, 0, 1)
    )
    torch.testing.assert_close(example["transform"](Image.open("photo.jpg")), expected)
    assert isinstance(example["net"], type(timm.create_model(flags[1])))

    Path("my_model/config.json").write_text("{}")
    cli("export", "--ckpt_path", "run", "--format", "timm", "--output", "my_model", status=2)
    assert Path("my_model/config.json").read_text() == "{}"


def test_builtin_vit_is_rejected_for_timm_format(cli, finished_run):
    flags = ["--ckpt_path", finished_run, "--format", "timm", "--output", "out"]
    assert "use --format onnx" in cli("export", *flags, status=2).err
    assert not Path("out").exists()


def parse_table(output):
    """Return the rows that `export` prints, as size in MB, latency in ms and accuracy."""
    matches = re.findall(r"^ *(\S.*?) +([\d.]+) MB +([\d.]+) ms(?: +([\d.]+)%)?$", output, re.MULTILINE)
    return {name: [float(number) for number in numbers if number] for name, *numbers in matches}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "operation"),
    [
        (
            ["--model.width", 128, "--model.heads", 2, "--model.depth", 2, "--model.patch_size", 2],
            "MatMulInteger",
        ),
        (
            ["--model", "TimmClassifier", "--model.name", "resnet10t", "--model.pretrained", "false"],
            "QuantizeLinear",
        ),
    ],
)
def test_int8_is_smaller_and_is_evaluated_with_the_checkpoint(cli, tiny_data, model, operation):
    cli(
        "fit",
        *model,
        "--data.source",
        tiny_data,
        "--data.batch_size",
        12,
        "--trainer.max_epochs",
        6,
        "--run_dir",
        "run",
    )
    Path("model.onnx").write_text("user content")
    command = ["export", "--ckpt_path", "run", "--int8", "true", "--output", "model.onnx"]
    rows = parse_table(cli(*command, "--overwrite", "true").out)
    assert rows["checkpoint"][2] == rows["ONNX"][2] == rows["ONNX int8"][2] == 100
    assert rows["ONNX"][0] > 2.5 * Path("model.onnx").stat().st_size / 1e6
    assert operation in {node.op_type for node in onnx.load("model.onnx").graph.node}
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["red", "green", "blue"]
    quantization = json.loads(session.get_modelmeta().custom_metadata_map["quantization"])
    assert quantization["method"] == {"MatMulInteger": "dynamic", "QuantizeLinear": "static"}[operation]
    assert quantization["validation"]["changed_predictions"] == 0
    images = np.stack([np.asarray(generate_image(label, 99)).transpose(2, 0, 1) for label in range(3)])
    assert session.run(None, {"pixels": images})[0].argmax(axis=1).tolist() == [0, 1, 2]
    OutputWriter("export").require_replaceable(Path("model.onnx"))


@pytest.mark.slow
def test_int8_that_loses_accuracy_is_not_written(cli, finished_run, monkeypatch):
    def zero_head_weights(float_model, precisions, input_statistics):
        onnx_model = copy.deepcopy(float_model)
        for tensor in onnx_model.graph.initializer:
            if "head" in tensor.name:
                tensor.raw_data = bytes(len(tensor.raw_data))
        return onnx_model.SerializeToString()

    monkeypatch.setattr("lit_vision.inference.int8_search.quantize_layers", zero_head_weights)
    result = cli("export", "--ckpt_path", finished_run, "--int8", "true", "--output", "model.onnx", status=1)
    assert "int8 loses 66.7 points" in result.err
    assert not Path("model.onnx").exists()


@pytest.mark.slow
def test_int8_without_data_warns_that_accuracy_is_unchecked(cli, tiny_run_args, tiny_data):
    shutil.copytree(tiny_data, "data")
    cli("fit", *tiny_run_args, "--data.source", "data", "--run_dir", "run")
    Path("data").rename("moved")
    command = ["export", "--ckpt_path", "run", "--int8", "true", "--output", "model.onnx"]
    assert "does not exist" in cli(*command, "--data.source", "data", status=2).err
    output = cli(*command).out
    assert "NOT checked" in output
    assert "weights only" in output
    assert ExportEvaluator.from_checkpoint(Checkpoint.read(Path("run")), "moved", []).indices.size == 6
