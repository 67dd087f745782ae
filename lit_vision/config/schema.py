"""The settings of a run, as plain values and as constructor arguments."""

import pkgutil
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace
from lightning import LightningModule, seed_everything

from lit_vision.checkpoint.allowlist import require_trusted
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.checkpoint.paths import resolve_weights_path
from lit_vision.config.serialization import dump_plain_values
from lit_vision.config.trust import find_custom_modules, format_trust_flags
from lit_vision.data.factory import resolve_source_path
from lit_vision.metrics.monitor import Monitor
from lit_vision.metrics.operating_point import DEFAULT_RECALL_CONFIDENCE
from lit_vision.modules.backbone_selection import Selection
from lit_vision.modules.classifier import Classifier, get_task_class
from lit_vision.support.errors import InputError, require, require_range
from lit_vision.support.settings import AffectsNumerics, InitOnly, RuntimeOnly, get_init_parameters
from lit_vision.training.provenance import CodeVersions, get_code_versions

INVOCATION_KEYS = ("ckpt_path", "run_dir", "trust", "output", "overwrite")  # not part of the experiment
OPTIONAL_SECTIONS = ("optimizer", "lr_scheduler")


@dataclass
class RunConfig:
    """The top-level settings of a run.

    Args:
        seed_everything: The seed for the weights, the sample order and the augmentation.
        init_from: Start a new run from the weights of this checkpoint or run directory.
        monitor: The validation metric that selects best.ckpt; a classifier's default is val/acc or val/map.
        monitor_mode: Whether the lowest or the highest value of a custom monitor is best.
        ema: Evaluate and save an exponential moving average of the weights, with this decay.
        hard_examples: Make each epoch this fraction of the training images, mostly those of highest loss.
        cpu_bf16: Make bf16 the default precision on a CPU that has native bf16 instructions.
        micro_batches: Save memory by splitting each batch into this many forward passes.
        save_minutes: Write last.ckpt at least this often, in addition to the end of each epoch.
        auto_epochs: The fewest and most epochs, if trainer.max_epochs is null; harder data gets more.
        samples: Save this many held-out images in the run directory.
        target_recall: Fit a threshold on validation, at which positive_class has at least this recall.
        positive_class: The class of target_recall and of the metric average_precision.
        recall_confidence: The probability with which the threshold meets target_recall on new images.
    """

    seed_everything: int = 0
    init_from: InitOnly[str | None] = None
    monitor: str = ""
    monitor_mode: Literal["min", "max"] | None = None
    ema: float | None = None
    hard_examples: float | None = None
    cpu_bf16: AffectsNumerics[bool] = False
    micro_batches: int = 1
    save_minutes: RuntimeOnly[float] = 5.0
    auto_epochs: RuntimeOnly[tuple[int, int] | None] = None
    samples: RuntimeOnly[int] = 0
    target_recall: float | None = None
    positive_class: str | None = None
    recall_confidence: float = DEFAULT_RECALL_CONFIDENCE

    def __post_init__(self) -> None:
        require_range(0, 2**32 - 1, seed_everything=self.seed_everything)
        require_range(0, samples=self.samples, save_minutes=self.save_minutes)
        require_range(0, 0.999999, ema=self.ema)
        require_range(0.01, 1, hard_examples=self.hard_examples)
        require_range(1, micro_batches=self.micro_batches)
        require_range(0.01, 0.9999, target_recall=self.target_recall)
        require_range(0.5, 0.9999, recall_confidence=self.recall_confidence)
        if self.auto_epochs is not None:
            min_epochs, max_epochs = self.auto_epochs
            require(
                1 <= min_epochs <= max_epochs,
                f"auto_epochs must be [MIN, MAX] with 1 <= MIN <= MAX, not {list(self.auto_epochs)}",
            )


