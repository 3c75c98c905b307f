"""A Schema records the names of a model's inputs and the levels of its categorical columns, and encodes tables.

To *encode* a table is to make an array, (n, d), with the columns in the fitted order and a code in place of each level.
A *level* is a distinct value of a categorical column, held as its *spelling*, a canonical string. A *code* is the
number that stands for a level. *Long numbers* are numeric levels that are too large or too close together for float32.
A level is *unseen* if the schema does not list it. The *pool* is the table of candidate rows.

Within this module, `column` is a column's position, `heading` is its name, and `cells` are its values, whose type is
`Column`. `name` is what an error message calls a table. The class `Source` reads rows a block at a time, and the method
`Schema.source` makes one. The argument `source` of `recode` is unrelated: it is the schema that is converted from.
"""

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
    factorise,
    find_number_as_text,
    has_column_names,
    input_columns,
    is_category,
    is_table,
    numbers_in,
    spelling,
)
from ._codes import can_be_codes, default_codes, level_value, sort_levels, unseen_code

# A column of vectors is spread over a column for each entry. With more entries than this, it counts as an embedding.
_LONGEST_SHORT_VECTOR = 8
# This matches a date and time such as "2024-01-31 00:00:00+01:00". A saved schema may hold a level in that form, which
# `spelling` would now shorten and convert to UTC.
_FULL_DATE = r"\d{4}-(0\d|1[012])-[0-3]\d[T ]\d\d:\d\d:\d\d(\.\d+)?([+-]\d\d:\d\d)?"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Schema:
    """The rule by which a table becomes an array of inputs: columns are matched by name, and each level gets a code.

    A level is one of the values of a categorical column. A column's codes follow one of three rules:

    - If its levels are all numbers of size at most 2²⁴ that stay distinct in float32, any number is its own code. So
      the levels 10 and 20 get 10 and 20, an unseen 15 gets 15, and a plain array means the same as a data frame.
    - Other numeric levels get the smallest whole numbers that equal none of the levels. So 0 and 20240101 get 1 and 2.
    - In a column with any text, a level's code is its position in the list. So "K" and "Na" get 0 and 1.

    Any other unseen level, one that the schema does not list, gets −1, or a lower number if −1 is a level's code.
    An array's columns are matched by position.

    Args:
        names: the d columns' names, or () if they have none.
        levels: for each of the d columns, its levels, or None if it holds numbers.
        codes: for each column, its levels' codes, or None if it holds numbers. By default the rules above choose them.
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
        spelt_levels = tuple(None if listed is None else tuple(map(spelling, listed)) for listed in levels)
        if codes is None:
            codes = [None if listed is None else default_codes(listed) for listed in spelt_levels]
        float_codes = tuple(None if listed is None else tuple(map(float, listed)) for listed in codes)
        object.__setattr__(self, "names", tuple(names))
        object.__setattr__(self, "levels", spelt_levels)
        object.__setattr__(self, "optional", tuple(optional))
        object.__setattr__(self, "codes", float_codes)

    def __repr__(self) -> str:
        counts = {self.label(column): len(self._levels_of(column)) for column in self.categories[:8]}
        about_levels = f", levels={counts}" if counts else ""
        return f"Schema({len(self.levels)} columns{about_levels})"

    @classmethod
    def of(
        cls, x: Table, pool: Table | None = None, *, categorical: Iterable[int | str] | int | str | None = None
    ) -> "Schema":
        """Return the schema of x, with the levels of x and of the pool (the candidate set).

        A column is categorical if it holds text, has a categorical dtype, or is listed in `categorical` by name or by
        position. A column of text whose cells are mostly numbers raises an error, unless it is in `categorical`, has a
        categorical dtype, or holds only a few distinct integers.
        """
        cells_by_heading = input_columns(x, "x") if is_table(x) else {}
        n_columns = len(cells_by_heading) if cells_by_heading else Source(x, "x").shape[1]
        names_only = cls(tuple(cells_by_heading), levels=[None] * n_columns)
        categorical_columns = names_only.positions(categorical, name="categorical")
        for column, (heading, cells) in enumerate(cells_by_heading.items()):
            if column not in categorical_columns and is_category(cells):
                _refuse_numbers_as_text(cells, heading if has_column_names(x) else column)
                categorical_columns.add(column)
        seen_levels: dict[int, set[str]] = {column: set() for column in categorical_columns}
        for name, table in {"x": x, "pool": pool}.items():
            if table is not None:
                names_only._collect_levels(table, name, seen_levels)
        levels = [
            sort_levels(seen_levels[column]) if column in categorical_columns else None for column in range(n_columns)
        ]
        return cls(names_only.names, levels)

    @property
    def categories(self) -> tuple[int, ...]:
        """Return the positions of the categorical columns. Their levels are in `levels`."""
        return tuple(column for column, levels in enumerate(self.levels) if levels is not None)

    @property
    def embeddings(self) -> list[list[int]]:
        """Return the positions of the columns "v[0]", "v[1]", … of each vector v that has more than eight entries."""
        entries: dict[str, list[int]] = {}
        for column, heading in enumerate(self.names):
            if match := re.fullmatch(r"(.+)\[\d+\]", heading):
                vector_name = match[1]
                entries.setdefault(vector_name, []).append(column)
        return [positions for positions in entries.values() if len(positions) > _LONGEST_SHORT_VECTOR]

    def label(self, column: int) -> str:
        """Return a column's name, or else its position as text."""
        return self.names[column] if self.names else str(column)

    def positions(self, columns: Iterable[int | str] | int | str | None, name: str = "columns") -> set[int]:
        """Return the positions of columns that are given by name or by position. `name` is for messages."""
        if columns is None:
            return set()
        if isinstance(columns, int | str):
            columns = [columns]
        n_columns = len(self.levels)
        positions = set()
        for item in columns:
            if isinstance(item, str) and item in self.names:
                positions.add(self.names.index(item))
            elif isinstance(item, int | np.integer) and not isinstance(item, bool) and -n_columns <= item < n_columns:
                positions.add(int(item) % n_columns)
            else:
                or_names = f" or names from {list(self.names[:20])}" if self.names else ""
                raise ValueError(f"Expected positions below {n_columns}{or_names} in {name}; got {item!r}.")
        return positions

    def encode(self, table: Table, name: str = "x") -> ArrayLike:
        """Return the inputs, (n, d), of a frame, a dict of columns, a list of dicts or an array.

        A missing value becomes NaN. A Series or a dict with one value for each column is one row. `name` is what
        messages call the table. Unseen levels cause a ColumnWarning. An array of numbers is taken to hold codes
        already, except that on the host, numeric levels that cannot be their own codes are replaced.
        """
        if self._is_one_row(table):
            table = [dict(table.items())]  # type: ignore[union-attr]
        if not is_table(table):
            return self._encode_array(table, name)  # type: ignore[arg-type]
        if is_traced(table):  # Traced columns cannot hold text, so their levels are codes already.
            return jnp.column_stack(self._match_columns(table, name))
        encoded = []
        for column, cells in enumerate(self._match_columns(table, name)):
            if self.levels[column] is None:
                encoded.append(numbers_in(cells, self.label(column), name))
            else:
                encoded.append(self._encode_category(column, cells))
        return np.column_stack(encoded)

    def recode(self, x: Array, source: "Schema") -> Array:
        """Return inputs that the schema `source` encoded, (n, d), as this schema would have encoded them.

        If either schema has no names, x is returned unchanged. A code that `source` does not list is also unchanged.
        It works under jit.
        """
        if self == source or not (self.names and source.names):
            return x
        if lacking := [heading for heading in self.names if heading not in source.names]:
            raise ValueError(f"One belief needs the columns {lacking[:10]}, and the other was fitted without them.")
        source_columns = [source.names.index(heading) for heading in self.names]
        x = x[:, np.array(source_columns)]
        for column, source_column in enumerate(source_columns):
            source_levels = source.levels[source_column]
            if source_levels is not None:
                old_codes = np.array(source.codes[source_column], np.float32)
                new_codes = self._look_up_codes(column, source_levels).astype(x.dtype)
                matches = x[:, column, None].astype(jnp.float32) == old_codes
                recoded = jnp.where(matches.any(1), jnp.asarray(new_codes)[matches.argmax(1)], x[:, column])
                x = x.at[:, column].set(recoded)
        return x

    def source(self, rows: Table, name: str) -> Source:
        """Return a reader of the rows, whose `read(start, stop)` gives that range of them, encoded.

        A numeric array may stay on disk, and is encoded as it is read. Any other table is encoded whole, at once.
        """
        if is_table(rows):
            return Source(self.encode(rows, name), name)
        if not self.categories:
            return Source(rows, name)
        return Source(rows, name, convert=lambda block: self._encode_array(block, name))

    def _levels_of(self, column: int) -> tuple[str, ...]:
        """Return a column's levels. A numeric column has none."""
        return self.levels[column] or ()

    def _codes_of(self, column: int) -> tuple[float, ...]:
        """Return the codes of a column's levels. A numeric column has none."""
        return self.codes[column] or ()

    def _is_one_row(self, table: Any) -> bool:
        """Say whether a table is a pandas Series whose index names every column that is not optional."""
        if not self.names or not hasattr(table, "iloc") or table.ndim != 1:
            return False
        # A Series with an integer index is probably a column, unless it has exactly one entry for each name.
        is_numbered = table.index.dtype.kind in "iu"
        if is_numbered and len(table) != len(self.names):
            return False
        return set(self.names) <= {*map(str, table.index), *self.optional}

    def _match_columns(self, table: Table, name: str) -> list[Column]:
        """Return a table's columns in this schema's order: by name if both have names, and otherwise by position.

        When matching by name, other columns are ignored, and an `optional` column that the table lacks is all NaN.
        """
        columns = input_columns(table, name)
        if not (self.names and has_column_names(table)):
            self._check_column_count(len(columns), name)
            return list(columns.values())
        n_rows = len(next(iter(columns.values()), ()))
        columns = dict.fromkeys(self.optional, np.full(n_rows, np.nan)) | columns
        if lacking := [heading for heading in self.names if heading not in columns]:
            raise ValueError(
                f"{name} lacks the columns {lacking[:10]}, which were fitted. It has {list(columns)[:20]}."
            )
        return [columns[heading] for heading in self.names]

    def _check_column_count(self, n_columns: int, name: str) -> None:
        if n_columns != len(self.levels):
            raise ValueError(f"Expected {name} with {len(self.levels)} columns, like the first table; got {n_columns}.")

    def _collect_levels(self, table: Table, name: str, seen_levels: dict[int, set[str]]) -> None:
        """Add a table's levels to the sets in `seen_levels`, which has a set for each categorical column."""
        # Each block is some of the rows, and is indexed by a column's position.
        blocks: Iterable[Any]
        if is_table(table):
            blocks = [self._match_columns(table, name)]
        else:
            reader = Source(table, name)
            self._check_column_count(reader.shape[1], name)
            if not seen_levels:  # Rows on disk need not be read at all.
                return
            if isinstance(table, jax.Array) and len(table):  # Only the distinct values leave the device.
                blocks = [{column: distinct_values(table, column) for column in seen_levels}]
            else:
                blocks = (block.T for block in reader.blocks())
        for block in blocks:
            for column, levels in seen_levels.items():
                spellings, _ = factorise(block[column])
                levels.update(spellings)

    def _look_up_codes(self, column: int, spellings: Sequence[str]) -> np.ndarray:
        """Return the code of each spelling, with NaN for a missing value and `unseen_code` for an unseen level.

        If the column's levels are their own codes, an unseen number is its own code too.
        """
        code_of = dict(zip(self._levels_of(column), self._codes_of(column), strict=True))
        code_of |= {_respell_date(level): code for level, code in code_of.items() if re.fullmatch(_FULL_DATE, level)}
        code_of[""] = math.nan
        unseen = unseen_code(self._codes_of(column))
        if self._codes_are_values(column):
            return np.array([code_of.get(level, level_value(level, otherwise=unseen)) for level in spellings], float)
        return np.array([code_of.get(level, unseen) for level in spellings], float)

    def _codes_are_values(self, column: int) -> bool:
        """Say whether a column holds numbers, or levels that are their own codes."""
        return self.levels[column] is None or self.codes[column] == tuple(map(level_value, self._levels_of(column)))

    def _encode_category(self, column: int, cells: Column) -> np.ndarray:
        """Return the code of each cell, (n,), in float32, and warn of unseen levels."""
        spellings, positions = factorise(cells)  # Row i has the level spellings[positions[i]].
        codes = self._look_up_codes(column, spellings).astype(np.float32)
        is_unseen = ~np.isnan(codes) & ~np.isin(codes, np.array(self.codes[column], np.float32))
        self._warn_of_unseen(column, [spellings[position] for position in np.flatnonzero(is_unseen)])
        return codes[positions]

    def _encode_array(self, rows: ArrayLike, name: str) -> ArrayLike:
        """Warn of unseen levels in an array of numbers, and replace long numbers by their codes.

        A JAX array is only checked, and a traced one not even checked. An array of the wrong shape is returned as it
        is, for the caller to refuse.
        """
        if not self.categories or is_traced(rows):
            return rows
        if isinstance(rows, jax.Array):
            n_columns = rows.shape[1] if rows.ndim > 1 else 1
            if rows.size and n_columns == len(self.levels):
                for column in self.categories:
                    self._warn_of_unlisted_codes(column, distinct_values(rows, column))
            return rows
        array = host_array(rows, name)
        if array.ndim == 1:
            array = array[:, None]
        if array.shape[1:] != (len(self.levels),):
            return rows
        replaced = {}
        for column in self.categories:
            if self._has_long_numbers(column):
                replaced[column] = self._encode_long_numbers(column, array[:, column])
            else:
                self._warn_of_unlisted_codes(column, array[:, column])
        if not replaced:
            return rows
        return np.column_stack([replaced.get(column, cells) for column, cells in enumerate(array.T)])

    def _has_long_numbers(self, column: int) -> bool:
        """Say whether a categorical column's levels are all numbers, but cannot be their own codes."""
        values = [level_value(level) for level in self._levels_of(column)]
        return bool(np.isfinite(values).all()) and not can_be_codes(values)

    def _encode_long_numbers(self, column: int, cells: np.ndarray) -> np.ndarray:
        """Return the cells' codes. A cell that is a code already stays, so that encoding twice changes nothing."""
        values = [level_value(level) for level in self._levels_of(column)]
        is_code = np.isin(cells.astype(float), np.setdiff1d(self._codes_of(column), values))
        codes = cells.astype(np.float32)
        codes[~is_code] = self._encode_category(column, cells[~is_code])
        return codes

    def _warn_of_unlisted_codes(self, column: int, codes: np.ndarray) -> None:
        """Warn of the unseen levels in a column that is encoded already: those whose codes the schema lacks."""
        codes = codes.astype(np.float32)
        is_unseen = np.isfinite(codes) & ~np.isin(codes, np.array(self.codes[column], np.float32))
        self._warn_of_unseen(column, np.unique(codes[is_unseen]).tolist())

    def _warn_of_unseen(self, column: int, levels: Sequence[object]) -> None:
        if levels:
            warn(
                f"Column {self.label(column)!r} has the levels {levels[:10]}, which were in neither x nor the pool. "
                "Nothing is known of them.",
                ColumnWarning,
            )


def _refuse_numbers_as_text(cells: Column, heading: str | int) -> None:
    """Raise if a column of text is mostly numbers, since it would otherwise become categorical by mistake."""
    culprit = find_number_as_text(cells)
    if culprit is not None:
        row, cell = culprit
        problem = f"has the text {cell!r} in column {heading!r}, where most cells look like numbers"
        advice = f"Convert it to numbers, with NaN for a gap, or pass categorical=[{heading!r}] if they are levels"
        raise RowError(f"Row {row} {problem}. {advice}.", [row], problem)


def _respell_date(level: str) -> str:
    """Spell a date that is written in full as `spelling` would spell that moment."""
    has_zone = re.search(r"[+-]\d\d:\d\d$", level)
    return spelling(datetime.datetime.fromisoformat(level) if has_zone else np.datetime64(level))
