import multiprocessing
import shutil
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_vision import Augment, ImageData, Mix, ViTClassifier
from lit_vision.callbacks.train_accuracy import select_train_sample
from lit_vision.data import dataset, scan
from lit_vision.support.files import get_cache_directory
from tests.samples import generate_image, write_parquet
from tests.trainers import build_quiet_trainer


def record_batches(data, **trainer_settings):
    batches = {"train": [], "val": []}
    recorder = LambdaCallback(
        on_train_batch_start=lambda trainer, model, batch, *_: batches["train"].append(batch),
        on_validation_batch_start=lambda trainer, model, batch, *_: batches["val"].append(batch),
    )
    model = ViTClassifier.for_data(data, patch_size=2, width=8, depth=1, heads=1)
    build_quiet_trainer(callbacks=recorder, num_sanity_val_steps=0, **trainer_settings).fit(model, data)
    return batches


def test_only_training_batches_are_augmented_and_mixing_stops_for_off_epochs(tiny_data):
    data = ImageData(str(tiny_data), 54, augment=Augment(erase=1), mix=Mix(mixup=1, off_epochs=1))
    unaugmented_images = {data.dataset.load_image(index).tobytes() for index in range(len(data.index))}
    batches = record_batches(data, max_epochs=3)
    assert [targets.ndim for _, targets in batches["train"]] == [2, 2, 1]
    assert not any(image.numpy().tobytes() in unaugmented_images for image in batches["train"][-1][0])
    assert all(
        image.numpy().tobytes() in unaugmented_images for images, _ in batches["val"] for image in images
    )
    first_images, _ = next(iter(data.build_eval_loader(select_train_sample(data.splits))))
    second_images, _ = next(iter(data.build_eval_loader(select_train_sample(data.splits))))
    assert torch.equal(first_images, second_images)
    assert all(image.numpy().tobytes() in unaugmented_images for image in first_images)


def test_overfit_batches_repeats_the_same_batch(tiny_data):
    batches = record_batches(ImageData(str(tiny_data), 6), max_epochs=2, overfit_batches=1)
    first_batch, second_batch = batches["train"]
    assert torch.equal(first_batch[0], second_batch[0])


def test_validation_split_is_stratified_and_independent_of_the_run_seed(tiny_data):
    val_splits = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        data = ImageData(str(tiny_data))
        val_splits.append(data.splits["val"].tolist())
    assert val_splits[0] == val_splits[1]
    assert set(data.index.splits[val_splits[0]]) == {"train"}
    assert np.bincount(data.index.labels[val_splits[0]]).tolist() == [2, 2, 2]


def test_images_are_decoded_once_and_cached_outside_the_source(tmp_path, monkeypatch):
    write_parquet(tmp_path / "data" / "train.parquet", 9, seed=41)
    cached_images = ImageData("data").dataset.array
    assert np.array_equal(cached_images[4].transpose(1, 2, 0), generate_image(1, [41, 4]))
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["train.parquet"]
    monkeypatch.setattr(scan, "map_in_threads", None)
    monkeypatch.setattr(dataset, "map_in_threads", None)
    assert np.array_equal(ImageData("data").dataset.array, cached_images)


def test_cache_key_depends_on_content_not_path(tmp_path):
    write_parquet(tmp_path / "data" / "train.parquet", 9, seed=42)
    shutil.copytree("data", "moved")
    original_images = ImageData("data").dataset.array
    assert ImageData("moved").dataset.array.filename == original_images.filename
    write_parquet(tmp_path / "data" / "train.parquet", 9, seed=43)
    assert not np.array_equal(ImageData("data").dataset.array, original_images)


def test_partially_written_cache_is_discarded(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))
    write_parquet(tmp_path / "data" / "train.parquet", 9)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            dataset.BatchDataset, "load_image", lambda self, index, seed=None: np.zeros(1 // (index < 5))
        )
        ImageData("data").train_dataloader()
    assert not list(get_cache_directory().glob("pixels/*.uint8"))
    assert len(ImageData("data").dataset.array) == 9


@pytest.mark.slow
def test_streaming_with_spawned_workers_matches_the_cache(tiny_data, monkeypatch):
    cached_batch = next(iter(ImageData(str(tiny_data), image_size=12).test_dataloader()))
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 0)
    loader = ImageData(str(tiny_data), image_size=12, num_workers=1).test_dataloader()
    loader.multiprocessing_context = "spawn"
    torch.testing.assert_close(next(iter(loader)), cached_batch)


def test_spawn_start_method_uses_two_training_workers_and_no_evaluation_workers(tiny_data, monkeypatch):
    cached_batch = next(iter(ImageData(str(tiny_data)).test_dataloader()))
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "spawn")
    data = ImageData(str(tiny_data), num_workers=7)
    loaders = [data.train_dataloader(), data.val_dataloader(), data.test_dataloader()]
    assert [loader.num_workers for loader in loaders] == [2, 0, 0]
    torch.testing.assert_close(next(iter(loaders[-1])), cached_batch)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_workers_use_fork_regardless_of_the_default_start_method(tiny_data, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "forkserver")
    loader = ImageData(str(tiny_data), num_workers=2).test_dataloader()
    assert (loader.num_workers, loader.multiprocessing_context.get_start_method()) == (2, "fork")
