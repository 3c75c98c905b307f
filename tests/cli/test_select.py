"""jaxlinreg select."""

import io
import itertools
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import BayesianRidge

from jaxlinreg._arrays import passes
from jaxlinreg._selection.pools.disk import DiskPool

from .. import reference
from ..problems import CLASSES, POOL
from .helpers import effect, frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_the_command_names_a_run_that_keeps_the_limits_and_what_is_to_gain(command):
    heat = np.arange(30, 100, 5)
    runs = pd.DataFrame(
        {"heat": heat, "base": ["K", "Na"] * 7, "yield": heat + 0.3 * np.sin(heat), "impurity": heat / 100}
    )
    runs.to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --factor heat=30:95 --factor base=K,Na --maximize yield -k 2"
    messages = command(f"{line} --where heat<=65 --report page.html")[1]
    assert messages.count("heat = 65\n") + messages.count("heat = 65.") == 2 and "Expected gain" in messages
    page = Path("page.html").read_text("utf-8")
    assert "Run to adopt now" in page and "Best base" in page
    output, messages = command(f"{line} --require impurity<0.5")
    assert "heat = 50" not in messages and (pd.read_csv(io.StringIO(output)).heat <= 50).all()


@pytest.mark.long
def test_the_command_learns_classes_from_a_table_with_gaps(command):
    table = pd.DataFrame({"u": POOL[:200, 0], "v": POOL[:200, 1], "kind": np.char.add("=", CLASSES[:200])})
    table.loc[::20, "v"] = np.nan
    table.assign(kind=table.kind[:60]).to_csv("all.csv", index=False)
    line = "select --labelled all.csv --pool all.csv --classify kind -k 5"
    command(line, error="--fill-missing")
    picks = frame(command(f"{line} --fill-missing")[0])
    assert (picks.row > 60).all() and picks.probability.median() < 0.8 and picks.prediction.str.startswith("'=").all()
    assert "with 3 classes, on 60 runs" in command("fit all.csv --classify kind --fill-missing -o model.npz")[0]
    assert np.mean(frame(command("predict model.npz all.csv")[0]).prediction.str[1:] == table.kind) > 0.85
    replay = command("backtest all.csv --classify kind --fill-missing --rounds 1 --trials 2")[0]
    assert frame(replay).accuracy.min() > 0.4
    command("fit all.csv --classify u", error="row 1.*is a quantity, and not a class")


def test_the_command_takes_known_noise_and_hints_at_logarithms(command):
    Path("runs.csv").write_text("x,y,sd\n1,1,0.1\n2,2.1,0.1\n3,900,900\n4,3.9,0.1\n5,5.1,0.1\n6,6,\n")
    summary, messages = command("fit runs.csv --target y --noise sd -o model.npz")
    assert "Inputs                x\n" in summary and "pass --log 'y'" in messages
    assert frame(command("predict model.npz runs.csv")[0]).prediction[2] < 30
    assert len(frame(command("select --labelled runs.csv --factor x=0:9 --minimize y --noise y=sd -k 2")[0])) == 2
    command("fit runs.csv --target y --noise z=sd", error="RESULT=COLUMN")


SELECT = "select --labelled runs.csv --pool pool.csv --target yield --basis linear"


@pytest.mark.slow
def test_two_rounds_on_the_reaction_table(command):
    reactions = pd.read_csv(reference.shared("data/buchwald_hartwig.csv"))
    reactions.drop(columns="yield").to_csv("pool.csv", index=False)
    done = reactions.sample(100, random_state=0).index.tolist()
    for _ in range(2):
        reactions.loc[done].to_csv("runs.csv", index=False)
        picks = frame(command("select --labelled runs.csv --pool pool.csv --target yield -k 12")[0])
        assert picks.columns.tolist() == ["row", *reactions.columns[:-1], "prediction", "std", "score"]
        chosen = reactions.loc[picks.row - 1]
        np.testing.assert_array_equal(picks.iloc[:, 1:5], chosen.iloc[:, :4])
        assert len(set(chosen.index) - set(done)) == 12
        assert 0.3 < np.sqrt(np.mean(np.square((chosen["yield"].to_numpy() - picks.prediction) / picks["std"]))) < 3
        done += chosen.index.tolist()


