"""The command on files as laboratories keep them: blocks, other results, failed runs, molecules and sequences."""

import bz2
import gzip
import itertools
import lzma
import os
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.formula.api as smf
import xlsxwriter

from . import reference
from .test_campaign import effect, frame

SQUARE = "--factor u=0:1 --factor v=0:1"


@pytest.fixture
def runs(command, rng):
    """Twenty runs with a peak at (0.7, 0.3), and a pool that is a grid."""
    table = pd.DataFrame(rng.random((20, 2)).round(3), columns=["u", "v"])
    table["y"] = (3 - 4 * np.square(table - [0.7, 0.3]).sum(axis=1) + 0.01 * rng.normal(size=20)).round(3)
    table.to_csv("runs.csv", index=False)
    pd.DataFrame(itertools.product(np.arange(11) / 10, repeat=2), columns=["u", "v"]).to_csv("pool.csv", index=False)
    return table


@pytest.mark.parametrize("blocks", [(1, 2), ("B1", "B2")])
def test_blocks_shift_the_results_in_fit_predict_and_select(command, rng, blocks):
    star = 2**0.5 * np.vstack([np.eye(2), -np.eye(2)])
    points = np.vstack([list(itertools.product([-1, 1], repeat=2)), np.zeros((3, 2)), star, np.zeros((3, 2))])
    table = pd.DataFrame(points, columns=["u", "v"]).assign(Block=np.repeat(blocks, 7))
    table["y"] = table.eval("80 + u + 0.6*v - 1.3*u*u - v*v") + np.repeat([2.2, -2.2], 7) + 0.1 * rng.normal(size=14)
    table.to_csv("runs.csv", index=False)
    peer = smf.ols("y ~ u * v + I(u * u) + I(v * v) + C(Block, Sum)", table).fit()
    summary = command("fit runs.csv --target y --basis quadratic -o model.npz")[0]
    assert float(summary.partition("R2")[2].split()[0]) > 0.9 and not re.search("Block.* ×|× Block", summary)
    assert effect(summary, "u × v")[4] == pytest.approx(peer.pvalues["u:v"], rel=5e-3)
    np.testing.assert_allclose(frame(command("predict model.npz runs.csv")[0]).prediction, peer.predict(), atol=0.02)

    def average_block(rows):
        return np.mean([peer.predict(rows.assign(Block=block)) for block in blocks], axis=0)

    table[["u", "v"]].to_csv("new.csv", index=False)
    np.testing.assert_allclose(
        frame(command("predict model.npz new.csv")[0]).prediction, average_block(table), atol=0.02
    )
    for basis, tolerance in (("quadratic", 0.05), ("smooth", 0.3)):
        picks = frame(command(f"select --labelled runs.csv {SQUARE} --maximize y -k 1 --basis {basis}")[0])
        assert abs(picks.u[0] - 0.38) < 0.3 and abs(picks.v[0] - 0.3) < 0.3
        np.testing.assert_allclose(picks.prediction, average_block(picks), atol=tolerance)


def test_several_aims_name_the_front_and_draw_it(command, runs):
    runs = runs.assign(waste=np.square(runs[["u", "v"]] - [0.2, 0.8]).sum(axis=1))
    runs.to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv -k 4"
    output, messages = command(f"{line} --maximize y --minimize waste --plot front.svg")
    beaten = [((runs.y > run.y) & (runs.waste < run.waste)).any() for run in runs.itertuples()]
    assert sorted(map(int, re.findall(r"  row (\d+) of", messages))) == (np.flatnonzero(~np.array(beaten)) + 1).tolist()
    picks = frame(output)
    assert np.abs(picks.u + picks.v - 1).max() < 0.15 and np.ptp(picks.u) > 0.15 and "prediction_waste" in picks
    assert "Pareto front" in Path("front.svg").read_text("utf-8")
    assert "Pareto front" in command(f"{line} --maximize y --maximize waste")[1]
    hits = frame(command(f"{line} --aim y=2")[0])
    assert np.abs(3 - 4 * np.square(hits[["u", "v"]] - [0.7, 0.3]).sum(axis=1) - 2).max() < 0.15
    command(f"{line} --maximize y --minimize y", error="two different aims")


