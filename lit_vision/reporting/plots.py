"""The report's plots, as data URIs for an `<img>`. They contain no user-supplied text."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

COLORS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#64748b"]
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 10, "axes.edgecolor": "#94a3b8"}
MAX_CONFUSION_SIZE = 200  # cells per axis; with more classes, adjacent ones are merged

Curve = tuple[dict[int, float], str]  # the values by step, and a color


class TradeoffCurve(NamedTuple):
    coordinates: list[list[float]]  # the x values and the y values
    marked_point: tuple[Any, Any]  # the model's own decisions; a coordinate is None if it is undefined
    color: str


def plot_curves(curves: Iterable[Curve], as_percent: bool = False, marked_step: int | None = None) -> str:
    """Return an SVG line plot, with a dotted vertical line at `marked_step`."""
    buffer = io.BytesIO()
    with _draw_svg(buffer, xlabel="optimizer step") as axes:
        for values, color in curves:
            marker = "o" if len(values) < 20 else ""
            axes.plot(list(values), list(values.values()), color=color, marker=marker, markersize=3)
        if marked_step is not None:
            axes.axvline(marked_step, color="#64748b", linestyle=":", linewidth=1)
        if as_percent:
            axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _encode_data_uri("image/svg+xml", buffer)


def plot_tradeoff_curves(curves: Iterable[TradeoffCurve], xlabel: str, ylabel: str) -> str:
    """Return an SVG plot of ROC or precision-recall curves."""
    buffer = io.BytesIO()
    limits = (-0.02, 1.02)
    with _draw_svg(buffer, xlabel=xlabel, ylabel=ylabel, xlim=limits, ylim=limits) as axes:
        for curve in curves:
            axes.plot(*curve.coordinates, color=curve.color)
            if None not in curve.marked_point:
                axes.plot(*curve.marked_point, color=curve.color, marker="o")
    return _encode_data_uri("image/svg+xml", buffer)


@contextmanager
def _draw_svg(buffer: io.BytesIO, **axes_options: Any) -> Iterator[Axes]:
    with rc_context(STYLE):
        figure = Figure(figsize=(4.4, 2.8))
        axes = figure.add_axes((0.15, 0.17, 0.81, 0.8), **axes_options)
        yield axes
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e2e8f0")
        figure.savefig(buffer, format="svg", metadata={"Date": None})


def normalize_confusion(confusion: Counter[tuple[int, int]], class_count: int) -> np.ndarray:
    """Return the row-normalized confusion matrix, with at most MAX_CONFUSION_SIZE rows and columns."""
    size = min(class_count, MAX_CONFUSION_SIZE)
    counts = np.zeros((size, size))
    for (label, prediction), count in confusion.items():
        counts[label * size // class_count, prediction * size // class_count] += count
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def render_confusion_image(confusion: Counter[tuple[int, int]], class_count: int) -> Image.Image:
    intensities = np.sqrt(normalize_confusion(confusion, class_count))
    return Image.fromarray(colormaps["Blues"](intensities, bytes=True))


def plot_confusion(confusion: Counter[tuple[int, int]], class_count: int) -> str:
    buffer = io.BytesIO()
    render_confusion_image(confusion, class_count).save(buffer, "PNG")
    return _encode_data_uri("image/png", buffer)


def _encode_data_uri(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
