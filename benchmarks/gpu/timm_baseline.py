"""Times timm's model, loader, MixUp and fused AdamW, with the augmentation that `throughput` gives `fit`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from timm.data import FastCollateMixup, Mixup, create_dataset, create_loader
from timm.data.transforms import MaybeToTensor, ToNumpy
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

from benchmarks.baselines.cifar import (
    CLASS_COUNT,
    InMemoryDataset,
    build_reference_vit,
    measure_timm_throughput,
)
from benchmarks.baselines.loops import DEVICE
from benchmarks.environment import HAS_CUDA

BICUBIC = transforms.InterpolationMode.BICUBIC


def measure_cifar(arguments: argparse.Namespace) -> dict[str, float]:
    net = build_reference_vit(dropout=0.0)
    if HAS_CUDA:
        net.compile(mode="reduce-overhead")
    dataset = InMemoryDataset(arguments.source, "train")
    return measure_stack(net, dataset, transforms.RandomCrop(32, padding=4), 32, 1.0, arguments)


def measure_jpeg(arguments: argparse.Namespace) -> dict[str, float]:
    net = timm.create_model(
        "vit_small_patch16_224", num_classes=CLASS_COUNT, global_pool="avg", class_token=False
    )
    crop = transforms.RandomResizedCrop(224, scale=(0.05, 1.0), interpolation=BICUBIC)
    return measure_stack(net.to(DEVICE), create_dataset("", arguments.source), crop, 224, 0.0, arguments)


def measure_stack(
    net: nn.Module,
    dataset: Dataset,
    crop: Callable,
    image_size: int,
    cutmix_alpha: float,
    arguments: argparse.Namespace,
) -> dict[str, float]:
    """Train with `crop`, a flip, TrivialAugment, MixUp and, if `cutmix_alpha` is not 0, CutMix."""
    mixup_class = FastCollateMixup if HAS_CUDA else Mixup  # the first is a collate function
    mixup = mixup_class(0.2, cutmix_alpha, label_smoothing=0.0, num_classes=CLASS_COUNT)
    loader = create_loader(
        dataset,
        input_size=(3, image_size, image_size),
        batch_size=arguments.batch_size,
        is_training=True,
        use_prefetcher=HAS_CUDA,
        num_workers=arguments.workers,
        pin_memory=HAS_CUDA,
        device=DEVICE,
        collate_fn=mixup if HAS_CUDA else None,
    )
    # `create_loader` has set timm's own transform, which has no padded crop and no TrivialAugment.
    augmentations = [crop, transforms.RandomHorizontalFlip(), transforms.TrivialAugmentWide()]
    transform = transforms.Compose([*augmentations, ToNumpy() if HAS_CUDA else MaybeToTensor()])
    dataset.transform = transform  # type: ignore[attr-defined]
    return measure_timm_throughput(net, net, mixup, loader, arguments.steps)


def main() -> None:
    workloads = {"cifar": measure_cifar, "jpeg": measure_jpeg}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("source", type=Path, help="an .npz file for cifar, or a directory for jpeg")
    parser.add_argument("--steps", type=int, required=True, help="the number of timed optimizer steps")
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True, help="the number of loader processes")
    arguments = parser.parse_args()
    torch.multiprocessing.set_start_method("fork")  # as lit_vision does
    print(json.dumps(workloads[arguments.workload](arguments)))


if __name__ == "__main__":
    main()
