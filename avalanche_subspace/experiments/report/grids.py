"""Ranking a method's grid on validation data, and saying how far that can be trusted."""

from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean
from typing import Any

from avalanche_subspace.experiments.config.plan import parts_of, point_in, point_label
from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.records import Point
from avalanche_subspace.experiments.report import tables
from avalanche_subspace.experiments.report.results import Draw, Variant, load_variants, without_order


@dataclass
class Grid:
    """A method's points on the same ``data``. ``states`` says why runs of a point have no result."""

    method: str
    data: Point
    figure: str
    points: dict[str, Variant] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return Variant(self.method, self.data).label

    @property
    def is_complete(self) -> bool:
        return set(self.states.values()) <= {"diverged"}

    @property
    def winner(self) -> Variant | None:
        return next(iter(self.ranked()), None)

    def shared(self) -> set[Draw]:
        """The draws that the points are compared on. If they have none in common, those of the fullest."""
        draws = [set(point.results) for point in self._sound()]
        return (set.intersection(*draws) or max(draws, key=len)) if draws else set()

    def scores(self, point: Variant, figure: str) -> list[float]:
        shared = self.shared()
        return [value for draw, value in point.by_draw("validation", figure).items() if draw in shared]

    def ranked(self) -> list[Variant]:
        """From best to worst, without any that has diverged on some draw."""
        shared = self.shared()
        return sorted(
            (point for point in self._sound() if shared <= point.results.keys()),
            key=lambda point: (
                -fmean(self.scores(point, self.figure) or self.scores(point, "average_accuracy"))
            ),
        )

    def edges(self) -> list[str]:
        """Where the winner has the smallest or the largest value that was tried."""
        found = []
        for key, value in parts_of(self.winner.values)[0].items() if self.winner else ():
            tried: set[Any] = {v for point in self.points.values() if _is_number(v := point.values.get(key))}
            if _is_number(value) and value != 0 and len(tried) > 1 and value in (min(tried), max(tried)):
                found.append(f"the {'smallest' if value == min(tried) else 'largest'} {key}")
        return found

    def _sound(self) -> list[Variant]:
        return [p for name, p in self.points.items() if p.results and self.states.get(name) != "diverged"]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def grids_in(output: OutputFolder) -> list[Grid]:
    """Those that have a validation split."""
    grids: dict[tuple[str, str], Grid] = {}
    figure = output.about().get("rank_by", "average_accuracy")

    def grid_of(point: Variant) -> Grid:
        data = parts_of(point.values)[2]
        grid = grids.setdefault((point.method, point_label(data)), Grid(point.method, data, figure))
        grid.points.setdefault(point.point, point)
        return grid

    for point in load_variants(output):
        if parts_of(point.values)[0] and point.by_draw("validation"):
            grid_of(point)
    for folder in output.runs():
        method, *middle, _ = output.place_of(folder).parts
        point = Variant(method, without_order(point_in("".join(middle))))
        if folder.is_finished() or not (
            parts_of(point.values)[0] and (read_yaml(folder.config) or {}).get("validation")
        ):
            continue
        if (states := grid_of(point).states).get(point.point) != "diverged":
            states[point.point] = (
                "diverged" if folder.has_diverged() else "failed" if folder.error() else "not finished"
            )
    return list(grids.values())


def sections(grids: list[Grid], figures: dict[str, str]) -> list[str]:
    if not grids:
        return []
    rows = [["Method", "Trials", "Diverged", "Chosen", "On the edge of the grid"]]
    for grid in grids:
        chosen = (point_label(parts_of(grid.winner.values)[0]) if grid.winner else "none") + " (so far)" * (
            not grid.is_complete
        )
        diverged = list(grid.states.values()).count("diverged")
        rows.append(
            [grid.label, str(len(grid.points)), str(diverged), chosen, ", ".join(grid.edges()) or "no"]
        )
    parts = [
        "## Grids",
        tables.markdown(rows),
        f"Points are ranked by `{grids[0].figure}` on validation data, on the runs that they share. The main "
        "table has the test figures of the winners only."
        + " Where one lies on an edge, a wider grid may do better."
        * any(grid.edges() for grid in grids),
    ]
    for grid in grids:
        rows, ranked = [["Setting", "Runs", *figures.values()]], grid.ranked()
        for point in ranked:
            scores = [grid.scores(point, key) for key in figures]
            rows.append([point.point, str(len(scores[0])), *map(tables.spread, scores)])
        others = (name for name, point in grid.points.items() if point not in ranked)
        rows += [[name, grid.states.get(name, "on other runs"), *["–"] * len(figures)] for name in others]
        parts += [
            f"## Grid of {tables.escape_markdown(grid.label)}, on validation data",
            tables.markdown(rows),
        ]
    return parts
