"""The table model. A cell defines one measurement and holds its result for each round."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SKILLQ_COLUMN = "skillq"

TargetFactory = Callable[[Path], AbstractContextManager[Any]]
"""Starts a system in an empty directory. Within a round, cells with the same factory share the system."""
Measure = Callable[[Any, float], float | dict[str, float]]
"""Takes the target and a duration in seconds. Cells with the same factory and measure share one run."""


@dataclass
class Cell:
    target_factory: TargetFactory
    measure: Measure
    key: str = ""
    """Selects the figure, if `measure` returns several."""
    peer: bool = False
    figures: list[float] = field(default_factory=list)
    error: str = ""

    @property
    def figure(self) -> float | None:
        return statistics.median(self.figures) if self.figures and not self.error else None


@dataclass
class Row:
    name: str
    cells: dict[str, Cell]
    """By column."""
    against: tuple[str, ...] = ()
    """The columns whose best figure is compared with skillq's. Empty means all other columns."""
    at_least: float | None = None
    """The target, as the minimum speedup over the best peer."""
    at_most: float | None = None
    """The target, as the maximum ratio to the other column, or the maximum figure if there is no other."""

    @property
    def is_rate(self) -> bool:
        return self.name.endswith("/s")

    @property
    def best_peer(self) -> str | None:
        others = [name for name in self.against or self.cells if name != SKILLQ_COLUMN and name in self.cells]
        if not others or any(self.cells[name].figure is None for name in others):
            return None
        return (max if self.is_rate else min)(others, key=lambda name: self.cells[name].figure or 0)

    @property
    def ratios(self) -> list[float]:
        """The ratio to the best peer in each round."""
        if not self.best_peer or self.cells[SKILLQ_COLUMN].figure is None:
            return []
        pairs = zip(self.cells[SKILLQ_COLUMN].figures, self.cells[self.best_peer].figures, strict=True)
        return [
            figure / peer_figure if self.is_rate or self.at_most else peer_figure / figure
            for figure, peer_figure in pairs
        ]


@dataclass
class Table:
    name: str
    """The marker name in docs/performance.md."""
    layout: Literal["ratios", "columns"]
    rows: list[Row]
    once: bool = False
    """Measure only one round, because the table is slow."""
