"""From a row's samples to what is said of it: medians, spreads, paired ratios, and the cells that a peer wins."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np


class Spread(NamedTuple):
    low: float
    median: float
    high: float


def quartiles(samples):
    return Spread(*np.percentile(samples, [25, 50, 75]).tolist())


@dataclass
class Cell:
    name: str
    variant: str
    side: str
    samples: list | None = None
    startup_s: float | None = None
    not_run: str | None = None


class Standing:
    """The contenders of one row, each at its best variant."""

    def __init__(self, cells, unit):
        self.more_is_better = unit.endswith("/s")
        self.variants = [Cell(**cell) for cell in cells]
        self.cells = {}
        for cell in self.variants:
            rival = self.cells.setdefault(cell.name, cell)
            if cell.samples and (not rival.samples or self.ratio(cell, rival).median > 1):
                self.cells[cell.name] = cell
        first = next((cell for cell in self.cells.values() if cell.side == "ours"), None)
        self.ours = first if first and first.samples else None
        self.bound = next(iter(self.ran("bound")), None)
        peers = self.ran("peer") if self.ours else []
        self.best_peer = min(peers, key=lambda peer: self.ratio(self.ours, peer).median, default=None)

    def ran(self, side):
        return [cell for cell in self.cells.values() if cell.side == side and cell.samples]

    def ratio(self, cell, other):
        """How many times better `cell` is, round by round."""
        return quartiles(np.divide(cell.samples, other.samples) ** (1 if self.more_is_better else -1))

    def figure(self, cell):
        """Its median ratio to ours in the same round, times our median, which cancels the machine's drift."""
        anchor = (self.ours or cell).samples
        return float(np.median(np.divide(cell.samples, anchor)) * np.median(anchor))


class Loss(NamedTuple):
    table: str
    row: str
    peer: str
    ratio: Spread
    reason: str | None


def standings(table, results):
    """`(row, Standing)` for each row in which contenders have raced."""
    raced = [row for row in table.rows if "cells" in results.get(row.name, ())]
    return [(row, Standing(results[row.name]["cells"], table.unit)) for row in raced]


def losses(table, results):
    for row, standing in standings(table, results):
        for peer in standing.ran("peer") if standing.ours else []:
            ratio = standing.ratio(standing.ours, peer)
            if ratio.median < 1:
                reasons = (
                    reason
                    for (rows, peers), reason in table.reasons.items()
                    if fnmatchcase(row.name, rows) and fnmatchcase(peer.name, peers)
                )
                tie = (
                    "A tie: the difference is within the noise, since the quartiles lie on both sides of 1."
                    if ratio.high >= 1
                    else None
                )
                yield Loss(table.name, row.name, peer.name, ratio, next(reasons, tie))


def commonest(groups):
    """The names in all `groups`, those that occur most often first."""
    return [name for name, _ in Counter(name for group in groups for name in group).most_common()]
