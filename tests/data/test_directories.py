import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_vision import Augment, ImageData
from lit_vision.data.decode import FORMATS
from lit_vision.data.readers.image_stores import FileImageStore
from tests.data.suggestions import apply_suggestions
from tests.samples import (
    TINY_RUN_ARGS,
    encode_image,
    generate_image,
    read_summary,
    write_classes,
    write_image,
)


def get_split_sizes(source, **settings):
    return [len(indices) for indices in ImageData(str(source), **settings).splits.values()]


def test_unusual_names_formats_and_links_give_same_batches_as_clean_directory(tmp_path):
    class_names = ["café", "my dog", "猫"]
    exif = Image.Exif()
    exif[0x0112] = 6
    encoders = {
        "0.JPG": lambda image: encode_image(
            image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95
        ),
        "1 copy.jpeg": lambda image: encode_image(image.convert("CMYK"), "JPEG", quality=95),
        "2/nested/deep.webp": lambda image: encode_image(image, "WEBP", lossless=True),
        "3.png": lambda image: encode_image(image.convert("RGBA")),
        "4 no suffix": lambda image: encode_image(image, "BMP"),
        "5.tif": lambda image: encode_image(image, "TIFF"),
        "6.avif": lambda image: encode_image(image, "AVIF", quality=95),
        "7 really a png.jpg": encode_image,
    }
    split_directories = {"train": "Train", "val": "VALIDATION", "test": "test_images"}
    for seed, (split, split_directory) in enumerate(split_directories.items()):
        for label, class_name in enumerate(class_names):
            spelling = unicodedata.normalize("NFD" if seed else "NFC", class_name)
            directory = tmp_path / "unusual/archive" / split_directory / spelling
            for index, (file_name, encode) in enumerate(encoders.items()):
                image = generate_image(label, [seed, index], (3, 2)).resize(
                    (60, 40), Image.Resampling.BICUBIC
                )
                write_image(tmp_path / "clean" / split / class_name / f"{index}.png", image)
                (directory / file_name).parent.mkdir(parents=True, exist_ok=True)
                (directory / file_name).write_bytes(encode(image))
            for file_name in ("._0.JPG", "Thumbs.db", ".DS_Store", "notes.txt", "README"):
                (directory / file_name).write_text("not an image")
    for directory in ("__MACOSX/archive", "archive/Train/.ipynb_checkpoints", "archive/Train/猫/@eaDir"):
        write_classes(tmp_path / "unusual" / directory, count=1)
    Path("unusual/archive/Train/my dog").rename("elsewhere")
    Path("unusual/archive/Train/my dog").symlink_to(tmp_path / "elsewhere")
    Path("elsewhere/loop").symlink_to(tmp_path / "unusual/archive")

    clean = ImageData("clean", image_size=16)
    unusual = ImageData("unusual", image_size=16)
    assert unusual.classes == clean.classes == class_names
    for split in split_directories:
        images, labels = next(iter(unusual.build_eval_loader(unusual.splits[split])))
        expected_images, expected_labels = next(iter(clean.build_eval_loader(clean.splits[split])))
        assert labels.tolist() == expected_labels.tolist() == [0] * 8 + [1] * 8 + [2] * 8
        assert (images.float() - expected_images).abs().mean((1, 2, 3)).max() < 3


@pytest.mark.parametrize(
    ("directories", "expected_sizes"),
    [
        (["."], [24, 3, 3]),
        (["unzipped/again"], [24, 3, 3]),
        (["train"], [27, 3, 0]),
        (["train", "valid"], [30, 30, 0]),
        (["training", "Testing"], [27, 3, 30]),
        (["seg_train/seg_train", "seg_test/seg_test", "seg_pred"], [27, 3, 30]),
        (["TrainSet", "TestSet"], [27, 3, 30]),
    ],
)
def test_split_directories_contain_classes(tmp_path, directories, expected_sizes):
    for seed, directory in enumerate(directories):
        write_classes(tmp_path / "data" / directory, 10, seed)
    assert get_split_sizes("data") == expected_sizes
    assert ImageData("data").classes == ["blue", "green", "red"]


