import numpy as np
import pytest
import torch

from lit_vision import ImageData, TimmClassifier
from lit_vision.callbacks.linear_probe import sample_stratified
from tests.samples import write_classes
from tests.trainers import build_quiet_trainer


def test_stratified_sample_is_proportional_and_includes_every_class():
    labels = np.repeat([0, 1, 2], [900, 99, 1])
    assert np.bincount(labels[sample_stratified(labels, 100)]).tolist() == [89, 10, 1]
    assert len(sample_stratified(labels, 5000)) == 1000


@pytest.mark.parametrize(("balance", "expected_prior"), [(False, 0.2), (True, 0.5)])
def test_probe_predicts_the_training_prior_for_constant_features(tmp_path, balance, expected_prior):
    write_classes(tmp_path / "data", 40, names=["common"])
    write_classes(tmp_path / "data", 10, seed=1, names=["rare"])
    data = ImageData("data", image_size=16, balance=balance)
    model = TimmClassifier.for_data(data, name="test_vit", pretrained=False, probe_images=12)
    torch.nn.init.zeros_(model.net.norm.weight)
    model.probe.schedule()
    build_quiet_trainer().validate(model, data, verbose=False)
    probabilities = model(torch.zeros(1, 3, 16, 16)).softmax(1)
    assert probabilities[0, 1].item() == pytest.approx(expected_prior, abs=0.01)
