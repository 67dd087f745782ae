import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lit_vision.optim.logistic_regression import (
    build_validation_folds,
    fit_coefficients,
    fit_logistic_regression,
)


def generate_clusters(sample_count, class_count=3, feature_count=5, distance=1.0):
    labels = torch.arange(sample_count) % class_count
    centers = distance * torch.eye(class_count, feature_count)
    return torch.randn(sample_count, feature_count) + centers[labels], labels


def fit_and_predict(features, labels, test_features, group_ids=None):
    """Return the class probabilities for `test_features`."""
    if group_ids is None:
        group_ids = np.arange(len(labels))
    class_count = int(labels.max()) + 1
    head, _ = fit_logistic_regression(features, labels, torch.ones(len(labels)), group_ids, class_count)
    return (test_features @ head.weight.T + head.bias).softmax(1)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_the_gradient_is_zero_at_the_fitted_coefficients():
    features, labels = generate_clusters(90)
    features = F.pad(features, (0, 1), value=1)
    coefficients = fit_coefficients(features, labels, torch.ones(90), 2.0, torch.zeros(3, 6), 200)
    residuals = (features @ coefficients.T).softmax(1) - torch.eye(3)[labels]
    assert (residuals.T @ features + 2.0 * F.pad(coefficients[:, :-1], (0, 1))).abs().max() < 0.02


def test_predictions_are_invariant_to_feature_scale_and_offset():
    features, labels = generate_clusters(90)
    transformed = 50 * features + 7
    expected = fit_and_predict(features, labels, features)
    torch.testing.assert_close(fit_and_predict(transformed, labels, transformed), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("sample_count", "class_count", "distance"), [(200, 2, 1.5), (400, 50, 5.0), (3000, 3, 2.0)]
)
def test_confidence_matches_test_accuracy(sample_count, class_count, distance):
    features, labels = generate_clusters(sample_count, class_count, 100, distance)
    test_features, test_labels = generate_clusters(3000, class_count, 100, distance)
    confidence, predictions = fit_and_predict(features, labels, test_features).max(dim=1)
    assert abs(confidence.mean() - (predictions == test_labels).float().mean()) < 0.06


def test_a_weak_signal_is_recovered_from_strong_correlated_noise():
    def add_noise(signal):
        return 0.02 * signal + torch.randn(len(signal), 1) * torch.tensor([1.0, 0.5])

    features, labels = generate_clusters(200, 2, 2, 3.0)
    test_features, test_labels = generate_clusters(2000, 2, 2, 3.0)
    predictions = fit_and_predict(add_noise(features), labels, add_noise(test_features)).argmax(1)
    assert (predictions == test_labels).float().mean() > 0.93


def test_duplicated_noise_does_not_raise_confidence():
    features, labels = generate_clusters(60, 2, 100, 0.0)
    group_ids = np.tile(np.arange(60), 3)
    probabilities = fit_and_predict(features.repeat(3, 1), labels.repeat(3), torch.randn(500, 100), group_ids)
    assert probabilities.amax(dim=1).mean() < 0.65


@pytest.mark.parametrize("sample_count", [3, 4, 6, 30])
def test_few_separable_samples_give_correct_and_finite_logits(sample_count):
    features, labels = generate_clusters(sample_count, distance=50)
    probabilities = fit_and_predict(features, labels, features)
    assert torch.equal(probabilities.argmax(1), labels)
    assert probabilities.min() > 1e-6


def test_folds_keep_groups_together_and_every_class_in_training():
    labels = np.array([0] * 10 + [1] * 4 + [2])
    group_ids = np.array([*range(10), 10, 10, 11, 11, 12])
    folds = build_validation_folds(labels, group_ids)
    assert sorted(np.concatenate(folds)) == list(range(14))
    for fold in folds:
        training_indices = np.setdiff1d(range(15), fold)
        assert set(labels[training_indices]) == {0, 1, 2}
        assert not set(group_ids[fold]) & set(group_ids[training_indices])


def test_the_head_uses_class_means_above_max_logit_count():
    means = torch.randn(6000, 64)
    labels = torch.arange(6000)
    head, _ = fit_logistic_regression(means + 3, labels, torch.ones(6000), labels.numpy(), 6000)
    test_features = means[:200] + 3 + 0.3 * torch.randn(200, 64)
    assert torch.equal((test_features @ head.weight.T + head.bias).argmax(dim=1), labels[:200])
