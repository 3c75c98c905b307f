"""Closing rows such as Mean and SD, which would be fitted as runs."""

import re
from collections.abc import Callable

import numpy as np

from ..messages import UserError
from .table import NOTES, Table, key_of, tidy

_CLOSING_ROWS = 12
_SUMMARY = (
    r"(grand )?totals?|sum|average|avg|mean|median|variance|s\.?d|s\.?e\.?m|%? ?rsd"
    r"|st(d|andard)?\.? ?(dev(iation)?|err(or)?)"
)
# These may follow a summary, and alone may be a level.
_LESSER_SUMMARY = r"min(imum)?|max(imum)?|n|count|range|std|se|cv"


def check_for_summaries(table: Table) -> None:
    if len(table) < 2:
        return
    labelled = [key for key in table.columns if table.is_text(key)]
    for key in labelled:
        if not re.fullmatch(NOTES, key):
            _check_names_of_runs(table, key)
    _check_for_totals(table)
    lesser = 0
    for row in range(len(table))[: -_CLOSING_ROWS - 1 : -1]:
        key = next((key for key, cells in table.columns.items() if str(cells[row]).strip()), "")
        if key not in labelled:
            break
        cell = table.columns[key][row]
        label = key_of(cell)
        if re.fullmatch(rf"({_SUMMARY})\W*(\(.*\)|± ?\w+)?", label) and (table.columns[key] == cell).sum() == 1:
            raise _refusal(table, row, key)
        if not re.fullmatch(rf"({_LESSER_SUMMARY})\W*", label):
            break
        lesser += (table.columns[key] == cell).sum() == 1
        if lesser > 1 and len(table) > 4:
            raise _refusal(table, row, key)


def _refusal(table: Table, row: int, key: str) -> UserError:
    label = tidy(table.columns[key][row])
    return UserError(f"{table.place(row, key)}: {label!r} looks like a summary, not a run. Remove the summary rows.")


def _check_names_of_runs(table: Table, key: str) -> None:
    """In a column that gives each run a number of its own, such as 7 or R7, a closing word stands out."""
    cells = table.columns[key]
    start = max(len(table) - _CLOSING_ROWS, 0)
    words = [row for row in range(start, len(table)) if re.match(r"[^\W\d][^0-9]*($|\()", tidy(cells[row]))]
    if not words or words[0] < 3 or not all(re.search("[0-9]", cell) for cell in cells[: words[0]]):
        return
    names = [tidy(cell) for cell in cells[: words[0]]]
    if len(set(names)) < len(names):
        return
    for row in words:
        if re.search(rf"\b({_SUMMARY})\b|^(min|max)(imum)?\W*$", key_of(cells[row])):
            raise _refusal(table, row, key)
    is_numbered = all(map(str.isdecimal, names))
    if words[-1] == len(table) - 1 and (is_numbered or _count_summaries(table, words[0], np.mean) > 1):
        raise UserError(
            f"{table.place(words[0], key)}: {tidy(cells[words[0]])!r} follows numbered rows. If it is a summary, "
            "remove it. If it is a run, give it a number too."
        )


def _count_summaries(table: Table, row: int, summary: Callable[[np.ndarray], float]) -> int:
    """How many of a row's numbers summarise those above them, to four digits. It is 0 if any other does not."""
    count = 0
    for key, cells in table.columns.items():
        if table.is_text(key):
            if not table.plain_number(tidy(cells[row])):
                continue
            codes, texts = table.distinct(key)
            cells = np.array([float(table.plain_number(text) or "nan") for text in texts])[codes]
        above = cells[:row][np.isfinite(cells[:row])]
        if np.isfinite(cells[row]) and not (len(above) and np.isclose(cells[row], summary(above), 5e-4, 0)):
            return 0
        count += bool(np.isfinite(cells[row]) and np.ptp(above) > 0 and cells[row] not in above)
    return count


def _check_for_totals(table: Table) -> None:
    """In any language, and with no label at all."""
    if len(table) > 4 and _count_summaries(table, len(table) - 1, np.sum) > 1:
        raise UserError(
            f"{table.path}, row {len(table)}: each number is the total of its column. If it is a summary, remove it. "
            "If it is a run, move it further up."
        )
