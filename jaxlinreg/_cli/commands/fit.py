"""jaxlinreg fit: a model of past runs, and a summary of it."""

import argparse
import io
import sys
from typing import Any

import numpy as np

import jaxlinreg as jlr

from .. import recipe
from ..compilation import prefer_quick_compilation
from ..encoding import Input, describe, to_json
from ..runs import read_runs
from ..writing import check_destinations, write_picture


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.table, table=False)
    target, inputs, runs = read_runs(options)
    prefer_quick_compilation(*runs.x.shape)
    basis = recipe.make_basis(options.basis, inputs, runs.x, options.seed)
    posterior, offset = recipe.fitted(basis, inputs, runs.x, runs.y), float(runs.y.mean())
    prediction, beta = jlr.predict(posterior, runs.x), float(posterior.model.beta)
    residuals = runs.y - offset - np.asarray(prediction.mean)
    held_out = residuals / (1 - beta * np.asarray(prediction.latent_variance))

    def draw(ax: Any) -> None:
        ax.plot(runs.y, runs.y - held_out, "o", markersize=3)
        ax.axline((offset, offset), slope=1, color="grey")
        ax.set(xlabel=f"measured {target}", ylabel="predicted with this run left out")

    write_picture(options.plot, draw)
    if options.output:
        jlr.save(
            options.output, {"posterior": posterior, "target": target, "offset": offset, "inputs": to_json(inputs)}
        )
    summary = {
        "Target": f"{target}, on {len(runs.y):,} runs",
        "Inputs": describe(inputs),
        "Basis": f"{options.basis}, {len(posterior.mean):,} features",
        "Spread of the target": f"{runs.y.std():.4g} (standard deviation)",
        "Noise": f"{beta**-0.5:.4g} (standard deviation)",
        "Training error": f"{np.sqrt(np.mean(residuals**2)):.4g} (root mean square)",
        "Leave-one-out error": f"{np.sqrt(np.mean(held_out**2)):.4g} (root mean square, at the tuned settings)",
    }
    if np.ptp(runs.y):
        summary["Leave-one-out R2"] = f"{1 - np.mean(held_out**2) / runs.y.var():.3f}"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some letter of a column's name
    for label, value in summary.items():
        print(f"{label:<22}{value}")
    if options.basis == "linear":
        _print_slopes(posterior, inputs)


def _print_slopes(posterior: Any, inputs: list[Input]) -> None:
    scale = np.asarray(posterior.model.basis.scale)
    slopes, errors = np.asarray(posterior.mean)[1:] / scale, np.sqrt(np.diagonal(posterior.covariance))[1:] / scale
    names = [c.name if level is None else f"{c.name} = {level}" for c in inputs for level in c.levels or [None]]  # type: ignore[list-item]
    print("\nEffect of one unit or level, and its standard deviation")
    for name, slope, error in zip(names, slopes, errors, strict=True):
        print(f"  {name:<{max(map(len, names))}}  {slope:>11.4g}  {error:>10.3g}")
