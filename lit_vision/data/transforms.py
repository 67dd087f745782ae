"""Custom augmentation: `data.train_transforms` for each image, and `data.transform` for each batch."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import isclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_vision.data.decode import to_pil_image, to_rgb
from lit_vision.support.errors import InputError, require
from lit_vision.support.plugins import import_object, resolve_callable
from lit_vision.support.settings import Arguments, ImportPath

RANGE_CHECK_BATCHES = 20  # on a GPU, where each check forces a host-device sync
_GLOBAL_RNG_LOCK = threading.Lock()  # the threads that decode a batch share the global generators


class SampleTransforms:
    """Applies torchvision or albumentations transforms, or plain functions, to one decoded image."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        require(isinstance(transforms, Sequence), "data.train_transforms must be a list of transforms")
        for transform in transforms:
            require(
                callable(transform) and not isclass(transform),
                f"data.train_transforms takes transform instances or functions, not {transform!r}",
            )
        self.transforms = list(transforms)

    def __call__(self, image: Image.Image, seed: int) -> Image.Image:
        """Return the transformed RGB image. Equal seeds give equal results."""
        output: Any = image
        with _seed_global_generators(seed):
            for transform in self.transforms:
                try:
                    output = _apply_transform(transform, output)
                except (ValueError, TypeError) as error:
                    name = getattr(transform, "__name__", type(transform).__name__)
                    raise InputError(f"{name} in data.train_transforms failed: {error}") from error
        try:
            return to_rgb(to_pil_image(output))
        except (ValueError, TypeError) as error:
            raise InputError(f"data.train_transforms must return an image: {error}") from error


def _apply_transform(transform: Any, image: Any) -> Any:
    if _is_from_package(transform, "albumentations"):
        transform.set_random_seed(random.getrandbits(32))
        return transform(image=np.asarray(to_pil_image(image)))["image"]
    return transform(to_pil_image(image) if isinstance(image, np.ndarray) else image)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and restore their states afterwards."""
    with _GLOBAL_RNG_LOCK:
        torch_state = torch.get_rng_state()
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(torch_state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


class BatchTransform:
    """Applies `data.transform` to float images in [0, 255] and their targets, and checks the output range."""

    def __init__(self, path: ImportPath, arguments: Arguments) -> None:
        target = import_object("transform", path)
        name = target.__name__ if isclass(target) else type(target).__name__
        is_per_image = any(_is_from_package(target, package) for package in ("torchvision", "albumentations"))
        require(
            not is_per_image or name in ("MixUp", "CutMix"),
            f"data.transform is called on a batch of floats from 0 to 255, which {name} would clamp to 1 or "
            "augment with one random draw; list it in data.train_transforms, which runs on each image",
        )
        self.function = resolve_callable("transform", path, arguments)
        self.call_count = 0

    def __call__(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self.call_count += 1
        is_checked = images.is_cpu or self.call_count <= RANGE_CHECK_BATCHES
        is_bright = is_checked and bool(images.amax() > 32)
        images, targets = self.function(images.float(), targets)
        require(
            not is_bright or not 0 < images.amax() <= 1,
            "data.transform must return images from 0 to 255, but returned values of at most 1. torchvision "
            "clamps floats to 1; list such transforms in data.train_transforms, which runs on each image",
        )
        return images, targets


def _is_from_package(target: Any, package: str) -> bool:
    cls = target if isclass(target) else type(target)
    return any(base.__module__.partition(".")[0] == package for base in cls.__mro__)
