"""`export`: writes a model for use without lit_vision."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.inference.export import (
    LogitFunction,
    TemperatureScaledModel,
    add_onnx_metadata,
    count_weight_bytes,
    describe_license,
    export_onnx,
    export_timm,
    load_onnx,
)
from lit_vision.inference.export_validation import ExportEvaluator, measure_latencies
from lit_vision.inference.ood import load_ood_detector, require_ood_detector
from lit_vision.inference.ood_export import refit_ood_threshold
from lit_vision.metrics.formatting import PERCENTAGE_TITLES
from lit_vision.metrics.ood import OODDetector
from lit_vision.metrics.operating_point import print_operating_point
from lit_vision.modules.classifier import Classifier
from lit_vision.support.console import log_info, log_table, log_warning
from lit_vision.support.errors import require, require_range
from lit_vision.support.outputs import OutputWriter

INT8_NAME = "ONNX int8"
EVALUATION_BATCH_SIZE = 16
VERIFICATION_MESSAGE = "at batch sizes 1 and 3, the logits are within {:.0e} of the checkpoint's"


def export(
    ckpt_path: Path,
    output: Path,
    format: Literal["onnx", "timm"] = "onnx",
    int8: bool = False,
    max_drop: float = 1.0,
    ood_score: bool = False,
    source: str | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> None:
    """Write a trained model for use without lit_vision.

    Args:
        ckpt_path: A checkpoint, or a run directory for its best checkpoint.
        output: The output file for onnx, or the output directory for timm.
        format: An ONNX file that includes normalization, or a directory for timm's "local-dir:" model names.
        int8: Quantize the ONNX model, which makes it smaller, and as fast on a CPU as `max_drop` allows.
        max_drop: The maximum drop in validation accuracy from int8 quantization, in percentage points.
        ood_score: Add this second ONNX output, which is above 0 for an out-of-distribution image.
        source: The dataset to evaluate an ONNX model on. The default is the checkpoint's, if it is local.
        overwrite: Replace an output file that was edited or that this command did not write.
    """
    require_range(0, 100, max_drop=max_drop)
    require(format == "onnx" or not (int8 or source), "--int8 and --data.source require --format onnx")
    require(format == "onnx" or not ood_score, "--ood_score requires --format onnx")
    checkpoint = Checkpoint.read(ckpt_path)
    detector = require_ood_detector(load_ood_detector(checkpoint), checkpoint.path) if ood_score else None
    writer = OutputWriter("export", overwrite, [checkpoint.data_source, source or ""])
    if format == "onnx":
        writer.require_replaceable(output)
    else:
        writer.require_replaceable(output / "config.json", output / "model.safetensors")
    model = Classifier.restore(checkpoint, trust)
    license_text = describe_license(checkpoint)
    if format == "onnx":
        with writer.open_file(output) as file:
            evaluator = ExportEvaluator.from_checkpoint(checkpoint, source, trust)
            content, metadata = _export_and_evaluate_onnx(model, evaluator, int8, max_drop, detector)
            if detector and int8 and evaluator:
                content = refit_ood_threshold(content, evaluator.data.build_eval_loader(evaluator.indices))
            file.write(add_onnx_metadata(content, model, license_text, metadata))
    else:
        max_error = export_timm(model, license_text, output, writer)
        log_info(VERIFICATION_MESSAGE.format(max_error), topic="Verified")
    print_operating_point(model.task.get_decision_parameters(), "--int8" if int8 else "")
    log_info(license_text, topic="License")
    log_info(str(output), topic="Written")


def _export_and_evaluate_onnx(
    model: Classifier,
    evaluator: ExportEvaluator | None,
    int8: bool,
    max_drop: float,
    detector: OODDetector | None,
) -> tuple[bytes, dict[str, Any]]:
    """Return the serialized ONNX model and its extra metadata. Print each variant's measurements."""
    content, max_error = export_onnx(model, detector)
    log_info(("in fp32 " if int8 else "") + VERIFICATION_MESSAGE.format(max_error), topic="Verified")
    variants: dict[str, LogitFunction] = {
        "checkpoint": TemperatureScaledModel(model),
        "ONNX": load_onnx(content),
    }
    byte_counts = [count_weight_bytes(model), len(content)]
    evaluations = {}
    if evaluator:
        evaluations = {name: evaluator.evaluate(variants[name], EVALUATION_BATCH_SIZE) for name in variants}
    metadata = {}
    if int8:
        from lit_vision.inference import int8_search  # requires the `onnx` extra

        if evaluator:
            reference = evaluations["checkpoint"]
            int8_model, comparison = int8_search.select_int8_model(
                content, evaluator, reference, max_drop / 100
            )
            evaluations[INT8_NAME] = comparison.evaluation
            metadata["quantization"] = int8_model.get_metadata() | {"validation": comparison.get_metadata()}
        else:
            int8_model = int8_search.quantize_without_data(content)
            metadata["quantization"] = int8_model.get_metadata()
        content = int8_model.content
        variants[INT8_NAME] = load_onnx(content)
        byte_counts.append(len(content))
    latencies = measure_latencies(list(variants.values()), model.preprocess.shape)
    rows = [
        {"": name, "size": f"{byte_count / 1e6:,.2f} MB", "latency": f"{1000 * seconds:,.2f} ms"}
        for name, byte_count, seconds in zip(variants, byte_counts, latencies, strict=True)
    ]
    evaluation_note = "not evaluated, because the data is unavailable"
    if evaluator:
        metric_title = f"validation {PERCENTAGE_TITLES[evaluator.primary_metric]}"
        for row, evaluation in zip(rows, evaluations.values(), strict=True):
            row[metric_title] = f"{evaluation.metric_value:.2%}"
        evaluation_note = f"evaluated on {len(evaluator.indices):,} images"
    log_info()
    log_table(rows)
    log_info(f"Latency at batch size 1 on the CPU; {evaluation_note}.\n")

    if int8 and not evaluator:
        log_warning("the int8 model's accuracy is NOT checked; add --data.source with labeled images")
    elif int8:
        int8_search.require_accuracy(comparison)
    return content, metadata
