"""Knowledge distillation."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import lit_vision
from lit_vision import ImageData, ViTClassifier
from lit_vision.support.errors import InputError
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import (
    TINY_RUN_ARGS,
    have_same_weights,
    read_checkpoint,
    read_summary,
    write_classes,
    write_parquet,
)
from tests.trainers import SMALL_VIT, build_quiet_trainer


def test_loss_matches_hinton_with_different_size_normalization_and_class_order(finished_run):
    write_parquet(Path("data/train.parquet"), 24, names=["blue", "other", "red"])
    data = ImageData("data", image_size=4, mean=(0, 0, 0), std=(1, 1, 1))
    model = ViTClassifier.for_data(
        data, **SMALL_VIT, teacher=finished_run, teacher_weight=0.7, teacher_temperature=3
    )
    model.open_teacher()
    images = 255 * torch.rand(5, 3, 4, 4)
    labels = torch.tensor([0, 1, 2, 0, 1])
    teacher = lit_vision.load(finished_run).model
    logits = model.eval()(images)
    resized_images = F.interpolate(images, (8, 8), mode="bicubic", antialias=True).clamp(0, 255)
    teacher_logits = teacher(resized_images)[:, [2, 0]] / teacher.task.temperature
    divergence = F.kl_div(
        (logits[:, [0, 2]] / 3).log_softmax(1), (teacher_logits / 3).softmax(1), reduction="batchmean"
    )
    expected = 0.3 * F.cross_entropy(logits, labels) + 0.7 * 9 * divergence
    torch.testing.assert_close(model.loss(images, labels), expected)
    assert model.teacher.get_warnings() == ["the teacher has no class other, so only labels train it"]


@pytest.mark.slow
def test_student_learns_from_soft_targets_and_loads_without_the_teacher(cli, finished_run):
    uninformative_labels = [row // 20 for row in range(60)]
    write_parquet(Path("data/train.parquet"), 60, seed=5, extra={"label": uninformative_labels})
    write_parquet(Path("data/val.parquet"), 21, seed=6)
    shutil.copytree(finished_run, "teacher")
    fit_args = ["fit", *TINY_RUN_ARGS, "--data.source", "data", "--ema", 0.5, "--trainer.max_epochs", 4]
    teacher_args = ["--model.teacher", "teacher", "--model.teacher_weight", 1]
    student_args = [*fit_args, *teacher_args, "--run_dir", "student"]
    assert "Teacher" in cli(*student_args).out
    cli(*fit_args, "--run_dir", "baseline")
    assert read_summary("student")["last_val"]["acc"] == 1 > read_summary("baseline")["last_val"]["acc"]
    for key in ("state_dict", "trained_weights"):
        assert read_checkpoint("student")[key].keys() == read_checkpoint("baseline")[key].keys()

    shutil.rmtree("teacher")
    assert "already finished" in cli(*student_args).out
    cli("validate", "--ckpt_path", "student")
    cli("fit", "--init_from", "student", "--trainer.max_epochs", 1)
    assert lit_vision.load("student").classes == ["red", "green", "blue"]


def test_zero_teacher_weight_matches_training_without_a_teacher(cli, tiny_run_args, finished_run):
    fit_args = ["fit", *tiny_run_args, "--data.mix.mixup", 1]
    cli(*fit_args, "--run_dir", "baseline")
    cli(*fit_args, "--model.teacher", finished_run, "--model.teacher_weight", 0, "--run_dir", "student")
    assert have_same_weights("baseline", "student")


@pytest.mark.slow
def test_teacher_training_samples_are_not_held_out_for_the_student(cli):
    write_classes(Path("data"), 20, size=(8, 8))
    fit_args = ["fit", *TINY_RUN_ARGS, "--data.source", "data"]
    cli(*fit_args, "--run_dir", "teacher")
    teacher_train_hashes = set(read_checkpoint("teacher")["ImageData"]["train"].tolist())
    cli(*fit_args, "--data.split_seed", 7, "--model.teacher", "teacher", "--run_dir", "student")
    assert set(read_checkpoint("student")["ImageData"]["train"].tolist()) == teacher_train_hashes

    data = ImageData("data", split_seed=7)
    build_quiet_trainer(max_steps=1).fit(ViTClassifier.for_data(data, **SMALL_VIT, teacher="teacher"), data)
    assert set(data.index.digests[data.splits["train"]].tolist()) == teacher_train_hashes

    write_classes(Path("new"), 20, seed=1, size=(8, 8))
    cli("fit", *TINY_RUN_ARGS, "--data.source", "new", "--model.teacher", "teacher", "--run_dir", "new_run")
    output = cli("test", "--ckpt_path", "new_run", "--data.source", "data").out
    assert "54 images that the model was" in output


@pytest.mark.slow
def test_resume_accepts_a_moved_teacher_and_rejects_a_changed_teacher(cli, tiny_run_args, finished_run):
    shutil.copytree(finished_run, "teacher")
    cli("fit", *tiny_run_args, "--model.teacher", "teacher", "--run_dir", "student")
    Path("teacher").rename("moved")
    extend_args = ["fit", "--ckpt_path", "student", "--trainer.max_epochs", 3]
    assert "model.teacher: there is no checkpoint" in cli(*extend_args, status=2).err
    assert "model.teacher" in cli(*extend_args, "--model.teacher", "null", status=2).err
    cli("fit", *tiny_run_args, "--run_dir", "teacher")
    assert "model.teacher (different weights)" in cli(*extend_args, status=2).err
    assert read_summary("student")["steps"] == 10
    cli(*extend_args, "--model.teacher", "moved")
    assert read_summary("student")["steps"] == 15


def test_teacher_with_disjoint_classes_is_rejected(cli, finished_run):
    write_parquet(Path("data/train.parquet"), 24, names=["a", "b"])
    result = cli("fit", *TINY_RUN_ARGS, "--data.source", "data", "--model.teacher", finished_run, status=2)
    assert "share two class names" in result.err


def test_custom_loss_that_ignores_the_teacher_is_rejected(tiny_data, finished_run):
    class LabelLossClassifier(ViTClassifier):
        def loss(self, images, targets):
            return self.task.loss(self(images), targets)

    data = ImageData(tiny_data)
    model = LabelLossClassifier.for_data(data, **SMALL_VIT, teacher=finished_run)
    with pytest.raises(InputError, match="self.teacher.blend"):
        build_quiet_trainer(max_steps=1).fit(model, data)


@pytest.mark.slow
def test_resume_is_exact_and_two_ranks_match_one_rank(tiny_run_args, finished_run):
    fit_args = ["fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--model.teacher", finished_run]
    stochastic_args = [*fit_args, "--data.mix.cutmix", 1, "--hard_examples", 0.8, "--model.dropout", 0.1]
    run_process(*stochastic_args, "--run_dir", "uninterrupted")
    run_process(*stochastic_args, "--run_dir", "resumed", step=5, signals=["SIGTERM"], status=143)
    run_process(*stochastic_args, "--run_dir", "resumed")
    assert have_same_weights("uninterrupted", "resumed")

    run_process(*fit_args, "--run_dir", "one_rank")
    run_process(*fit_args, "--run_dir", "two_ranks", "--trainer.devices", 2)
    assert read_summary("two_ranks")["test"] == pytest.approx(read_summary("one_rank")["test"], abs=1e-3)
