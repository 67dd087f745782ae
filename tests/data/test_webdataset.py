import io
import json
import tarfile
from pathlib import Path

import pytest

from lit_vision import ImageData
from lit_vision.data.readers import webdataset
from lit_vision.support.errors import InputError
from tests.data.suggestions import apply_suggestions
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import TINY_RUN_ARGS, encode_image, generate_image, have_same_weights, read_summary


def write_shard(path, indices, get_fields=lambda index: {"cls": str(index % 3)}, key="./v1.0/{}", mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for index in indices:
            contents = {extension: text.encode() for extension, text in get_fields(index).items()}
            contents["png"] = encode_image(generate_image(index % 3, index))
            for extension, content in contents.items():
                member = tarfile.TarInfo(f"{key.format(index)}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_info(shard_lengths):
    split = {"name": "train", "filenames": list(shard_lengths), "shard_lengths": list(shard_lengths.values())}
    Path("data/_info.json").write_text(json.dumps({"splits": {"train": split}}))


@pytest.fixture
def shard_directory():
    write_shard("data/set-train-0000.tar", range(25))
    write_shard("data/set-train-0001.tar", range(25, 60))
    write_shard("data/set-validation-00.tar", range(60, 77))
    write_shard("data/set-test-00.tar", range(77, 80), lambda _: {"cls": "-1"})
    return Path("data")


def test_shards_are_read_in_place_and_indexed_once(shard_directory, monkeypatch):
    monkeypatch.setenv("LIT_VISION_CACHE", str(Path("cache").absolute()))
    data = ImageData(shard_directory)
    assert [len(indices) for indices in data.splits.values()] == [60, 17, 0]
    assert data.index.labels.tolist() == [index % 3 for index in range(77)]
    assert data.index.open(30).read() == encode_image(generate_image(0, 30))
    assert data.index.get_name(30) == "set-train-0001.tar/./v1.0/30.png"
    assert data.index.warnings == ["skipped 3 unlabeled samples: set-test-00.tar (3)"]
    assert not Path("cache/tables").exists()
    with monkeypatch.context() as patch:
        patch.setattr(webdataset, "_scan_shard", None)
        assert ImageData(shard_directory).index.fingerprint == data.index.fingerprint
    write_shard("data/set-train-0001.tar", range(100, 135))
    assert ImageData(shard_directory).index.open(30).read() == encode_image(generate_image(0, 105))


def test_json_files_give_labels_lists_and_groups():
    def get_fields(index):
        record = {"label": "abc"[index % 3], "tags": ["x y", "z|z"][: index % 3], "video_id": index // 2}
        return {"json": json.dumps(record)}

    write_shard("a.tar", range(6), get_fields)
    index = ImageData("a.tar").index
    assert index.classes == ["a", "b", "c"]
    assert index.groups.tolist() == list("001122")
    (index,) = apply_suggestions("a.tar", "--data.multi_label true", label_column="tags")
    assert index.classes == ["x y", "z|z"]
    assert index.labels[:3].tolist() == [[False, False], [True, False], [True, True]]


@pytest.mark.parametrize("extension", ["cls", "json"])
def test_samples_with_label_minus_one_are_skipped_and_counted(extension):
    template = "{}" if extension == "cls" else '{{"label": {}}}'
    write_shard("data/train-0.tar", range(9), lambda index: {extension: template.format(index % 3 - 1)})
    index = ImageData("data").index
    assert index.labels.tolist() == [0, 1] * 3
    assert index.open(2).read() == encode_image(generate_image(1, 4))
    assert index.warnings == ["skipped 3 unlabeled samples: train-0.tar (3)"]


@pytest.mark.parametrize("size", [100, 2048, 2300, 4096 + 512])
def test_truncated_shard_is_rejected(shard_directory, size):
    path = shard_directory / "set-train-0001.tar"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="cannot read .*set-train-0001.tar"):
        ImageData(shard_directory)


@pytest.mark.parametrize("member_index", [20, 68])
def test_shard_with_corrupt_header_is_rejected(shard_directory, member_index):
    path = shard_directory / "set-train-0001.tar"
    content = bytearray(path.read_bytes())
    with tarfile.open(path) as archive:
        content[archive.getmembers()[member_index].offset + 5] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="set-train-0001.tar.*corrupt header"):
        ImageData(shard_directory)


def test_shard_with_zero_filled_tail_is_rejected(shard_directory):
    path = shard_directory / "set-train-0001.tar"
    with tarfile.open(path) as archive:
        offset = archive.getmembers()[20].offset
    path.write_bytes(path.read_bytes()[:offset].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(InputError, match="set-train-0001.tar.*zeros follow"):
        ImageData(shard_directory)


def test_info_file_reveals_missing_last_shard_and_missing_samples(shard_directory):
    write_info({"set-train-0000.tar": 25, "set-train-0001.tar": 35, "set-train-0002.tar": 9})
    assert list(map(len, apply_suggestions(shard_directory, "lacks 1 shard: set-train-0002.tar"))) == [77]
    assert len(ImageData("data/set-train-0000.tar").index) == 25
    write_info({"set-train-0000.tar": 25, "set-train-0001.tar": 36})
    with pytest.raises(InputError, match="set-train-0001.tar has 35 samples, but .* lists 36"):
        ImageData(shard_directory)


def test_gap_in_shard_numbers_is_a_warning(shard_directory):
    write_shard("data/set-train-0003.tar", range(90, 93))
    assert "set-train-*.tar lack the numbers 2" in ImageData(shard_directory).index.warnings[0]


def test_archive_without_labels_is_rejected():
    write_shard("photos.tar", range(3), lambda _: {})
    with pytest.raises(InputError, match="extract any other archive"):
        ImageData("photos.tar")


@pytest.mark.parametrize("name", ["train-0.tgz", "train-0.tar.gz", "train-0.tar"])
def test_compressed_shard_suggests_gunzip(name):
    write_shard(f"data/{name}", range(3), mode="w:gz")
    for source in ("data", f"data/{name}"):
        with pytest.raises(InputError, match=f"{name}.*gunzip"):
            ImageData(source)


@pytest.mark.parametrize("key", ["{}.05", "0.{}"])
def test_dot_in_key_is_named_as_cause(key):
    write_shard("train-0.tar", range(3), key=key)
    with pytest.raises(InputError, match="contains a dot"):
        ImageData("train-0.tar")


def test_shard_behind_symbolic_link_keeps_its_suffix_and_split():
    write_shard("blobs/0123abcd", range(6))
    Path("train-0.tar").symlink_to("blobs/0123abcd")
    assert ImageData("train-0.tar").index.splits.tolist() == ["train"] * 6


@pytest.mark.slow
def test_imagenet_recipe_trains_on_shards(cli, shard_directory):
    data_args = ["--data.source", shard_directory, "--data.batch_size", 2, "--data.num_workers", 0]
    trainer_args = ["--trainer.max_steps", 2, "--trainer.limit_val_batches", 1]
    cli("fit", "--config", "vit_imagenet", *data_args, *trainer_args, "--run_dir", "run")
    assert read_summary("run")["steps"] == 2
    assert 21e6 < read_summary("run")["parameters"] < 22e6


@pytest.mark.slow
def test_resume_and_sample_counts_are_exact_with_workers(shard_directory):
    data_args = ["--data.source", shard_directory, "--data.augment.crop_scale", 0.5]
    fit_args = ["fit", *TINY_RUN_ARGS, *FAULT_INJECTOR_ARGS, *data_args]
    run_process(*fit_args, "--run_dir", "uninterrupted")
    run_process(*fit_args, "--run_dir", "resumed", step=6, signals=["SIGTERM"], status=143)
    run_process(*fit_args, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")
    assert "(17 images)" in run_process("validate", "--ckpt_path", "uninterrupted", "--trainer.devices", 2)
