"""Draws the diagrams of docs/models.md. `make docs` runs it."""

from pathlib import Path
from string import ascii_uppercase

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyBboxPatch

from lit_vision.data.readers.shapes import generate_scene

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs"
INK = "#22272e"
BLUE = "#cfe3f7"
ORANGE = "#fbd9b0"
GREEN = "#cdebd0"
GRAY = "#eceef1"
REGION_COLORS = ListedColormap(
    [BLUE, ORANGE, GREEN, "#f6c9cf", "#ddd0f0", "#fbf0b2", "#c4ecec", "#e3d3c3", GRAY]
)
PATCH_SIZE = 4
SWIN_GRID_SIZE = 8
SWIN_WINDOW_SIZE = 4
SWIN_SHIFT = SWIN_WINDOW_SIZE // 2

Point = tuple[float, float]


def draw_box(axes: Axes, center: Point, size: Point, label: str, color: str) -> None:
    corner = (center[0] - size[0] / 2, center[1] - size[1] / 2)
    axes.add_patch(FancyBboxPatch(corner, *size, boxstyle="round,pad=0,rounding_size=0.08", fc=color, ec=INK))
    draw_text(axes, center, label)


def draw_text(axes: Axes, center: Point, text: str) -> None:
    axes.text(*center, text, ha="center", va="center", color=INK, fontsize=11)


