"""Measures `fit` and the baselines, each in a separate process."""

import csv
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import yaml

from benchmarks import resource_usage
from benchmarks.environment import HAS_CUDA, build_environment, build_module_command
from benchmarks.results import Metrics, ResultStore
from lit_vision import ImageData


def measure_process(module: str, *arguments: object) -> tuple[str, Metrics]:
    """Run `python -m module`, and return its output, and its wall time, CPU time and peak resident memory."""
    command = build_module_command(module, *arguments)
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", resource_usage.__file__, *command],
        stdout=subprocess.PIPE,
        text=True,
        env=build_environment(),
    )
    seconds = time.perf_counter() - start_time
    output, _, usage_line = process.stdout.rstrip().rpartition("\n")
    if process.returncode:
        raise SystemExit(f"{shlex.join(command)} failed:\n{output}")
    cpu_seconds, peak_kib = map(float, usage_line.split())
    return output, {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mib": peak_kib / 1024}


class BenchmarkRunner:
    """Records each measurement under a name. If `store` already has that name, nothing is run.

    Args:
        source: The `data.source` of the CIFAR-10 benchmarks.
        work_directory: The parent of the run directories and the generated files.
        store: Receives the results.
    """

    def __init__(self, source: str, work_directory: Path, store: ResultStore) -> None:
        self.source = source
        self.work_directory = work_directory
        self.store = store
        self._arrays_path: Path | None = None

    def prepare_data(self) -> Path:
        """Return an .npz file of the decoded splits, for the baselines. Writing it also fills the cache."""
        if self._arrays_path is None:
            data = ImageData(self.source, image_size=32)
            arrays = {}
            for split, indices in data.splits.items():
                images, labels = map(torch.cat, zip(*data.build_eval_loader(indices), strict=True))
                arrays[f"{split}_images"] = images.permute(0, 2, 3, 1).contiguous()
                arrays[f"{split}_labels"] = labels
            self._arrays_path = self.work_directory / "arrays.npz"
            np.savez(self._arrays_path, **arrays)
        return self._arrays_path

    def build_fit_flags(self, recipe: str, *overrides: object) -> list[str]:
        """Return the flags that train `recipe` on `source`, compiled if there is a GPU."""
        self.prepare_data()  # so that no measurement includes filling the cache
        flags = ["--config", recipe, "--data.source", self.source, "--model.compile", HAS_CUDA, *overrides]
        return [str(flag) for flag in flags]

    def run_fit(self, name: str, flags: Sequence[object]) -> tuple[Path, Metrics]:
        """Run `fit`, and return its run directory and its resource usage."""
        run_directory = self.work_directory / re.sub(r"\W+", "_", name)
        _, usage = measure_process("lit_vision", "fit", *flags, "--run_dir", run_directory)
        return run_directory, usage

    def measure_baseline(self, name: str, baseline: str, *flags: object) -> Metrics:
        """Measure one of `benchmarks.baselines`. Unless `flags` has --photos, it trains on `source`."""
        if name in self.store:
            return self.store[name]
        data_flags = [] if "--photos" in flags else ["--arrays", self.prepare_data()]
        output, usage = measure_process("benchmarks.baselines", baseline, *flags, *data_flags)
        return self.store.record_result(name, json.loads(output.splitlines()[-1]) | usage)

    def measure_fit_throughput(self, name: str, flags: Sequence[object], step_count: int) -> Metrics:
        """Measure images per second as the baselines do: over `step_count` steps, after a third as many."""
        if name in self.store:
            return self.store[name]
        warmup_step_count = step_count // 3
        limit_flags = [
            f"--trainer.max_steps={warmup_step_count + step_count}",
            f"--trainer.log_every_n_steps={warmup_step_count}",
            "--trainer.limit_val_batches=1",
            "--trainer.limit_test_batches=1",
        ]
        run_directory, usage = self.run_fit(name, [*flags, *limit_flags])
        config = yaml.safe_load((run_directory / "config.yaml").read_bytes())
        metrics = {
            "images_per_second": _read_throughput(run_directory / "metrics.csv"),
            "batch_size": config["data"]["batch_size"],
        }
        return self.store.record_result(name, metrics | usage)

    def measure_fit_accuracy(self, name: str, flags: Sequence[object]) -> Metrics:
        if name in self.store:
            return self.store[name]
        run_directory, usage = self.run_fit(name, flags)
        summary = json.loads((run_directory / "summary.json").read_bytes())
        metrics = {
            "val": summary["val"]["acc"],
            "test": summary["test"]["acc"],
            "steps": summary["steps"],
            "fit_seconds": summary["seconds"],  # the total over all resumes of the run
        }
        return self.store.record_result(name, metrics | usage)


def _read_throughput(metrics_path: Path) -> float:
    """Return the images per second over all rows of metrics.csv except the first, which is the warm-up."""
    with metrics_path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["images_per_second"]]
    throughputs = [float(row["images_per_second"]) for row in rows[1:]]
    step_counts = np.diff([int(row["step"]) for row in rows]).tolist()
    return statistics.harmonic_mean(throughputs, weights=step_counts)
