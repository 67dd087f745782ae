import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_vision import ImageData
from lit_vision.data.splits.assignment import restore_splits
from lit_vision.data.splits.duplicates import DisjointSet, get_duplicate_group_ids, get_split_group_ids
from lit_vision.data.splits.holdout import SplitInputs
from lit_vision.data.splits.lineage import EMPTY_LINEAGE, USAGE_BY_SPLIT
from lit_vision.support.errors import InputError
from tests.samples import (
    TINY_RUN_ARGS,
    generate_image,
    generate_photo,
    generate_washer_image,
    write_classes,
    write_image,
)

FRACTIONS = {"val": 0.1, "test": 0.1}
class_size_lists = st.lists(st.integers(1, 60), min_size=1, max_size=5)
sample_lists = st.lists(  # label, digest, group
    st.tuples(st.integers(0, 2), st.integers(0, 60), st.sampled_from(["", "", *"abcdefghijkl"])),
    min_size=1,
    max_size=60,
)


def assign_sample_splits(samples, seed=0, prior_usages=None):
    labels, digests, groups = map(np.array, zip(*samples, strict=True))
    split_groups = DisjointSet(digests)
    for index in np.flatnonzero(groups != ""):
        split_groups.union(index, groups.tolist().index(groups[index]))
    prior_usages = np.array(prior_usages or [0] * len(samples))
    inputs = SplitInputs(labels, digests, split_groups.find_all(), prior_usages, labels)
    return inputs.assign_splits(FRACTIONS, seed).tolist()


def count_classes_by_split(data):
    return [data.index.count_class_samples(indices).tolist() for indices in data.splits.values()]


def write_fixed_camera_images(image_count, brightness_step=0.0):
    """Write exposures of one scene that differ only in noise, and in a black square for class `defect`."""
    rng = np.random.default_rng(0)
    scene = np.asarray(generate_photo(0, 0, (96, 96)))
    for class_name in ("good", "defect"):
        for index in range(image_count):
            pixels = scene + rng.normal(brightness_step * index, 2, (96, 96, 1))
            if class_name == "defect":
                top, left = rng.integers(0, 88, 2)
                pixels[top : top + 8, left : left + 8] = 0
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            write_image(Path("data", class_name, f"{index}.jpg"), image)


def write_patients(patient_counts):
    """Write labels.csv, with ten images of each patient and `patient_counts[label]` patients in a class."""
    rows = ["path,label,group"]
    for label, patient_count in enumerate(patient_counts):
        for index in range(10 * patient_count):
            write_image(Path(f"{label}-{index}.png"), generate_image(label, index))
            rows.append(f"{label}-{index}.png,class{label},patient{label}-{index // 10}")
    Path("labels.csv").write_text("\n".join(rows), encoding="utf-8")


@given(class_size_lists, st.integers(0, 9))
def test_every_class_is_split_in_proportion(class_sizes, seed):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    samples = [(label, digest, "") for digest, label in enumerate(labels)]
    counts = Counter(zip(labels, assign_sample_splits(samples, seed), strict=True))
    for label, size in enumerate(class_sizes):
        holdout_count = max(1, round(size / 10))
        val_count = holdout_count * (size > 1)
        test_count = holdout_count * (size > 2)
        expected = [size - val_count - test_count, val_count, test_count]
        assert [counts[label, split] for split in ("train", "val", "test")] == expected


@given(sample_lists)
def test_duplicates_and_groups_stay_together_and_every_class_is_in_train(samples):
    sample_splits = assign_sample_splits(samples)
    split_by_key = {}
    for (_, digest, group), split in zip(samples, sample_splits, strict=True):
        assert split in ("train", "val", "test")
        assert split_by_key.setdefault(digest, split) == split
        assert not group or split_by_key.setdefault(group, split) == split
    train_labels = {
        sample[0] for sample, split in zip(samples, sample_splits, strict=True) if split == "train"
    }
    assert train_labels == {sample[0] for sample in samples}


@given(sample_lists, st.data())
def test_split_is_independent_of_sample_order(samples, data):
    shuffled = data.draw(st.permutations(samples))
    expected = dict(zip(samples, assign_sample_splits(samples), strict=True))
    assert dict(zip(shuffled, assign_sample_splits(shuffled), strict=True)) == expected


def test_split_depends_on_seed():
    samples = [(0, digest, "") for digest in range(50)]
    assert assign_sample_splits(samples, seed=0) != assign_sample_splits(samples, seed=1)


def test_four_large_groups_fill_every_split():
    samples = [(digest % 2, digest, f"site {digest // 40}") for digest in range(160)]
    assert Counter(assign_sample_splits(samples)) == {"train": 80, "val": 40, "test": 40}


