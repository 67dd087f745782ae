"""One check for each feature. Each writes under `directory`, and returns its metrics or raises an error."""

import json
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.environment import HAS_CUDA, build_environment, build_module_command
from benchmarks.gpu import host_syncs
from benchmarks.results import Metrics
from lit_vision import Classifier, ImageData, load
from lit_vision.reporting.run_record import find_task_class

# The minimum test accuracy or mAP. Chance is 1/6, and a smoke test on a CPU is too short to exceed it.
MIN_TEST_SCORE = 0.7 if HAS_CUDA else 0.0
SHAPES_TEST_COUNT = 1200
PREDICTION_COUNT = 16
# With these, a step uses every source of randomness.
AUGMENTATION_FLAGS = ["--data.mix.mixup=0.2", "--data.augment.trivial=true", "--data.augment.erase=0.2"]


def start_command(*arguments: object) -> subprocess.Popen[str]:
    """Start a lit_vision command on one thread."""
    return subprocess.Popen(
        build_module_command("lit_vision", *arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=build_environment() | {"OMP_NUM_THREADS": "1"},
    )


def wait_for_process(process: subprocess.Popen[str], expected_status: int = 0) -> None:
    output, _ = process.communicate()
    assert process.returncode == expected_status, (
        f"exit status {process.returncode}, expected {expected_status}\n{output[-2000:]}"
    )


def run_command(*arguments: object) -> None:
    wait_for_process(start_command(*arguments))


def check_training(flags: list[str], directory: Path) -> Metrics:
    """Check that `fit` reaches MIN_TEST_SCORE, and counts each test image once."""
    run_command("fit", *flags, "--run_dir", directory)
    test_metrics = json.loads((directory / "summary.json").read_bytes())["test"]
    score = test_metrics[find_task_class(test_metrics).primary_metric]
    assert score >= MIN_TEST_SCORE, f"the test score is below {MIN_TEST_SCORE}: {test_metrics}"
    assert test_metrics["count"] == SHAPES_TEST_COUNT, f"count is not {SHAPES_TEST_COUNT}: {test_metrics}"
    return {"test": score}


def check_resume(flags: list[str], directory: Path) -> Metrics:
    """Check that a run resumed after SIGTERM ends with the same weights as an uninterrupted one."""
    arguments = ["fit", *flags, *AUGMENTATION_FLAGS, "--trainer.deterministic=true"]
    uninterrupted_process = start_command(*arguments, "--run_dir", directory / "uninterrupted")
    interrupted_process = start_command(*arguments, "--run_dir", directory / "resumed")
    checkpoint_path = directory / "resumed/checkpoints/last.ckpt"
    while interrupted_process.poll() is None and not checkpoint_path.exists():
        time.sleep(0.05)
    time.sleep(0.1)
    interrupted_process.send_signal(signal.SIGTERM)
    wait_for_process(interrupted_process, expected_status=128 + signal.SIGTERM)
    interrupted_step = torch.load(checkpoint_path, weights_only=True)["global_step"]
    run_command(*arguments, "--run_dir", directory / "resumed")
    wait_for_process(uninterrupted_process)

    actual = torch.load(checkpoint_path, weights_only=True)
    expected = torch.load(directory / "uninterrupted/checkpoints/last.ckpt", weights_only=True)
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
    return {"stopped_at_step": interrupted_step}


def check_inference(flags: list[str], directory: Path) -> Metrics:
    """Check `predict`, `explain` and `export`, and that the probabilities match those on the CPU."""
    run_directory = directory / "run"
    image_directory = directory / "images"
    predictions_path = directory / "predictions.csv"
    saliency_directory = directory / "saliency_maps"
    check_training(flags, run_directory)
    image_paths = _write_test_images(image_directory)

    input_flags = ["--ckpt_path", run_directory, "--input", image_directory]
    processes = [
        start_command("predict", *input_flags, "--output", predictions_path),
        start_command("explain", *input_flags, "--output", saliency_directory),
        start_command("export", "--ckpt_path", run_directory, "--output", directory / "model.onnx"),
    ]
    for process in processes:
        wait_for_process(process)
    row_count = len(predictions_path.read_bytes().splitlines()) - 1
    assert row_count == PREDICTION_COUNT, f"predict wrote {row_count} rows for {PREDICTION_COUNT} images"
    file_count = len(list(saliency_directory.iterdir()))
    assert file_count >= PREDICTION_COUNT, f"explain wrote {file_count} files for {PREDICTION_COUNT} images"

    actual = _predict_probabilities(run_directory, image_paths, device=None)
    expected = _predict_probabilities(run_directory, image_paths, device="cpu")
    max_difference = float(np.abs(actual - expected).max())
    assert max_difference < 1e-4, f"the probabilities differ from the CPU's by up to {max_difference}"
    return {"difference_from_cpu": max_difference}


def check_finetuning(flags: list[str], directory: Path) -> Metrics:
    """Check a linear probe followed by full fine-tuning, and by LoRA, from weights in timm's format."""
    run_directory = directory / "pretraining"
    export_directory = directory / "timm"
    check_training(flags, run_directory)
    run_command("export", "--ckpt_path", run_directory, "--format", "timm", "--output", export_directory)
    finetuning_flags = [*flags, f"--model.weights={export_directory}/model.safetensors", "--model.lr=1e-4"]
    full_metrics = check_training(finetuning_flags, directory / "full")
    lora_metrics = check_training([*finetuning_flags, "--model.lora_rank=4"], directory / "lora")
    return {"test": full_metrics["test"], "test_by_lora": lora_metrics["test"]}


def check_distillation(flags: list[str], directory: Path) -> Metrics:
    """Check training on the distillation loss alone, from a teacher with another image size."""
    teacher_directory = directory / "teacher"
    check_training([*flags, "--data.image_size=24"], teacher_directory)
    student_flags = [*flags, f"--model.teacher={teacher_directory}", "--model.teacher_weight=1"]
    metrics = check_training(student_flags, directory / "student")
    return metrics | check_host_syncs(student_flags, directory / "host_syncs")


def check_host_syncs(flags: list[str], directory: Path) -> Metrics:
    """Check that a training step forces no host-device sync."""
    steps = host_syncs.MONITORED_STEPS
    recorder_flags = [
        f"--trainer.callbacks+={host_syncs.__name__}.HostSyncRecorder",
        f"--trainer.max_steps={steps.stop + 1}",
    ]
    run_command("fit", *flags, *AUGMENTATION_FLAGS, *recorder_flags, "--run_dir", directory)
    sync_counts = json.loads((directory / host_syncs.OUTPUT_FILENAME).read_bytes())
    assert not sync_counts, f"host-device syncs in {len(steps)} steps, by source line: {sync_counts}"
    return {"syncs_per_step": sum(sync_counts.values()) / len(steps)}


def check_gradient_checkpointing(
    build_model: Callable[..., Classifier], batch_size: int, directory: Path
) -> Metrics:
    """Check that gradient checkpointing at least halves the peak memory of a step."""
    default_mib = _measure_peak_mib(build_model(grad_checkpointing=False), batch_size)
    checkpointing_mib = _measure_peak_mib(build_model(grad_checkpointing=True), batch_size)
    assert checkpointing_mib <= default_mib / 2, (
        f"the peak is {checkpointing_mib:.0f} MiB with grad_checkpointing, and {default_mib:.0f} MiB without"
    )
    return {"mib": default_mib, "mib_with_checkpointing": checkpointing_mib}


def _measure_peak_mib(model: Classifier, batch_size: int) -> float:
    """Return the peak CUDA memory of a bf16 step, excluding the weights and their gradients."""
    model.cuda()
    images = torch.randint(256, (batch_size, 3, *model.preprocess.shape), device="cuda")
    labels = torch.zeros(batch_size, dtype=torch.long, device="cuda")
    for _ in range(2):  # the first step allocates the gradients
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model.loss(images, labels)
        loss.backward()
    return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20


def _write_test_images(directory: Path) -> list[Path]:
    """Write PREDICTION_COUNT test images of `shapes` as PNG files, and return their paths."""
    directory.mkdir()
    images, _ = next(iter(ImageData("shapes", image_size=32).test_dataloader()))
    paths = [directory / f"{index}.png" for index in range(PREDICTION_COUNT)]
    for image, path in zip(images, paths, strict=False):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    return paths


def _predict_probabilities(run_directory: Path, image_paths: list[Path], device: str | None) -> np.ndarray:
    predictions = load(run_directory, device).predict(image_paths)
    return np.array([prediction.probabilities for prediction in predictions])
