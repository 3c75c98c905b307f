"""`jaxlinreg select` reads past runs and candidates, calls `suggest`, and writes the picks with their predictions.

The candidates are either the rows of a table, which is `suggest`'s pool, or the Space that --factor describes. A *pick*
is a chosen candidate. A *response* is a measured column, and is known by its key (its case-folded name). Its *results*
are as measured, and its *labels* are what is modelled, which with --log are their logarithms.

A *block* is a group of runs, such as a day's, whose labels share a shift. `suggest` is not told of blocks: each block's
shift is taken out of its labels first, and is added back to the predictions for any pick in that block.

*Encoded* inputs are the numeric array that the model reads, with an integer code for each level. An *earlier task* is a
related campaign, from an --earlier file, whose results may guide this one. `settings` are keywords for `suggest`.
The *sought* responses are those to be maximised, minimised or brought to an aimed value.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..data.aims import Aims
from ..data.columns import choose_inputs
from ..data.encoding import infer_inputs, name_npy_columns
from ..data.factors import Factors
from ..data.pool import pool_arguments, warn_of_outliers
from ..data.results import read_results
from ..data.rules import satisfies_rules
from ..data.runs import Runs, left_out_rows, model_settings
from ..files.outputs import Outputs
from ..files.reading import read_table
from ..files.table import Table, key_of, spell_level, tidy
from ..files.writing import (
    ResultColumn,
    classified_columns,
    predicted_columns,
    rows_with_results,
    write_picture,
    write_rows,
)
from ..messages import UserError, quote_list, say
from ..pictures import draw_front, draw_picks
from .report import report_findings

# This stands in for an empty cell when runs are compared, so that it matches only another empty cell.
_MISSING_STAND_IN = -1e30


class _Campaign(NamedTuple):
    """The state of the experiments so far.

    Attributes:
        runs: all the past runs.
        finished: the positions of those that have some result, or that failed.
        pending: the positions of those whose results have not come.
        block_shifts: each block's shift, by response. The keys are exactly the responses that have a label, even if
            there are no blocks, so this also serves as the list of labelled responses.
    """

    runs: Runs
    finished: np.ndarray
    pending: np.ndarray
    block_shifts: dict[str, np.ndarray]


class _PickedRows(NamedTuple):
    """The answer of `suggest`, with the picks as rows of a table.

    Attributes:
        suggestion: what `suggest` returned.
        table: the pool, or for a Space a table of just the picks.
        x: that table's encoded inputs, (n, d).
        rows: the picks' positions in it, (k,).
    """

    suggestion: "jlr.Suggestion"
    table: Table
    x: np.ndarray
    rows: np.ndarray


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    """Read the tables, pick the next runs, tell the user where the campaign stands, and write the picks."""
    aims = Aims.of(options)
    past = [read_table(path, options) for path in options.labelled]
    candidates, factors = _read_candidates(options)
    candidates, runs = _read_runs(past, candidates, aims, options)
    if past and not options.pool and factors is None:  # A Space gives this warning itself.
        _warn_of_levels_not_offered(runs, candidates)
    campaign = _assess_campaign(runs, options)

    settings = model_settings(options, runs.inputs) | {"learn_by": options.criterion}
    # This marks the past runs that satisfy the constraints on the inputs. Only they may be reported as the best.
    is_allowed = np.ones(len(runs.x), bool)
    if past and aims.sought:
        is_allowed = np.concatenate([satisfies_rules(table, candidates, options) for table in past])
    settings |= _goal_settings(campaign, aims, is_allowed, options)
    settings |= _label_settings(campaign)
    if options.earlier:
        keys = _modelled_responses(campaign, aims, options)
        settings["earlier"] = [_read_earlier_task(path, keys, runs, factors, options) for path in options.earlier]
    labels = _labels_of_finished_runs(campaign, aims, options)

    if factors is None:
        picked = _pick_from_pool(campaign, labels, candidates, settings, options)
    else:
        picked = _pick_from_space(campaign, labels, factors, settings, options.k)

    notes = {}
    incumbent = _find_incumbent(picked.suggestion, campaign, factors)
    if incumbent is not None and is_allowed[incumbent]:
        notes = aims.describe_incumbent(picked.suggestion, runs, incumbent)
    _tell_remarks(notes, picked.suggestion.strategy, options.earlier)
    if options.report:
        fits = {key: runs.fit(key, options) for key in campaign.block_shifts}
        report_findings(options, outputs, runs, fits, title="The runs so far", notes=notes)

    if runs.classes:
        added_columns = _class_columns(picked, runs, is_space=factors is not None)
    else:
        added_columns = _quantity_columns(picked, campaign, has_requirements=bool(settings.get("require")))
    if len(aims.sought) > 1 and "aim" in settings:  # A search for several aims has a Pareto front.
        write_picture(outputs, options.plot, lambda ax: draw_front(ax, aims, runs, added_columns))
    else:
        past_x = runs.x if past else None
        write_picture(outputs, options.plot, lambda ax: draw_picks(ax, runs.inputs, picked.x, picked.rows, past_x))
    _write_picks(outputs, picked, added_columns, runs, options)


# Reading the tables


def _read_candidates(options: argparse.Namespace) -> tuple[Table, Factors | None]:
    """Return the table of candidates, and the factors if their Space is to be searched, or else None.

    When a Space is searched, the table is only its outline: the levels and the ends of the ranges. Costs, quotas and
    repeats need listed rows. With those flags, or if no factor is a range, the table is the factors' grid.
    """
    if options.pool:
        return read_table(options.pool, options), None
    if not (options.factor or options.mixture):
        raise UserError("Give the candidates with --pool, --factor or --mixture.")
    factors = Factors(options)
    needs_rows = any((options.cost, options.budget is not None, options.per, options.at_most, options.repeats))
    if needs_rows or not factors.ranges:
        return factors.grid(), None
    return factors.outline, factors


def _pool_is_labelled_file(options: argparse.Namespace) -> bool:
    """Say whether the pool is also a file of past runs, whose unlabelled rows are then not pending."""
    return bool(options.pool) and any(os.path.samefile(path, options.pool) for path in options.labelled)


def _read_runs(past: list[Table], candidates: Table, aims: Aims, options: argparse.Namespace) -> tuple[Table, Runs]:
    """Choose the inputs, and read the past runs. Also return the candidates, since a .npy file gets its names here."""
    if not past:
        return candidates, Runs.empty(infer_inputs([candidates], aims.responses, options))
    keys = [past[0].find(key) for key in aims.responses]
    if candidates.array is not None:  # It is a .npy file.
        candidates = name_npy_columns(candidates, [past[0].names[key] for key in choose_inputs(past, keys, options)])
    if _pool_is_labelled_file(options):
        about_empty = "since this file is the pool too, they are the candidates"
    else:
        about_empty = 'they count as pending, and the picks avoid them. If they failed, pass --failed ""'
    return candidates, Runs.of(past, infer_inputs([*past, candidates], keys, options), keys, options, about_empty)


def _warn_of_levels_not_offered(runs: Runs, grid: Table) -> None:
    """Warn of the past runs' levels that the factors' grid lacks, since they are often misspellings."""
    for position, levels in runs.inputs.levels.items():
        column = runs.inputs.sources[position]
        if levels and not column.reader:  # A column with a `reader` holds molecules or sequences.
            strays = sorted(set(levels) - set(grid.distinct_levels(column.key)))
            if strays:
                say(f"warning: The runs have {quote_list(strays)} for {column.name!r}, which --factor does not offer.")


def _assess_campaign(runs: Runs, options: argparse.Namespace) -> _Campaign:
    """Sort the runs into finished and pending ones, and estimate the blocks' shifts."""
    is_finished = np.zeros(len(runs.x), bool)
    for results in runs.measured.values():
        is_finished |= ~np.isnan(results)
    pending = np.zeros(0, int) if _pool_is_labelled_file(options) else np.flatnonzero(~is_finished)
    block_shifts = {key: runs.block_shifts(key, options) for key in runs.measured if runs.is_labelled(key).any()}
    return _Campaign(runs, np.flatnonzero(is_finished), pending, block_shifts)


