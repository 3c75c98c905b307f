"""The kinds of parameter in a Space. Each maps shares of its range to numbers, and numbers to the caller's values."""

import dataclasses
import datetime
import enum
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from ..tables._cells import spelling

MAX_LEVELS = 10_000
# Only these may stand alone as a fixed value. Any other object may be another library's way to describe a range.
_PLAIN_VALUE = (
    type(None), numbers.Number, str, bytes, np.generic, enum.Enum, os.PathLike, datetime.date, datetime.time,
    datetime.timedelta,
)  # fmt: skip


class Parameter(Protocol):
    """A run holds one number for each parameter: its value, or a category's position among its levels."""

    @property
    def count(self) -> float:
        """How many values it has, which may be infinite."""

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Its numbers at these shares, from 0 to 1, which spread evenly over them."""

    def share_of(self, held: np.ndarray) -> np.ndarray:
        """The inverse of `at`. It goes on outside the range."""

    def nearest(self, held: np.ndarray) -> np.ndarray: ...

    def every(self) -> np.ndarray:
        """All of its numbers, if they are finitely many."""

    def value(self, number: float) -> Any: ...


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclasses.dataclass(frozen=True, init=False)
class Range:
    """The numbers from low to high, both included. Whole bounds and a whole step give Python ints.

    Args:
        low: the least value.
        high: the greatest, or with a step the most that it may be.
        log: whether ratios matter, and not differences. The range must then be above zero.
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
        if self.step is None:
            return math.inf if self.low < self.high else 1
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    def _ends(self) -> np.ndarray:
        """On the range's scale. The first and the last step get a whole share each."""
        ends = np.array([self.low, self.high], float)
        if self.step is not None:
            ends = self.low + self.step * np.array([-0.5, self.count - 0.5])
        if self.log:
            return np.log(np.maximum(ends, self.low / 2))
        return ends

    def at(self, shares: np.ndarray) -> np.ndarray:
        first, last = self._ends()
        values = first + (last - first) * shares
        values = np.exp(values) if self.log else values
        return self.nearest(np.select([shares <= 0, shares >= 1], [self.low, self.high], values))

    def share_of(self, held: np.ndarray) -> np.ndarray:
        first, last = self._ends()
        return ((np.log(held) if self.log else held) - first) / ((last - first) or 1)

    def nearest(self, held: np.ndarray) -> np.ndarray:
        if self.step is None:
            return np.clip(held, self.low, self.high)
        values = self.low + self.step * np.clip(np.round((held - self.low) / self.step), 0, self.count - 1)
        return self._as_written(values)

    def _as_written(self, values: np.ndarray) -> np.ndarray:
        """Three steps of 0.1 are 0.3."""
        digits = 14 - math.ceil(math.log10(max(abs(self.low), abs(self.high), self.step or 0)))
        return np.clip(np.round(values, digits) if 0 < digits < 22 else values, self.low, self.high)

    def every(self) -> np.ndarray:
        return self.nearest(self.low + (self.step or 0) * np.arange(self.count))

    def value(self, number: float) -> float:
        is_whole = self.step is not None and all(float(each).is_integer() for each in (self.low, self.high, self.step))
        return round(number) if is_whole else float(number)


class Rounded(Range):
    """A continuous range whose values, apart from its ends, are multiples of `unit`.

    On a log scale, small values have a smaller unit: a power of ten, up to ten times `share` of the value.
    """

    unit: float
    share: float

    def __init__(self, given: Range, unit: float, share: float) -> None:
        super().__init__(given.low, given.high, log=given.log)
        object.__setattr__(self, "unit", unit)
        object.__setattr__(self, "share", share)

    def nearest(self, held: np.ndarray) -> np.ndarray:
        held = np.clip(held, self.low, self.high)
        if self.log:
            unit = np.minimum(self.unit, 10 ** np.floor(np.log10(10 * self.share * held)))
            rounded = np.char.mod("%.14g", np.round(held / unit) * unit).astype(float).clip(self.low, self.high)
        else:
            rounded = self._as_written(np.round(held / self.unit) * self.unit)
        end = np.where(held - self.low < self.high - held, self.low, self.high)
        return np.where(np.abs(held - end) <= np.abs(held - rounded), end, rounded)


