"""The LightningCLI that runs `fit`, `validate` and `test`."""

import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from jsonargparse import Namespace
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.commands.evaluate import EvaluationRun
from lit_vision.commands.fit import FitRun
from lit_vision.commands.process import configure_process, exit_on_error
from lit_vision.config.arguments import (
    DEFAULT_MODEL,
    DESCRIPTION,
    USAGE,
    add_report_arguments,
    add_run_arguments,
)
from lit_vision.config.auto_settings import (
    apply_selection,
    has_auto_settings,
    inherit_run_settings,
    run_selection,
)
from lit_vision.config.build import build_data_and_model
from lit_vision.config.loading import parse_config
from lit_vision.config.monitor_check import require_logged_monitor
from lit_vision.config.optimizers import override_optimizers
from lit_vision.config.parser import CommandParser
from lit_vision.config.resume_check import check_run_directory
from lit_vision.config.schema import Config
from lit_vision.config.validation import validate_run, validate_trainer_arguments
from lit_vision.data.datamodule import ImageData
from lit_vision.reporting.console_summary import print_run_summary
from lit_vision.support.console import log_info
from lit_vision.support.errors import require
from lit_vision.support.plugins import get_import_path
from lit_vision.support.settings import get_signature
from lit_vision.training.distributed import DataBarrier
from lit_vision.training.resume import (
    choose_run_directory,
    find_resume_checkpoint,
    is_launched_by_run,
    print_resume_hint_on_error,
)
from lit_vision.training.trainer import build_trainer, to_list

SUBCOMMANDS = ("fit", "validate", "test")


