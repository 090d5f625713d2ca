"""Charts, as SVG data URLs.

They contain no user text. Names are in HTML legends, where `$` does not start a formula and the
browser supplies the fonts.
"""

import base64
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from soda_jax.report.metadata import Curve
from soda_jax.report.scores import GroupedRecall

# The Okabe-Ito palette, which is safe for color-blind readers.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))
_MAX_LEGEND_LEVELS = 12  # A longer legend would cover the chart.
_RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0cc",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e6e9ef",
    "lines.markersize": 5,
    "legend.frameon": False,
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#4d5767"),
}


class SeriesStyle(NamedTuple):
    color: str
    marker: str
    glyph: str
    """The marker as a character, for HTML legends."""
    line_style: str = "-"

    @property
    def plot_arguments(self) -> dict[str, Any]:
        return {"color": self.color, "marker": self.marker, "linestyle": self.line_style}


_BASELINE_STYLES = (
    SeriesStyle("#a3abb8", "x", "✕", ":"),
    SeriesStyle("#7b8594", "+", "+", ":"),
    SeriesStyle("#9c7b4f", "<", "◀", "-."),
    SeriesStyle("#3d4654", "*", "★", "--"),
    SeriesStyle("#8272a8", ">", "▶", "-."),
    SeriesStyle("#5f8a84", "h", "⬢", "--"),
)


def get_series_styles(run_count: int) -> list[SeriesStyle]:
    """Return one style per run, and then one per baseline."""
    run_styles = (
        SeriesStyle(_COLORS[index % len(_COLORS)], *_MARKERS[index % len(_MARKERS)])
        for index in range(run_count)
    )
    return [*run_styles, *_BASELINE_STYLES]


def _render_as_url(plot: Callable[..., None]) -> Callable[..., str]:
    """Decorate `plot(axes, ...)` so that it draws on new axes and returns their data URL."""

    @functools.wraps(plot)
    def render_chart(*arguments: Any) -> str:
        with style.context(["default", _RC_PARAMS]):
            figure, svg = Figure((5.2, 2.8), layout="constrained"), io.BytesIO()
            plot(figure.subplots(), *arguments)
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render_chart


@_render_as_url
def plot_curves(axes: Axes, curves: Sequence[Curve], selected_epochs: Sequence[int]) -> None:
    styles = get_series_styles(len(curves))
    for curve, series in zip(curves, styles, strict=False):
        stride = len(curve) // 30 + 1
        axes.plot(list(curve), list(curve.values()), markevery=stride, **series.plot_arguments)
    for curve, series, epoch in zip(curves, styles, selected_epochs, strict=False):
        axes.plot(epoch, curve.get(epoch, np.nan), "o", ms=12, mfc="none", color=series.color)
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))


@_render_as_url
def plot_grouped_recall(
    axes: Axes, groups: GroupedRecall, x_label: str, indices: Sequence[int]
) -> None:
    """Plot the recommenders with `indices`."""
    positions, series_count = np.arange(len(groups.labels)), len(indices)
    styles = get_series_styles(len(groups.recalls) - len(_BASELINE_STYLES))
    # Horizontal offsets stop the error bars from overlapping.
    offsets = (np.arange(series_count) - (series_count - 1) / 2) * min(0.06, 0.5 / series_count)
    for index, offset in zip(indices, offsets, strict=True):
        recalls, series = groups.recalls[index], styles[index]
        means, margins = np.array([(recall.mean, recall.margin or 0) for recall in recalls]).T
        errors = np.minimum(margins, [means, 1 - means])
        axes.errorbar(
            positions + offset, means, errors, elinewidth=1, clip_on=False, **series.plot_arguments
        )
    axes.set_xticks(
        positions,
        [
            label.replace("\N{EN DASH}", "\N{EN DASH}\n") if len(label) > 9 else label
            for label in groups.labels
        ],
    )
    axes.set(xlabel=x_label, ylabel="Recall@10", ylim=(0, None))


@_render_as_url
def plot_code_counts(axes: Axes, levels: Sequence[Int[np.ndarray, " code"]]) -> None:
    for index, counts in enumerate(levels):
        ranks, line_style = np.arange(len(counts)) + 1, ("-", "--", "-.", ":")[index % 4]
        color = _COLORS[index % len(_COLORS)]
        axes.plot(ranks, counts, line_style, color=color, label=f"Level {index + 1}")
    axes.set(xlabel="Used codes, by descending item count", ylabel="Items", yscale="log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_ylim(0.9, 2 * max(counts[0] for counts in levels))
    if len(levels) <= _MAX_LEGEND_LEVELS:
        axes.legend(ncols=min(len(levels), 3))
