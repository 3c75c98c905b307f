"""Decide which columns are the model's inputs, and tell the user why each of the others is left out.

Flags take priority. A column that no flag names is an input unless it looks like an identifier, notes, the
command's own earlier output, or another result. Columns are known by their keys (tidied, case-folded names), and
`responses` are the keys of the measured columns to model, which messages call targets or results. The first of the
`tables` is the main one: the past runs if there are any, and otherwise the candidates.
"""

import argparse
import re

import numpy as np
import pandas as pd

from ..files.table import FACTORS_SOURCE_NAME, MANY_LEVELS, NOTES_KEY, Table, key_of
from ..messages import UserError, one_value_each, quote_list, say
from .column_types import check_guessed_levels, looks_numeric
from .hints import check_text_column, is_named_like_a_result, reader_hint, refuse_row_numbers, warn_of_measured_inputs

#: `design` writes its blocks, or the whole plots of a split-plot design, in columns with these names.
BLOCK = "block"
WHOLE_PLOT = "whole_plot"
# This matches the keys of the columns that the command adds to a table, with "_new" after a name that was taken.
_OUTPUT_KEY = r"(row|score|chance|probability|(prediction|std|low|high)(_.*)?)(_new)*"
# This matches the keys of columns that name or number the rows. Its first alternative is the empty name.
_IDENTIFIER_KEY = (
    r"|#|no\.?|nr\.?|index|unnamed: [0-9]+|row|(.*[ _.-])?id"
    r"|(run|sample|entry|exp(eriment)?|trial)[ _.-]?(id|no\.?|number|#|order)?"
)


def named_keys(values: list[str], tables: list[Table], missing_ok: bool = False) -> list[str]:
    """Return the keys of the columns that the values of a repeated flag name.

    A value is split at its commas, unless it is itself a column's name. The name of a column of lists stands for all
    its entries. A name that no table has is an error, unless `missing_ok`.
    """

    def exists(name: str) -> bool:
        return any(key_of(name) in table.columns for table in tables)

    def entries_of(name: str) -> list[str]:
        """Return the keys of the columns that a column of lists, such as an embedding, was split into."""
        return [key for table in tables for key, vector in table.vectors.items() if key_of(vector) == key_of(name)]

    keys = []
    for value in values:
        names = [value] if exists(value) or entries_of(value) else value.split(",")
        for name in names:
            if entries := entries_of(name):
                keys += entries
            else:
                keys.append(key_of(name) if exists(name) or missing_ok else tables[0].find(name))
    return list(dict.fromkeys(keys))


def reader_columns(tables: list[Table], options: argparse.Namespace) -> dict[str, str]:
    """Map the key of each column of molecules to "smiles", and that of each column of sequences to "sequence"."""
    pairs = [(key, flag) for flag in ("smiles", "sequence") for key in named_keys(getattr(options, flag), tables)]
    return one_value_each("--smiles and --sequence", pairs)


def noise_columns(options: argparse.Namespace, responses: list[str]) -> dict[str, str]:
    """Map the key of each response that --noise names to the key of the column that holds its standard deviations."""
    pairs = []
    for text in getattr(options, "noise", []):
        response, _, column = map(key_of, text.rpartition("="))
        if not response and len(responses) == 1:
            response = responses[0]
        if response not in responses:
            raise UserError(
                f"Say which result each --noise is about, as RESULT=COLUMN. The results are {quote_list(responses)}."
            )
        pairs.append((response, column))
    return one_value_each("--noise", pairs)


def block_column(table: Table, options: argparse.Namespace) -> str:
    """Return the key of the past runs' column of blocks, such as days or batches, or "" if there is none.

    Without --block, a column called "block" or "blocks" is used if it holds text, or the integers from 1 up (zeros and
    empty cells aside). It must not be named by --columns, --ignore, --categorical or --factor.
    """
    if options.block:
        return table.find(options.block)
    claimed = [*options.columns, *options.ignore, *options.categorical]
    claimed += [factor.partition("=")[0] for factor in getattr(options, "factor", [])]
    for key in {BLOCK, "blocks"} & set(table.columns) - set(named_keys(claimed, [table], missing_ok=True)):
        cells = {cell.removesuffix(".0") for cell in table.distinct_cells(key)} - {"", "0"}
        counts_from_one = cells == {str(number + 1) for number in range(len(cells))}
        if counts_from_one or not looks_numeric(key, [table]):
            return key
    return ""


