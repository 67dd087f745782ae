"""The DataModule: source -> decode -> resize -> uint8 batch -> device -> augment -> mix."""

import math
import os
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from lightning import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision.transforms.v2.functional import normalize

from lit_vision.data.augment import Augment, Mix
from lit_vision.data.dataset import BatchDataset, MemmapBatchDataset, build_dataset
from lit_vision.data.device_dataset import DeviceBatchDataset, limit_batches_per_chunk
from lit_vision.data.factory import read_sample_list
from lit_vision.data.index import DatasetIndex, ReaderOptions
from lit_vision.data.input_spec import HasInputSpec, ModelInputSpec
from lit_vision.data.loader import build_loader
from lit_vision.data.preprocess import DEFAULT_SIZE, Channels, Preprocess, Resize
from lit_vision.data.sampler import EvalSampler, SubsetSelector, TrainSampler
from lit_vision.data.seeding import BatchSeeding, SamplerState
from lit_vision.data.splits.assignment import (
    DEFAULT_HOLDOUT_FRACTION,
    Splits,
    assign_splits,
    restore_splits,
    select_unseen_samples,
)
from lit_vision.data.splits.folds import build_fold_splits
from lit_vision.data.splits.lineage import DataLineage
from lit_vision.data.transforms import BatchTransform, SampleTransforms
from lit_vision.support.errors import require, require_multiple, require_range
from lit_vision.support.plugins import reject_unused_arguments
from lit_vision.support.settings import Arguments, ImportPath, RuntimeOnly
from lit_vision.support.slurm import count_cores_per_rank
from lit_vision.support.trainer_state import attach_callbacks, count_epochs, get_callbacks

if TYPE_CHECKING:
    DataSource = str | os.PathLike[str] | Dataset | dict[str, Dataset]
else:  # a config can hold only a string
    DataSource = str

Batch = tuple[Tensor, Tensor]  # images in [0, 255], and targets


