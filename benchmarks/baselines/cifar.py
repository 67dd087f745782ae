"""The baselines that train a ViT on CIFAR-10 from scratch."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import FastCollateMixup, Mixup, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.models import VisionTransformer
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.baselines.loops import (
    DEVICE,
    WORKER_COUNT,
    Batch,
    autocast_bf16,
    compute_accuracy,
    measure_throughput,
    repeat_epochs,
)
from benchmarks.environment import HAS_CUDA

MEAN = (0.4914, 0.4822, 0.4465)
STD = (0.2470, 0.2435, 0.2616)
BATCH_SIZE = 128
CLASS_COUNT = 10


class InMemoryDataset(Dataset):
    """One split of an .npz file. Like torchvision's CIFAR10, it holds decoded images in memory."""

    def __init__(self, arrays_path: Path, split: str, transform: Callable | None = None) -> None:
        with np.load(arrays_path) as arrays:
            self.images = arrays[f"{split}_images"]
            self.labels = arrays[f"{split}_labels"]
        self.transform = transform or transforms.ToTensor()  # timm's `create_loader` replaces it

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def build_reference_vit(dropout: float) -> VisionTransformer:
    """Return timm's equivalent of the network in configs/vit_cifar.yaml."""
    net = VisionTransformer(
        img_size=32,
        patch_size=4,
        num_classes=CLASS_COUNT,
        embed_dim=256,
        depth=6,
        num_heads=8,
        pos_drop_rate=dropout,
        proj_drop_rate=dropout,
        attn_drop_rate=dropout,
    )
    return net.to(DEVICE)


def build_timm_loader(arrays_path: Path, split: str, collate_fn: Callable | None = None) -> DataLoader:
    return create_loader(
        InMemoryDataset(arrays_path, split),
        input_size=(3, 32, 32),
        batch_size=BATCH_SIZE,
        is_training=split == "train",
        use_prefetcher=HAS_CUDA,
        scale=(0.75, 1.0),
        color_jitter=None,
        crop_pct=1.0,
        mean=MEAN,
        std=STD,
        num_workers=max(1, WORKER_COUNT),
        device=DEVICE,
        collate_fn=collate_fn,
    )


def run_plain_loop(arguments: Namespace) -> dict[str, float]:
    """Time a tutorial's loop: the reference ViT with explicit softmax attention, and per-image transforms."""
    timm.layers.set_fused_attn(False)
    net = build_reference_vit(dropout=0.1)
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )
    dataset = InMemoryDataset(arguments.arrays, "train", transform)
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=WORKER_COUNT, pin_memory=HAS_CUDA)
    optimizer = torch.optim.AdamW(net.parameters(), lr=5e-4, weight_decay=0.05)

    def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(net(images), labels)

    return measure_throughput(compute_loss, optimizer, loader, arguments.steps, use_bf16=HAS_CUDA)


def run_timm_stack(arguments: Namespace) -> dict[str, float]:
    """Time timm's ViT, loader, MixUp and fused AdamW. On a GPU it uses CUDA graphs, as lit_vision does."""
    net = build_reference_vit(arguments.dropout)
    mixup_class = FastCollateMixup if HAS_CUDA else Mixup  # the first is a collate function
    mixup = mixup_class(mixup_alpha=0.2, cutmix_alpha=1.0, label_smoothing=0.0, num_classes=CLASS_COUNT)
    loader = build_timm_loader(arguments.arrays, "train", collate_fn=mixup if HAS_CUDA else None)
    model = torch.compile(net, mode="reduce-overhead") if HAS_CUDA else net
    return measure_timm_throughput(net, model, mixup, loader, arguments.steps)


def measure_timm_throughput(
    net: nn.Module, model: Callable, mixup: Callable, loader: Iterable[Batch], step_count: int
) -> dict[str, float]:
    """Train `net` through `model`, which may be its compiled form. On a GPU, the loader applies `mixup`."""
    optimizer = create_optimizer_v2(net, "adamw", lr=5e-4, weight_decay=0.05, fused=True)
    criterion = SoftTargetCrossEntropy()

    def compute_loss(images: Tensor, targets: Tensor) -> Tensor:
        if not HAS_CUDA:
            images, targets = mixup(images, targets)
        return criterion(model(images), targets)

    return measure_throughput(compute_loss, optimizer, loader, step_count)


def run_timm_to_accuracy(arguments: Namespace) -> dict[str, float]:
    """Train timm's best small configuration, a narrow ViT with its Muon, for `arguments.seconds`."""
    torch.manual_seed(0)
    net = VisionTransformer(
        img_size=32, patch_size=4, num_classes=CLASS_COUNT, embed_dim=96, depth=4, num_heads=3, mlp_ratio=2
    ).to(DEVICE)
    optimizer = create_optimizer_v2(net, "muon", lr=5e-3, weight_decay=0.05)
    # The schedule follows the elapsed time, in thousandths of the budget.
    scheduler = CosineLRScheduler(optimizer, t_initial=1000, warmup_t=50, lr_min=1e-5)
    start_time = time.perf_counter()
    for images, labels in repeat_epochs(build_timm_loader(arguments.arrays, "train")):
        progress = (time.perf_counter() - start_time) / arguments.seconds
        if progress >= 1:
            break
        scheduler.step(1000 * progress)
        optimizer.zero_grad()
        with autocast_bf16():
            loss = F.cross_entropy(net(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    return {
        split: compute_accuracy(net, build_timm_loader(arguments.arrays, split)) for split in ("val", "test")
    }
