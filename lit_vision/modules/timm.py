"""Any timm network as a classifier, usually fine-tuned from pretrained weights."""

import math
import warnings
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lit_vision.callbacks.linear_probe import LinearProbe
from lit_vision.callbacks.lora import LR_SCALE, LoRA, get_adapter_names
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.data.datamodule import ImageData
from lit_vision.data.preprocess import Preprocess
from lit_vision.metrics.low_margin import LowMarginRecompute
from lit_vision.modules import timm_lora, timm_nets, timm_preprocess, timm_weights
from lit_vision.modules.backbone_selection import AUTO, build_candidates, select_backbone
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.selection_summary import print_selection_with_warnings
from lit_vision.nets.cpu_kernels import apply_cpu_kernels
from lit_vision.support.errors import InputError, require, require_range
from lit_vision.support.settings import Arguments, InitOnly, RuntimeOnly, Training
from lit_vision.training.hardware import get_default_device

DEFAULT_NAME = "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k"


class TimmClassifier(Classifier):
    """A network from timm, such as ViT, Swin, ConvNeXt or ResNet."""

    net: Any

    def __init__(
        self,
        classes: list[str],
        preprocess: Preprocess | dict[str, Any],
        name: str = DEFAULT_NAME,
        pretrained: InitOnly[bool] = True,
        weights: InitOnly[str | None] = None,
        probe: Training[bool] = True,
        probe_images: Training[int] = 10_000,
        layer_decay: Training[float] = 1.0,
        train_blocks: Training[int | None] = None,
        drop_path: Training[float] = 0.0,
        grad_checkpointing: RuntimeOnly[bool] = False,
        small_stem: bool = False,
        timm_args: Arguments = None,
        lora_rank: Training[int | None] = None,
        head_scale: Training[float] = 1.0,
        candidates: InitOnly[list[str] | None] = None,
        **training_settings: Any,
    ) -> None:
        """Build the network, and load its initial weights.

        Args:
            name: A timm model, with an optional .TAG that selects the weights; local-dir:DIRECTORY; or auto.
            pretrained: Load the model's weights from the Hugging Face hub.
            weights: Load this .safetensors or .pth file, or this timm model directory, instead.
            probe: Before fine-tuning, fit the head by logistic regression on the network's features.
            probe_images: The maximum number of training images for the probe.
            layer_decay: The ratio of each layer's learning rate to that of the layer above it.
            train_blocks: Freeze all but the head and this many final blocks; null trains everything.
            drop_path: The stochastic depth probability of the last block; it is lower for earlier blocks.
            grad_checkpointing: Save memory by recomputing each block in the backward pass.
            small_stem: Give a ResNet a 3x3 stem with stride 1, for small images.
            timm_args: Keyword arguments for timm.create_model, such as patch_size.
            lora_rank: Freeze the blocks, and train a LoRA update of this rank for each linear layer.
            head_scale: A factor on the probe's regularized head, from which training starts.
            candidates: The models from which name auto selects; null means four of different kinds.
        """
        super().__init__(classes, preprocess, **training_settings)
        require(name != AUTO, "name auto needs the data; build the model with for_data(data, name='auto')")
        require_range(0.01, 1, layer_decay=layer_decay, head_scale=head_scale)
        require_range(0, 0.99, drop_path=drop_path)
        require_range(0, train_blocks=train_blocks)
        require_range(1, probe_images=probe_images, lora_rank=lora_rank)
        require(not (lora_rank and self.muon_lr), "LoRA adapters need AdamW; add --model.muon_lr null")
        resolved_settings = timm_weights.resolve_model_source(name, pretrained, weights, timm_args)
        self.hparams.update(resolved_settings)
        self.name = resolved_settings["name"]
        weights = resolved_settings.get("weights", weights)
        self.timm_args = resolved_settings.get("timm_args", timm_args) or {}
        self.from_hub = pretrained and weights is None
        self.small_stem = small_stem
        self.layer_decay = layer_decay
        self.train_blocks = train_blocks
        self.lora_rank = lora_rank
        # A checkpoint overrides these two, so that an older run resumes with the layers that it started with.
        self.by_stage = False  # whether a stage that timm does not subdivide counts as one block
        self.lora_trains_norm = True

        require(
            not (small_stem and self.from_hub),
            "small_stem has no pretrained weights; add --model.pretrained false",
        )
        arguments = {"num_classes": len(classes), **self.timm_args}
        self.net = timm_nets.create_network(
            self.name, self.from_hub, self.preprocess.size, drop_path, **arguments
        )
        apply_cpu_kernels(self.net)
        if small_stem:
            timm_nets.shrink_stem(self.net)
        if weights is not None:
            timm_weights.load_weights(
                self.net, Path(weights).expanduser(), self.classes, self.preprocess.size
            )
        if grad_checkpointing:
            try:
                self.net.set_grad_checkpointing()
            except (AssertionError, AttributeError) as error:
                raise InputError(f"timm has no gradient checkpointing for {self.name}") from error
        self._freeze_layers()

        self.lora = LoRA(lora_rank, self._find_lora_layers()) if lora_rank else None
        if probe:
            self.probe = LinearProbe(list(timm_nets.find_output_layers(self.net)), probe_images, head_scale)
        self.model_callbacks += [callback for callback in (self.lora, self.probe) if callback]
        if self.from_hub or weights is not None:
            self._schedule_probe()
        self._low_margin_recompute = LowMarginRecompute()

    @classmethod
    def for_data(cls, data: ImageData, **settings: Any) -> Self:
        """Build a model for `data`. With `name="auto"`, it is the candidate with the best linear probe."""
        if settings.get("name") != AUTO:
            return super().for_data(data, **settings)
        models, skipped = build_candidates(cls, data, settings)
        selection = select_backbone(models, skipped, data, torch.device(get_default_device()))
        print_selection_with_warnings(selection)
        return cast(Self, models[selection["name"]].cpu())

    @classmethod
    def resolve_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Replace an alias or a local directory with the full model name, which identifies the weights."""
        if settings.get("name", AUTO) == AUTO:
            return settings
        return settings | timm_weights.resolve_model_source(
            settings["name"],
            settings.get("pretrained", True),
            settings.get("weights"),
            settings.get("timm_args"),
        )

    @classmethod
    def get_pretrained_preprocess(cls, settings: dict[str, Any]) -> Preprocess | None:
        if settings.get("pretrained", True) or settings.get("weights"):
            name = settings.get("name", DEFAULT_NAME)
            return timm_preprocess.to_preprocess(
                timm_weights.get_pretrained_config(name, settings.get("weights"))
            )
        if settings.get("train_blocks") is not None or settings.get("layer_decay", 1) < 1:
            warnings.warn(
                "layers with random weights are frozen or have a reduced learning rate; "
                "to train them fully, add --model.train_blocks null --model.layer_decay 1",
                stacklevel=3,
            )
        return None

    @property
    def head(self) -> nn.Module:
        heads = self.net.get_classifier()
        return nn.ModuleList(heads) if isinstance(heads, tuple) else heads

    def describe(self) -> str:
        name = self.name if self.from_hub else self.name.partition(".")[0]
        return f"{name} with LoRA of rank {self.lora_rank}" if self.lora_rank else name

    def count_pending_parameters(self) -> int:
        return self.lora.count_parameters(self.net) if self.lora else 0

    def compute_evaluation_logits(self, split: str, images: Tensor, labels: Tensor) -> Tensor:
        """Under bf16 on a CPU, recompute only the low-margin predictions in fp32."""
        # mAP and a two-class test's AUROC depend on all logits, and a threshold moves the decision boundary.
        is_binary_test = len(self.classes) == 2 and self.trainer.testing
        needs_exact_logits = self.task.multi_label or is_binary_test or self.task.operating_point
        if not (images.is_cpu and torch.is_autocast_enabled("cpu")) or needs_exact_logits:
            return super().compute_evaluation_logits(split, images, labels)
        if not any(evaluator.batch_count for evaluator in self.evaluators.values()):  # a new pass
            self._low_margin_recompute = LowMarginRecompute()
        return self._low_margin_recompute.compute_logits(self, images, labels)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep frozen batch norms in evaluation mode so their statistics stay fixed."""
        super().train(mode)
        for module in self.net.modules():
            is_frozen = hasattr(module, "running_mean") and not all(
                parameter.requires_grad for parameter in module.parameters()
            )
            if is_frozen:
                module.eval()
        return self

    def get_lr_scales(self) -> dict[str, float]:
        depths = {} if self.layer_decay == 1 else self._compute_depths()
        scales = {name: self.layer_decay**depth for name, depth in depths.items()}
        return scales | {name: LR_SCALE * scales.get(name, 1) for name in get_adapter_names(self.net)}

    def initialize_from(self, checkpoint: Checkpoint) -> None:
        super().initialize_from(checkpoint)
        self._schedule_probe()

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {
            "by_stage": self.by_stage,
            "lora_trains_norm": self.lora_trains_norm,
            "soft_head": self.probe.regularized_head if self.probe else {},
        }

    def load_metadata(self, metadata: dict[str, Any]) -> None:
        super().load_metadata(metadata)
        self.by_stage = metadata["by_stage"]
        self.lora_trains_norm = metadata["lora_trains_norm"]
        self._freeze_layers()
        if self.probe:
            self.probe.restore(metadata["soft_head"])

    def _schedule_probe(self) -> None:
        if self.probe:
            require(
                self.probe.layer_names,
                f"the probe needs a linear last layer, which {self.name} lacks; add --model.probe false",
            )
            self.probe.schedule()

    def _compute_depths(self) -> dict[str, int]:
        """Return each parameter's distance from the output: 0 in the head, 1 in the last block, and so on."""
        layer_indices = timm_nets.compute_layer_indices(self.net, self.by_stage)
        head_index = max(layer_indices.values())
        return {name: head_index - index for name, index in layer_indices.items()}

    def _freeze_layers(self) -> None:
        max_trained_depth = 0 if self.lora_rank else self.train_blocks
        if max_trained_depth is None:
            return
        depths = self._compute_depths()
        trained_names = get_adapter_names(self.net)
        if self.lora_rank and self.lora_trains_norm:
            trained_names |= timm_lora.find_final_norm_parameters(depths)
        for name, depth in depths.items():
            self.net.get_parameter(name).requires_grad = depth <= max_trained_depth or name in trained_names
        self.train(self.training)

    def _find_lora_layers(self) -> list[str]:
        depths = self._compute_depths()
        max_depth = math.inf if self.train_blocks is None else self.train_blocks
        names = [
            name
            for name, module in self.net.named_modules()
            if isinstance(module, nn.Linear) and 0 < depths.get(f"{name}.weight", 0) <= max_depth
        ]
        require(
            names, f"lora_rank is for transformers; {self.name} has no linear layer in its trained blocks"
        )
        return names
