"""The lines that a run prints before and after training."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lit_vision.config.auto_settings import compute_epoch_count
from lit_vision.config.schema import Config
from lit_vision.config.trust import format_trust_flags, select_evaluation_settings, select_inference_settings
from lit_vision.data.datamodule import ImageData
from lit_vision.data.summary import print_dataset_summary
from lit_vision.metrics.formatting import format_metrics
from lit_vision.metrics.operating_point import print_operating_point
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.selection_summary import print_selection
from lit_vision.reporting.diagnostics import describe_regression
from lit_vision.reporting.run_record import SplitReport
from lit_vision.support.console import format_command, log_info, log_table, log_warning
from lit_vision.support.errors import pluralize
from lit_vision.support.image_size import format_size
from lit_vision.training.hardware import describe_hardware
from lit_vision.training.run_directory import RunDirectory


def print_run_header(
    config: Config, trainer: Trainer, model: LightningModule, data: ImageData, warnings: list[str]
) -> None:
    batch_description = _describe_batch(trainer, data)
    log_info(describe_hardware(trainer), topic="Device")
    split_sizes = ", ".join(f"{len(indices):,} {split}" for split, indices in data.splits.items())
    spec = data.input_spec
    log_info(
        f"{split_sizes}; {len(spec.classes):,} classes; {format_size(spec.preprocess.size)} px", topic="Data"
    )
    print_dataset_summary(data.splits)
    log_warning(*warnings)
    if config.selection:
        print_selection(config.selection)
        _print_auto_length(config, config.selection["error_rate"])
    log_info(f"{describe_model(model)}, {_describe_parameters(model)}", topic="Model")
    if isinstance(model, Classifier) and model.teacher:
        teacher = model.teacher.model
        log_info(
            f"{teacher.describe()} at {format_size(teacher.preprocess.size)} px, from {model.teacher.path}",
            topic="Teacher",
        )
    if "optimizer" in config.settings or "lr_scheduler" in config.settings:
        log_info(_describe_optimizer(config), topic="Optimizer")
    log_info(batch_description, topic="Batch")
    has_cpu_ranks = trainer.world_size > 1 and trainer.strategy.root_device.type == "cpu"
    is_batch_split = trainer.accumulate_grad_batches > 1 or has_cpu_ranks
    if is_batch_split and any(
        hasattr(module, "running_mean") and module.training for module in model.modules()
    ):
        log_warning(
            "batch norm computes its statistics on each part of the batch, which changes the experiment"
        )
    log_info(trainer.default_root_dir, topic="Run directory")


def _print_auto_length(config: Config, error_rate: float | None) -> None:
    epoch_count = config.settings["trainer"]["max_epochs"]
    epoch_range = config.run.auto_epochs
    if error_rate is not None and epoch_range and epoch_count == compute_epoch_count(epoch_range, error_rate):
        log_info(
            f"{pluralize(epoch_count, 'epoch')}, for a probe's error rate of {error_rate:.0%} on a sample; "
            "--trainer.max_epochs overrides this",
            topic="Length",
        )


def describe_model(model: LightningModule) -> str:
    return model.describe() if isinstance(model, Classifier) else type(model).__name__


def count_parameters(model: LightningModule) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _describe_parameters(model: LightningModule) -> str:
    pending_count = model.count_pending_parameters() if isinstance(model, Classifier) else 0
    total_count = count_parameters(model) + pending_count
    frozen_count = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    if not frozen_count:
        return f"{total_count:,} parameters"
    trained_count = total_count - frozen_count
    return f"{total_count:,} parameters, {frozen_count:,} of them frozen and {trained_count:,} trained"


def _describe_optimizer(config: Config) -> str:
    optimizer = "the model's own"
    if optimizer_config := config.settings.get("optimizer"):
        lr = optimizer_config.get("init_args", {}).get("lr")
        optimizer = f"{optimizer_config['class_path']} at optimizer.lr {lr} (model.lr does not apply)"
    if scheduler := config.settings.get("lr_scheduler"):
        return f"{optimizer}, with {scheduler['class_path']}"
    if config.has_builtin_schedule:
        return f"{optimizer}, with the warm-up and decay of model.warmup and model.schedule"
    return f"{optimizer}, with a constant learning rate"


def _describe_batch(trainer: Trainer, data: ImageData) -> str:
    batch_size = data.get_train_batch_size(trainer.world_size)
    factors = {"passes": trainer.accumulate_grad_batches, "devices": trainer.world_size}
    terms = [f"{count} {name}" for name, count in factors.items() if count > 1]
    breakdown = f" = {' x '.join(terms)} x {batch_size // trainer.world_size}" if terms else ""
    note = " (the entire training set)" if batch_size < data.batch_size else ""
    return f"{batch_size * trainer.accumulate_grad_batches} images a step{breakdown}{note}"


@rank_zero_only
def print_run_summary(config: Config, directory: RunDirectory, data: ImageData) -> None:
    summary = json.loads(directory.summary.read_bytes())
    duration = timedelta(seconds=round(summary["seconds"]))
    log_info()
    if summary["val"] and config.run.monitor:
        log_info(
            f"in {duration}; the best checkpoint is from step {summary['best_step']:,}", topic="Finished"
        )
    elif config.is_classifier:
        log_info(
            f"in {duration}, with no validation: the last weights are kept, uncalibrated", topic="Finished"
        )
    else:
        log_info(f"in {duration}, with no --monitor: the last weights are kept", topic="Finished")
    if summary["val"]:
        log_info(format_metrics(summary["val"]), topic="Validation")
    if summary["test"] or config.is_classifier:
        log_info(format_metrics(summary["test"]) if summary["test"] else "no test images", topic="Test")
    print_operating_point(summary)
    log_warning(*summary.get("warnings", []))
    if config.is_classifier and (regression := describe_regression(summary)):
        log_warning(regression)
    log_info(str(directory.path), topic="Run directory")
    log_info(str(directory.best_checkpoint), topic="Checkpoint")
    if directory.report.exists():
        log_info(str(directory.report), topic="Report")

    log_info("\nNext:")
    for command in _build_next_commands(config, directory, data, summary):
        log_info("  " + format_command("lit_vision", *command))
    log_info("  " + format_command("tensorboard.main", "--logdir", directory.path))


def _build_next_commands(
    config: Config, directory: RunDirectory, data: ImageData, summary: dict[str, Any]
) -> list[list[object]]:
    """Return the arguments of the commands that use a finished run, each with only the --trust it needs."""
    checkpoint_flags = ["--ckpt_path", directory.path]
    evaluation_trust = format_trust_flags(select_evaluation_settings(config.settings))
    commands: list[list[object]] = []
    if summary["test"] or summary["val"]:
        commands.append(["test" if summary["test"] else "validate", *checkpoint_flags, *evaluation_trust])
    if not config.is_classifier:
        return commands
    inference_trust = format_trust_flags(select_inference_settings(config.settings, config.model_class))
    input_flags = ["--input", _find_example_input(directory, data)]
    for command, output_name in [("predict", "predictions.csv"), ("explain", "heat_maps")]:
        output_flags = ["--output", directory.path / output_name]
        commands.append([command, *checkpoint_flags, *input_flags, *output_flags, *inference_trust])
    commands.append(
        ["export", *checkpoint_flags, "--output", directory.path / "model.onnx", *evaluation_trust]
    )
    return commands


def _find_example_input(directory: RunDirectory, data: ImageData) -> Path:
    """Return the run's saved samples, or one image file of its data, or a placeholder if it has no files."""
    if directory.samples.exists():
        return directory.samples
    indices = next(data.splits[split] for split in ("test", "val", "train") if len(data.splits[split]))
    image_path = Path(data.index.get_name(indices[0]))
    return image_path if image_path.is_file() else Path("path/to/images")


def print_class_table(report: SplitReport, max_rows: int = 20) -> None:
    """Print the per-class metrics of the worst classes that have samples."""
    rows = [row for row in report.sorted_class_metrics if row.support]
    if not rows:
        return
    log_table(
        [
            {
                "class": row.name,
                "images": f"{row.support:,}",
                "recall": f"{row.recall:.1%}",
                "precision": "-" if row.precision is None else f"{row.precision:.1%}",
                **report.task_class.format_class_columns(row),
            }
            for row in rows[:max_rows]
        ]
    )
    log_info(f"and {len(rows) - max_rows:,} better classes\n" if len(rows) > max_rows else "")
