"""The benchmark's rows, as Markdown and as a chart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from statistics import median

HEAD = "| Work | fedferry | Beside | Ratio | Target | Met |\n|---|---|---|---|---|---|"


def shown(values: Sequence[float], unit: str) -> str:
    """The median, with the range if there are several."""

    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    spread = f" ({number(min(values))} to {number(max(values))})" if number(min(values)) != number(max(values)) else ""
    return f"{number(median(values))} {unit}".strip() + spread


@dataclass
class Row:
    """Our figure beside a peer's, a bound, or nothing. `ratio` is above 1 where ours is the better."""

    work: str
    ours: Sequence[float]
    unit: str
    peer: str = ""
    theirs: Sequence[float] = ()
    target: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        ratio = median(self.ours) / median(self.theirs)
        return ratio if self.unit.endswith("/s") else 1 / ratio

    @property
    def is_met(self) -> bool | None:
        """`None` if it has no target."""
        if self.target is not None:
            return bool(self.ratio >= self.target)
        if self.at_most is not None:
            return bool(max(self.ours) <= self.at_most)
        if self.at_least is not None:
            return bool(median(self.ours) >= self.at_least)
        return None

    def __str__(self) -> str:
        goal = ""
        if self.target is not None:
            goal = f"{self.target:.3g}x"
        elif self.at_most is not None:
            goal = f"at most {self.at_most:g}"
        elif self.at_least is not None:
            goal = f"at least {self.at_least:g}"
        beside = [f"{self.peer}: {shown(self.theirs, self.unit)}", f"{self.ratio:.3g}x"] if self.theirs else ["", ""]
        cells = [
            self.work,
            shown(self.ours, self.unit),
            *beside,
            goal,
            {True: "yes", False: "**no**", None: ""}[self.is_met],
        ]
        return f"| {' | '.join(cells)} |"


def chart(rows: Sequence[Row]) -> str:
    """An SVG of the ratios that have a target, on a logarithmic scale."""
    aimed = [(row, row.target) for row in rows if row.target is not None]
    height = 50 + 22 * len(aimed)

    def x(ratio: float) -> float:
        return round(560 + 95 * math.log10(max(ratio, 0.11)), 1)

    parts = [f'<rect width="900" height="{height}" fill="white"/>']
    parts.append(
        '<text x="10" y="16" font-weight="bold">Times better than the peer. A black mark is the target.</text>'
    )
    for tick in (1, 10, 100, 1000):
        parts.append(f'<path d="M{x(tick)} 24V{height - 20}" stroke="#ccc"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 6}" text-anchor="middle">{tick}x</text>')
    for index, (row, target) in enumerate(aimed):
        y, colour = 30 + 22 * index, "#3a7ca5" if row.ratio >= target else "#d9822b"
        parts.append(f'<text x="458" y="{y + 11}" text-anchor="end">{escape(row.work)}, beside {row.peer}</text>')
        parts.append(f'<rect x="465" y="{y}" width="{x(row.ratio) - 465:.1f}" height="14" fill="{colour}"/>')
        parts.append(f'<path d="M{x(target)} {y - 2}v18" stroke="black" stroke-width="2"/>')
        parts.append(f'<text x="{x(max(row.ratio, target)) + 6:.1f}" y="{y + 11}">{row.ratio:.3g}x</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
