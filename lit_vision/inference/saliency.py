"""Saliency maps: attention and attention rollout for a ViT, and Grad-CAM for any network."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from timm.models import Beit, Eva, VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_vision.modules.classifier import Classifier
from lit_vision.nets.vit import Attention, ViT
from lit_vision.support.errors import InputError, require
from lit_vision.support.image_size import Shape, infer_grid_shape

MIN_OVERLAY_SIZE = 224
MAX_UNDECLARED_PREFIX_TOKENS = 5  # a class token and four registers, in a net without `num_prefix_tokens`
MAX_BORDER_LOSS = 2  # the rows that convolutions without padding may remove from a rectangular feature map
TIMM_VIT_CLASSES = (VisionTransformer, Beit, Eva)


def compute_saliency_maps(
    model: Classifier, images: Tensor, gradcam: bool = False, layer: int | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and each method's (batch, rows, columns) maps. `model` must be in eval mode."""
    if not gradcam and (attention_result := compute_attention_maps(model, images, layer)):
        return attention_result
    logits, maps = compute_gradcam(model, images, layer=layer)
    return logits, {"gradcam": maps}


def compute_class_gradcams(
    model: Classifier, images: Tensor, layer: int | None = None
) -> tuple[Tensor, dict[int, Tensor]]:
    """Return the logits of a multi-label model for a batch of one image, and Grad-CAM maps by class index.

    There is one map for each predicted label, or one for the top class if no label is predicted.
    """
    logits, top_class_maps = compute_gradcam(model, images, layer=layer)
    top_class = int(logits.argmax())
    predicted_labels, _ = model.task.predict_labels(model.task.compute_probabilities(logits))
    class_indices = predicted_labels[0].nonzero()[:, 0].tolist() or [top_class]
    return logits, {
        index: top_class_maps if index == top_class else compute_gradcam(model, images, index, layer)[1]
        for index in class_indices
    }


def render_overlay(image_array: np.ndarray, saliency_map: Tensor | None = None) -> Image.Image:
    """Upscale a (3, height, width) model input by an integer factor, and blend `saliency_map` over it."""
    scale = math.ceil(MIN_OVERLAY_SIZE / max(image_array.shape[1:]))
    height, width = (scale * length for length in image_array.shape[1:])
    image = Image.fromarray(image_array.transpose(1, 2, 0)).resize((width, height), Image.Resampling.NEAREST)
    if saliency_map is None:
        return image
    values = F.interpolate(saliency_map[None, None].float().cpu(), (height, width), mode="bilinear")[0, 0]
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    colors = Image.fromarray(colormaps["inferno"](values.numpy(), bytes=True)[..., :3])
    return Image.blend(image.convert("L").convert("RGB"), colors, 0.6)


def resolve_layer_index(net: nn.Module, layer: int) -> int:
    """Check that `layer` indexes a ViT's blocks or another timm network's stages, and make it nonnegative."""
    layer_count = len(_find_numbered_layers(net))
    require(layer_count, f"--layer requires a ViT or a timm network with stages, not {type(net).__name__}")
    unit = "blocks" if isinstance(net, (ViT, *TIMM_VIT_CLASSES)) else "stages"
    require(
        -layer_count <= layer < layer_count,
        f"--layer {layer} is out of range for {layer_count} {unit}; "
        f"use 0 to {layer_count - 1}, or -1 for the last",
    )
    return layer % layer_count


class _AttentionRecorder(TorchFunctionMode):
    """Records the weights of fused attention, which are its output when the values are an identity matrix."""

    def __init__(self, head: int | None) -> None:
        super().__init__()
        self.head = head  # None averages over the heads
        self.attentions: list[Tensor] = []  # for each layer, (batch, queries, tokens)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            query, key, _, *other_args = args
            identity = torch.eye(key.shape[-2]).to(key).expand(*key.shape[:-1], -1)
            weights = function(query, key, identity, *other_args, **kwargs)
            self.attentions.append(self._reduce_heads(weights))
        return function(*args, **kwargs)

    def _reduce_heads(self, weights: Tensor) -> Tensor:
        if self.head is None:
            return weights.mean(dim=1)
        head_count = weights.shape[1]
        require(
            0 <= self.head < head_count,
            f"--head {self.head} is out of range for {head_count} heads; use 0 to {head_count - 1}",
        )
        return weights[:, self.head].clone()  # a view would keep all heads in memory


