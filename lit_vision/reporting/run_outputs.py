"""Writes the results of a run to its directory: summary.json, the predictions, the report and samples."""

import json
from dataclasses import asdict
from typing import Any

from lightning import LightningModule, Trainer
from PIL import Image

from lit_vision.callbacks.checkpointing import LastCheckpoint
from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.callbacks.swa import SWASupport
from lit_vision.callbacks.train_accuracy import select_train_sample
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.sampler import get_evaluated_indices
from lit_vision.metrics.coverage import describe_coverage_gaps
from lit_vision.metrics.intervals import compute_design_effect
from lit_vision.metrics.monitor import get_metric_key
from lit_vision.metrics.predictions import Predictions, write_predictions
from lit_vision.metrics.results import Result
from lit_vision.modules.classifier import Classifier
from lit_vision.reporting.console_summary import count_parameters, describe_model
from lit_vision.reporting.html import render_run_page
from lit_vision.reporting.hyperparameters import log_tensorboard_hparams
from lit_vision.reporting.logged_images import log_report_images
from lit_vision.reporting.report_data import build_predictions, collect_report_data
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.console import format_command, log_warning
from lit_vision.support.files import sanitize_filename, write_text
from lit_vision.support.outputs import OutputWriter
from lit_vision.support.trainer_state import get_callbacks
from lit_vision.training.hardware import describe_hardware
from lit_vision.training.loggers import TRAINER_METRICS, RunCSVLogger, RunLogger
from lit_vision.training.provenance import get_git_commit, get_library_versions
from lit_vision.training.run_directory import RunDirectory


def save_sample_images(data: ImageData, count: int, directory: RunDirectory) -> None:
    """Save the first `count` held-out images, as the model receives them."""
    indices = data.splits["test" if len(data.splits["test"]) else "val"]
    for position, index in enumerate(indices[:count]):
        label = sanitize_filename(data.index.get_label(index))
        image = Image.fromarray(data.dataset.load_image(index).transpose(1, 2, 0))
        directory.samples.mkdir(exist_ok=True)
        image.save(directory.samples / f"{position:02}-{label}.png")


def write_run_outputs(
    config: Config,
    trainer: Trainer,
    data: ImageData,
    directory: RunDirectory,
    best: Checkpoint,
    warnings: list[str],
) -> None:
    """Write the results, while the Trainer's model holds the weights of `best`."""
    model = trainer.lightning_module
    summary = _build_summary(config, trainer, data, directory, best)
    summary["warnings"] = [*data.index.warnings, *warnings]
    if isinstance(model, Classifier):
        predictions, coverage_warnings = _collect_predictions(trainer, model, data, best)
        write_predictions(directory.predictions, predictions)
        summary["warnings"] += coverage_warnings
        if "val" in predictions and (groups := predictions["val"].groups):
            summary["val_design_effect"] = compute_design_effect(
                predictions["val"].result.sample_scores, groups
            )
        summary["train_sample"] = len(select_train_sample(data.splits))
        summary |= model.task.state_dict()
    write_text(directory.summary, json.dumps(summary, indent=2) + "\n")  # this marks the run as finished

    log_tensorboard_hparams(trainer, config, summary, _get_main_metric_key(config, model))
    if isinstance(model, Classifier):
        _write_report(trainer, model, data, directory)
    for logger in trainer.loggers:
        if isinstance(logger, RunLogger):
            logger.finalize("success")
        else:
            logger.save()


def _get_main_metric_key(config: Config, model: LightningModule) -> str:
    if isinstance(model, Classifier):
        return model.task.primary_metric
    monitor = config.build_monitor()
    return monitor.key if monitor else "loss"


