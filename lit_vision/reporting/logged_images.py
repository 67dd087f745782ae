"""Images for the loggers: training samples, saliency maps, the confusion matrix and the worst errors."""

import base64
import io
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from lit_vision.data.datamodule import ImageData
from lit_vision.inference.saliency import render_overlay
from lit_vision.modules.classifier import Classifier
from lit_vision.reporting.plots import normalize_confusion, render_confusion_image
from lit_vision.reporting.report_data import NO_LABEL, render_saliency_maps
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.training.loggers import log_image

MAX_LABELED_CLASSES = 30  # in a confusion matrix
SALIENCY_SAMPLE_COUNT = 3
TILE_SIZE = 224
TILE_GAP = 4
CAPTION_HEIGHT = 28


class ImageLogger(Callback):
    """Logs the first augmented batch, and saliency maps after epochs 1, 2, 4, 8 and so on."""

    def __init__(self, model: Classifier, data: ImageData) -> None:
        self.model = model
        self.data = data

    def on_train_batch_start(
        self, trainer: Trainer, model: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0 and trainer.current_epoch == 0 and trainer.is_global_zero:
            images = batch[0][:16].clamp(0, 255).byte().cpu().numpy()
            tiles = [
                (render_overlay(image), self._format_target(batch[1][row]))
                for row, image in enumerate(images)
            ]
            log_image(trainer.loggers, "train/augmented", _render_grid(tiles, column_count=4), 0)

    def _format_target(self, target: Tensor) -> str:
        if target.ndim == 0:
            return self.model.classes[int(target)]
        weights, class_indices = target.topk(min(len(target), 4))
        pairs = zip(weights.tolist(), class_indices.tolist(), strict=True)
        return " + ".join(f"{weight:.0%} {self.model.classes[index]}" for weight, index in pairs if weight)

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        if trainer.is_global_zero and (trainer.current_epoch + 1).bit_count() == 1:
            training_modules = [module for module in model.modules() if module.training]
            model.eval()
            with suppress(Exception):  # a network that has no saliency maps must still train
                log_image(trainer.loggers, "val/heat_maps", self._render_saliency_grid(), trainer.global_step)
            for module in training_modules:
                module.training = True

    def _render_saliency_grid(self) -> np.ndarray:
        indices = np.random.default_rng(0).permutation(self.data.splits["val"])[:SALIENCY_SAMPLE_COUNT]
        samples = render_saliency_maps(self.model, self.data, indices)
        tiles = []
        for index, (prediction, images) in zip(indices, samples, strict=True):
            label = f"labeled {self.data.index.get_label(index) or NO_LABEL}"
            for name, image in images.items():
                tiles.append((image, label if name == "image" else f"{name}: {prediction}"))
        return _render_grid(tiles, column_count=len(images))


def log_report_images(loggers: list[Logger], run: FinishedRun) -> None:
    """Log the confusion matrix and the worst errors of the best checkpoint."""
    tag_prefix = f"verdict/{run.split}"  # sorts after val/, so that TensorBoard still opens on the curves
    step = run.summary["best_step"]
    if run.confusion:
        with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
            log_image(loggers, f"{tag_prefix}_confusion", _render_confusion(run.confusion, run.classes), step)
    tiles = []
    for sample in (run.report_data or {}).get("mistakes", []):
        image = Image.open(io.BytesIO(base64.b64decode(sample["pictures"]["image"])))
        tiles.append((image, f"{sample['predicted']} {sample['confidence']:.0%}, labeled {sample['label']}"))
    if tiles:
        log_image(loggers, f"{tag_prefix}_mistakes", _render_grid(tiles, column_count=4), step)


def _render_grid(tiles: Sequence[tuple[Image.Image, str]], column_count: int) -> np.ndarray:
    """Arrange images in a grid, each above its caption."""
    cell_width = TILE_SIZE + TILE_GAP
    cell_height = TILE_SIZE + CAPTION_HEIGHT
    row_count = math.ceil(len(tiles) / column_count)
    grid = Image.new("RGB", (min(column_count, len(tiles)) * cell_width, row_count * cell_height), "white")
    for index, (image, caption) in enumerate(tiles):
        tile = Image.new("RGB", (TILE_SIZE, cell_height), "white")
        tile.paste(ImageOps.contain(image, (TILE_SIZE, TILE_SIZE)))
        font_size = 16 if len(caption) < 28 else 12
        ImageDraw.Draw(tile).text((2, TILE_SIZE + 3), caption, "black", font_size=font_size)
        row, column = divmod(index, column_count)
        grid.paste(tile, (column * cell_width, row * cell_height))
    return np.asarray(grid)


def _render_confusion(counts: Counter[tuple[int, int]], classes: list[str]) -> np.ndarray:
    if len(classes) > MAX_LABELED_CLASSES:
        return np.asarray(render_confusion_image(counts, len(classes)).convert("RGB"))
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    fractions = normalize_confusion(counts, len(classes))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    names = [name[:24] for name in classes]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    font_size = min(14, 130 / len(classes))
    for (true_class, predicted_class), count in counts.items():
        color = "white" if fractions[true_class, predicted_class] > 0.5 else "black"
        axes.text(
            predicted_class, true_class, str(count), ha="center", va="center", color=color, size=font_size
        )
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
