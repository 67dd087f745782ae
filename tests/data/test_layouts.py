"""Datasets as they are published: each is read correctly, or rejected with flags that work."""

import cProfile
import json
import pstats
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from lit_vision import ImageData
from lit_vision.data.factory import read_sample_list
from lit_vision.data.index import ReaderOptions
from lit_vision.support.errors import InputError
from tests.data.suggestions import apply_suggestions, parse_suggestions
from tests.samples import COLORS, TINY_RUN_ARGS, generate_photo, write_image

SAMPLES = [(index, COLORS[index % 3], "test" if index >= 30 else "train") for index in range(42)]
UNSPLIT_SAMPLES = [(index, label, "") for index, label, _ in SAMPLES]
TRAIN_SAMPLES = SAMPLES[:30]
TEST_SAMPLES = SAMPLES[30:]


def fill_template(template, sample):
    """Substitute `i` (index), `k` (class index), `label`, `split` and `wrong` (another label)."""
    index, label, split = sample
    return template.format(i=index, k=index % 3, label=label, split=split, wrong=COLORS[index // 2 % 3])


def generate_sample_photo(index):
    return generate_photo(index % 3, index, (24, 18))


def generate_mask(index):
    return Image.fromarray(255 * np.tri(18, 24, index - 20, np.uint8))


def write_images(template, samples=SAMPLES, generate=generate_sample_photo):
    for sample in samples:
        write_image(Path("data", fill_template(template, sample)), generate(sample[0]))


def write_table(name, row_template, header="", samples=SAMPLES):
    rows = [fill_template(row_template, sample) for sample in samples]
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    Path("data", name).write_text("\n".join([header, *rows]).lstrip() + "\n")


def list_samples(index):
    """Return the number in each image's name, its label and its split in the source."""
    numbers = [int(re.findall(r"\d+", Path(index.get_name(row)).stem)[-1]) for row in range(len(index))]
    return sorted(zip(numbers, map(index.get_label, range(len(index))), index.splits.tolist(), strict=True))


def read_samples(source="data", **settings):
    return list_samples(ImageData(source, **settings).index)


def read_suggested_samples(match, source="data"):
    return list(map(list_samples, apply_suggestions(source, match)))


@pytest.mark.parametrize(
    ("name", "row", "header"),
    [
        ("metadata.csv", "{split}/pic {i}.png,{label}", "file_name,label"),
        ("info/truth.tsv", "pic {i}\t{label}", "ImageName\tCategory"),
        ("metadata.jsonl", '{{"file_name": "{split}/pic {i}.png", "label": ["{label}"]}}', ""),
        ("everything.txt", "{split}/pic {i}.png {label}", "# path and class"),
    ],
)
def test_one_label_file_covers_split_directories(name, row, header):
    write_images("{split}/pic {i}.png")
    write_table(name, row, header)
    assert read_samples() == SAMPLES
    assert "/" in name or read_samples(f"data/{name}") == SAMPLES


@pytest.mark.parametrize("samples", [SAMPLES, SAMPLES[:6]])
def test_metadata_parquet_is_a_label_file(samples):
    write_images("train/{i}.png", samples)
    columns = {"file_name": [f"{index}.png" for index, _, _ in samples], "label": [row[1] for row in samples]}
    pq.write_table(pa.table(columns), "data/train/metadata.parquet")
    assert read_samples() == UNSPLIT_SAMPLES[: len(samples)]


def test_each_split_has_its_own_label_file_with_same_file_names():
    for split, samples in [("train", TRAIN_SAMPLES), ("valid", TRAIN_SAMPLES[:6])]:
        write_images(split + "/{i}.png", samples, lambda index, s=split: generate_photo(index, ord(s[0])))
        rows = [
            f"{index}.png, " + ", ".join(str(int(label == color)) for color in COLORS)
            for index, label, _ in samples
        ]
        Path("data", split, "_classes.csv").write_text("\n".join(["filename, red, green, blue", *rows]))
    val_samples = [(index, label, "val") for index, label, _ in TRAIN_SAMPLES[:6]]
    assert read_samples() == sorted(TRAIN_SAMPLES + val_samples)


def test_conventional_lists_give_splits_to_class_directories():
    write_images("images/{label}/{i}.jpg")
    write_table("meta/train.txt", "{label}/{i}", samples=TRAIN_SAMPLES)
    write_table("meta/test.txt", "{label}/{i}", samples=TEST_SAMPLES)
    Path("data/meta/train.json").write_text(json.dumps({"red": [f"red/{index}.jpg" for index in range(30)]}))
    Path("data/meta/labels.txt").write_text("Red, light\nGreen\nBlue, dark, deep\n")
    assert read_samples() == SAMPLES
    assert ImageData("data").index.layout_summary["splits"] == "meta/test.txt, meta/train.txt"
    for suffix in ("txt", "json"):
        Path(f"data/meta/train.{suffix}").unlink()  # the unlisted images are for training
    assert read_samples() == SAMPLES
    assert read_samples(layout="plain") == UNSPLIT_SAMPLES
    assert read_samples(layout="plain", label_files="meta/test.txt") == SAMPLES


def test_unconventional_split_lists_stop_with_flags_to_use_or_ignore_them():
    write_images("images/{label}/{i}.jpg")
    write_table("meta/TrainImages.txt", "{label}/{i}", samples=TRAIN_SAMPLES)
    write_table("meta/TestImages.txt", "{label}/{i}", samples=TEST_SAMPLES)
    assert read_suggested_samples("TrainImages.txt") == [SAMPLES, UNSPLIT_SAMPLES, UNSPLIT_SAMPLES]


def test_lists_of_several_folds_stop_until_one_fold_is_chosen():
    write_images("{label}/x{i}.jpg")
    for fold, (train_samples, test_samples) in enumerate(
        [(TRAIN_SAMPLES, TEST_SAMPLES), (SAMPLES[12:], SAMPLES[:12])]
    ):
        write_table(f"train{fold}.txt", "{label}/x{i}.jpg", samples=train_samples)
        write_table(f"test{fold}.txt", "{label}/x{i}.jpg", samples=test_samples)
    second_fold = [(index, label, "test" if index < 12 else "train") for index, label, _ in SAMPLES]
    assert read_suggested_samples("other splits") == [SAMPLES, second_fold, UNSPLIT_SAMPLES, UNSPLIT_SAMPLES]
    assert read_samples(label_files="*0.txt") == SAMPLES
    with pytest.raises(InputError, match="has the split 'test' in .*, but 'train' in"):
        read_samples(label_files="*.txt")


def test_conflicting_conventional_files_stop_until_one_is_chosen():
    write_images("x{i}.jpg")
    write_table("labels.csv", "x{i}.jpg,{label}", "path,label")
    write_table("old/labels.csv", "x{i}.jpg,{wrong}", "path,label")
    new_samples, old_samples = read_suggested_samples("has the labels")
    assert new_samples == UNSPLIT_SAMPLES != old_samples


def test_unlabeled_test_directory_takes_numbered_labels_from_its_file(cli):
    write_images("Training/Images/{k:03}/a{i}.png", TRAIN_SAMPLES)
    write_images("Testing/Images/b{i}.png", TEST_SAMPLES)
    write_table("GT-final_test.csv", "b{i}.png;24;{k};", "Filename;Width;ClassId;", TEST_SAMPLES)
    expected = [(index, f"{index % 3:03}", split) for index, _, split in SAMPLES]
    assert read_samples() == expected
    Path("data/GT-final_test.csv").rename("data/answers.csv")
    assert "--data.label_files answers.csv" in ImageData("data").index.warnings[0]
    assert read_samples(label_files="answers.csv") == expected
    data_args = ["--data.source", "data/Training", "--data.image_size", 8]
    cli("fit", *TINY_RUN_ARGS, *data_args, "--trainer.max_epochs", 8, "--run_dir", "run")
    assert "accuracy 100.00%" in cli("test", "--ckpt_path", "run", "--data.source", "data/answers.csv").out


def test_label_column_is_distinguished_from_bounding_boxes():
    write_images("train/{label}/images/a{i}.png", TRAIN_SAMPLES)
    write_table("train/red/red_boxes.txt", "a{i}.png\t{k}\t{i}", samples=TRAIN_SAMPLES[::3])
    write_images("val/images/b{i}.png", TEST_SAMPLES)
    write_table("val/val_annotations.txt", "b{i}.png\t{label}\t{k}\t{i}", samples=TEST_SAMPLES)
    assert read_samples() == TRAIN_SAMPLES + [(index, label, "val") for index, label, _ in TEST_SAMPLES]


@pytest.mark.parametrize("name", ["cases.csv", "metadata.csv"])
def test_unnamed_label_column_replaces_directories_only_if_chosen(name):
    write_images("batch_a/case{i}.jpg", SAMPLES[:21])
    write_images("batch_b/case{i}.jpg", SAMPLES[21:])
    write_table(name, "case{i},{label}", "image_id,diagnosis")
    assert read_suggested_samples(f"(?s){name}.*--data.label_column diagnosis")[0] == UNSPLIT_SAMPLES
    assert read_samples(label_column="diagnosis") == UNSPLIT_SAMPLES


def test_conventional_file_replaces_directories_whatever_its_other_columns():
    write_images("site_a/{i}.jpg", SAMPLES[:21])
    write_images("site_b/{i}.jpg", SAMPLES[21:])
    write_table("labels.csv", "{i}.jpg,{label},high", "path,label,confidence")
    assert read_samples() == UNSPLIT_SAMPLES


def test_lists_with_fine_and_coarse_labels_need_a_choice():
    samples = [(index, f"{index % 4 // 2}g/{index % 4}f", split) for index, _, split in SAMPLES]
    write_images("{split}/{label}/{i}.jpg", samples)
    for split in ("train", "test"):
        rows = [
            f"{split}/{label}/{index}.jpg, {index % 4}, {index % 4 // 2}"
            for index, label, sample_split in samples
            if sample_split == split
        ]
        Path(f"data/{split}.txt").write_text("\n".join(rows))
    fine, coarse, *_ = read_suggested_samples("which of the columns 2, 3")
    assert fine == [(index, str(index % 4), split) for index, _, split in samples]
    assert coarse == [(index, label[:2], split) for index, label, split in samples]


def test_suggestion_includes_flags_for_subsequent_errors():
    write_images("images/{i}.png")
    write_table("entries.csv", "{i}.png,{label}|{wrong}", "Image Index,Finding Labels")
    (index,) = apply_suggestions("data", "--data.image_column 'Image Index' --data.multi_label true")
    assert index.classes == sorted(COLORS)


def test_label_file_beside_image_directory_suggests_parent_as_source():
    write_images("images/{i}.jpg")
    write_table("labels/labels.csv", "{i}.jpg,{label}", "Filename,Label")
    write_table("labels/train_fold0.csv", "{i}.jpg,{label}", "Filename,Label", TRAIN_SAMPLES)
    write_table("labels/test_fold0.csv", "{i}.jpg,{label}", "Filename,Label", TEST_SAMPLES)
    assert read_suggested_samples("none of the images", "data/labels/labels.csv") == [UNSPLIT_SAMPLES]


def test_two_unconventional_tables_need_a_choice():
    write_images("images/{i}.jpg")
    write_table("a.csv", "{i}.jpg,{label}", "path,label")
    write_table("b.csv", "{i}.jpg,{wrong}", "path,label")
    first, second = read_suggested_samples("have no labels")
    assert first == UNSPLIT_SAMPLES != second


@pytest.mark.parametrize("name", ["labels.json", "labels.xlsx", "train_test_split.txt"])
def test_annotations_in_unsupported_format_stop_until_ignored(name):
    write_images("{label}/x{i}.jpg")
    file_names = [f"x{index}.jpg" for index in range(42)]
    nested_json = json.dumps({"train": file_names[:30], "test": file_names[30:]})
    Path("data", name).write_text(nested_json if name.endswith("json") else "1 0\n" * 42)
    assert read_suggested_samples(f"(?s){name}.*--data.layout plain") == [UNSPLIT_SAMPLES, UNSPLIT_SAMPLES]


@pytest.mark.parametrize(
    ("name", "row", "header", "row_count"),
    [
        ("LICENSE.txt", "{label}/{i}.png CC-BY by user{k}", "All photos are licensed.", 42),
        ("LICENSE.txt", "{label}/{i}.png CC-BY by user-{wrong}", "", 42),
        (
            "LICENSE.txt",
            "{label}/{i}.png CC-BY by A. {wrong} - https://example.org/{i}/",
            "All images are licensed under CC-BY, available at:\nhttps://example.org/by/2.0/\nThanks, all.\n",
            42,
        ),
        ("sources.csv", "{label}/{i}.png,user{k},640", "file,photographer,width", 42),
        ("labels.csv", "{label}/{i}.png,{k}", "path,label", 42),
        ("export.csv", "{label}/{i}.png,{label}", "path,label", 42),
        ("metadata.jsonl", '{{"file_name": "{label}/{i}.png", "text": "photo {i}"}}', "", 42),
        ("metadata.csv", "{label}/{i}.png,{i},f", "image,age,sex", 42),
        ("classes.csv", "{i},name{i}", "id,class", 42),
        ("history.csv", "{i},0.{k}", "epoch,loss", 42),
        ("notes.txt", "Nothing much on day {i}.", "See red/0.png and red/3.png for examples.", 42),
        ("test_failures.txt", "{label}/{i}.png", "", 12),
        ("do_not_train.txt", "{label}/{i}.png", "", 12),
        ("test_accuracy.txt", "{i} 0.5{i}", "", 20),
        ("doubtful.csv", "{label}/{i}.png,red", "path,label", 12),
    ],
)
def test_unrelated_file_does_not_change_class_directories(name, row, header, row_count):
    write_images("{label}/{i}.png")
    write_table(name, row, header, SAMPLES[:row_count])
    index = ImageData("data").index
    assert list_samples(index) == UNSPLIT_SAMPLES
    assert name == "labels.csv" or any("not used" in text and name in text for text in index.warnings)


@pytest.mark.parametrize(
    ("name", "row", "header"),
    [
        ("results.csv", "{label}/{i}.png,{wrong},0.{i}", "filename,label,score"),
        ("predictions.csv", "{label}/{i}.png,{wrong}", "filename,prediction"),
        ("my [old] run/out.jsonl", '{{"image": "{i}.png", "label": "{wrong}"}}', ""),
    ],
)
def test_unconventional_file_with_other_labels_stops_with_flags_to_use_or_ignore_it(name, row, header):
    write_images("{label}/{i}.png")
    write_table(name, row, header)
    relabeled_samples = [(sample[0], fill_template("{wrong}", sample), "") for sample in SAMPLES]
    assert read_suggested_samples("other labels") == [relabeled_samples, UNSPLIT_SAMPLES, UNSPLIT_SAMPLES]


def test_attribute_columns_beside_class_directories_do_not_become_classes():
    write_images("{label}/{i}.png")
    rows = [f"{label}/{index}.png,{index % 2},{1 - index % 2}" for index, label, _ in SAMPLES]
    Path("data/quality.csv").write_text("\n".join(["file,blurry,sharp", *rows]))
    assert read_suggested_samples("(?s)quality.csv.*--data.layout plain")[-1] == UNSPLIT_SAMPLES


def test_conventional_file_without_labels_splits_or_groups_is_reported_as_unused():
    write_images("{label}/{i}.png")
    write_table("metadata.csv", "{label}/{i}.png,model{wrong}", "file_name,camera")
    index = ImageData("data").index
    assert list_samples(index) == UNSPLIT_SAMPLES
    assert (index.used_files, index.unused_files) == ([], ["metadata.csv"])
    (warning,) = index.warnings
    assert re.match("not used.*metadata.csv.*columns camera", warning)


def test_unnamed_column_that_contradicts_directories_stops_with_flags_to_use_or_ignore_it():
    write_images("{label}/{i}.png")
    write_table("test.csv", "{label}/{i}.png,{wrong},0.{i}", "path,pred,prob", TEST_SAMPLES)
    relabeled_samples = [(sample[0], fill_template("{wrong}", sample), "test") for sample in TEST_SAMPLES]
    expected = TRAIN_SAMPLES + relabeled_samples
    assert read_suggested_samples("column pred of test.csv contradicts") == [expected, UNSPLIT_SAMPLES]
    assert read_samples(label_column="pred") == expected
    write_table("test.csv", "{label}/{i}.png,{label},0.{i}", "path,pred,prob", TEST_SAMPLES)
    assert read_samples() == SAMPLES


@pytest.mark.parametrize("layout", ["two_files", "split_column", "class_directories"])
def test_test_rows_with_label_minus_one_are_skipped_and_counted(layout):
    source = "data"
    if layout == "class_directories":
        write_images("train/{label}/x{i}.png", TRAIN_SAMPLES)
        write_images("test/x{i}.png", TEST_SAMPLES)
    else:
        write_images("images/x{i}.png")
    if layout == "split_column":
        samples = TRAIN_SAMPLES + [(index, "-1", split) for index, _, split in TEST_SAMPLES]
        write_table("labels.csv", "x{i},{label},{split}", "id,label,split", samples)
        source = "data/labels.csv"
    else:
        write_table("test.csv", "x{i},-1", "id,label", TEST_SAMPLES)
    if layout == "two_files":
        write_table("train.csv", "x{i},{label}", "id,label", TRAIN_SAMPLES)
    index = ImageData(source).index
    assert list_samples(index) == (UNSPLIT_SAMPLES[:30] if layout == "two_files" else TRAIN_SAMPLES)
    assert "skipped 12 test rows with the label -1" in index.warnings[0]


@pytest.mark.parametrize("placeholder", ["0", "-1"])
def test_constant_test_label_that_is_a_training_class_gives_a_warning(placeholder):
    write_images("images/x{i}.png")
    train_samples = [(index, str(index % 3 - 1), split) for index, _, split in TRAIN_SAMPLES]
    write_table("train.csv", "x{i},{label}", "id,label", train_samples)
    write_table("test.csv", "x{i}," + placeholder, "id,label", TEST_SAMPLES)
    index = ImageData("data").index
    assert len(index) == 42
    assert re.match(f"the test split has only one class.*'{placeholder}' in test.csv", index.warnings[0])


@pytest.mark.parametrize(
    ("name", "row", "header", "is_suggested"),
    [
        ("answers.csv", "x{i},{label}", "id,label", True),
        ("sample_submission.csv", "x{i},red", "id,label", False),
        ("new_classes.csv", "x{i},new_{label}", "id,label", False),
        ("ambiguous.csv", "x{i},{label},{wrong}", "id,label,target", False),
        ("captions.csv", "x{i},photo {i},640", "id,caption,width", False),
    ],
)
def test_warning_suggests_label_files_only_if_the_result_is_valid(name, row, header, is_suggested):
    write_images("{split}/x{i}.png")
    write_table("train.csv", "x{i},{label}", "id,label", TRAIN_SAMPLES)
    write_table(name, row, header, TEST_SAMPLES)
    (warning,) = [text for text in ImageData("data").index.warnings if name in text]
    assert ("--data.label_files" in warning) == is_suggested
    if is_suggested:
        assert read_samples(label_files=json.loads(shlex.split(warning)[-1])) == SAMPLES


def test_table_that_is_not_utf8_gives_a_warning_or_stops_if_its_name_is_conventional():
    write_images("{label}/{i}.png")
    rows = [fill_template("{label}/{i}.png\t{wrong}", sample) for sample in SAMPLES]
    Path("data/diagnoses.txt").write_text("\n".join(["file\tlabel", *rows]), encoding="utf-16")
    (warning,) = ImageData("data").index.warnings
    assert "not UTF-8: diagnoses.txt" in warning
    Path("data/diagnoses.txt").rename("data/labels.txt")
    assert read_suggested_samples("labels.txt is not UTF-8") == [UNSPLIT_SAMPLES, UNSPLIT_SAMPLES]


def test_glob_that_excludes_a_missing_shard_gives_no_warning():
    write_images("{i}.png")
    images = [{"bytes": Path(f"data/{index}.png").read_bytes()} for index, _, _ in SAMPLES]
    table = pa.table({"image": images, "label": [label for _, label, _ in SAMPLES]})
    Path("shards").mkdir()
    pq.write_table(table, "shards/train-00000-of-00002.parquet")
    (index,) = apply_suggestions("shards", "lacks 1 shard")
    assert index.warnings == []
    (warning,) = ImageData("shards", exclude=["train-00001-*", "typo"]).index.warnings
    assert "'typo' matches 0 files" in warning


STRAY_FILES = st.tuples(
    st.sampled_from(["", "red/", "logs/", "train/", "test/"]),
    st.sampled_from(
        ["results", "test_failures", "do_not_train", "val_loss", "train_log", "labels_old", "list"]
    ),
    st.sampled_from([".csv", ".txt", ".tsv", ".jsonl", ".json", ".yaml", ".md"]),
    st.sampled_from(
        [
            ("", "{label}/{i}.png"),
            ("", "{i} 0.{k}"),
            ("", "{i}.png {wrong}"),
            ("", '{{"file_name": "{i}.png", "label": "{wrong}"}}'),
            ("", '"{i}.png, {k}'),
            ("path,label", "{i}.png,{wrong}"),
            ("id;prediction;score", "{i};{wrong};0.{i}"),
            ("path\tsplit", "{i}.png\tval"),
            ("image,patient_id", "{i}.png,p{k}"),
            ("epoch,loss", "{i},0.{k}"),
        ]
    ),
    st.integers(0, 42),
)


@pytest.mark.parametrize("template", ["{label}/{i}.png", "{split}/{label}/{i}.png", "images/{i}.png"])
def test_stray_files_never_change_samples_silently(template):
    write_images(template)
    if "label" not in template:
        write_table("labels.csv", "{i}.png,{label}", "path,label")

    def read_state(**options):
        samples = read_sample_list("data", ReaderOptions(**options))
        return list(samples.images.images), samples.labels, samples.splits, list(samples.groups)

    expected_state = read_state()

    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(st.lists(STRAY_FILES, min_size=1, max_size=3))
    def check_stray_files(stray_files):
        names = {"".join(parts[:3]): parts[3:] for parts in stray_files}
        for name, ((header, row), row_count) in names.items():
            write_table(name, row, header, SAMPLES[:row_count])
        try:
            warnings = read_sample_list("data", ReaderOptions()).warnings
            assert read_state() == expected_state
            assert all(name in " ".join(warnings) for name in names)
        except InputError as error:
            exclusions = [fix for fix in parse_suggestions(str(error)) if fix.keys() == {"exclude"}]
            assert exclusions, error
            assert read_state(exclude=tuple(exclusions[0]["exclude"])) == expected_state
        finally:
            for name in names:
                Path("data", name).unlink()

    check_stray_files()


def test_label_file_resolves_images_that_all_have_one_name():
    write_images("{split}/patient{i}/view1.png")
    write_table("labels.csv", "set-v1/{split}/patient{i}/view1.png,{label}", "Path,Label")
    assert ImageData("data").classes == sorted(COLORS)


@pytest.mark.parametrize("layout", ["recurring_names", "sidecars", "label_file_per_directory"])
def test_listing_makes_a_linear_number_of_calls(layout):
    def count_calls(count):
        root = Path(f"data{count}")
        rows = [f"/server/study{index}/left.jpg,{index % 2}" for index in range(count)]
        for index in range(count):
            path = root / (f"{index % 2}/{index}.jpg" if layout == "sidecars" else f"study{index}/left.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if layout == "sidecars":
                path.with_suffix(".meta.json").write_text(json.dumps({"id": index, "image": path.name}))
            elif layout == "label_file_per_directory":
                path.with_name("metadata.csv").write_text(f"file_name,label\nleft,{index % 2}\n")
        if layout == "recurring_names":
            (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
        with cProfile.Profile() as profile:
            assert len(read_sample_list(root, ReaderOptions()).labels) == count
        return pstats.Stats(profile).total_calls

    assert count_calls(800) < 12 * count_calls(100)  # linear is 8 times, and quadratic 64


def test_unedited_outputs_of_commands_are_not_labels(cli, finished_run):
    write_images("x{k}/{i}.png")
    cli("predict", "--ckpt_path", finished_run, "--input", "data", "--output", "data/out.csv")
    cli("audit", "--source", "data", "--output", "data/out.json")
    assert ImageData("data").classes == ["x0", "x1", "x2"]


@pytest.mark.parametrize("classes", [["mask", "no_mask"], ["part_1", "part_2"], ["images", "documents"]])
def test_classes_may_have_any_names_and_same_subdirectories(classes):
    for label, name in enumerate(classes):
        for location in ("indoor", "outdoor"):
            for index in range(6):
                image = generate_photo(label, [index, len(location)])
                write_image(Path("data", name, location, f"{index}.png"), image)
    assert Counter(label for _, label, _ in read_samples()) == dict.fromkeys(classes, 12)


@pytest.mark.parametrize("prefix", ["", "archive/", "train/"])
def test_class_of_drawings_named_like_masks_is_kept(prefix):
    write_images(prefix + "parcel/{i}.png")
    write_images(prefix + "shipping_label/{i}.png", generate=generate_mask)
    assert ImageData("data").classes == ["parcel", "shipping_label"]


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("{label}/img/{i}.jpg", "{label}/Lung Masks/{i}.png"),
        ("{label}/scans/{i}.jpg", "{label}/masks/{i}.png"),
        ("{label}/{label}/{i}.png", "{label}/{label} GT/{i}.png"),
        ("{label}/scan {i}.png", "{label}/scan {i}_mask_1.png"),
        ("{label}/{i}.jpg", "{label}/{i}-anno.bmp"),
        ("{label}/{i}.jpg", "{label}/{i}.png"),
        ("images/{label}/{i}.jpg", "ground_truth/{label}/{i}_mask.png"),
    ],
)
def test_masks_are_ignored_and_counted(photos, masks, capsys):
    write_images(photos)
    write_images(masks, generate=generate_mask)
    assert read_samples() == UNSPLIT_SAMPLES
    assert "ignored 42 masks" in capsys.readouterr().out


def test_photos_with_same_stem_are_not_masks():
    write_images("{label}/{i}.jpg")
    write_images("{label}/{i}.png", generate=lambda index: generate_sample_photo(index + 42))
    assert len(read_samples()) == 84


def test_id_resolves_to_photo_and_not_to_its_mask():
    write_images("images/x{i}.jpg")
    write_images("annotations/trimaps/x{i}.png", generate=generate_mask)
    write_table("annotations/list.txt", "x{i} {label}")
    index = ImageData("data").index
    assert list_samples(index) == UNSPLIT_SAMPLES
    assert index.get_name(0).endswith(".jpg")


@pytest.mark.parametrize(
    ("first", "second", "message", "expected"),
    [
        ("color/{label}/{i}.jpg", "gray/{label}/{i}.png", "versions of the same images", UNSPLIT_SAMPLES),
        ("{label}/{i}.jpg", "again/{label}/{i}.jpg", "again, so it is not a class", UNSPLIT_SAMPLES),
        ("{label}/{i}.jpg", "ground_truth/{label}/{i}_mask.png", "would be a class", UNSPLIT_SAMPLES),
        ("images_001/{i}.jpg", "images_002/b{i}.jpg", "parts of a dataset", None),
        ("set/{split}/{label}/{i}.jpg", "docs/{i}.jpg", "has split directories inside", SAMPLES),
    ],
)
def test_inconsistent_structure_stops_with_working_suggestions(first, second, message, expected):
    write_images(first)
    write_images(second, generate=lambda index: generate_sample_photo(index).convert("L"))
    results = read_suggested_samples(f"(?s){message}.*--data.layout plain$")
    assert expected is None or results[0] == expected
    assert len(results[-1]) == 84


def test_stray_image_does_not_discard_splits():
    write_images("{label}/{split}/{i}.png")
    write_images("red/cover{i}.jpg", [(99, "", "")])
    assert read_samples() == SAMPLES


def test_test_image_never_replaces_missing_training_image():
    write_images("train/{i}.jpg", TRAIN_SAMPLES[3:])
    write_images("test/{i}.jpg", TRAIN_SAMPLES[:9], generate_mask)
    write_table("train.csv", "{i},{label}", "id,label", TRAIN_SAMPLES)
    for source in ("data", "data/train.csv"):
        with pytest.raises(InputError, match="3 of 30 images cannot be read"):
            read_samples(source)
    write_table("train.csv", "train/{i}.jpg,{label}", "id,label", TRAIN_SAMPLES)
    assert len(read_samples("data/train.csv", skip_unreadable=True)) == 27


def test_label_pattern_takes_labels_from_file_names():
    write_images("{split}/{label}.{i}.jpg")
    with pytest.raises(InputError, match="data.label_pattern"):
        read_samples()
    assert read_samples(label_pattern=r"^([a-z]+)\.") == SAMPLES
    with pytest.raises(InputError, match="finds no label in"):
        read_samples(label_pattern="^(red)")


def test_npz_file_suggests_custom_reader():
    np.savez("data.npz", x=[1])
    with pytest.raises(InputError, match="--data.reader"):
        read_samples("data.npz")


@pytest.mark.parametrize("command", [["fit", *TINY_RUN_ARGS, "--data.image_size", 8], ["prepare"], ["audit"]])
def test_commands_print_origins_of_labels_splits_and_groups(cli, command):
    write_images("{split}/{i}.png")
    write_table("metadata.csv", "{split}/{i}.png,{label},p{i}", "file_name,label,patient")
    output = cli(*command, "--data.source", "data").out
    assert "blue 14, green 14, red 14" in output
    assert "from column label of metadata.csv" in output
    assert "42 groups from column patient of metadata.csv" in output
    assert "val: generated from train; test: from the directory names in data" in output


def test_format_1_run_keeps_plain_layout_only_for_its_own_data(cli):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/format_1", "old")
    rows = [f"{label}/{index}.bmp" for label in COLORS for index in (0, 1)]
    Path("old/data/test.txt").write_text("\n".join(rows))
    assert "6 train, 3 val, 3 test" in cli("fit", "--ckpt_path", "old/run", "--data.source", "old/data").out
    write_images("{label}/{split}/{i}.png")
    write_images("red/cover{i}.jpg", [(99, "", "")])
    assert "(12 images)" in cli("test", "--ckpt_path", "old/run", "--data.source", "data").out


def test_suggested_flags_work_on_the_command_line(cli):
    write_images("{label}/x{i}.jpg")
    write_table("my lists/train[0].txt", "{label}/x{i}.jpg", samples=TRAIN_SAMPLES)
    write_table("my lists/test[0].txt", "{label}/x{i}.jpg", samples=TEST_SAMPLES)
    write_table("results.csv", "x{i}.jpg,{wrong}", "path,label")
    suggestions = re.findall(", add (--data.*)", cli("audit", "--source", "data", status=2).err)
    assert len(suggestions) == 4
    for flags in [*suggestions, "--data.label_files '*/t*.txt'"]:
        cli("audit", "--source", "data", *shlex.split(flags))
        assert list(json.loads(Path("audit.json").read_bytes())["classes"]) == sorted(COLORS)