def draw_arrow(axes: Axes, *points: Point) -> None:
    """Draw a polyline through `points`, with an arrowhead at the last one."""
    axes.plot(*zip(*points[:-1], strict=True), color=INK, linewidth=1)
    style = {"arrowstyle": "-|>", "color": INK, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", xy=points[-1], xytext=points[-2], arrowprops=style)


def draw_vit_stages(axes: Axes) -> None:
    """Draw the path from the image to the logits, with the shapes of the reference ViT."""
    image = generate_scene("train", 3).pixels
    axes.imshow(image, extent=(0.1, 1.7, 4.2, 5.8), interpolation="nearest")
    offsets = np.linspace(0, 1.6, len(image) // PATCH_SIZE + 1)
    axes.hlines(4.2 + offsets, 0.1, 1.7, color="white", linewidth=0.8)
    axes.vlines(0.1 + offsets, 4.2, 5.8, color="white", linewidth=0.8)
    draw_text(axes, (0.9, 6.05), "64 patches of 4 x 4")
    draw_text(axes, (0.9, 3.95), "(3, 32, 32)")
    stages = [
        ("Linear\npatch\nembedding", "(64, 256)", GREEN),
        ("Prepend the\nclass token,\nadd positions", "(65, 256)", GREEN),
        ("6 transformer\nblocks", "(65, 256)", GRAY),
        ("Class token,\nlayer norm", "(256,)", GREEN),
        ("Linear head", "10 logits", GREEN),
    ]
    for index, (label, shape, color) in enumerate(stages):
        center_x = 2.9 + 2 * index
        draw_arrow(axes, (center_x - 1.2, 5), (center_x - 0.8, 5))
        draw_box(axes, (center_x, 5), (1.6, 1.2), label, color)
        draw_text(axes, (center_x, 5.85), shape)


def draw_transformer_block(axes: Axes) -> None:
    """Draw one block, as an enlargement of the stage above it."""
    draw_box(axes, (6, 1.85), (11.4, 2.7), "", GRAY)
    axes.plot([6.1, 2.5], [4.4, 3.2], [7.7, 11.6], [4.4, 3.2], color=INK, linewidth=0.8, linestyle=":")
    draw_text(axes, (1.1, 2.9), "One block")
    branches = [
        (0.6, "Multi-head\nself-attention", "mixes the tokens", ORANGE),
        (5.75, "MLP", "transforms each token", BLUE),
    ]
    for start_x, label, purpose, color in branches:
        draw_arrow(axes, (start_x, 1.6), (start_x + 0.8, 1.6))
        draw_box(axes, (start_x + 1.45, 1.6), (1.3, 0.8), "Layer norm", "white")
        draw_arrow(axes, (start_x + 2.1, 1.6), (start_x + 2.5, 1.6))
        draw_box(axes, (start_x + 3.4, 1.6), (1.8, 0.8), label, color)
        draw_text(axes, (start_x + 3.4, 0.9), purpose)
        draw_arrow(axes, (start_x + 4.3, 1.6), (start_x + 4.75, 1.6))
        sum_x = start_x + 4.95
        axes.add_patch(Circle((sum_x, 1.6), 0.2, fc="white", ec=INK))
        draw_text(axes, (sum_x, 1.6), "+")
        draw_arrow(axes, (start_x + 0.35, 1.6), (start_x + 0.35, 2.35), (sum_x, 2.35), (sum_x, 1.8))
        draw_text(axes, (start_x + 2.65, 2.55), "residual connection")
    draw_arrow(axes, (10.9, 1.6), (11.45, 1.6))


def draw_vit() -> Figure:
    figure = Figure(figsize=(11, 5.6))
    axes = figure.add_axes((0, 0, 1, 1))
    draw_vit_stages(axes)
    draw_transformer_block(axes)
    axes.set(xlim=(-0.15, 11.85), ylim=(0.3, 6.4), aspect="equal")
    axes.set_axis_off()
    return figure


def draw_windows(
    axes: Axes, regions: np.ndarray, borders: list[int], labels: str, title: str, caption: str
) -> None:
    """Draw a grid of tokens, colored and labeled by region, with a thick line at each of `borders`."""
    axes.pcolormesh(regions, cmap=REGION_COLORS, vmin=0, vmax=REGION_COLORS.N, edgecolors="white")
    for region in np.unique(regions):
        rows, columns = np.nonzero(regions == region)
        axes.text(columns.mean() + 0.5, rows.mean() + 0.5, labels[region], ha="center", va="center", size=15)
    axes.hlines(borders, 0, SWIN_GRID_SIZE, color=INK, linewidth=2.5, clip_on=False)
    axes.vlines(borders, 0, SWIN_GRID_SIZE, color=INK, linewidth=2.5, clip_on=False)
    axes.set(xticks=[], yticks=[], ylim=(SWIN_GRID_SIZE, 0), aspect="equal", title=title)
    axes.set_xlabel(caption, size=11, labelpad=8)


def compute_regions(borders: list[int]) -> np.ndarray:
    """Return each token's window index, for windows that are delimited by `borders` along both axes."""
    window_indices = np.digitize(np.arange(SWIN_GRID_SIZE), borders[1:])
    return window_indices[:, None] * (len(borders) - 1) + window_indices


def draw_swin() -> Figure:
    figure = Figure(figsize=(11.5, 4.4), layout="constrained")
    regular_axes, shifted_axes, rolled_axes = figure.subplots(1, 3, gridspec_kw={"wspace": 0.1})
    regular_borders = list(range(0, SWIN_GRID_SIZE + 1, SWIN_WINDOW_SIZE))
    shifted_borders = [0, *range(SWIN_SHIFT, SWIN_GRID_SIZE, SWIN_WINDOW_SIZE), SWIN_GRID_SIZE]
    shifted_regions = compute_regions(shifted_borders)
    draw_windows(
        regular_axes,
        compute_regions(regular_borders),
        regular_borders,
        "1234",
        "Block 1: regular windows",
        "Each token attends only to\nthe tokens in its window.",
    )
    draw_windows(
        shifted_axes,
        shifted_regions,
        shifted_borders,
        ascii_uppercase,
        "Block 2: shifted windows",
        "Window E contains tokens from\nall four windows of block 1.",
    )
    draw_windows(
        rolled_axes,
        np.roll(shifted_regions, (-SWIN_SHIFT, -SWIN_SHIFT), axis=(0, 1)),
        regular_borders,
        ascii_uppercase,
        "Block 2, as it is computed",
        "A cyclic shift restores four equal windows.\nA mask keeps their regions apart.",
    )
    return figure


if __name__ == "__main__":
    draw_vit().savefig(OUTPUT_DIRECTORY / "vit.png", dpi=110)
    draw_swin().savefig(OUTPUT_DIRECTORY / "swin.png", dpi=110)