def test_steps_fixed_factors_equalities_and_quotas(command, runs):
    def picks(flags, k=4):
        return frame(command(f"select --labelled runs.csv --maximize y -k {k} {flags}")[0])

    stepped = picks("--factor u=0:1:0.25 --factor v=0.35")
    assert stepped.u[0] == 0.75 and (stepped.u % 0.25 == 0).all() and (stepped.v == 0.35).all()
    assert (picks(f"{SQUARE} --where u=0.555").u == 0.555).all()
    assert (picks(f"{SQUARE} --where u+v=0.9").eval("u + v").round(12) == 0.9).all()
    assert (picks("--pool pool.csv --where u=0.5").u == 0.5).all()
    assert picks("--pool pool.csv --at-most 1 --per u").u.is_unique
    command("select --pool pool.csv -k 12 --at-most 1 --per u", error="k=12 picks.*only 11")
    hundredths = picks(SQUARE, 6)[["u", "v"]] * 100
    assert np.allclose(hundredths, hundredths.round()) and not hundredths.duplicated().any()
    plan = frame(command("design --factor u=60:100:5 --factor t=85 -n 3")[0])
    assert sorted(plan.to_numpy().tolist()) == [[60, 85], [80, 85], [100, 85]]


def test_the_value_to_beat_is_inside_the_ranges_and_feasibility_comes_first(command):
    Path("runs.csv").write_text("u,v,y\n.1,.1,.41\n.1,.3,.59\n.3,.1,1.01\n.3,.3,1.19\n.2,.2,.8\n.9,.9,3.6\n")
    best = frame(command("select --labelled runs.csv --factor u=0:0.4 --factor v=0:0.4 --maximize y -k 2")[0]).iloc[0]
    assert (best.u, best.v) == (0.4, 0.4) and best.score > 0.1
    rows = ".1,.1,-.21,.2 .1,.5,-.6,.61 .5,.1,-.59,.6 .5,.5,-1.01,.99 .3,.3,-.6,.59 .2,.4,-.61,.6"
    Path("runs.csv").write_text("\n".join(["u,v,y,g", *rows.split()]))
    Path("pool.csv").write_text("u,v\n.3,1\n1,.3\n0,1\n1,1\n.9,.9\n")
    picks = frame(command("select --labelled runs.csv --pool pool.csv --maximize y --require g>1.6 -k 5")[0])
    assert picks.row[0] == 4 and picks.chance.is_monotonic_decreasing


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


@pytest.mark.slow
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


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_tables_open_under_the_limit_on_size(command, runs, monkeypatch, suffix, module):
    packed = module.compress(Path("runs.csv").read_bytes().replace(b"\n", b"\r\n"))
    Path(path := f"runs.csv.{suffix}").write_bytes(packed)
    assert command(f"fit {path} --target y --basis linear")[0] == command("fit runs.csv --target y --basis linear")[0]
    Path(f"cut.csv.{suffix}").write_bytes(packed[:-20])
    command(f"fit cut.csv.{suffix} --target y", error="is truncated")
    monkeypatch.setattr("jaxlinreg._cli.reading.MAX_TEXT_BYTES", 300)
    command(f"fit {path} --target y", error="over 300 bytes")


def test_a_split_plot_holds_the_hard_factor_and_fit_says_what_that_means(command, rng):
    output = command("design --factor oven=150:250 --factor u=0:1 --factor v=0:1 --hard-to-change oven -n 20")[0]
    plots = (table := frame(output)).groupby("whole_plot").oven
    assert (
        table.whole_plot.is_monotonic_increasing and (plots.nunique() == 1).all() and plots.size().tolist() == [4] * 5
    )
    table.assign(y=table.oven / 50 + rng.normal(size=20)).to_csv("runs.csv", index=False)
    summary = command("fit runs.csv --target y --basis linear")[0]
    assert "Inputs                oven, u, v\n" in summary and "do not allow for them" in summary
    command("design --factor a=0:1 --factor b=0:1 --hard-to-change a --whole-plots 2 -n 8", error="cannot determine")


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


def test_a_carriage_return_in_a_sheet_and_a_dictionary_of_integers(command, runs):
    with xlsxwriter.Workbook("runs.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["kind", "y"], *zip(["a\r\nb", "c"] * 10, runs.y, strict=True)]):
            sheet.write_row(number, 0, row)
    assert "kind = a b " in command("fit runs.xlsx --target y --basis linear")[0]
    pq.write_table(pa.table({"lot": pa.array([3, 7, 9, 9] * 5).dictionary_encode(), "y": runs.y}), "runs.parquet")
    assert "lot (3 levels)" in command("fit runs.parquet --target y --basis linear")[0]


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


def test_a_level_of_the_runs_that_no_factor_lists_is_named(command, tmp_path):
    rows = "60,water,41\n70,ethanol,55\n80,WATER,63\n90,ethanol,71\n100,water,58\n"
    (tmp_path / "runs.csv").write_text("heat,solvent,yield\n" + rows)
    factors = "--factor heat=60:100:5 --factor solvent=water,ethanol"
    output, messages = command(f"select --labelled runs.csv {factors} --maximize yield -k 2")
    assert "The runs have the levels ['WATER'] for 'solvent'" in messages and "WATER" not in output
