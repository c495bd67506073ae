"""The matplotlib code of each `Plot`, as a function of plain data.

Margins are explicit, because matplotlib's automatic layout would double the drawing time. Bars and boxes
are thick lines in one path: `Axes.barh` and `Axes.bxp` create artists for each, which doubles it too.
"""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, pairwise
from math import ceil, floor, isfinite, nan
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from lwrdg_cli.report.render import measure_width, sanitise_text

_BLACK, _GREY, _LIGHT_GREY = "#1c2430", "#7b8494", "#dfe3e9"
_BLUE, _LIGHT_BLUE, _ORANGE = "#1f66a8", "#8fb8de", "#d1600f"
_LINE_COLORS = (_BLUE, _ORANGE, _BLACK, "#2a9d6f", "#b04f9e", "#3aa6c9", "#b08a00")
_MARKERS = "os^D"  # with the seven colours, 28 distinct styles
_FONT_SIZE = 8
_STYLE: dict[Any, Any] = {
    "font.size": _FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # a name with dollar signs stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 5),
    "axes.titlesize": _FONT_SIZE,
    "axes.titley": 1.0,  # skips the measurement that would position a title, even an empty one
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "lwrdg",
}
_SCATTER_STYLE: dict[str, Any] = {"color": _BLUE, "markersize": 2.6, "markeredgewidth": 0, "alpha": 0.55}

_INCHES_PER_CHARACTER = 0.072
_PANEL_INCHES = 2.1
_PANEL_MARGIN_INCHES = 0.7
_MAX_LABELLED_POINTS = 4
_MAX_MARKED_CURVE_POINTS = 24
_MAX_LABELLED_CATEGORIES = 6
_LEGEND_COLUMN_COUNT = 6
_LEGEND_ROW_COUNT = 12

type Polyline = Sequence[tuple[float, float]]


def render_figure(plot_function: Callable[..., Figure], arguments: dict[str, Any]) -> tuple[str, bytes]:
    """Return the SVG and the PDF of `plot_function(**arguments)`, byte-identical on every run."""
    svg = io.StringIO()
    pdf = io.BytesIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the PDF shows a box, the SVG the character
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = plot_function(**arguments)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        figure.savefig(pdf, format="pdf", metadata=dict.fromkeys(["CreationDate", "Creator", "Producer"]))
    return svg.getvalue(), pdf.getvalue()


def plot_critical_difference(ranks: dict[str, float], cliques: list[list[int]], dataset_count: int) -> Figure:
    """Draw a critical-difference diagram. `ranks` is in ascending order, and `cliques` index into it."""
    left_count = ceil(len(ranks) / 2)
    margin = _estimate_label_inches(ranks) + 0.9
    axis_length = 4.2 if len(ranks) <= 6 else 6.0
    axis_y = 0.5
    first_label_y = axis_y + 0.25 + 0.09 * len(cliques)
    figure, axes = _create_canvas(2 * margin + axis_length, first_label_y + 0.19 * left_count)
    min_rank = floor(min(ranks.values()))
    max_rank = max(min_rank + 1, ceil(max(ranks.values())))

    def to_x(rank: float) -> float:
        return margin + axis_length * (rank - min_rank) / (max_rank - min_rank)

    ticks = range(min_rank, max_rank + 1, ceil((max_rank - min_rank) / 22))
    tick_lines = [[(to_x(tick), axis_y - 0.05), (to_x(tick), axis_y)] for tick in ticks]
    _draw_lines(axes, [[(margin, axis_y), (margin + axis_length, axis_y)], *tick_lines], _BLACK, 0.8)
    axis_label = f"Average rank on {dataset_count} datasets (1 is best)"
    _draw_text(axes, margin + axis_length / 2, 0.14, axis_label, ha="center", color=_GREY)
    for tick in ticks:
        _draw_text(axes, to_x(tick), axis_y - 0.14, str(tick), ha="center")

    leader_lines = []
    for index, (method, rank) in enumerate(ranks.items()):
        is_left = index < left_count
        y = first_label_y + 0.19 * (index if is_left else len(ranks) - 1 - index)
        end_x = margin - 0.1 if is_left else margin + axis_length + 0.1
        leader_lines.append([(to_x(rank), axis_y), (to_x(rank), y), (end_x, y)])
        label = f"{_shorten_label(method)}  ({rank:.3f})"
        _draw_text(axes, end_x + (-0.05 if is_left else 0.05), y, label, ha="right" if is_left else "left")
    _draw_lines(axes, leader_lines, _GREY, 0.6)

    method_xs = [to_x(rank) for rank in ranks.values()]
    solid_lines: list[Polyline] = []
    dotted_lines: list[Polyline] = []  # these pass over methods outside the clique
    for clique_index, clique in enumerate(cliques):
        y = axis_y + 0.13 + 0.09 * clique_index
        for left, right in pairwise(clique):
            lines = solid_lines if right == left + 1 else dotted_lines
            lines.append([(method_xs[left], y), (method_xs[right], y)])
    _draw_lines(axes, dotted_lines, _BLUE, 0.8, linestyle=":", marker="o", markersize=3.2)
    _draw_lines(axes, solid_lines, _BLUE, 2.2, marker="o", markersize=3.2)
    return figure


