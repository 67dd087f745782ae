import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.samples import read_checkpoint, read_summary, write_parquet


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_standalone_checkpoint_reproduces_the_run_metrics(cli, finished_run, command, split):
    shutil.copy(finished_run / "checkpoints/best.ckpt", "standalone.ckpt")
    expected = read_summary(finished_run)[split]
    for path in ("standalone.ckpt", finished_run):
        output = cli(command, "--ckpt_path", path).out
        assert f"loss {expected['loss']:.4f} ({expected['count']} images)" in output


def test_multi_gpu_checkpoint_loads_on_cpu(cli, finished_run):
    checkpoint = read_checkpoint(finished_run, "best")
    checkpoint["lit_vision"]["config"]["trainer"] |= {
        "devices": 8,
        "accelerator": "cuda",
        "precision": "16-mixed",
    }
    torch.save(checkpoint, "gpus.ckpt")
    assert "accuracy 100.00%" in cli("test", "--ckpt_path", "gpus.ckpt").out


def test_classes_of_another_dataset_are_matched_by_name(cli, finished_run, tmp_path):
    write_parquet(tmp_path / "swapped/test.parquet", 10, seed=5, names=["green", "red"])
    assert "accuracy 0.00%" in cli("test", "--ckpt_path", finished_run, "--data.source", "swapped").out
    write_parquet(tmp_path / "new/test.parquet", 10, seed=5, names=["red", "mauve"])
    assert "no class mauve" in cli("test", "--ckpt_path", finished_run, "--data.source", "new", status=2).err


def test_unsplit_dataset_is_evaluated_except_for_samples_in_the_lineage(cli, finished_run, tiny_data):
    pq.write_table(pa.concat_tables(map(pq.read_table, tiny_data.iterdir())), "all.parquet")
    output = cli("test", "--ckpt_path", finished_run, "--data.source", "all.parquet").out
    assert "60 images that the model was trained or validated on" in output
    assert "(21 images)" in output


def test_leak_in_a_predefined_split_is_reported(cli, finished_run, tiny_data):
    shutil.copy(tiny_data / "train.parquet", "test.parquet")
    assert "60 of these 60" in cli("test", "--ckpt_path", finished_run, "--data.source", "test.parquet").out


@pytest.mark.parametrize("flag", [("--model.heads", 4), ("--model.depth", 3), ("--data.image_size", 16)])
def test_architecture_override_is_rejected_by_name(cli, finished_run, flag):
    assert flag[0].removeprefix("--") in cli("test", "--ckpt_path", finished_run, *flag, status=2).err


def test_missing_checkpoint_is_rejected(cli, tiny_run_args):
    assert "--ckpt_path" in cli("test", *tiny_run_args, status=2).err
    assert "no checkpoint at last" in cli("fit", *tiny_run_args, "--ckpt_path", "last", status=2).err
