"""The Python API, used with a plain Trainer as in a notebook."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from lightning import LightningDataModule, LightningModule, seed_everything
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lit_vision
from lit_vision import Classifier, ImageData, NetClassifier, Preprocess, TimmClassifier, ViTClassifier
from lit_vision.support.errors import InputError
from tests.samples import COLORS, PROJECT_ROOT, generate_image, read_docs_example, write_classes
from tests.trainers import SMALL_VIT, build_quiet_trainer

MODEL_SETTINGS = SMALL_VIT | {"lr": 1e-2}
IMAGES = torch.tensor(np.stack([generate_image(row % 3, row) for row in range(60)])).permute(0, 3, 1, 2)
LABELS = torch.arange(60) % 3


@pytest.mark.parametrize(
    "convert_image",
    [
        lambda image: image,
        lambda image: image / 255,
        lambda image: image.double(),
        lambda image: image.permute(1, 2, 0).numpy(),
        lambda image: image.permute(1, 2, 0).numpy() / 255,
        transforms.ToPILImage(),
    ],
)
def test_every_image_format_gives_the_same_input_to_datamodule_and_predictor(convert_image, finished_run):
    data = ImageData([(convert_image(image), label) for image, label in zip(IMAGES, LABELS, strict=True)])
    assert np.array_equal(data.dataset.array, IMAGES)
    predictor = lit_vision.load(finished_run)
    assert predictor(convert_image(IMAGES[1])) == predictor(IMAGES[1:2]) == predictor(generate_image(1, 1))


def test_torch_datasets_keep_their_class_names_and_splits():
    write_classes(Path("photos"), 10)
    dataset = ImageFolder("photos", transforms.ToTensor())
    data = ImageData({"train": Subset(dataset, range(0, 30, 2)), "val": Subset(dataset, range(1, 30, 2))})
    assert data.classes == ["blue", "green", "red"]
    assert [len(indices) for indices in data.splits.values()] == [15, 15, 0]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.Normalize(0.5, 0.25), "remove Normalize"),
        (transforms.RandomHorizontalFlip(), "random transforms"),
    ],
)
def test_dataset_with_normalization_or_random_transforms_is_rejected(transform, message):
    torch.manual_seed(0)
    write_classes(Path("photos"), 10)
    with pytest.raises(InputError, match=message):
        ImageData(ImageFolder("photos", transforms.Compose([transforms.ToTensor(), transform])))


def test_documented_custom_objects_train_and_restore():
    namespace = {}
    exec(read_docs_example("python.md", "TensorDataset"), namespace)
    expected = namespace["model"].eval().predict_step((255 * namespace["images"][:4]).round()).detach()
    np.testing.assert_allclose([result.probabilities for result in namespace["results"]], expected, atol=1e-6)
    assert lit_vision.load("mine.ckpt", net=namespace["net"]).model.net is not namespace["net"]
    with pytest.raises(InputError, match=r"lit_vision.load\(path, net=...\)"):
        lit_vision.load("mine.ckpt")


def test_training_without_the_unrestored_custom_loss_is_rejected():
    calls = []

    def compute_loss(logits, targets):
        calls.append(1)
        return F.cross_entropy(logits, targets)

    data = ImageData(TensorDataset(IMAGES, LABELS))
    model = ViTClassifier.for_data(data, loss=compute_loss, **MODEL_SETTINGS)
    trainer = build_quiet_trainer(max_steps=1)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    assert calls == [1]
    with pytest.raises(InputError, match="restored without its loss"):
        build_quiet_trainer(max_steps=1).fit(Classifier.restore("model.ckpt"), data)
    restored_model = Classifier.restore("model.ckpt", loss=F.cross_entropy)
    build_quiet_trainer(max_steps=1).fit(restored_model, data)
    assert restored_model.training


def test_local_subclass_trains_predicts_and_restores():
    class ScaledLossClassifier(ViTClassifier):
        def __init__(self, classes, preprocess, gain=1.0, **settings):
            super().__init__(classes, preprocess, registers=1, **settings)
            self.gain = gain
            self.save_hyperparameters()

        def training_step(self, batch, batch_idx):
            return self.gain * super().training_step(batch, batch_idx)

    torch.manual_seed(0)
    data = ImageData(TensorDataset(IMAGES, LABELS), batch_size=12)
    model = ScaledLossClassifier.for_data(data, gain=2.0, **MODEL_SETTINGS)
    trainer = build_quiet_trainer(max_epochs=5)
    trainer.fit(model, data)
    assert torch.cat(trainer.predict(model, data)).argmax(1).tolist() == LABELS[data.splits["test"]].tolist()
    trainer.save_checkpoint("subclass.ckpt")
    restored_model = ScaledLossClassifier.restore("subclass.ckpt")
    assert restored_model.gain == 2
    for dataset in (IMAGES, TensorDataset(IMAGES, LABELS)):
        probabilities = torch.cat(trainer.predict(restored_model, DataLoader(dataset, 16)))
        assert torch.equal(probabilities.argmax(1), LABELS)
    with pytest.raises(InputError, match="ScaledLossClassifier.restore"):
        lit_vision.load("subclass.ckpt")


def test_plain_lightning_module_trains_on_image_data():
    class PlainModule(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            assert batch[0].abs().max() < 3
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    trainer = build_quiet_trainer(max_epochs=4)
    trainer.fit(PlainModule(), ImageData(TensorDataset(IMAGES, LABELS), batch_size=12))
    assert trainer.callback_metrics["accuracy"] == 1


def test_linear_probe_runs_with_a_plain_datamodule():
    torch.save(timm.create_model("test_vit").state_dict(), "weights.pth")
    model = TimmClassifier(COLORS, Preprocess(16), "test_vit", weights="weights.pth", lr=1e-9)
    dataset = TensorDataset(IMAGES.repeat(1, 1, 2, 2), LABELS)
    trainer = build_quiet_trainer(max_epochs=1)
    trainer.fit(model, LightningDataModule.from_datasets(dataset, dataset, batch_size=20))
    assert trainer.callback_metrics["val/acc"] == 1


def test_datamodule_does_not_retain_the_previous_model_input_spec(tiny_data):
    data = ImageData(tiny_data)
    previous_model = ViTClassifier(["gray", *COLORS], Preprocess(12), **MODEL_SETTINGS)
    build_quiet_trainer().test(previous_model, data, verbose=False)
    model = NetClassifier.for_data(data, net=nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))
    assert (data.classes, model.classes, data.preprocess.size) == (COLORS, COLORS, 8)
    assert build_quiet_trainer().test(model, data, verbose=False)[0]["test/count"] == 21


@pytest.mark.slow
def test_import_and_load_do_not_modify_global_state(finished_run):
    code = """
