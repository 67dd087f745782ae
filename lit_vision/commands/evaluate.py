"""`validate` and `test`: evaluate a checkpoint. `VisionCLI` calls these."""

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.sampler import get_evaluated_indices
from lit_vision.metrics.coverage import describe_coverage_gaps
from lit_vision.metrics.formatting import format_metrics
from lit_vision.metrics.operating_point import print_operating_point
from lit_vision.modules.classifier import Classifier
from lit_vision.reporting.console_summary import print_class_table
from lit_vision.reporting.html import render_evaluation_page
from lit_vision.reporting.report_data import build_predictions, collect_report_data, compute_class_metrics
from lit_vision.reporting.run_record import SplitReport
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import InputError, require
from lit_vision.support.outputs import OutputWriter
from lit_vision.support.trainer_state import attach_callbacks
from lit_vision.training.distributed import DataBarrier
from lit_vision.training.hardware import describe_hardware
from lit_vision.training.signals import StopSignals
from lit_vision.training.trainer import translate_exceptions


class EvaluationRun:
    """One evaluation of the checkpoint in `config` on `split`. The constructor checks the arguments."""

    def __init__(self, config: Config, split: str) -> None:
        if not config.checkpoint:
            raise InputError(
                "evaluation needs trained weights; add --ckpt_path with a checkpoint or a run directory"
            )
        for name in ("target_recall", "positive_class"):
            require(
                getattr(config.run, name) in (None, config.checkpoint.metadata.get(name)),
                f"evaluation uses the checkpoint's {name}; pass --{name} to fit instead",
            )
        self.config = config
        self.checkpoint = config.checkpoint
        self.split = split
        self.source = config.settings["data"]["source"]
        self.writer = OutputWriter("evaluate", config.overwrite, [self.checkpoint.data_source, self.source])
        if config.output:
            require(config.is_classifier, "--output writes a report, which needs a lit_vision classifier")
            self.writer.require_replaceable(config.output)

    def run(self, trainer: Trainer, model: LightningModule, data: ImageData, barrier: DataBarrier) -> None:
        step_name = "test_step" if self.split == "test" else "validation_step"
        require(is_overridden(step_name, model), f"{type(model).__name__} has no {step_name}")
        data.restrict_to_unseen(self.split, self.checkpoint.data_state)
        barrier.synchronize(data)
        recorder = EvaluationRecorder(model.results if isinstance(model, Classifier) else None)
        attach_callbacks(trainer, [recorder], replaced_type=EvaluationRecorder)

        log_info(describe_hardware(trainer), topic="Device")
        log_info(f"{self.checkpoint.path}, from step {self.checkpoint.step:,}", topic="Checkpoint")
        log_info(self.source, topic="Data")
        with StopSignals().install_handlers(trainer), translate_exceptions(trainer):
            evaluate = trainer.test if self.split == "test" else trainer.validate
            evaluate(model, data, verbose=False)
        if not trainer.is_global_zero:
            return
        metrics = recorder.metrics[self.split]
        if isinstance(model, Classifier):
            self._report_classes(trainer, model, data, metrics)
        log_info(format_metrics(metrics), topic="Test" if self.split == "test" else "Validation")

    def _report_classes(
        self, trainer: Trainer, model: Classifier, data: ImageData, metrics: dict[str, float]
    ) -> None:
        """Print the per-class metrics, and write the report if --output is set."""
        result = model.results[self.split]
        indices = get_evaluated_indices(data.splits[self.split], len(result.labels), trainer.world_size)
        if self.config.output:
            report_data = collect_report_data(model.to(trainer.strategy.root_device), data, indices, result)
        else:
            report_data = compute_class_metrics(data, result)
        del report_data["train_counts"]  # the model may have been trained on other data
        report = SplitReport(model.classes, self.source, self.split, metrics, report_data)
        report.predictions[self.split] = build_predictions(data, indices, result)
        coverage_warnings = describe_coverage_gaps(self.split, result.labels.numpy(), model.classes)
        log_info()
        print_class_table(report)
        print_operating_point(model.task.get_decision_parameters())
        log_warning(*coverage_warnings)

        if self.config.output:
            split_warnings = data.splits.get_warnings(model.lineage)
            leak_warnings = [warning.message for warning in split_warnings if warning.split == self.split]
            warnings = [*data.index.warnings, *leak_warnings, *coverage_warnings]
            is_calibrated = model.task.temperature != 1
            page = render_evaluation_page(
                str(self.checkpoint.path), report, warnings, report.interval, calibrated=is_calibrated
            )
            self.writer.write_text(self.config.output, page)
            log_info(str(self.config.output), topic="Report")
        if "calibration_error" in report_data:
            log_info(f"expected calibration error {report_data['calibration_error']:.3f}", topic="Confidence")