class ImageData(LightningDataModule):
    """Labeled images: split, batched and augmented."""

    def __init__(
        self,
        source: RuntimeOnly[DataSource] = "cifar10",
        batch_size: int = 128,
        num_workers: RuntimeOnly[int | None] = None,
        image_size: int | tuple[int, int] | None = None,
        resize: Resize | None = None,
        crop_fraction: float | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        augment: Augment = Augment(),
        mix: Mix = Mix(),
        transform: ImportPath = None,
        transform_args: Arguments = None,
        balance: bool = False,
        reader: ImportPath = None,
        reader_args: Arguments = None,
        label_column: str | None = None,
        group_column: str | None = None,
        val_fraction: float = DEFAULT_HOLDOUT_FRACTION,
        test_fraction: float = DEFAULT_HOLDOUT_FRACTION,
        split_seed: int = 0,
        skip_unreadable: RuntimeOnly[bool] = False,
        layout: RuntimeOnly[Literal["auto", "plain"]] = "auto",
        label_files: RuntimeOnly[list[str] | str | None] = None,
        label_pattern: str | None = None,
        image_column: RuntimeOnly[str | None] = None,
        white_level: int | None = None,
        fold: int | None = None,
        folds: int = 5,
        multi_label: bool = False,
        exclude: RuntimeOnly[list[str] | None] = None,
        split_column: RuntimeOnly[str | None] = None,
        group_by: RuntimeOnly[Literal["auto", "directory", "none"]] = "auto",
        label_separator: RuntimeOnly[str | None] = None,
        train_transforms: list[Callable] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        batches_per_chunk: int = 1,
        eval_batch_multiplier: RuntimeOnly[int | None] = None,
    ) -> None:
        """Index the source. A built-in dataset is downloaded or generated first.

        Args:
            source: cifar10, cifar100, flowers, shapes, a directory or a labels file; in Python, a Dataset.
            batch_size: The batch size, in total over all devices.
            num_workers: Loader processes for each device; null uses the device's cores, up to 8.
            image_size: The input's edge length, or [height, width]; null takes the weights' or the images'.
            resize: How an image gets the input's aspect ratio; null uses the mode of the weights, or crop.
            crop_fraction: The fraction of the image that the center crop keeps.
            mean: The channel means to subtract, on a scale of 0 to 1.
            std: The channel standard deviations to divide by, on a scale of 0 to 1.
            augment: Augmentation of training images.
            mix: MixUp and CutMix.
            transform: A custom last augmentation of a batch's images and targets, such as my_file.add_noise.
            transform_args: Keyword arguments for transform.
            balance: Sample every class equally often in training.
            reader: A custom function from the source path to (image, label) rows, such as my_file.read.
            reader_args: Keyword arguments for reader.
            label_column: The column that holds the labels.
            group_column: The column whose values, such as patient IDs, each stay in one split.
            val_fraction: The fraction held out for validation if the source has none; 0 disables validation.
            test_fraction: The fraction held out for testing if the source has no splits.
            split_seed: The seed of generated splits. It is independent of the run's seed.
            skip_unreadable: Exclude unreadable images instead of stopping.
            layout: plain takes the classes from the subdirectories or a labels file's columns, unchecked.
            label_files: A glob or list of globs for the files of labels and splits, such as 'lists/*1.txt'.
            label_pattern: A regular expression whose one group extracts the label from an image's file name.
            image_column: The column that names or holds the image.
            white_level: The value in 16-bit files that maps to white; null infers it from the data.
            fold: Evaluate this fold, counted from 0, instead of the test split. crossval sets it.
            folds: The number of cross-validation folds.
            multi_label: Allow any number of labels for an image, such as cat|dog, or none.
            exclude: Globs, relative to the source, of files and directories to ignore.
            split_column: The column that holds the split names; none ignores such a column.
            group_by: Keep related images in one split: by detected groups, by directory, or not at all.
            label_separator: The string between a field's labels; null detects it, and none never splits.
            train_transforms: torchvision or albumentations transforms for each image, before resizing.
            worker_init_fn: Passed to each DataLoader.
            batches_per_chunk: Augment up to this many batches of a cached dataset in one call, for a GPU.
            eval_batch_multiplier: Evaluation's factor on batch_size; null is 4 on CUDA up to 64 px, else 1.
        """
        super().__init__()
        require_range(1, batch_size=batch_size, batches_per_chunk=batches_per_chunk)
        require_range(1, eval_batch_multiplier=eval_batch_multiplier)
        require_range(0, num_workers=num_workers)
        require_range(0, 0.5, val_fraction=val_fraction, test_fraction=test_fraction)
        reject_unused_arguments(locals())
        self.batch_size = batch_size
        self.batches_per_chunk = batches_per_chunk
        self.eval_batch_multiplier = eval_batch_multiplier
        self.num_workers = num_workers
        self.worker_init_fn = worker_init_fn
        self.balance = balance
        self.augment = augment
        self.mix = mix
        self.transform = BatchTransform(transform, transform_args) if transform else None
        self.train_transforms = SampleTransforms(train_transforms) if train_transforms else None
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.split_seed = split_seed
        self.fold = fold
        self.folds = folds
        self.seeding_callback = BatchSeeding()

        reader_options = ReaderOptions(
            plain=layout == "plain",
            label_files=label_files,
            label_pattern=label_pattern,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            multi_label=multi_label,
            exclude=tuple(exclude or ()),
            split_column=split_column,
            group_by=group_by,
            label_separator=label_separator,
        )
        samples = read_sample_list(source, reader_options, reader, reader_args)
        # Each sample's location, label and hash. Its `strata` give one class for each sample, to balance by.
        self.index = DatasetIndex(samples, skip_unreadable, multi_label)
        self.classes = self.index.classes

        overrides: dict[str, Any] = {
            "size": image_size,
            "resize": resize,
            "crop_fraction": crop_fraction,
            "mean": mean,
            "std": std,
            "white_level": white_level,
        }
        self._preprocess_overrides = {name: value for name, value in overrides.items() if value is not None}
        self.preprocess = self.resolve_preprocess(None)
        self.input_spec = ModelInputSpec(self.classes, self.preprocess, multi_label)
        self._default_input_spec = self.input_spec  # for a model that has no `get_input_spec`
        self._training_lineage: DataLineage | None = None
        self._max_epochs: int | None = None
        self._loader_augments = False  # whether the training loader has already applied `augment`

    def resolve_preprocess(self, pretrained: Preprocess | None, keep_white_level: bool = False) -> Preprocess:
        """Return the preprocessing of the `pretrained` weights, or the default, with the overrides."""
        largest_size = int(self.index.sizes.max())
        is_small = largest_size <= DEFAULT_SIZE and (self.index.sizes == largest_size).all()
        preprocess = pretrained or Preprocess(size=largest_size if is_small else DEFAULT_SIZE)
        if self.index.white_level and not keep_white_level:
            preprocess = replace(preprocess, white_level=self.index.white_level)
        return preprocess.with_overrides(**self._preprocess_overrides)

    def set_input_spec(self, input_spec: ModelInputSpec) -> None:
        """Produce batches for `input_spec`. In a Trainer, `setup` takes a classifier's own instead."""
        self._default_input_spec = input_spec
        self._apply_input_spec(input_spec)

    def _apply_input_spec(self, input_spec: ModelInputSpec) -> None:
        task_name = "multi-label" if input_spec.multi_label else "single-label"
        require(
            input_spec.multi_label == self.index.multi_label,
            f"the model is {task_name}; add --data.multi_label {str(input_spec.multi_label).lower()}",
        )
        previous_spec = self.input_spec
        self.input_spec = input_spec
        if (input_spec.classes, input_spec.preprocess) != (previous_spec.classes, previous_spec.preprocess):
            vars(self).pop("dataset", None)  # clears the cached property
        if input_spec.lineage not in (previous_spec.lineage, self._training_lineage):
            vars(self).pop("splits", None)
            self._training_lineage = None

    @cached_property
    def splits(self) -> Splits:
        """The sample indices of "train", "val" and "test"."""
        lineage = self.input_spec.lineage
        splits = assign_splits(self.index, self.val_fraction, self.test_fraction, self.split_seed, lineage)
        if self.fold is None:
            return splits
        return build_fold_splits(splits, self.fold, self.folds, self.val_fraction, self.split_seed, lineage)

    @cached_property
    def dataset(self) -> BatchDataset:
        spec = self.input_spec
        crop_scale = self.augment.crop_scale
        return build_dataset(self.index, spec.classes, spec.preprocess, crop_scale, self.train_transforms)

    def get_training_lineage(self) -> DataLineage:
        """Return the lineage that the model has once it trains on these splits."""
        if self._training_lineage is None:
            usage = self.splits.get_sample_usages()
            self._training_lineage = self.input_spec.lineage + DataLineage.from_index(self.index, usage)
        return self._training_lineage

    def restrict_to_unseen(self, split: str, checkpoint_state: dict[str, Any]) -> None:
        """Replace `split` with the samples on which a checkpoint with that DataModule state is evaluated."""
        lineage = self.input_spec.lineage
        self.splits[split] = select_unseen_samples(self.splits, split, lineage, checkpoint_state)
        self.splits.require_usable(split, self.input_spec.classes)

    def setup(self, stage: str) -> None:
        self._apply_model_input_spec(training=stage == "fit")
        if stage == "fit":
            self.splits.require_trainable(self.input_spec.classes)
            if self.train_transforms:  # so that a faulty transform fails before training
                self.dataset.load_image(self.splits["train"][0], seed=0)
            trainer = self._running_trainer
            if not (trainer and trainer.global_step):
                self.seeding_callback.reset()
            if trainer:
                self._max_epochs = trainer.max_epochs
                attach_callbacks(trainer, [self.seeding_callback], replaced_type=BatchSeeding)
        elif stage in ("validate", "test"):
            self.splits.require_usable("val" if stage == "validate" else "test", self.input_spec.classes)

    def _apply_model_input_spec(self, training: bool = False) -> None:
        classifier = self._get_classifier()
        self._apply_input_spec(
            classifier.get_input_spec(training) if classifier else self._default_input_spec
        )

    def get_train_batch_size(self, world_size: int) -> int:
        """Return `batch_size`, or the size of the training set if that is smaller."""
        require_multiple("data.batch_size, the total,", self.batch_size, "the device count", world_size)
        return min(self.batch_size, world_size * math.ceil(len(self.splits["train"]) / world_size))

    def train_dataloader(self) -> DataLoader:
        trainer = self._running_trainer
        rank, world_size = self._get_rank_and_world_size()
        indices = self.splits["train"]
        # Hard example mining is a SubsetSelector.
        selectors = get_callbacks(trainer, SubsetSelector) if trainer else []  # type: ignore[type-abstract]
        batch_size = self.get_train_batch_size(world_size)
        sampler = TrainSampler(
            indices,
            batch_size=batch_size,
            accumulation_steps=trainer.accumulate_grad_batches if trainer else 1,
            seed=self.seeding_callback.seed,
            get_start=self._get_sampler_start,
            rank=rank,
            world_size=world_size,
            balance_labels=self.index.strata[indices] if self.balance else None,
            selector=selectors[0] if selectors else None,
            batches_per_chunk=limit_batches_per_chunk(
                self.batches_per_chunk, batch_size // world_size, self.input_spec.preprocess
            ),
        )
        self._loader_augments = False
        if trainer and isinstance(self.dataset, MemmapBatchDataset):
            self._loader_augments = sampler.batches_per_chunk > 1
            augment = self.augment if self._loader_augments else None
            dataset = DeviceBatchDataset(self.dataset, trainer.strategy.root_device, augment)
            return DataLoader(dataset, batch_size=None, sampler=sampler)
        loader = self._build_loader(sampler)
        if not trainer:  # nothing will call `on_after_batch_transfer`
            loader.collate_fn = partial(self._augment_batch, remaining_epochs=math.inf)
        return loader

    def val_dataloader(self) -> DataLoader:
        return self.build_eval_loader(self.splits["val"])

    def test_dataloader(self) -> DataLoader:
        return self.build_eval_loader(self.splits["test"])

    def predict_dataloader(self) -> DataLoader:
        return self.build_eval_loader(self.splits["test" if len(self.splits["test"]) else "val"])

    def build_eval_loader(self, indices: np.ndarray) -> DataLoader:
        # Small batches of small images leave a GPU waiting for the host, and evaluation needs little memory.
        is_small = self.input_spec.preprocess.pixel_count <= 64**2
        default_multiplier = 4 if self._is_on_cuda() and is_small else 1
        batch_size = self.batch_size * (self.eval_batch_multiplier or default_multiplier)
        rank, world_size = self._get_rank_and_world_size()
        return self._build_loader(EvalSampler(indices, batch_size, rank, world_size))

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Augment a training batch on its device, and normalize any batch for a plain LightningModule."""
        trainer = self._running_trainer
        if trainer and trainer.training:
            remaining_epochs = self._count_remaining_epochs(trainer)
            batch = self._augment_batch(batch, remaining_epochs, is_augmented=self._loader_augments)
        if trainer and not self._get_classifier():
            images, targets = batch
            preprocess = self.input_spec.preprocess
            return normalize(images / 255, list(preprocess.mean), list(preprocess.std)), targets
        return batch

    def _count_remaining_epochs(self, trainer: Trainer) -> int:
        epoch_count = count_epochs(trainer)
        if self._max_epochs and self._max_epochs > 0:  # SWA later appends an epoch that does not train
            epoch_count = min(epoch_count, self._max_epochs)
        return epoch_count - trainer.current_epoch

    def _augment_batch(self, batch: Batch, remaining_epochs: float, is_augmented: bool = False) -> Batch:
        images, targets = batch
        if not is_augmented:
            images = self.augment(images)
        is_mixing = self.mix.is_enabled(remaining_epochs)
        if (is_mixing or self.transform) and targets.ndim == 1:
            targets = F.one_hot(targets, len(self.input_spec.classes)).float()
        if is_mixing:
            images, targets = self.mix(images, targets)
        if self.transform:
            images, targets = self.transform(images, targets)
        return images, targets

    def state_dict(self) -> dict[str, Any]:
        """Return the dataset's fingerprint, the splits and the progress of the sampler."""
        return self.splits.state_dict() | {"position": astuple(self.seeding_callback.sampler_state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the sampler's progress and, if the dataset is unchanged, the checkpoint's splits."""
        self._apply_model_input_spec()
        self.seeding_callback.restore(SamplerState(*state_dict["position"]))
        if state_dict["fingerprint"] == self.index.fingerprint:
            self.splits = restore_splits(self.index, state_dict)
            self._training_lineage = None

    def _get_sampler_start(self) -> tuple[int, int]:
        """Return the epoch for the sampler to draw, and the index of its first remaining batch."""
        trainer = self._running_trainer
        if not trainer:
            return int(torch.randint(2**31, ())), 0
        state = self.seeding_callback.sampler_state
        epoch, batch_index = max((state.epoch, state.batch_index), (trainer.current_epoch, 0))
        return 0 if trainer.overfit_batches else epoch, batch_index  # type: ignore[attr-defined]

    @property
    def _running_trainer(self) -> Trainer | None:
        """The Trainer while it runs. Lightning leaves `self.trainer` set afterwards."""
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def _get_classifier(self) -> HasInputSpec | None:
        """Return the running Trainer's model, unless it is a plain LightningModule."""
        model = self._running_trainer and self._running_trainer.lightning_module
        return model if isinstance(model, HasInputSpec) else None

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        trainer = self._running_trainer
        return (trainer.global_rank, trainer.world_size) if trainer else (0, 1)

    def _is_on_cuda(self) -> bool:
        trainer = self._running_trainer
        return bool(trainer and trainer.strategy.root_device.type == "cuda")

    def _build_loader(self, sampler: Sampler) -> DataLoader:
        num_workers = self.num_workers
        if num_workers is None:
            trainer = self._running_trainer
            core_count = count_cores_per_rank(trainer.num_devices if trainer else 1)
            num_workers = min(8, max(1, core_count - 1))
        return build_loader(self.dataset, sampler, num_workers, self.worker_init_fn, self._is_on_cuda())
