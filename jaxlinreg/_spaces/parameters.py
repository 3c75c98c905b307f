"""Define the kinds of parameter that a Space can have, and make them from the caller's descriptions.

A parameter's setting has three forms:

- its *value* is what the caller sees, such as 0.01 or "water";
- its *number* is what an array of runs holds: a numeric value itself, or a level's position in its list. The methods'
  argument `held` is an array of such numbers;
- its *share* is the number's normalised position in the parameter's range, from 0 to 1. Searches and models work with
  shares, so that units and log scales make no difference to them.
"""

import dataclasses
import datetime
import enum
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number, Real
from typing import Any, Protocol

import numpy as np

from ..tables._cells import spelling

# This is the most values that a parameter may list. It also stops an endless iterable.
MAX_LEVELS = 10_000
# Only these may stand alone as a fixed value. Any other object may be another library's way to describe a range.
_PLAIN_VALUE = (
    type(None), Number, str, bytes, np.generic, enum.Enum, os.PathLike, datetime.date, datetime.time,
    datetime.timedelta,
)  # fmt: skip


class Parameter(Protocol):
    """One dimension of a Space, which converts between shares, numbers and values."""

    @property
    def count(self) -> float:
        """Return how many values it has, which may be infinite."""

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Convert shares to numbers. Uniform shares give uniform numbers, on a Range's scale or over a list."""

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """Convert the numbers `held` to shares. A number outside the range has a share below 0 or above 1."""

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Round each of the numbers `held` to the nearest number that the parameter can take."""

    def every(self) -> np.ndarray:
        """Return all the numbers that it can take. `count` must be finite."""

    def value(self, number: float) -> Any:
        """Return the caller's value for one of its numbers."""


@dataclasses.dataclass(frozen=True, init=False)
class Range:
    """The numbers from low to high, both included. Integer bounds and an integer step give Python ints.

    Args:
        low: the least value.
        high: the greatest value. With a step it is an upper bound, which the last step may fall short of.
        log: whether to search and model it on a log scale. The range must then be above zero.
        step: the values are low, low + step and so on. By default they are continuous.
    """

    low: float
    high: float
    log: bool
    step: float | None

    def __init__(self, low: float, high: float, *, log: bool = False, step: float | None = None) -> None:
        for name, value in {"low": low, "high": high, "log": bool(log), "step": step}.items():
            object.__setattr__(self, name, value)
        if not (is_number(low) and is_number(high) and low <= high and math.isfinite(float(high) - float(low))):
            raise ValueError(f"Expected finite numbers with low <= high; got {self}.")
        if log and low <= 0:
            raise ValueError(f"A log range cannot touch zero; got {self}. Start it at the least amount that matters.")
        if step is not None and not (is_number(step) and 0 < step < math.inf):
            raise ValueError(f"Expected a step above zero; got {self}.")
        if step is not None and low < high and self.count < 2:
            raise ValueError(f"The step of {self} fits no value after the first. Make it smaller, or fix the value.")

    @property
    def count(self) -> float:
        """Return how many values it has, which is infinite for a continuous range, unless its ends are equal."""
        if self.step is None:
            return math.inf if self.low < self.high else 1
        # The small addition keeps a last step that rounding would lose, as in 0.3 / 0.1.
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Return the values at these shares (fractions) of the range, where 0 is the low end and 1 the high end."""
        first, last = self._scaled_ends()
        values = first + (last - first) * shares
        if self.log:
            values = np.exp(values)
        return self.nearest(np.select([shares <= 0, shares >= 1], [self.low, self.high], values))

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """Return the share (fraction) of the range at which each of the values `held` lies.

        It inverts `at`, apart from rounding to a step. Outside the range it extrapolates, below 0 or above 1.
        """
        first, last = self._scaled_ends()
        scaled = np.log(held) if self.log else held
        length = last - first if last != first else 1
        return (scaled - first) / length

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Round each of the numbers `held` to the nearest value of the range."""
        if self.step is None:
            return np.clip(held, self.low, self.high)
        n_steps = np.clip(np.round((held - self.low) / self.step), 0, self.count - 1)
        return self._round_to_decimals(self.low + self.step * n_steps)

    def every(self) -> np.ndarray:
        """Return all the values. `count` must be finite."""
        step = 0 if self.step is None else self.step
        return self.nearest(self.low + step * np.arange(self.count))

    def value(self, number: float) -> float:
        """Return a number as a Python int if the bounds and the step are whole, and otherwise as a float."""
        is_whole = self.step is not None and all(float(part).is_integer() for part in (self.low, self.high, self.step))
        return round(number) if is_whole else float(number)

    def _scaled_ends(self) -> np.ndarray:
        """Return the numbers at shares 0 and 1, or on a log scale their logarithms.

        With a step they lie half a step outside, so that the first and last values are as likely as the others.
        """
        ends = np.array([self.low, self.high], float)
        if self.step is not None:
            ends = self.low + self.step * np.array([-0.5, self.count - 0.5])
        if self.log:
            # Half a step below `low` may be zero or negative, which has no logarithm.
            return np.log(np.maximum(ends, self.low / 2))
        return ends

    def _round_to_decimals(self, values: np.ndarray) -> np.ndarray:
        """Round to 14 digits of the largest bound or step, so that 3 × 0.1 is 0.3, and clip to the range."""
        step = 0 if self.step is None else self.step
        decimals = 14 - math.ceil(math.log10(max(abs(self.low), abs(self.high), step)))
        # NumPy rounds by way of a power of ten, and float64 holds those exactly only up to 1e22.
        if 0 < decimals < 22:
            values = np.round(values, decimals)
        return np.clip(values, self.low, self.high)


