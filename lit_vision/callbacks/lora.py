"""LoRA (Hu et al., 2021): a frozen linear layer learns a low-rank update, which is then merged into it."""

from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lit_vision.callbacks.base import ModelCallback

if TYPE_CHECKING:
    from lit_vision.modules.classifier import Classifier

LR_SCALE = 30  # the adapters' multiple of the learning rate, so that one `lr` suits LoRA and full fine-tuning


class LoRALinear(nn.Module):
    """Replaces the linear layer `base` during training, and adds `lora_B @ lora_A` to its weight."""

    def __init__(self, base: nn.Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.base = base
        initial_values = torch.randn(rank, base.in_features, generator=generator) / base.in_features**0.5
        self.lora_A = nn.Parameter(initial_values.to(base.weight))
        self.lora_B = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, input: Tensor) -> Tensor:
        return self.base(input) + F.linear(F.linear(input, self.lora_A), self.lora_B)

    # Some attention layers read the weight and bias of their projection instead of calling it.
    @property
    def weight(self) -> Tensor:
        return self.base.weight + self.lora_B @ self.lora_A

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


class LoRA(ModelCallback):
    """Adds adapters to layers of `model.net` for the duration of `fit`. Checkpoints hold merged weights."""

    def __init__(self, rank: int, layer_names: list[str]) -> None:
        self.rank = rank
        self.layer_names = layer_names

    def count_parameters(self, net: nn.Module) -> int:
        """Return the number of parameters that `setup` will add to `net`."""
        if find_lora_layers(net):
            return 0
        layers = [cast(nn.Linear, net.get_submodule(name)) for name in self.layer_names]
        return sum(self.rank * (layer.in_features + layer.out_features) for layer in layers)

    def setup(self, trainer: Trainer, model: Classifier, stage: str) -> None:
        if stage != "fit" or find_lora_layers(model.net):
            return
        generator = torch.Generator().manual_seed(torch.initial_seed())  # equal on any number of devices
        for name in self.layer_names:
            base = cast(nn.Linear, model.net.get_submodule(name))
            model.net.set_submodule(name, LoRALinear(base, self.rank, generator))

    @torch.no_grad()
    def teardown(self, trainer: Trainer, model: Classifier, stage: str) -> None:
        for name, layer in find_lora_layers(model.net).items():
            layer.base.weight.copy_(_merge_weights(layer.base.weight, layer.lora_A, layer.lora_B))
            model.net.set_submodule(name, layer.base)

    def update_saved_checkpoint(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Merge the weights. A resumable checkpoint also keeps the unmerged tensors, under "lora"."""
        state_dict = checkpoint["state_dict"]
        unmerged: dict[str, Tensor] = {}
        for name, layer in find_lora_layers(model).items():
            tensors = {key: state_dict.pop(f"{name}.{key}") for key in layer.state_dict()}
            unmerged |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
            merged_weight = _merge_weights(tensors["base.weight"], tensors["lora_A"], tensors["lora_B"])
            state_dict[f"{name}.weight"] = merged_weight
            if layer.bias is not None:
                state_dict[f"{name}.bias"] = tensors["base.bias"]
        if unmerged and "optimizer_states" in checkpoint:
            checkpoint["lora"] = unmerged

    def update_loaded_checkpoint(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Unmerge the weights. Without a "lora" entry, the adapters restart from a zero update."""
        layers = find_lora_layers(model)
        state_dict = checkpoint["state_dict"]
        for name, layer in layers.items():
            for key in layer.base.state_dict():
                state_dict[f"{name}.base.{key}"] = state_dict.pop(f"{name}.{key}")
            state_dict[f"{name}.lora_A"] = layer.lora_A.detach()
            state_dict[f"{name}.lora_B"] = torch.zeros_like(layer.lora_B)
        if layers:
            state_dict |= checkpoint.get("lora", {})


def find_lora_layers(net: nn.Module) -> dict[str, LoRALinear]:
    return {name: module for name, module in net.named_modules() if isinstance(module, LoRALinear)}


def get_adapter_names(net: nn.Module) -> set[str]:
    return {f"{name}.{matrix}" for name in find_lora_layers(net) for matrix in ("lora_A", "lora_B")}


def _merge_weights(weight: Tensor, a_matrix: Tensor, b_matrix: Tensor) -> Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        return weight + b_matrix @ a_matrix
