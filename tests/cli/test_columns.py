"""What the command takes each column for: inputs, other results, molecules and sequences."""

import os
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from .. import reference
from ..problems import TWINS
from .helpers import frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_the_command_tells_molecules_apart_and_knows_two_spellings_of_one(command):
    runs = pd.DataFrame({"base": [*TWINS[0] * 3, "C[C@H](N)C(=O)O"], "y": [15, 85, 16, 84, 14, 86, 50]})
    runs.assign(name=["K", "Cs"] * 3 + ["Ala"]).to_csv("runs.csv", index=False)
    assert "say the same" in command("fit runs.csv --target y --smiles base")[1]
    command("fit runs.csv --target y --smiles base --ignore name --fingerprint morgan -o model.npz")
    np.testing.assert_allclose(frame(command("predict model.npz runs.csv")[0]).prediction[:2], [15, 85], atol=5)
    Path("pool.csv").write_text("base\nN[C@@H](C)C(=O)O\nCCO\n")
    output, messages = command("select --labelled runs.csv --pool pool.csv --target y --smiles base --ignore name -k 1")
    assert frame(output).base[0] == "CCO" and "Skipping 1 " in messages


@pytest.mark.slow
def test_other_results_are_left_out_or_named(command, runs):
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 2"
    clean = frame(command(line)[0])
    runs.assign(area=runs.y * 3, spread=runs.y / 7).to_csv("runs.csv", index=False)
    assert re.search("warning: 'area', 'spread' may be measured.*--columns", command("fit runs.csv --target y")[1])
    for pool in (pd.read_csv("pool.csv"), pd.read_csv("pool.csv").assign(area=None, spread=None)):
        pool.to_csv("pool.csv", index=False)
        output, messages = command(line)
        assert frame(output).row.equals(clean.row) and re.search("warning: Column 'area'.*--columns", messages)
    pool.rename(columns={"v": "v (mL)"}).to_csv("pool.csv", index=False)
    command(line, error="'v' is in runs.csv but not in pool.csv")


@pytest.mark.slow
def test_failed_runs_and_detection_limits(command, runs):
    runs.y.where(runs.u < 0.6, "failed").to_frame().join(runs[["u", "v"]]).to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 3"
    command(line, error="pass --failed 'failed'")
    assert frame(command(f"{line} --failed FAILED")[0]).u.max() <= 0.6
    assert f"on {(runs.u < 0.6).sum()} runs" in command("fit runs.csv --target y --failed failed --basis linear")[0]
    fit = "fit runs.csv --target y --basis linear"
    for cell, number in (("<0.5", 0.25), ("<2%", 1), ("n.d.", 0)):
        runs.assign(y=[number, *runs.y[1:]]).to_csv("runs.csv", index=False)
        clean = command(fit)[0]
        runs.assign(y=[cell, *runs.y[1:]]).to_csv("runs.csv", index=False)
        command(fit, error=re.escape(f"--read-as '{cell}={number}'"))
        assert command(f"{fit} --read-as '{cell}={number}'")[0] == clean


@pytest.mark.long
def test_a_column_of_sequences_gives_the_picks_of_its_sites(command):
    table = pd.read_csv(reference.shared("data/gb1.csv"), nrows=3000)
    sites, target = table.iloc[:, :-1], table.iloc[:, -1].rename("y")
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 8"
    outputs = []
    for pool, flag in ((sites, ""), (sites.sum(axis=1).rename("variant").to_frame(), "--sequence variant")):
        pool.to_csv("pool.csv", index=False)
        pool[:60].join(target).to_csv("runs.csv", index=False)
        outputs.append(frame(command(f"{line} {flag}")[0])[["row", "prediction"]])
    assert outputs[0].equals(outputs[1])
    command(line, error="--sequence 'variant'")
    pool[:100].to_csv("pool.csv", index=False)
    assert "No candidate shares a level of 'variant'" in command(f"{line} --categorical variant")[1]
    pool.replace({pool.variant[70]: "AAA"}).to_csv("pool.csv", index=False)
    command(
        f"{line} --sequence variant", error=r"pool.csv, row 71 \(line 72\), column 'variant': the cell has 3 letters"
    )


@pytest.mark.long
def test_molecules_from_a_compressed_table(command):
    table = pd.read_csv(reference.shared("data/docking_10k.csv.gz")).sample(1500, random_state=0)
    table[["smiles"]].to_csv("pool.csv.gz", index=False)
    table[:200].to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv.gz --minimize score -k 100"
    command(line, error="--smiles 'smiles'")
    rows = frame(command(f"{line} --smiles smiles")[0]).row - 1
    assert rows.min() >= 200 and table.score.iloc[rows].median() < table.score.quantile(0.2)
    command("fit runs.csv --target score --smiles smiles -o model.npz")
    assert frame(command("predict model.npz pool.csv.gz")[0]).prediction.corr(table.score.reset_index(drop=True)) > 0.5
    Path("new.csv").write_text("smiles\nCCO\nCCO\nC(C\n")
    command("predict model.npz new.csv", error=r"new.csv, row 3 .*'C\(C' is not a molecule")


def test_levels_that_look_like_something_else(command, runs):
    def fitted(cells, flags="", **options):
        runs.assign(extra=cells)[["extra", "u", "v", "y"]].to_csv("runs.csv", index=False)
        return "".join(command(f"fit runs.csv --target y --basis linear {flags}", **options))

    fitted(["CO", "Co"] * 10, error="--categorical 'extra' to keep the levels as they are")
    assert "extra = Co " in fitted(["CO", "Co"] * 10, "--categorical extra")
    assert "extra (2 levels)" in fitted(["pH 7.5", "pH 8"] * 10)
    assert "warning: Column 'extra' is text, such as 'pH 4.0'" in fitted([f"pH {4 + i / 4}" for i in range(20)])
    assert "If the date matters" in fitted(pd.date_range("2025-03-01", periods=20))
    for first in (["a", "b"] * 9, list(range(18))):
        fitted([*first, "Min", "Max"], error="'Min' looks like a summary")


def test_outputs_name_the_users_file_and_keep_its_letters(command, runs, monkeypatch):
    command("design --factor 'dose µM=0:1' -n 3 -o plan.xlsx")
    assert openpyxl.load_workbook("plan.xlsx").active["A1"].value == "dose µM"
    command(f"fit {Path('runs.csv').resolve()} --target y --basis linear --report page.html")
    page = Path("page.html").read_text("utf-8")
    assert "<title>Fit of runs.csv</title>" in page and ">measured y</text>" in page and ">u</text>" in page

    def held_open(source, target):
        raise PermissionError(13, "Access is denied", os.fspath(source), None, os.fspath(target))

    monkeypatch.setattr(os, "replace", held_open)
    command("design --factor u=0:1 -n 3 -o plan.csv", error="^error: plan.csv: Access is denied. If another program")
    assert not list(Path().glob(".jaxlinreg*"))
