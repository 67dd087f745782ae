"""Access to the features of any network: the input of its head."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from lit_vision.support.errors import require


def pool_features(layer: nn.Module, layer_input: Tensor) -> Tensor:
    """Return (batch, features) in fp32. If `layer` is applied at each position, average the positions."""
    has_channels_last = isinstance(layer, nn.Linear) or layer_input.ndim != 4
    features = layer_input if has_channels_last else layer_input.movedim(1, -1)
    return features.unsqueeze(1).flatten(1, -2).float().mean(dim=1)


def get_first_head(head: nn.Module) -> nn.Module:
    """Return `head`, or the first of a distilled network's two heads."""
    return head[0] if isinstance(head, nn.ModuleList) else head


@contextmanager
def record_inputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that receives the input of each call of `layer`."""
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: inputs.extend(args[:1])):
        yield inputs


def compute_logits_and_features(model: nn.Module, head: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run `model` once, and return its logits and the pooled input of `head`, both in fp32."""
    layer = get_first_head(head)
    with record_inputs(layer) as inputs:
        logits = model(images)
    require(
        len(inputs) == 1,
        f"features require a head that runs once per forward pass, not {len(inputs)} times",
    )
    return logits.float(), pool_features(layer, inputs[0])