import ctypes, os, sys, warnings, lightning, timm, torch
from PIL import Image

def get_global_state():
    return Image.MAX_IMAGE_PIXELS, dict(os.environ), torch.get_num_threads(), list(warnings.filters)

def record_and_load_library(name, *args, **kwargs):
    library_names.append(name)
    return load_library(name, *args, **kwargs)

initial_state = get_global_state()
library_names = []
load_library = ctypes.CDLL
ctypes.CDLL = record_and_load_library
import lit_vision
lit_vision.load(sys.argv[1])(Image.new("RGB", (9, 9)))
assert get_global_state() == initial_state and None not in library_names
"""
    subprocess.run(
        [sys.executable, "-c", code, finished_run],
        env=os.environ | {"PYTHONPATH": str(PROJECT_ROOT)},
        check=True,
    )


def test_concatenated_datasets_match_classes_by_name_and_subsets_keep_class_indices():
    first_dataset = TensorDataset(IMAGES[:30], LABELS[:30])
    first_dataset.classes = COLORS
    second_dataset = TensorDataset(IMAGES[30:], 2 - LABELS[30:])
    second_dataset.classes = COLORS[::-1]
    data = ImageData(first_dataset + second_dataset)
    assert (data.classes, data.index.labels.tolist()) == (COLORS, LABELS.tolist())
    non_red_indices = [index for index in range(30) if index % 3]
    assert ImageData(Subset(first_dataset, non_red_indices)).classes == COLORS
    assert ImageData(Subset(TensorDataset(IMAGES, LABELS), non_red_indices)).classes == ["0", "1", "2"]


def test_standalone_loader_is_augmented_and_each_fit_reads_the_current_seed():
    random_values = []

    def record_random_value(images, targets):
        random_values.append(torch.rand(()).item())
        return images, targets

    data = ImageData(TensorDataset(IMAGES, LABELS), transform=record_random_value)
    for seed in (1, 2, 1):
        seed_everything(seed)
        build_quiet_trainer(max_steps=1).fit(ViTClassifier.for_data(data, **MODEL_SETTINGS), data)
    assert random_values[0] == random_values[2] != random_values[1]
    model = ViTClassifier.for_data(data, **MODEL_SETTINGS)
    build_quiet_trainer(max_steps=1).fit(model, data.train_dataloader())
    assert len(random_values) > 3
