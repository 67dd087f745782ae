"""Caches images without random access, such as those in parquet files, in an uncompressed Arrow file."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from lit_vision.data.readers.image_stores import read_byte_range
from lit_vision.support.files import load_cached

IMAGE_SCHEMA = pa.schema({"image": pa.large_binary(), "name": pa.string()})


class ArrowImageStore:
    """An `ImageStore` of the `image` column of an Arrow file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.key = path.stem
        file_buffer, table = _map_table(path)
        ranges = [np.empty((2, 0), np.int64)]
        for chunk in table["image"].chunks:
            _, offset_buffer, data_buffer = chunk.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64)[: len(chunk) + 1]
            chunk_offset = max(0, data_buffer.address - file_buffer.address)
            ranges.append(np.stack([offsets[:-1] + chunk_offset, np.diff(offsets)]))
        self.offsets, self.sizes = np.hstack(ranges)

    def open(self, index: int) -> BinaryIO:
        return read_byte_range(self.path, int(self.offsets[index]), int(self.sizes[index]))

    def get_name(self, index: int) -> str:
        return _map_table(self.path)[1]["name"][index].as_py()

    def get_stamps(self) -> np.ndarray:
        return np.arange(len(self.offsets)) + 1  # a cached table never changes

    def read_column(self, name: str) -> list[Any]:
        return _map_table(self.path)[1][name].to_numpy().tolist()


@cache
def _map_table(path: Path) -> tuple[pa.Buffer, pa.Table]:
    file_buffer = pa.memory_map(str(path)).read_buffer()
    return file_buffer, pa.ipc.open_file(file_buffer).read_all()


def load_image_table(
    cache_key: str, generate_batches: Callable[[], Iterable[dict]], schema: pa.Schema = IMAGE_SCHEMA
) -> ArrowImageStore:
    """Open the cached table, first writing it from batches that have the columns of `schema`."""

    def write_table(file: BinaryIO) -> None:
        with pa.ipc.new_file(file, schema) as writer:
            for batch in generate_batches():
                writer.write(pa.record_batch(batch, schema))

    def open_table(path: Path) -> ArrowImageStore:
        _map_table.cache_clear()
        return ArrowImageStore(path)

    return load_cached(f"tables/{cache_key}.arrow", write_table, open_table)
