"""Loading of weights that were trained with other classes or at another image size."""

import math
from collections.abc import Sequence
from typing import Any

from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from torch import Tensor, nn

from lit_vision.support.errors import format_list, require
from lit_vision.support.image_size import Size, infer_grid_shape, to_shape


def find_class_axes(model: nn.Module, wider_model: nn.Module) -> dict[str, int]:
    """Map each tensor name to its class axis, by comparing shapes with a model that has more classes."""
    wider_state_dict = wider_model.state_dict()
    axes = {}
    for name, tensor in model.state_dict().items():
        wider_shape = wider_state_dict.get(name, tensor).shape
        for axis, (size, wider_size) in enumerate(zip(tensor.shape, wider_shape, strict=True)):
            if size != wider_size:
                axes[name] = axis
    return axes


def transfer_weights(
    source_state_dict: dict[str, Tensor],
    model: nn.Module,
    axes: dict[str, int],
    source_classes: Sequence[str] = (),
    target_classes: Sequence[str] = (),
) -> None:
    """Copy `source_state_dict` into `model`.

    `axes` maps tensor names to their class axis. Those tensors receive only the slices of the classes whose
    names are in both `source_classes` and `target_classes`.
    """
    target_state_dict = model.state_dict()
    unmatched_names = sorted((target_state_dict.keys() ^ source_state_dict.keys()) - axes.keys())
    require(
        not unmatched_names,
        f"the weights are for another network; missing or unexpected keys: {format_list(unmatched_names, 3)}",
    )

    has_same_classes = bool(target_classes) and target_classes == source_classes
    source_indices = {class_name: index for index, class_name in enumerate(source_classes)}
    index_pairs = [
        (target_index, source_indices[class_name])
        for target_index, class_name in enumerate(target_classes)
        if class_name in source_indices
    ]
    for name, target in target_state_dict.items():
        if name not in axes or has_same_classes:
            source = source_state_dict[name]
            require(
                source.shape == target.shape,
                f"the weights are for another network: {name} has shape {tuple(source.shape)}, "
                f"expected {tuple(target.shape)}",
            )
            target.copy_(source)
        elif target.shape[axes[name]] == len(target_classes):
            axis = axes[name]
            for target_index, source_index in index_pairs:
                target.select(axis, target_index).copy_(source_state_dict[name].select(axis, source_index))


def resize_position_embeddings(
    state_dict: dict[str, Tensor],
    model: nn.Module,
    source_size: Size,
    target_size: Size,
    source_model: nn.Module | None = None,
) -> dict[str, Tensor]:
    """Return `state_dict` with its position embeddings and biases interpolated to the grids of `model`.

    Args:
        source_size: The image size of the weights.
        target_size: The image size of `model`.
        source_model: The network at `source_size`. Without it, the source's attention windows must be
            square, and a tensor that already has the shape of its target is kept.
    """
    resized = dict(state_dict)
    for name, target in model.state_dict().items():
        tensor = state_dict.get(name)
        # Equal shapes do not imply equal grids: 14 x 14 patches are as many as 7 x 28.
        if tensor is None or (tensor.shape == target.shape and source_model is None):
            continue
        module_name, _, attribute_name = name.rpartition(".")
        if attribute_name in ("positions", "pos_embed") and tensor.ndim == 3:
            source_grid = infer_grid_shape(tensor.shape[1], to_shape(source_size))
            target_grid = infer_grid_shape(target.shape[1], to_shape(target_size))
            prefix_count = target.shape[1] - math.prod(target_grid)
            if tensor.shape[1] == prefix_count + math.prod(source_grid):
                resized[name] = resample_abs_pos_embed(tensor, [*target_grid], [*source_grid], prefix_count)
        elif attribute_name == "relative_position_bias_table":
            window: Any = model.get_submodule(module_name).window_size
            source_window: Any = source_model.get_submodule(module_name).window_size if source_model else None
            resized[name] = resize_rel_pos_bias_table(tensor, window, target.shape, source_window)
    return resized
