import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lit_vision.modules.probe_race import order_samples, race_probes


def test_sample_prefix_has_four_images_of_each_of_its_classes():
    strata = np.concatenate([np.arange(100).repeat(8), [100, 101]])
    order = order_samples(strata, np.arange(len(strata)))
    assert sorted(order) == list(range(len(strata)))
    assert np.unique_counts(strata[order[:64]]).counts.tolist() == [4] * 16
    assert set(strata[order[-2:]]) == {100, 101}  # a single image cannot be cross-validated


def test_sample_prefix_is_spread_over_groups():
    group_ids = np.arange(40).repeat(25)
    order = order_samples(group_ids % 2, group_ids)
    assert len(set(group_ids[order[:40]])) == 40


@pytest.mark.parametrize("multi_label", [False, True])
def test_race_selects_informative_features_and_eliminates_noise_on_the_first_sample(multi_label):
    torch.manual_seed(0)
    classes = torch.arange(400) % 4
    one_hot = F.one_hot(classes).float()
    labels = one_hot if multi_label else classes
    features = {"noise": torch.randn(400, 4), "signal": one_hot + 0.1 * torch.randn(400, 4)}
    requested_counts = dict.fromkeys(features, 0)

    def build_feature_function(name):
        def get_features(indices):
            requested_counts[name] += len(indices)
            return features[name][indices], labels[indices]

        return get_features

    order = order_samples(classes.numpy(), np.arange(400))
    best_name, scores = race_probes({name: build_feature_function(name) for name in features}, order, order)
    assert best_name == "signal"
    assert requested_counts == {"noise": 64, "signal": 256}
    assert scores["signal"][-1].error_rate < 0.02
    assert scores["noise"][-1].error_rate > 0.5


def test_equally_informative_networks_are_rarely_eliminated_on_the_first_sample():
    indices = np.arange(65)  # one more than the first sample
    labels = torch.from_numpy(indices % 2)
    is_eliminated = []
    for seed in range(8):
        torch.manual_seed(seed)
        features = {name: 0.5 * labels[:, None] + torch.randn(65, 16) for name in "abcd"}
        functions = {
            name: lambda indices, values=values: (values[indices], labels[indices])
            for name, values in features.items()
        }
        _, scores = race_probes(functions, indices, indices)
        is_eliminated += [len(history) == 1 for history in scores.values()]
    assert np.mean(is_eliminated) < 0.1


def test_features_that_only_identify_the_group_do_not_win():
    torch.manual_seed(0)
    group_ids = np.arange(32).repeat(2)
    labels = torch.from_numpy(group_ids % 2)
    features = {
        "group": F.one_hot(torch.from_numpy(group_ids)).float(),
        "weak": labels[:, None] + 0.5 * torch.randn(64, 1),
    }
    functions = {
        name: lambda indices, name=name: (features[name][indices], labels[indices]) for name in features
    }
    assert race_probes(functions, np.arange(64), np.arange(64))[0] == "group"
    assert race_probes(functions, np.arange(64), group_ids)[0] == "weak"


def test_autocast_does_not_change_the_regressions():
    features = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    functions = {"net": lambda indices: (features[indices], (features[indices, 0] > 0).long())}
    expected = race_probes(functions, np.arange(32), np.arange(32))
    with torch.autocast("cpu", torch.bfloat16):
        assert race_probes(functions, np.arange(32), np.arange(32)) == expected


def test_race_without_held_out_samples_returns_the_first_network():
    functions = dict.fromkeys("ab", lambda indices: (torch.eye(3)[indices], torch.arange(3)[indices]))
    assert race_probes(functions, np.arange(3), np.arange(3)) == ("a", {"a": [], "b": []})