def plot_pair(first: str, second: str, scores: dict[str, list[float]], sign: int) -> Figure:
    """Scatter two methods' `scores` by dataset. `sign` is 1 if lower is better, and -1 otherwise."""
    figure, (axes,) = _create_panels(1)
    y, x = np.array(list(scores.values())).T
    _draw_diagonal(axes, [*x, *y])
    for mask, color in ((sign * y < sign * x, _BLUE), (y == x, _GREY), (sign * y > sign * x, _ORANGE)):
        axes.plot(x[mask], y[mask], "o", color=color, markersize=3.5, markeredgewidth=0)
    low, high = axes.get_xlim()
    labelled_indices: list[int] = []
    for index in np.argsort(-np.abs(y - x), kind="stable"):
        overlaps = any(abs(y[index] - y[other]) <= (high - low) / 14 for other in labelled_indices)
        if len(labelled_indices) < _MAX_LABELLED_POINTS and not overlaps:
            labelled_indices.append(index)
    for index in labelled_indices:
        label = _shorten_label(list(scores)[index], 16)
        # The label points away from the diagonal, where the other points are, unless it would leave the axes.
        x_fraction = (x[index] - low) / (high - low)
        is_left = x_fraction > 0.75 or (x_fraction > 0.25 and y[index] > x[index])
        text, alignment = (f"{label}  ", "right") if is_left else (f"  {label}", "left")
        _draw_text(axes, x[index], y[index], text, ha=alignment, color=_GREY, fontsize=7)
    axes.set(xlabel=_shorten_label(second), ylabel=_shorten_label(first))
    return figure


def plot_error_against_k(
    dataset: str, metric: str, panels: dict[str, list[dict[str, Any]]], global_score: float | None
) -> Figure:
    """Draw the curves of each panel. A curve has a `name`, `k`, `scores` and a `published` score or None."""
    figure, axes_row = _create_panels(len(panels))
    for axes, (title, curves) in zip(axes_row, panels.items(), strict=True):
        for curve, color in zip(curves, cycle([_BLUE, _ORANGE, _BLACK]), strict=False):
            marker = "o" if len(curve["k"]) <= _MAX_MARKED_CURVE_POINTS else ""
            label = _shorten_label(curve["name"], 28)
            axes.plot(curve["k"], curve["scores"], color=color, lw=1, marker=marker, ms=2.5, label=label)
            if curve["published"] is not None:
                axes.axhline(curve["published"], color=color, lw=0.8, linestyle="--", label="published")
        if global_score is not None:
            axes.axhline(global_score, color=_GREY, lw=1, linestyle=":", label="global model")
        axes.set(xlabel="neighbours, k", ylabel=metric, title=f"{_shorten_label(dataset, 20)}: {title}")
    axes_row[0].legend(frameon=False, fontsize=6.5, loc="upper right")
    return figure


