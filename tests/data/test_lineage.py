"""No evaluation includes samples that the model has used, whatever has happened to the files since."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import ExifTags, Image, ImageOps

from lit_vision import Classifier, ImageData, ViTClassifier
from lit_vision.data.splits.lineage import DataLineage, SplitUsage
from tests.samples import (
    PROJECT_ROOT,
    TINY_RUN_ARGS,
    generate_photo,
    generate_washer_image,
    read_checkpoint,
    read_summary,
    write_image,
    write_photos,
)

FIT_ARGS = ["fit", *TINY_RUN_ARGS, "--data.image_size", 8, "--trainer.max_epochs", 1]


@pytest.fixture
def first_run(cli):
    """Return the directory of a run on 60 photos: 48 train, 6 val and 6 test."""
    write_photos("photos")
    cli(*FIT_ARGS, "--data.source", "photos", "--run_dir", "first")
    return "first"


def parse_image_count(result):
    return int(re.search(r"\((\d+) images\)", result.out)[1])


def read_split_digests(run_directory, split):
    return set(read_checkpoint(run_directory)["ImageData"][split].tolist())


def record_lineage(source):
    data = ImageData(source)
    return DataLineage.from_index(data.index, data.splits.get_sample_usages())


@pytest.mark.slow
def test_checkpoint_records_the_samples_of_all_its_ancestors(cli, first_run):
    for seed, (parent, child) in enumerate([(first_run, "second"), ("second", "third")], start=1):
        write_photos(f"new{seed}", seed=seed)
        cli(*FIT_ARGS, "--init_from", parent, "--data.source", f"new{seed}", "--run_dir", child)
    for source in ("photos", "new1", "new2"):
        assert parse_image_count(cli("test", "--ckpt_path", "third", "--data.source", source)) == 6


def test_generated_splits_of_extended_data_avoid_samples_that_an_ancestor_used(cli, first_run):
    write_photos("photos", count=10, seed=1)
    data_arguments = ["--data.source", "photos", "--data.split_seed", 5]
    cli(*FIT_ARGS, "--init_from", first_run, *data_arguments, "--run_dir", "second")
    for split in ("train", "val"):
        assert read_split_digests(first_run, split) <= read_split_digests("second", split)
    assert [read_summary("second")[split]["count"] for split in ("val", "test")] == [9, 9]


def test_class_that_an_ancestor_used_entirely_stops_training(cli):
    write_photos("old/train", count=10)
    write_photos("old/val", count=2, seed=1)
    cli(*FIT_ARGS, "--data.source", "old", "--run_dir", "parent")
    write_photos("new", count=10, seed=2)
    shutil.rmtree("new/red")
    shutil.copytree("old/train/red", "new/red")
    error = cli(*FIT_ARGS, "--init_from", "parent", "--data.source", "new", status=2).err
    assert "no image of class red: the 10 images of red include 10 that the initial checkpoint" in error


def test_ancestor_samples_in_a_source_split_are_reported_in_summary_and_report(cli, first_run):
    write_photos("presplit/train", seed=1)
    shutil.copytree("photos", "presplit/test")
    output = cli(*FIT_ARGS, "--init_from", first_run, "--data.source", "presplit", "--run_dir", "second").out
    for text in (output, str(read_summary("second")["warnings"]), Path("second/report.html").read_text()):
        assert "54 test images are, or share a group with, ones that an earlier run was trained" in text


@pytest.mark.slow
@pytest.mark.parametrize("change", ["edit_exif", "recompress", "convert", "resize_and_rename", "crop"])
def test_modified_files_are_recognized(cli, first_run, change):
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = "a caption"
    for index, path in enumerate(sorted(Path("photos").rglob("*.jpg"))):
        image = Image.open(path)
        image.load()
        path.unlink()
        if change == "resize_and_rename":
            image.resize((80, 60)).save(path.with_name(f"small{index}.jpg"), quality=70)
        elif change == "crop":
            ImageOps.crop(image, (16, 12)).save(path)
        elif change == "convert":
            image.save(path.with_suffix(".png"))
        else:
            image.save(path, exif=exif, quality="keep" if change == "edit_exif" else 40)
    for command in ("test", "validate"):
        assert parse_image_count(cli(command, "--ckpt_path", first_run)) == 6


def test_center_crops_are_recognized_beside_their_originals_and_under_new_names():
    write_photos("photos")
    lineage = record_lineage("photos")
    for path in list(Path("photos").rglob("*.jpg")):
        ImageOps.crop(Image.open(path), (35, 15)).resize((64, 64)).save(path.with_suffix(".crop.png"))
    write_photos("photos", count=10, seed=1)
    usages = lineage.match_samples(ImageData("photos").index)
    assert np.bincount(usages).tolist() == [30, 2 * 6, 2 * 6, 2 * 48]


def test_lineage_without_radial_hashes_loads_and_merges():
    write_photos("old", count=10)
    write_photos("new", count=10, seed=1)
    tensors = record_lineage("old").to_tensors()
    released_tensors = {key: tensors[key] for key in ("roles", "digests", "places", "groups", "sketches")}
    lineage = DataLineage.from_tensors(released_tensors)
    assert not lineage.match_samples(ImageData("new").index).any()
    merged_lineage = DataLineage.from_tensors((lineage + record_lineage("new")).to_tensors())
    for source in ("old", "new"):
        assert np.bincount(merged_lineage.match_samples(ImageData(source).index)).tolist() == [0, 3, 3, 24]


def test_new_images_of_a_training_patient_are_excluded(cli):
    def write_dataset(seeds):
        rows = [f"{seed}.jpg,{seed % 2},{seed % 20 if seed < 100 else seed}" for seed in seeds]
        Path("labels.csv").write_text("\n".join(["path,label,group", *rows]))
        for seed in seeds:
            generate_photo(seed % 2, seed).save(f"{seed}.jpg")

    write_dataset(range(40))
    cli(*FIT_ARGS, "--data.source", "labels.csv", "--run_dir", "run")
    assert read_summary("run")["test"]["count"] == 4
    write_dataset([*range(60), 100])  # a third image of each patient, and one new patient
    assert parse_image_count(cli("test", "--ckpt_path", "run")) == 7
    write_dataset([*range(60, 80), 100])  # none of the old images
    assert parse_image_count(cli("test", "--ckpt_path", "run")) == 3


def test_near_duplicates_stay_in_one_generated_split_and_are_reported_across_source_splits(cli):
    write_photos("data/train")
    for path in list(Path("data/train").rglob("*.jpg")):
        Image.open(path).resize((96, 72)).save(path.with_suffix(".small.jpg"), quality=60)
    for seed in range(3):
        data = ImageData("data/train", split_seed=seed)
        original_counts = [
            len({data.index.get_name(index).split(".")[0] for index in indices})
            for indices in data.splits.values()
        ]
        assert original_counts == [48, 6, 6]

    write_photos("data/test", count=5, seed=1)
    Image.open("data/train/red/0-0.jpg").save("data/test/red/duplicate.png")
    cli(*FIT_ARGS, "--data.source", "data", "--run_dir", "run")
    assert "1 test images are also in an earlier split" in read_summary("run")["warnings"][0]


def test_similar_images_count_as_new_and_are_recognized_after_conversion(cli):
    for seed in range(90):
        path = Path("old" if seed < 60 else "new", "ab"[seed % 2], f"{seed}.png")
        write_image(path, generate_washer_image(seed))
    cli(*FIT_ARGS, "--data.source", "old", "--run_dir", "run")
    assert read_summary("run")["test"]["count"] == 6
    assert parse_image_count(cli("test", "--ckpt_path", "run", "--data.source", "new")) == 30
    for path in Path("old").rglob("*.png"):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.unlink()
    assert parse_image_count(cli("test", "--ckpt_path", "run")) == 6


def test_similar_new_images_at_the_old_paths_count_as_new():
    def write_washers(first_seed):
        for index in range(40):
            write_image(
                Path("data", "ab"[index % 2], f"{index}.bmp"), generate_washer_image(first_seed + index)
            )

    write_washers(0)
    lineage = record_lineage("data")
    write_washers(40)
    assert (lineage.get_prior_usages(ImageData("data").index) == SplitUsage.UNSEEN).all()


def test_new_exposures_from_the_same_cameras_at_the_old_paths_count_as_new():
    rng = np.random.default_rng(0)

    def write_exposures():
        for index in range(160):
            scene = np.asarray(generate_photo(0, index % 10, (32, 32)))
            pixels = (scene + rng.normal(0, 3, scene.shape)).clip(0, 255).astype(np.uint8)
            write_image(Path("data", "ab"[index % 2], f"{index}.bmp"), Image.fromarray(pixels))

    write_exposures()
    lineage = record_lineage("data")
    write_exposures()
    assert (lineage.match_samples(ImageData("data").index) == SplitUsage.UNSEEN).all()


def test_different_images_at_the_old_paths_are_evaluated_with_a_warning(cli, first_run):
    for index, path in enumerate(Path("photos/red").iterdir()):
        generate_photo(0, [7, index]).save(path)
    result = cli("test", "--ckpt_path", first_run)
    assert parse_image_count(result) == 24
    assert "18 files that the model was trained or validated on now hold different images" in result.out


def test_validation_split_is_kept_when_an_image_is_added(cli, first_run):
    generate_photo(0, 999).save("photos/red/new.jpg")
    expected_loss = read_summary(first_run)["val"]["loss"]
    assert f"loss {expected_loss:.4f} (6 images)" in cli("validate", "--ckpt_path", first_run).out
    assert parse_image_count(cli("test", "--ckpt_path", first_run)) == 7


def test_plain_trainer_tests_a_restored_model_on_unused_samples_only(first_run):
    write_photos("photos", count=10, seed=1)
    data = ImageData("photos", split_seed=3)
    Trainer(logger=False, enable_progress_bar=False).test(Classifier.restore(first_run), data, verbose=False)
    test_digests = set(data.index.digests[data.splits["test"]].tolist())
    assert len(test_digests) == 9
    assert not test_digests & (read_split_digests(first_run, "train") | read_split_digests(first_run, "val"))


def test_format_1_checkpoint_rejects_reencoded_files(cli):
    shutil.copytree(PROJECT_ROOT / "tests/checkpoint/format_1", "old")
    checkpoint = read_checkpoint("old/run", "best")
    checkpoint["lit_vision"]["config"]["data"]["source"] = str(Path("old/data").resolve())
    torch.save(checkpoint, "old.ckpt")
    assert parse_image_count(cli("test", "--ckpt_path", "old.ckpt")) == 3
    for path in Path("old/data").rglob("*.bmp"):
        Image.open(path).save(path, "PNG")
    assert "have changed or are missing" in cli("test", "--ckpt_path", "old.ckpt", status=2).err


def test_metrics_name_the_classes_that_they_do_not_cover(cli):
    for seed in range(62):
        is_rare = seed < 2
        write_image(
            Path("data", "rare" if is_rare else "common", f"{seed}.jpg"), generate_photo(is_rare, seed)
        )
    Path("data/common/corrupt.jpg").write_text("x")
    output = cli(*FIT_ARGS, "--data.source", "data", "--data.skip_unreadable", True, "--run_dir", "run").out
    report = Path("run/report.html").read_text()
    for text in (output, str(read_summary("run")["warnings"]), report):
        assert "cover no image of rare" in text
        assert "too few images to evaluate rare (1)" in text
        assert "corrupt.jpg" in text
    assert "-0.00" not in report
    assert "cover no image of rare" in cli("test", "--ckpt_path", "run").out


def test_plain_trainer_checkpoint_requires_a_data_source(cli, tiny_data):
    data = ImageData(str(tiny_data))
    trainer = Trainer(max_steps=1, logger=False, enable_progress_bar=False, enable_checkpointing=False)
    trainer.fit(ViTClassifier.for_data(data, patch_size=2, width=8, depth=1, heads=1), data)
    trainer.save_checkpoint("plain.ckpt")
    for arguments in (["test", "--ckpt_path"], ["fit", "--trainer.max_epochs", 1, "--init_from"]):
        assert "which data? Give --data.source" in cli(*arguments, "plain.ckpt", status=2).err


def test_child_run_inherits_the_group_column(cli):
    for seed in range(40):
        generate_photo(seed % 2, seed).save(f"{seed}.jpg")
    for filename, seeds in [("a.csv", range(20)), ("b.csv", range(20, 40))]:
        rows = [f"{seed}.jpg,{seed % 2},t{seed % 10}" for seed in seeds]
        Path(filename).write_text("\n".join(["path,label,tree", *rows]))
    cli(*FIT_ARGS, "--data.source", "a.csv", "--data.group_column", "tree", "--run_dir", "parent")
    cli(
        *FIT_ARGS,
        "--config",
        "debug",
        "--init_from",
        "parent",
        "--data.source",
        "b.csv",
        "--run_dir",
        "child",
    )
    metadata = read_checkpoint("child")["lit_vision"]
    assert metadata["config"]["data"]["group_column"] == "tree"
    assert metadata["seen"]["roles"].bincount().tolist() == [0, 8, 8, 24]  # each tree is in one split