def test_select_equals_a_dense_replay_in_the_users_units(command, tables):
    runs, pool = tables
    output, messages = command(f"{SELECT} -k 5 --criterion variance --plot picks.png")
    assert output == command(f"{SELECT} -k 5 --criterion variance")[0]
    assert "Skipping 30 candidates" in messages
    assert Path("picks.png").read_bytes().startswith(b"\x89PNG")
    both = pd.concat([pool[:30], pool])
    phi, y = np.column_stack([np.ones(200), (pool - both.mean()) / both.std(ddof=0)]), runs["yield"].to_numpy()
    off = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer, picks = BayesianRidge(fit_intercept=False, tol=1e-12, **off).fit(phi[:30], y - y.mean()), frame(output)
    mean, deviation = peer.predict(phi[picks.row - 1]), reference.variances(phi, np.linalg.inv(peer.sigma_))
    np.testing.assert_allclose(picks.prediction, mean + y.mean(), rtol=1e-6)
    np.testing.assert_allclose(picks["std"], np.sqrt(deviation[picks.row - 1] + 1 / peer.alpha_), rtol=1e-4)
    best = reference.replay(phi, picks.row - 1, np.linalg.inv(peer.sigma_), peer.alpha_, eligible=np.arange(200) >= 30)
    np.testing.assert_allclose([picks.score] * 2, best, rtol=1e-4)


def test_pending_runs_repeats_and_outliers(command, tables):
    runs, pool = tables
    first = frame(command(f"{SELECT} -k 5 --criterion variance")[0])
    pd.concat([runs, first.iloc[:2][["heat", "time"]]]).to_csv("runs.csv", index=False)
    output, messages = command(f"{SELECT} -k 3 --criterion variance")
    assert "(31, 32): they count as pending" in messages
    assert frame(output).row.tolist() == first.row[2:].tolist()
    command(f"{SELECT} -k 169", error="169 picks, but only 168 of the 200")
    runs.to_csv("runs.csv", index=False)
    pool.loc[77] = [9999, 3]
    pool.to_csv("pool.csv", index=False)
    output, messages = command(f"{SELECT} -k 5 --criterion variance --repeats")
    assert 78 not in frame(output).row.tolist() and "78" in messages
    pool.loc[77] = [250, 3]
    pool.to_csv("pool.csv", index=False)
    output, messages = command(f"{SELECT} -k 5 --criterion variance --repeats")
    assert frame(output).row.tolist().count(78) > 0
    assert "outliers, far from the other candidates: rows 78" in messages
    assert 78 not in frame(command(f"{SELECT} -k 5 --criterion variance --skip-outliers")[0]).row.tolist()


def test_with_no_labels_the_picks_cover_the_levels(command):
    Path("pool.csv").write_text("solvent,heat\n" + "".join(f"{s},{t}\n" for s in "abc" for t in (1, 2, 3)))
    picks = frame(command("select --pool pool.csv -k 3")[0])
    assert sorted(picks.solvent) == ["a", "b", "c"]
    assert picks.prediction.isna().all()


