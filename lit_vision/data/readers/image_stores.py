"""Access to encoded images that are files, byte strings or byte ranges of a larger file."""

import io
import os
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lit_vision.data.bit_depth import WHITE_IS_ZERO_TAGS, is_white_is_zero
from lit_vision.data.decode import to_pil_image, to_rgb
from lit_vision.support.files import hash_bytes, hash_file_stat, hash_values


class PackedPaths:
    """Many paths in one string, which takes less memory than a list, and which a fork does not copy."""

    def __init__(self, paths: Collection[str]) -> None:
        self.prefix = os.path.commonprefix([min(paths), max(paths)])
        self.suffixes = "".join(path[len(self.prefix) :] for path in paths)
        self.offsets = array("q", accumulate((len(path) - len(self.prefix) for path in paths), initial=0))

    def __getitem__(self, index: int) -> str:
        return self.prefix + self.suffixes[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return (self.prefix + self.suffixes[start:end] for start, end in pairwise(self.offsets))


class FileImageStore:
    """An `ImageStore` of file paths. A custom reader may also supply the encoded bytes."""

    def __init__(self, root: Path, images: Sequence[str | bytes] | PackedPaths) -> None:
        self.key = hash_values(str(root))
        self.images = images

    def open(self, index: int) -> BinaryIO:
        image = self.images[index]
        return io.BytesIO(image) if isinstance(image, bytes) else open(image, "rb")

    def get_name(self, index: int) -> str:
        image = self.images[index]
        return image if isinstance(image, str) else f"row {index}"

    def get_stamps(self) -> np.ndarray:
        hashes = (
            hash_bytes(image) if isinstance(image, bytes) else hash_file_stat(image) for image in self.images
        )
        return np.fromiter(hashes, np.int64)


def read_byte_range(path: Path, offset: int, size: int) -> BinaryIO:
    """Read part of a file. With a memory map, the file's pages would count as this process's memory."""
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        return io.BytesIO(file.read(size))


def encode_lossless(image: Any) -> bytes:
    """Encode a PIL image, array or tensor as BMP, which is the fastest format to write and read."""
    pil_image = to_pil_image(image)
    file = io.BytesIO()
    if pil_image.mode.startswith("I;16"):  # stays 16-bit, since the white level depends on the whole dataset
        pil_image.save(file, "TIFF", tiffinfo=WHITE_IS_ZERO_TAGS if is_white_is_zero(pil_image) else {})
    else:
        to_rgb(pil_image).save(file, "BMP")
    return file.getvalue()
