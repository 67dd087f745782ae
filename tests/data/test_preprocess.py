import io

import numpy as np
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.models import PretrainedCfg

from lit_vision import ImageData, TimmClassifier
from lit_vision.data.dataset import build_dataset
from lit_vision.data.jpeg import Jpeg
from lit_vision.data.preprocess import Preprocess, to_channels_first
from lit_vision.modules.timm_preprocess import to_data_config, to_preprocess
from tests.samples import encode_image, generate_image, generate_photo, write_classes

SQUASH_MODEL_NAME = "dm_nfnet_f0"
BORDER_MODEL_NAME = "deepseek_vit_412m"


def encode_coordinate_image(width=200, height=100):
    """Encode an image whose red value is the column index and whose green value is the row index."""
    columns, rows = np.meshgrid(np.arange(width), np.arange(height))
    array = np.dstack([columns, rows, np.full_like(rows, 255)]).astype(np.uint8)
    return io.BytesIO(encode_image(Image.fromarray(array)))


def get_source_bounds(image):
    """Return the left, right, top and bottom coordinates in a preprocessed coordinate image."""
    return [int(bound) for channel in image[:2] for bound in (channel.min(), channel.max())]


@pytest.mark.parametrize(
    ("options", "expected_bounds"),
    [
        ({}, [50, 149, 0, 99]),
        ({"crop_fraction": 0.5}, [75, 124, 25, 74]),
        ({"resize": "stretch"}, [0, 199, 0, 99]),
        ({"resize": "stretch", "crop_fraction": 0.5}, [0, 199, 0, 99]),  # as stored by earlier versions
        ({"resize": "stretch", "crop_fraction": 0.5, "always_crop": True}, [50, 149, 25, 74]),
    ],
)
def test_evaluation_keeps_expected_region(options, expected_bounds):
    image = Preprocess(100, **options)(encode_coordinate_image())
    assert get_source_bounds(image) == pytest.approx(expected_bounds, abs=1)


@pytest.mark.parametrize("crop_fraction", [1.0, 0.5])
def test_pad_defaults_to_black_and_keeps_entire_image_and_aspect_ratio(crop_fraction):
    image = Preprocess(100, "pad", crop_fraction)(encode_coordinate_image())
    assert np.flatnonzero(image.any(axis=(0, 2))).tolist() == list(range(25, 75))
    assert get_source_bounds(image[:, 25:75]) == pytest.approx([0, 199, 0, 99], abs=1)


@pytest.mark.parametrize("crop_mode", ["squash", "border"])
@pytest.mark.parametrize("crop_pct", [1.0, 0.95, 0.9, 0.875])
@pytest.mark.parametrize("source_size", [(160, 121), (53, 150), (90, 90), (101, 97)])
def test_squash_and_border_equal_timm_transform(crop_mode, crop_pct, source_size):
    data_config = {"input_size": (3, 64, 64), "crop_mode": crop_mode, "crop_pct": crop_pct}
    data_config |= {"mean": (0.2, 0.5, 0.7), "interpolation": "bicubic"}
    image = generate_photo(0, 0, source_size)
    expected = timm.data.create_transform(**data_config, normalize=False)(image).numpy()
    preprocess = to_preprocess(PretrainedCfg(**data_config))
    np.testing.assert_array_equal(preprocess(io.BytesIO(encode_image(image))), expected)
    exported_transform = timm.data.create_transform(**to_data_config(preprocess), normalize=False)
    np.testing.assert_array_equal(exported_transform(image).numpy(), expected)


@pytest.mark.parametrize(
    ("model_name", "overrides", "always_crop", "pad_color"),
    [
        (SQUASH_MODEL_NAME, {}, True, (0, 0, 0)),
        (SQUASH_MODEL_NAME, {"resize": "stretch"}, True, (0, 0, 0)),
        (SQUASH_MODEL_NAME, {"resize": "pad"}, False, (0, 0, 0)),
        (BORDER_MODEL_NAME, {}, True, (128, 128, 128)),
        (BORDER_MODEL_NAME, {"mean": (0.0, 0.2, 1.0)}, True, (0, 51, 255)),
        ("resnet18", {"resize": "stretch"}, False, (0, 0, 0)),
        ("resnet18", {"resize": "pad"}, False, (0, 0, 0)),
    ],
)
def test_timm_crop_mode_applies_unless_resize_is_overridden(
    tiny_data, model_name, overrides, always_crop, pad_color
):
    data = ImageData(tiny_data, **overrides)
    preprocess = data.resolve_preprocess(TimmClassifier.get_pretrained_preprocess({"name": model_name}))
    assert (preprocess.always_crop, preprocess.pad_color) == (always_crop, pad_color)
    assert data.resolve_preprocess(preprocess) == preprocess


