"""The benchmarks use the package's internals, and CI never runs them, so these tests detect drift."""

import importlib
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

from benchmarks.baselines.bare_loop import run_bare_loop
from benchmarks.finetuning import _link_splits
from benchmarks.results import ResultStore
from benchmarks.runner import BenchmarkRunner
from lit_vision import ImageData
from tests.samples import PROJECT_ROOT, write_photos


def test_every_benchmark_module_imports():
    paths = sorted((PROJECT_ROOT / "benchmarks").rglob("*.py"))
    assert paths
    for path in paths:
        module_name = ".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts)
        importlib.import_module(module_name.removesuffix(".__init__"))


def test_bare_loop_trains_recipe_without_running_trainer(tiny_run_args):
    metrics = run_bare_loop(Namespace(fit_flags=tiny_run_args, steps=3))
    assert metrics["images_per_second"] > 0


def test_baselines_get_the_splits_that_fit_generates(tmp_path):
    write_photos(tmp_path / "photos/train")
    write_photos(tmp_path / "photos/test", count=2, seed=1)
    runner = BenchmarkRunner("shapes", tmp_path, ResultStore(tmp_path / "bench.json", resume=False))
    directory = _link_splits(runner, tmp_path / "photos")
    data = ImageData(tmp_path / "photos")
    assert len(data.splits["val"])
    for split, indices in data.splits.items():
        actual = {
            (str(Path(path).resolve()), label) for path, label in ImageFolder(directory / split).samples
        }
        assert actual == {(data.index.get_name(index), data.index.labels[index]) for index in indices}


def test_result_store_keeps_earlier_results_only_when_resuming(tmp_path):
    path = tmp_path / "runs/bench.json"
    ResultStore(path, resume=False).record_mean("fit", [{"test": 0.5}, {"test": 1.0}])
    assert ResultStore(path, resume=True)["fit, mean"] == {"test": 0.75}
    assert "fit, mean" not in ResultStore(path, resume=False)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["bench.py", "gpu_check.py"])
def test_script_starts_outside_project_root(script, tmp_path):
    command = [sys.executable, PROJECT_ROOT / "scripts" / script, "--help"]
    assert "--parts" in subprocess.check_output(command, cwd=tmp_path, text=True)
