"""The table's rows, each with the floor that it must reach."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.support.results import print_table

GO, PANNIER, SOURCE, BASELINE = "Go", "Pannier", "uncompiled", "baseline"
RATE = "a second"


class Sample(NamedTuple):
    """One server's figure in one round."""

    figure: float
    note: str = ""


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    peer: str = GO
    over_peer: float | None = None
    """The floor of Pannier's speed over the peer's."""
    at_least: float | None = None
    at_most: float | None = None

    def cells(self, samples: Mapping[str, Sequence[Sample]]) -> dict[str, str]:
        medians = {name: statistics.median_low(each) for name, each in samples.items()}
        ours = medians[PANNIER].figure
        cells = {"": f"{self.title}, {self.unit}"}
        cells |= {name: _format(median.figure) for name, median in medians.items()}
        floors: dict[str, bool] = {}
        for name, floor in (self.peer, self.over_peer), (BASELINE, None):
            if name in medians and self.at_least is self.at_most is None:
                speedup = self._speedup(ours, medians[name].figure)
                cells[f"over {name}"] = f"{speedup:.2f}x"
                if floor:
                    floors[f"{floor:.2g}x {name}"] = speedup >= floor
        if self.at_least is not None:
            floors[f"at least {self.at_least:g}"] = ours >= self.at_least
        if self.at_most is not None:
            floors[f"at most {self.at_most:g}"] = ours <= self.at_most
        if floors:
            cells["floor"] = ", ".join(floors)
            cells["met"] = "yes" if all(floors.values()) else "NO"
        return cells

    def _speedup(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit.endswith(RATE) else theirs / ours


class Table:
    def __init__(self, baseline: str) -> None:
        self._baseline = baseline
        self._rows: dict[str, list[dict[str, str]]] = defaultdict(list)
        """By peer."""

    def add(self, row: Row, samples: Mapping[str, Sequence[Sample]]) -> None:
        """Also prints each round's figure, so that noise shows."""
        self._rows[row.peer].append(row.cells(samples))
        print(f"\n{row.title}, {row.unit}")
        for name, each in samples.items():
            figures = " ".join(f"{_format(sample.figure):>9}" for sample in each)
            note = statistics.median_low(each).note
            print(f"  {self._named(name):<11}{figures}  {note}".rstrip(), flush=True)

    def print(self) -> None:
        """Prints one table for each peer."""
        title = "Medians. A ratio is Pannier's speed over the other's, so more is better."
        for peer, rows in self._rows.items():
            ratios = f"over {peer}", f"over {BASELINE}"
            wanted = "", peer, BASELINE, SOURCE, PANNIER, *ratios, "floor", "met"
            columns = [column for column in wanted if any(column in row for row in rows)]
            cells = [[self._named(row.get(column, "")) for column in columns] for row in rows]
            print_table(title, list(map(self._named, columns)), cells)

    def draw(self, path: Path) -> None:
        rows = [row for row in reversed(self._rows[GO]) if f"over {GO}" in row]
        ratios = [float(row[f"over {GO}"].removesuffix("x")) for row in rows]
        figure = Figure(figsize=(9, 0.8 + 0.27 * len(rows)), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh([row[""] for row in rows], ratios), fmt="%.2fx", padding=2)
        axes.axvline(1, color="darkgray", linestyle=":")
        axes.set_xlabel("Pannier's speed over the Go sidecar's")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)

    def _named(self, text: str) -> str:
        return text.replace(BASELINE, self._baseline)


def _format(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
