"""Exports a model to ONNX or timm format. An export is written only if its logits match the model's."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.inference.ood import ONNX_OOD_OUTPUT_NAME, ScoredModel
from lit_vision.metrics.ood import OODDetector
from lit_vision.modules import timm_nets, timm_preprocess
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.timm import TimmClassifier
from lit_vision.support.errors import InputError, RunError, require
from lit_vision.support.outputs import OutputWriter

LOGIT_TOLERANCE = 1e-3  # relative to the largest absolute logit; fp32 rounding errors are far smaller
OOD_SCORE_TOLERANCE = 1e-2  # absolute and relative; the score is in standard deviations
ONNX_INPUT_NAME = "pixels"

LogitFunction = Callable[[Tensor], Tensor]  # maps uint8 images to temperature-scaled logits


class TemperatureScaledModel(nn.Module):
    """Returns logits whose softmax, or sigmoid for multi-label, is the calibrated probability."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) / self.model.task.temperature


def describe_license(checkpoint: Checkpoint) -> str:
    """Describe the license of the initial weights, and name the distillation teacher if there is one."""
    model_arguments = checkpoint.config["model"]["init_args"]
    teacher_path = model_arguments.get("teacher")
    teacher_clause = ""
    if teacher_path:
        teacher_clause = f"; distilled from {Path(teacher_path).name}, whose license may also apply"
    if weights_path := checkpoint.config.get("init_from") or model_arguments.get("weights"):
        return f"unknown: that of the initial weights, {Path(weights_path).name}{teacher_clause}"
    if model_arguments.get("pretrained"):
        _, pretrained_config = timm_nets.resolve_model_name(model_arguments["name"])
        return (pretrained_config.license or f"unknown: that of {model_arguments['name']}") + teacher_clause
    return f"none inherited: trained from random weights{teacher_clause}"


def export_onnx(model: Classifier, detector: OODDetector | None = None) -> tuple[bytes, float]:
    """Return the serialized ONNX model, and its logits' maximum error. `detector` adds a second output."""
    is_installed = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
    require(is_installed, "ONNX export requires the `onnx` extra: pip install onnx onnxscript onnxruntime")
    byte_count = count_weight_bytes(model)
    require(
        byte_count < 2e9, f"an ONNX file is limited to 2 GB, but the weights are {byte_count / 1e9:.1f} GB"
    )
    content = _trace_model(model, detector).SerializeToString()
    if detector:
        _verify_ood_scores(ScoredModel(model, detector), content)
    return content, _verify_logits(model, load_onnx(content))


