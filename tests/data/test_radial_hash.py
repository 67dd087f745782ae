import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from lit_vision.data import radial_hash
from lit_vision.data.radial_hash import (
    NO_MATCH,
    compute_radial_hashes,
    create_center_thumbnail,
    match_center_crops,
)
from tests.samples import encode_image, generate_photo


def hash_images(images):
    return compute_radial_hashes(map(create_center_thumbnail, images)).astype(np.float16)


def crop_center(image, width, height):
    cropped = ImageOps.crop(image, ((image.width - width) // 2, (image.height - height) // 2))
    return Image.open(io.BytesIO(encode_image(cropped, "JPEG")))


@pytest.fixture(scope="module")
def photos():
    return [generate_photo(0, seed) for seed in range(200)]


@pytest.mark.parametrize("crop_size", [(152, 114), (128, 96), (120, 120), (84, 84), (160, 80), (80, 60)])
@pytest.mark.parametrize("is_resized", [False, True])
def test_center_crops_match_their_originals(photos, crop_size, is_resized):
    crops = [crop_center(photo, *crop_size) for photo in photos[:20]]
    if is_resized:
        crops = [crop.resize((2 * crop.width, 2 * crop.height)) for crop in crops]
    assert match_center_crops(hash_images(crops), hash_images(photos)).tolist() == list(range(20))


@pytest.mark.parametrize("reference_count", [3, 100])
def test_unrelated_images_do_not_match(photos, reference_count):
    queries = photos[100:] + [crop_center(photo, 80, 60) for photo in photos[100:]]
    assert (match_center_crops(hash_images(queries), hash_images(photos[:reference_count])) == NO_MATCH).all()


def test_images_with_a_uniform_center_do_not_match(photos):
    images = [
        ImageOps.expand(Image.new("RGB", (120, 120), "white"), (20, 0), color) for color in ("red", "blue")
    ]
    assert match_center_crops(hash_images(images[:1]), hash_images(images[1:] + photos)).tolist() == [
        NO_MATCH
    ]


def test_partitioned_search_finds_the_same_matches(photos, monkeypatch):
    monkeypatch.setattr(radial_hash, "BLOCK_SIZE", 32)
    crops = [crop_center(photo, 128, 96) for photo in photos[:100]]
    assert match_center_crops(hash_images(crops), hash_images(photos)).tolist() == list(range(100))


def test_hash_values_match_those_in_checkpoints():
    image = Image.merge("RGB", [Image.linear_gradient("L"), *[Image.radial_gradient("L")] * 2])
    expected = [21.5, 25.5, 26.7, -4.8, 30.0, -19.6]
    assert hash_images([image])[0, ::5, :2].ravel() == pytest.approx(expected, abs=0.1)
