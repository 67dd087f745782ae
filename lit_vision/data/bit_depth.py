"""Conversion of 16-bit and floating-point images to 8 bits, which Pillow would clip or truncate.

A 10-bit or 12-bit sensor uses only the low bits of a 16-bit file, so values are scaled by a white level.
"""

import sys
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, TiffImagePlugin

FULL_SCALE = 65535
MAX_STUCK_PIXEL_FRACTION = 0.001
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
WHITE_IS_ZERO = 0  # TIFF PhotometricInterpretation
WHITE_IS_ZERO_TAGS = {TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: WHITE_IS_ZERO}
SEPARATE_PLANES = 2  # TIFF PlanarConfiguration
GRAY_ALPHA_RAW_MODE = "LA;16B"
PREMULTIPLIED_RAW_MODE = "RGBa"


def is_16_bit_color(image: Any) -> bool:
    """Return whether Pillow would load only the high byte of each value. `image` must not be loaded yet."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return False
    if image.format == "PNG":
        return ";16" in _get_raw_mode(image)
    is_16_bit = 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if is_16_bit and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == SEPARATE_PLANES:
        raise ValueError("its 16-bit bands are stored as separate planes; save it with interleaved bands")
    return is_16_bit


def is_white_is_zero(image: Image.Image) -> bool:
    """Return whether `image` is an inverted TIFF. Pillow corrects those only at 8 bits or fewer."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO
    )


def read_16_bit_color(file: BinaryIO) -> np.ndarray:
    """Return the RGB or RGBA values of a file for which `is_16_bit_color` holds: (height, width, bands)."""
    raw_mode = _get_raw_mode(_open_image(file))
    if raw_mode == GRAY_ALPHA_RAW_MODE:
        # Pillow has no little-endian LA;16, but a pixel's four bytes can be unpacked unchanged as RGBA.
        gray_and_alpha = _unpack_pixels(file, "RGBA").view(">u2").astype(np.uint16)
        return gray_and_alpha[..., [0, 0, 0, 1]]

    # Pillow would divide each byte by its own byte of alpha, so the division is done below.
    is_premultiplied = raw_mode.startswith(PREMULTIPLIED_RAW_MODE)
    raw_mode = raw_mode.replace(PREMULTIPLIED_RAW_MODE, "RGBA")
    high_bytes = _unpack_pixels(file, raw_mode)
    low_bytes = _unpack_pixels(file, _swap_byte_order(raw_mode))
    values = high_bytes.astype(np.uint16) << 8 | low_bytes
    if is_premultiplied:
        opacity = values[..., 3:].clip(min=1).astype(np.float32) / FULL_SCALE
        values[..., :3] = (values[..., :3] / opacity).round().clip(max=FULL_SCALE)
    return values


def scale_16_bit_values(values: np.ndarray, white_level: int | None, color_key: Any = None) -> Image.Image:
    """Return an 8-bit image, with the white level that was applied in `info["white_level"]`.

    Args:
        values: Gray, RGB or RGBA values, shape (height, width, bands).
        white_level: The value that maps to 255. By default, it is computed from `values`.
        color_key: The value or RGB triple that a PNG's tRNS chunk makes transparent.
    """
    colors = values[..., :3]
    alpha = (values[..., 3:] >> 8).astype(np.uint8)  # has no bands if the image is opaque
    if color_key is not None:
        is_opaque = (colors != color_key).any(axis=2, keepdims=True)
        alpha = np.uint8(255) * is_opaque
        colors = colors * is_opaque  # the key is not a measurement, so it must not raise the white level
    white_level = white_level or compute_white_level(colors)
    pixels = np.concatenate([to_uint8(colors, white_level), alpha], axis=2)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.info["white_level"] = white_level
    return image


def scale_grayscale_image(image: Image.Image, white_level: int | None) -> Image.Image:
    """Convert an image of mode I, I;16 or F to 8 bits."""
    if image.mode == "I" and image.format == "TIFF":
        raise ValueError(
            "its signed or 32-bit integer pixels have no standard scale; save it with 8 or 16 unsigned bits"
        )
    values = np.asarray(image)
    if image.mode == "F":
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError("its floating-point pixels are not between 0 and 1; rescale them")
        scaled = Image.fromarray((255 * values).round().astype(np.uint8))
    else:
        if not (values.min() >= 0 and values.max() <= FULL_SCALE):
            raise ValueError("its integer pixels do not fit in 16 bits; rescale them")
        scaled = scale_16_bit_values(values[..., None], white_level, image.info.get("transparency"))
    # Inverting after scaling keeps the full contrast of a 12-bit sensor.
    return scaled.point(range(255, -1, -1)) if is_white_is_zero(image) else scaled


def compute_white_level(values: np.ndarray) -> int:
    """Return 2**bits - 1 for the smallest bit depth that holds `values`, ignoring a few stuck pixels."""
    is_saturated = values == FULL_SCALE
    if is_saturated.mean() > MAX_STUCK_PIXEL_FRACTION:
        return FULL_SCALE
    return 2 ** max(8, int(values[~is_saturated].max()).bit_length()) - 1


def to_uint8(values: np.ndarray, white_level: int) -> np.ndarray:
    """Scale `values` so that `white_level` becomes 255."""
    if (values > white_level).mean() > 0.5:
        raise ValueError(
            f"most of its values are above the model's white level of {white_level:,}; rescale it"
        )
    return (255 * (values.astype(np.float32) / white_level)).round().clip(max=255).astype(np.uint8)


def count_tiff_bands(file: BinaryIO) -> int:
    """Return SamplesPerPixel, even of a TIFF that Pillow cannot open, or 0 for another format."""
    file.seek(0)
    header = file.read(8)
    if not header.startswith(TIFF_SIGNATURES) or len(header) < 8:
        return 0
    tags = TiffImagePlugin.ImageFileDirectory_v2(header)
    file.seek(tags.next)
    tags.load(file)
    return tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 0)


def _open_image(file: BinaryIO) -> Any:
    file.seek(0)
    return Image.open(file, formats=["PNG", "TIFF"])


def _get_raw_mode(image: Any) -> str:
    decoder_arguments = image.tile[0].args
    return decoder_arguments if isinstance(decoder_arguments, str) else decoder_arguments[0]


def _swap_byte_order(raw_mode: str) -> str:
    """Return the raw mode of the opposite endianness, with which Pillow keeps the low bytes."""
    byte_order = sys.byteorder[0].upper() if raw_mode.endswith("N") else raw_mode[-1]
    return raw_mode[:-1] + ("B" if byte_order == "L" else "L")


def _unpack_pixels(file: BinaryIO, raw_mode: str) -> np.ndarray:
    """Decode `file` with `raw_mode`, overriding the raw mode that its header implies."""
    image = _open_image(file)
    image.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)
