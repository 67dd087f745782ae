import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from lit_vision import Augment, ImageData
from lit_vision.data.transforms import SampleTransforms
from lit_vision.support.errors import InputError
from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import generate_image, have_same_weights, write_classes

TRANSFORMS_YAML = """
data:
  train_transforms:
    - class_path: torchvision.transforms.v2.RandomRotation
      init_args: {degrees: 30, interpolation: bilinear}
"""
RAND_AUGMENT = "torchvision.transforms.v2.RandAugment"


class Brighten:
    """Has the interface of an albumentations transform, which owns its random generator."""

    __module__ = "albumentations.core"

    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, *, image):
        return {"image": image + self.generator.integers(15, size=image.shape, dtype=np.uint8)}


def shift_with_global_generators(image):
    return image.rotate(random.uniform(0, 90) + np.random.uniform(0, 90) + 90 * torch.rand(()).item())


def clamp_to_one(images, targets):
    return images.clamp(0, 1), targets


@pytest.mark.parametrize("transform", [shift_with_global_generators, Brighten(), v2.ColorJitter(0.5, 0.5)])
def test_seed_determines_the_result_and_global_generators_are_restored(transform):
    def draw_from_global_generators(call_transform):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        call_transform()
        return torch.rand(()).item(), np.random.rand(), random.random()

    transforms = SampleTransforms([transform])
    image = generate_image(0, 0)
    first, repeated, other = (transforms(image, seed).tobytes() for seed in (1, 1, 2))
    assert first == repeated != other
    assert draw_from_global_generators(lambda: transforms(image, 1)) == draw_from_global_generators(
        lambda: None
    )


def test_transforms_receive_full_size_training_images_only():
    write_classes(Path("photos"), 10, size=(600, 400), suffix="jpg")
    sizes = []

    def replace_with_white(image):
        sizes.append(image.size)
        return Image.new("RGB", (5, 9), "white")

    data = ImageData("photos", image_size=8, num_workers=0, train_transforms=[replace_with_white])
    assert not next(iter(data.val_dataloader()))[0].eq(255).all()
    assert not sizes
    images, _ = next(iter(data.train_dataloader()))
    assert images.shape[1:] == (3, 8, 8)
    assert images.eq(255).all()
    assert set(sizes) == {(600, 400)}


def test_tensor_output_is_converted_and_normalized_output_is_rejected():
    image = generate_image(0, 0)
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    assert SampleTransforms(to_float)(image, 0).tobytes() == image.tobytes()
    with pytest.raises(InputError, match="train_transforms.*Normalize"):
        SampleTransforms([*to_float, v2.Normalize([0.5] * 3, [0.2] * 3)])(image, 0)


@pytest.mark.slow
def test_configured_transforms_resume_exactly_with_any_worker_count(cli, tiny_run_args, run_until_sigterm):
    Path("transforms.yaml").write_text(TRANSFORMS_YAML)
    base = [
        "fit",
        *tiny_run_args,
        *FAULT_INJECTOR_ARGS,
        "--data.augment.crop_scale",
        0.8,
        "--model.dropout",
        0.1,
    ]
    fit = [*base, "--config", "transforms.yaml", f"--data.train_transforms+={RAND_AUGMENT}"]
    cli(*fit, "--data.num_workers", 0, "--run_dir", "uninterrupted")
    run_until_sigterm(*fit, "--data.num_workers", 1, "--run_dir", "resumed", step=6)
    cli("fit", "--ckpt_path", "resumed", "--trust", "tests", "--data.num_workers", 0)
    assert have_same_weights("uninterrupted", "resumed")
    assert "degrees: 30" in Path("resumed/config.yaml").read_text()
    cli(*base, "--data.num_workers", 0, "--run_dir", "untransformed")
    assert not have_same_weights("uninterrupted", "untransformed")
    cli("test", "--ckpt_path", "resumed")  # torchvision's transforms need no --trust


@pytest.mark.parametrize(
    "transform",
    [RAND_AUGMENT, "torchvision.transforms.RandomHorizontalFlip", "tests.data.test_transforms.clamp_to_one"],
)
def test_per_image_transform_is_rejected_as_a_batch_transform(cli, tiny_run_args, transform):
    result = cli("fit", *tiny_run_args, "--data.transform", transform, status=2)
    assert "data.train_transforms" in result.err
    assert "Epoch" not in result.out


@pytest.mark.parametrize(
    ("augment", "expected_orientations"),
    [
        (Augment(vertical_flip=True), {(0, 1, 2, 3), (2, 3, 0, 1)}),
        (Augment(rotate90=True), {(0, 1, 2, 3), (1, 3, 0, 2), (3, 2, 1, 0), (2, 0, 3, 1)}),
    ],
)
def test_flips_and_rotations_are_drawn_uniformly_for_each_image(augment, expected_orientations):
    torch.manual_seed(0)
    images = torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2).expand(2000, 3, 2, 2)
    orientations, counts = augment(images)[:, 0].flatten(1).unique(dim=0, return_counts=True)
    assert set(map(tuple, orientations.tolist())) == expected_orientations
    assert (counts / 2000).tolist() == pytest.approx([1 / len(counts)] * len(counts), abs=0.04)


def test_evaluation_needs_no_trust_for_training_transforms(cli, tiny_run_args):
    flag = "--data.train_transforms+=tests.data.test_transforms.shift_with_global_generators"
    cli("fit", *tiny_run_args, flag, "--config", "debug", "--data.num_workers", 0, "--run_dir", "run")
    cli("test", "--ckpt_path", "run")
    assert "--trust tests" in cli("fit", "--ckpt_path", "run", status=2).err
