"""A curve in stretches of steps, each with every metric's mean and extremes. No spike is lost in them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from tiercel.runs.events import Record, scalars

WIDENING = 4  # each width is so many times the last
_NOT_DRAWN = ("attempt", "consumed_tokens", "skipped")


class Spread(NamedTuple):
    steps: int  # that have the metric
    middle: float  # their mean
    mean: float
    low: float
    low_step: int
    high: float
    high_step: int


class Trend(NamedTuple):
    from_step: int
    to_step: int
    consumed_tokens: int | None
    metrics: dict[str, Spread]

    @classmethod
    def of_step(cls, record: Record) -> "Trend":
        """`not_finite` is a metric of the steps whose loss or gradient norm is not."""
        step, values = record["step"], scalars(record)
        values |= {"not_finite": 1} if None in (record["loss"], record.get("grad_norm", 0)) else {}
        spreads = {key: Spread(1, step, v, v, step, v, step) for key, v in values.items() if key not in _NOT_DRAWN}
        return cls(step, step, record.get("consumed_tokens"), spreads)


def _joined(spreads: list[Spread]) -> Spread:
    counts, middles, means, lows, low_steps, highs, high_steps = zip(*spreads, strict=True)
    total, low, high = sum(counts), min(lows), max(highs)
    middle, mean = (sum(n / total * each for n, each in zip(counts, own, strict=True)) for own in (middles, means))
    extremes = low, low_steps[lows.index(low)], high, high_steps[highs.index(high)]
    return Spread(total, round(middle, 1), min(max(mean, low), high), *extremes)


def widened(trends: Iterable[Trend], width: int) -> Iterator[Trend]:
    """Joined into stretches that end at multiples of `width`."""
    for _, group in groupby(trends, lambda trend: (trend.to_step - 1) // width):
        parts, by_metric = list(group), defaultdict(list)
        for part in parts:
            for key, spread in part.metrics.items():
                by_metric[key].append(spread)
        metrics = {key: _joined(own) if len(own) > 1 else own[0] for key, own in by_metric.items()}
        yield Trend(parts[0].from_step, parts[-1].to_step, parts[-1].consumed_tokens, metrics)


def width_for(steps: int, points: int) -> int:
    width = 1
    while steps > width * points:
        width *= WIDENING
    return width
