"""Measures accuracy and throughput on a CUDA device, and checks there what the tests cannot.

    python scripts/gpu_check.py [--parts features speed] [--data.source path/to/cifar10]

Each result is saved immediately, so the same command resumes an interrupted run.
The `features` and `jpeg` parts download nothing.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # `benchmarks` is not an installed package

from benchmarks.environment import HAS_CUDA
from benchmarks.gpu.features import check_features
from benchmarks.gpu.throughput import compare_cifar_throughput, compare_jpeg_throughput
from benchmarks.results import ResultStore
from benchmarks.runner import BenchmarkRunner
from benchmarks.time_to_accuracy import measure_seeds

RECIPES_BY_PART = {"vit": "vit_cifar", "resnet": "resnet18_cifar", "swin": "swin_cifar"}
PARTS = [*RECIPES_BY_PART, "features", "speed", "jpeg", "race"]
SMOKE_TEST_FLAGS = ["--config=debug", "--data.batch_size=16"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data.source", dest="source", default="cifar10", help="CIFAR-10, by name or path")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--checks", default="", help="a regular expression that selects feature checks by name"
    )
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds for the `race` part")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu_check.json"), help="the results file")
    parser.add_argument(
        "--rehearse",
        dest="smoke_test",
        action="store_true",
        help="a smoke test: run a few steps of each part, on the CPU if there is no GPU",
    )
    arguments = parser.parse_args()
    if not (HAS_CUDA or arguments.smoke_test):
        parser.error("torch finds no CUDA device; add --rehearse for a smoke test on the CPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    output_path = arguments.output
    if arguments.smoke_test:  # a full run must not resume from these results
        output_path = output_path.with_stem(f"{output_path.stem}_rehearsal")
    work_directory = output_path.with_suffix("")  # persistent, so that an interrupted `fit` resumes
    work_directory.mkdir(parents=True, exist_ok=True)
    store = ResultStore(output_path, resume=True)
    runner = BenchmarkRunner(arguments.source, work_directory, store)
    overrides = SMOKE_TEST_FLAGS if arguments.smoke_test else []

    for part, recipe in RECIPES_BY_PART.items():
        if part in arguments.parts:
            runner.measure_fit_accuracy(recipe, runner.build_fit_flags(recipe, *overrides))
    has_passed = "features" not in arguments.parts or check_features(store, arguments.checks)
    if "speed" in arguments.parts:
        compare_cifar_throughput(runner, step_count=3 if arguments.smoke_test else 900)
    if "jpeg" in arguments.parts:
        compare_jpeg_throughput(runner, batches_per_epoch=1 if arguments.smoke_test else 60)
    if "race" in arguments.parts:  # the time to 94% accuracy; compiling would take longer than the run
        measure_seeds(runner, "vit_cifar_gpu", arguments.seeds, "--model.compile=false", *overrides)
    store.write_json()
    store.print_ratios()
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
