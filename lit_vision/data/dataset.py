"""Datasets that return an entire batch: from one memory-mapped array if possible, otherwise by decoding."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import PIL
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_vision.data.bit_depth import to_uint8
from lit_vision.data.decode import decode_image, describe_decode_error
from lit_vision.data.index import DatasetIndex, match_class_names
from lit_vision.data.preprocess import Preprocess, to_channels_first
from lit_vision.data.sampler import PADDING, BatchIndices
from lit_vision.data.threads import map_in_threads
from lit_vision.data.transforms import SampleTransforms
from lit_vision.support.errors import InputError, ResumableError
from lit_vision.support.files import hash_source_files, hash_values, load_cached

MAX_CACHE_BYTES = 2**31  # of decoded pixels, for one dataset


class BatchDataset(Dataset):
    """Decodes images on demand. An item is a uint8 (batch, 3, height, width) tensor and its labels.

    Args:
        classes: The model's classes, which number the labels. Those of `index` are matched to them by name.
        crop_scale: The minimum area fraction of the random resized crop of training images.
        transforms: Applied to each training image before it is cropped and resized.
    """

    def __init__(
        self,
        index: DatasetIndex,
        classes: list[str],
        preprocess: Preprocess,
        crop_scale: float | None = None,
        transforms: SampleTransforms | None = None,
    ) -> None:
        self.index = index
        self.classes = classes
        self.labels = _remap_labels(index, classes)
        self.preprocess = preprocess
        self.crop_scale = crop_scale
        self.transforms = transforms
        self.thread_count = 1

    def with_threads(self, thread_count: int) -> Self:
        """Return a shallow copy that decodes each batch with `thread_count` threads."""
        dataset = copy.copy(self)
        dataset.thread_count = thread_count
        return dataset

    def __getitem__(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.load_batch(batch)), self.get_labels(batch.indices)

    def get_labels(self, indices: np.ndarray) -> Tensor:
        """Return class indices or, for multi-label data, (batch, classes) floats."""
        labels = torch.from_numpy(self.labels[indices])
        return labels if labels.ndim == 1 else labels.float()

    def load_batch(self, batch: BatchIndices) -> np.ndarray:
        images = np.zeros((len(batch.indices), 3, *self.preprocess.shape), np.uint8)

        def load_row(row: int) -> None:
            seed = None if batch.seeds is None else int(batch.seeds[row])
            images[row] = self.load_image(batch.indices[row], seed)

        rows = np.flatnonzero(batch.indices != PADDING).tolist()
        with ThreadPoolExecutor(self.thread_count) as pool:
            list(pool.map(load_row, rows) if self.thread_count > 1 else map(load_row, rows))
        return images

    def load_image(self, sample_index: int, seed: int | None = None) -> np.ndarray:
        """Return a (3, height, width) image: for training if `seed` is given, else for evaluation."""
        try:
            with self.index.open(sample_index) as file:
                if seed is not None and self.transforms:
                    return self._load_transformed(file, self.transforms, seed)
                if seed is not None and self.crop_scale:
                    return self.preprocess.random_resized_crop(file, self.crop_scale, seed)
                return self.preprocess(file)
        except ValueError as error:
            raise InputError(f"cannot use {self.index.get_name(sample_index)}: {error}") from error
        except OSError as error:
            name = self.index.get_name(sample_index)
            reason = describe_decode_error(error, name)
            raise ResumableError(
                f"{name} was moved or changed while in use ({reason}); restore it"
            ) from error

    def _load_transformed(self, file: BinaryIO, transforms: SampleTransforms, seed: int) -> np.ndarray:
        # Decode at full size, because a transform's parameters may be in pixels.
        image = transforms(decode_image(file, white_level=self.preprocess.white_level), seed)
        if self.crop_scale:
            return self.preprocess.random_resized_crop(image, self.crop_scale, seed)
        return to_channels_first(self.preprocess.resize_image(image))


class MemmapBatchDataset(BatchDataset):
    """Decodes all images once, into a file that later runs and all ranks map into memory."""

    def __init__(self, index: DatasetIndex, classes: list[str], preprocess: Preprocess) -> None:
        super().__init__(index, classes, preprocess)

        def write_array(file: BinaryIO) -> None:
            for image in map_in_threads(self.load_image, range(len(index)), "Decoding images"):
                file.write(image.tobytes())

        def read_array(path: Path) -> np.memmap:
            # Copy-on-write mode, because torch has no read-only tensors. It never changes the file.
            array = np.memmap(path, np.uint8, "c", shape=(len(index), 3, *preprocess.shape))
            if not all(np.array_equal(array[row], self.load_image(row)) for row in (0, len(index) - 1)):
                raise ValueError("decoding and resizing gave different pixels for the same image")
            return array

        geometry = replace(preprocess, mean=Preprocess.mean, std=Preprocess.std)
        code_version = hash_source_files(decode_image, to_uint8, Preprocess, BatchDataset), PIL.__version__
        cache_name = f"pixels/{hash_values(index.fingerprint, geometry, code_version)}.uint8"
        self.array = load_cached(cache_name, write_array, read_array)

    def load_batch(self, batch: BatchIndices) -> np.ndarray:
        return self.array[batch.indices]


def build_dataset(
    index: DatasetIndex,
    classes: list[str],
    preprocess: Preprocess,
    crop_scale: float | None,
    transforms: SampleTransforms | None,
) -> BatchDataset:
    is_cacheable = (
        not (crop_scale or transforms) and len(index) * 3 * preprocess.pixel_count <= MAX_CACHE_BYTES
    )
    if is_cacheable:
        return MemmapBatchDataset(index, classes, preprocess)
    return BatchDataset(index, classes, preprocess, crop_scale, transforms)


def _remap_labels(index: DatasetIndex, classes: list[str]) -> np.ndarray:
    """Return the labels as indices of `classes`, with one extra row so that index PADDING has that label."""
    index_by_name = {name: class_index for class_index, name in enumerate(classes)}
    matches = match_class_names(index.classes, classes)
    mapping = np.array(
        [index_by_name[matches[name]] if name in matches else PADDING for name in index.classes]
    )
    if index.labels.ndim == 1:
        return np.append(mapping[index.labels], PADDING)
    is_known = mapping != PADDING
    labels = np.zeros((len(index) + 1, len(classes)), np.int8)
    labels[:-1, mapping[is_known]] = index.labels[:, is_known]
    labels[-1] = PADDING
    return labels
