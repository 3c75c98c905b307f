"""Read data frames: columns are matched by name, and text becomes codes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._runtime.errors import AssumptionWarning, warn
from .._runtime.pytree import pytree, static
from .._runtime.sources import Source

UNSEEN = -1


def is_table(value: object) -> bool:
    """A data frame, or a NumPy array with text in it."""
    return hasattr(value, "columns") or (isinstance(value, np.ndarray) and value.dtype.kind in "OU" and value.ndim == 2)


def _columns_of(table: Any, name: str) -> dict[str, Any]:
    if not hasattr(table, "columns"):
        return {str(position): column for position, column in enumerate(table.T)}
    if len(set(map(str, table.columns))) < len(table.columns):
        raise ValueError(f"Expected columns with different names in {name}; got {list(table.columns)}.")
    return {str(label): table[label] for label in table.columns}


def _is_text(column: Any) -> bool:
    values = np.asarray(column)
    coded = str(getattr(column, "dtype", "")).lower().startswith("categor")
    return coded or values.dtype.kind == "U" or (values.dtype == object and any(isinstance(v, str) for v in values))


def _cells(column: Any) -> np.ndarray:
    """Text, with "" for a missing value. A whole number is spelt the same as an integer and as a float."""
    values = np.asarray(column)
    missing = np.asarray(column.isna()) if hasattr(column, "isna") else (values != values) | np.equal(values, None)  # type: ignore[call-overload]
    cells = values.astype(str)
    if values.dtype.kind == "f":
        cells = np.where(np.char.endswith(cells, ".0"), np.char.rpartition(cells, ".")[:, 0], cells)
    return np.where(missing, "", cells)


def _numbers(column: Any, label: str, name: str) -> np.ndarray:
    values = np.asarray(column)
    if values.dtype.kind in "biuf":
        return values
    if values.dtype != object or _is_text(column):
        raise TypeError(
            f"Expected numbers in column {label!r} of {name}; got {values.dtype}. Convert it or leave it out."
        )
    try:
        return np.where(_cells(column) == "", np.nan, values).astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected numbers or text in column {label!r} of {name}: {error}") from None


@pytree
class Columns:
    """The inputs' names, if they came in a table, and the levels of each that holds text, in the order of its codes."""

    names: tuple[str, ...] = static()
    levels: tuple[tuple[str, ...] | None, ...] = static()

    @classmethod
    def of(cls, x: Any, pool: Any) -> "Columns":
        if not is_table(x):
            return cls((), ())
        own = _columns_of(x, "x")
        tables = [own, *([cls(tuple(own), ())._matched(pool, "pool")] if is_table(pool) else [])]

        def levels(label: str) -> tuple[str, ...] | None:
            if not _is_text(own[label]):
                return None
            return tuple(sorted({str(cell) for table in tables for cell in np.unique(_cells(table[label]))} - {""}))

        return cls(tuple(own), tuple(map(levels, own)))

    def _matched(self, table: Any, name: str) -> dict[str, Any]:
        found = _columns_of(table, name)
        if not hasattr(table, "columns") and len(found) == len(self.names):
            return dict(zip(self.names, found.values(), strict=True))
        if lacking := [label for label in self.names if label not in found]:
            raise ValueError(f"{name} lacks the columns {lacking[:10]}, which were fitted. It has {list(found)[:20]}.")
        return found

    def encoded(self, value: Any, name: str) -> Any:
        """A table as an array, with the columns in the fitted order. Anything else is taken to be that already."""
        if not self.names or not is_table(value):
            return value
        found, parts = self._matched(value, name), []
        for label, levels in zip(self.names, self.levels, strict=True):
            if levels is None:
                parts.append(_numbers(found[label], label, name))
                continue
            cells, positions = np.unique(_cells(found[label]), return_inverse=True)
            codes = {level: code for code, level in enumerate(levels)} | {"": np.nan}
            warn_of_unseen([str(cell) for cell in cells if cell not in codes], label)
            parts.append(np.array([codes.get(cell, UNSEEN) for cell in cells], np.float32)[positions])
        return np.column_stack(parts)

    def positions(self, categorical: Iterable[int | str] | int | str | None, n_inputs: int) -> list[int]:
        """The columns that hold codes: those that `categorical` lists, and those of text."""
        chosen = {position for position, levels in enumerate(self.levels) if levels is not None}
        listed = [categorical] if isinstance(categorical, int | str) else () if categorical is None else categorical
        for item in listed:
            if isinstance(item, str) and item in self.names:
                chosen.add(self.names.index(item))
            elif isinstance(item, int | np.integer) and not isinstance(item, bool) and -n_inputs <= item < n_inputs:
                chosen.add(int(item) % n_inputs)
            else:
                names = f" or names from {list(self.names[:20])}" * bool(self.names)
                raise ValueError(f"Expected positions below {n_inputs}{names} in categorical; got {item!r}.")
        return sorted(chosen)

    def label(self, position: int) -> str:
        return self.names[position] if self.names else str(position)

    def source(self, rows: Any, name: str) -> Source:
        return Source(self.encoded(rows, name), name)


def warn_of_unseen(levels: list[Any], label: str) -> None:
    if levels:
        warn(
            f"Column {label!r} has the levels {levels[:10]}, which were in neither x nor the pool. They count as one "
            "new level, of which nothing is known.",
            AssumptionWarning,
        )