def test_class_directories_contain_splits(tmp_path):
    write_classes(tmp_path / "data", names=["cat/train", "cat/val", "dog/train", "dog/test"])
    assert ImageData("data").classes == ["cat", "dog"]
    assert get_split_sizes("data") == [8, 4, 4]


@pytest.mark.parametrize(
    "class_names",
    [
        ["bus", "train"],
        ["freight_train", "steam_train"],
        ["a", "b", "bullet_train", "c", "test_tube"],
        ["bus", "car", "test_tube", "train"],
        ["bullet_train", "test_tube"],
        ["fake_images", "real_images"],
    ],
)
def test_class_names_may_contain_split_and_dataset_words(tmp_path, class_names):
    write_classes(tmp_path / "data", names=class_names)
    assert ImageData("data").classes == class_names


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize("name", ["unlabelled", "Unlabeled", "annotations"])
def test_reserved_directory_name_stops_with_both_alternatives(tmp_path, prefix, name):
    write_classes(tmp_path / "data" / prefix, names=["cat", "dog", name])
    excluded, plain = apply_suggestions("data", f"(?s){name}.*--data.exclude.*--data.layout plain")
    assert excluded.classes == ["cat", "dog"]
    assert plain.classes == sorted(["cat", "dog", name])


def test_images_in_hidden_locations_are_counted(tmp_path):
    write_classes(tmp_path / "data", names=[".22 gauge", "9 gauge", "12 gauge"])
    write_image(Path("data/9 gauge/.old.png"), generate_image(0, 0))
    Path("data/9 gauge/._0.png").write_text("macOS metadata")
    (warning,) = ImageData("data").index.warnings
    assert "ignored 5 images" in warning
    assert ".22 gauge (4), hidden files (1)" in warning


@pytest.mark.parametrize(
    ("pattern", "expected_count"),
    [("red", 8), ("./red/", 8), ("**/0.png", 9), ("*/[01].png", 6), ("{root}/red/*", 8), ("*.png", 12)],
)
def test_exclude_matches_files_and_directories_and_reports_count(tmp_path, pattern, expected_count):
    write_classes(tmp_path / "data")
    index = ImageData("data", exclude=[pattern.format(root=tmp_path / "data")]).index
    assert len(index) == expected_count
    assert f"matches {12 - expected_count} files" in index.warnings[0]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train_images", "test_images"], "labels CSV"),
        (["train", "test"], "labels CSV"),
        (["."], "labels CSV"),
        (["train/a", "train/b", "holdout/a"], "cannot determine whether train is a split"),
        (["train/a", "train/b", "val/a", "valid/a"], "could each be the val split"),
        (["train/a", "train/b", "val/a", "val/B"], "class B is in val but not in train"),
        (["cats"], "only one class"),
    ],
)
def test_fit_exits_with_2_on_untrainable_layout(tmp_path, cli, directories, message):
    write_classes(tmp_path / "data", names=directories)
    assert message in cli("fit", *TINY_RUN_ARGS, "--data.source", "data", status=2).err


def test_class_missing_from_val_does_not_shift_labels(tmp_path):
    write_classes(tmp_path / "data", 2, names=["train/a", "train/b", "train/c", "val/c"])
    assert next(iter(ImageData("data").val_dataloader()))[1].tolist() == [2, 2]


def test_unlabeled_images_are_ignored_and_counted(tmp_path, capsys):
    write_classes(tmp_path / "data", names=["train/a", "train/b", "test"])
    assert get_split_sizes("data") == [6, 2, 0]
    assert "ignored 4 images without a label" in capsys.readouterr().out


