"""Notice columns that look like something other than what they are read as, and warn of them or refuse them.

Columns are known by their keys (tidied, case-folded names). A `Table` holds one file's cells in `columns`, and the
names as they were typed in `names`, both by key. None of these checks changes how a column is read. Their thresholds
are empirical. `MANY_LEVELS` is the fewest distinct cells from which the look of text is judged.
"""

import itertools
import re

import numpy as np
import pandas as pd

from ..files.table import MANY_LEVELS, NOTES_KEY, NUMBER, Table
from ..messages import UserError, quote_list, say

# A column of text is judged by this many distinct cells from each table.
_SAMPLED_CELLS = 1000
# This matches a name that has a word for a measured outcome in it. The word ee is enantiomeric excess.
_RESULT_KEY = (
    r"(.*\W)?(yield|conv(ersion)?|area|(im)?purity|selectivity|recovery|ee|response|result|outcome|titer|titre)(\W.*)?"
)
# This matches text that has only the symbols of SMILES: atoms, bonds, branches and the numbers of rings.
_SMILES = r"(Cl|Br|[BCNOPSFIbcnops]|\[[^\]]+\]|[-=#$:/\\().%0-9*])+"
# This matches text such as "5 mg", "5mg dry" or "2h 30min".
_NUMBER_WITH_UNIT = rf"{NUMBER}(\w{{1,3}})? \D.*|{NUMBER}\w{{1,3}} [0-9].*"
_ADVICE_ON_UNITS = "If those are quantities, write them as plain numbers in one unit, and move the unit to the header."
# The first pattern matches text such as "pH 7.5", and the second a date. Either may be a quantity, or a name.
_ADVICE_BY_PATTERN = {
    rf"[^\W\d]{{1,12}} ?=? {NUMBER}.{{0,6}}": _ADVICE_ON_UNITS,
    r"([0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{2,4})([ T].*)?": (
        "If the date matters, write it as a number of days, or name it with --block."
    ),
}


def _is_npy_file(table: Table) -> bool:
    return table.array is not None


def _sample_cells(key: str, tables: list[Table]) -> list[str]:
    """Return some of a column's distinct cells of text that are not empty."""
    texts = (table.distinct_cells(key)[:_SAMPLED_CELLS] for table in tables if table.is_text(key))
    return [cell for cells in texts for cell in cells if cell]


def reader_hint(key: str, tables: list[Table]) -> str:
    """Return advice to pass --smiles or --sequence if a column looks like molecules or sequences, and otherwise ""."""
    cells = _sample_cells(key, tables)
    name = tables[0].names[key]
    if len(set(cells)) < MANY_LEVELS:
        return ""
    # A molecule must have a C or c, for carbon, or plain numbers would match too.
    if np.mean([bool(re.fullmatch(_SMILES, cell) and re.search("[Cc]", cell)) for cell in cells]) > 0.9:
        return f"It looks like molecules: pass --smiles {name!r}."
    # Short words of several lengths are more likely names, so short sequences must all be as long as the first.
    length_pattern = f"{{{len(cells[0])}}}" if len(cells[0]) < 9 else "{9,}"
    # A sequence is in capitals, or is DNA or RNA in lower case. It may have gaps (-), and in capitals stops (*).
    # The pattern (?=...) asks for at least three characters.
    sequence = f"(?=...)([A-Z*-]{length_pattern}|[acgtu-]{length_pattern})"
    if np.mean([bool(re.fullmatch(sequence, cell)) for cell in cells]) > 0.9:
        return f"It looks like sequences: pass --sequence {name!r}."
    return ""


def _mostly_match(pattern: str, cells: list[str]) -> bool:
    """Say whether many different cells match the pattern, and few do not."""
    matching = [cell for cell in cells if re.fullmatch(pattern, cell)]
    return len(set(matching)) >= MANY_LEVELS and len(matching) >= 0.8 * len(cells)


def check_text_column(key: str, tables: list[Table]) -> None:
    """Raise if a text column mostly holds numbers with units. Warn of molecules, sequences, dates or text like pH 7."""
    cells = _sample_cells(key, tables)
    if not cells or re.fullmatch(NOTES_KEY, key):  # A column named like "notes" or "comments" is free text.
        return
    name = tables[0].names[key]
    finding = f"Column {name!r} is text, such as {cells[0]!r}."
    if _mostly_match(_NUMBER_WITH_UNIT, cells):
        raise UserError(f"{finding} {_ADVICE_ON_UNITS} Otherwise pass --categorical {name!r} or --ignore {name!r}.")
    advice = reader_hint(key, tables)
    if not advice:
        advice = next((text for pattern, text in _ADVICE_BY_PATTERN.items() if _mostly_match(pattern, cells)), "")
    if advice:
        say(f"warning: {finding} {advice}")


