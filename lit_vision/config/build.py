"""Builds the DataModule and the model that a `Config` describes."""

from typing import Any

from lightning import LightningModule

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.diff import require_same_network
from lit_vision.config.legacy_layout import require_legacy_layout
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.input_spec import ModelInputSpec
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.splits.lineage import EMPTY_LINEAGE
from lit_vision.metrics.operating_point import OperatingPoint
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.restorable import build_data_arguments
from lit_vision.support.errors import InputError, format_list, format_suggestion, require, require_multiple
from lit_vision.support.image_size import format_size
from lit_vision.support.settings import get_init_parameters
from lit_vision.training.signals import ignore_signals


def build_data_and_model(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[ImageData, LightningModule]:
    """Return the data, and the model: restored from `checkpoint`, initialized from `init_from`, or new.

    The classes flow from the data to the model. The preprocessing and the lineage flow from the model's
    weights back to the data, as one `ModelInputSpec`.
    """
    data = build_data(config, checkpoint)
    weights_checkpoint = checkpoint or config.read_init_checkpoint()
    if weights_checkpoint:
        require_same_network(config, weights_checkpoint, allow_other_class=checkpoint is None)
    build_model = _build_classifier if config.is_classifier else _build_plain_module
    try:
        model, input_spec = build_model(config, data, weights_checkpoint, is_new_run=checkpoint is None)
    except ValueError as error:  # a constructor has rejected a setting
        raise InputError(str(error)) from error

    data.set_input_spec(input_spec)
    if checkpoint and checkpoint.data_state:
        data.load_state_dict(checkpoint.data_state)
    if weights_checkpoint and weights_checkpoint.data_source == config.settings["data"]["source"]:
        input_spec.lineage.require_traceable(data.index)
    return data, model


def build_data_and_classifier(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[ImageData, Classifier]:
    """Like `build_data_and_model`, for the commands that do not support a plain LightningModule."""
    require(
        config.is_classifier, f"this command needs a lit_vision classifier, not {config.model_class.__name__}"
    )
    data, model = build_data_and_model(config, checkpoint)
    assert isinstance(model, Classifier)
    return data, model


def build_data(config: Config, checkpoint: Checkpoint | None = None) -> ImageData:
    arguments = config.get_arguments("data")
    require_multiple("data.batch_size", arguments["batch_size"], "micro_batches", config.run.micro_batches)
    arguments["batch_size"] //= config.run.micro_batches
    data = ImageData(**arguments, worker_init_fn=ignore_signals)
    if checkpoint:
        require_legacy_layout(checkpoint, data, arguments)
    return data


def _build_classifier(
    config: Config, data: ImageData, checkpoint: Checkpoint | None, is_new_run: bool
) -> tuple[LightningModule, ModelInputSpec]:
    model_class: Any = config.model_class
    settings = config.get_arguments("model")
    if checkpoint is None:
        model = model_class.for_data(data, **settings)
    else:
        require(checkpoint.is_classifier, f"{checkpoint.path} does not hold a lit_vision classifier")
        spec = _resolve_input_spec(data, checkpoint, is_new_run)
        arguments = build_data_arguments(spec.classes, spec.preprocess, spec.multi_label)
        model = model_class.build_uninitialized(**arguments, **settings)
        if is_new_run:
            model.initialize_from(checkpoint)
        else:
            model.load_checkpoint_weights(checkpoint)
    if is_new_run:  # a resumed run already has its teacher's lineage, and evaluation needs no teacher
        model.open_teacher(config.trusted)
        model.task.operating_point = build_operating_point(config, model.classes)
    return model, model.get_input_spec()


def build_operating_point(config: Config, classes: list[str]) -> OperatingPoint | None:
    run = config.run
    if run.positive_class is None:
        require(
            run.target_recall is None,
            f"--target_recall needs --positive_class, one of {format_list(classes)}",
        )
        return None
    require(
        run.positive_class in classes,
        f"--positive_class {run.positive_class} is not one of the classes, {format_list(classes)}"
        f"{format_suggestion(run.positive_class, classes)}",
    )
    positive_index = classes.index(run.positive_class)
    return OperatingPoint(run.positive_class, positive_index, run.target_recall, run.recall_confidence)


def _build_plain_module(
    config: Config, data: ImageData, checkpoint: Checkpoint | None, is_new_run: bool
) -> tuple[LightningModule, ModelInputSpec]:
    """Build any LightningModule. It receives `classes`, `preprocess` or `multi_label` if it declares them."""
    spec = _resolve_input_spec(data, checkpoint, is_new_run)
    data_arguments = {"classes": spec.classes, "preprocess": spec.preprocess, "multi_label": spec.multi_label}
    parameters = get_init_parameters(config.model_class)
    arguments = {name: value for name, value in data_arguments.items() if name in parameters}
    model = config.model_class(**arguments, **config.get_arguments("model"))
    if checkpoint:
        try:
            model.load_state_dict(checkpoint.weights, strict=model.strict_loading)
        except RuntimeError as error:
            raise InputError(f"{checkpoint.path} holds another network: {error}") from error
    return model, spec


def _resolve_input_spec(data: ImageData, checkpoint: Checkpoint | None, is_new_run: bool) -> ModelInputSpec:
    if checkpoint is None:
        return ModelInputSpec(data.classes, data.preprocess, data.index.multi_label, EMPTY_LINEAGE)
    stored_preprocess = Preprocess(**checkpoint.preprocess)
    preprocess = data.resolve_preprocess(stored_preprocess, keep_white_level=not is_new_run)
    if is_new_run:
        return ModelInputSpec(data.classes, preprocess, data.index.multi_label, checkpoint.lineage)
    require(
        preprocess.size == stored_preprocess.size,
        f"the checkpoint is for {format_size(stored_preprocess.size)} px, "
        f"not data.image_size {format_size(preprocess.size)}; "
        "to train it at another size, use fit --init_from",
    )
    return ModelInputSpec(checkpoint.classes, preprocess, checkpoint.multi_label, checkpoint.lineage)
