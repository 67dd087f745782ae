import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_vision import Mix


def mix_constant_images(mix, batch_size, image_size=8):
    """Mix black (class 0) and white (class 1) images, so that a mean pixel value is the mixing ratio."""
    labels = torch.arange(batch_size) % 2
    images = (255 * labels).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, image_size, image_size)
    return mix(images, torch.nn.functional.one_hot(labels, 2).float())


@given(
    st.sampled_from([Mix(mixup=0.2), Mix(cutmix=1), Mix(0.8, 1, probability=0.5)]),
    st.integers(1, 9),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_targets_equal_the_pixel_fraction_of_each_class(mix, batch_size, image_size, seed):
    torch.manual_seed(seed)
    images, targets = mix_constant_images(mix, batch_size, image_size)
    torch.testing.assert_close(targets[:, 1], images.mean((1, 2, 3)) / 255)
    torch.testing.assert_close(targets.sum(1), torch.ones(batch_size))


def test_method_and_ratio_are_sampled_per_image():
    torch.manual_seed(0)
    images, targets = mix_constant_images(Mix(mixup=1, cutmix=1), 1000, image_size=32)
    is_mixup = ((images > 0) & (images < 255)).flatten(1).any(1)
    assert is_mixup.float().mean() == pytest.approx(0.5, abs=0.05)
    assert len(targets[is_mixup].unique()) > 400
    assert len(targets[~is_mixup].unique()) > 100


def test_probability_sets_the_fraction_of_mixed_images():
    torch.manual_seed(0)
    _, targets = mix_constant_images(Mix(mixup=1, probability=0.3), 1000)
    assert (targets.max(1).values == 1).float().mean() == pytest.approx(0.7, abs=0.05)