def test_pixel_cache_key_includes_always_crop_and_pad_color(tmp_path):
    write_classes(tmp_path / "images", size=(24, 12))
    data = ImageData("images")
    cache_paths = set()
    for options in ({}, {"always_crop": True}, {"pad_color": (1, 2, 3)}):
        dataset = build_dataset(data.index, data.classes, Preprocess(16, "pad", 0.8, **options), None, None)
        cache_paths.add(dataset.array.filename)
    assert len(cache_paths) == 3


def test_random_resized_crop_is_seeded_and_respects_min_area():
    boxes = [
        get_source_bounds(Preprocess(100).random_resized_crop(encode_coordinate_image(100, 100), 0.5, seed))
        for seed in [0, *range(100)]
    ]
    areas = [(right - left + 1) * (bottom - top + 1) / 100**2 for left, right, top, bottom in boxes]
    assert boxes[0] == boxes[1]
    assert 0.49 < min(areas) < 0.55
    assert max(areas) > 0.9
    assert len({box[0] for box in boxes}) > 15


@given(
    width=st.integers(1, 60),
    height=st.integers(1, 60),
    resize=st.sampled_from(["crop", "pad", "stretch"]),
    always_crop=st.booleans(),
    seed=st.integers(0, 99),
)
def test_output_is_square_for_any_input_shape(width, height, resize, always_crop, seed):
    preprocess = Preprocess(16, resize, 0.875, always_crop=always_crop)
    evaluation_image = preprocess(encode_coordinate_image(width, height))
    training_image = preprocess.random_resized_crop(encode_coordinate_image(width, height), 0.08, seed)
    for image in (evaluation_image, training_image):
        assert image.shape == (3, 16, 16)
        assert image[2].max() == 255


@pytest.mark.parametrize(
    "jpeg_options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]
)
def test_crop_of_partially_decoded_jpeg_matches_full_decode(jpeg_options):
    content = encode_image(generate_image(0, 0, (250, 400)), "JPEG", **jpeg_options)
    preprocess = Preprocess(224)
    full_image = Image.open(io.BytesIO(content))
    top_rows = np.asarray(Image.open(io.BytesIO(Jpeg.parse_upright(content).truncate_below(100).content)))
    assert len(top_rows) == 128
    assert np.array_equal(top_rows[:100], np.asarray(full_image)[:100])
    for seed in range(10):
        area_fraction, log_jitter, *offsets = np.random.default_rng(seed).uniform((0.1, -1, 0, 0), 1)
        box = preprocess._compute_crop_box(area_fraction, (4 / 3) ** log_jitter, *offsets, 250, 400)
        expected = to_channels_first(full_image.crop(box).resize((224, 224), Image.Resampling.BICUBIC))
        errors = np.abs(preprocess.random_resized_crop(io.BytesIO(content), 0.1, seed) - expected.astype(int))
        # torch and Pillow round and clip in a different order.
        assert errors.mean() < 0.5
        assert (errors > 2).mean() < 0.01


@pytest.mark.parametrize("is_rotated", [False, True])
def test_crop_of_large_or_exif_rotated_jpeg_matches_png(is_rotated):
    image = generate_photo(0, 0, (1000, 1500))
    exif = Image.Exif()
    exif[0x0112] = 3  # orientation: rotated by 180 degrees
    jpeg = encode_image(image.rotate(180), "JPEG", exif=exif) if is_rotated else encode_image(image, "JPEG")
    png = encode_image(image, compress_level=0)
    for seed in range(5):
        actual = Preprocess(32).random_resized_crop(io.BytesIO(jpeg), 0.1, seed)
        expected = Preprocess(32).random_resized_crop(io.BytesIO(png), 0.1, seed)
        assert np.abs(actual - expected.astype(int)).mean() < 2
