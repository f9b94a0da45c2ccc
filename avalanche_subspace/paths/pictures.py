"""The loss landscape around a path, and its two figures."""

from dataclasses import dataclass

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

_COLORS = {"old": "C0", "new": "C1", "all": "black"}
# The contour levels are logarithmic, so a loss of 0 is raised to this.
_MIN_PLOTTED_LOSS = 1e-6


@dataclass(frozen=True)
class Plane:
    """The loss on a grid in a plane of weight space, with the start at (0, 0) and the end at (1, 0).

    ``losses[i][j]`` is the loss at (``xs[j]``, ``ys[i]``). ``trace`` holds the (x, y) coordinates of the
    path's projection onto the plane.
    """

    xs: list[float]
    ys: list[float]
    losses: list[list[float]]
    trace: list[list[float]]


@dataclass(frozen=True)
class Landscape:
    """Loss and accuracy measured between two models.

    Attributes:
        positions: the values of λ.
        curves: one value for each position, by (``"line"`` or ``"path"``, ``"all"``, ``"old"`` or
            ``"new"``, ``"loss"`` or ``"accuracy"``).
        plane: the loss on a plane through both models, if it was measured.
    """

    positions: list[float]
    curves: dict[tuple[str, str, str], list[float]]
    plane: Plane | None

    def curves_figure(self) -> Figure:
        """Plot the loss and the accuracy along the path and along the straight line."""
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        panels = dict(zip(("loss", "accuracy"), figure.subplots(1, 2), strict=True))
        for (curve, group, measure), values in self.curves.items():
            style = "--" if curve == "line" else "-"
            label = f"{group}, {curve}"
            panels[measure].plot(self.positions, values, style, color=_COLORS[group], label=label)
            panels[measure].set(xlabel="λ, from the earlier model to the later", ylabel=measure)
        entries = panels["loss"].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=6, frameon=False, fontsize="small")
        return figure

    def plane_figure(self) -> Figure:
        """Plot the contours of the loss on the plane, with the line and the projected path."""
        if self.plane is None:
            raise ValueError("No plane was measured")
        figure = Figure(figsize=(6.5, 4), layout="constrained")
        axes = figure.subplots()
        plane = self.plane
        losses = np.ma.masked_invalid(plane.losses).clip(min=_MIN_PLOTTED_LOSS)
        levels = np.geomspace(0.99 * losses.min(), 1.01 * losses.max(), 21)
        contours = axes.contourf(plane.xs, plane.ys, losses, levels, norm=LogNorm())
        figure.colorbar(contours, label="loss on all classes", format="{x:.3g}").minorticks_off()
        axes.plot([0, 1], [0, 0], "o--", color="white", label="line")
        axes.plot(*zip(*plane.trace, strict=True), color="C1", label="path, projected")
        axes.set(xlabel="from the earlier model (0) to the later (1)", ylabel="across, in the same units")
        axes.legend(facecolor="0.7")
        return figure
