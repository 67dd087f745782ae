import io
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin

import lit_vision
from lit_vision import ImageData
from lit_vision.data.decode import decode_image, to_pil_image, to_rgb
from lit_vision.data.readers.image_stores import encode_lossless
from tests.samples import COLORS, TINY_RUN_ARGS, encode_image, generate_image, read_checkpoint, write_image

GRADIENT = np.arange(256).reshape(16, 16, 1)
WHITE_IS_ZERO_TAGS = {TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 0}


def encode_png(values, extra_chunks=()):
    """Encode (height, width, bands) at 16 bits, which Pillow can write only for grayscale."""
    height, width, band_count = values.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[band_count]
    header = struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def encode_tiff(values, byte_order="<", deflate=False, bit_depth=16, extra_tags=None):
    height, width, band_count = values.shape
    strip = values.astype(f"{byte_order}u{bit_depth // 8}").tobytes()
    if deflate:
        strip = zlib.compress(strip)
    tags = {
        TiffImagePlugin.IMAGEWIDTH: width,
        TiffImagePlugin.IMAGELENGTH: height,
        TiffImagePlugin.BITSPERSAMPLE: bit_depth,
        TiffImagePlugin.COMPRESSION: 8 if deflate else 1,
        TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 2 if band_count in (3, 4) else 1,
        TiffImagePlugin.SAMPLESPERPIXEL: band_count,
        TiffImagePlugin.ROWSPERSTRIP: height,
        TiffImagePlugin.STRIPBYTECOUNTS: len(strip),
        **(extra_tags or {}),
    }
    tags[TiffImagePlugin.STRIPOFFSETS] = 8 + 2 + (len(tags) + 1) * 12 + 4
    entries = b"".join(struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    signature = b"II*\0" if byte_order == "<" else b"MM\0*"
    return signature + struct.pack(f"{byte_order}IH", 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize(
    "encode",
    [
        encode_png,
        encode_tiff,
        partial(encode_tiff, byte_order=">"),
        partial(encode_tiff, byte_order=">", deflate=True),
    ],
)
def test_16_bit_color_keeps_its_low_bits(encode):
    values = np.random.default_rng(0).integers(0, 1024, (5, 7, 3))
    image = decode_image(io.BytesIO(encode(values)))
    assert image.info["white_level"] == 1023
    assert np.array_equal(image, (values / 1023 * 255).round())


def test_16_bit_color_png_gets_its_exif_orientation():
    values = np.random.default_rng(0).integers(0, 1024, (5, 7, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_png(np.rot90(values), [b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")])
    image = decode_image(io.BytesIO(content))
    assert image.info["full_size"] == (7, 5)
    assert np.array_equal(image, (values / 1023 * 255).round())


@pytest.mark.parametrize("white_level", [4095, 65535])
@pytest.mark.parametrize(("byte_order", "deflate"), [("<", False), (">", False), (">", True)])
def test_16_bit_white_is_zero_tiff_matches_8_bit(white_level, byte_order, deflate):
    expected = decode_image(io.BytesIO(encode_tiff(GRADIENT, bit_depth=8, extra_tags=WHITE_IS_ZERO_TAGS)))
    assert expected.getpixel((0, 0)) == (255, 255, 255)
    values = (GRADIENT / 255 * white_level).round()
    content = encode_tiff(values, byte_order, deflate, extra_tags=WHITE_IS_ZERO_TAGS)
    image = decode_image(io.BytesIO(content))
    assert image.info["white_level"] == white_level
    assert np.array_equal(image, expected)
    assert np.array_equal(decode_image(io.BytesIO(content), white_level=white_level), expected)
    assert np.array_equal(to_rgb(to_pil_image(Image.open(io.BytesIO(content)))), expected)
    stored_content = encode_lossless(Image.open(io.BytesIO(content)))  # as for a reader or a Dataset
    assert np.array_equal(decode_image(io.BytesIO(stored_content)), expected)


def test_float_white_is_zero_tiff_is_inverted():
    image = Image.fromarray(np.full((4, 4), 0.2, np.float32))
    content = encode_image(image, "TIFF", tiffinfo=WHITE_IS_ZERO_TAGS)
    assert decode_image(io.BytesIO(content)).getpixel((0, 0)) == (204, 204, 204)


@pytest.mark.parametrize("white_level", [4095, 65535])
@pytest.mark.parametrize("color_band_count", [1, 3])
def test_16_bit_png_with_alpha_matches_8_bit(white_level, color_band_count):
    alpha = GRADIENT.swapaxes(0, 1)
    expected_pixels = np.dstack([GRADIENT] * color_band_count + [alpha]).astype(np.uint8)
    expected = decode_image(io.BytesIO(encode_image(Image.fromarray(expected_pixels))))
    values = (GRADIENT / 255 * white_level).round()
    content = encode_png(np.dstack([values] * color_band_count + [257 * alpha]))
    image = decode_image(io.BytesIO(content))
    assert image.info["white_level"] == white_level
    assert np.array_equal(image, expected)
    assert np.array_equal(decode_image(io.BytesIO(content), white_level=white_level), expected)


@pytest.mark.parametrize("white_level", [None, 65535])
@pytest.mark.parametrize("band_count", [1, 3])
def test_16_bit_png_color_key_is_transparent(white_level, band_count):
    values = np.array([1000, 1001, 32896]).reshape(1, 3, 1).repeat(band_count, axis=2)
    content = encode_png(values, [b"tRNS" + (1000).to_bytes(2) * band_count])
    image = decode_image(io.BytesIO(content), white_level=white_level)
    assert np.asarray(image)[0, :, 0].tolist() == [255, 4, 128]


def test_16_bit_tiff_with_premultiplied_alpha_is_composited_on_white():
    values = np.full((4, 4, 4), [1000, 2000, 500, 32896])
    content = encode_tiff(values, extra_tags={TiffImagePlugin.EXTRASAMPLES: 1})
    expected = values[..., :3] / 4095 * 255 + 127
    assert np.abs(decode_image(io.BytesIO(content)) - expected).max() <= 1


def test_dataset_checkpoint_and_predictor_share_one_white_level(cli):
    def generate_gray_image(level, seed):
        return Image.fromarray((level + np.asarray(generate_image(0, seed), int)[..., 1]).astype(np.uint16))

    for class_name, level in zip(COLORS, (100, 1500, 3900), strict=True):
        for index in range(12):
            write_image(Path("data", class_name, f"{index}.png"), generate_gray_image(level, index))
    generate_image(0, 0).save("data/red/8_bit.png")
    stuck_pixel_values = np.full((40, 40), 100, np.uint16)
    stuck_pixel_values[0, 0] = 65535
    Image.fromarray(stuck_pixel_values).save("data/red/stuck_pixel.png")
    data = ImageData("data", image_size=8)
    pixels_by_path = {
        Path(data.index.get_name(index)).relative_to(Path("data").resolve()): data.dataset.load_image(index)
        for index in range(38)
    }
    assert pixels_by_path[Path("green/0.png")].mean() == pytest.approx(1560 / 4095 * 255, abs=1)
    assert np.array_equal(pixels_by_path[Path("red/8_bit.png")].transpose(1, 2, 0), generate_image(0, 0))

    data_arguments = ["--data.source", "data", "--data.image_size", 8]
    cli("fit", *TINY_RUN_ARGS, *data_arguments, "--trainer.max_epochs", 10, "--run_dir", "run")
    assert read_checkpoint("run")["lit_vision"]["preprocess"]["white_level"] == 4095
    new_image = generate_gray_image(1500, 99)  # by itself, it would get an 11-bit white level
    write_image(Path("dark/green/new.png"), new_image)
    assert "accuracy 100.00%" in cli("test", "--ckpt_path", "run", "--data.source", "dark").out
    results = lit_vision.load("run")(["dark/green/new.png", new_image, generate_gray_image(30000, 0)])
    assert [result.label for result in results] == ["green", "green", None]
    assert "white level of 4,095" in results[2].error


def test_multispectral_tiffs_share_one_error_message(cli):
    for index in range(30):
        path = Path("data", "ab"[index % 2], f"{index}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_tiff(np.full((4, 4, 13), index)))
    error = cli("audit", "--source", "data", status=2).err
    assert error.count("13 bands") == 1
    assert len(error.splitlines()) == 2
