"""Compares the fine-tuning recipes with plain fine-tunes of Swin-T, on one dataset of photos."""

from pathlib import Path

from benchmarks.results import Metrics
from benchmarks.runner import BenchmarkRunner
from lit_vision import ImageData

DEFAULT_RECIPES = ["swin_flowers", "finetune", "finetune+linear_probe"]  # a+b applies both configs
LR_GRID = (4e-5, 1e-4, 3e-4, 6e-4, 1.5e-3)
TUTORIAL_RECIPES = ["swin_flowers", "finetune", "finetune_long"]
TUTORIAL_FLAGS = ["--epochs", 30, "--lr", 1e-4, "--crop_scale", 0.8]
CROP_SCALE_GRID = (0.3, 0.9)  # the minimum fraction of the area that a random crop keeps


def benchmark_finetuning(runner: BenchmarkRunner, dataset: Path, recipes: list[str], seed_count: int) -> None:
    """Compare `recipes` with a 3-epoch baseline whose learning rate and crop are tuned on validation."""
    lr, crop_scale = _tune_baseline(runner, dataset)
    runs = [_measure_baseline(runner, dataset, lr, crop_scale, seed) for seed in range(seed_count)]
    baseline = runner.store.record_mean(f"{dataset.name}, plain", runs)
    _compare_recipes(runner, dataset, recipes, seed_count, "plain", baseline)


def benchmark_tutorial(runner: BenchmarkRunner, dataset: Path, recipes: list[str], seed_count: int) -> None:
    """Compare `recipes` with one run of the tutorials' 30-epoch baseline."""
    flags = ["--photos", _link_splits(runner, dataset), *TUTORIAL_FLAGS]
    baseline = runner.measure_baseline(f"{dataset.name}, tutorial", "tutorial_finetune", *flags)
    _compare_recipes(runner, dataset, recipes, seed_count, "tutorial", baseline)


def _link_splits(runner: BenchmarkRunner, dataset: Path) -> Path:
    """Return a directory with train/, val/ and test/ links to the splits that `fit` uses."""
    directory = runner.work_directory / "splits" / dataset.name
    if not directory.exists():
        data = ImageData(dataset)
        for split, indices in data.splits.items():
            for class_name in data.classes:  # ImageFolder numbers the classes of each split separately
                (directory / split / class_name).mkdir(parents=True)
            for index in indices:
                path = Path(data.index.get_name(index))
                (directory / split / data.index.get_label(index) / f"{index}{path.suffix}").symlink_to(path)
    return directory


def _compare_recipes(
    runner: BenchmarkRunner,
    dataset: Path,
    recipes: list[str],
    seed_count: int,
    baseline_name: str,
    baseline: Metrics,
) -> None:
    store = runner.store
    for recipe in recipes:
        run_count = 1 if "linear_probe" in recipe else seed_count  # a linear probe is deterministic
        runs = [_measure_recipe(runner, dataset, recipe, seed) for seed in range(run_count)]
        candidate = store.record_mean(f"{dataset.name}, {recipe}", runs)
        ratio_name = f"CPU time on {dataset.name}, {recipe} / {baseline_name}"
        store.record_ratio(ratio_name, candidate, baseline, "cpu_seconds")


def _tune_baseline(runner: BenchmarkRunner, dataset: Path) -> tuple[float, float]:
    """Return the best learning rate, by hill climbing on validation accuracy, and its best crop scale."""

    def measure_accuracy(lr: float, crop_scale: float) -> float:
        return _measure_baseline(runner, dataset, lr, crop_scale, seed=0)["val"]

    previous_index = None
    best_index = LR_GRID.index(1e-4)
    while best_index != previous_index:
        previous_index = best_index
        neighborhood = (best_index, best_index - 1, best_index + 1)  # `max` keeps the first in a tie
        indices = [index for index in neighborhood if 0 <= index < len(LR_GRID)]
        best_index = max(indices, key=lambda index: measure_accuracy(LR_GRID[index], CROP_SCALE_GRID[-1]))
    best_lr = LR_GRID[best_index]
    return best_lr, max(CROP_SCALE_GRID, key=lambda crop_scale: measure_accuracy(best_lr, crop_scale))


def _measure_baseline(
    runner: BenchmarkRunner, dataset: Path, lr: float, crop_scale: float, seed: int
) -> Metrics:
    name = f"{dataset.name}, plain, lr {lr}, crop {crop_scale}, seed {seed}"
    flags = [
        "--photos",
        _link_splits(runner, dataset),
        "--lr",
        lr,
        "--crop_scale",
        crop_scale,
        "--seed",
        seed,
    ]
    return runner.measure_baseline(name, "plain_finetune", *flags)


def _measure_recipe(runner: BenchmarkRunner, dataset: Path, recipe: str, seed: int) -> Metrics:
    config_flags = [f"--config={config}" for config in recipe.split("+")]
    flags = [*config_flags, "--data.source", dataset, "--seed_everything", seed]
    return runner.measure_fit_accuracy(f"{dataset.name}, {recipe}, seed {seed}", flags)
