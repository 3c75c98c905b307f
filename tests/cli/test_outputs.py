"""The command loses nothing that is in a file, and misreads none of its flags or rows."""

import io
import re
from pathlib import Path

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest

import jaxlinreg as jlr

from ..reference import ROOT

DESIGN = "design --factor u=0:1 --factor v=0:1 --basis linear -n 6"
SELECT = "select --labelled runs.csv --pool pool.csv --maximize y -k 2"
FIT = "fit runs.csv --target y --basis linear"


@pytest.fixture
def runs(command, rng):
    table = pd.DataFrame(rng.uniform(20, 40, (12, 2)).round(1), columns=["heat", "time"])
    table.add(0.5).to_csv("pool.csv", index=False)
    table["y"] = (2 * table.heat - table.time + rng.normal(size=12)).round(2)
    table.to_csv("runs.csv", index=False)
    return table


def figure(summary, label):
    return float(re.search(rf"{label} +(\S+)", summary)[1])


@pytest.mark.parametrize(
    "line",
    [
        f"{DESIGN} -o kept.csv",
        f"{DESIGN} -o new.csv --plot kept.svg",
        f"{SELECT} --plot new.png -o kept.csv",
        f"{SELECT} -o new.csv --report kept.html",
        f"{FIT} -o kept.npz",
        f"{FIT} -o new.npz --report new.html --plot kept.pdf",
        "predict model.npz pool.csv -o kept.tsv",
        "backtest runs.csv --target y --basis linear --initial 6 --batch-size 1 --rounds 1 --trials 2 -o kept.csv",
    ],
)
@pytest.mark.slow
def test_a_file_is_replaced_only_by_force_or_by_itself(command, runs, line):
    command(f"{FIT} -o model.npz")
    kept = Path(line.split()[-1])
    kept.write_text("u,v,yield\n0,0,71.5\n")
    before = set(Path().iterdir())
    command(line, error=f"{kept} exists.*--force")
    assert "71.5" in kept.read_text() and set(Path().iterdir()) == before
    command(f"{line} --force")
    assert b"yield" not in kept.read_bytes()
    command(line)


def test_a_workbook_keeps_its_other_sheets(command):
    for _ in range(2):
        command(f"{DESIGN} -o book.xlsx")
    book = openpyxl.load_workbook("book.xlsx")
    book.create_sheet("notes")["A1"] = "calibrated"
    book.save("book.xlsx")
    command(f"{DESIGN} -o book.xlsx", error="book.xlsx exists")
    assert "notes" in openpyxl.load_workbook("book.xlsx")


def test_our_own_models_and_reports_are_brought_up_to_date(command, runs):
    command(f"{FIT} -o model.npz --report fit.html")
    runs[:9].to_csv("runs.csv", index=False)
    command(f"{FIT} -o model.npz --report fit.html")
    assert "on 9 runs" in Path("fit.html").read_text("utf-8")
    jlr.save("mine.npz", {"measured": np.arange(3)})
    command(f"{FIT} -o mine.npz", error="mine.npz exists")


def test_names_that_look_like_numbers_are_written_as_typed(command, runs):
    ids = ["1e5", "1.10", "1.1", "12", *(f"x{i}" for i in range(8))]
    pd.read_csv("pool.csv").assign(id=ids).to_csv("pool.csv", index=False, float_format="%.2f")
    command(SELECT.replace("-k 2", "-k 12 -o picks.xlsx"))
    picks = pd.read_excel("picks.xlsx", dtype=object).sort_values("row")
    assert list(map(str, picks.id)) == ids and not any(isinstance(cell, str) for cell in picks.heat)
    for levels in ("007,008,1e5", "1e-3,1.10,12345678901234567"):
        output = command(f"design --factor lot={levels} --factor u=0:1 --basis quadratic -n 12")[0]
        assert set(pd.read_csv(io.StringIO(output), dtype=str).lot) == set(levels.split(","))
    runs.assign(lot=["1.1", "1.10"] * 6).to_csv("runs.csv", index=False)
    command(f"{FIT} --categorical lot", error="1.10 and 1.1 may be one level or two")


def test_an_input_under_another_name_is_refused(command, runs):
    pd.read_csv("pool.csv").rename(columns={"heat": "temp"}).to_csv("pool.csv", index=False)
    command(SELECT, error="'heat' is in runs.csv but not in pool.csv, which has 'temp'.*same name.*--ignore 'heat'")
    assert "Inputs: time." in command(f"{SELECT} --ignore heat")[1]