def round_unit(least: float) -> float:
    """The first of 1, 2 or 5 times a power of ten that is no less than this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(size * power for size in (1, 2, 5, 10) if size * power >= least * (1 - 1e-9))


@dataclasses.dataclass(frozen=True)
class Levels:
    """Categories, of any type."""

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def names(self) -> list[str]:
        return [name_of(value) for value in self.values]

    def at(self, shares: np.ndarray) -> np.ndarray:
        return self.nearest(np.floor(shares * self.count))

    def share_of(self, held: np.ndarray) -> np.ndarray:
        return (held + 0.5) / self.count

    def nearest(self, held: np.ndarray) -> np.ndarray:
        return np.clip(np.round(held), 0, self.count - 1)

    def every(self) -> np.ndarray:
        return np.arange(float(self.count))

    def value(self, number: float) -> Any:
        return self.values[round(number)]


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Listed numbers, in rising order. They are modelled by their rank, so 16, 32 and 64 are evenly spaced."""

    values: tuple[Any, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, shares: np.ndarray) -> np.ndarray:
        return np.array(self.values, float)[np.clip(shares * self.count, 0, self.count - 1).astype(int)]

    def share_of(self, held: np.ndarray) -> np.ndarray:
        listed = np.array(self.values, float)
        inside = held.clip(listed[0], listed[-1])
        beyond = (held - inside) / (np.ptp(listed) or 1)
        return np.interp(inside, listed, (np.arange(self.count) + 0.5) / self.count) + beyond

    def nearest(self, held: np.ndarray) -> np.ndarray:
        return self.at(self.share_of(held))

    def every(self) -> np.ndarray:
        return np.array(self.values, float)

    def value(self, number: float) -> Any:
        return min(self.values, key=lambda listed: abs(listed - number))


@dataclasses.dataclass(frozen=True)
class Pinned:
    """A numeric parameter that is held at one `number`. Past runs at other values keep their places on its scale."""

    kind: Parameter
    number: float
    count = 1

    def at(self, shares: np.ndarray) -> np.ndarray:
        return np.full(shares.shape, self.number)

    def share_of(self, held: np.ndarray) -> np.ndarray:
        return self.kind.share_of(held)

    def nearest(self, held: np.ndarray) -> np.ndarray:
        return self.at(held)

    def every(self) -> np.ndarray:
        return np.array([self.number])

    def value(self, number: float) -> Any:
        return self.kind.value(number)


def name_of(level: object) -> str:
    """None is a level like any other here."""
    return spelling(level) or "None"


def _looks_like_bounds(given: object) -> bool:
    """Other libraries write a range as (low, high), (low, high, "log") or (low, high, step)."""
    if not (isinstance(given, tuple) and len(given) in (2, 3) and all(map(is_number, given[:2]))):
        return False
    low, high, *rest = given
    return all(0 < last < high - low if is_number(last) else "log" in str(last) for last in rest)


def _listed_values(name: str, given: Any) -> tuple[Any, ...]:
    """Read the levels of a parameter, or its one fixed value. One more than the limit is read at most."""
    if isinstance(given, Iterable) and hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, _PLAIN_VALUE):
        return (given,)
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise TypeError(
            f"Parameter {name!r} is {given!r}, which a Space cannot draw values from. For numbers, write "
            "Range(low, high), perhaps with log= or step=, and for choices write a list. To give every run this very "
            "object, put it in a list of one."
        )
    values = tuple(itertools.islice(given, MAX_LEVELS + 1))
    if any(isinstance(value, Range) for value in values):
        raise TypeError(
            f"Parameter {name!r} has a Range among its levels. Write the Range alone, with when= if it does not always "
            "apply."
        )
    if isinstance(given, set | frozenset):  # whose order changes from one process to the next
        return tuple(sorted(values, key=name_of))
    return values


def as_parameter_of_space(name: str, given: object) -> Parameter:
    if isinstance(given, Range):
        return given
    if _looks_like_bounds(given):
        raise ValueError(
            f"Parameter {name!r} is {given}, which could be bounds or levels. For all the numbers between, write "
            "Range(low, high), perhaps with log= or step=. For just these values, write a list."
        )
    values = _listed_values(name, given)
    if not values:
        raise ValueError(f"Parameter {name!r} has 0 levels; expected 1 to {MAX_LEVELS:,}.")
    if len(values) > MAX_LEVELS:
        raise ValueError(f"Parameter {name!r} has over {MAX_LEVELS:,} levels, the limit. Write a Range with a step.")
    if len(set(map(name_of, values))) < len(values):
        raise ValueError(f"Parameter {name!r} lists a level twice: {list(values[:20])}.")
    are_numbers = all(is_number(value) and math.isfinite(value) for value in values)
    if are_numbers and len(set(map(float, values))) == len(values):  # long integers may differ by less than a float
        return Numbers(tuple(sorted(values)))
    return Levels(values)
