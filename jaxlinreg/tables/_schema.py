"""Schema: the names of the inputs, and the levels of each category."""

import dataclasses
import datetime
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import host_array, is_traced
from .._arrays.sources import Source
from .._runtime.devices import distinct_values
from .._runtime.errors import ColumnWarning, RowError, warn
from .._runtime.types import ArrayLike, Table
from ._cells import (
    Column,
    factorised,
    has_names,
    input_columns,
    is_category,
    is_table,
    numbers_as_text,
    numbers_in,
    spelling,
)

# Float32 holds every whole number up to this.
_LARGEST_CODE = 2**24
UNSEEN = -1.0
_SHORT_VECTOR = 8
# A saved schema may spell a date in full, to its unit or with its time zone.
_DATE = r"\d{4}-(0\d|1[012])-[0-3]\d[T ]\d\d:\d\d:\d\d(\.\d+)?([+-]\d\d:\d\d)?"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Schema:
    """How a table becomes an array of inputs: columns are matched by name, and each level gets a code.

    A level that is a number is its own code, so an array of such values reads as the frame does. Any other level's
    code is its position in the list, and −1 stands for one that is not listed. Arrays are read by position.

    Args:
        names: the d columns' names, or () if they have none.
        levels: for each of the d columns, its levels, or None if it holds numbers.
        codes: for each column its levels' codes, or None, in place of the rule above.
        optional: the names of columns that a table may lack. Their values are then missing.

    >>> schema = jlr.tables.Schema.of({"heat": [60, 80], "base": ["Na", "K"]})
    >>> schema.encode([{"base": "Na", "heat": 70}]).tolist()
    [[70.0, 1.0]]
    """

    names: tuple[str, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    codes: tuple[tuple[float, ...] | None, ...]
    optional: tuple[str, ...] = ()

    def __init__(
        self,
        names: Sequence[str],
        levels: Sequence[Sequence[object] | None],
        codes: Sequence[Sequence[float] | None] | None = None,
        optional: Sequence[str] = (),
    ) -> None:
        if len(set(names)) != len(names) or len(names) not in (0, len(levels)):
            raise ValueError(f"Expected {len(levels)} different names, one per column, or none; got {list(names)}.")
        spelt = tuple(None if own is None else tuple(map(spelling, own)) for own in levels)
        if codes is None:
            codes = [None if own is None else _codes_for(own) for own in spelt]
        object.__setattr__(self, "names", tuple(names))
        object.__setattr__(self, "levels", spelt)
        object.__setattr__(self, "optional", tuple(optional))
        object.__setattr__(self, "codes", tuple(None if own is None else tuple(map(float, own)) for own in codes))

    def __repr__(self) -> str:
        counts = {self.label(column): len(self.levels[column] or ()) for column in self.categories[:8]}
        return f"Schema({len(self.levels)} columns{f', levels={counts}' if counts else ''})"

    @classmethod
    def of(
        cls, x: Table, pool: Table | None = None, *, categorical: Iterable[int | str] | int | str | None = None
    ) -> "Schema":
        """The schema of x, with the levels of x and of the pool. Text is a category, as is what `categorical` lists."""
        columns = input_columns(x, "x") if is_table(x) else {}
        width = len(columns) or Source(x, "x").shape[1]
        bare = cls(tuple(columns), [None] * width)
        chosen = bare.positions(categorical, "categorical")
        for position, (label, column) in enumerate(columns.items()):
            if position not in chosen and is_category(column):
                _refuse_numbers_as_text(column, label if has_names(x) else position)
                chosen.add(position)
        found: dict[int, set[str]] = {column: set() for column in chosen}
        for name, table in {"x": x, "pool": pool}.items():
            if table is not None:
                bare._collect_levels(table, name, found)
        return cls(bare.names, [_in_order(found[column]) if column in found else None for column in range(width)])

    @property
    def categories(self) -> tuple[int, ...]:
        """The positions of the columns that hold levels."""
        return tuple(column for column, levels in enumerate(self.levels) if levels is not None)

    @property
    def embeddings(self) -> list[list[int]]:
        """The positions of the entries of each column of long vectors. Those of short ones are ordinary numbers."""
        entries: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            if match := re.fullmatch(r"(.+)\[\d+\]", name):
                entries.setdefault(match[1], []).append(position)
        return [positions for positions in entries.values() if len(positions) > _SHORT_VECTOR]

    def label(self, column: int) -> str:
        """A column's name, or else its position."""
        return self.names[column] if self.names else str(column)

    def encode(self, table: Table, name: str = "x") -> ArrayLike:
        """The inputs, (n, d), of a frame, a dict of columns, a list of dicts or an array. `name` is for messages.

        A missing value becomes NaN. A Series or a dict with one value for each column is one row.
        """
        if self._is_one_row(table):
            table = [dict(table.items())]  # type: ignore[union-attr]
        if not is_table(table):
            return self._checked_array(table, name)  # type: ignore[arg-type]
        if is_traced(table):  # so its levels are codes already
            return jnp.column_stack(self._matched(table, name))
        columns = []
        for position, cells in enumerate(self._matched(table, name)):
            if self.levels[position] is None:
                columns.append(numbers_in(cells, self.label(position), name))
            else:
                columns.append(self._coded(position, cells))
        return np.column_stack(columns)

    def recode(self, x: Array, source: "Schema") -> Array:
        """Inputs that another schema encoded, (n, d), as this one would have encoded them. It works under jit."""
        if self == source or not (self.names and source.names):
            return x
        if lacking := [label for label in self.names if label not in source.names]:
            raise ValueError(f"One belief needs the columns {lacking[:10]}, and the other was fitted without them.")
        theirs = [source.names.index(label) for label in self.names]
        x = x[:, np.array(theirs)]
        for column, other in enumerate(theirs):
            if (levels := source.levels[other]) is not None:
                old = np.array(source.codes[other], np.float32)
                new = self._codes_of(column, levels).astype(x.dtype)
                hits = x[:, column, None].astype(jnp.float32) == old
                x = x.at[:, column].set(jnp.where(hits.any(1), jnp.asarray(new)[hits.argmax(1)], x[:, column]))
        return x

    def source(self, rows: Table, name: str) -> Source:
        """Like `encode`, for rows that may be on disk: it gives an object whose `read(start, stop)` encodes them."""
        if is_table(rows):
            return Source(self.encode(rows, name), name)
        return Source(rows, name, convert=(lambda block: self._checked_array(block, name)) if self.categories else None)

    def _is_one_row(self, table: Any) -> bool:
        if not self.names or not hasattr(table, "iloc") or table.ndim != 1:
            return False
        is_numbered = table.index.dtype.kind in "iu"
        return (len(table) == len(self.names) or not is_numbered) and set(self.names) <= {
            *map(str, table.index),
            *self.optional,
        }

    def _matched(self, table: Table, name: str) -> list[Column]:
        found = input_columns(table, name)
        if self.names and has_names(table):
            gaps = np.full(len(next(iter(found.values()), ())), np.nan)
            found = dict.fromkeys(self.optional, gaps) | found
            if lacking := [label for label in self.names if label not in found]:
                raise ValueError(
                    f"{name} lacks the columns {lacking[:10]}, which were fitted. It has {list(found)[:20]}."
                )
            return [found[label] for label in self.names]
        self._check_width(len(found), name)
        return list(found.values())

    def _check_width(self, width: int, name: str) -> None:
        if width != len(self.levels):
            raise ValueError(f"Expected a {name} with {len(self.levels)} columns, like x; got {width}.")

    def positions(self, columns: Iterable[int | str] | int | str | None, name: str = "columns") -> set[int]:
        """The positions of columns that are given by name or by position. `name` is for messages."""
        if columns is None:
            return set()
        width = len(self.levels)
        chosen = set()
        for item in [columns] if isinstance(columns, int | str) else columns:
            if isinstance(item, str) and item in self.names:
                chosen.add(self.names.index(item))
            elif isinstance(item, int | np.integer) and not isinstance(item, bool) and -width <= item < width:
                chosen.add(int(item) % width)
            else:
                names = f" or names from {list(self.names[:20])}" if self.names else ""
                raise ValueError(f"Expected positions below {width}{names} in {name}; got {item!r}.")
        return chosen

    def _collect_levels(self, table: Table, name: str, found: dict[int, set[str]]) -> None:
        blocks: Iterable[Any]
        if is_table(table):
            blocks = [self._matched(table, name)]
        else:
            source = Source(table, name)
            self._check_width(source.shape[1], name)
            blocks = (block.T for block in source.blocks()) if found else ()
            if isinstance(table, jax.Array) and len(table):
                blocks = [{column: distinct_values(table, column) for column in found}]
        for columns in blocks:
            for column, levels in found.items():
                levels.update(factorised(columns[column])[0])

    def _codes_of(self, column: int, cells: Sequence[str]) -> np.ndarray:
        """The codes of these spellings. A new number among numbers keeps its value, like those that are listed."""
        known = dict(zip(self.levels[column] or (), self.codes[column] or (), strict=True))
        known |= {_as_date(level): code for level, code in known.items() if re.fullmatch(_DATE, level)}
        known[""] = math.nan
        as_values = self._keeps_values(column)
        return np.array([known.get(cell, _number(cell, UNSEEN) if as_values else UNSEEN) for cell in cells], float)

    def _keeps_values(self, column: int) -> bool:
        return self.codes[column] == tuple(map(_number, self.levels[column] or ())) or self.levels[column] is None

    def _coded(self, column: int, cells: Column) -> np.ndarray:
        distinct, positions = factorised(cells)
        codes = self._codes_of(column, distinct).astype(np.float32)
        is_new = ~np.isnan(codes) & ~np.isin(codes, np.array(self.codes[column], np.float32))
        self._warn_of_unseen(column, [cell for cell, new in zip(distinct, is_new, strict=True) if new])
        return codes[positions]

    def _checked_array(self, rows: ArrayLike, name: str) -> ArrayLike:
        """An array holds codes already, except for numbers too long to be their own."""
        if not self.categories or is_traced(rows):
            return rows
        if isinstance(rows, jax.Array):
            for column in self.categories if (*rows.shape, 1)[1] == len(self.levels) and rows.size else ():
                self._warn_of_unlisted(column, distinct_values(rows, column))
            return rows
        array = host_array(rows, name)
        array = array[:, None] if array.ndim == 1 else array
        if array.shape[1:] != (len(self.levels),):
            return rows
        replaced = {}
        for column in self.categories:
            if self._has_long_numbers(column):
                # Rows that were encoded before must read the same again.
                values = [_number(level) for level in self.levels[column] or ()]
                is_code = np.isin(array[:, column].astype(float), np.setdiff1d(self.codes[column] or (), values))
                replaced[column] = array[:, column].astype(np.float32)
                replaced[column][~is_code] = self._coded(column, array[~is_code, column])
            else:
                self._warn_of_unlisted(column, array[:, column])
        if not replaced:
            return rows
        return np.column_stack([replaced.get(column, cells) for column, cells in enumerate(array.T)])

    def _warn_of_unlisted(self, column: int, codes: np.ndarray) -> None:
        given = codes.astype(np.float32)
        is_new = np.isfinite(given) & ~np.isin(given, np.array(self.codes[column], np.float32))
        self._warn_of_unseen(column, np.unique(given[is_new]).tolist())

    def _has_long_numbers(self, column: int) -> bool:
        values = [_number(level) for level in self.levels[column] or ()]
        return bool(np.isfinite(values).all()) and not _fit_for_codes(values)

    def _warn_of_unseen(self, column: int, levels: Sequence[object]) -> None:
        if levels:
            warn(
                f"Column {self.label(column)!r} has the levels {levels[:10]}, which were in neither x nor the pool. "
                "Nothing is known of them.",
                ColumnWarning,
            )


def _refuse_numbers_as_text(column: Column, label: str | int) -> None:
    if (found := numbers_as_text(column)) is not None:
        row, cell = found
        problem = f"has the text {cell!r} in column {label!r}, where most cells look like numbers"
        advice = f"Convert it to numbers, with NaN for a gap, or pass categorical=[{label!r}] if they are levels"
        raise RowError(f"Row {row} {problem}. {advice}.", [row], problem)


def _as_date(level: str) -> str:
    has_zone = re.search(r"[+-]\d\d:\d\d$", level)
    return spelling(datetime.datetime.fromisoformat(level) if has_zone else np.datetime64(level))


def _number(level: str, otherwise: float = math.nan) -> float:
    """The value of a level that is spelt as a number is. Text such as "007" or "1e3" stays text."""
    try:
        value = float(level)
    except ValueError:
        return otherwise
    is_plain = spelling(value) == level or (level.lstrip("-").isdecimal() and str(int(level)) == level)
    return value if is_plain and math.isfinite(value) else otherwise


def _fit_for_codes(values: Sequence[float]) -> bool:
    """Whether these stay finite and distinct in float32."""
    return all(abs(value) <= _LARGEST_CODE for value in values) and len(set(np.array(values, np.float32))) == len(
        values
    )


def _codes_for(levels: Sequence[str]) -> Sequence[float]:
    values = [_number(level) for level in levels]
    if _fit_for_codes(values):
        return values
    if not np.isfinite(values).all():
        return range(len(levels))
    # An array may hold long numbers or their codes, so no code may be one of the numbers.
    return np.setdiff1d(np.arange(2 * len(levels)), values)[: len(levels)].tolist()


def _in_order(levels: set[str]) -> list[str]:
    """Numbers by value, and then text."""
    return sorted(levels - {""}, key=lambda level: (_number(level, math.inf), level))