@pytest.mark.parametrize(
    ("prefix", "label", "summary"),
    [("", "Gesamt", "sum"), ("R", "Gesamt", "sum"), ("R", "Moyenne", "mean"), ("", "", "sum")],
)
def test_a_summary_in_any_language_is_refused(command, runs, prefix, label, summary):
    table = runs.set_axis([f"{prefix}{i + 1}" for i in range(12)])
    table.loc[label] = runs.agg(summary).round(3)
    table.to_csv("runs.csv", index_label="run")
    command(SELECT, error="row 13.*If it is a summary, remove it. If it is a run")


def test_a_column_that_counts_the_rows_is_an_input_only_if_it_is_named_or_alone(command, runs):
    runs.assign(step=np.arange(12) + 1).to_csv("runs.csv", index=False)
    command(FIT, error="'step' just counts the rows.*--ignore 'step'.*--columns")
    assert "Inputs: heat, step." in command(f"{FIT} --columns heat,step")[1]
    assert "Inputs: step." in command(f"{FIT} --ignore heat,time")[1]


def test_levels_with_commas_and_dashes(command, runs):
    for levels in ("THF,1,4-dioxane", '"a,b",N,N-dimethylformamide'):
        command(f"design --factor 's={levels}' -n 6", error="would split.*double quotes")
    runs.assign(batch=["8-1", "8", "9"] * 4).to_csv("runs.csv", index=False)
    assert "batch (3 levels)" in command(FIT)[1]
    runs.assign(batch=["60-70", "80", "90"] * 4).to_csv("runs.csv", index=False)
    command(FIT, error="'60-70' is not a number. Correct it; .*--categorical")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_blank_results_can_be_called_failures(command, runs, kind):
    getattr(runs.assign(y=runs.y.mask(runs.index < 3)), f"to_{kind}")(f"runs.{kind}", index=False)
    line = SELECT.replace("runs.csv", f"runs.{kind}")
    assert re.search('in 3 rows.*pending.*--failed ""', command(line)[1])
    assert "3 of the runs failed" in command(f"{line} --failed ''")[1]


def test_the_summary_describes_the_model_where_runs_are_replicated(command, rng):
    kinds = np.arange(120) % 3
    pd.DataFrame({"kind": np.array(list("abc"))[kinds], "y": 10 * kinds + rng.normal(size=120)}).to_csv("runs.csv")
    summary = command(FIT)[0]
    assert figure(summary, "Leave-one-out R2") > 0.98 and figure(summary, "At a new setting") > 8


def test_the_summary_allows_for_known_noise(command, rng):
    u, deviation = rng.random(60), np.where(np.arange(60) % 3, 0.02, 5)
    y = 3 * u + deviation * rng.normal(size=60)
    pd.DataFrame({"u": u, "sd": deviation, "y": y}).to_csv("runs.csv", index=False)
    summary = command(f"{FIT} --noise sd")[0]
    assert figure(summary, "Leave-one-out R2") > 0.99
    assert figure(summary, r"\n *u") == pytest.approx(np.polyfit(u, y, 1, w=1 / deviation)[0], abs=0.01)


def test_a_device_that_runs_out_of_memory_is_a_message(command, runs, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8000000000 bytes.")

    monkeypatch.setattr(jlr, "suggest", exhausted)
    command(SELECT, error="Out of memory.*8000000000 bytes")


def test_a_model_of_the_last_release_reads_molecules_as_it_did(command):
    path = ROOT / "tests" / "fixtures" / "command_format_4"
    expected = pd.read_csv(f"{path}.csv")
    expected[["smiles"]].to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(command(f"predict {path}.npz new.csv")[0]))
    np.testing.assert_allclose(found[["prediction", "std"]], expected[["prediction", "std"]], rtol=1e-6)


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_text_file_tells_excel_that_it_is_utf_8_and_a_pipe_gets_plain_text(command, suffix):
    line = "design --factor 'dose µM=0:1' --factor base=éther,eau --basis linear -n 4"
    command(f"{line} -o plan.{suffix}")
    assert Path(f"plan.{suffix}").read_bytes().startswith(b"\xef\xbb\xbfdose \xc2\xb5M")
    assert command(f"{line} --existing plan.{suffix}")[0].startswith("dose µM,base\n")