def plot_learning_curves(dataset: str, metric: str, curves: dict[str, list[list[float]]]) -> Figure:
    """Draw each method's `curves[method]`: the numbers of training rows, then the scores."""
    legend_column_count = ceil(len(curves) / _LEGEND_ROW_COUNT)
    figure, (axes,) = _create_panels(1, legend_column_count * (_estimate_label_inches(curves) + 0.5))
    lines = []
    for (row_counts, scores), marker, color in zip(curves.values(), cycle(_MARKERS), cycle(_LINE_COLORS)):
        lines += axes.plot(row_counts, scores, color=color, lw=1, marker=marker, ms=3)
    axes.set(xlabel="training rows", ylabel=metric, title=_shorten_label(dataset))
    _use_log_scale_if_wide(axes, [score for _, scores in curves.values() for score in scores])
    labels = list(map(_shorten_label, curves))
    axes.legend(
        lines, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), ncols=legend_column_count
    )
    return figure


def plot_pareto_front(metric: str, points: dict[str, list[float]], front: list[str]) -> Figure:
    """Scatter each method's `points[method]`, its seconds and its score, and join those in `front`."""
    width = 4.7 + 1.15 * _estimate_label_inches(points)
    height = max(3, 0.15 * len(points) + 0.7)
    figure = Figure((width, height))
    axes = figure.add_axes((0.7 / width, 0.55 / height, 3.6 / width, 1 - 0.7 / height), xscale="log")
    axes.step(*np.array([points[method] for method in front]).T, where="post", color=_GREY, lw=1.5)
    # The labels are in a column on the right, in the order of the scores, so that none can overlap.
    methods = sorted(points, key=lambda method: points[method][1])
    for index, (method, color) in enumerate(zip(methods, cycle(_LINE_COLORS))):
        seconds, score = points[method]
        axes.plot(seconds, score, "o", color=color, ms=5, markerfacecolor=color if method in front else "w")
        axes.annotate(
            _shorten_label(method),
            (seconds, score),
            (1.04, (index + 0.5) / len(points)),
            textcoords="axes fraction",
            va="center",
            color=color,
            weight="bold" if method in front else "normal",
            arrowprops={"arrowstyle": "-", "color": color, "alpha": 0.3, "lw": 0.6, "relpos": (0, 0.5)},
            zorder=1,
        )
    all_seconds, all_scores = zip(*points.values(), strict=True)
    axes.set(
        xlim=(min(all_seconds) / 2, max(all_seconds) * 2),  # wide enough for a tick
        xlabel="CPU seconds to fit and predict (filled: on the Pareto front)",
        ylabel=metric,
    )
    _label_log_axis(axes.xaxis)
    _use_log_scale_if_wide(axes, all_scores)
    return figure


