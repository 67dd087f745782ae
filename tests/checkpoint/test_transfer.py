from pathlib import Path

import torch

from lit_vision.checkpoint.paths import resolve_weights_path
from tests.samples import read_checkpoint, write_classes


def test_init_from_transfers_weights_to_new_classes_and_image_size(cli, finished_run, tmp_path):
    write_classes(tmp_path / "new", 10, names=["blue", "mauve"])
    flags = ["--data.source", "new", "--data.image_size", 16, "--model.lr", 1e-12, "--trainer.max_epochs", 1]
    cli("fit", "--init_from", finished_run, *flags, "--run_dir", "run")
    source = read_checkpoint(finished_run, "best")["state_dict"]
    target = read_checkpoint("run")["state_dict"]
    torch.testing.assert_close(target["net.blocks.1.mlp.up.weight"], source["net.blocks.1.mlp.up.weight"])
    torch.testing.assert_close(target["net.head.weight"][0], source["net.head.weight"][2])  # class "blue"
    torch.testing.assert_close(target["net.positions"][0, 0], source["net.positions"][0, 0])  # class token
    pooled_positions = target["net.positions"][0, 1:].view(4, 2, 4, 2, -1).mean((1, 3))
    source_positions = source["net.positions"][0, 1:]
    assert torch.cosine_similarity(pooled_positions.flatten(), source_positions.flatten(), dim=0) > 0.95


def test_init_from_rejects_different_architecture_with_equal_shapes(cli, finished_run):
    flags = ["--model.heads", 4, "--trainer.max_epochs", 1]
    assert "model.heads (2 -> 4)" in cli("fit", "--init_from", finished_run, *flags, status=2).err


def test_init_from_and_teacher_accept_symlinks_to_targets_with_other_names(cli, finished_run, tiny_run_args):
    Path("blobs").mkdir()
    Path("blobs/best.ckpt").write_bytes((finished_run / "checkpoints/best.ckpt").read_bytes())
    Path("blobs/0123abcd").hardlink_to("blobs/best.ckpt")
    Path("checkpoints").symlink_to("blobs")
    Path("teacher.ckpt").symlink_to("blobs/0123abcd")
    flags = ["--init_from", "checkpoints", "--model.teacher", "teacher.ckpt", "--trainer.max_epochs", 1]
    cli("fit", *tiny_run_args, *flags, "--run_dir", "run")
    config = read_checkpoint("run")["lit_vision"]["config"]
    assert config["init_from"] == str(Path.cwd() / "checkpoints")
    assert config["model"]["init_args"]["teacher"] == str(Path.cwd() / "teacher.ckpt")


def test_resolve_weights_path_follows_symlink_to_run_directory():
    Path("first").mkdir()
    Path("latest").symlink_to("first")
    assert resolve_weights_path("latest") == str(Path.cwd() / "first")
