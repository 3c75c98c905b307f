"""Read the measured columns (responses) of past runs, and what the flags say about them.

A *result* is a run's value of a response. It is NaN where its cell is empty, and infinite where the run failed. With
--classify, it is the position of the run's class in a list of the classes. Columns are known by their keys (tidied,
case-folded names). `table.find` turns a name or a key into the key, and raises if the table lacks that column.
"""

import argparse
import re
from collections.abc import Sequence

import numpy as np

from ..files.table import NUMBER, Table, key_of
from ..messages import UserError, one_value_each, quote_list, say
from .encoding import check_positive


def response_names(options: argparse.Namespace, quantities: list[str]) -> list[str]:
    """Return the names of the responses: `quantities`, the numeric ones, or else the one column of --classify."""
    if options.classify and (quantities or getattr(options, "noise", None)):
        raise UserError("--classify takes the place of a target, and goes with no other, and no --noise.")
    return [options.classify] if options.classify else quantities


def read_results(
    table: Table,
    key: str,
    options: argparse.Namespace,
    about_empty: str,
    *,
    log: bool = False,
    classes: Sequence[str] = (),
) -> np.ndarray:
    """Return one response's results, (n,), with no logarithm taken, and tell the user which rows have none.

    With --classify, each result is the position of the row's class in `classes`, as a float.

    Args:
        table: the runs.
        key: the response.
        options: the flags.
        about_empty: a clause that tells the user what becomes of the rows whose cell is empty.
        log: whether the response is on a log scale, and so must be above zero.
        classes: the list of classes, for --classify.
    """
    value_of_word = _read_result_words(options)
    if options.classify:
        position_of = {name: float(position) for position, name in enumerate(classes)}
        results = np.array([position_of.get(name, np.nan) for name in _class_of_each_row(table, key)])
    else:
        results = table.numbers(table.find(key), may_be_empty=True, is_input=False, words=value_of_word)
        # --failed "" gives empty cells a value. `numbers` applies that only in a column that is stored as text.
        if "" in value_of_word:
            results = np.where(table.is_empty(table.find(key)), value_of_word[""], results)
    if log:
        check_positive(table, key, results)
    for is_lacking, meaning in ((np.isnan(results), about_empty), (np.isinf(results), "those runs failed")):
        if is_lacking.any():
            rows = quote_list((np.flatnonzero(is_lacking) + 1).tolist(), max_shown=8)
            say(f"{table.path} has no {table.names[key]!r} in {is_lacking.sum():,} rows ({rows}): {meaning}.")
    return results


def find_classes(tables: Sequence[Table], key: str) -> list[str]:
    """Return the classes that the tables have in a column, sorted, and spelt as levels, such as "2" for 2.0."""
    return sorted({name for table in tables for name in _class_of_each_row(table, key)} - {""})


def read_deviations(table: Table, name: str) -> np.ndarray:
    """Return a column of known standard deviations, (n,), with 0 where the cell is empty and the noise is unknown."""
    key = table.find(name)
    values = np.nan_to_num(table.numbers(key, may_be_empty=True, is_input=False))
    if (values < 0).any():
        raise UserError(f"{table.place(int(values.argmin()), key)}: a standard deviation cannot be {values.min():g}.")
    return values


def read_label_ranges(options: argparse.Namespace, keys: list[str]) -> dict[str, tuple[float, float]]:
    """Return each --label-range as (low, high) by its response's key, with no logarithm taken. An open end is ±∞."""
    pairs = []
    for text in getattr(options, "label_range", ()):
        match = re.fullmatch(rf"(?:(.+)=)?\s*({NUMBER})?\s*:\s*({NUMBER})?\s*", text)
        name, low_text, high_text = match.groups() if match else (None, None, None)
        low = float(low_text) if low_text else -np.inf
        high = float(high_text) if high_text else np.inf
        if not (low_text or high_text) or not low < high:
            raise UserError(f"Expected --label-range LOW:HIGH or RESULT=LOW:HIGH, with LOW < HIGH; got {text!r}.")
        names_no_response = (key_of(name) not in keys) if name else (len(keys) > 1)
        if options.classify or names_no_response:
            raise UserError(f"--label-range {text} must name one of the measured quantities, as in yield=0:100.")
        pairs.append((key_of(name) if name else keys[0], (low, high)))
    return one_value_each("--label-range", pairs)


def _read_result_words(options: argparse.Namespace) -> dict[str, float]:
    """Return the value that --read-as gives to each of its words, and infinity for each word of --failed."""
    pairs = [(key_of(word), np.inf) for word in options.failed]
    for text in options.read_as:
        match = re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text)
        if not match:
            raise UserError(f"Expected --read-as TEXT=NUMBER; got {text!r}.")
        word, number = match.groups()
        pairs.append((key_of(word), float(number)))
    return one_value_each("--failed and --read-as", pairs)


def _class_of_each_row(table: Table, key: str) -> list[str]:
    """Return each row's class, or "" if it has none yet. Raise at a fraction, or at classes differing only in case."""
    # Row i has the class names[position_of_row[i]].
    position_of_row, names = table.factorise_levels(table.find(key), may_be_empty=True)
    first_spellings: dict[str, str] = {}
    for position, name in enumerate(names):
        place = table.place(int((position_of_row == position).argmax()), key)
        first_spelling = first_spellings.setdefault(name.casefold(), name)
        if first_spelling != name:
            raise UserError(f"{place}: {name!r} differs from {first_spelling!r} only in case. Correct one.")
        if re.fullmatch(r"-?[0-9]*\.[0-9]+", name):
            raise UserError(f"{place}: {name!r} is a quantity, and not a class. Name its column with --target.")
    return [names[position] for position in position_of_row]
