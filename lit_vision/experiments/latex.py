"""Publication formats for sweep results: a LaTeX table and a PDF of training curves."""

import re
import statistics
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lit_vision.reporting.plots import COLORS
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.outputs import OutputWriter

LOSS_TITLES = {"val/loss": "validation loss", "train/loss": "training loss"}
LINE_STYLES = ("-", "--", ":")
MIN_POINTS_WITHOUT_MARKERS = 20
# Special characters that a leading backslash does not escape.
LATEX_TEXT_COMMANDS = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def write_latex(table: Sequence[dict[str, object]], path: Path, writer: OutputWriter) -> None:
    """Write `table` as a booktabs tabular, with the keys of its first row as the header."""
    column_alignments = "r" * len(table[0])
    lines = [
        r"% A lit_vision sweep. Requires \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{column_alignments}}}",
        r"\toprule",
        _format_row(table[0].keys()),
        r"\midrule",
        *(_format_row(row.values()) for row in table),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    writer.write_text(path, "\n".join(lines) + "\n")


def _format_row(cells: Iterable[object]) -> str:
    return " & ".join(map(_format_cell, cells)) + r" \\"


def _format_cell(cell: object) -> str:
    """Escape LaTeX special characters, and typeset minus and plus-minus signs in math mode."""
    text = " ".join(str(cell).split())
    text = re.sub(r"[\\^~<>|&%$#_{}]", lambda match: LATEX_TEXT_COMMANDS.get(match[0], f"\\{match[0]}"), text)
    text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)
    return text.replace(" +/- ", r" $\pm$ ")


def write_curves(runs_by_label: dict[str, list[FinishedRun]], path: Path, writer: OutputWriter) -> None:
    """Write a PDF with the validation metric and the losses of each grid point, averaged over seeds."""
    figure = Figure(figsize=(10, 3 + 0.22 * len(runs_by_label)), layout="constrained")
    first_run = next(iter(runs_by_label.values()))[0]
    titles = {f"val/{first_run.primary_metric}": f"validation {first_run.metric_title}"} | LOSS_TITLES
    for axes, (metric, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        lines = [
            _plot_mean_curve(axes, [run.get_curve(metric) for run in runs], style_index)
            for style_index, runs in enumerate(runs_by_label.values())
        ]
        axes.set(xlabel="optimizer step", ylabel=title)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(lines, list(runs_by_label), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with (
        writer.open_file(path) as file,
        rc_context({"pdf.fonttype": 42}),  # Publishers reject the default Type 3 fonts.
        warnings.catch_warnings(action="ignore"),  # Labels may contain glyphs that the font lacks.
    ):
        figure.savefig(file, format="pdf", metadata={"Creator": "A lit_vision sweep", "CreationDate": None})


def _plot_mean_curve(axes: Axes, curves: list[dict[int, float]], style_index: int) -> Line2D:
    """Plot the mean of `curves` at their common steps, in a band of one sample standard deviation."""
    steps = sorted(set.intersection(*map(set, curves)))
    values_by_step = [[curve[step] for curve in curves] for step in steps]
    mean = np.array([statistics.fmean(values) for values in values_by_step])
    std = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in values_by_step])
    color = COLORS[style_index % len(COLORS)]
    line_style = LINE_STYLES[style_index // len(COLORS) % len(LINE_STYLES)]
    marker = "." if len(steps) < MIN_POINTS_WITHOUT_MARKERS else ""
    (line,) = axes.plot(steps, mean, line_style, color=color, marker=marker)
    axes.fill_between(steps, mean - std, mean + std, color=color, alpha=0.2, linewidth=0)
    return line