def _build_summary(
    config: Config, trainer: Trainer, data: ImageData, directory: RunDirectory, best: Checkpoint
) -> dict[str, Any]:
    (recorder,) = get_callbacks(trainer, EvaluationRecorder)
    (last_checkpoint,) = get_callbacks(trainer, LastCheckpoint)
    last_val_metrics = recorder.metrics.get("val") or Checkpoint.read(directory.last_checkpoint).val_metrics
    val_metrics = best.val_metrics if config.run.monitor else last_val_metrics
    if any(callback.is_average_loaded for callback in get_callbacks(trainer, SWASupport)):
        # The recorder has the metrics of the average, and last.ckpt those of the last training epoch.
        last_val_metrics = Checkpoint.read(directory.last_checkpoint).val_metrics or last_val_metrics
    test_metrics = recorder.metrics.get("test")
    return {
        "val": val_metrics,
        "test": test_metrics,
        "train": _get_final_training_metrics(config, trainer, {*(val_metrics or ()), *(test_metrics or ())}),
        "last_val": last_val_metrics,
        "seconds": round(last_checkpoint.elapsed_seconds, 2),
        "steps": trainer.global_step,
        "best_step": best.step,
        "model": describe_model(trainer.lightning_module),
        "selection": config.selection,
        "parameters": count_parameters(trainer.lightning_module),
        "preprocess": asdict(data.input_spec.preprocess),
        "data_fingerprint": data.index.fingerprint,
        "data_layout": data.index.layout_summary,
        "hardware": describe_hardware(trainer),
        "versions": get_library_versions(),
        "git_commit": get_git_commit(),
        "code_fingerprints": directory.read_code_hashes(),
    }


def _get_final_training_metrics(
    config: Config, trainer: Trainer, evaluation_keys: set[str]
) -> dict[str, float]:
    """Return the last value of each column of metrics.csv that training has logged."""
    rows = next(logger.rows for logger in trainer.loggers if isinstance(logger, RunCSVLogger))
    excluded_names = {"step", "epoch", *TRAINER_METRICS, *evaluation_keys}
    return {
        get_metric_key(name, "train", config.is_classifier): float(value)
        for _, row in sorted(rows.items())
        for name, value in row.items()
        if value != "" and not name.startswith(("val", "test")) and name not in excluded_names
    }


def _collect_predictions(
    trainer: Trainer, model: Classifier, data: ImageData, best: Checkpoint
) -> tuple[dict[str, Predictions], list[str]]:
    """Return the best checkpoint's predictions, and warnings about classes with too few samples."""
    val_state = best.metadata.get("val_images")  # format 1 has none
    results = {
        "val": Result.from_state_dict(val_state) if val_state else None,
        "test": model.results.get("test"),
    }
    split_metrics = {"val": best.val_metrics, "test": results["test"].metrics if results["test"] else None}
    predictions = {}
    warnings = []
    for split, metrics in split_metrics.items():
        if not metrics:
            continue
        indices = get_evaluated_indices(data.splits[split], int(metrics["count"]), trainer.world_size)
        split_name = "fold's" if split == "test" and data.splits.is_fold else split
        warnings += describe_coverage_gaps(split_name, data.dataset.labels[indices], model.classes)
        if result := results[split]:
            predictions[split] = build_predictions(data, indices, result)
    return predictions, warnings


def _write_report(trainer: Trainer, model: Classifier, data: ImageData, directory: RunDirectory) -> None:
    """Write report.html. The run is already saved, so a failure is only a warning."""
    try:
        run = FinishedRun(directory.path)
        if run.metrics:
            indices = get_evaluated_indices(data.splits[run.split], run.metrics["count"], trainer.world_size)
            model.to(trainer.strategy.root_device)
            run.report_data = collect_report_data(model, data, indices, model.results.get("test"))
            write_text(directory.report_data, json.dumps(run.report_data))
        OutputWriter("fit", overwrite=True).write_text(directory.report, render_run_page(run))
        if run.report_data:
            log_report_images(trainer.loggers, run)
    except Exception as error:
        command = format_command("lit_vision", "report", directory.path)
        log_warning(f"no report was written ({type(error).__name__}: {error}); retry with {command}")
