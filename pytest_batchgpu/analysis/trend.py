"""Finds an engine that keeps getting slower."""

import math
from typing import NamedTuple

import numpy as np

from pytest_batchgpu.routes.sketch import Floats

_BLOCKS = 12
_FEWEST_BLOCKS = 4
_SUSPICIOUS = 1.0
_HAS_SLOWED = 2.5
_SURE = 4.0
"""Standard errors. A night can be a thousand soaks long, and so multiplies a false trend."""
_LEAST_RISE = 0.02
_CLEARLY_FLATTER = 2.5
"""Standard errors of the second half's slope, which is far noisier than that of the whole."""


class Trend(NamedTuple):
    per_record: float
    """How much longer each record takes than the one before, as a share of the mean time."""
    error: float
    residual_error: float
    """The relative standard error of the mean time, once the trend is taken out."""
    has_slowed: bool
    """The rise is unlikely to be chance. If not, it is only a reason to measure for longer."""
    levels_off: bool
    """It clearly ended by the second half, as when a card warms up."""
    is_sure: bool
    """It is clear enough to be carried on through a night."""


def find_trend(times: Floats, batch_size: int, written: Floats | None = None) -> Trend | None:
    """Fit a line through the means of blocks of records, and return it if it rises at all.

    ``times`` are in the order of the records' starts, and have a mean of 1. ``written`` are their
    answers' lengths.
    """
    if (line := _through_blocks(times, batch_size)) is None:
        return None
    count = len(line.places)
    residual_error = line.mean_error
    if written is not None:
        # Long answers slow a block down by chance. Where that is the noise, this takes it out.
        per_token = line.values / _block_means(written / written.mean(), count)
        line = min(line, _Line.through(line.places, per_token), key=lambda each: each.scatter)
    sure = _SURE * (1 + 4 / (count - 2) ** 2)  # Few blocks say little about their own scatter.
    if line.slope < max(_SUSPICIOUS * line.error, _LEAST_RISE / len(times)):
        return None
    is_clear = line.slope >= sure * line.error
    levels_off = is_clear and line.levels_off()
    return Trend(
        line.slope,
        line.error,
        residual_error,
        has_slowed=line.slope >= _HAS_SLOWED * line.error,
        levels_off=levels_off,
        is_sure=is_clear and not levels_off,
    )


def steepest_possible(times: Floats, batch_size: int) -> float:
    """Return the steepest rise, per record, that the noise in ``times`` could hide."""
    line = _through_blocks(times, batch_size)
    return max(0, line.slope) + 2 * line.error if line else math.inf


class _Line(NamedTuple):
    places: Floats
    values: Floats
    slope: float
    scatter: float

    @classmethod
    def through(cls, places: Floats, values: Floats) -> "_Line":
        slope, intercept = np.polyfit(places, values, 1)
        squares = np.sum((values - slope * places - intercept) ** 2)
        return cls(places, values, float(slope), math.sqrt(squares / max(1, len(places) - 2)))

    @property
    def error(self) -> float:
        """The standard error of the slope."""
        return self.mean_error / float(self.places.std())

    @property
    def mean_error(self) -> float:
        """The standard error of the mean value."""
        return self.scatter / math.sqrt(len(self.places))

    def levels_off(self) -> bool:
        half = len(self.places) // 2
        late = self.through(self.places[half:], self.values[half:])
        return self.slope - late.slope > max(self.slope / 2, _CLEARLY_FLATTER * late.error)


def _through_blocks(times: Floats, batch_size: int) -> _Line | None:
    count = min(_BLOCKS, len(times) // batch_size)
    if count < _FEWEST_BLOCKS:
        return None
    places = np.arange(len(times), dtype=float)
    return _Line.through(_block_means(places, count), _block_means(times, count))


def _block_means(values: Floats, count: int) -> Floats:
    return np.array([block.mean() for block in np.array_split(values, count)])