def is_named_like_a_result(key: str) -> bool:
    """Say whether a column's name has a word such as "yield" or "purity" in it."""
    return re.fullmatch(_RESULT_KEY, key.replace("_", " ")) is not None


def refuse_row_numbers(key: str, tables: list[Table]) -> None:
    """Raise if a column is 1 to n or 0 to n − 1 in some table, in any order, and repeats no value in any table.

    It takes n ≥ 5. Nothing is checked if any table is a .npy file.
    """
    if any(_is_npy_file(table) for table in tables):
        return
    columns = [np.sort(table.numbers_or_nan(key)) for table in tables]
    counts_rows = any(len(values) >= 5 and values[0] in (0, 1) and (np.diff(values) == 1).all() for values in columns)
    if counts_rows and all((np.diff(values) != 0).all() for values in columns):
        name = tables[0].names[key]
        raise UserError(
            f"Column {name!r} just counts the rows. If it is an order or a label, pass --ignore {name!r}. If it is an "
            "input, name all the inputs with --columns."
        )


def warn_of_measured_inputs(table: Table, inputs: dict[str, bool], responses: list[str]) -> None:
    """Warn of numeric inputs that may be results. `inputs` says, by key, whether each is categorical.

    A result is a measured outcome, and `responses` are the keys of those that are modelled. A column is suspect if it
    is named like a result. People write results to the right of their inputs. So a column is also suspect if its values
    are mostly distinct, and it stands to the right of a response, or of all the inputs that have few values. A .npy
    file, or a table of over 100 inputs, is not checked.
    """
    if _is_npy_file(table) or len(inputs) > 100:
        return
    order = list(table.columns)
    n_values = {key: len(pd.unique(table.columns[key])) for key in inputs}
    # An input with few values was probably set by the experimenter. Columns to the right of `boundary` may be results.
    set_positions = [order.index(key) for key, count in n_values.items() if 1 < count <= max(3, 0.4 * len(table))]
    boundary = min(order.index(key) for key in responses)
    if boundary == 0:  # A table that starts with a response does not follow that custom.
        boundary = len(order)
    if len(set_positions) > 1:
        boundary = min(boundary, set_positions[-1])

    def is_suspect(key: str) -> bool:
        return is_named_like_a_result(key) or (order.index(key) > boundary and n_values[key] > 0.6 * len(table))

    suspects = [table.names[key] for key, is_categorical in inputs.items() if not is_categorical and is_suspect(key)]
    if suspects:
        say(
            f"warning: {quote_list(suspects)} may be measured, and not set. A result makes a misleading input: name "
            "the factors with --columns, or leave it out with --ignore."
        )


def remark_on_redundant_names(table: Table, categorical_keys: list[str], structures: list[str]) -> None:
    """Point out a categorical column whose levels match a column of molecules or sequences one to one.

    `structures` are the keys of the columns of molecules and sequences.
    """
    for key, structure in itertools.product(set(categorical_keys) - set(structures), structures):
        # Each row gets its cell's code, in order of first appearance, so a one-to-one match gives equal codes.
        level_codes, levels = table.factorise(key)
        structure_codes, distinct_structures = table.factorise(structure)
        if 1 < len(levels) == len(distinct_structures) < len(table) and (level_codes == structure_codes).all():
            say(
                f"Columns {table.names[key]!r} and {table.names[structure]!r} say the same, so they share its "
                f"effect and each looks less important. To keep one, pass --ignore {table.names[key]!r}."
            )


def hint_at_logarithms(name: str, results: np.ndarray) -> None:
    """Suggest --log for a response whose results are positive, skewed, and spread over more than two decades."""
    known = results[np.isfinite(results)]
    if len(known) >= 5 and known.min() > 0 and known.max() > 100 * known.min() and known.mean() > 2 * np.median(known):
        say(
            f"{name!r} is always positive and spans decades, from {known.min():.3g} to {known.max():.3g}. Its "
            f"logarithm is likely to be fitted better: pass --log {name!r}."
        )