class Config:
    """A parsed command line.

    Args:
        recipe: The name of the first config file.
        checkpoint: The checkpoint of --ckpt_path.
        init_checkpoint: The checkpoint of --init_from, if parsing has already read it.
        trusted: The modules that a checkpoint may import.
        selection: The probes that have resolved `model.name auto` or `auto_epochs`.
    """

    def __init__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        recipe: str,
        checkpoint: Checkpoint | None,
        init_checkpoint: Checkpoint | None,
        trusted: list[str],
        selection: Selection | None = None,
    ) -> None:
        self.selection = selection
        self.parser = parser
        self.namespace = namespace
        self.recipe = recipe
        self.checkpoint = checkpoint
        self.run_dir = Path(namespace.run_dir).expanduser() if namespace.run_dir else None
        self.output: Path | None = namespace.output.expanduser() if namespace.get("output") else None
        self.overwrite = bool(namespace.get("overwrite"))
        self.model_class: type[LightningModule] = pkgutil.resolve_name(namespace.model.class_path)
        self.is_classifier = issubclass(self.model_class, Classifier)
        self.has_builtin_schedule = self.model_class.configure_optimizers is Classifier.configure_optimizers

        _normalize(namespace)
        self.settings = _dump_settings(parser, namespace)  # plain values, as in a run's config.yaml
        self.run = RunConfig(**{name: self.settings[name] for name in get_init_parameters(RunConfig)})
        self.custom_modules = find_custom_modules(self.settings)
        self.trusted = list(dict.fromkeys([*trusted, *self.custom_modules]))
        self._init_checkpoint = init_checkpoint

    @cached_property
    def instantiated(self) -> Namespace:
        """The settings with each nested `class_path`, such as a callback, replaced by an instance."""
        seed_everything(self.run.seed_everything, workers=True, verbose=False)  # before any constructor runs
        try:
            return self.parser.instantiate_classes(self.namespace)
        except ValueError as error:
            raise InputError(str(error)) from error

    def get_arguments(self, section: Literal["model", "data", "trainer"]) -> dict[str, Any]:
        """Return the keyword arguments for the constructor of `section`."""
        arguments = self.instantiated[section]
        if section != "model":
            return dict(vars(arguments))
        return dict(vars(arguments.get("init_args") or Namespace())) | arguments.get("dict_kwargs", {})

    def read_init_checkpoint(self) -> Checkpoint | None:
        if self._init_checkpoint or not self.run.init_from:
            return self._init_checkpoint
        return Checkpoint.read(Path(self.run.init_from))

    def build_monitor(self) -> Monitor | None:
        if not self.run.monitor:
            return None
        return Monitor(self.run.monitor, self.run.monitor_mode, self.is_classifier)

    def with_overrides(self, overrides: dict[str, Any], selection: Selection | None = None) -> Config:
        """Return a config with these values, by flag name, and with nothing instantiated yet."""
        namespace = self.namespace.clone()
        for name, value in overrides.items():
            namespace[name.replace("model.", "model.init_args.")] = value
        return Config(
            self.parser,
            namespace,
            self.recipe,
            self.checkpoint,
            self._init_checkpoint,
            self.trusted,
            selection,
        )

    def with_defaults(self, stored_settings: dict[str, Any]) -> dict[str, Any]:
        """Return a checkpoint's settings in the form of `settings`, with defaults for those that it lacks."""
        require_trusted(find_custom_modules(stored_settings), self.trusted)
        namespace = self.parser.parse_object(deepcopy(stored_settings))
        _normalize(namespace, resolve_model=False)
        return _dump_settings(self.parser, namespace)

    def get_trust_flags(self) -> list[str]:
        """Return the flags that `fit` needs to resume this run from a checkpoint."""
        return format_trust_flags(self.settings)

    def get_code_versions(self) -> CodeVersions:
        return get_code_versions(self.custom_modules)


def _normalize(namespace: Namespace, resolve_model: bool = True) -> None:
    """Make paths absolute, and replace defaults and aliases with what they currently mean."""
    namespace.data.source = resolve_source_path(namespace.data.source)
    model_class = pkgutil.resolve_name(namespace.model.class_path)
    if namespace.init_from:
        namespace.init_from = resolve_weights_path(namespace.init_from)
    if not issubclass(model_class, Classifier):
        return
    if namespace.target_recall:  # selecting by a metric that depends on the threshold would bias it upward
        namespace.monitor = namespace.monitor or "val/calibrated_loss"
    namespace.monitor = (
        namespace.monitor or f"val/{get_task_class(namespace.data.multi_label).primary_metric}"
    )
    model_arguments = vars(namespace.model.init_args)
    for name in ("weights", "teacher"):
        if isinstance(model_arguments.get(name), str):
            model_arguments[name] = resolve_weights_path(model_arguments[name])
    if resolve_model:
        model_arguments |= model_class.resolve_settings(model_arguments)


def _dump_settings(parser: ArgumentParser, namespace: Namespace) -> dict[str, Any]:
    settings = dump_plain_values(parser, namespace)
    settings["model"].setdefault("init_args", {})
    return {
        name: value
        for name, value in settings.items()
        if name not in INVOCATION_KEYS and not (name in OPTIONAL_SECTIONS and value is None)
    }
