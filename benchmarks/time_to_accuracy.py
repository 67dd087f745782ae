"""Measures the accuracy and CPU time of the recipes that train on CIFAR-10 from scratch."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Metrics, ResultStore
from benchmarks.runner import BenchmarkRunner

BASELINE_RECIPE = "cnn_cifar_fast"
BUDGET_SECONDS = 150  # of training, without startup and evaluation
# For each recipe, the flags with the best validation accuracy in runs of about BUDGET_SECONDS.
BUDGET_FLAGS = {
    "cnn_cifar_fast": [],
    "vit_cifar_fast": [],
    "resnet18_cifar": ["--config=short"],
    "vit_cifar_tutorial": ["--config=short", "--model.dropout=0"],
    "swin_cifar": ["--config=short", "--model.drop_path=0"],
}
# The flags that remove each component of vit_cifar_fast.
ABLATION_FLAGS = {
    "hard examples": ["--hard_examples=null", "--trainer.max_epochs=4"],
    "Muon": ["--model.muon_lr=null"],
    "convolutions in the MLP": ["--model.mlp=null", "--model.mlp_ratio=4"],
}


def measure_seeds(runner: BenchmarkRunner, recipe: str, seed_count: int, *overrides: object) -> Metrics:
    """Train `recipe` once for each seed, and return the mean metrics."""
    flags = runner.build_fit_flags(recipe, *overrides)
    runs = [
        runner.measure_fit_accuracy(f"{recipe}, seed {seed}", [*flags, "--seed_everything", seed])
        for seed in range(seed_count)
    ]
    return runner.store.record_mean(recipe, runs)


def benchmark_recipe(runner: BenchmarkRunner, recipe: str, seed_count: int) -> None:
    """Train `recipe` at its full length, and compare it with BASELINE_RECIPE if that has been measured."""
    store = runner.store
    candidate = measure_seeds(runner, recipe, seed_count)
    baseline_name = f"{BASELINE_RECIPE}, mean"
    if recipe != BASELINE_RECIPE and baseline_name in store:
        ratio_name = f"CPU time, {recipe} / {BASELINE_RECIPE}"
        store.record_ratio(ratio_name, candidate, store[baseline_name], "cpu_seconds")


def benchmark_equal_budget(runner: BenchmarkRunner) -> None:
    """Train each recipe for as many steps as fit in BUDGET_SECONDS, estimated from a short run."""
    for recipe, overrides in BUDGET_FLAGS.items():
        flags = runner.build_fit_flags(recipe, *overrides, "--trainer.check_val_every_n_epoch=1000")
        throughput = runner.measure_fit_throughput(f"speed for the budget, {recipe}", flags, step_count=24)
        step_count = round(BUDGET_SECONDS * throughput["images_per_second"] / throughput["batch_size"])
        length_flags = ["--trainer.max_epochs=-1", f"--trainer.max_steps={step_count}"]
        runner.measure_fit_accuracy(f"at the budget, {recipe}", [*flags, *length_flags])
    runner.measure_baseline("at the budget, timm's stack", "timm_to_accuracy", "--seconds", BUDGET_SECONDS)


def benchmark_ablations(runner: BenchmarkRunner) -> None:
    for component, overrides in ABLATION_FLAGS.items():
        flags = runner.build_fit_flags("vit_cifar_fast", *overrides)
        runner.measure_fit_accuracy(f"vit_cifar_fast without {component}", flags)


def plot_time_to_accuracy(store: ResultStore, path: Path) -> None:
    """Plot test accuracy against CPU time. Each point is one complete run, or the mean over several seeds."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="CPU seconds, whole process", ylabel="test accuracy, %")
    for label in [*BUDGET_FLAGS, "vit_cifar_wide", "timm's stack"]:
        runs = [store[name] for name in (f"at the budget, {label}", f"{label}, mean") if name in store]
        if runs:
            cpu_seconds = [run["cpu_seconds"] for run in runs]
            accuracies = [100 * run["test"] for run in runs]
            axes.plot(cpu_seconds, accuracies, marker="o", label=label)
    axes.set_xticks([100, 300, 1000, 3000], ["100", "300", "1,000", "3,000"])
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)
