"""Batched TrivialAugment (Müller and Hutter, 2021), with the magnitude ranges of TrivialAugmentWide.

torchvision's transform applies one operation to the whole batch. Here each image samples its own operation
and a magnitude from -1 to 1, and the images are grouped by operation.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as kernels

from lit_vision.data.device_transfer import to_device

Operation = Callable[[Tensor, Tensor], Tensor]  # takes uint8 images and (batch, 1, 1, 1) magnitudes
MatrixEntries = dict[tuple[int, int], Tensor]  # maps (row, column) to one value per image


def _build_blend_operation(degenerate: Callable[[Tensor], Tensor]) -> Operation:
    """Interpolate toward, or extrapolate away from, `degenerate(images)`, as Pillow's ImageEnhance does."""

    def blend_images(images: Tensor, magnitudes: Tensor) -> Tensor:
        blended = torch.lerp(degenerate(images).float(), images.float(), 1 + 0.99 * magnitudes)
        return blended.clamp(0, 255).to(torch.uint8)

    return blend_images


def _blur_images(images: Tensor) -> Tensor:
    """Compute torchvision's `adjust_sharpness(images, 0)` without its host-device sync."""
    blurred = images.float()
    if min(images.shape[-2:]) > 2:
        blurred[..., 1:-1, 1:-1].lerp_(F.avg_pool2d(blurred, 3, stride=1), 9 / 13).round_()
    return blurred


def _build_affine_operation(compute_entries: Callable[[Tensor], MatrixEntries]) -> Operation:
    """Build an affine transform about the center from the matrix entries that differ from the identity."""

    def warp_images(images: Tensor, magnitudes: Tensor) -> Tensor:
        matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
        for (row, column), values in compute_entries(magnitudes.flatten()).items():
            matrices[:, row, column] = values
        height, width = images.shape[-2:]
        if height != width:  # `affine_grid` scales each axis to [-1, 1], which would distort the angles
            matrices[:, 0, 1] *= height / width
            matrices[:, 1, 0] *= width / height
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images.float(), grid, mode="nearest", align_corners=False).to(torch.uint8)

    return warp_images


def _compute_rotation_entries(magnitudes: Tensor) -> MatrixEntries:
    angles = math.radians(135) * magnitudes
    return {(0, 0): angles.cos(), (0, 1): -angles.sin(), (1, 0): angles.sin(), (1, 1): angles.cos()}


def _posterize_images(images: Tensor, magnitudes: Tensor) -> Tensor:
    dropped_bits = (6 * magnitudes.abs()).round().to(torch.uint8)
    return images >> dropped_bits << dropped_bits


def _solarize_images(images: Tensor, magnitudes: Tensor) -> Tensor:
    return torch.where(images >= 255 * (1 - magnitudes.abs()), kernels.invert(images), images)


OPERATIONS: dict[str, Operation] = {
    "identity": lambda images, _: images,
    "shear_x": _build_affine_operation(lambda magnitudes: {(0, 1): 0.99 * magnitudes}),
    "shear_y": _build_affine_operation(lambda magnitudes: {(1, 0): 0.99 * magnitudes}),
    # A translation is at most half of the image size, at any resolution.
    "shift_x": _build_affine_operation(lambda magnitudes: {(0, 2): magnitudes}),
    "shift_y": _build_affine_operation(lambda magnitudes: {(1, 2): magnitudes}),
    "rotate": _build_affine_operation(_compute_rotation_entries),
    "brightness": _build_blend_operation(torch.zeros_like),
    "saturation": _build_blend_operation(lambda images: kernels.adjust_saturation(images, 0)),
    "contrast": _build_blend_operation(lambda images: kernels.adjust_contrast(images, 0)),
    "sharpness": _build_blend_operation(_blur_images),
    "posterize": _posterize_images,
    "solarize": _solarize_images,
    "autocontrast": lambda images, _: kernels.autocontrast(images),
    "equalize": lambda images, _: kernels.equalize(images),
}


def apply_trivial_augment(images: Tensor) -> Tensor:
    """Apply one random operation to each image of a (batch, 3, height, width) uint8 tensor."""
    operation_indices = torch.randint(len(OPERATIONS), (len(images),))
    group_sizes = operation_indices.bincount(minlength=len(OPERATIONS)).tolist()
    sort_order = to_device(operation_indices.argsort(stable=True), images.device)
    magnitudes = to_device(torch.empty(len(images), 1, 1, 1).uniform_(-1, 1), images.device)
    groups = zip(
        OPERATIONS.values(), images[sort_order].split(group_sizes), magnitudes.split(group_sizes), strict=True
    )
    augmented_groups = [
        operation(group_images, group_magnitudes)
        for operation, group_images, group_magnitudes in groups
        if len(group_images)
    ]
    return torch.empty_like(images).index_copy_(0, sort_order, torch.cat(augmented_groups))