@given(
    st.lists(st.lists(st.integers(2, 40), min_size=3, max_size=6), min_size=1, max_size=4), st.integers(0, 9)
)
def test_class_with_three_groups_of_any_size_is_in_every_split(group_sizes_by_class, seed):
    memberships = [
        (label, f"{label}-{group}")
        for label, group_sizes in enumerate(group_sizes_by_class)
        for group, size in enumerate(group_sizes)
        for _ in range(size)
    ]
    samples = [(label, digest, group) for digest, (label, group) in enumerate(memberships)]
    labels = [label for label, _ in memberships]
    assert len(set(zip(labels, assign_sample_splits(samples, seed), strict=True))) == 3 * len(set(labels))


@pytest.mark.parametrize("seed", range(5))
def test_group_with_most_samples_stays_in_train(seed):
    samples = [(0, digest, "large" if digest >= 10 else f"small {digest // 5}") for digest in range(100)]
    assert Counter(assign_sample_splits(samples, seed)) == {"train": 90, "val": 5, "test": 5}


@given(sample_lists, sample_lists, st.integers(0, 9))
def test_sample_never_gets_a_lower_usage_than_before(samples, added_samples, seed):
    sample_splits = assign_sample_splits(samples)
    usages = [USAGE_BY_SPLIT[split] for split in sample_splits]
    assert assign_sample_splits(samples, prior_usages=usages) == sample_splits
    new_splits = assign_sample_splits(samples + added_samples, seed, usages + [0] * len(added_samples))
    assert all(USAGE_BY_SPLIT[split] >= usage for split, usage in zip(new_splits, usages, strict=False))


def test_fixed_camera_images_are_stratified_with_a_warning():
    write_fixed_camera_images(50)
    data = ImageData("data")
    assert count_classes_by_split(data) == [[40, 40], [5, 5], [5, 5]]
    (warning,) = data.splits.get_warnings(EMPTY_LINEAGE)
    assert "split individually" in warning.message


def test_duplicate_among_fixed_camera_images_is_still_found():
    write_fixed_camera_images(50)
    Image.open("data/good/0.jpg").save("data/good/0.png")
    index = ImageData("data").index
    group_ids = get_split_group_ids(index)
    group_ids_by_name = {
        Path(index.get_name(i)).name: group_ids[i] for i in np.flatnonzero(index.labels == 1)
    }
    assert group_ids_by_name["0.png"] == group_ids_by_name["0.jpg"]
    assert len(set(group_ids_by_name.values())) == 50


def test_slowly_changing_scene_is_stratified():
    write_fixed_camera_images(50, brightness_step=0.3)
    _, *holdout_counts = count_classes_by_split(ImageData("data"))
    assert all(5 <= count <= 7 for counts in holdout_counts for count in counts)


def test_independent_fine_textures_are_not_duplicates():
    rng = np.random.default_rng(0)
    for index in range(6):  # too few to count as a scene
        pixels = rng.normal(128, 6, (512, 512)).astype(np.uint8)
        write_image(Path("data", "ab"[index % 2], f"{index}.bmp"), Image.fromarray(pixels))
    data = ImageData("data")
    assert len(set(get_duplicate_group_ids(data.index))) == 6
    assert count_classes_by_split(data) == [[1, 1], [1, 1], [1, 1]]


def test_similar_images_are_not_bound_together():
    for index in range(60):
        write_image(Path("data", "ab"[index % 2], f"{index}.bmp"), generate_washer_image(index))
    assert len(set(get_split_group_ids(ImageData("data").index))) == 60


@pytest.mark.parametrize(("patient_counts", "split"), [((10, 2), "test"), ((10, 1), "val"), ((1, 1), "val")])
def test_too_few_groups_stop_training_with_a_working_flag(cli, patient_counts, split):
    write_patients(patient_counts)
    arguments = ["fit", *TINY_RUN_ARGS, "--trainer.max_epochs", 1, "--data.source", "labels.csv"]
    error = cli(*arguments, status=2).err
    assert f"{split} split would have no image of class" in error
    assert f"in {patient_counts[1]} group" in error
    assert "--data.group_by none" in error
    cli("prepare", *arguments[1:], "--data.group_by", "none")


def test_too_few_groups_do_not_stop_an_audit_or_a_recorded_split(cli):
    write_patients((10, 2))
    cli("audit", "--source", "labels.csv")
    assert json.loads(Path("audit.json").read_bytes())["classes"]["class1"]["test"] == 0
    data = ImageData("labels.csv")
    restore_splits(data.index, data.splits.state_dict()).require_trainable(data.classes)


def test_class_of_duplicates_stops_training():
    write_classes(Path("data"), count=10, names=["red", "green"])
    for quality in range(70, 100, 5):
        write_image(Path(f"data/blue/{quality}.jpg"), generate_photo(2, 0), quality=quality)
    data = ImageData("data")
    with pytest.raises(InputError, match="6 images of blue are duplicates of 1 distinct image"):
        data.splits.require_trainable(data.classes)
