"""Decodes every image once before training, and caches its hashes and size."""

import io
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from lit_vision.data.bit_depth import compute_white_level
from lit_vision.data.decode import decode_image, describe_decode_error
from lit_vision.data.perceptual_hash import HASH_LENGTH, compute_perceptual_hashes, create_thumbnail
from lit_vision.data.radial_hash import RADIAL_HASH_SHAPE, compute_radial_hashes, create_center_thumbnail
from lit_vision.data.threads import map_in_threads
from lit_vision.support.files import READ_ERRORS, hash_bytes, hash_source_files, lock_cache_entry, open_atomic

RECORD_DTYPE = np.dtype(
    [
        ("stamp", np.int64),  # from `ImageStore.get_stamps`; 0 until the image has been decoded
        ("digest", np.int64),
        ("path_hash", np.int64),
        ("size", np.int32, 2),
        ("perceptual_hash", np.float16, HASH_LENGTH),
        ("radial_hash", np.float16, RADIAL_HASH_SHAPE),
        ("white_level", np.uint16),
    ],
    align=True,
)
MIN_DECODE_SIZE = 128  # larger JPEGs are decoded at reduced scale, which still reads all their data
MAX_BATCH_SIZE = 256
MAX_BATCH_SECONDS = 1.0  # bounds the work that is lost when the process is killed


class ImageStore(Protocol):
    """Encoded images by index. It is sent to loader workers, so it must be picklable."""

    key: str  # identifies this collection in the cache

    def open(self, index: int) -> BinaryIO:
        """Open the encoded image."""

    def get_name(self, index: int) -> str:
        """Return the image's absolute path, or another name for messages."""

    def get_stamps(self) -> np.ndarray:
        """Return an int64 for each image, which changes when its name or its bytes do."""


def scan_images(images: ImageStore) -> tuple[np.ndarray, dict[int, str]]:
    """Return a record for each image, and an error message for each unreadable one.

    Only new and changed images are decoded. Each batch of records is appended to a journal at once, so a
    scan resumes after any interruption without a signal handler, and writes each record only twice.
    """
    stamps = images.get_stamps()
    errors: dict[int, str] = {}
    code_hash = hash_source_files(
        scan_images, decode_image, compute_white_level, compute_perceptual_hashes, compute_radial_hashes
    )
    with lock_cache_entry(f"scans/{images.key}-{code_hash}.npy") as path:
        journal_path = path.with_suffix(".journal")
        records = _align_records(_load_records(path), stamps)
        _replay_journal(journal_path, records, stamps)
        if pending_indices := np.flatnonzero(records["stamp"] != stamps).tolist():
            with journal_path.open("ab") as journal:
                errors = _scan_pending_images(images, pending_indices, stamps, records, journal)
        if journal_path.exists() and journal_path.stat().st_size:
            with open_atomic(path) as file:
                np.save(file, records)
        journal_path.unlink(missing_ok=True)
    return records, errors


def _scan_pending_images(
    images: ImageStore, indices: list[int], stamps: np.ndarray, records: np.ndarray, journal: BinaryIO
) -> dict[int, str]:
    """Fill in `records[indices]`, append them to `journal`, and return the error messages by index."""
    errors: dict[int, str] = {}

    def scan_image(index: int) -> tuple[int, bytes, bytes] | None:
        name = images.get_name(index)
        try:
            with images.open(index) as file:
                content = file.read()
            image = decode_image(io.BytesIO(content), MIN_DECODE_SIZE)
        except Exception as error:  # Pillow's plugins raise many exception types for a corrupt file
            errors[index] = describe_decode_error(error, name)
            return None
        record = records[index]  # a view
        record["digest"] = hash_bytes(content)
        record["path_hash"] = _hash_path(name)
        record["size"] = image.info["full_size"]
        record["white_level"] = image.info.get("white_level", 0)
        return index, create_thumbnail(image), create_center_thumbnail(image)

    with closing(map_in_threads(scan_image, indices, "Checking images")) as results:
        for batch in _iterate_batches(filter(None, results)):
            batch_indices, thumbnails, center_thumbnails = map(list, zip(*batch, strict=True))
            records["perceptual_hash"][batch_indices] = compute_perceptual_hashes(thumbnails)
            records["radial_hash"][batch_indices] = compute_radial_hashes(center_thumbnails)
            records["stamp"][batch_indices] = stamps[batch_indices]
            _append_to_journal(journal, records[batch_indices])
    return dict(sorted(errors.items()))


def _iterate_batches[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield batches that are bounded in size and duration, and the partial batch if `items` raises."""
    batch: list[Item] = []
    start_time = time.monotonic()
    try:
        for item in items:
            batch.append(item)
            if len(batch) == MAX_BATCH_SIZE or time.monotonic() - start_time > MAX_BATCH_SECONDS:
                full_batch = batch
                batch = []
                yield full_batch
                start_time = time.monotonic()
    finally:
        if batch:
            yield batch


def _append_to_journal(journal: BinaryIO, records: np.ndarray) -> None:
    """Append one entry: the payload's length and CRC-32, as four bytes each, and then the payload."""
    payload = records.tobytes()
    journal.write(len(payload).to_bytes(4) + zlib.crc32(payload).to_bytes(4) + payload)
    journal.flush()


def _replay_journal(path: Path, records: np.ndarray, stamps: np.ndarray) -> None:
    """Copy the journal's records into `records`, and truncate it at the first incomplete or corrupt entry."""
    if not path.exists():
        return
    payloads = bytearray()
    with path.open("r+b") as journal:
        valid_size = 0
        while payload_size := int.from_bytes(journal.read(4)):
            checksum = int.from_bytes(journal.read(4))
            payload = journal.read(min(payload_size, MAX_BATCH_SIZE * RECORD_DTYPE.itemsize))
            if len(payload) != payload_size or zlib.crc32(payload) != checksum:
                break
            payloads += payload
            valid_size = journal.tell()
        journal.truncate(valid_size)
    replayed = _align_records(np.frombuffer(payloads, RECORD_DTYPE), stamps)
    np.copyto(records, replayed, where=replayed["stamp"] == stamps)


def _load_records(path: Path) -> np.ndarray:
    try:
        return np.load(path)
    except READ_ERRORS:
        return np.zeros(0, RECORD_DTYPE)


def _align_records(records: np.ndarray, stamps: np.ndarray) -> np.ndarray:
    """Return the record of each stamp, or a zeroed record where there is none."""
    if not len(records):
        return np.zeros(len(stamps), RECORD_DTYPE)
    if np.array_equal(records["stamp"], stamps):
        return records
    order = records["stamp"].argsort()
    aligned = records[order[np.searchsorted(records["stamp"], stamps, sorter=order) % len(records)]]
    aligned[aligned["stamp"] != stamps] = 0
    return aligned


def _hash_path(name: str) -> int:
    """Hash a path without its extension, which format conversion changes. Return 0 for any other name."""
    return hash_bytes(os.fsencode(os.path.splitext(name)[0])) if os.path.isabs(name) else 0
