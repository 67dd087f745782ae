from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_vision import ImageData
from lit_vision.support.errors import InputError
from tests.data.suggestions import apply_suggestions
from tests.samples import COLORS, TINY_RUN_ARGS, encode_image, generate_image, write_parquet


def get_split_sizes(data):
    return {split: len(indices) for split, indices in data.splits.items()}


def write_without_metadata(path, **columns):
    row_count = len(next(iter(columns.values())))
    images = [encode_image(generate_image(0, row)) for row in range(row_count)]
    pq.write_table(pa.table({"photo": images, **columns}), path)


def test_shards_may_have_any_column_names(tmp_path):
    for seed, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "validation-0", "Test_0"]):
        write_parquet(tmp_path / "data" / f"{name}.parquet", 9, seed, image="picture", label="species")
    data = ImageData(str(tmp_path))
    assert data.classes == COLORS
    assert get_split_sizes(data) == {"train": 18, "val": 9, "test": 9}
    images, labels = next(iter(data.test_dataloader()))
    assert images.float().mean((2, 3)).argmax(1).tolist() == labels.tolist() == [0, 1, 2] * 3


@pytest.mark.parametrize("suffix", ["", "-1a2b3c"])
@pytest.mark.parametrize(("present", "missing"), [((0, 1), (2, 3)), ((1, 3), (0, 2)), ((1, 4), (2, 3))])
def test_missing_shards_are_named_unless_excluded_or_one_shard_is_the_source(present, missing, suffix):
    paths = [Path(f"data/train-{number:05}-of-00004{suffix}.parquet") for number in present]
    for seed, path in enumerate(paths):
        write_parquet(path, 9, seed)
    missing_names = ", ".join(f"train-{number:05}-of-00004.parquet" for number in missing)
    (index,) = apply_suggestions("data", f"lacks 2 shards: {missing_names};")
    assert len(index) == 18
    assert len(ImageData(paths[0]).index) == 9


def test_symbolic_link_to_blob_keeps_its_suffix_and_split(cli):
    write_parquet(Path("blobs/0123abcd"), 30)
    Path("snapshot").mkdir()
    Path("snapshot/train.parquet").symlink_to("../blobs/0123abcd")
    assert get_split_sizes(ImageData("snapshot")) == {"train": 27, "val": 3, "test": 0}
    output = cli("fit", *TINY_RUN_ARGS, "--data.source", "snapshot/train.parquet", "--run_dir", "run").out
    assert "27 train, 3 val" in output
    assert "(3 images)" in cli("validate", "--ckpt_path", "run").out


def test_labels_are_matched_by_name_across_files(tmp_path):
    write_parquet(tmp_path / "train.parquet", 9)
    write_parquet(tmp_path / "test.parquet", 3, names=COLORS[::-1])
    assert next(iter(ImageData(str(tmp_path)).test_dataloader()))[1].tolist() == [2, 1, 0]


def test_file_without_split_name_gets_generated_splits(tmp_path):
    write_parquet(tmp_path / "all.parquet", 60)
    assert get_split_sizes(ImageData(str(tmp_path / "all.parquet"))) == {"train": 48, "val": 6, "test": 6}


def test_split_column_is_used_on_request_and_patient_column_by_default():
    extra = {"split": ["train"] * 9 + ["test"] * 3, "patient_id": [row // 3 for row in range(12)]}
    write_parquet(Path("data/all.parquet"), 12, extra=extra)
    assert "--data.split_column split" in ImageData("data").index.warnings[0]
    index = ImageData("data", split_column="split").index
    assert index.splits.tolist() == extra["split"]
    assert index.groups.tolist() == list(map(str, extra["patient_id"]))
    assert ImageData("data", group_by="none").index.groups is None


def test_two_possible_label_columns_need_a_choice(tmp_path):
    write_without_metadata(tmp_path / "train.parquet", fine_label=[10, 2, 1] * 2, coarse_label=["b", "a"] * 3)
    fine, coarse = apply_suggestions(tmp_path, "(?s)fine_label, coarse_label.*--data.label_column")
    assert fine.classes == ["1", "2", "10"]
    assert coarse.classes == ["a", "b"]
    with pytest.raises(InputError, match="no label column 'fine'"):
        ImageData(str(tmp_path), label_column="fine")


def test_floating_point_label_column_is_rejected_as_regression(tmp_path):
    write_without_metadata(tmp_path / "train.parquet", label=[0.5, 1.25, 7.0], name=["a", "b", "c"])
    with pytest.raises(InputError, match="regression targets"):
        ImageData(str(tmp_path))


def test_classes_with_same_name_stay_distinct(tmp_path):
    write_parquet(tmp_path / "train.parquet", 9, names=["crane", "owl", "crane"])
    assert ImageData(str(tmp_path)).classes == ["crane (0)", "owl", "crane (2)"]


@pytest.mark.parametrize("label", [-1, None])
def test_unlabeled_test_split_is_skipped_and_counted(tmp_path, label):
    write_parquet(tmp_path / "train.parquet", 9)
    write_parquet(tmp_path / "test.parquet", 3, extra={"label": pa.array([label] * 3, pa.int64())})
    data = ImageData(str(tmp_path))
    assert get_split_sizes(data)["test"] == 0
    assert data.index.warnings == ["skipped 3 unlabeled samples: test.parquet (3)"]


def test_rows_with_label_minus_one_are_skipped_and_counted():
    write_parquet(Path("data/train.parquet"), 6, extra={"label": [0, -1, 2, 0, 1, -1]})
    index = ImageData("data").index
    assert index.labels.tolist() == [0, 2, 0, 1]
    assert index.get_name(1) == "train.parquet row 2"
    assert index.open(1).read() == encode_image(generate_image(2, [0, 2]))
    assert index.warnings == ["skipped 2 unlabeled samples: train.parquet (2)"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, None, 1]}, "no label in 1 rows"),
        ({"label": [0, 1, 7]}, "names 3 classes, but has labels 7"),
        ({"img": [encode_image(generate_image(0, 0)), b"junk", None]}, "train.parquet row 1.*: not an image"),
        ({"img": ["a.png", "b.png", "c.png"]}, "one column of image bytes"),
    ],
)
def test_invalid_rows_are_reported(tmp_path, columns, message):
    write_parquet(tmp_path / "train.parquet", 3, extra=columns)
    with pytest.raises(InputError, match=message):
        ImageData(str(tmp_path))


def test_truncated_file_is_named(tmp_path):
    path = tmp_path / "train.parquet"
    write_parquet(path, 9)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="train.parquet is not a complete parquet file"):
        ImageData(str(tmp_path))


def test_two_datasets_in_one_directory_are_not_merged(tmp_path):
    write_parquet(tmp_path / "cropped/train.parquet", 9)
    write_parquet(tmp_path / "full/train.parquet", 12)
    assert list(map(len, apply_suggestions(tmp_path, "train shards in each of"))) == [9, 12]