class RoundedRange(Range):
    """A continuous range whose values, apart from its ends, are multiples of `rounding_step`.

    On a log scale, the step at a value v is min(rounding_step, 10^⌊log10(10·resolution·v)⌋), so small values get finer
    steps. Here `resolution` is the Space's: the step wanted, as a fraction of a range's span. The inherited `step`
    stays None, so `count` is still infinite.
    """

    rounding_step: float
    resolution: float

    def __init__(self, continuous: Range, rounding_step: float, resolution: float) -> None:
        super().__init__(continuous.low, continuous.high, log=continuous.log)
        object.__setattr__(self, "rounding_step", rounding_step)
        object.__setattr__(self, "resolution", resolution)

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Round each number to a multiple of its step, or to an end of the range if that is no further."""
        held = np.clip(held, self.low, self.high)
        if self.log:
            steps = np.minimum(self.rounding_step, 10 ** np.floor(np.log10(10 * self.resolution * held)))
            # Each value needs its own count of decimals, so they are rounded by way of text.
            rounded = np.char.mod("%.14g", np.round(held / steps) * steps).astype(float).clip(self.low, self.high)
        else:
            rounded = self._round_to_decimals(np.round(held / self.rounding_step) * self.rounding_step)
        nearer_end = np.where(held - self.low < self.high - held, self.low, self.high)
        return np.where(np.abs(held - nearer_end) <= np.abs(held - rounded), nearer_end, rounded)


@dataclasses.dataclass(frozen=True)
class Levels:
    """A categorical parameter, whose `values` may be of any type. A value's number is its position."""

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        """Return the number of levels."""
        return len(self.values)

    @property
    def names(self) -> list[str]:
        """Return the text by which each level is known in a table."""
        return [level_name(value) for value in self.values]

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Return the levels' positions at these shares. Each level has an equal part of the range from 0 to 1."""
        return self.nearest(np.floor(shares * self.count))

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """Return the share at the middle of each level's part."""
        return (held + 0.5) / self.count

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Round each number to the position of a level."""
        return np.clip(np.round(held), 0, self.count - 1)

    def every(self) -> np.ndarray:
        """Return all the positions, as floats."""
        return np.arange(float(self.count))

    def value(self, number: float) -> Any:
        """Return the level at this position."""
        return self.values[round(number)]


@dataclasses.dataclass(frozen=True)
class ListedNumbers:
    """A parameter with listed numeric `values`, in rising order. Shares go by rank: 16, 32 and 64 are evenly spaced."""

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        """Return how many values are listed."""
        return len(self.values)

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Return the values at these shares. Each value has an equal part of the range from 0 to 1."""
        ranks = np.clip(shares * self.count, 0, self.count - 1).astype(int)
        return self.every()[ranks]

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """Return each number's share, by interpolating between those of the listed values."""
        listed = self.every()
        span = np.ptp(listed) if self.count > 1 else 1
        inside = held.clip(listed[0], listed[-1])
        # Rank i has the share (i + 0.5) / count. Outside the list, the share is extrapolated linearly.
        return np.interp(inside, listed, (np.arange(self.count) + 0.5) / self.count) + (held - inside) / span

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Round each number to the nearest listed value."""
        return self.at(self.share_of(held))

    def every(self) -> np.ndarray:
        """Return the listed values, as floats."""
        return np.array(self.values, float)

    def value(self, number: float) -> Any:
        """Return the nearest listed value in the caller's own type, such as int."""
        return min(self.values, key=lambda listed: abs(listed - number))


