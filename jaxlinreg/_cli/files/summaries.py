"""Refuse a table that closes with rows such as Mean and SD, which would otherwise be fitted as runs.

A *caption* is a cell such as "Mean" that names a summary row. `tidy` normalises a text's spaces and Unicode form, and
`key_of` folds its case too. A `key` is a column's name in that form. Each check's minimum number of rows is empirical.
"""

import re
from collections.abc import Callable

import numpy as np

from ..messages import UserError
from .table import NOTES_KEY, Table, key_of, tidy

# Summaries are looked for in this many rows at the end.
_CLOSING_ROWS = 12
_SUMMARY_WORD = (
    r"(grand )?totals?|sum|average|avg|mean|median|variance|s\.?d|s\.?e\.?m|%? ?rsd"
    r"|st(d|andard)?\.? ?(dev(iation)?|err(or)?)"
)
# One of these alone may be an ordinary categorical value, so it takes two such rows to make a summary.
_AMBIGUOUS_WORD = r"min(imum)?|max(imum)?|n|count|range|std|se|cv"


def refuse_summary_rows(table: Table) -> None:
    """Raise if the last rows look like summaries of the others, by their words or by their numbers."""
    if len(table) < 2:
        return
    for key in table.columns:
        if table.is_text(key) and not re.fullmatch(NOTES_KEY, key):  # A column of notes may say anything.
            _refuse_words_after_numbered_runs(table, key)
    _refuse_totals(table)
    _refuse_captioned_rows(table)


def _refuse_words_after_numbered_runs(table: Table, key: str) -> None:
    """Raise if a column gives each run a number of its own, such as 7 or R7, and then has a summary's caption.

    An unknown word counts as a caption too, if the column ends in a word, and either the runs' names are digits alone
    or the first row after the runs holds the means of the columns.
    """
    cells = table.columns[key]
    closing_rows = range(max(len(table) - _CLOSING_ROWS, 0), len(table))
    # A word starts with a letter, and has no digit before its end or an opening bracket, as in "Mean (n=3)".
    word_rows = [row for row in closing_rows if re.match(r"[^\W\d][^0-9]*($|\()", tidy(cells[row]))]
    if not word_rows:
        return
    n_runs = word_rows[0]
    if n_runs < 3 or not all(re.search("[0-9]", cell) for cell in cells[:n_runs]):
        return
    run_names = [tidy(cell) for cell in cells[:n_runs]]
    if len(set(run_names)) < len(run_names):
        return
    for row in word_rows:
        if re.search(rf"\b({_SUMMARY_WORD})\b|^(min|max)(imum)?\W*$", key_of(cells[row])):
            raise _summary_error(table, row, key)
    # The word may be in another language. It is suspect below digits alone, or beside the means of the columns.
    are_only_digits = all(map(str.isdecimal, run_names))
    if word_rows[-1] == len(table) - 1 and (are_only_digits or _count_matching_columns(table, n_runs, np.mean) > 1):
        raise UserError(
            f"{table.place(n_runs, key)}: {tidy(cells[n_runs])!r} follows numbered rows. If it is a summary, "
            "remove it. If it is a run, give it a number too."
        )


def _refuse_totals(table: Table) -> None:
    """Raise if the last row's numbers are the totals of their columns, whether or not the row has a caption."""
    # One column may add up by chance, so it takes two.
    if len(table) > 4 and _count_matching_columns(table, len(table) - 1, np.sum) > 1:
        raise UserError(
            f"{table.path}, row {len(table)}: each number is the total of its column. If it is a summary, remove it. "
            "If it is a run, move it further up."
        )


def _refuse_captioned_rows(table: Table) -> None:
    """Raise if the last rows have captions, in their first filled cells, that occur only once in their column.

    One clear caption, such as "Mean", is enough. Ambiguous ones, such as "Min" and "Max", count only if there are two,
    in a table of five rows or more. The search goes up from the last row, and continues only past ambiguous captions.
    """
    n_ambiguous = 0
    for row in reversed(range(len(table))[-_CLOSING_ROWS:]):
        # This is the column of the row's first filled cell, or "" if it has none.
        key = next((key for key, cells in table.columns.items() if str(cells[row]).strip()), "")
        if key not in table.columns or not table.is_text(key):
            return
        cell = table.columns[key][row]
        caption = key_of(cell)
        # The word may have more after it, as in "Mean (n=3)" or "Mean ± SD".
        if re.fullmatch(rf"({_SUMMARY_WORD})\W*(\(.*\)|± ?\w+)?", caption) and _occurs_once(table, key, cell):
            raise _summary_error(table, row, key)
        if not re.fullmatch(rf"({_AMBIGUOUS_WORD})\W*", caption):
            return
        if _occurs_once(table, key, cell):
            n_ambiguous += 1
        if n_ambiguous > 1 and len(table) > 4:
            raise _summary_error(table, row, key)


def _occurs_once(table: Table, key: str, cell: str) -> bool:
    return bool((table.columns[key] == cell).sum() == 1)


def _count_matching_columns(table: Table, row: int, summarise: Callable[[np.ndarray], float]) -> int:
    """Count the columns whose number in this row equals `summarise` of those above, to about four significant digits.

    Return 0 if any of the row's numbers differs. A number that also occurs above, or whose column is constant, may
    agree by chance, so it is not counted.
    """
    count = 0
    for key, cells in table.columns.items():
        # The text of a whole column is parsed only if this cell is a number.
        if table.is_text(key) and table.plain_number(tidy(cells[row])) is None:
            continue
        numbers = table.numbers_or_nan(key)
        if not np.isfinite(numbers[row]):
            continue
        above = numbers[:row][np.isfinite(numbers[:row])]
        if len(above) == 0 or not np.isclose(numbers[row], summarise(above), rtol=5e-4, atol=0):
            return 0
        if np.ptp(above) > 0 and numbers[row] not in above:
            count += 1
    return count


def _summary_error(table: Table, row: int, key: str) -> UserError:
    caption = tidy(table.columns[key][row])
    return UserError(f"{table.place(row, key)}: {caption!r} looks like a summary, not a run. Remove the summary rows.")
