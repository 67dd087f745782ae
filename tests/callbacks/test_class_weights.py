import pytest
import torch
import torch.nn.functional as F

from lit_vision import ImageData, TimmClassifier, ViTClassifier
from lit_vision.support.errors import InputError
from tests.samples import write_classes
from tests.trainers import SMALL_VIT, build_quiet_trainer


@pytest.fixture
def imbalanced_data(tmp_path):
    write_classes(tmp_path / "data", 40, names=["common"])
    write_classes(tmp_path / "data", 10, seed=1, names=["rare"])
    return ImageData("data", image_size=16, num_workers=0)


def test_loss_is_the_mean_over_classes_however_a_batch_is_split(imbalanced_data):
    model = ViTClassifier.for_data(imbalanced_data, class_weights="balanced", **SMALL_VIT)
    build_quiet_trainer(max_steps=1).fit(model, imbalanced_data)
    labels = torch.as_tensor(imbalanced_data.dataset.labels[imbalanced_data.splits["train"]]).long()
    logits = torch.randn(len(labels), 2, generator=torch.Generator().manual_seed(0))
    expected = sum(F.cross_entropy(logits[labels == index], labels[labels == index]) for index in (0, 1)) / 2
    halves = [model.task.loss(*half) for half in zip(logits.chunk(2), labels.chunk(2), strict=True)]
    torch.testing.assert_close(sum(halves) / 2, expected)
    torch.testing.assert_close(model.task.loss(logits, F.one_hot(labels).float()), expected)


def test_probe_predicts_a_uniform_prior_for_constant_features(imbalanced_data):
    model = TimmClassifier.for_data(
        imbalanced_data, name="test_vit", pretrained=False, class_weights="balanced"
    )
    torch.nn.init.zeros_(model.net.norm.weight)
    model.probe.schedule()
    build_quiet_trainer().validate(model, imbalanced_data, verbose=False)
    assert model(torch.zeros(1, 3, 16, 16)).softmax(1)[0, 1].item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("settings", [{"multi_label": True}, {"loss": "torch.nn.CrossEntropyLoss"}])
def test_losses_that_would_ignore_the_weights_are_rejected(settings):
    with pytest.raises(InputError, match="class_weights"):
        ViTClassifier(["a", "b"], {"size": 8}, class_weights="balanced", **SMALL_VIT, **settings)
