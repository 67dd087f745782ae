"""Ensembles, which average the calibrated probabilities of several checkpoints."""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from lit_vision.data.preprocess import Preprocess
from lit_vision.data.threads import map_in_threads
from lit_vision.inference.predictor import (
    BasePredictor,
    BatchOutputs,
    Inputs,
    Predictor,
    PreprocessedImage,
    expand_inputs,
    load_predictor,
    preprocess_image,
    stack_images,
)
from lit_vision.modules.task import Task
from lit_vision.support.errors import format_list, require
from lit_vision.training.run_directory import RunDirectory

PathLike = str | os.PathLike[str]


def load(
    path: PathLike | Iterable[PathLike],
    device: str | None = None,
    trust: Collection[str] = (),
    **objects: Any,
) -> Predictor | Ensemble:
    """Load a checkpoint for inference, or several as an ensemble.

    Args:
        path: A checkpoint, a run directory for its best checkpoint, a crossval directory, or a list of those.
        device: The torch device. The default is the GPU if one is available.
        trust: The modules that the checkpoint may import.
        objects: Constructor arguments, such as `net`, that the checkpoint cannot store as import paths.
    """
    members = [load_predictor(member, device, trust, **objects) for member in find_checkpoint_paths(path)]
    return members[0] if len(members) == 1 else Ensemble(members)


def find_checkpoint_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return `paths`, with each crossval directory replaced by the run directories of its folds."""
    path_list = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    require(path_list, "the list of checkpoints is empty")
    expanded_paths = [Path(path).expanduser() for path in path_list]
    return [member for path in expanded_paths for member in _find_fold_runs(path) or [path]]


def _find_fold_runs(path: Path) -> list[Path]:
    runs = [RunDirectory(run_path) for run_path in sorted(path.glob("data.fold=*/seed*"))]
    runs = [run for run in runs if run.is_run_directory()]
    if not runs:
        require(
            not (path / "suspects.csv").exists(),
            f"{path} has no checkpoints, as crossval saves none for a linear probe; train one with fit",
        )
        return []
    fold_count = runs[0].read_settings()["data"]["folds"]
    finished_folds = {run.read_settings()["data"]["fold"] for run in runs if run.summary.exists()}
    missing_folds = sorted(set(range(fold_count)) - finished_folds)
    require(
        not missing_folds,
        f"these folds of {path} have not finished: {format_list(missing_folds)}; "
        "repeat the crossval command, or list the run directories to use",
    )
    return [run.path for run in runs if run.summary.exists()]


class Ensemble(BasePredictor):
    """Averages the probabilities, decision thresholds and out-of-distribution scores of `members`.

    Each member receives its own preprocessing. Classes are matched by name, in the first member's order.
    """

    def __init__(self, members: Sequence[Predictor]) -> None:
        for member in members[1:]:
            _require_compatible(members[0], member)
        self.members = list(members)
        self.classes = members[0].classes
        self.class_orders = [_find_class_order(member, self.classes) for member in members]
        self.task = self._build_task()
        self.batch_size = min(member.batch_size for member in members)
        self.is_calibrated = all(member.is_calibrated for member in members)
        self.data_sources = [source for member in members for source in member.data_sources]

    def _build_task(self) -> Task:
        """Return a copy of the first member's task, with the mean thresholds."""
        task = copy(self.members[0].task)
        parameters = [member.task.get_decision_parameters() for member in self.members]
        if "thresholds" in parameters[0]:
            rows = zip(parameters, self.class_orders, strict=True)
            thresholds = [np.take(values["thresholds"], order) for values, order in rows]
            task.load_state_dict({"thresholds": np.mean(thresholds, axis=0).tolist()})
        if task.operating_point and task.threshold is not None:
            threshold = fmean(values["threshold"] for values in parameters)
            task.operating_point = replace(
                task.operating_point, threshold=threshold, false_positive_rate=None
            )
            warnings.warn(
                f"the ensemble uses the mean of its members' thresholds, {threshold:.4g}; "
                "its recall has not been validated",
                stacklevel=4,
            )
        return task

    def embed(self, images: Inputs) -> np.ndarray:
        """Return the members' features side by side, with shape (images, total features)."""
        inputs = list(expand_inputs(images))  # `images` may be an iterator
        return np.hstack([member.embed(inputs) for member in self.members])

    def _iterate_outputs(
        self, images: Inputs, flip: bool, reject_ood: bool
    ) -> Iterator[tuple[list[PreprocessedImage], BatchOutputs]]:
        preprocesses: list[Preprocess] = []  # the distinct ones, so that members share their decoded images
        for member in self.members:
            if member.model.preprocess not in preprocesses:
                preprocesses.append(member.model.preprocess)
        versions = map_in_threads(
            lambda image: [preprocess_image(preprocess, image) for preprocess in preprocesses],
            expand_inputs(images),
            "Predicting",
        )
        for rows in batched(versions, self.batch_size, strict=False):
            batches = [stack_images(column) for column in zip(*rows, strict=True)]
            probabilities = []
            ood_scores = []
            for member, class_order in zip(self.members, self.class_orders, strict=True):
                batch = batches[preprocesses.index(member.model.preprocess)].to(member.model.device)
                outputs = member.compute_outputs(batch, flip, reject_ood)
                probabilities.append(outputs.probabilities.cpu()[:, class_order])
                if outputs.ood_scores is not None:
                    ood_scores.append(outputs.ood_scores.cpu())
            samples = [next((sample for sample in row if sample.error), row[0]) for row in rows]
            mean_scores = torch.stack(ood_scores).mean(dim=0) if ood_scores else None
            yield samples, BatchOutputs(torch.stack(probabilities).mean(dim=0), mean_scores)


def _find_class_order(member: Predictor, classes: list[str]) -> list[int]:
    indices = {name: index for index, name in enumerate(member.classes)}
    return [indices[name] for name in classes]


def _require_compatible(first: Predictor, other: Predictor) -> None:
    prefix = f"{first.name} and {other.name} cannot form an ensemble"
    require(first.task.multi_label == other.task.multi_label, f"{prefix}: only one of them is multi-label")
    unshared_classes = sorted(set(first.classes) ^ set(other.classes))
    require(
        not unshared_classes, f"{prefix}: only one of them has the classes {format_list(unshared_classes)}"
    )
    first_target = _describe_target(first.task)
    other_target = _describe_target(other.task)
    require(first_target == other_target, f"{prefix}: one has {first_target}, and the other {other_target}")


def _describe_target(task: Task) -> str:
    if not task.operating_point or task.threshold is None:
        return "no target_recall"
    return f"target_recall {task.operating_point.target_recall} for {task.operating_point.positive_class}"
