"""Two losses along a path, and their figure."""

from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Tradeoff:
    """What ``CurvaturePath.tradeoff`` has measured.

    Attributes:
        positions: the positions on the path.
        old_losses: the old task's loss at each.
        new_losses: the new task's loss at each.
    """

    positions: list[float]
    old_losses: list[float]
    new_losses: list[float]

    def figure(self) -> Figure:
        """The new loss against the old one. The best models are at the lower left."""
        figure = Figure(figsize=(5.5, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(self.old_losses, self.new_losses, "o-")
        for position, old, new in zip(self.positions, self.old_losses, self.new_losses, strict=True):
            axes.annotate(
                f"{position:g}", (old, new), xytext=(5, 4), textcoords="offset points", fontsize="small"
            )
        axes.set(xlabel="old loss", ylabel="new loss", title="Positions on the curvature path")
        axes.margins(0.1)
        return figure