@dataclasses.dataclass(frozen=True)
class Pinned:
    """A numeric parameter, `original`, that an equality constraint fixes at one `number`.

    Shares are still those of the original range, since past runs may have other numbers.
    """

    original: Parameter
    number: float
    # It has just one value.
    count = 1

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Return the pinned number for every share."""
        return np.full(shares.shape, self.number)

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """Return each number's share of the original range."""
        return self.original.share_of(held)

    def nearest(self, held: np.ndarray) -> np.ndarray:
        """Return the pinned number in place of each number."""
        return self.at(held)

    def every(self) -> np.ndarray:
        """Return the pinned number alone."""
        return np.array([self.number])

    def value(self, number: float) -> Any:
        """Return the caller's value for a number, as the original parameter does."""
        return self.original.value(number)


def is_number(value: object) -> bool:
    """Say whether a value is a real number. True and False are levels, and do not count."""
    return isinstance(value, Real) and not isinstance(value, bool)


def level_name(level: object) -> str:
    """Return a level as text. In a table None is a missing value, but in a Space it may be a level, called "None"."""
    name = spelling(level)  # This is "" for a missing value, and "3" for both 3 and 3.0.
    return name if name else "None"


def ends_of(parameter: Parameter) -> np.ndarray:
    """Return a parameter's least and greatest numbers, (2,)."""
    return parameter.at(np.array([0.0, 1.0]))


def can_take(parameter: Parameter, given: np.ndarray) -> np.ndarray:
    """Mark the given numbers that a parameter can take, to a relative tolerance of 1e-12. NaN is marked False."""
    return np.isclose(parameter.nearest(np.nan_to_num(given)), given, rtol=1e-12, atol=0)


def nearest_in_columns(parameters: Sequence[Parameter], given: np.ndarray) -> np.ndarray:
    """Round each column of the given numbers, (n, len(parameters)), to numbers that its parameter can take."""
    return np.column_stack([parameter.nearest(column) for parameter, column in zip(parameters, given.T, strict=True)])


def shares_in_columns(parameters: Sequence[Parameter], given: np.ndarray) -> np.ndarray:
    """Convert the given numbers, (n, len(parameters)), to shares. NaN becomes 0.5, the middle of the range."""
    shares = np.column_stack(
        [parameter.share_of(column) for parameter, column in zip(parameters, given.T, strict=True)]
    )
    return np.nan_to_num(shares, nan=0.5)


def as_parameter_of_space(name: str, description: object) -> Parameter:
    """Make a parameter from what the caller wrote for it: a Range, a list of levels, or one fixed value."""
    if isinstance(description, Range):
        return description
    if _looks_like_bounds(description):
        raise ValueError(
            f"Parameter {name!r} is {description}, which could be bounds or levels. For all the numbers between, write "
            "Range(low, high), perhaps with log= or step=. For just these values, write a list."
        )
    values = _listed_values(name, description)
    if not values:
        raise ValueError(f"Parameter {name!r} has 0 levels; expected 1 to {MAX_LEVELS:,}.")
    if len(values) > MAX_LEVELS:
        raise ValueError(f"Parameter {name!r} has over {MAX_LEVELS:,} levels, the limit. Write a Range with a step.")
    if len(set(map(level_name, values))) < len(values):
        raise ValueError(f"Parameter {name!r} lists a level twice: {list(values[:20])}.")
    are_numbers = all(is_number(value) and math.isfinite(value) for value in values)
    # Distinct long integers may round to the same float. They are then treated as categorical levels.
    if are_numbers and len(set(map(float, values))) == len(values):
        return ListedNumbers(tuple(sorted(values)))
    return Levels(values)


def _looks_like_bounds(description: object) -> bool:
    """Say whether this is a range as other libraries write it: (low, high), (low, high, "log") or (low, high, step)."""
    if not (isinstance(description, tuple) and len(description) in (2, 3) and all(map(is_number, description[:2]))):
        return False
    if len(description) == 2:
        return True
    low, high, last = description
    if is_number(last):
        return bool(0 < last < high - low)  # It could be a step.
    return "log" in str(last)


def _listed_values(name: str, description: Any) -> tuple[Any, ...]:
    """Return a parameter's levels, or its one fixed value. An iterable is cut off at `MAX_LEVELS` + 1 items."""
    if isinstance(description, Iterable) and hasattr(description, "tolist"):
        description = description.tolist()
    if isinstance(description, _PLAIN_VALUE):
        return (description,)
    if isinstance(description, Mapping) or not isinstance(description, Iterable):
        raise TypeError(
            f"Parameter {name!r} is {description!r}, which a Space cannot draw values from. For numbers, write "
            "Range(low, high), perhaps with log= or step=, and for choices write a list. To give every run this very "
            "object, put it in a list of one."
        )
    values = tuple(itertools.islice(description, MAX_LEVELS + 1))
    if any(isinstance(value, Range) for value in values):
        raise TypeError(
            f"Parameter {name!r} has a Range among its levels. Write the Range alone, with when= if it does not always "
            "apply."
        )
    if isinstance(description, set | frozenset):  # A set's order changes from one process to the next.
        return tuple(sorted(values, key=level_name))
    return values
