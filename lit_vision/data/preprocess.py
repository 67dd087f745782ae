"""Conversion of an image file to a model's input. Training, evaluation and inference share one instance."""

import io
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lit_vision.data.bit_depth import FULL_SCALE
from lit_vision.data.decode import decode_image
from lit_vision.data.jpeg import Jpeg
from lit_vision.support.errors import require, require_range
from lit_vision.support.image_size import Shape, Size, normalize_size, to_shape

Resize = Literal["crop", "pad", "stretch"]
Channels = tuple[float, float, float]
Color = tuple[int, int, int]
Box = tuple[float, float, float, float]  # left, top, right, bottom

BLACK = (0, 0, 0)
DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Preprocess:
    """Decoding and resizing parameters. `Classifier.forward` applies `mean` and `std`.

    Checkpoints store these fields, so the default of a new field must reproduce the earlier behavior.

    Args:
        size: The edge length of a square input, or its (height, width).
        resize: How an image gets the aspect ratio of `size`: center crop, padding or stretching.
        crop_fraction: The fraction of the edge length that the center crop keeps.
        interpolation: The name of a Pillow resampling filter.
        mean: The channel means, on a scale of 0 to 1.
        std: The channel standard deviations, on a scale of 0 to 1.
        white_level: The value in a 16-bit file that maps to 255.
        always_crop: Apply `crop_fraction` after `stretch` and `pad` too, as timm's squash and border do.
        pad_color: The RGB value of the padding, from 0 to 255.
    """

    size: Size = DEFAULT_SIZE
    resize: Resize = "crop"
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    mean: Channels = (0.485, 0.456, 0.406)
    std: Channels = (0.229, 0.224, 0.225)
    white_level: int = FULL_SCALE
    always_crop: bool = False
    pad_color: Color = BLACK

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", normalize_size(self.size))  # JSON and YAML give a list
        require_range(1, image_size=min(self.shape))
        require_range(1, FULL_SCALE, white_level=self.white_level)
        require_range(0.1, 1, crop_fraction=self.crop_fraction)
        require(
            all(0 <= mean <= 1 for mean in self.mean) and all(0 < std <= 1 for std in self.std),
            f"mean {self.mean} and std {self.std} must be on a scale of 0 to 1, and std above 0",
        )
        require(
            len(self.pad_color) == 3 and all(value in range(256) for value in self.pad_color),
            f"pad_color must be 3 integers from 0 to 255, not {self.pad_color}",
        )

    @property
    def shape(self) -> Shape:
        """The height and width of the input."""
        return to_shape(self.size)

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def aspect_ratio(self) -> float:
        """The width of the input divided by its height."""
        height, width = self.shape
        return width / height

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def pads_with_mean(self) -> bool:
        return tuple(self.pad_color) == to_color(self.mean)

    def with_overrides(self, **overrides: Any) -> Self:
        """Replace fields, and update `always_crop` and `pad_color`, which depend on `resize` and `mean`."""
        preprocess = replace(self, **overrides)
        if preprocess.resize != self.resize:
            return replace(preprocess, always_crop=False, pad_color=BLACK)
        if self.always_crop and self.resize == "pad" and self.pads_with_mean:
            return replace(preprocess, pad_color=to_color(preprocess.mean))
        return preprocess

    def __call__(self, file: BinaryIO) -> np.ndarray:
        """Decode and resize an image file for evaluation. The result is (3, height, width) uint8."""
        image = decode_image(file, math.ceil(max(self.shape) / self.crop_fraction), self.white_level)
        return to_channels_first(self.resize_image(image))

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize a decoded RGB image to `size` for evaluation."""
        if self.resize != "crop":
            crop_fraction = self.crop_fraction if self.always_crop else 1
            height, width = (math.floor(length / crop_fraction) for length in self.shape)
            return self._resize_box(image, (0, 0, image.width, image.height), (height, width))
        crop_width = min(image.width, image.height * self.aspect_ratio) * self.crop_fraction
        crop_height = min(image.height, image.width / self.aspect_ratio) * self.crop_fraction
        left = (image.width - crop_width) / 2
        top = (image.height - crop_height) / 2
        return self._resize_box(image, (left, top, left + crop_width, top + crop_height), self.shape)

    def random_resized_crop(self, source: BinaryIO | Image.Image, min_area: float, seed: int) -> np.ndarray:
        """Crop at least the fraction `min_area` of a file or image, with aspect ratio jitter up to 4:3."""
        samples = np.random.default_rng(seed).uniform((min_area, -1, 0, 0), 1).tolist()
        area_fraction, log_jitter, left_fraction, top_fraction = samples
        aspect_jitter = (4 / 3) ** log_jitter
        compute_box = partial(
            self._compute_crop_box, area_fraction, aspect_jitter, left_fraction, top_fraction
        )
        min_decoded_size = max(self.shape) / math.sqrt(area_fraction * 3 / 4)
        if isinstance(source, Image.Image):
            image = source
            box = compute_box(*image.size)
        elif jpeg := Jpeg.parse_upright(content := source.read()):
            # The rows below the crop need not be decoded.
            top_rows = jpeg.truncate_below(compute_box(jpeg.width, jpeg.height)[3])
            min_decoded_size *= min(top_rows.width, top_rows.height) / min(jpeg.width, jpeg.height)
            image = decode_image(io.BytesIO(top_rows.content), math.ceil(min_decoded_size))
            box = compute_box(image.width, image.height * jpeg.height / top_rows.height)
        else:
            image = decode_image(io.BytesIO(content), math.ceil(min_decoded_size), self.white_level)
            box = compute_box(*image.size)
        if self.resize == "pad" or self.interpolation not in ("bilinear", "bicubic"):
            return to_channels_first(self._resize_box(image, box, self.shape))

        # torch implements Pillow's filters with SIMD instructions, and is fastest with a fourth channel.
        image = image.crop(_clip_box(box, image))
        batch = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
        batch = batch.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
        batch = F.interpolate(batch, self.shape, mode=self.interpolation, antialias=True)
        return batch[0, :3].numpy()

    def _compute_crop_box(
        self,
        area_fraction: float,
        aspect_jitter: float,
        left_fraction: float,
        top_fraction: float,
        width: float,
        height: float,
    ) -> tuple[int, int, int, int]:
        """Compute a box with about evaluation's aspect ratio: the input's for `crop`, else the image's."""
        aspect_ratio = aspect_jitter * (self.aspect_ratio if self.resize == "crop" else width / height)
        crop_area = area_fraction * width * height
        crop_width = min(width, math.sqrt(crop_area * aspect_ratio))
        crop_height = min(height, math.sqrt(crop_area / aspect_ratio))
        if self.resize == "crop":
            max_height = min(crop_width / self.aspect_ratio, crop_height) * 4 / 3
            crop_width = min(crop_width, max_height * self.aspect_ratio)
            crop_height = min(crop_height, max_height)
        left = round(left_fraction * (width - math.ceil(crop_width)))
        top = round(top_fraction * max(0, height - math.ceil(crop_height)))
        return left, top, left + math.ceil(crop_width), top + math.ceil(crop_height)

    def _resize_box(self, image: Image.Image, box: Box, scaled_shape: Shape) -> Image.Image:
        """Resize `box` to fit `scaled_shape`, then center-crop or pad it to `size`."""
        height, width = scaled_shape
        if self.resize == "pad":
            box_width = box[2] - box[0]
            box_height = box[3] - box[1]
            if box_width * height >= box_height * width:
                height = max(1, round(width * box_height / box_width))
            else:
                width = max(1, round(height * box_width / box_height))
        resized = image.resize((width, height), self.resample, _clip_box(box, image))
        if (height, width) == self.shape:
            return resized
        canvas = Image.new("RGB", self.shape[::-1], tuple(self.pad_color))
        canvas.paste(resized, (_halve_margin(canvas.width - width), _halve_margin(canvas.height - height)))
        return canvas


def _halve_margin(margin: int) -> int:
    """Round as timm does: padding down, and a crop, whose margin is negative, to even."""
    return margin // 2 if margin > 0 else round(margin / 2)


def _clip_box(box: Box, image: Image.Image) -> Box:
    left, top, right, bottom = box
    return left, top, min(right, image.width), min(bottom, image.height)


def to_color(channels: Channels) -> Color:
    """Convert channel values on a scale of 0 to 1 to an 8-bit color."""
    red, green, blue = channels
    return round(255 * red), round(255 * green), round(255 * blue)


def to_channels_first(image: Image.Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1)


def require_full_range(images: Tensor) -> None:
    """Reject images that are already scaled or normalized: the model would see them as nearly black."""
    if not images.is_floating_point() or not images.numel() or images.requires_grad:
        return
    min_value, max_value = (float(bound) for bound in images.aminmax())
    is_unit_range = 0 < max_value <= 1.5
    is_normalized = min_value < 0 and max(-min_value, max_value) < 12
    require(
        not (is_unit_range or is_normalized),
        f"the model takes pixels from 0 to 255 and normalizes them itself, but the input ranges from "
        f"{min_value:.2g} to {max_value:.2g}; use PILToTensor for ToTensor and Normalize, or multiply by 255",
    )
