"""Matplotlib layout and styles that the report's figures share."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Matplotlib's default cycle has ten colours. Each is used solid and then dash-dotted.
_COLOURS = 10
MAX_LINES = 2 * _COLOURS

# Sizes are in inches. The minimum width fits the longest title.
_MIN_WIDTH = 6.5
_TITLE_AND_LEGEND_HEIGHT = 1
_LEGEND_ROW_HEIGHT = 0.2
# At font size 9, with the line sample and padding of a legend entry counted as characters.
_CHARACTERS_PER_INCH = 12
_LEGEND_HANDLE_CHARACTERS = 7


def line_style(index: int) -> dict[str, str]:
    return {"color": f"C{index % _COLOURS}", "linestyle": "-" if index < _COLOURS else "-."}


def make_panels(
    count: int, columns: int, size: tuple[float, float], xlabel: str, ylabel: str
) -> tuple[Figure, list[Any]]:
    """Create a figure with ``count`` panels that share their axes. ``size`` is that of one panel."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    width = max(size[0] * columns, _MIN_WIDTH)
    height = size[1] * rows + _TITLE_AND_LEGEND_HEIGHT
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    for index, panel in enumerate(panels):
        is_lowest = index + columns >= count
        is_leftmost = index % columns == 0
        panel.set_visible(index < count)
        panel.set(xlabel=xlabel if is_lowest else "", ylabel=ylabel if is_leftmost else "")
        panel.tick_params(labelbottom=is_lowest)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return figure, panels[:count]


def with_legend(figure: Figure) -> Figure:
    """Add one legend for all panels below them, and return the figure."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entry_width = max(map(len, entries)) + _LEGEND_HANDLE_CHARACTERS
    columns = max(int(_CHARACTERS_PER_INCH * figure.get_figwidth()) // entry_width, 1)
    # The figure grows, so that further rows of the legend do not shrink the panels.
    extra_rows = (len(entries) - 1) // columns
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT * extra_rows)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    return figure
