"""Parse the *rules* (constraints) --where, --forbid, --mixture and --nonzero, and find the rows that satisfy them.

Columns are known by their keys (tidied, case-folded names). The names and levels in a rule are looked up in the table
of candidates, even when it is past runs that are being checked. `options` holds a list of texts for each rule:

    --where "a + b <= 1"            a linear limit
    --forbid NAME=LEVEL,NAME=LEVEL  a combination of levels that no run may have
    --mixture A,B,C=TOTAL           *components*, which must sum to the total
    --nonzero A,B,C=K               *ingredients*, of which at most K may be non-zero
"""

import argparse
import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..files.table import NUMBER, Table, key_of, spell_level, tidy
from ..messages import UserError, one_value_each, quote_list

# A row's components may miss their total by this fraction of it, as 0.33 + 0.33 + 0.33 does.
_MIXTURE_TOLERANCE = 0.011
# A row may exceed a --where by this fraction of its terms' summed magnitudes, so that 0.1 + 0.2 ≤ 0.3 holds.
_SUM_ROUNDING = 4e-16


def read_mixture(rule: str) -> tuple[list[str], float]:
    """Return the names of the components in one --mixture, and their total."""
    text, _, total = map(tidy, rule.rpartition("="))
    names = [tidy(name) for name in text.split(",")]
    are_different = all(names) and len(set(map(key_of, names))) == len(names) > 1
    if not (are_different and re.fullmatch(NUMBER, total) and 0 < float(total) < math.inf):
        raise UserError(f"Expected --mixture A,B,C=TOTAL, with different names and a positive total; got {rule!r}.")
    return names, float(total)


def read_nonzero(rule: str) -> tuple[list[str], int]:
    """Return the keys of the ingredients in one --nonzero, and how many of them may be non-zero in a run."""
    text, _, count = map(tidy, rule.rpartition("="))
    if not (all(map(tidy, text.split(","))) and count.isdecimal() and int(count) > 0):
        raise UserError(f"Expected --nonzero A,B,C=K, with a whole K of 1 or more; got {rule!r}.")
    return list(dict.fromkeys(map(key_of, text.split(",")))), int(count)


def read_forbid(rule: str, candidates: Table, any_value_keys: Sequence[str] = ()) -> dict[str, str]:
    """Return {column's key: level} for one --forbid, with each level as the candidates spell it.

    Some candidate must have that level, except in the columns of `any_value_keys`, where any value may be named. Raise
    if the rule gives one column two different levels.
    """
    pairs = []
    for clause in re.split(r",(?=[^,=]*=)", rule):  # A level may itself hold a comma.
        name, _, value = map(tidy, clause.partition("="))
        key = key_of(name)
        if not value or key not in candidates.columns:
            names = quote_list(candidates.names.values())
            raise UserError(f"Expected --forbid NAME=LEVEL,NAME=LEVEL with names from {names}; got {rule!r}.")
        # Spell it as the levels are spelt, such as "2" for 2.0.
        value = spell_level(value, candidates.plain_number(value))
        levels = [value] if key in any_value_keys else candidates.distinct_levels(key)
        caseless_matches = [level for level in levels if level.casefold() == value.casefold()]
        if not caseless_matches:
            raise UserError(f"--forbid {rule!r}: {name!r} has no level {value!r}. It has {quote_list(levels)}.")
        pairs.append((key, value if value in caseless_matches else caseless_matches[0]))
    return one_value_each("one --forbid", pairs)


def allowed_candidates(candidates: Table, options: argparse.Namespace) -> np.ndarray:
    """Mark the candidates that satisfy the rules, (n,), or raise if none does."""
    is_allowed = satisfies_rules(candidates, candidates, options)
    if not is_allowed.any():
        raise UserError("The region is empty: no candidate keeps all of --where, --forbid, --nonzero and --mixture.")
    return is_allowed


def satisfies_rules(table: Table, candidates: Table, options: argparse.Namespace) -> np.ndarray:
    """Mark the rows that satisfy all the rules, (n,). `table` is either `candidates` itself, or holds past runs."""
    is_allowed = _satisfies_linear_rules(table, candidates, options)
    for ingredients, most_nonzero in map(read_nonzero, options.nonzero):
        is_allowed &= _has_few_ingredients(table, ingredients, most_nonzero)
    if options.forbid:
        # The candidates may be just the ends of each --factor's range, and a past run may have any number between.
        any_value_keys = [] if table is candidates else _numeric_keys(candidates)
        is_allowed &= _avoids_combinations(
            table, [read_forbid(rule, candidates, any_value_keys) for rule in options.forbid]
        )
    return is_allowed


def _numeric_keys(table: Table) -> list[str]:
    """Return the keys of the columns that hold nothing but numbers."""
    # `plain_number` gives a number as text, so even "0" is true. It gives None for any other cell.
    return [
        key
        for key in table.columns
        if not table.is_text(key) or all(map(table.plain_number, table.distinct_cells(key)))
    ]


def _satisfies_linear_rules(table: Table, candidates: Table, options: argparse.Namespace) -> np.ndarray:
    """Mark the rows that satisfy every --where and --mixture.

    `Space.contains` cannot judge these. Its tolerance of 1e-9 would let u = v = 100 pass u < v. The same tolerance is
    too tight for a mixture's total, since a table's components are rounded.
    """
    is_allowed = np.ones(len(table), bool)
    if options.where:
        keys = _numeric_keys(candidates)
        # Each linear limit is weights · x ≤ bound, with a weight for each of the keys.
        for weights, bound in zip(*jlr.design.linear_limits(options.where, keys), strict=True):
            weight_of = {key: weight for weight, key in zip(weights, keys, strict=True) if weight}
            # A linear limit on a column that only the candidates have, such as a price, says nothing about past runs.
            if not weight_of.keys() <= table.columns.keys():
                continue
            terms = [weight * table.numbers(key) for key, weight in weight_of.items()]
            is_allowed &= sum(terms) <= bound + _SUM_ROUNDING * sum(map(np.abs, terms))
    for components, total in map(read_mixture, options.mixture):
        sums = sum(table.numbers(table.find(name)) for name in components)
        is_allowed &= np.abs(sums - total) <= _MIXTURE_TOLERANCE * total
    return is_allowed


def _has_few_ingredients(table: Table, ingredients: list[str], most_nonzero: int) -> np.ndarray:
    """Mark the rows in which at most `most_nonzero` of the ingredients are not 0.

    A Space does the check. Its ranges are made wide enough for zero and for every row, so that only the count matters.
    """
    amounts = {key: table.numbers(table.find(key)) for key in ingredients}
    ranges = {key: jlr.Range(values.min(initial=0), values.max(initial=0)) for key, values in amounts.items()}
    return jlr.Space(ranges, at_most=(ingredients, most_nonzero)).contains(amounts)


def _avoids_combinations(table: Table, forbidden: list[dict[str, str]]) -> np.ndarray:
    """Mark the rows that match no --forbid, by asking a Space.

    A column may have more levels than a Space could list. So its levels are numbered, and the Space gets a Range of
    those numbers. A forbidden level that no row has is numbered −1.
    """
    codes, levels = {}, {}
    for key in dict.fromkeys(key for combination in forbidden for key in combination):
        codes[key], levels[key] = pd.Index(table.level_of_each_row(key)).factorize()
    forbid = [{key: levels[key].get_indexer([level])[0] for key, level in rule.items()} for rule in forbidden]
    return jlr.Space({key: jlr.Range(-1, len(levels[key])) for key in levels}, forbid=forbid).contains(codes)
