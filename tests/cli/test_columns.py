"""What the command takes each column for: inputs, other results, molecules and sequences."""

import itertools
import os
import re
from pathlib import Path

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest

import jaxlinreg as jlr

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


@pytest.mark.long
def test_several_columns_of_molecules(command, rng):
    acids, amines = ([f"{'C' * length}{group}" for length in range(1, 10)] for group in ("C(=O)O", "N"))
    pool = pd.DataFrame(itertools.product(acids, amines, ["CO", "CC#N"]), columns=["acid", "amine", "solvent"])
    score = pool.acid.str.len() - pool.amine.str.len()
    pool.to_csv("pool.csv", index=False)
    pool.assign(y=score + 0.1 * rng.normal(size=len(pool))).sample(40, random_state=0).to_csv("runs.csv", index=False)
    flags = "--smiles acid,amine --smiles solvent"
    rows = frame(command(f"select --labelled runs.csv --pool pool.csv --maximize y -k 4 {flags}")[0]).row - 1
    assert score[rows].mean() > score.quantile(0.75)
    command(f"fit runs.csv --target y -o model.npz {flags}")
    assert frame(command("predict model.npz pool.csv")[0]).prediction.corr(score) > 0.9


@pytest.mark.slow
def test_an_isomer_of_a_past_run_is_still_a_candidate(command):
    cis, trans = (f"[NH3]->[Pt@SP{shape}](<-[NH3])(Cl)Cl" for shape in (1, 2))
    alanine = "C[C@H](N)C(=O)O"
    pd.DataFrame({"drug": [cis, alanine, "CCO"], "y": [1, 2, 3]}).to_csv("runs.csv", index=False)
    pool = ["Cl[Pt@SP2](<-[NH3])(Cl)<-[NH3]", trans, alanine, f"{alanine} |&1:1|"]
    pd.DataFrame({"drug": pool}).to_csv("pool.csv", index=False)
    picks = frame(command("select --labelled runs.csv --pool pool.csv --smiles drug --target y -k 2")[0])
    assert sorted(picks.row) == [2, 4]


@pytest.mark.long
def test_a_parquet_column_of_embeddings_is_modelled_as_the_library_models_it(command, rng):
    vectors = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 24)) * rng.uniform(0.05, 1, 24)
    pool = pd.DataFrame({"dose": rng.random(150), "text": list(vectors)})
    y = np.sin(5 * pool.dose) + np.tanh(vectors[:, 0]) + 0.05 * rng.normal(size=150)
    pool.to_parquet("pool.parquet")
    pool.assign(y=y)[:40].to_parquet("runs.parquet")
    pool.assign(y=2 * y)[40:80].to_parquet("earlier.parquet")
    with jax.enable_x64(True):
        expected = jlr.predict(jlr.fit(pool[:40], y[:40]), pool).mean
        searched = jlr.suggest(pool[:40], y[:40], pool, 3, aim="maximize").indices
        spread = jlr.suggest([], [], pool, 3).indices
    command("fit runs.parquet --target y -o model.npz")
    np.testing.assert_allclose(frame(command("predict model.npz pool.parquet")[0]).prediction, expected, atol=1e-4)
    select = "select --pool pool.parquet -k 3"
    search = f"{select} --labelled runs.parquet --maximize y"
    output, messages = command(search)
    assert (frame(output).row - 1).tolist() == searched.tolist() and "Run to adopt now" in messages
    assert (frame(command(select)[0]).row - 1).tolist() == spread.tolist()
    assert "Trust in earlier.parquet" in command(f"{search} --earlier earlier.parquet")[1]
    assert "Inputs: dose." in command("fit runs.parquet --target y --ignore text --basis linear")[1]
    command("backtest runs.parquet --target y --trials 2 --rounds 1")