def _read_earlier_task(
    path: str, keys: list[str], runs: Runs, factors: Factors | None, options: argparse.Namespace
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the inputs and labels of the finished runs in an --earlier file, which must have this task's columns.

    The inputs are encoded, or with `factors` are the values as their Space reads them. The labels are on the scale that
    is modelled, since `suggest` compares them with an aimed value and with the bounds of requirements.
    """
    if not keys or options.classify:
        raise UserError("--earlier needs a measured quantity. Name it with --maximize, --minimize or --target.")
    table = read_table(path, options)
    results = {
        key: read_results(table, key, options, about_empty="they are left out", log=key in runs.logs) for key in keys
    }
    labels = {key: np.log(values) if key in runs.logs else values for key, values in results.items()}
    is_finished = ~np.isnan(np.array(list(labels.values()))).all(0)
    x = runs.inputs.encode(table) if factors is None else factors.settings_in([table])
    return x[is_finished], {key: values[is_finished] for key, values in labels.items()}


# Making the arguments of suggest


def _goal_settings(
    campaign: _Campaign, aims: Aims, is_allowed: np.ndarray, options: argparse.Namespace
) -> dict[str, Any]:
    """Return `suggest`'s `aim` and `require`, as far as they apply. An empty dict makes it pick runs to learn from.

    It may print why no search is possible yet, or the best runs so far. `is_allowed` marks the past runs whose inputs
    satisfy the constraints.
    """
    runs = campaign.runs
    n_labelled_responses = len(campaign.block_shifts)
    goal: dict[str, Any] = {}
    if n_labelled_responses == 0 and options.earlier:
        # The earlier tasks guide the first picks, towards the aims and within the requirements.
        modelled = aims.as_modelled(runs)
        goal = {"aim": modelled.by_response, "require": modelled.requirements}
    elif n_labelled_responses == 0:
        say("With no labelled runs the picks spread over the candidates, and there are no predictions.")
    elif runs.classes:
        goal = {"aim": "classify"}
    elif aims.sought and n_labelled_responses < len(aims.responses):
        say("warning: Some response has no label yet, so the picks are chosen to learn, and not yet to search.")
    elif aims.sought:
        aims.tell_best_runs(runs, is_allowed)
        modelled = aims.as_modelled(runs)
        goal = {"aim": modelled.by_response, "require": modelled.requirements}
    if options.find:
        goal["aim"] = _class_to_find(runs, options)
    return goal


def _class_to_find(runs: Runs, options: argparse.Namespace) -> int:
    """Return the position among the classes of the one that --find names."""
    wanted = tidy(options.find)
    # Spell it as the classes are spelt, such as "2" for 2.0.
    level = spell_level(wanted, runs.tables[0].plain_number(wanted)) if runs.classes else None
    if level not in runs.classes:
        names = runs.as_typed(key_of(options.classify), runs.classes) if runs.classes else []
        raise UserError(f"--find needs --classify and one of its classes, which are: {quote_list(names)}.")
    return runs.classes.index(level)


def _label_settings(campaign: _Campaign) -> dict[str, Any]:
    """Return `suggest`'s `noise` and `label_range`, for the labelled responses that have --noise or --label-range."""
    runs, labelled = campaign.runs, list(campaign.block_shifts)
    settings: dict[str, Any] = {}
    if noise := {key: runs.label_deviations(key)[campaign.finished] for key in labelled if runs.has_known_noise(key)}:
        settings["noise"] = noise
    if ranges := {key: ends for key, ends in runs.label_ranges().items() if key in labelled}:
        settings["label_range"] = ranges
    return settings


def _modelled_responses(campaign: _Campaign, aims: Aims, options: argparse.Namespace) -> list[str]:
    """Return the keys of the responses that have labels.

    If no response has any, return all the responses' keys with --earlier, and otherwise the placeholder "".
    """
    if campaign.block_shifts:
        return list(campaign.block_shifts)
    return aims.responses if options.earlier else [""]  # `suggest` needs some output, even with no name.


def _labels_of_finished_runs(campaign: _Campaign, aims: Aims, options: argparse.Namespace) -> Any:
    """Return `suggest`'s y: a column of classes, or a dict of labels by response, with the blocks' shifts removed."""
    runs, finished = campaign.runs, campaign.finished
    if runs.classes:
        # Classes go by their positions, since a name such as "learn" would be taken for an aim.
        return pd.Categorical(runs.measured[aims.responses[0]][finished].astype(int))
    if not campaign.block_shifts:  # No run has a label, so any that finished has failed.
        return {key: np.full(len(finished), np.nan) for key in _modelled_responses(campaign, aims, options)}
    labels = {}
    for key, shifts in campaign.block_shifts.items():
        shifted = runs.labels(key) - shifts[runs.block_codes]
        # A shift must not take a label out of the possible range, and a failure must stay infinite.
        low, high = runs.label_ranges().get(key, (-np.inf, np.inf))
        labels[key] = np.where(np.isfinite(shifted), shifted.clip(low, high), shifted)[finished]
    return labels


# Picking


def _pick_from_pool(
    campaign: _Campaign, labels: Any, table: Table, settings: dict[str, Any], options: argparse.Namespace
) -> _PickedRows:
    """Pick among the rows of a table, and tell the user what the picks cost and which are outliers."""
    runs, finished, pending, _ = campaign
    x = runs.inputs.encode(table)
    started_x = runs.x[np.union1d(finished, pending)]
    pool_settings = pool_arguments(table, x, started_x, runs.inputs, options)
    # The library recognises an embedding by its columns' names, which `name_vectors` adds. It reads them from the
    # finished runs, or from the pool if there are none.
    finished_x = runs.inputs.name_vectors(runs.x[finished])
    pool = x if len(finished) else runs.inputs.name_vectors(x)
    with jlr.diagnostics.collecting(jlr.diagnostics.OutlierWarning) as outliers, _warning_of_left_out(campaign):
        suggestion = jlr.suggest(
            finished_x, labels, pool, options.k, pending=runs.x[pending], **pool_settings, **settings
        )
    rows = np.asarray(suggestion.indices)
    if pool_settings["cost"] is not None:
        say(f"The {len(rows):,} picks cost {pool_settings['cost'][rows].sum():.10g} in all.")
    if options.pool and not options.skip_outliers:
        warn_of_outliers(rows, outliers)
    return _PickedRows(suggestion, table, x, rows)


def _pick_from_space(
    campaign: _Campaign, labels: Any, factors: Factors, settings: dict[str, Any], k: int
) -> _PickedRows:
    """Search the factors' Space for k runs."""
    runs, finished, pending, _ = campaign
    past_x = factors.settings_in(runs.tables)  # the factors' values, not encoded
    # The resolution is the rounding step, as a fraction of each range. A laboratory can set about a hundredth. It is
    # finer if the grid, of about resolution^(−ranges) points, would have under four for each past or new run.
    resolution = min(0.01, (4 * (k + len(past_x))) ** (-1 / len(factors.ranges)))
    # A Space knows which of its parameters are categorical, and accepts no missing values.
    settings = settings | {"categorical": None, "missing": "refuse"}
    with _warning_of_left_out(campaign):
        space = factors.space(resolution)
        suggestion = jlr.suggest(past_x[finished], labels, space, k, pending=past_x[pending], **settings)
    table = factors.table(suggestion.x)
    return _PickedRows(suggestion, table, runs.inputs.encode(table), np.arange(len(table)))


@contextlib.contextmanager
def _warning_of_left_out(campaign: _Campaign) -> Iterator[None]:
    """Collect the library's warnings of labels that it leaves out, and give one that names their files and rows."""
    with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as warnings:
        yield
    if warnings:
        campaign.runs.warn_of_left_out(campaign.finished[left_out_rows(warnings)])


# Reporting


def _find_incumbent(suggestion: "jlr.Suggestion", campaign: _Campaign, factors: Factors | None) -> int | None:
    """Return the position of the best run so far: the first finished run nearest to `suggestion.best`, if any."""
    if suggestion.best is None:
        return None
    runs = campaign.runs
    if factors is None:
        best_x = np.asarray(suggestion.best.x)[None]
    else:
        best_x = runs.inputs.encode(factors.table([cast(dict, suggestion.best.x)]))
    differences = np.nan_to_num(runs.x[campaign.finished], nan=_MISSING_STAND_IN) - np.nan_to_num(
        best_x.astype(float), nan=_MISSING_STAND_IN
    )
    return int(campaign.finished[np.abs(differences).sum(1).argmin()])


def _tell_remarks(notes: dict[str, str], strategy: "jlr.Strategy", earlier_paths: list[str]) -> None:
    """Show the notes on the best run, the library's remarks, and how far each earlier task is trusted."""
    for topic, text in notes.items():
        say(f"{topic}: {text}")
    for remark in strategy.remarks:
        say(remark)
    for path, trust in zip(earlier_paths, strategy.trust, strict=False):
        say(f"Trust in {path}, from -1 to 1: {trust:z.2f}")


def _class_columns(picked: _PickedRows, runs: Runs, is_space: bool) -> dict[str, ResultColumn]:
    """Return the columns of each pick's most probable class, as it was typed, and of its probability."""
    x = picked.suggestion.x if is_space else picked.x[picked.rows]
    added_columns = classified_columns(jlr.classify(picked.suggestion.belief, x))
    (key,) = runs.measured
    names = np.array(runs.as_typed(key, runs.classes))
    return added_columns | {"prediction": ResultColumn(names[added_columns["prediction"].values])}


def _quantity_columns(picked: _PickedRows, campaign: _Campaign, has_requirements: bool) -> dict[str, ResultColumn]:
    """Return the columns of the picks' predictions, their chance of meeting any --require, and their scores."""
    suggestion, runs = picked.suggestion, campaign.runs
    if runs.block is None:
        block_codes = np.full(len(picked.rows), -1)
    else:
        block_codes = runs.block.encode_blocks(picked.table)[picked.rows]
    added_columns: dict[str, ResultColumn] = {}
    # With no past runs there are no responses, but the output still has its columns of predictions, left empty.
    for number, key in enumerate(runs.names if runs.names else [""]):
        interval = np.full((3, len(picked.rows)), np.nan)
        if key in campaign.block_shifts:
            response_position = list(campaign.block_shifts).index(key)
            # A pick in no known block has the code −1, which selects the appended 0: the average block's shift.
            shifts = np.append(campaign.block_shifts[key], 0)[block_codes]
            interval = (
                np.array([suggestion.prediction, suggestion.low, suggestion.high])[..., response_position] + shifts
            )
        suffix = f"_{runs.names[key]}" if number else ""
        added_columns |= predicted_columns(
            interval, log=key in runs.logs, label_range=runs.label_ranges().get(key), suffix=suffix
        )
    if has_requirements:
        added_columns["chance"] = ResultColumn(suggestion.chance)
    added_columns["score"] = ResultColumn(suggestion.scores)
    return added_columns


def _write_picks(
    outputs: Outputs,
    picked: _PickedRows,
    added_columns: dict[str, ResultColumn],
    runs: Runs,
    options: argparse.Namespace,
) -> None:
    """Write the picks and the added columns. They get row numbers only if they come from the user's own pool."""
    numeric_keys = {*runs.inputs.numeric_keys, *runs.measured}
    if options.cost:
        numeric_keys.add(key_of(options.cost))
    rows = rows_with_results(picked.table, picked.rows, added_columns, numeric_keys, numbered=bool(options.pool))
    write_rows(outputs, options.output, rows)
