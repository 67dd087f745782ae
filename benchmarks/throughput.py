"""Compares the training throughput of `fit` with that of a plain loop, timm and a bare loop."""

import json

from benchmarks.environment import HAS_CUDA
from benchmarks.results import Metrics
from benchmarks.runner import BenchmarkRunner


def benchmark_throughput(runner: BenchmarkRunner, step_count: int) -> None:
    _compare_with_plain_loop(runner, step_count)
    # On a CPU, timm would spend most of its time generating dropout masks.
    compare_with_timm(runner, step_count, use_dropout=HAS_CUDA)
    _compare_with_bare_loop(runner, "vit_cifar_tutorial", _measure_reference(runner, step_count), step_count)
    if not HAS_CUDA:
        fast_step_count = 4 * step_count
        flags = runner.build_fit_flags("vit_cifar_fast")
        fast_vit = runner.measure_fit_throughput("fit, fast", flags, fast_step_count)
        _compare_with_bare_loop(runner, "vit_cifar_fast", fast_vit, fast_step_count)


def _compare_with_plain_loop(runner: BenchmarkRunner, step_count: int) -> None:
    store = runner.store
    baseline = runner.measure_baseline("plain loop", "plain_loop", "--steps", step_count)
    reference = _measure_reference(runner, step_count)
    store.record_ratio("speed, reference / plain loop", reference, baseline, "images_per_second")
    store.record_ratio("memory, reference / plain loop", reference, baseline, "peak_mib")
    if not HAS_CUDA:
        flags = runner.build_fit_flags("vit_cifar_tutorial", "--cpu_bf16", False)
        fp32 = runner.measure_fit_throughput("fit, reference, fp32", flags, step_count)
        store.record_ratio("speed, reference in fp32 / plain loop", fp32, baseline, "images_per_second")


def compare_with_timm(runner: BenchmarkRunner, step_count: int, use_dropout: bool) -> None:
    """Compare the reference ViT with timm's. On a GPU, both are compiled."""
    if use_dropout:
        candidate = _measure_reference(runner, step_count)
    else:
        flags = runner.build_fit_flags("vit_cifar_tutorial", "--model.dropout", 0)
        candidate = runner.measure_fit_throughput("fit, no dropout", flags, step_count)
    dropout = 0.1 if use_dropout else 0.0
    baseline = runner.measure_baseline(
        f"timm, dropout {dropout}", "timm_stack", "--steps", step_count, "--dropout", dropout
    )
    runner.store.record_ratio("speed, reference / timm", candidate, baseline, "images_per_second")


def _measure_reference(runner: BenchmarkRunner, step_count: int) -> Metrics:
    return runner.measure_fit_throughput(
        "fit, reference", runner.build_fit_flags("vit_cifar_tutorial"), step_count
    )


def _compare_with_bare_loop(
    runner: BenchmarkRunner, recipe: str, candidate: Metrics, step_count: int
) -> None:
    fit_flags = json.dumps(runner.build_fit_flags(recipe))
    baseline = runner.measure_baseline(
        f"bare loop, {recipe}", "bare_loop", "--steps", step_count, "--fit_flags", fit_flags
    )
    runner.store.record_ratio(f"speed, {recipe} / bare loop", candidate, baseline, "images_per_second")
