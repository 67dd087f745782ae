"""`fit`: train, then evaluate the best checkpoint on the test split. `VisionCLI` calls these in order."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_vision.callbacks.checkpointing import BestCheckpoint, LastCheckpoint
from lit_vision.callbacks.compatibility import validate_callbacks
from lit_vision.callbacks.deterministic_resume import DeterministicResume
from lit_vision.callbacks.ema import EMA
from lit_vision.callbacks.evaluation_metrics import EvaluationRecorder
from lit_vision.callbacks.feature_summary import FeatureSummaryWriter
from lit_vision.callbacks.hard_example_mining import HardExampleMining
from lit_vision.callbacks.progress import EpochProgressBar
from lit_vision.callbacks.swa import SWASupport
from lit_vision.callbacks.training_metrics import TrainingMetricsLogger
from lit_vision.checkpoint.io import AtomicCheckpointIO, Checkpoint
from lit_vision.config.run_metadata import add_run_metadata
from lit_vision.config.schema import Config
from lit_vision.config.validation import has_pending_probe
from lit_vision.data.datamodule import ImageData
from lit_vision.metrics.formatting import format_metrics
from lit_vision.modules.batch_norm_check import check_batch_norm_inputs
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.selection_summary import get_selection_warnings
from lit_vision.reporting.console_summary import print_run_header
from lit_vision.reporting.hyperparameters import log_settings
from lit_vision.reporting.logged_images import ImageLogger
from lit_vision.reporting.run_outputs import save_sample_images, write_run_outputs
from lit_vision.support.console import log_info
from lit_vision.support.trainer_state import get_callbacks
from lit_vision.training.loggers import RunCSVLogger, RunTensorBoardLogger, log_separately
from lit_vision.training.resume import export_run_directory
from lit_vision.training.run_directory import RunDirectory
from lit_vision.training.signals import StopSignals
from lit_vision.training.trainer import build_trainer, translate_exceptions


class FitRun:
    """One training run.

    Args:
        checkpoint: The checkpoint to resume from, or None for a new run.
        start_time: The value of `time.monotonic()` when the command started.
    """

    def __init__(
        self,
        config: Config,
        model: LightningModule,
        data: ImageData,
        directory: RunDirectory,
        checkpoint: Checkpoint | None,
        start_time: float,
    ) -> None:
        self.config = config
        self.model = model
        self.classifier = model if isinstance(model, Classifier) else None  # None for a plain LightningModule
        self.data = data
        self.directory = directory
        self.checkpoint = checkpoint
        self.has_validation = data.splits.has_validation and is_overridden("validation_step", model)

        self.signals = StopSignals()
        self.evaluation_recorder = EvaluationRecorder(self.classifier.results if self.classifier else None)
        monitor = config.build_monitor() if self.has_validation else None
        self.best_checkpoint = BestCheckpoint(directory.best_checkpoint, monitor, self.evaluation_recorder)
        self.last_checkpoint = LastCheckpoint(
            directory.last_checkpoint, config.run.save_minutes, self.signals, start_time
        )
        self.feature_summary = None
        if self.classifier and self.has_validation:
            self.feature_summary = FeatureSummaryWriter(self.classifier, data, self.best_checkpoint)

    def build_callbacks(self, trainer_arguments: dict[str, Any]) -> list[Callback]:
        """Return the built-in callbacks, in the order in which they run. The user's follow them."""
        run = self.config.run
        training_metrics = TrainingMetricsLogger()
        show_bar = trainer_arguments["enable_progress_bar"] is not False
        callbacks = [
            training_metrics,
            self.evaluation_recorder,
            EpochProgressBar(training_metrics, self.evaluation_recorder, show_bar),
        ]
        if self.classifier:
            callbacks.append(ImageLogger(self.classifier, self.data))
        if run.ema:
            callbacks.append(EMA(run.ema))
        if self.classifier:  # after EMA, which swaps the trained weights back in before each step
            callbacks += self.classifier.model_callbacks
        if run.hard_examples:
            callbacks.append(HardExampleMining(run.hard_examples, len(self.data.splits["train"])))
        for callback in trainer_arguments["callbacks"]:
            if isinstance(callback, StochasticWeightAveraging):
                callbacks.append(SWASupport(callback))
        # Lightning runs the rest last. The first of them becomes `trainer.checkpoint_callback`.
        callbacks += [self.best_checkpoint, DeterministicResume(), self.last_checkpoint]
        if self.feature_summary:
            callbacks.append(self.feature_summary)
        return callbacks

    def build_trainer(self, arguments: dict[str, Any], trainer_class: type[Trainer]) -> Trainer:
        validate_callbacks(arguments["callbacks"], has_ema=bool(self.config.run.ema))
        arguments = arguments | {
            "default_root_dir": self.directory.path,
            "accumulate_grad_batches": arguments["accumulate_grad_batches"] * self.config.run.micro_batches,
            "enable_autolog_hparams": False,  # `log_settings` sends those of the entire run
        }
        if not self.has_validation:
            arguments["limit_val_batches"] = 0
        resumed_step = self.checkpoint.step if self.checkpoint else None
        return build_trainer(
            arguments,
            callbacks=self.build_callbacks(arguments),
            loggers=[
                RunTensorBoardLogger(self.directory.path, resumed_step),
                RunCSVLogger(self.directory.metrics, resumed_step),
            ],
            cpu_bf16=self.config.run.cpu_bf16,
            checkpoint_io=AtomicCheckpointIO(
                partial(add_run_metadata, self.config, self.data, self.evaluation_recorder)
            ),
            trainer_class=trainer_class,
        )

    def run(self, trainer: Trainer) -> None:
        warnings = [
            warning.message for warning in self.data.splits.get_warnings(self.data.input_spec.lineage)
        ]
        warnings += get_selection_warnings(self.config.selection)
        if self.classifier:
            sync_batchnorm = self.config.settings["trainer"]["sync_batchnorm"]
            check_batch_norm_inputs(trainer, self.classifier, self.data, sync_batchnorm)
            self.classifier.open_teacher(self.config.trusted)
            warnings += self.classifier.teacher.get_warnings() if self.classifier.teacher else []
        print_run_header(self.config, trainer, self.model, self.data, warnings)
        if self.checkpoint:
            log_info(f"from step {self.checkpoint.step:,} of {self.checkpoint.path}", topic="Resuming")
        log_info()

        if trainer.is_global_zero:
            if trainer.world_size > 1:
                export_run_directory(self.directory)
            self.directory.write_metadata(self.config.settings, self.config.get_code_versions())
            save_sample_images(self.data, self.config.run.samples, self.directory)
            log_settings(trainer, self.config)

        with self.signals.install_handlers(trainer), translate_exceptions(trainer):
            self.signals.defer_exit = trainer.world_size > 1  # the ranks must agree on when to stop
            self.train(trainer)
            best = Checkpoint.read(self.directory.best_checkpoint)
            self.test(trainer, best)

        if trainer.is_global_zero:
            if self.feature_summary:
                self.feature_summary.write(trainer, best)
            write_run_outputs(self.config, trainer, self.data, self.directory, best, warnings)

    def train(self, trainer: Trainer) -> None:
        if self.has_validation and has_pending_probe(self.model):
            self.validate(trainer)  # fits the linear probe, whose head is the first candidate for best.ckpt
            log_info(format_metrics(self.evaluation_recorder.metrics["val"]), topic="Probe")

        trainer.fit(self.model, self.data, ckpt_path=self.checkpoint.path if self.checkpoint else None)

        if not self.has_validation:
            return
        if any(callback.is_average_loaded for callback in get_callbacks(trainer, SWASupport)):
            with log_separately(
                trainer.loggers, "val_swa"
            ):  # SWA loads its average after the last validation
                self.validate(trainer)
            swa_metrics = self.evaluation_recorder.metrics["val"]
            outcome = (
                "best.ckpt is this average"
                if self.best_checkpoint.best_metrics == swa_metrics
                else "not the best"
            )
            log_info(f"{format_metrics(swa_metrics)}; {outcome}", topic="SWA")
        elif self.best_checkpoint.validated_step != trainer.global_step:  # it ended between two validations
            self.validate(trainer)

    def validate(self, trainer: Trainer) -> None:
        """Validate outside `Trainer.fit`. `BestCheckpoint` saves the weights if they are the best so far."""
        with ExitStack() as stack:
            if self.classifier:
                stack.enter_context(self.classifier.enable_calibration())
            trainer.validate(self.model, self.data, verbose=False)

    def test(self, trainer: Trainer, best: Checkpoint) -> None:
        self.model.load_state_dict(best.weights, strict=self.model.strict_loading)
        if self.classifier:
            self.classifier.task.load_state_dict(best.metadata)  # the temperature that was fitted for them
        if len(self.data.splits["test"]) and is_overridden("test_step", self.model):
            with log_separately(trainer.loggers, "test"):
                trainer.test(self.model, self.data, verbose=False)