class VisionCLI(LightningCLI):
    """A LightningCLI with recipes by name, a checkpoint's settings as defaults, and a run directory.

    As in LightningCLI, `config` holds the parsed arguments. `experiment` holds them as a `Config`.

    Args:
        model_class: The default for --model.
        datamodule_class: Only `ImageData` is supported.
        args: The arguments, instead of `sys.argv`. Errors are then raised instead of printed.
        options: LightningCLI's other arguments, such as `trainer_defaults` or `run`.
    """

    def __init__(
        self,
        model_class: type[LightningModule] | None = None,
        datamodule_class: type[ImageData] = ImageData,
        *,
        args: list[str] | None = None,
        **options: Any,
    ) -> None:
        require(datamodule_class is ImageData, "VisionCLI uses ImageData; for other data, set data.reader")
        require(isinstance(args, list | None), "args must be a list of command-line arguments")
        self.start_time = time.monotonic()
        self.argv = sys.argv[1:] if args is None else args
        self.script = sys.argv[0] if args is None else None  # whose entry point this is
        with ExitStack() as self.resources:
            if self.script:
                self.resources.enter_context(exit_on_error())
                self.resources.enter_context(configure_process())
            # The run directory saves the config, and a classifier saves its own hyperparameters.
            defaults: dict[str, Any] = {
                "parser_class": CommandParser,
                "save_config_callback": None,
                "load_from_checkpoint_support": False,
            }
            super().__init__(model_class, datamodule_class, args=self.argv, **defaults | options)

    # Parsing

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Return only the requested subcommand, because each one's parser takes time to build."""
        names = [name for name in SUBCOMMANDS if [name] == self.argv[:1]] or SUBCOMMANDS
        data_arguments = {"model", "train_dataloaders", "val_dataloaders", "dataloaders", "datamodule"}
        skipped = data_arguments | {"ckpt_path", "weights_only", "verbose"}
        return {name: skipped & set(get_signature(getattr(Trainer, name)).parameters) for name in names}

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add nothing, because --seed_everything is a field of `RunConfig`."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        default_model = get_import_path(self.model_class) if self.model_class else DEFAULT_MODEL
        add_run_arguments(cast(CommandParser, parser), default_model, cast(type[Trainer], self.trainer_class))
        if self.argv[:1] in (["validate"], ["test"]):
            add_report_arguments(parser)
        trainer_defaults = {
            name: value for name, value in self.trainer_defaults.items() if name != "callbacks"
        }
        parser.set_defaults({f"trainer.{name}": value for name, value in trainer_defaults.items()})
        if not isinstance(self.seed_everything_default, bool):  # a run always has a fixed seed
            parser.set_defaults({"seed_everything": self.seed_everything_default})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        if not hasattr(self, "_subcommand_parsers"):  # run=False
            self.experiment = parse_config("fit", self.argv, parser)
            self.config = self.experiment.namespace
            return
        subcommand, *arguments = self.argv or ["--help"]
        if subcommand in ("-h", "--help"):
            parser.parse_args([subcommand])
        require(
            subcommand in SUBCOMMANDS, f"the first argument must be fit, validate or test, not {subcommand}"
        )
        subparser = self._parser(subcommand)
        # It parses on its own, over a checkpoint's settings, so it must also handle --print_config itself.
        del vars(subparser)["parent_parser"]
        subparser.prog = f"lit-vision {subcommand}"
        subparser.usage = USAGE
        subparser.description = DESCRIPTION
        self.experiment = parse_config(subcommand, arguments, subparser)
        self.config = Namespace({"subcommand": subcommand, subcommand: self.experiment.namespace})

    def _parse_ckpt_path(self) -> None:
        """Do nothing. LightningCLI would let the checkpoint's hyperparameters override the command line."""

    # Instantiation

    def before_instantiate_classes(self) -> None:
        experiment = self.experiment
        self.checkpoint = experiment.checkpoint
        if self.subcommand == "fit":
            self.run_directory = choose_run_directory(
                experiment.run_dir, experiment.checkpoint, experiment.recipe
            )
            self.resources.enter_context(self.run_directory.lock_directory())
        elif self.subcommand:
            self.evaluation_run = EvaluationRun(
                experiment, "val" if self.subcommand == "validate" else "test"
            )
        if self.subcommand:
            self.data_barrier = DataBarrier()  # under torchrun or srun, the ranks wait for each other's scan
        if self.subcommand == "fit":
            self.checkpoint = find_resume_checkpoint(self.run_directory, experiment.checkpoint)
            require_logged_monitor(experiment, self._get_script_callback_classes())
            self._set_experiment(self._resolve_auto_settings())
            validate_trainer_arguments(self.experiment)
        elif self.subcommand is None:
            self._set_experiment(apply_selection(experiment, run_selection(experiment)))

    def _get_script_callback_classes(self) -> list[type]:
        """Return the classes of the callbacks that a script adds to those of the config."""
        classes = [type(callback) for callback in to_list(self.trainer_defaults.get("callbacks"))]
        if self._parser(self.subcommand).callback_keys:  # not instantiated yet, so assume any behavior
            classes.append(LambdaCallback)
        return classes

    def _resolve_auto_settings(self) -> Config:
        """Resolve `model.name auto` and `auto_epochs` once for a run, and identically on all its ranks."""
        experiment = self.experiment
        if is_launched_by_run():  # rank 0 has written config.yaml
            return inherit_run_settings(experiment, self.run_directory.read_settings(), None)
        if checkpoint := self.checkpoint or Checkpoint.read_if_intact(self.run_directory.best_checkpoint):
            return inherit_run_settings(experiment, checkpoint.config, checkpoint.metadata.get("selection"))
        if not has_auto_settings(experiment):
            return experiment
        return apply_selection(experiment, self.data_barrier.broadcast(partial(run_selection, experiment)))

    def _set_experiment(self, experiment: Config) -> None:
        self.experiment = experiment
        if self.subcommand:
            self.config[self.subcommand] = experiment.namespace
        else:
            self.config = experiment.namespace

    def instantiate_classes(self) -> None:
        """Build the data before the model, which needs its classes, and then the Trainer."""
        experiment = self.experiment
        self.config_init = (
            Namespace({self.subcommand: experiment.instantiated})
            if self.subcommand
            else experiment.instantiated
        )
        self.datamodule, self.model = build_data_and_model(experiment, self.checkpoint)
        if self.subcommand == "fit":
            validate_run(experiment, self.model, self.datamodule, is_resuming=self.checkpoint is not None)
        if self.subcommand in ("fit", None):
            override_optimizers(experiment, self.model, build_trainer_config=self.configure_optimizers)
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        arguments = self.experiment.get_arguments("trainer") | kwargs
        arguments["callbacks"] = [
            *to_list(arguments["callbacks"]),
            *(self.experiment.instantiated[key] for key in self._parser(self.subcommand).callback_keys),
            *to_list(self.trainer_defaults.get("callbacks")),
        ]
        trainer_class = cast(type[Trainer], self.trainer_class)
        if self.subcommand is None:  # run=False gives a plain Trainer, without a run directory
            run = self.experiment.run
            for name in ("ema", "hard_examples"):
                require(
                    not getattr(run, name),
                    f"{name} needs the fit subcommand; with run=False, add --{name} null",
                )
            arguments["accumulate_grad_batches"] *= run.micro_batches
            return trainer_class(**arguments)
        if self.subcommand != "fit":
            return build_trainer(arguments, trainer_class=trainer_class)
        self.fit_run = FitRun(
            self.experiment, self.model, self.datamodule, self.run_directory, self.checkpoint, self.start_time
        )
        return self.fit_run.build_trainer(arguments, trainer_class)

    # Subcommands

    def fit(self, model: LightningModule, datamodule: ImageData) -> None:
        experiment = self.experiment
        is_finished = check_run_directory(experiment, self.run_directory, self.checkpoint, datamodule)
        self.data_barrier.synchronize(datamodule)
        if is_finished:
            log_info("This run is already finished. To extend it, raise --trainer.max_epochs.")
        else:
            with print_resume_hint_on_error(self.run_directory, experiment.get_trust_flags(), self.script):
                self.fit_run.run(self.trainer)
        print_run_summary(experiment, self.run_directory, datamodule)

    def validate(self, model: LightningModule, datamodule: ImageData) -> None:
        self.evaluation_run.run(self.trainer, model, datamodule, self.data_barrier)

    test = validate