@torch.no_grad()
def compute_attention_maps(
    model: Classifier, images: Tensor, layer: int | None = None, head: int | None = None
) -> tuple[Tensor, dict[str, Tensor]] | None:
    """Propagate attention back from the class token or the patch mean. Return None if unsupported.

    Args:
        layer: The block whose attention is returned, and at which rollout ends. By default, the last.
        head: One attention head instead of their mean. Rollout is defined for the mean, so it is omitted.
    """
    net = model.net
    if isinstance(net, ViT):
        if not all(isinstance(getattr(block, "attention", None), Attention) for block in net.blocks):
            return None
        pools_class_token = net.class_token is not None
    elif isinstance(net, TIMM_VIT_CLASSES):
        pools_class_token = net.global_pool == "token"
    else:
        return None
    with _AttentionRecorder(head) as recorder:
        logits = model(images)
    attentions = recorder.attentions[: len(net.blocks)]
    if len(attentions) < len(net.blocks):  # timm's fused attention is disabled
        return None
    if layer is not None:
        attentions = attentions[: resolve_layer_index(net, layer) + 1]

    def propagate_weights(token_weights: Tensor, attention: Tensor) -> Tensor:
        # The last block of the built-in ViT computes only the class token's query.
        return token_weights[..., : attention.shape[1]] @ attention

    token_count = attentions[0].shape[-1]
    grid_shape = _infer_token_grid(model, token_count)
    if grid_shape is None:
        return None
    prefix_count = token_count - math.prod(grid_shape)  # such as the class token and registers
    pooling_weights = logits.new_zeros(len(images), 1, token_count)
    pooling_weights[..., slice(1) if pools_class_token else slice(prefix_count, None)] = 1
    pooling_weights = pooling_weights / pooling_weights.sum(dim=-1, keepdim=True)
    weights_by_method = {"attention": propagate_weights(pooling_weights, attentions[-1])}
    if head is None:
        rollout = pooling_weights
        for attention in reversed(attentions):  # Abnar and Zuidema, 2020: the residual has weight 1/2
            rollout = (rollout + propagate_weights(rollout, attention)) / 2
        weights_by_method["rollout"] = rollout
    return logits, {
        method: token_weights[:, 0, prefix_count:].view(-1, *grid_shape)
        for method, token_weights in weights_by_method.items()
    }


