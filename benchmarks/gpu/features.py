"""Selects the checks for each model, and runs them in parallel on the generated `shapes` dataset."""

import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch

from benchmarks.environment import HAS_CUDA
from benchmarks.gpu.checks import (
    check_distillation,
    check_finetuning,
    check_gradient_checkpointing,
    check_host_syncs,
    check_inference,
    check_resume,
    check_training,
)
from benchmarks.results import Metrics, ResultStore
from lit_vision import TimmClassifier, ViTClassifier

Check = Callable[[Path], Metrics]  # the argument is an empty directory

SWIN_ARGUMENTS = "{patch_size: 2, window_size: 4, embed_dim: 32, depths: [2, 2], num_heads: [2, 4]}"
MODEL_FLAGS = {
    "ViT": ["--config=demo"],
    "Swin": ["--config=swin_cifar", f"--model.timm_args={SWIN_ARGUMENTS}", "--model.lr=2e-3"],
    "fast ViT": ["--config=vit_cifar_fast", "--data.batches_per_chunk=4"],  # with Muon and mining
}
TRAINING_FLAGS = [
    "--data.source=shapes",
    "--data.batch_size=64",
    "--trainer.max_epochs=4",
    "--trainer.gradient_clip_val=1",
    "--ema=0.99",
]
CPU_SMOKE_TEST_FLAGS = ["--data.batch_size=8", "--data.image_size=16", "--trainer.limit_train_batches=10"]


def check_features(store: ResultStore, pattern: str) -> bool:
    """Run the checks whose names match `pattern` and are not in `store`, and return whether all passed."""
    checks: dict[str, Check] = {}
    for model_name in MODEL_FLAGS:
        checks |= build_model_checks(model_name)
    checks = _select_checks(checks, pattern)
    memory_checks = _select_checks(build_memory_checks(), pattern) if HAS_CUDA else {}
    if not (checks or memory_checks):
        raise SystemExit(f"--checks {pattern} matches no check; try distillation or multi-label")
    has_passed = run_checks(store, checks, worker_count=max(1, torch.get_num_threads() * 2 // 3))
    # These read the peak memory of this process, so they cannot overlap.
    return run_checks(store, memory_checks, worker_count=1) and has_passed


def _select_checks(checks: dict[str, Check], pattern: str) -> dict[str, Check]:
    return {name: check for name, check in checks.items() if re.search(pattern, name)}


def build_model_checks(model_name: str) -> dict[str, Check]:
    flags = [*MODEL_FLAGS[model_name], *TRAINING_FLAGS, *([] if HAS_CUDA else CPU_SMOKE_TEST_FLAGS)]
    checks = {
        "resume": partial(check_resume, flags),
        "inference": partial(check_inference, flags),
        "host syncs": partial(check_host_syncs, flags),
        "DDP": partial(check_training, [*flags, "--config=ddp"]),  # over NCCL, even with one GPU
    }
    if model_name == "ViT":
        checks["distillation"] = partial(check_distillation, flags)
        checks["rectangular"] = partial(
            check_inference, [*flags, "--data.image_size=[24, 40]", "--data.resize=stretch"]
        )
    if model_name == "fast ViT":
        checks["multi-label"] = partial(check_inference, [*flags, "--data.multi_label=true"])
    if model_name == "Swin":
        checks["fine-tune"] = partial(check_finetuning, flags)
    if HAS_CUDA:
        compile_flags = [*flags, "--model.compile=true"]
        checks["compiled"] = partial(check_training, compile_flags)
        checks["compiled, low_memory"] = partial(check_training, [*compile_flags, "--config=low_memory"])
        checks["fp16"] = partial(check_training, [*flags, "--trainer.precision=16-mixed"])
    return {f"{model_name}, {name}": check for name, check in checks.items()}


def build_memory_checks() -> dict[str, Check]:
    build_vit = partial(ViTClassifier, ["a", "b"], {"size": 32}, dropout=0.1)
    build_swin = partial(TimmClassifier, ["a", "b"], {"size": 224}, pretrained=False)
    return {
        "memory, reference ViT, batch 128": partial(check_gradient_checkpointing, build_vit, 128),
        "memory, Swin-T, batch 32": partial(check_gradient_checkpointing, build_swin, 32),
    }


def run_checks(store: ResultStore, checks: dict[str, Check], worker_count: int) -> bool:
    """Record each check that passes, print each that fails, and return whether all have passed."""
    with ThreadPoolExecutor(worker_count) as executor:
        names_by_future = {
            executor.submit(_run_in_temporary_directory, check): name
            for name, check in checks.items()
            if name not in store
        }
        for future in as_completed(names_by_future):
            name = names_by_future[future]
            if error := future.exception():
                print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
            else:
                store.record_result(name, future.result())
    return all(name in store for name in checks)


def _run_in_temporary_directory(check: Check) -> Metrics:
    with tempfile.TemporaryDirectory() as directory:
        return check(Path(directory))
