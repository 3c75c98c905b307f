"""Gather the findings about each fitted response, which `fit` prints and which --report writes as a page.

A response is a measured column, and is known by its key (its case-folded name). Its *labels* are the values that are
modelled, and its *belief* is its posterior. A *whole plot* is a group of runs in a split-plot design, for which the
hard-to-change factors were set once. A *block* is a group of runs, such as a day's, whose labels share a shift.
"""

import argparse
import dataclasses

import numpy as np

import jaxlinreg as jlr

from ..data.runs import FittedResponse, Runs
from ..files.outputs import Outputs
from ..messages import say

_MOST_SUSPECTS_NAMED = 5
_MOST_TERMS_LISTED = 2000


def report_findings(
    options: argparse.Namespace,
    outputs: Outputs,
    runs: Runs,
    fits: dict[str, FittedResponse],
    title: str,
    notes: dict[str, str],
) -> list["jlr.diagnostics.Findings"]:
    """Return each response's findings, print its most doubtful labels, and write the page if --report asks for one.

    `notes` are more lines for each summary, by topic. The doubtful labels are on the page, but not in what is returned.
    """
    all_findings, sections = [], []
    for key, fitted in fits.items():
        findings = _gather_findings(runs, key, fitted, notes, options)
        all_findings.append(findings)
        summary = dict(findings.summary)
        if suspects := _describe_suspect_labels(runs, key, fitted.belief):
            summary["Labels to check"] = suspects
            say(f"Labels to check in {runs.names[key]!r}: {suspects}.")
        sections.append(dataclasses.replace(findings, summary=summary))
    if options.report:
        with outputs.file(options.report) as file:
            file.write(jlr.diagnostics.report(sections, title=title).encode())
    return all_findings


def _describe_suspect_labels(runs: Runs, key: str, belief: "jlr.Posterior | jlr.Process") -> str:
    """Give the rows and files of the most doubtful labels, or return "" if they cannot be ranked."""
    x, y = runs.with_block_as_input().labelled_data(key)
    noise_scale = _noise_scale(belief, runs.labelled_deviations(key))
    try:
        order = jlr.diagnostics.suspect_labels(belief, x, y, noise_scale=noise_scale)
    except jlr.NumericalError:  # Some run is so unlike the others that its leave-one-out prediction fails.
        return ""
    suspects = np.flatnonzero(runs.is_labelled(key))[order[:_MOST_SUSPECTS_NAMED]]
    return f"{runs.places(suspects)}, from the most doubtful"


@jlr.diagnostics.showing_progress()
def _gather_findings(
    runs: Runs, key: str, fitted: FittedResponse, notes: dict[str, str], options: argparse.Namespace
) -> "jlr.diagnostics.Findings":
    """Return the library's findings about one response, with the command's own lines added to their summary."""
    belief = fitted.belief
    runs = runs.without_results(key, fitted.left_out)  # The fit left out missing codes and gross errors.
    with_block = runs.with_block_as_input()
    x, y = with_block.labelled_data(key)
    names = with_block.inputs.labels  # These are the inputs' captions, and not measured values.
    levels = with_block.typed_input_levels()
    whole_plots = runs.whole_plots()
    if whole_plots is not None:
        whole_plots = whole_plots[runs.is_labelled(key)]
    noise_scale = _noise_scale(belief, runs.labelled_deviations(key))
    # A polynomial basis lists the positions of any inputs that have a fixed sum.
    mixture = () if belief.model.has_kernel else getattr(belief.model.basis, "mixture", ())

    effects = None
    if options.basis != "smooth":  # Any other basis is a polynomial, whose terms can be tested.
        # The block is the last input, and interacts with no other.
        additive = [] if runs.block is None else [len(runs.inputs)]
        terms = jlr.design.Terms(x, options.basis, names=names, levels=levels, mixture=mixture, additive=additive)
        if terms.size() > _MOST_TERMS_LISTED:
            say(f"The {options.basis} model has {terms.size():,} terms, too many to list.")
        else:
            effects = jlr.diagnostics.effects(terms, x, y, noise_scale=noise_scale, plots=whole_plots)
    if mixture:
        components = ", ".join(with_block.inputs.sources[position].name for position in mixture)
        say(f"{components} always have the same sum, so they are taken as a mixture.")

    findings = jlr.diagnostics.findings(
        belief,
        x,
        y,
        name=runs.modelled_name(key),
        names=names,
        levels=levels,
        effects=effects,
        curves=bool(options.report),
        noise_scale=noise_scale,
    )
    summary = _describe_data(runs, key) | {"Model": _describe_model(belief, options.basis, is_mixture=bool(mixture))}
    summary |= findings.summary
    if whole_plots is not None:
        summary["Whole plots"] = _describe_whole_plots(len(np.unique(whole_plots)), effects)
    return dataclasses.replace(findings, summary=summary | notes)


def _noise_scale(belief: "jlr.Posterior | jlr.Process", deviations: np.ndarray | None) -> np.ndarray | None:
    """Return each run's noise variance divided by the model's noise variance 1/β, or None without `deviations`.

    `deviations` are the labels' known standard deviations s, and the ratio is βs² + max(1 − median(βs²), 1e-6). That
    takes 1/β to be the median run's noise variance, and adds to every run the part of 1/β that s² does not explain.
    The floor of 1e-6 keeps the ratio positive.
    """
    if deviations is None:
        return None
    known_fractions = np.square(deviations) * float(belief.model.beta)
    return known_fractions + max(1 - np.median(known_fractions), 1e-6)


def _describe_data(runs: Runs, key: str) -> dict[str, str]:
    """Return the summary's lines about the response (shown as "Target"), the inputs and any blocks."""
    classes = f"with {len(runs.classes):,} classes, " if runs.classes else ""
    lines = {
        "Target": f"{runs.modelled_name(key)}, {classes}on {runs.is_labelled(key).sum():,} runs",
        "Inputs": runs.inputs.describe(),
    }
    if runs.block is not None:
        lines["Blocks"] = runs.block.describe()
    return lines


def _describe_model(belief: "jlr.Posterior | jlr.Process", basis_name: str, is_mixture: bool) -> str:
    if basis_name == "smooth":
        return "a smooth surface, in which the inputs may interact"
    name = f"{basis_name} mixture" if is_mixture else basis_name
    return f"{name}, with {len(belief.to_weights().mean):,} terms"


def _describe_whole_plots(count: int, effects: "jlr.diagnostics.Effects | None") -> str:
    """Say how many whole plots a split-plot design has, and whether the tests of the effects allow for them."""
    if effects is None or effects.plot_noise is None:
        return f"{count:,}, which this model does not allow for. For tests that do, pass a polynomial --basis"
    if np.isnan(effects.plot_noise):
        return f"{count:,}, whose shifts cannot be estimated, so effects that depend on them have no standard error"
    return f"{count:,}, with shifts of standard deviation {effects.plot_noise:.4g}; the effects' tests allow for them"