def plot_chosen_k(datasets: list[str], methods: list[str], values: list[list[list[int]]]) -> Figure:
    """Draw stacked bars of the fraction of folds that chose each k. `values` is [dataset][method][fold]."""
    distinct_ks = sorted({k for row in values for fold_ks in row for k in fold_ks})
    legend_height = 0.15 + 0.2 * ceil(len(distinct_ks) / _LEGEND_COLUMN_COUNT)
    layout = _MatrixLayout(datasets, methods, row_height=0.2, bottom_margin=legend_height)
    colors = matplotlib.colormaps["viridis_r"](np.linspace(0.05, 0.9, len(distinct_ks)))
    bar_width = 0.86 * layout.column_width
    for index, (k, color) in enumerate(zip(distinct_ks, colors, strict=True)):
        legend_x = 0.2 + 0.7 * (index % _LEGEND_COLUMN_COUNT)
        legend_y = layout.bottom + 0.2 * (1 + index // _LEGEND_COLUMN_COUNT)
        _draw_text(layout.axes, legend_x + 0.17, legend_y, f"k = {k}")
        bars = [[(legend_x, legend_y), (legend_x + 0.13, legend_y)]]
        for y, row in zip(layout.row_ys, values, strict=True):
            for x, fold_ks in zip(layout.column_xs, row, strict=True):
                if k in fold_ks:
                    start_fraction = sum(other_k < k for other_k in fold_ks) / len(fold_ks)
                    left = x + bar_width * (start_fraction - 0.5)
                    bars.append([(left, y), (left + bar_width * fold_ks.count(k) / len(fold_ks), y)])
        _draw_lines(layout.axes, bars, to_hex(color), 10)
    return layout.figure


def plot_fold_spread(datasets: list[str], methods: list[str], quantiles: list[list[list[float]]]) -> Figure:
    """Draw box plots, scaled by dataset. `quantiles[dataset][method]` is a five-number summary, or empty."""
    row_height = max(0.46, 1.8 / len(datasets))
    layout = _MatrixLayout(datasets, methods, row_height, bottom_margin=0.05)
    whiskers = []
    boxes = []
    medians = []
    for y, row in zip(layout.row_ys, quantiles, strict=True):
        scores = [score for summary in row for score in summary]
        score_limits = (min(scores), max(scores))
        y_limits = (y + row_height / 2 - 0.07, y - row_height / 2 + 0.07)
        for limit_y, score in zip(y_limits, score_limits, strict=True):
            _draw_text(layout.axes, layout.right + 0.06, limit_y, f"{score:.3f}", color=_GREY, fontsize=6.5)
        for x, summary in zip(layout.column_xs, row, strict=True):
            if summary:
                low, lower_quartile, median, upper_quartile, high = np.interp(summary, score_limits, y_limits)
                whiskers.append([(x, low), (x, high)])
                boxes.append([(x, lower_quartile), (x, upper_quartile)])
                medians.append([(x - 0.06, median), (x + 0.06, median)])
    rule_ys = [y + row_height / 2 for y in (layout.row_ys[0] - row_height, *layout.row_ys)]
    _draw_lines(layout.axes, [[(0.1, y), (layout.right + 0.45, y)] for y in rule_ys], _LIGHT_GREY, 0.6)
    _draw_lines(layout.axes, whiskers, _BLUE, 0.8)
    _draw_lines(layout.axes, boxes, _LIGHT_BLUE, 8.6)
    _draw_lines(layout.axes, medians, _BLACK, 1)
    return layout.figure


def plot_target_against_inputs(
    target: str, actual: list[float], inputs: dict[str, list[float]], categories: dict[str, list[str]]
) -> Figure:
    """Scatter the target against each input. A nominal input's values index into its `categories`."""
    figure, axes_row = _create_panels(len(inputs))
    for axes, (name, values) in zip(axes_row, inputs.items(), strict=True):
        x = np.array(values)
        if category_names := categories.get(name):
            x += np.random.default_rng(0).uniform(-0.2, 0.2, len(x))  # jitter separates equal points
            labels = category_names if len(category_names) <= _MAX_LABELLED_CATEGORIES else []
            short_labels = [_shorten_label(label, 34 // len(labels)) for label in labels]
            axes.set_xticks(range(len(labels)), short_labels, fontsize=7)
        axes.plot(x, actual, "o", **_SCATTER_STYLE)
        axes.set(xlabel=_shorten_label(name), ylabel=_shorten_label(target))
    return figure


def plot_predicted_against_actual(
    target: str, actual: list[float], predicted: dict[str, list[float]]
) -> Figure:
    """Scatter each method's predictions against the `actual` values, on a common scale."""
    figure, axes_row = _create_panels(len(predicted))
    all_values = [value for values in (actual, *predicted.values()) for value in values]
    for axes, (method, values) in zip(axes_row, predicted.items(), strict=True):
        _draw_diagonal(axes, all_values)
        axes.plot(actual, values, "o", **_SCATTER_STYLE)
        axes.set(
            xlabel=f"actual {_shorten_label(target, 28)}", ylabel="predicted", title=_shorten_label(method)
        )
    return figure


def plot_validation_curve(method: str, setting: str, values: list[str], errors: list[list[float]]) -> Figure:
    """Draw the mean and range of `errors` [fold][value], which are NaN where a fold did not try a value."""
    figure, (axes,) = _create_panels(1)
    x = np.arange(len(values))
    means = np.nanmean(errors, axis=0)
    axes.vlines(x, np.nanmin(errors, axis=0), np.nanmax(errors, axis=0), color=_LIGHT_GREY, linewidth=4)
    axes.plot(x, means, "o-", color=_BLUE, markersize=4, linewidth=1.3)
    axes.plot(means.argmin(), means.min(), "o", color=_ORANGE, markersize=5)
    axes.set_xticks(x, values)
    axes.set(xlabel=setting, ylabel="validation aRRMSE", title=_shorten_label(method))
    return figure


class _MatrixLayout:
    """A canvas with a labelled row for each dataset and a labelled column for each method, in inches."""

    def __init__(
        self, datasets: list[str], methods: list[str], row_height: float, bottom_margin: float
    ) -> None:
        self.column_width = float(np.clip(6 / len(methods), 0.36, 0.8))
        label_extent = 0.71 * _estimate_label_inches(methods)  # rotated by 45 degrees
        left = _estimate_label_inches(datasets) + 0.25
        top = label_extent + 0.25
        self.right = left + self.column_width * len(methods)
        self.bottom = top + row_height * len(datasets)
        self.column_xs = [left + self.column_width * (index + 0.5) for index in range(len(methods))]
        self.row_ys = [top + row_height * (index + 0.5) for index in range(len(datasets))]
        width = max(self.right + max(label_extent, 0.6), 4.5)
        self.figure, self.axes = _create_canvas(width, self.bottom + bottom_margin)
        for x, method in zip(self.column_xs, methods, strict=True):
            _draw_text(self.axes, x, top - 0.08, _shorten_label(method), rotation=45, rotation_mode="anchor")
        for y, dataset in zip(self.row_ys, datasets, strict=True):
            _draw_text(self.axes, left - 0.08, y, _shorten_label(dataset), ha="right")


def _create_canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Return a figure filled by invisible axes, whose coordinates are inches from the top left corner."""
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def _create_panels(count: int, legend_inches: float = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure with a row of `count` square axes, and room for a legend on their right."""
    step = _PANEL_INCHES + _PANEL_MARGIN_INCHES
    width = count * step + 0.2 + legend_inches
    height = _PANEL_INCHES + 0.8
    figure = Figure((width, height))
    for index in range(count):
        left = (index * step + _PANEL_MARGIN_INCHES) / width
        axes = figure.add_axes((left, 0.55 / height, _PANEL_INCHES / width, _PANEL_INCHES / height))
        for axis, (x, y) in ((axes.xaxis, (0.5, -0.16)), (axes.yaxis, (-0.24, 0.5))):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axis.set_label_coords(x, y)
    return figure, figure.axes


def _use_log_scale_if_wide(axes: Axes, scores: Iterable[float]) -> None:
    """Make the y axis logarithmic if one very poor score would otherwise flatten all others."""
    finite_scores = list(filter(isfinite, scores))
    if finite_scores and 0 < 10 * min(finite_scores) < max(finite_scores):
        axes.set_yscale("log")
        _label_log_axis(axes.yaxis)


def _label_log_axis(axis: Axis) -> None:
    """Label the ticks with plain numbers. The default labels are mathtext, which `_STYLE` disables."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _draw_text(axes: Axes, x: float, y: float, text: str, color: str = _BLACK, **style: Any) -> None:
    axes.text(x, y, text, va="center", color=color, **style)


def _draw_lines(axes: Axes, lines: Iterable[Polyline], color: str, width: float, **style: Any) -> None:
    """Draw all `lines` as a single path, which is faster and gives smaller files."""
    if points := [point for line in lines for point in (*line, (nan, nan))]:
        x, y = np.round(points, 3).T
        axes.plot(x, y, color=color, linewidth=width, solid_capstyle="butt", **style)


def _draw_diagonal(axes: Axes, values: Sequence[float]) -> None:
    """Set equal x and y limits that contain `values`, and draw the line y = x."""
    low, high = min(values), max(values)
    margin = 0.07 * (high - low or abs(high) or 1.0)
    limits = (low - margin, high + margin)
    axes.plot(limits, limits, color=_GREY, linewidth=0.7, zorder=1)
    axes.set(xlim=limits, ylim=limits)


def _shorten_label(name: str, max_length: int = 36) -> str:
    """Elide the middle of a long name, since names tend to differ in their prefix or suffix."""
    name = sanitise_text(name)
    half_length = max_length // 2
    return name if len(name) <= max_length else f"{name[: half_length - 1]}…{name[-half_length:]}"


def _estimate_label_inches(names: Iterable[str]) -> float:
    return _INCHES_PER_CHARACTER * max(measure_width(_shorten_label(name)) for name in names)