@torch.enable_grad()
def compute_gradcam(
    model: Classifier, images: Tensor, class_index: int | None = None, layer: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the logits, and Grad-CAM (Selvaraju et al., 2017) for `class_index` or the predicted class.

    It uses `layer`, or else the last feature map with a nonzero gradient. Gradients are not spatially
    averaged: this is equivalent before a pooled head, and keeps the map localized before an attention layer.
    """
    if layer is None:
        modules = _find_feature_layers(model.net)
    else:
        layer_index = resolve_layer_index(model.net, layer)
        modules = [_find_numbered_layers(model.net)[layer_index]]
    activations: list[Tensor] = []

    def record_activation(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4):
            activations.append(output)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record_activation))
        logits = model(images.float().requires_grad_())  # gives the outputs of frozen layers gradients too
    logit_sum = _select_logits(model, logits, class_index).sum()
    for activation in reversed(activations):
        feature_map = _reshape_to_grid(activation.detach(), model)
        if feature_map is None or len(feature_map) != len(images):
            continue
        (gradient,) = torch.autograd.grad(logit_sum, activation, retain_graph=True, materialize_grads=True)
        gradient_map = _reshape_to_grid(gradient, model)
        # With class token pooling, the last layer's patch tokens have zero gradient.
        if gradient_map is not None and gradient_map.any():
            return logits.detach(), (feature_map * gradient_map).sum(dim=-1).relu()
    location = "any layer of this network" if layer is None else f"--layer {layer}"
    raise InputError(f"Grad-CAM found no feature map with a nonzero gradient in {location}")


def _select_logits(model: Classifier, logits: Tensor, class_index: int | None) -> Tensor:
    """Return each image's logit to explain. Under a threshold, the predicted class may not be the top one."""
    if class_index is not None:
        return logits[:, class_index]
    if model.task.saliency_per_label:
        return logits.max(dim=1).values
    labels, _ = model.task.predict_labels(model.task.compute_probabilities(logits.detach()))
    return logits.gather(1, labels[:, None])


def _find_numbered_layers(net: Any) -> list[nn.Module]:
    """Return the norm before each block's attention in a ViT, or each stage of another timm network."""
    if isinstance(net, ViT):
        return [getattr(block, "attention_norm", block) for block in net.blocks]
    if isinstance(net, TIMM_VIT_CLASSES):
        return [getattr(block, "norm1", block) for block in net.blocks]
    modules = dict(net.named_modules())
    stages = getattr(net, "feature_info", [])
    return [modules[stage["module"]] for stage in stages if stage["module"] in modules]


def _find_feature_layers(net: nn.Module) -> list[nn.Module]:
    if isinstance(net, ViT):  # after the last attention layer, tokens are no longer localized
        return [net.dropout, *_find_numbered_layers(net)]
    # These can output attention matrices or per-head vectors, whose shapes may resemble a feature map's.
    excluded_types = nn.Dropout | nn.Softmax | nn.Linear
    return [
        module
        for name, module in net.named_modules()
        if not (isinstance(module, excluded_types) or name.endswith(("q_norm", "k_norm")))
    ]


def _infer_token_grid(model: Classifier, token_count: int) -> Shape | None:
    """Return the patch grid at the end of a token sequence, or None if the tokens do not form one."""
    net = model.net
    if isinstance(net, ViT):
        return net.grid_shape if token_count >= net.num_patches else None
    prefix_count = getattr(net, "num_prefix_tokens", 0)
    grid_shape = infer_grid_shape(max(0, token_count - prefix_count), model.preprocess.shape)
    if math.prod(grid_shape) != token_count - prefix_count:
        grid_shape = infer_grid_shape(token_count, model.preprocess.shape)
    is_grid = token_count - math.prod(grid_shape) <= max(prefix_count, MAX_UNDECLARED_PREFIX_TOKENS)
    return grid_shape if is_grid and all(grid_shape) else None


def _is_downsampled_shape(shape: Sequence[int], image_shape: Shape) -> bool:
    """Return whether `shape` has the image's aspect ratio, up to rounding and the loss of a border."""
    height, width = image_shape
    row_count, column_count = shape
    if height == width:
        return row_count == column_count
    if height > width:
        return _is_downsampled_shape((column_count, row_count), (width, height))
    expected_row_count = column_count * height / width
    return expected_row_count - MAX_BORDER_LOSS <= row_count < expected_row_count + 1


def _reshape_to_grid(tensor: Tensor, model: Classifier) -> Tensor | None:
    """Convert NHWC, NCHW or a token sequence to NHWC. Return None unless it is a grid larger than 1x1."""
    image_shape = model.preprocess.shape
    is_channels_last = getattr(model.net, "output_fmt", None) == "NHWC"
    if tensor.ndim == 3:
        grid_shape = _infer_token_grid(model, tensor.shape[1])
        if grid_shape is None:
            return None
        tensor = tensor[:, -math.prod(grid_shape) :].unflatten(1, grid_shape)
    elif _is_downsampled_shape(tensor.shape[2:], image_shape) and not is_channels_last:
        tensor = tensor.permute(0, 2, 3, 1)
    is_grid = _is_downsampled_shape(tensor.shape[1:3], image_shape) and math.prod(tensor.shape[1:3]) > 1
    return tensor if is_grid else None
