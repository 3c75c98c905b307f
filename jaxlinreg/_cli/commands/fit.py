"""jaxlinreg fit: a model of past runs, and a summary of it."""

import argparse
import contextlib
import dataclasses
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..data.encoding import describe
from ..data.runs import Fitted, Runs, read_runs, targets_of
from ..files.outputs import Outputs
from ..files.writing import write_picture
from ..messages import UserError, listed, say

_SMOOTH = "a smooth surface, in which the inputs may interact"
_SUSPECTS = 5


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    if not (targets := targets_of(options, options.target)):
        raise UserError("Name the measured column with --target, or a column of classes with --classify.")
    if options.classify and options.plot:
        raise UserError("--plot draws quantities, and cannot draw classes. Leave it out.")
    runs = read_runs(options, targets)
    is_flat = np.ptp(runs.x, axis=0) <= 1e-13 * np.abs(runs.x).max(0)
    if flat := [column.name for column, own in zip(runs.inputs, is_flat, strict=True) if own and not column.reader]:
        say(f"warning: {listed(flat)} never varies in these runs, so the model ignores it.")
    fits = {key: runs.fitted(key, options) for key in runs.measured}
    for fitted in fits.values():
        if len(fitted.left_out):
            runs.tell_left_out(fitted.left_out)
    title = f"Fit of {', '.join(Path(table.path).name for table in runs.tables)}"
    found = write_report(options, outputs, runs, fits, {}, title)
    write_picture(outputs, options.plot, lambda ax: jlr.plot.left_out(found[0], ax=ax))
    if options.output:
        ranges = runs.modelled_ranges()
        first, *others = (
            {"posterior": fitted.belief, "target": runs.names[key], "offset": 0.0, "log": key in runs.logs}
            | ({"range": np.array(ranges[key])} if key in ranges else {})
            for key, fitted in fits.items()
        )
        columns = {"inputs": [vars(column) for column in runs.inputs], "block": runs.block and vars(runs.block)}
        jlr.save(options.output, {**first, "others": others, **columns, "codes": True, "classes": bool(runs.classes)})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some letter of a column's name
    print("\n\n".join(map(jlr.diagnostics.as_text, found)))


def write_report(
    options: argparse.Namespace,
    outputs: Outputs,
    runs: Runs,
    fits: dict[str, Fitted],
    notes: dict[str, str],
    title: str,
) -> list["jlr.diagnostics.Findings"]:
    """Each response's findings. If --report asks for a page, they are written there with the labels to check."""
    found, sections = [], []
    for key, fitted in fits.items():
        found.append(_findings(runs, key, fitted, notes, options))
        summary = dict(found[-1].summary)
        if suspects := _suspects(runs, key, fitted.belief):
            summary["Labels to check"] = suspects
            say(f"Labels to check in {runs.names[key]!r}: {suspects}.")
        sections.append(dataclasses.replace(found[-1], summary=summary))
    if options.report:
        with outputs.file(options.report) as file:
            file.write(jlr.diagnostics.report(sections, title=title).encode())
    return found


def _suspects(runs: Runs, key: str, belief: "jlr.Posterior | jlr.Process") -> str:
    """There are none to name where some run is unlike all the others."""
    with contextlib.suppress(jlr.NumericalError):
        order = jlr.diagnostics.suspect_labels(belief, *runs.with_block().known(key))
        first = np.flatnonzero(np.isfinite(runs.measured[key]))[order[:_SUSPECTS]]
        return f"{runs.places(first)}, from the most doubtful"
    return ""


def _noise_scale(posterior: "jlr.Posterior | jlr.Process", deviations: np.ndarray | None) -> np.ndarray | None:
    """Each run's noise variance over the model's, which is that of a run with the median known deviation."""
    if deviations is None:
        return None
    shares = np.square(deviations) * float(posterior.model.beta)
    return shares + max(1 - np.median(shares), 1e-6)


@jlr.diagnostics.showing_progress()
def _findings(
    runs: Runs, key: str, fitted: Fitted, notes: dict[str, str], options: argparse.Namespace
) -> "jlr.diagnostics.Findings":
    posterior = fitted.belief
    runs = runs.without(key, fitted.left_out)
    inputs = runs.with_block().inputs
    x, y = runs.with_block().known(key)
    levels = runs.with_block().shown_levels()
    columns: dict[str, Any] = {"names": [column.label for column in inputs], "levels": levels}
    plots = runs.plots()
    plots = None if plots is None else plots[np.isfinite(runs.measured[key])]
    noise_scale = _noise_scale(posterior, runs.known_noise(key))
    effects = None
    mixture = () if posterior.model.has_kernel else getattr(posterior.model.basis, "mixture", ())
    if options.basis != "smooth":
        blocks = range(len(runs.inputs), len(inputs))
        terms = jlr.design.Terms(x, options.basis, **columns, mixture=mixture, additive=blocks)
        if terms.size() > 2000:
            say(f"The {options.basis} model has {terms.size():,} terms, too many to list.")
        else:
            effects = jlr.diagnostics.effects(terms, x, y, noise_scale=noise_scale, plots=plots)
    if mixture:
        say(f"{', '.join(inputs[j].name for j in mixture)} always have the same sum, so they are taken as a mixture.")
    found = jlr.diagnostics.findings(
        posterior,
        x,
        y,
        name=runs.label(key),
        effects=effects,
        curves=bool(options.report),
        noise_scale=noise_scale,
        **columns,
    )
    classes = f"with {len(runs.classes):,} classes, " if runs.classes else ""
    lines = {
        "Target": f"{runs.label(key)}, {classes}on {len(y):,} runs",
        "Inputs": describe(runs.inputs),
        **({"Blocks": describe([runs.block])} if runs.block else {}),
        "Model": _SMOOTH
        if options.basis == "smooth"
        else f"{options.basis}{' mixture' * bool(mixture)}, with {len(posterior.to_weights().mean):,} terms",
    }
    about_plots = {} if plots is None else {"Whole plots": _about_plots(len(np.unique(plots)), effects)}
    return dataclasses.replace(found, summary=lines | found.summary | about_plots | notes)


def _about_plots(count: int, effects: "jlr.diagnostics.Effects | None") -> str:
    if effects is None or effects.plot_noise is None:
        return f"{count:,}, which this model does not allow for. For tests that do, pass a polynomial --basis"
    if np.isnan(effects.plot_noise):
        return f"{count:,}, whose shifts cannot be estimated, so effects that depend on them have no standard error"
    return f"{count:,}, with shifts of standard deviation {effects.plot_noise:.4g}; the effects' tests allow for them"