def choose_inputs(tables: list[Table], responses: list[str], options: argparse.Namespace) -> dict[str, bool]:
    """Return the inputs' keys, each with whether it is categorical. Molecules and sequences count as categorical.

    With --factor, the inputs are the factors. Otherwise, with --columns, they are the columns that it, --smiles and
    --sequence name. Otherwise every column is judged by its look. It also prints why columns are left out, and warns of
    doubtful inputs.
    """
    main = tables[0]
    listed = named_keys(options.columns, tables)
    ignored = named_keys(options.ignore, tables)
    categorical = named_keys(options.categorical, tables)
    readers = reader_columns(tables, options)
    categorical += readers
    if both := set(responses) & {*listed, *categorical}:
        raise UserError(f"The target, {both.pop()!r}, cannot also be an input.")

    has_results = bool(responses) and responses[0] in main.columns
    block = block_column(main, options) if has_results else ""
    left_out = {*responses, *ignored}
    if block:
        say(f"Column {main.names[block]!r} holds blocks, each of which shifts its runs' results.")
        left_out.add(block)
    left_out.update(noise_columns(options, responses).values())

    # If the candidates come from --factor, the factors are the only inputs, whatever they are called.
    if factors := [key for table in tables if table.path == FACTORS_SOURCE_NAME for key in table.columns]:
        _warn_of_columns_beside_factors(tables, {*factors, *left_out})
        listed = factors
    elif listed:
        listed += readers
    left_out |= _key_of_flag(options, "cost") - set(listed)  # A cost is an input only if it is listed as one.

    keys = listed if listed else [key for table in tables for key in table.columns]
    has_other_use = left_out | _key_of_flag(options, "per")
    may_be_empty = getattr(options, "fill_missing", False)
    inputs = {}
    for key in dict.fromkeys(keys):
        if key in left_out:
            continue
        if listed or key in categorical or _accept_unflagged_column(key, tables, responses, has_other_use):
            _check_in_every_table(key, tables)
            inputs[key] = key in categorical or _is_categorical(key, tables, may_be_empty)
    if not inputs:
        # Each hint suggests --smiles or --sequence for a column that looks like them, and is otherwise "".
        hints = [reader_hint(key, [main]) for key in main.columns]
        advice = next(filter(None, hints), "Name them with --columns, or with --categorical for levels.")
        raise UserError(f"No input columns are left. {advice}")

    if not listed:
        for key, is_categorical in inputs.items():
            if not is_categorical and len(inputs) > 1:
                refuse_row_numbers(key, tables)
        if has_results and len(tables) == 1:
            warn_of_measured_inputs(main, inputs, responses)
    return inputs


def _key_of_flag(options: argparse.Namespace, flag: str) -> set[str]:
    """Return the key of the one column that a flag names, in a set that is empty if the flag is not given."""
    name = getattr(options, flag, None)
    return {key_of(name)} if name else set()


def _warn_of_columns_beside_factors(tables: list[Table], accounted_for: set[str]) -> None:
    """Warn of the past runs' columns that look like inputs, but that no --factor describes."""
    main, *others = tables
    names = [
        name
        for key, name in main.names.items()
        if key not in accounted_for and not _why_not_an_input(key, having=[main], lacking=others, main=main)
    ]
    if names:
        say(f"warning: {quote_list(names)} in {main.path} is not a --factor, so the model leaves it out.")


def _accept_unflagged_column(key: str, tables: list[Table], responses: list[str], has_other_use: set[str]) -> bool:
    """Say whether a column that no flag names is an input. If it is not, tell the user why.

    `has_other_use` holds the keys of the columns that have another role, such as responses and costs.
    """
    having = [table for table in tables if key in table.columns]
    lacking = [table for table in tables if key not in table.columns]
    name = having[0].names[key]
    if not lacking and not looks_numeric(key, having) and not re.fullmatch(_IDENTIFIER_KEY, key):
        check_text_column(key, having)  # This refuses numbers with units, and warns of dates and the like.
    if reason := _why_not_an_input(key, having, lacking, tables[0]):
        subject = f"Column {name!r}" if name else "The column with no name"
        say(f"{subject} is not an input: {reason}.")
        return False
    if _is_another_result(key, tables, responses):
        for table in lacking:
            _refuse_if_renamed(key, tables[0], table, has_other_use)
        say(f"warning: Column {name!r} is known only for finished runs, so it is left out. See --columns.")
        return False
    return True


def _check_in_every_table(key: str, tables: list[Table]) -> None:
    """Raise if some table lacks this input."""
    having = next(table for table in tables if key in table.columns)
    for table in tables:
        if key not in table.columns:
            raise UserError(
                f"Column {having.names[key]!r} is in {having.path} but not in {table.path}, whose header is "
                f"{quote_list(table.names.values())}. Give it the same name in both, or pass --ignore "
                f"{having.names[key]!r}. If that is not the header, pass --skip-rows FILE=N."
            )


