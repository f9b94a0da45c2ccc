"""What ``explain_forgetting`` returns."""

import base64
import html
import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from avalanche_subspace.analysis.attribution.directions import Directions
from avalanche_subspace.analysis.attribution.integration import TOLERANCE
from avalanche_subspace.core.checks import check_counts, check_range

# The table and the figure show this many layers, and sum the others.
_LISTED = 12
# These layers use a weight at many positions, whose changes add up in ways that the factors miss.
_WEIGHT_SHARING = (_ConvNd, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)


@dataclass(frozen=True)
class MeasuredRise:
    """The rise of the old loss and its parts. ``points`` counts those of the integral."""

    total: float
    by_layer: dict[str, float]
    directions: Directions
    points: int


class Attribution:
    """The attribution of forgetting to layers and directions.

    It prints as a short table, and shows itself in a notebook.

    Attributes:
        forecast: the Kullback–Leibler divergence from the earlier model's predictions to the later one's in
            nats, from the curvature alone, without buffers and new rows. It is within a factor of about 2 for
            a small fully connected classifier. For a model with convolutions or sequences it is several times
            too low, and so is None.
    """

    def __init__(self, model: nn.Module, estimate: float, rise: MeasuredRise | None = None) -> None:
        self.estimate = estimate
        self._measured = rise
        self.forecast = (
            None if any(isinstance(module, _WEIGHT_SHARING) for module in model.modules()) else estimate
        )

    @property
    def _rise(self) -> MeasuredRise:
        if self._measured is None:
            raise ValueError(
                "A Curvature gives only the forecast. For the rest, give batches of the old task."
            )
        return self._measured

    @property
    def total(self) -> float:
        """The measured rise of the old loss."""
        return self._rise.total

    @property
    def by_layer(self) -> dict[str, float]:
        """Each module's part of the total, which is negative where its change helps the old task.

        ``"(buffers)"`` and ``"(new rows)"`` are there if those have changed or grown.
        """
        return dict(self._rise.by_layer)

    @property
    def unexplained(self) -> float:
        """The total less the parts. It is within 1 % of the total, unless 129 points were too few."""
        return self.total - sum(self.by_layer.values())

    def in_sharpest(self, k: int) -> float:
        """The part that lies in the k sharpest directions of the weights, in the loss's units."""
        check_counts(0, k=k)
        return float(np.interp(k, self._rise.directions.counts, self._rise.directions.sums))

    def directions_for(self, share: float) -> int | None:
        """The fewest of the sharpest directions that hold this share of the total, or None if none do."""
        check_range(1e-9, 1, share=share)
        counts = self._rise.directions.counts
        sums = self._rise.directions.sums
        wanted = share * self.total
        reached = np.flatnonzero(sums >= wanted)
        if self.total <= 0 or not len(reached):
            return None
        around = slice(reached[0] - 1, reached[0] + 1)
        return int(np.ceil(np.interp(wanted, sums[around], counts[around])))

    def change_in_sharpest(self, k: int) -> dict[str, Tensor]:
        """By parameter, the change along those directions. Subtract it from the later model to undo it.

        Directions of equal sharpness go together.
        """
        check_counts(0, k=k)
        return self._rise.directions.change_in_sharpest(k)

    def to_frame(self) -> pd.DataFrame:
        """A row for each entry of ``by_layer``, with its ``part`` and its ``share`` of the total."""
        parts = pd.Series(self.by_layer, name="part").rename_axis("layer")
        return parts.to_frame().assign(share=parts / self.total if self.total else float("nan"))

    def figure(self) -> Figure:
        """The share by layer, and the cumulative share against the number of directions."""
        shown = self._largest()
        directions = self._rise.directions
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        layers, sharpest = figure.subplots(1, 2)
        layers.barh([name.replace("$", r"\$") or "model" for name in shown.index], 100 * shown["share"])
        layers.invert_yaxis()
        layers.set(xlabel="share of the rise (%)", title="By layer")
        counts = np.unique(np.geomspace(1, max(directions.counts[-1], 2), 300).round())
        sharpest.semilogx(
            counts, 100 * np.interp(counts, directions.counts, directions.sums) / (self.total or np.nan)
        )
        sharpest.set(xlabel="sharpest directions", ylabel="share of the rise (%)", title="By direction")
        sharpest.grid(alpha=0.3)
        figure.suptitle(self._headline())
        return figure

    def __repr__(self) -> str:
        if self._measured is None:
            return (
                "This model has no forecast."
                if self.forecast is None
                else f"The forecast is {self.forecast:.3g} nats."
            )
        table = self._largest().to_string(
            formatters={"part": "{:.4g}".format, "share": "{:.1%}".format}, index_names=False
        )
        return "\n".join([f"{self._headline()}.", table, *self._remarks()])

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(repr(self))}</pre>"
        if self._measured is None:
            return text
        picture = io.BytesIO()
        self.figure().savefig(picture, format="png", dpi=90)
        return f'{text}<img src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'

    def _headline(self) -> str:
        return f"The old loss has {'risen' if self.total >= 0 else 'fallen'} by {abs(self.total):.4g}"

    def _remarks(self) -> list[str]:
        found = {words: self.directions_for(share) for words, share in (("Half", 0.5), ("Nine tenths", 0.9))}
        whole = int(self._rise.directions.counts[-1])
        lines = [
            f"{words} of it: in the sharpest {k:,} of {whole:,} directions."
            for words, k in found.items()
            if k
        ]
        if abs(self.unexplained) > TOLERANCE * abs(self.total):
            lines.append(f"{self.unexplained:.3g} is left unexplained after {self._rise.points} points.")
        return lines

    def _largest(self) -> pd.DataFrame:
        """The rows with the largest parts in the model's order, and one for all the others."""
        frame = self.to_frame()
        is_shown = frame.index.isin(frame["part"].abs().nlargest(_LISTED).index)
        others = frame[~is_shown].sum().to_frame(f"({(~is_shown).sum()} others)").T
        return frame if is_shown.all() else pd.concat([frame[is_shown], others])