def test_unreadable_files_are_listed_before_training_unless_skipped(tmp_path, cli):
    write_classes(tmp_path / "data", 10)
    Path("data/red/truncated.jpg").write_bytes(encode_image(generate_image(0, 0, (900, 700)), "JPEG")[:-5000])
    Path("data/red/empty.png").touch()
    Path("data/blue/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    Path("data/dangling").symlink_to("nowhere")
    Path("data/green/dangling.jpg").symlink_to("nowhere")
    fit_args = ["fit", *TINY_RUN_ARGS, "--data.source", "data", "--data.image_size", 8, "--run_dir", "run"]
    error = cli(*fit_args, status=2).err
    for text in ("truncated.jpg", "empty.png", "phone.HEIC", "dangling.jpg", "skip_unreadable"):
        assert text in error
    assert "HEIF" in FORMATS or "`heic` extra" in error
    assert not Path("run").exists()
    output = cli(*fit_args, "--data.skip_unreadable", "true").out
    assert "truncated.jpg" in output
    assert "without a label or split: dangling" in output
    assert "24 train, 3 val, 3 test" in output


def test_scan_reads_only_changed_files(tmp_path, monkeypatch):
    write_classes(tmp_path / "data")
    fingerprint = ImageData("data").index.fingerprint
    opened_names = []
    open_image = FileImageStore.open

    def record_open(store, index):
        opened_names.append(Path(store.get_name(index)).name)
        return open_image(store, index)

    monkeypatch.setattr(FileImageStore, "open", record_open)
    write_image(Path("data/red/1.png"), generate_image(0, 99))
    write_image(Path("data/red/new.png"), generate_image(0, 98))
    assert ImageData("data").index.fingerprint != fingerprint
    assert sorted(opened_names) == ["1.png", "new.png"]


def test_duplicates_stay_in_one_generated_split_and_are_reported_across_source_splits(tmp_path, cli):
    write_classes(tmp_path / "data/train", 10)
    for directory in list(Path("data/train").iterdir()):
        shutil.copytree(directory, directory / "copies")
    for seed in range(5):
        data = ImageData("data/train", split_seed=seed)
        assert sum(len(set(data.index.digests[indices])) for indices in data.splits.values()) == 30

    shutil.copytree("data/train/red/copies", "data/test/red")
    output = cli("fit", *TINY_RUN_ARGS, "--data.source", "data", "--data.image_size", 8).out
    assert "10 test images are also in an earlier split" in output


def test_single_image_class_is_trained_on_and_balanced(tmp_path):
    write_classes(tmp_path / "data", 50, names=["common"])
    write_classes(tmp_path / "data", 1, seed=1, names=["rare"])
    for balance, expected_counts in [(False, [1]), (True, [20, 21])]:
        _, labels = next(iter(ImageData("data", image_size=8, balance=balance).train_dataloader()))
        assert np.bincount(labels)[1] in expected_counts


def test_random_crops_do_not_depend_on_worker_count(tmp_path, cli):
    write_classes(tmp_path / "data", 10, size=(20, 14))
    crop_args = ["--data.source", "data", "--data.image_size", 8, "--data.augment.crop_scale", 0.3]
    for worker_count in (0, 2):
        cli("fit", *TINY_RUN_ARGS, *crop_args, "--data.num_workers", worker_count, "--run_dir", worker_count)
    assert read_summary("0")["val"] == read_summary("2")["val"]
    data = ImageData("data", image_size=8, num_workers=0, augment=Augment(crop_scale=0.3))
    first_sum, second_sum = (next(iter(data.train_dataloader()))[0].sum() for _ in range(2))
    assert first_sum != second_sum


def test_class_name_with_invalid_utf8_is_escaped(tmp_path, cli):
    write_classes(tmp_path / "data", 10, names=[os.fsdecode(b"caf\xe9"), "tea"], size=(8, 8))
    cli("fit", *TINY_RUN_ARGS, "--data.source", "data", "--run_dir", "run")
    assert r"caf\xe9" in Path("run/report.html").read_text()
    assert r"caf\xe9" in cli("predict", "--ckpt_path", "run", "--input", "data").out
    cli("test", "--ckpt_path", "run")
