import io
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from lit_vision.data import scan
from lit_vision.data.scan import scan_images
from tests.samples import encode_image, generate_image

IMAGE_COUNT = 700
STOP_INDEX = 600


class MemoryImageStore:
    """An ImageStore that records each read, and calls `stop` when image STOP_INDEX is opened."""

    def __init__(self, key="memory", stop=None):
        self.key = key
        self.stop = stop
        self.contents = [encode_image(generate_image(0, seed), "BMP") for seed in range(IMAGE_COUNT)]
        self.versions = np.zeros(IMAGE_COUNT, np.int64)
        self.opened_indices = []

    def open(self, index):
        if self.stop and index == STOP_INDEX:
            self.stop()
        self.opened_indices.append(index)
        return io.BytesIO(self.contents[index])

    def get_name(self, index):
        return f"image {index}"

    def get_stamps(self):
        return 1 + np.arange(IMAGE_COUNT) + IMAGE_COUNT * self.versions


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))


def run_interrupted_scan():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scan_images(MemoryImageStore(stop=interrupt))


def assert_matches_uninterrupted_scan(store):
    """Scan `store`, and return the indices that were read."""
    records, errors = scan_images(store)
    reference = MemoryImageStore("reference")
    reference.contents = store.contents
    reference.versions = store.versions
    expected_records, expected_errors = scan_images(reference)
    assert errors == expected_errors
    for name in records.dtype.names:
        if records[name].dtype.kind == "f":  # rounding may depend on the batch size
            np.testing.assert_allclose(records[name], expected_records[name], rtol=1e-3, atol=1e-3)
        else:
            np.testing.assert_array_equal(records[name], expected_records[name])
    return sorted(store.opened_indices)


def test_scan_resumes_after_keyboard_interrupt():
    run_interrupted_scan()
    assert assert_matches_uninterrupted_scan(MemoryImageStore()) == list(range(STOP_INDEX, IMAGE_COUNT))
    assert assert_matches_uninterrupted_scan(MemoryImageStore()) == []
    assert not list(Path("cache/scans").glob("*.journal"))


def scan_until_sigterm():
    scan_images(MemoryImageStore(stop=lambda: os.kill(os.getpid(), signal.SIGTERM)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_scan_resumes_after_sigterm():
    process = multiprocessing.get_context("spawn").Process(target=scan_until_sigterm)
    process.start()
    process.join(timeout=240)
    process.kill()
    assert process.exitcode == -signal.SIGTERM
    assert assert_matches_uninterrupted_scan(MemoryImageStore())[0] > STOP_INDEX - scan.MAX_BATCH_SIZE


def test_slow_scan_is_saved_before_a_batch_is_full(monkeypatch):
    monkeypatch.setattr(scan, "MAX_BATCH_SECONDS", -1)
    monkeypatch.setattr("lit_vision.data.threads.MIN_ITEM_SECONDS", float("inf"))  # read in order
    journal_sizes = []

    def record_journal_size():
        (journal_path,) = Path("cache/scans").glob("*.journal")
        journal_sizes.append(journal_path.stat().st_size)

    scan_images(MemoryImageStore(stop=record_journal_size))
    assert journal_sizes == [STOP_INDEX * (8 + scan.RECORD_DTYPE.itemsize)]


@pytest.mark.parametrize("tail", [b"", bytes(50), bytes(5000)], ids=["truncated", "zeroed", "zero_padded"])
def test_corrupt_journal_entry_is_scanned_again(tail):
    run_interrupted_scan()
    (journal_path,) = Path("cache/scans").glob("*.journal")
    journal_path.write_bytes(journal_path.read_bytes()[:-50] + tail)
    first_index = assert_matches_uninterrupted_scan(MemoryImageStore())[0]
    assert STOP_INDEX - scan.MAX_BATCH_SIZE <= first_index < STOP_INDEX


def test_images_that_changed_after_an_interruption_are_scanned_again():
    run_interrupted_scan()
    store = MemoryImageStore()
    store.contents[3] = encode_image(generate_image(1, 0))
    store.contents[5] = b"corrupt"
    store.versions[[3, 5]] = 1
    assert assert_matches_uninterrupted_scan(store) == [3, 5, *range(STOP_INDEX, IMAGE_COUNT)]
