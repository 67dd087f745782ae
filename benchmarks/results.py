"""Stores the results of a benchmark, and the ratios between them, in a JSON file."""

import json
import statistics
from pathlib import Path

import torch

from benchmarks.environment import describe_hardware

Metrics = dict[str, float]


class ResultStore:
    """Saves each result as it is recorded, so that an interrupted benchmark can resume.

    Args:
        path: The JSON file.
        resume: Whether to keep the results that `path` already holds. They are matched by name.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.results: dict[str, Metrics] = {}
        self.ratios: dict[str, float] = {}
        if resume and path.exists():
            self.results = json.loads(path.read_bytes())["results"]

    def __contains__(self, name: str) -> bool:
        return name in self.results

    def __getitem__(self, name: str) -> Metrics:
        return self.results[name]

    def record_result(self, name: str, metrics: Metrics) -> Metrics:
        self.results[name] = metrics
        self.write_json()
        print(f"{name:<52}", "  ".join(f"{key} {value:,.5g}" for key, value in metrics.items()), flush=True)
        return metrics

    def record_mean(self, name: str, runs: list[Metrics]) -> Metrics:
        means = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
        return self.record_result(f"{name}, mean", means)

    def record_ratio(self, name: str, numerator: Metrics, denominator: Metrics, key: str) -> None:
        self.ratios[name] = numerator[key] / denominator[key]
        self.write_json()

    def print_ratios(self) -> None:
        print()
        for name, ratio in self.ratios.items():
            print(f"{name:<60}{ratio:6.2f}")

    def write_json(self) -> None:
        content = {
            "hardware": describe_hardware(),
            "torch": torch.__version__,
            "results": self.results,
            "ratios": self.ratios,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
