import pytest
import torch
import torchvision.transforms.v2.functional as kernels

from lit_vision import Augment
from lit_vision.data.trivial_augment import OPERATIONS


@pytest.fixture
def image():
    torch.manual_seed(0)
    return torch.randint(1, 200, (1, 3, 16, 16), dtype=torch.uint8)


def get_unique_images(images):
    return {tuple(row) for row in images.flatten(1).tolist()}


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_padded_crop_produces_exactly_the_valid_shifts(image, mode):
    padded = kernels.pad(image, [2], padding_mode=mode)
    shifts = torch.cat([padded[..., y : y + 16, x : x + 16] for y in range(5) for x in range(5)])
    crops = Augment(crop_padding=2, reflect=mode == "reflect")(image.repeat(400, 1, 1, 1))
    assert get_unique_images(crops) == get_unique_images(shifts)


def test_flip_mirrors_half_of_a_batch(image):
    flipped = Augment(flip=True)(image.repeat(400, 1, 1, 1))
    assert get_unique_images(flipped) == get_unique_images(torch.cat([image, image.flip(-1)]))
    assert (flipped == image).flatten(1).all(1).float().mean() == pytest.approx(0.5, abs=0.08)


def test_erase_covers_one_rectangle_with_the_given_probability(image):
    changed_masks = (Augment(erase=0.25)(image.repeat(800, 1, 1, 1)) != image).any(1)
    box_masks = changed_masks[changed_masks.flatten(1).any(1)]
    assert len(box_masks) / 800 == pytest.approx(0.25, abs=0.05)
    assert torch.equal(box_masks, box_masks.any(2, keepdim=True) & box_masks.any(1, keepdim=True))
    assert box_masks.float().mean((1, 2)).max() < 0.4
    assert len(get_unique_images(box_masks)) > 150


def test_trivial_augment_samples_per_image_and_preserves_order(image):
    assert len(get_unique_images(Augment(trivial=True)(image.repeat(200, 1, 1, 1)))) > 120
    images = torch.randint(256, (1400, 3, 8, 8), dtype=torch.uint8)
    is_unchanged = (Augment(trivial=True)(images) == images).flatten(1).all(1)
    assert 70 < is_unchanged.sum() < 300


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("brightness", lambda image, strength: kernels.adjust_brightness(image, 1 + 0.99 * strength)),
        ("saturation", lambda image, strength: kernels.adjust_saturation(image, 1 + 0.99 * strength)),
        ("contrast", lambda image, strength: kernels.adjust_contrast(image, 1 + 0.99 * strength)),
        ("sharpness", lambda image, strength: kernels.adjust_sharpness(image, 1 + 0.99 * strength)),
        ("posterize", lambda image, strength: kernels.posterize(image, 8 - round(6 * abs(strength)))),
        ("solarize", lambda image, strength: kernels.solarize(image, 255 * (1 - abs(strength)))),
        ("shift_x", lambda image, strength: kernels.affine(image, 0, [-8 * strength, 0], 1, [0, 0])),
        ("shift_y", lambda image, strength: kernels.affine(image, 0, [0, -8 * strength], 1, [0, 0])),
        ("rotate", lambda image, strength: kernels.rotate(image, 135 * strength)),
    ],
)
def test_batched_operations_match_torchvision_per_image(image, name, reference):
    strengths = [-0.5, 0.25, 1.0] if name != "rotate" else [-0.5, 0.25, 2 / 3]
    actual = OPERATIONS[name](image.repeat(3, 1, 1, 1), torch.tensor(strengths).view(3, 1, 1, 1))
    expected = torch.cat([reference(image, strength) for strength in strengths])
    torch.testing.assert_close(actual, expected, atol=2, rtol=0)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_shape_and_dtype_are_preserved_for_any_batch_size(image, batch_size):
    images = image.repeat(batch_size, 1, 1, 1)
    for _ in range(40):
        result = Augment(crop_padding=1, flip=True, trivial=True, erase=0.5)(images)
        assert (result.shape, result.dtype) == (images.shape, torch.uint8)
