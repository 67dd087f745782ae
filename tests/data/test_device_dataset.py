import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_vision import Augment, ImageData, ViTClassifier
from lit_vision.data import device_dataset
from lit_vision.data.device_dataset import DeviceBatchDataset, limit_batches_per_chunk
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.sampler import TrainSampler
from lit_vision.support.errors import InputError
from tests.trainers import build_quiet_trainer

CPU = torch.device("cpu")
AUGMENT = Augment(crop_padding=1, flip=True, trivial=True, erase=0.5)


@pytest.fixture
def data(tiny_data):
    return ImageData(str(tiny_data))


def load_images(data, start=(0, 0), sample_indices=None, batches_per_chunk=4, **options):
    """Return the augmented images of each remaining batch of an epoch."""
    indices = data.splits["train"] if sample_indices is None else sample_indices
    sampler = TrainSampler(indices, 6, 1, 0, lambda: start, batches_per_chunk=batches_per_chunk, **options)
    dataset = DeviceBatchDataset(data.dataset, CPU, AUGMENT)
    return [dataset[batch][0] for batch in sampler]


@pytest.mark.parametrize("max_device_bytes", [0, 2**20])
def test_unaugmented_chunks_give_the_batches_of_the_cache(data, monkeypatch, max_device_bytes):
    monkeypatch.setattr(device_dataset, "MAX_DEVICE_BYTES", max_device_bytes)
    dataset = DeviceBatchDataset(data.dataset, CPU, None)
    for batch in TrainSampler(data.splits["train"], 6, 1, 0, lambda: (0, 0), batches_per_chunk=4):
        torch.testing.assert_close(dataset[batch], data.dataset[batch])
    assert np.shares_memory(dataset.pixels.numpy(), data.dataset.array)


@pytest.mark.parametrize(("max_device_bytes", "pixel_device"), [(0, "cpu"), (2**20, "meta")])
def test_batches_are_on_the_device_and_pixels_only_if_they_fit(
    data, monkeypatch, max_device_bytes, pixel_device
):
    monkeypatch.setattr(device_dataset, "MAX_DEVICE_BYTES", max_device_bytes)
    dataset = DeviceBatchDataset(data.dataset, torch.device("meta"), None)
    images, labels = dataset[next(iter(TrainSampler(data.splits["train"], 6, 1, 0, lambda: (0, 0))))]
    assert (images.device.type, labels.device.type, dataset.pixels.device.type) == (
        "meta",
        "meta",
        pixel_device,
    )


def test_resume_from_any_batch_gives_the_same_pixels(data):
    expected = load_images(data)
    for first_batch in range(len(expected)):
        torch.manual_seed(first_batch)
        torch.testing.assert_close(load_images(data, (0, first_batch)), expected[first_batch:])


def test_random_draws_differ_among_batches_epochs_and_ranks(data):
    batches = [
        images
        for epoch in range(2)
        for rank in range(2)
        for images in load_images(data, (epoch, 0), np.zeros(54, int), rank=rank, world_size=2)
    ]
    assert len({images.numpy().tobytes() for images in batches}) == len(batches) == 36


def test_chunk_size_is_limited_in_bytes():
    assert limit_batches_per_chunk(16, 1000, Preprocess(32)) == 16
    assert limit_batches_per_chunk(16, 128, Preprocess(224)) == 3
    assert limit_batches_per_chunk(16, 1000, Preprocess(224)) == 1


@pytest.mark.parametrize(("batches_per_chunk", "expected_sizes"), [(1, [6] * 9), (4, [24, 24, 6])])
def test_fit_augments_each_image_once(tiny_data, batches_per_chunk, expected_sizes):
    augmented_sizes = []
    trained_images = []

    class InvertingAugment(Augment):
        def __call__(self, images):
            augmented_sizes.append(len(images))
            return 255 - images

    data = ImageData(str(tiny_data), 6, augment=InvertingAugment(), batches_per_chunk=batches_per_chunk)
    model = ViTClassifier.for_data(data, patch_size=2, width=8, depth=1, heads=1)
    recorder = LambdaCallback(on_train_batch_start=lambda _, __, batch, *___: trained_images.extend(batch[0]))
    build_quiet_trainer(max_epochs=1, callbacks=recorder).fit(model, data)
    assert augmented_sizes == expected_sizes
    expected = {(255 - data.dataset.load_image(index)).tobytes() for index in data.splits["train"]}
    assert {image.numpy().tobytes() for image in trained_images} == expected


def test_eval_batch_multiplier_enlarges_only_evaluation_batches(tiny_data):
    data = ImageData(str(tiny_data), 2, eval_batch_multiplier=3)
    assert [len(next(iter(loader))[0]) for loader in (data.train_dataloader(), data.val_dataloader())] == [
        2,
        6,
    ]


@pytest.mark.parametrize("name", ["batches_per_chunk", "eval_batch_multiplier"])
def test_zero_is_rejected(tiny_data, name):
    with pytest.raises(InputError, match=name):
        ImageData(str(tiny_data), **{name: 0})
