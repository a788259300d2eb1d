"""Writing history.html, which shows the trends with a chart for each tier. It needs no script."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from nox_tiers.results.history import trends_text
from nox_tiers.results.history.trend_format import Point, TierTrend, Trends
from nox_tiers.results.page.rendering import render
from nox_tiers.units import show_duration
from nox_tiers.usage.savings import watch_lines

# A chart's y is in pixels. Its x is in percent, so that it fits any width.
_HEIGHT, _TOP, _BOTTOM = 200, 16, 174
_LINE_HEIGHT = 12
_MOST_DOTS = 400


class _Level(NamedTuple):
    """A horizontal line with a label: an axis, or a budget for as long as it applied."""

    kind: str
    label: str
    y: float
    left: float = 0
    right: float = 100


class _Dot(NamedTuple):
    """One run."""

    point: Point
    x: float
    y: float
    is_over: bool  # It took longer than its budget.
    is_jump: bool


class _Chart(NamedTuple):
    trend: TierTrend
    levels: list[_Level]
    dots: list[_Dot]


def history_html(trends: Trends) -> str:
    return render(
        "history.html",
        trends=trends,
        words=trends_text,
        charts=list(map(_chart, trends.tiers)),
        selection=list(watch_lines(trends.selection)) if trends.selection else [],
        height=_HEIGHT,
        top=_TOP,
        bottom=_BOTTOM,
    )


def _chart(trend: TierTrend) -> _Chart:
    points = trend.points[-_MOST_DOTS:]
    most = max(max(point.seconds, point.budget_seconds or 0) for point in points) or 1
    last = len(points) - 1

    def x_of(index: float) -> float:
        return round(2 + 96 * (index / last if last else 0.5), 2)

    def y_of(seconds: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * seconds / most, 1)

    levels = []
    for seconds, label in ((0, "0"), (most, show_duration(most))):
        # The first budget has its label at the left too, and must not be covered.
        budget = points[0].budget_seconds
        is_clear = not budget or abs(y_of(seconds) - y_of(budget)) >= _LINE_HEIGHT
        levels.append(_Level("axis", label if is_clear else "", y_of(seconds)))
    for budget, group in groupby(range(len(points)), lambda index: points[index].budget_seconds):
        if budget:
            indexes = list(group)
            left = x_of(indexes[0] - 0.5) if indexes[0] > 0 else 0
            right = x_of(indexes[-1] + 0.5) if indexes[-1] < last else 100
            label = f"budget {show_duration(budget)}"
            levels.append(_Level("budget", label, y_of(budget), left, right))
    jumps = {jump.time for jump in trend.jumps}
    dots = []
    for index, point in enumerate(points):
        is_over = point.seconds > (point.budget_seconds or most)
        dots.append(_Dot(point, x_of(index), y_of(point.seconds), is_over, point.time in jumps))
    return _Chart(trend, levels, dots)