def _is_categorical(key: str, tables: list[Table], may_be_empty: bool) -> bool:
    """Say whether an input is declared or guessed to be categorical. If guessed, raise at a level that looks wrong.

    Unless `may_be_empty`, an empty cell counts as wrong.
    """
    if any(key in table.categorical for table in tables):
        return True
    if looks_numeric(key, tables):
        return False
    check_guessed_levels(key, tables, may_be_empty)
    return True


def _why_not_an_input(key: str, having: list[Table], lacking: list[Table], main: Table) -> str | None:
    """Return a reason to leave a column out, or None. `having` and `lacking` are the tables with it and without it."""
    if _is_earlier_output(key, having, lacking):
        return "it comes from an earlier output"
    if key == WHOLE_PLOT or (key == BLOCK and lacking):
        return "it groups the runs of a design"
    if key not in main.columns:
        return f"{main.path} does not have it"
    if all(table.array is not None for table in having):  # Every column of a .npy file is an input.
        return None
    if all(table.is_empty(key).all() for table in having):
        return "it is empty"
    override = "pass --columns or --categorical to use it"
    if re.fullmatch(NOTES_KEY, key):
        return f"it holds notes; {override}"
    is_numeric = looks_numeric(key, having)
    is_named_like_an_identifier = re.fullmatch(_IDENTIFIER_KEY, key) is not None
    if is_numeric and not is_named_like_an_identifier:
        return None
    longest = max(having, key=len)
    filled = longest.columns[key][~longest.is_empty(key)]
    is_nearly_unique = len(pd.unique(filled)) >= 0.9 * len(filled)  # The share is empirical.
    if is_nearly_unique and is_named_like_an_identifier:
        return f"it identifies the rows; {override}"
    if not is_numeric and 2 * len(filled) < len(longest):
        return f"it is text and mostly empty, like notes; {override}"
    if not is_numeric and is_nearly_unique and len(longest) >= MANY_LEVELS:
        return f"its text differs in nearly every row, like an identifier; {override}"
    return None


def _is_earlier_output(key: str, having: list[Table], lacking: list[Table]) -> bool:
    """Say whether the command itself added this column, to a table that has now come back with results."""
    # Where the user's table had a column of that name already, ours came with a suffix.
    if any(f"{key}_new" in table.columns for table in having):
        return False
    # An output has "prediction" beside "std", or for classes beside "probability".
    if any("prediction" in table.columns and {"std", "probability"} & set(table.columns) for table in having):
        return re.fullmatch(_OUTPUT_KEY, key) is not None
    # With no such sign, a column with one of our names is taken for ours only if some table lacks it.
    return bool(lacking) and key in ("row", "prediction", "std", "score")


def _is_another_result(key: str, tables: list[Table], responses: list[str]) -> bool:
    """Say whether a numeric column looks like another measured result, because its empty cells match a response's.

    It must have an empty cell in some table, or be missing from one. In each such table it must be filled in exactly
    the rows where the first response is.
    """
    if not responses or key not in tables[0].columns or not looks_numeric(key, tables[:1]):
        return False
    has_gaps = False
    for table in tables:
        is_filled = _mark_filled(table, key)
        if not is_filled.all():
            if (is_filled != _mark_filled(table, responses[0])).any():
                return False
            has_gaps = True
    return has_gaps


def _mark_filled(table: Table, key: str) -> np.ndarray:
    """Mark the rows that have something in this column. If the table lacks the column, no row is marked."""
    return ~table.is_empty(key) if key in table.columns else np.zeros(len(table), bool)


def _refuse_if_renamed(key: str, runs: Table, lacking: Table, has_other_use: set[str]) -> None:
    """Raise if a table that lacks a numeric column of the runs seems to have it under another name.

    The sign is a numeric column that only `lacking` has. If `key` is named like a result, such as "yield", one of the
    two names must also contain the other. Columns in `has_other_use`, such as costs, are not considered.
    """
    for extra in lacking.columns:
        if extra in runs.columns or extra in has_other_use:
            continue
        is_numeric = looks_numeric(extra, [lacking])
        is_numeric_input = is_numeric and not _why_not_an_input(extra, having=[lacking], lacking=[], main=lacking)
        if is_numeric_input and (not is_named_like_a_result(key) or key in extra or extra in key):
            raise UserError(
                f"Column {runs.names[key]!r} is in {runs.path} but not in {lacking.path}, which has "
                f"{lacking.names[extra]!r} instead. If they are one input, give it the same name in both. If not, pass "
                f"--ignore {runs.names[key]!r}."
            )
