"""The LightningModule that all classifiers share: the steps, the metrics, the optimizer and its schedule."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Literal, Self, cast

import torch
from lightning.pytorch.utilities.types import LRSchedulerConfigType, OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_vision.callbacks.class_weights import BalancedClassWeights
from lit_vision.callbacks.classifier_setup import ClassifierSetup
from lit_vision.callbacks.distillation import Distillation
from lit_vision.callbacks.linear_probe import LinearProbe
from lit_vision.callbacks.train_accuracy import CleanTrainAccuracy
from lit_vision.checkpoint.migrations import add_missing_parameter_groups
from lit_vision.data.datamodule import Batch, ImageData
from lit_vision.data.input_spec import ModelInputSpec
from lit_vision.data.preprocess import Preprocess, require_full_range
from lit_vision.metrics.ranking import RANKING_METRICS
from lit_vision.metrics.results import Result
from lit_vision.modules.callback_mixin import ModelCallbacksMixin
from lit_vision.modules.evaluation import Evaluator
from lit_vision.modules.multilabel_task import MultilabelTask
from lit_vision.modules.restorable import RestorableModule, build_data_arguments
from lit_vision.modules.task import Task
from lit_vision.optim.groups import build_parameter_groups
from lit_vision.optim.muon import Muon
from lit_vision.optim.schedule import Schedule, StepScheduler, compute_lr_multiplier
from lit_vision.support.errors import format_list, require, require_range
from lit_vision.support.lightning_compat import get_current_batch_size
from lit_vision.support.plugins import instantiate, resolve_callable
from lit_vision.support.precision import full_precision
from lit_vision.support.settings import Arguments, ImportPath, Relocatable, RuntimeOnly, Training
from lit_vision.training.hardware import get_pending_scaler


class Classifier(ModelCallbacksMixin, RestorableModule):
    """Trains and evaluates `net`, which a subclass builds, and which maps normalized images to logits.

    `task` defines the loss and the metrics. The base classes attach `model_callbacks` to the Trainer, and
    save and restore the model. An annotation such as `Training[float]` is a plain float, tagged with what a
    change of the setting affects: `Training` ones may differ under --init_from, `RuntimeOnly` ones on resume,
    and a `Relocatable` file may move.
    """

    net: nn.Module
    mean: Tensor
    std: Tensor
    probe: LinearProbe | None = None  # a subclass with pretrained weights may set it

    def __init__(
        self,
        classes: list[str],
        preprocess: Preprocess | dict[str, Any],
        lr: Training[float] = 5e-4,
        min_lr: Training[float] = 1e-5,
        warmup: Training[float] = 0.05,
        schedule: Training[Schedule] = "cosine",
        muon_lr: Training[float | None] = None,
        weight_decay: Training[float] = 0.05,
        label_smoothing: Training[float] = 0.0,
        loss: Training[ImportPath] = None,
        loss_args: Training[Arguments] = None,
        optimizer: Training[ImportPath] = None,
        optimizer_args: Training[Arguments] = None,
        compile: RuntimeOnly[bool] = False,
        muon_args: Training[Arguments] = None,
        norm_bias_lr: Training[float | None] = None,
        teacher: Relocatable[str | None] = None,
        teacher_weight: Training[float] = 0.5,
        teacher_temperature: Training[float] = 4.0,
        multi_label: bool = False,
        class_weights: Training[Literal["balanced"] | None] = None,
    ) -> None:
        """Set up training.

        Args:
            classes: The class names, in the order of the logits.
            preprocess: The input size, resize mode and normalization.
            lr: The peak learning rate.
            min_lr: The learning rate at the last step.
            warmup: The fraction of the run over which the learning rate rises to its peak.
            schedule: How the learning rate decays after the warm-up.
            muon_lr: Train hidden matrices and kernels with Muon at this peak rate; null uses AdamW for all.
            weight_decay: Decoupled weight decay, on matrices and kernels only.
            label_smoothing: The fraction of each target that is spread over all classes.
            loss: A custom training loss of logits and (batch, classes) targets, such as my_file.my_loss.
            loss_args: Keyword arguments for loss.
            optimizer: Another optimizer class, such as torch.optim.SGD, that uses lr and weight_decay.
            optimizer_args: Keyword arguments for optimizer.
            compile: Compile the training step with torch.compile.
            muon_args: Muon's momentum, iterations, even_rows and kernel_rate; see optim/muon.py.
            norm_bias_lr: The peak learning rate for the biases of batch norms; null uses lr.
            teacher: A checkpoint or run directory to distill from.
            teacher_weight: The weight of the distillation loss; the label loss has the rest.
            teacher_temperature: The softmax temperature of the distillation loss.
            multi_label: Whether an image can have any number of labels.
            class_weights: balanced weights each class's training loss by its inverse frequency.
        """
        super().__init__(classes, preprocess)
        require(lr > 0, f"lr must be above 0, not {lr}")
        require_range(0, min_lr=min_lr, muon_lr=muon_lr, norm_bias_lr=norm_bias_lr, weight_decay=weight_decay)
        require_range(0, 1, warmup=warmup, label_smoothing=label_smoothing)
        require(not (muon_lr and optimizer), "muon_lr and optimizer conflict; add --model.muon_lr null")
        require(not (class_weights and loss), "class_weights cannot weight a custom loss; use data.balance")
        require(not (class_weights and multi_label), "class_weights needs single labels; use data.balance")
        self.balances_classes = class_weights == "balanced"
        self.lr = lr
        self.min_lr = min_lr
        self.muon_lr = muon_lr
        self.norm_bias_lr = norm_bias_lr
        self.weight_decay = weight_decay
        self.warmup = warmup
        self.schedule = schedule
        self.use_compile = compile

        # Build each optimizer once now, so that a wrong argument fails before the run starts.
        self.build_muon = partial(instantiate, "muon", Muon, muon_args)
        self.build_muon([{"params": []}], bf16=False, fused=None)
        self.build_custom_optimizer = None
        if optimizer:
            self.build_custom_optimizer = partial(instantiate, "optimizer", optimizer, optimizer_args)
            self.build_custom_optimizer([nn.Parameter(torch.zeros(2, 2))], lr=lr, weight_decay=weight_decay)

        custom_loss = None if loss is None else resolve_callable("loss", loss, loss_args)
        self.task = get_task_class(multi_label)(len(classes), label_smoothing, custom_loss)
        # Each evaluator holds the MetricCollection from `task.build_metrics()`.
        self.evaluators = nn.ModuleDict(
            {"val_metrics": Evaluator(self.task), "test_metrics": Evaluator(self.task)}
        )
        self.results: dict[str, Result] = {}  # the metrics and predictions of the latest pass, by split

        # The teacher is a callback that holds the frozen model, and computes the distillation loss.
        self.teacher = Distillation(teacher, teacher_weight, teacher_temperature) if teacher else None
        self.model_callbacks = [ClassifierSetup(), CleanTrainAccuracy()]
        if self.teacher:
            self.model_callbacks.append(self.teacher)
        if class_weights:
            self.model_callbacks.append(BalancedClassWeights())

        self.register_buffer("mean", 255 * torch.tensor(self.preprocess.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(self.preprocess.std).view(3, 1, 1), persistent=False)
        self._check_range = True
        self._calibrate_in_validate = False

    @classmethod
    def for_data(cls, data: ImageData, **settings: Any) -> Self:
        """Build a model with the classes of `data`, and preprocessing that suits both it and the weights."""
        preprocess = data.resolve_preprocess(cls.get_pretrained_preprocess(settings))
        return cls(**build_data_arguments(data.classes, preprocess, data.index.multi_label), **settings)

    @classmethod
    def get_pretrained_preprocess(cls, settings: dict[str, Any]) -> Preprocess | None:
        """Return the preprocessing of the pretrained weights that `settings` select, if there are any."""
        return None

    @property
    def head(self) -> nn.Module:
        """The layer that outputs the logits."""
        layers = [module for module in self.net.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
        candidates = [layer for layer in layers if len(layer.weight) == len(self.classes)]
        return candidates[-1] if candidates else nn.Identity()

    def describe(self) -> str:
        return type(self.net).__name__

    def count_pending_parameters(self) -> int:
        """Return the number of trainable parameters that exist only during `fit`, such as LoRA's."""
        return 0

    # Training

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for (batch, 3, size, size) images in [0, 255], of any dtype."""
        return self.net(self.normalise(images))

    def normalise(self, images: Tensor) -> Tensor:
        # The range check forces a host-device sync, so training runs it only in the first step.
        if (
            self._check_range
            and not torch.compiler.is_compiling()
            and not (self.training and self.global_step)
        ):
            require_full_range(images)
        return (images.to(self.mean.dtype) - self.mean) / self.std

    @contextmanager
    def skip_range_check(self) -> Iterator[None]:
        """Disable the check in `normalise`, for images that are known to be in [0, 255]."""
        self._check_range = False
        try:
            yield
        finally:
            self._check_range = True

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        logits = self(images)
        loss = self.task.loss(logits, targets)
        return self.teacher.blend(loss, logits, images) if self.teacher else loss

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Return the loss. `TrainingMetricsLogger` logs its running mean as train/loss."""
        require(
            isinstance(batch[0], Tensor),
            "a batch must be (images, targets); for several loaders, override training_step",
        )
        images, targets = batch
        if not self.use_compile:
            return self.loss(images, targets)
        if self.global_step == 0:
            require_full_range(images)
        return self._compiled_loss(images, targets)

    @cached_property
    def _compiled_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        # Compiling a method instead of the module keeps the checkpoint's keys, and leaves evaluation eager.
        # CUDA graphs reuse the memory of the gradients in every pass, so they cannot accumulate.
        use_cuda_graphs = self.trainer.accumulate_grad_batches == 1 and self.trainer.world_size == 1
        return torch.compile(self.loss, mode="reduce-overhead" if use_cuda_graphs else None, dynamic=False)

    # Evaluation

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Update the metrics, and return the logits so that a subclass can log its own."""
        return self.evaluate_batch(
            _get_split_name("val", self.trainer.val_dataloaders, dataloader_idx), *batch
        )

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.evaluate_batch(
            _get_split_name("test", self.trainer.test_dataloaders, dataloader_idx), *batch
        )

    def predict_step(self, batch: Batch | Tensor, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return calibrated probabilities, shape (batch, classes). The batch may omit the labels."""
        images = batch if isinstance(batch, Tensor) else batch[0]
        with full_precision(self.device):
            return self.task.compute_probabilities(self(images))

    def evaluate_batch(self, split: str, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.compute_evaluation_logits(split, images, labels)
        self.get_evaluator(split).update(logits, labels)
        return logits

    def compute_evaluation_logits(self, split: str, images: Tensor, labels: Tensor) -> Tensor:
        """Return fp32 logits, as `predict` and an export do. Only validation on a GPU uses autocast."""
        with full_precision(self.device) if self.trainer.testing or images.is_cpu else nullcontext():
            return self(images)

    def get_evaluator(self, split: str) -> Evaluator:
        if f"{split}_metrics" not in self.evaluators:
            self.evaluators[f"{split}_metrics"] = Evaluator(self.task).to(self.device)
        return cast(Evaluator, self.evaluators[f"{split}_metrics"])

    def on_validation_epoch_end(self) -> None:
        self._log_results()

    def on_test_epoch_end(self) -> None:
        self._log_results()

    def _log_results(self) -> None:
        """Compute, store and log the metrics of each split that this pass has evaluated."""
        should_calibrate = self.trainer.state.fn == "fit" or self._calibrate_in_validate
        for split in [key.removesuffix("_metrics") for key in self.evaluators]:
            evaluator = self.get_evaluator(split)
            if evaluator.batch_count and not self.trainer.sanity_checking:
                result = self.results[split] = evaluator.compute(
                    calibrate=should_calibrate and split == "val"
                )
                # The "train" split is `CleanTrainAccuracy`'s sample; train/loss is the training loss instead.
                for name in [self.task.primary_metric] if split == "train" else result.metrics:
                    # The evaluator has already reduced over the ranks.
                    super().log(f"{split}/{name}", float(result.metrics[name]), rank_zero_only=True)
        self.reset_evaluators()

    def reset_evaluators(self) -> None:
        for evaluator in self.evaluators.values():
            cast(Evaluator, evaluator).reset()

    @contextmanager
    def enable_calibration(self) -> Iterator[None]:
        """Make `Trainer.validate` fit the temperature, as validation during `fit` always does."""
        self._calibrate_in_validate = True
        try:
            yield
        finally:
            self._calibrate_in_validate = False

    def log(self, name: str, *args: Any, **options: Any) -> None:
        """Log as Lightning does, but in evaluation always as one mean over the entire pass and all ranks."""
        split, _, key = name.partition("/")
        if split in ("val", "test") and key in RANKING_METRICS:  # many subclasses log their own AUROC
            key = f"own_{key}"
            name = f"{split}/{key}"
        is_builtin = split in ("val", "test") and key in ("acc", *self.task.metric_names)
        require(not is_builtin, f"{name} is a built-in metric; log under another name")
        if self.trainer.evaluating or self.trainer.sanity_checking:
            options |= {"on_step": False, "on_epoch": True}
            options.setdefault("sync_dist", not options.get("rank_zero_only"))
            # With an integer, Lightning would round down the mean count of the ranks, and inflate the value.
            options["batch_size"] = float(options.get("batch_size") or get_current_batch_size(self.trainer))
        super().log(name, *args, **options)

    # Optimization

    def get_lr_scales(self) -> dict[str, float]:
        """Return a factor on the learning rate for any parameters of `net`, by name."""
        return {}

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return build_parameter_groups(
            self,
            self.net,
            self.head,
            lr=self.lr,
            weight_decay=self.weight_decay,
            lr_scales=self.get_lr_scales(),
            muon_lr=self.muon_lr,
            norm_bias_lr=self.norm_bias_lr,
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = self.get_parameter_groups()
        # In fp16, a fused optimizer must skip overflowed steps by itself, which Muon's own step does not.
        fused = None if self.trainer.precision == "16-mixed" else True
        if self.build_custom_optimizer:
            optimizer = self.build_custom_optimizer(groups, lr=self.lr, weight_decay=self.weight_decay)
        elif self.muon_lr:
            optimizer = self.build_muon(groups, bf16=self.trainer.precision == "bf16-mixed", fused=fused)
        else:
            optimizer = torch.optim.AdamW(groups, fused=fused)
        return {"optimizer": optimizer, "lr_scheduler": self.build_scheduler(optimizer)}

    def build_scheduler(self, optimizer: Optimizer, peak_lr: float | None = None) -> LRSchedulerConfigType:
        """Return the per-step warm-up and decay, from `peak_lr` (by default `self.lr`) to `min_lr`."""
        total_steps = int(self.trainer.estimated_stepping_batches)
        initial_lr = self.lr

        def get_multiplier(step: int) -> float:
            final_multiplier = min(1, self.min_lr / (peak_lr or self.lr))
            multiplier = compute_lr_multiplier(
                step, total_steps, self.warmup, final_multiplier, self.schedule
            )
            return self.lr / initial_lr * multiplier  # `Tuner.lr_find` may change `self.lr` later

        return {"scheduler": StepScheduler(optimizer, get_multiplier), "interval": "step"}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip directly, because under mixed precision Lightning rejects clipping for a fused optimizer."""
        if not gradient_clip_val:
            return
        if scaler := get_pending_scaler(self.trainer, optimizer):  # in fp16 the gradients may still be scaled
            scaler.unscale_(optimizer)
        clip = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
        optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        clip([parameter for parameter in self.parameters() if parameter in optimized], gradient_clip_val)

    # Data and checkpoints. `lineage` lists the samples that these weights have been trained or validated on.

    def get_input_spec(self, training: bool = False) -> ModelInputSpec:
        """Return what `ImageData` needs to know. For training, the lineage includes the teacher's."""
        if training:
            self.open_teacher()
        return ModelInputSpec(self.classes, self.preprocess, self.task.multi_label, self.lineage)

    def open_teacher(self, trust: Collection[str] = ()) -> None:
        """Load the teacher, if there is one. `fit` does so too, but trusts no custom code."""
        if self.teacher and not self.teacher.is_loaded:
            self.teacher.load(self, partial(Classifier.restore, trust=trust))
            if self.teacher_hash != self.teacher.hash:
                self.teacher_hash = self.teacher.hash
                self.lineage += self.teacher.model.lineage

    def prepare_for_training(self) -> None:
        require(
            not self.unrestored_settings,
            f"this model was restored without its {format_list(self.unrestored_settings)}; "
            "to train it, pass that to `restore`",
        )
        self.open_teacher()
        if not self.training:  # Lightning would leave a restored model in evaluation mode
            self.train()

    def record_lineage(self, data: ImageData) -> None:
        """Add each sample's content hash and split to `lineage`, which the checkpoint stores."""
        self.lineage = data.get_training_lineage()

    def get_metadata(self) -> dict[str, Any]:
        result = self.results.get("val")
        return super().get_metadata() | {
            "val": result.metrics if result else None,
            "val_images": result.state_dict() if result else None,  # the per-sample predictions
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        add_missing_parameter_groups(checkpoint, self.get_parameter_groups())


def get_task_class(multi_label: bool) -> type[Task]:
    return MultilabelTask if multi_label else Task


def _get_split_name(stage: str, loaders: Any, loader_index: int) -> str:
    """Return the prefix of a loader's metrics: "val", then "val_1", or "val_KEY" for a dict of loaders."""
    if loader_index == 0:
        return stage
    return f"{stage}_{list(loaders)[loader_index] if isinstance(loaders, Mapping) else loader_index}"
