"""Decoding of image files, arrays and tensors into Pillow images."""

import threading
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from lit_vision.data import bit_depth
from lit_vision.support.errors import require

MAX_PIXELS = 250_000_000

_PIXEL_LIMIT_LOCK = threading.Lock()

with suppress(ImportError):  # the `heic` extra
    from pillow_heif import register_heif_opener

    register_heif_opener()

Image.init()
# Raster formats only: Pillow would pass an EPS file, for example, to Ghostscript.
_RASTER_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
FORMATS = [name for name in _RASTER_FORMATS if name in Image.OPEN]
METADATA_KEYS = {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(file: BinaryIO, min_size: int | None = None, white_level: int | None = None) -> Image.Image:
    """Return the first frame as 8-bit RGB, with EXIF orientation applied and transparency on white.

    `info["full_size"]` is the size at full scale. For a 16-bit file, `info["white_level"]` is the white
    level that was applied.

    Args:
        file: The encoded image.
        min_size: Allows a JPEG to be decoded at reduced scale, down to this width and height.
        white_level: The 16-bit value that maps to 255. By default, it is computed from the image.
    """
    try:
        return _decode_image(file, min_size, white_level)
    except Image.DecompressionBombError:  # Pillow's default limit rejects a 200-megapixel phone photo
        with _PIXEL_LIMIT_LOCK:
            previous_limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            try:
                return _decode_image(file, min_size, white_level)
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit


def _decode_image(file: BinaryIO, min_size: int | None, white_level: int | None) -> Image.Image:
    image = _open_image(file)
    short_edge, long_edge = sorted(image.size)
    if min_size:
        image.draft("RGB", (min_size, min_size))

    # At full scale, Pillow's high bytes suffice, except to compare pixels with a 16-bit color key.
    color_key = image.info.get("transparency")
    needs_low_bytes = white_level != bit_depth.FULL_SCALE or color_key is not None
    if needs_low_bytes and bit_depth.is_16_bit_color(image):
        transpose = _get_exif_transpose(image)
        image = bit_depth.scale_16_bit_values(bit_depth.read_16_bit_color(file), white_level, color_key)
        if transpose is not None:
            image = image.transpose(transpose)
    else:
        image = apply_exif_orientation(image)
    image = to_rgb(image, white_level)
    is_landscape = image.width > image.height
    image.info["full_size"] = (long_edge, short_edge) if is_landscape else (short_edge, long_edge)
    return image


def _open_image(file: BinaryIO) -> Image.Image:
    """Read the header, and reject an image that has too many bands or pixels."""
    band_count = bit_depth.count_tiff_bands(file)
    message = (
        f"{band_count} bands of this type are neither grayscale nor RGB; select three in a --data.reader"
    )
    require(band_count <= 4, message)
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        require(band_count <= 1, message)
        raise
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"{image.width} x {image.height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    return image


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return `image` upright.

    Pillow's `exif_transpose` also rewrites the EXIF block, and so fails if any tag in it is malformed.
    """
    transpose = _get_exif_transpose(image)
    return image if transpose is None else image.transpose(transpose)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    image.load()  # a PNG may store its metadata after the pixels, and Pillow transposes a TIFF on loading
    if not image.info.keys() & METADATA_KEYS:
        return None
    try:
        return TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the parser raises many exception types; viewers then show the pixels as stored
        return None


def describe_decode_error(error: Exception, name: str) -> str:
    """Return a short explanation of the `error` that opening or decoding the file `name` raised."""
    if isinstance(error, IsADirectoryError):
        return "this directory cannot be listed"
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    if name.lower().endswith((".heic", ".heif")) and "HEIF" not in FORMATS:
        return "HEIC needs the `heic` extra: pip install pillow-heif"
    return "not an image in a supported format"


def to_rgb(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """Convert `image` to 8-bit RGB, compositing any transparency on white."""
    if image.mode.startswith(("I", "F")):
        image = bit_depth.scale_grayscale_image(image, white_level)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        if "white_level" in image.info:  # the composite inherits the background's info
            background.info["white_level"] = image.info["white_level"]
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pil_image(image: Image.Image | np.ndarray | Tensor) -> Image.Image:
    """Return an upright Pillow image. Arrays may be channels-first or -last, in [0, 1] or [0, 255]."""
    if isinstance(image, Image.Image):
        return apply_exif_orientation(image)
    is_tensor = isinstance(image, Tensor)
    if isinstance(image, Tensor):
        image = (image.detach().float() if image.is_floating_point() else image).cpu().numpy()
    require(
        isinstance(image, np.ndarray),
        f"an image must be a Pillow image, an array or a tensor, not a {type(image).__name__}",
    )
    if image.ndim == 3 and len(image) in (1, 3, 4) and (is_tensor or image.shape[2] not in (1, 3, 4)):
        image = image.transpose(1, 2, 0)
    require(
        image.size and image.ndim > 1 and image.shape[2:] in [(), (1,), (3,), (4,)],
        f"an image has 1, 3 or 4 channels, so cannot have the shape {image.shape}",
    )
    if image.shape[2:] == (1,):
        image = image.reshape(image.shape[:2])
    if image.dtype == np.uint8 or (image.dtype == np.uint16 and image.ndim == 2):
        return Image.fromarray(image)

    minimum = image.min()
    maximum = image.max()
    is_unit_range = image.dtype.kind in "fb" and maximum <= 1.001
    # Small fractional values above 1 are more likely normalized than on a scale of 255.
    is_byte_range = maximum <= 255.001 and (maximum >= 8 or not (image % 1).any())
    require(
        minimum >= -0.001 and (is_unit_range or is_byte_range),
        f"pixels must range from 0 to 1 or to 255, not from {minimum:.3g} to {maximum:.3g}; remove Normalize",
    )
    return Image.fromarray((image * 255.0 if is_unit_range else image).round().astype(np.uint8))
