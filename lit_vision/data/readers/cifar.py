"""Reads the `cifar-10-batches-py` directory of the original CIFAR-10 download."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from torchvision.datasets import CIFAR10

from lit_vision.data.index import Origins, SampleList
from lit_vision.data.readers.arrow_cache import IMAGE_SCHEMA, load_image_table
from lit_vision.data.readers.image_stores import encode_lossless
from lit_vision.support.errors import InputError
from lit_vision.support.files import hash_file_stat, hash_values

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
SCHEMA = pa.schema([*IMAGE_SCHEMA, ("label", pa.string()), ("split", pa.string())])


def read_cifar_batches(directory: Path) -> SampleList:
    class LocalCIFAR10(CIFAR10):  # torchvision verifies each file's checksum before it unpickles it
        base_folder = directory.name

    def generate_batches() -> Iterator[dict]:
        for split in ("train", "test"):
            try:
                dataset = LocalCIFAR10(directory.parent, train=split == "train")
            except RuntimeError as error:
                raise InputError(
                    f"{directory} is not the original CIFAR-10: a file is missing or differs; "
                    "extract it again, or use --data.source cifar10"
                ) from error
            yield {
                "image": [encode_lossless(image) for image in dataset.data],
                "name": [f"{split} image {index}" for index in range(len(dataset))],
                "label": [CLASSES[class_index] for class_index in dataset.targets],
                "split": [split] * len(dataset),
            }

    cache_key = hash_values([hash_file_stat(path) for path in sorted(directory.iterdir())])
    images = load_image_table(cache_key, generate_batches, SCHEMA)
    labels = [(name,) for name in images.read_column("label")]
    origin = f"the batch files in {directory.name}"
    return SampleList(images, labels, images.read_column("split"), Origins(origin, origin), CLASSES)
