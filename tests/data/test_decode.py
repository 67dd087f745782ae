import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from lit_vision.data.decode import decode_image
from tests.samples import encode_image


def generate_quadrants():
    """Return four uniform quadrants, which survive lossy formats and reveal any rotation or flip."""
    colors = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 220]]], np.uint8)
    return Image.fromarray(colors).resize((96, 64), Image.Resampling.NEAREST)


def decode_pixels(content, **options):
    image = decode_image(io.BytesIO(content), **options)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_decodes_to_quadrants(content):
    assert np.abs(decode_pixels(content) - generate_quadrants()).mean() < 5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"])
def test_every_format_decodes_to_the_same_pixels(image_format):
    assert_decodes_to_quadrants(encode_image(generate_quadrants(), image_format))


def test_cmyk_is_converted_to_rgb():
    assert_decodes_to_quadrants(encode_image(generate_quadrants().convert("CMYK"), "JPEG"))


def test_animation_decodes_to_its_first_frame():
    image = generate_quadrants()
    assert_decodes_to_quadrants(encode_image(image, "GIF", save_all=True, append_images=[image.rotate(180)]))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored_transpose"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_exif_orientation_is_applied(image_format, orientation, stored_transpose):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = generate_quadrants().transpose(Image.Transpose[stored_transpose])
    assert_decodes_to_quadrants(encode_image(stored_image, image_format, exif=exif))


@pytest.mark.parametrize(
    ("value", "dtype", "image_format"),
    [
        (32768, "<u2", "PNG"),
        (32768, "<u2", "TIFF"),
        (32768, ">u2", "TIFF"),
        (32768, "<u2", "PPM"),
        (0.5, "f4", "TIFF"),
    ],
)
def test_16_bit_and_float_grayscale_is_scaled(value, dtype, image_format):
    image = Image.fromarray(np.full((4, 4), value, dtype))
    assert (decode_pixels(encode_image(image, image_format)) == 128).all()


@pytest.mark.parametrize(("value", "dtype"), [(200.0, "f4"), (np.nan, "f4"), (200, "i4")])
def test_pixels_with_no_standard_scale_are_rejected(value, dtype):
    with pytest.raises(ValueError, match="pixels"):
        decode_pixels(encode_image(Image.fromarray(np.full((4, 4), value, dtype)), "TIFF"))


@pytest.mark.parametrize(
    ("mode", "color", "options", "expected"),
    [
        ("RGBA", (9, 9, 9, 0), {}, 255),
        ("RGBA", (0, 0, 0, 128), {}, 127),
        ("LA", (9, 0), {}, 255),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 255),
        ("1", 1, {}, 255),
    ],
)
def test_transparency_is_composited_on_white(mode, color, options, expected):
    assert (decode_pixels(encode_image(Image.new(mode, (4, 4), color), **options)) == expected).all()


def test_200_megapixel_jpeg_is_decoded_at_reduced_scale():
    content = encode_image(Image.new("L", (16320, 12240), 90), "JPEG")
    assert decode_pixels(content, min_size=224).shape == (1530, 2040, 3)


def test_image_above_250_megapixels_is_rejected_from_its_header():
    content = bytearray(encode_image(generate_quadrants()))
    content[16:24] = struct.pack(">II", 20000, 13000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ValueError, match="limit of 250 megapixels"):
        decode_pixels(content)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_block_is_tolerated(image_format):
    image = generate_quadrants()
    assert_decodes_to_quadrants(encode_image(image, image_format, exif=b"Exif\0\0not a TIFF header"))

    # A valid orientation tag, followed by a resolution tag of type ASCII.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags
    stored_image = image.transpose(Image.Transpose.ROTATE_90)
    assert_decodes_to_quadrants(encode_image(stored_image, image_format, exif=exif))
