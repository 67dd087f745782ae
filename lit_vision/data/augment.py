"""Augmentation of an entire uint8 batch on its device, with independent random draws for each image.

Random values are drawn on the CPU and copied to the device, so that no step forces a host-device sync.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_vision.data.device_transfer import to_device
from lit_vision.data.trivial_augment import apply_trivial_augment
from lit_vision.support.errors import require, require_range


@dataclass(frozen=True)
class Augment:
    """Label-preserving augmentation of training images.

    Args:
        crop_scale: The minimum area fraction of a random resized crop; null disables that crop.
        crop_padding: Pad by this many pixels, then crop to the original size at a random offset.
        reflect: Use reflection padding instead of black for crop_padding.
        flip: Flip each image horizontally with probability 0.5.
        trivial: Apply TrivialAugment: one random operation with a random magnitude.
        erase: The probability of random erasing, which fills a random box with noise.
        vertical_flip: Flip each image vertically with probability 0.5.
        rotate90: Rotate each image by a random multiple of 90 degrees; of 180 if the input is not square.
    """

    crop_scale: float | None = None
    crop_padding: int = 0
    reflect: bool = False
    flip: bool = False
    trivial: bool = False
    erase: float = 0.0
    vertical_flip: bool = False
    rotate90: bool = False

    def __post_init__(self) -> None:
        require_range(0.01, 1, crop_scale=self.crop_scale)
        require_range(0, crop_padding=self.crop_padding)
        require_range(0, 1, erase=self.erase)

    def __call__(self, images: Tensor) -> Tensor:
        """Augment (batch, 3, height, width) images. The loader has already applied `crop_scale`."""
        if self.crop_padding:
            images = crop_with_padding(images, self.crop_padding, self.reflect)
        if self.flip:
            images = choose_per_image(images.flip(-1), images)
        if self.vertical_flip:
            images = choose_per_image(images.flip(-2), images)
        if self.rotate90:  # two independent choices give 0, 90, 180 and 270 degrees equally often
            if images.shape[-2] == images.shape[-1]:
                images = choose_per_image(images.rot90(1, dims=(-2, -1)), images)
            images = choose_per_image(images.rot90(2, dims=(-2, -1)), images)
        if self.trivial:
            images = apply_trivial_augment(images)
        if self.erase:
            images = erase_random_boxes(images, self.erase)
        return images


@dataclass(frozen=True)
class Mix:
    """MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019) with the previous image of the batch.

    Args:
        mixup: The alpha of MixUp; 0 disables it. If both are enabled, each image gets one of them.
        cutmix: The alpha of CutMix; 0 disables it.
        probability: The probability that an image is mixed.
        off_epochs: The number of final epochs without mixing.
    """

    mixup: float = 0.0
    cutmix: float = 0.0
    probability: float = 1.0
    off_epochs: int = 0

    def __post_init__(self) -> None:
        require_range(0, mixup=self.mixup, cutmix=self.cutmix, off_epochs=self.off_epochs)
        require_range(0, 1, probability=self.probability)

    def is_enabled(self, remaining_epochs: float) -> bool:
        return bool(self.mixup or self.cutmix) and remaining_epochs > self.off_epochs

    def __call__(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return float images in [0, 255], and soft targets. `targets` has shape (batch, classes)."""
        batch_size, _, height, width = images.shape
        cutmix_probability = 0.5 if self.mixup and self.cutmix else float(bool(self.cutmix))
        is_cutmix = torch.rand(batch_size) < cutmix_probability
        alpha = torch.where(is_cutmix, float(self.cutmix), float(self.mixup))
        partner_fraction = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        partner_fraction *= torch.rand(batch_size) < self.probability

        box_sizes = (torch.tensor([[height], [width]]) * (partner_fraction * is_cutmix).sqrt()).round()
        box_centers = torch.stack([torch.randint(length, (batch_size,)) for length in (height, width)])
        box_corners = box_centers - box_sizes // 2  # a box may cross the border
        mixup_weights = to_device((partner_fraction * ~is_cutmix).view(-1, 1, 1, 1), images.device)
        pixel_weights = mixup_weights + build_box_masks(box_corners, box_sizes, images)
        target_weights = pixel_weights.mean(dim=(2, 3))  # exact also for a box that crosses the border

        images = images.float()
        return images.lerp(images.roll(1, 0), pixel_weights), targets.lerp(targets.roll(1, 0), target_weights)


def choose_per_image(augmented: Tensor, original: Tensor) -> Tensor:
    """Return each image from `augmented` or from `original`, with equal probability."""
    is_augmented = torch.rand(len(original), 1, 1, 1) < 0.5
    return torch.where(to_device(is_augmented, original.device), augmented, original)


def crop_with_padding(images: Tensor, padding: int, reflect: bool) -> Tensor:
    batch_size, _, height, width = images.shape
    limit = min(height, width)
    require(not reflect or padding < limit, f"with reflect, crop_padding {padding} must be below {limit} px")
    top, left = to_device(torch.randint(2 * padding + 1, (2, batch_size)), images.device)
    padded = F.pad(images, [padding] * 4, "reflect" if reflect else "constant")
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view of every possible crop
    return crops[torch.arange(batch_size, device=images.device), :, top, left]


def erase_random_boxes(images: Tensor, probability: float) -> Tensor:
    """Apply random erasing (Zhong et al., 2020) to 2% to 33% of the area, at aspect ratios up to 3.3."""
    batch_size, _, height, width = images.shape
    image_sizes = torch.tensor([[height], [width]])
    area = torch.empty(batch_size).uniform_(0.02, 1 / 3) * (torch.rand(batch_size) < probability)
    stretch = torch.empty(batch_size).uniform_(-0.6, 0.6).exp()
    square_sizes = math.sqrt(height * width) * area.sqrt()
    box_sizes = (square_sizes * torch.stack([stretch, 1 / stretch])).round().minimum(image_sizes)
    box_corners = (torch.rand(2, batch_size) * (image_sizes - box_sizes + 1)).floor()
    masks = build_box_masks(box_corners, box_sizes, images)
    return torch.where(masks, torch.randint_like(images, 256), images)


def build_box_masks(corners: Tensor, sizes: Tensor, images: Tensor) -> Tensor:
    """Return (batch, 1, height, width) masks that are true inside each image's box.

    Args:
        corners: The top and left coordinates, shape (2, batch).
        sizes: The heights and widths, shape (2, batch).
    """
    height, width = images.shape[-2:]
    coordinates = torch.arange(max(height, width))
    is_inside = (coordinates >= corners[..., None]) & (coordinates < (corners + sizes)[..., None])
    rows, columns = to_device(is_inside, images.device)
    return rows[:, None, :height, None] & columns[:, None, None, :width]
