"""Benchmarks lit_vision against its baselines, prints the ratios, and writes them as JSON with a plot."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # `benchmarks` is not an installed package

from benchmarks.data_loading import benchmark_data_loading
from benchmarks.environment import HAS_CUDA
from benchmarks.finetuning import DEFAULT_RECIPES, TUTORIAL_RECIPES, benchmark_finetuning, benchmark_tutorial
from benchmarks.prediction import benchmark_prediction
from benchmarks.results import ResultStore
from benchmarks.runner import BenchmarkRunner
from benchmarks.throughput import benchmark_throughput
from benchmarks.time_to_accuracy import (
    BASELINE_RECIPE,
    benchmark_ablations,
    benchmark_equal_budget,
    benchmark_recipe,
    plot_time_to_accuracy,
)

RECIPES_BY_PART = {"cnn": BASELINE_RECIPE, "vit": "vit_cifar_fast", "wide": "vit_cifar_wide"}
PARTS = ["throughput", "loader", "predict", "finetune", "tutorial", *RECIPES_BY_PART, "budget", "ingredients"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data.source", dest="source", default="cifar10", help="CIFAR-10, by name or path")
    parser.add_argument(
        "--photos",
        type=Path,
        nargs="+",
        default=[],
        help="the datasets to fine-tune on, each with train/ and test/ directories",
    )
    parser.add_argument(
        "--recipes", nargs="+", help="the fine-tuning recipes, instead of the defaults; a+b applies both"
    )
    parser.add_argument("--quick", action="store_true", help="measure only throughput, over fewer steps")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the benchmarks to run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds for each full recipe")
    parser.add_argument("--output", type=Path, default=Path("runs/bench.json"), help="the results file")
    parser.add_argument("--resume", action="store_true", help="keep the results that are already in --output")
    return parser.parse_args()


def run_parts(runner: BenchmarkRunner, arguments: argparse.Namespace) -> None:
    parts = ["throughput"] if arguments.quick else arguments.parts
    if "throughput" in parts:
        cpu_step_count = 9 if arguments.quick else 30
        benchmark_throughput(runner, step_count=600 if HAS_CUDA else cpu_step_count)
    if "loader" in parts:
        benchmark_data_loading(runner, arguments.photos[0] if arguments.photos else None)
    if "predict" in parts:
        benchmark_prediction(runner)
    if "finetune" in parts:
        for dataset in arguments.photos:
            benchmark_finetuning(runner, dataset, arguments.recipes or DEFAULT_RECIPES, arguments.seeds)
    if "tutorial" in parts:
        for dataset in arguments.photos:
            benchmark_tutorial(runner, dataset, arguments.recipes or TUTORIAL_RECIPES, arguments.seeds)
    for part, recipe in RECIPES_BY_PART.items():
        if part in parts:
            benchmark_recipe(runner, recipe, arguments.seeds)
    if "budget" in parts:
        benchmark_equal_budget(runner)
        plot_time_to_accuracy(runner.store, arguments.output.with_suffix(".png"))
    if "ingredients" in parts:
        benchmark_ablations(runner)


def main() -> None:
    arguments = parse_arguments()
    store = ResultStore(arguments.output, arguments.resume)
    with tempfile.TemporaryDirectory() as work_directory:
        run_parts(BenchmarkRunner(arguments.source, Path(work_directory), store), arguments)
    store.write_json()
    store.print_ratios()


if __name__ == "__main__":
    main()