def test_a_streamed_npy_pool_gives_the_same_picks(command, tables, monkeypatch):
    np.save("pool.npy", tables[1].to_numpy())
    expected = command(f"{SELECT} -k 5 --criterion variance")[0]
    monkeypatch.setattr(passes, "MAX_CHUNK_ROWS", 20)  # or the whole pool would fit in a shortlist
    with mock.patch.object(DiskPool, "take", autospec=True, side_effect=DiskPool.take) as take:
        output = command(f"{SELECT} -k 5 --criterion variance".replace("pool.csv", "pool.npy"))[0]
    assert 160 in [len(call.args[1]) for call in take.call_args_list]
    pd.testing.assert_frame_equal(frame(output), frame(expected))
    np.save("pool.npy", np.where(np.arange(200)[:, None] == 150, np.nan, tables[1]))
    command(f"{SELECT} -k 5".replace("pool.csv", "pool.npy"), error="pool.npy, row 151, column 'heat'")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("fit missing.csv --target yield", "missing.csv: No such file"),
        ("fit runs.csv --target yeild", "no column 'yeild'. Its header is 'heat', 'time', 'yield'"),
        ("fit runs.csv --target yield -o runs.csv", "one of the inputs"),
        ("fit runs.csv --target yield -o nowhere/model.npz", "folder does not exist"),
        ("predict runs.csv pool.csv -o out.csv", "not a jaxlinreg file"),
        ("select --labelled runs.csv --pool pool.csv -k 2 -o out.csv", "--target"),
    ],
)
def test_mistakes_are_named_and_write_nothing(command, tables, line, error):
    command(line, error=error)
    assert sorted(path.name for path in Path().iterdir()) == ["pool.csv", "runs.csv"]


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "jaxlinreg", "select", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True, timeout=60)
    assert "--labelled" in result.stdout
    assert not {"jax", "numpy", "pandas"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.long
def test_a_campaign_through_files_ends_near_an_interior_optimum(command, rng):
    def run(path):
        runs = pd.read_csv(path)
        miss = np.square((runs.heat - 83) / 25) + np.square(np.log10(runs.conc / 0.05) / 2)
        runs["yield"] = 90 * np.exp(-miss) - 15 * (runs.solvent == "water") + 0.3 * rng.normal(size=len(runs))
        runs.to_csv(path, index=False)
        return runs

    factors = "--factor heat=40:120 --factor conc=0.001:10:log --factor solvent=water,ethanol"
    command(f"design {factors} -n 12 --blocks 2 --center-points 2 -o 0.csv")
    first = run("0.csv")
    assert first.block.tolist() == [1] * 6 + [2] * 6 and ((first.heat == 80) & (first.conc == 0.1)).sum() >= 2
    for step in range(1, 5):
        past = " ".join(f"--labelled {before}.csv" for before in range(step))
        messages = command(f"select {past} {factors} --maximize yield -k 3 -o {step}.csv")[1]
        run(f"{step}.csv")
    runs = pd.concat(map(pd.read_csv, [f"{step}.csv" for step in range(5)]), ignore_index=True)
    best = runs.loc[runs["yield"].idxmax()]
    assert abs(best.heat - 83) < 5 and 0.03 < best.conc < 0.09 and best.solvent == "ethanol"
    assert f"with yield = {runs['yield'][:-3].max():.10g}" in messages
    runs.to_csv("all.csv", index=False)
    assert (
        "Inputs                log(conc), heat, solvent (2 levels)\n"
        in command("fit all.csv --target yield --log conc")[0]
    )


def test_requirements_costs_and_a_budget(command, rng):
    pool = pd.DataFrame({"heat": np.arange(0, 101.0), "price": np.where(np.arange(101) % 2, 1, 50)})
    pool[::9].assign(waste=lambda t: 100 - t.heat + rng.normal(size=12), impurity=lambda t: t.heat / 100).drop(
        columns="price"
    ).to_csv("runs.csv", index=False)
    pool[::-1].assign(heat=lambda t: t.heat + 0.5).to_csv("pool.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --minimize waste --cost price --budget 3 -k 9"
    assert frame(command(f"{line} --ignore impurity")[0]).heat[0] > 95
    picks = frame(command(f"{line} --require impurity<0.5")[0])
    assert picks.price.tolist() == [1, 1, 1] and 45 < picks.heat[0] < 50 and picks.chance[0] > 0.5
    np.testing.assert_allclose(picks.prediction_impurity, picks.heat / 100, atol=0.01)
    command(f"{line} --require purity>1", error="no column 'purity'")


def test_rounded_runs_are_not_picked_again_and_valid_rows_are_not_outliers(command):
    pd.DataFrame({"x": np.float32([0.1, 2 / 15, 0.4, 0.7])}).to_parquet("pool.parquet")
    Path("runs.csv").write_text("x,y\n0.1,1\n0.7,2\n0.1333,1.2\n")
    assert (
        frame(command("select --labelled runs.csv --pool pool.parquet --target y -k 1 --criterion variance")[0]).row[0]
        == 3
    )
    blends = np.random.default_rng(0).dirichlet([8, 1, 0.2], 300)
    pd.DataFrame(np.vstack([blends, np.eye(3)]), columns=list("abc")).assign(conc=np.logspace(-9, -2, 303)).to_csv(
        "pool.csv", index=False
    )
    assert "Skipping 0 outliers" in command("select --pool pool.csv -k 1 --skip-outliers --criterion variance")[1]


SQUARE = "--factor u=0:1 --factor v=0:1"


@pytest.mark.parametrize("blocks", [(1, 2), ("B1", "B2")])
@pytest.mark.long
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_level_of_the_runs_that_no_factor_lists_is_named(command, tmp_path):
    rows = "60,water,41\n70,ethanol,55\n80,WATER,63\n90,ethanol,71\n100,water,58\n"
    (tmp_path / "runs.csv").write_text("heat,solvent,yield\n" + rows)
    factors = "--factor heat=60:100:5 --factor solvent=water,ethanol"
    output, messages = command(f"select --labelled runs.csv {factors} --maximize yield -k 2")
    assert "The runs have the levels ['WATER'] for 'solvent'" in messages and "WATER" not in output


@pytest.mark.long
def test_earlier_files_guide_the_first_picks_and_are_trusted_as_far_as_they_agree(command, runs):
    runs.assign(y=100 * runs.y)[["y", "v", "u"]].to_csv("like.csv", index=False)
    runs.assign(y=-runs.y).to_csv("unlike.csv", index=False)
    for among in ("--pool pool.csv", "--factor u=0:1 --factor v=0:1"):
        picks = frame(command(f"select {among} --earlier like.csv --maximize y -k 1")[0])
        assert np.abs(picks[["u", "v"]] - [0.7, 0.3]).max(axis=None) < 0.25
    line = "select --labelled runs.csv --pool pool.csv --earlier like.csv --earlier unlike.csv --maximize y -k 1"
    like, unlike = map(float, re.findall(r"Trust in .*: (.*)", command(line)[1]))
    assert like > 0.5 > -0.5 > unlike
    runs.drop(columns="v").to_csv("like.csv", index=False)
    command(line, error="like.csv.*'v'")


@pytest.mark.slow
def test_an_earlier_file_guides_to_an_aimed_value_on_a_log_scale(command):
    table = pd.DataFrame({"u": np.linspace(0, 1, 21), "y": np.logspace(0, 3, 21)})
    table.to_csv("earlier.csv", index=False)
    table[["u"]].to_csv("pool.csv", index=False)
    table.iloc[[0, -1]].to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --earlier earlier.csv --aim y=125 --log y -k 1"
    assert frame(command(line)[0]).u[0] == pytest.approx(np.log10(125) / 3, abs=0.11)
    table.assign(y=table.y - 1).to_csv("earlier.csv", index=False)
    command(line, error="earlier.csv.*above zero")


@pytest.mark.slow
def test_an_earlier_file_guides_the_first_picks_to_an_aimed_value_and_within_a_requirement(command):
    u = np.linspace(0, 1, 21)
    pd.DataFrame({"u": u, "y": 100 * u, "waste": 10 * u}).to_csv("earlier.csv", index=False)
    pd.DataFrame({"u": u}).to_csv("pool.csv", index=False)
    line = "select --pool pool.csv --earlier earlier.csv -k 1"
    assert frame(command(f"{line} --aim y=70")[0]).u[0] == pytest.approx(0.7, abs=0.11)
    assert 0.1 < frame(command(f"{line} --maximize y --require waste<=4")[0]).u[0] <= 0.45
    assert frame(command(f"{line} --maximize y")[0]).u[0] > 0.8


@pytest.mark.slow
def test_rows_of_a_class_are_found(command, runs):
    runs.assign(y=np.where(runs.u > 0.6, "hit", "miss")).to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --classify y -k 5 --find"
    assert (frame(command(f"{line} hit --report page.html")[0]).u > 0.6).all()
    assert "Labels to check" in Path("page.html").read_text("utf-8")
    command(f"{line} hits", error="one of its classes")


@pytest.mark.slow
def test_blends_have_few_ingredients(command):
    for line in ("select -k 6", "design --basis linear -n 6"):
        blends = frame(command(f"{line} --mixture a,b,c,d=100 --nonzero a,b,c,d=2")[0])[list("abcd")]
        assert (blends != 0).sum(axis=1).max() <= 2 and np.allclose(blends.sum(axis=1), 100)
    command("select -k 6 --mixture a,b,c=100 --nonzero a,b,c=0", error="a whole K of 1 or more")


@pytest.mark.slow
def test_a_range_bounds_predictions_and_names_the_results_outside_it(command, runs):
    runs.assign(y=runs.y.clip(upper=2.7)).to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 4 --label-range"
    assert frame(command(f"{line} :2.7")[0]).prediction.max() <= 2.7
    command("fit runs.csv --target y --label-range y=:2.7 -o model.npz")
    assert frame(command("predict model.npz pool.csv")[0]).prediction.max() == 2.7
    command(f"{line} 0:{np.sort(runs.y)[9]}", error=r"outside 0 to .* in rows \d+, ")


@pytest.mark.slow
def test_a_search_keeps_a_limit_on_a_column_that_only_the_pool_has(command):
    pd.DataFrame({"x": np.arange(0, 12, 2), "y": [0.1, 2.0, 4.1, 5.9, 8.0, 10.1]}).to_csv("runs.csv", index=False)
    pd.DataFrame({"x": np.arange(1, 13, 2), "price": [1, 1, 1, 1, 9, 9]}).to_csv("pool.csv", index=False)
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 2 --ignore price --where price<=5"
    assert (frame(command(line)[0]).price == 1).all()
