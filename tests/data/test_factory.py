import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

from lit_vision import ImageData
from lit_vision.data.readers import download
from lit_vision.data.readers.shapes import generate_scene
from lit_vision.support.errors import InputError
from tests.samples import PROJECT_ROOT, write_classes, write_parquet


def test_prepare_downloads_so_that_later_runs_need_no_server(hub, cli):
    paths = [
        hub / f"datasets/uoft-cs/cifar100/resolve/main/cifar100/{split}-00000-of-00001.parquet"
        for split in ("train", "test")
    ]
    for seed, path in enumerate(paths):
        write_parquet(path, 12, seed, label="fine_label", extra={"coarse_label": [0, 1] * 6})
    assert (
        "24 images of 3 classes" in cli("prepare", "--data.source", "cifar100", "--model.patch_size", 2).out
    )
    for path in paths:
        path.unlink()
    assert ImageData("cifar100", label_column="coarse_label").classes == ["0", "1"]


def test_failed_download_suggests_local_copy(hub, cli):
    error = cli("fit", "--config", "vit_cifar", status=2).err
    assert "could not download" in error
    assert "--data.source" in error


@pytest.mark.slow
def test_offline_hub_suggests_local_copy(tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "LIT_VISION_CACHE": str(tmp_path), "PYTHONPATH": str(PROJECT_ROOT)}
    command = [sys.executable, "-m", "lit_vision", "fit", "--config", "vit_cifar"]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert "--data.source" in process.stderr
    assert "Traceback" not in process.stderr


def test_original_cifar_directory_is_read_only_if_checksums_match(tmp_path, monkeypatch):
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (30, 3072), dtype=np.uint8)
    checksums = {}
    for name, content in {
        "data_batch_1": {"data": pixels[:20], "labels": [0, 9] * 10},
        "test_batch": {"data": pixels[20:], "labels": [9, 0] * 5},
        "batches.meta": {"label_names": list("0123456789")},
    }.items():
        (directory / name).write_bytes(pickle.dumps(content))
        checksums[name] = hashlib.md5((directory / name).read_bytes()).hexdigest()
    with pytest.raises(InputError, match="not the original CIFAR-10"):
        ImageData(str(directory))

    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", checksums["data_batch_1"]]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", checksums["test_batch"]]])
    monkeypatch.setitem(CIFAR10.meta, "md5", checksums["batches.meta"])
    for source in (directory, tmp_path):
        data = ImageData(str(source))
        images, labels = next(iter(data.test_dataloader()))
        assert [data.classes[label] for label in labels[:2]] == ["truck", "airplane"]
        assert np.array_equal(images.flatten(1), pixels[20:])


def test_builtin_name_that_is_also_a_directory_is_ambiguous(tmp_path):
    write_parquet(tmp_path / "shapes" / "train.parquet", 9)
    with pytest.raises(InputError, match="write ./shapes"):
        ImageData("shapes")
    assert len(ImageData("./shapes").index) == 9


def test_scene_is_seeded_and_its_box_contains_the_object():
    assert np.array_equal(generate_scene("train", 3).pixels, generate_scene("train", 3).pixels)
    assert not np.array_equal(generate_scene("train", 3).pixels, generate_scene("test", 3).pixels)
    for index in range(12):
        pixels, _, (left, top, right, bottom) = generate_scene("val", index)
        rows, columns = np.nonzero(pixels.mean(2) > 150)
        assert top < rows.mean() < bottom
        assert left < columns.mean() < right


def test_flowers_are_verified_extracted_and_cached(server, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))
    write_classes(tmp_path / "flower_photos", count=10)
    (tmp_path / "flower_photos/LICENSE.txt").write_text("credits")
    with tarfile.open(archive := tmp_path / "served/photos.tgz", "w:gz") as tar:
        tar.add("flower_photos")
    monkeypatch.setattr(download, "FLOWERS_URL", f"{server}/photos.tgz")
    with pytest.raises(InputError, match="(?s)could not download.*hash.*--data.source"):
        ImageData("flowers")

    monkeypatch.setattr(download, "FLOWERS_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    assert [len(indices) for indices in ImageData("flowers").splits.values()] == [24, 3, 3]
    shutil.rmtree("served")
    assert ImageData("flowers").classes == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["disconnect", "stall"], None),
        (["disconnect"] * 3, "closed after 4 of"),
        (["stall"] * 3, "timed out"),
    ],
)
def test_download_is_retried_and_its_failure_is_reported(tmp_path, monkeypatch, faults, message):
    write_classes(tmp_path / "flower_photos", count=10)
    with tarfile.open("photos.tgz", "w:gz") as tar:
        tar.add("flower_photos")
    content = (tmp_path / "photos.tgz").read_bytes()
    remaining_faults = iter(faults)

    class FlakyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = next(remaining_faults, None)
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % len(content))
            self.wfile.write(content[:4] if fault else content)
            time.sleep(1 if fault == "stall" else 0)

    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.4)
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0.01, 0.02))
    monkeypatch.setattr(download, "FLOWERS_SHA256", hashlib.sha256(content).hexdigest())
    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(download, "FLOWERS_URL", f"http://127.0.0.1:{server.server_port}/photos.tgz")
        try:
            with pytest.raises(InputError, match=message) if message else nullcontext():
                assert len(ImageData("flowers").index) == 30
        finally:
            server.shutdown()