def count_weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def create_onnx_session(content: bytes) -> Any:
    """Return an onnxruntime session of the serialized ONNX model on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # makes its latency comparable with torch's
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def load_onnx(content: bytes) -> LogitFunction:
    """Return a function that runs the serialized ONNX model on the CPU."""
    session = create_onnx_session(content)
    return lambda images: torch.tensor(session.run(None, {ONNX_INPUT_NAME: images.numpy()})[0])


def add_onnx_metadata(
    content: bytes, model: Classifier, license_text: str, extra_metadata: dict[str, Any]
) -> bytes:
    """Return the serialized ONNX model with its classes, thresholds, preprocessing and license."""
    import onnx

    metadata = {
        "classes": model.classes,
        **model.task.get_decision_parameters(),
        "preprocess": asdict(model.preprocess),
        **extra_metadata,
    }
    properties = {key: json.dumps(value) for key, value in metadata.items()} | {"license": license_text}
    onnx_model = onnx.load_from_string(content)
    onnx.helper.set_model_props(onnx_model, properties)
    return onnx_model.SerializeToString()


def _trace_model(model: Classifier, detector: OODDetector | None) -> Any:
    module = ScoredModel(model, detector) if detector else TemperatureScaledModel(model)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (_generate_random_images(model, 2),),  # torch.export specializes a dimension of size 1
                input_names=[ONNX_INPUT_NAME],
                output_names=["logits", ONNX_OOD_OUTPUT_NAME] if detector else ["logits"],
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"torch cannot export this network: {error.__cause__ or error}") from error
    assert program
    onnx_model = program.model_proto
    for node in onnx_model.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return onnx_model


def export_timm(model: Classifier, license_text: str, output_directory: Path, writer: OutputWriter) -> float:
    """Write a timm model directory, and return the maximum absolute error of its logits."""
    hint = "use --format onnx"
    if not isinstance(model, TimmClassifier):
        raise InputError(f"{model.describe()} is not a timm model; {hint}")
    require(not model.small_stem, f"timm cannot build a network with small_stem; {hint}")
    require(
        model.preprocess.resize != "pad" or model.preprocess.pads_with_mean,
        f"timm's transforms pad only with the mean color, not {model.preprocess.pad_color}; {hint}",
    )
    output_layers = timm_nets.find_output_layers(model.net)
    temperature = model.task.temperature
    require(
        output_layers or temperature == 1,
        f"the head has no linear layer to fold the temperature into; {hint}",
    )
    weights = {name: tensor.contiguous() for name, tensor in model.net.state_dict().items()}
    for layer_name, layer in output_layers.items():
        for tensor_name, tensor in layer.state_dict().items():
            weights[f"{layer_name}.{tensor_name}"] = tensor / temperature
    timm_config = _build_timm_config(model, license_text)
    with writer.stage_directory(output_directory) as staging_directory:
        (staging_directory / "config.json").write_text(json.dumps(timm_config, indent=2) + "\n")
        (staging_directory / "model.safetensors").write_bytes(safetensors.torch.save(weights))
        net = timm.create_model(f"local-dir:{staging_directory}", pretrained=True).eval()
        return _verify_logits(model, lambda images: net(model.normalise(images)))


def _build_timm_config(model: TimmClassifier, license_text: str) -> dict[str, Any]:
    pretrained_config = model.net.pretrained_cfg
    size_arguments = {"img_size": model.preprocess.size} if pretrained_config["fixed_input_size"] else {}
    return {
        "exported_by": "lit_vision",
        "white_level": model.preprocess.white_level,
        "architecture": pretrained_config["architecture"],
        "num_classes": len(model.classes),
        "label_names": model.classes,
        **model.task.get_decision_parameters(),
        "model_args": model.timm_args | size_arguments,
        "pretrained_cfg": {
            **{name: pretrained_config[name] for name in ("fixed_input_size", "first_conv", "classifier")},
            **timm_preprocess.to_data_config(model.preprocess),
            "license": license_text,
        },
    }


def _generate_random_images(model: Classifier, batch_size: int) -> Tensor:
    shape = (batch_size, 3, *model.preprocess.shape)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(batch_size))


@torch.no_grad()
def _verify_logits(model: Classifier, exported_model: LogitFunction) -> float:
    """Return the maximum absolute error of the logits. Raise `RunError` if it exceeds the tolerance."""
    max_error = 0.0
    for batch_size in (1, 3):
        images = _generate_random_images(model, batch_size)
        expected = TemperatureScaledModel(model)(images)
        try:
            actual = exported_model(images)
            tolerance = LOGIT_TOLERANCE * max(1, expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise RunError(
                f"the export failed verification at batch size {batch_size}, so it was not written: {error}"
            ) from error
        max_error = max(max_error, float((actual - expected).abs().max()))
    return max_error


@torch.no_grad()
def _verify_ood_scores(scored_model: ScoredModel, content: bytes) -> None:
    images = _generate_random_images(scored_model.model, 3)
    _, expected = scored_model(images)
    (actual,) = create_onnx_session(content).run([ONNX_OOD_OUTPUT_NAME], {ONNX_INPUT_NAME: images.numpy()})
    if not torch.allclose(torch.tensor(actual), expected, OOD_SCORE_TOLERANCE, OOD_SCORE_TOLERANCE):
        raise RunError(f"the export's ood_score is {actual}, not {expected.numpy()}, so it was not written")
