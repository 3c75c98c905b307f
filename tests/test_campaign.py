"""A laboratory's campaign through the command, and what the command reports."""

import io
import itertools
import re
from fractions import Fraction
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

from . import reference


def frame(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def effect(summary, name):
    return [float(cell) for cell in re.search(rf"^  {re.escape(name)}  +(-?\d.*)", summary, re.MULTILINE)[1].split()]


@pytest.mark.slow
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


@pytest.mark.parametrize("verb", ["design -n 14", "select -k 14"])
def test_no_run_breaks_a_limit_or_a_sum_as_it_is_written(command, verb):
    flags = "--mixture a,b,c=1 --factor a=0.1:0.7 --factor base=NaH,KOH --factor solvent=water,oil --where 3*a+7*b<=3.1"
    runs = frame(command(f"{verb} {flags} --forbid solvent=water,base=NaH")[0], dtype=str)
    a, b, c = (runs[name].map(Fraction) for name in "abc")
    assert len(runs) == 14 and (a + b + c == 1).all() and (3 * a + 7 * b <= Fraction("3.1")).all()
    assert (a >= Fraction("0.1")).all() and (a <= Fraction("0.7")).all() and (b >= 0).all() and (c >= 0).all()
    assert not ((runs.solvent == "water") & (runs.base == "NaH")).any()


def test_designs_on_a_triangle_a_simplex_and_a_rounded_lattice(command):
    runs = frame(command("design --factor u=0:4 --factor v=0:4 --where 2*u+v<=4 -n 6")[0])
    assert sorted(runs.to_numpy().tolist()) == [[0, 0], [0, 2], [0, 4], [1, 0], [1, 2], [2, 0]]
    expected = [[0, 0, 1], [0, 0.5, 0.5], [0, 1, 0], [0.5, 0, 0.5], [0.5, 0.5, 0], [1, 0, 0]]
    assert sorted((frame(command("design --mixture a,b,c=100 -n 6")[0]).to_numpy() / 100).tolist()) == expected
    lattice = [parts for parts in itertools.product(range(7), repeat=3) if sum(parts) == 6]
    (pd.DataFrame(lattice, columns=list("abc")) / 6).round(3).to_csv("lattice.csv", index=False)
    assert (
        sorted(frame(command("design --candidates lattice.csv -n 6")[0])[list("abc")].to_numpy().tolist()) == expected
    )


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--factor u=0:1 --where u>=2", "region is empty"),
        ("--factor u=0:1:log", "log range cannot reach zero"),
        ("--factor u=0:1 --where w<=2", "'w' is an unknown name"),
        ("--factor u=a,b --forbid u=c", "no level 'c'"),
        ("--factor u=a,b --forbid w=a", "with names from 'u'"),
        ("--mixture a,b=100 --factor a=0:10 --factor b=0:10", "region is empty"),
        ("--factor u=a,b --center-points 1", "no centre"),
    ],
)
def test_a_wrong_region_names_its_cause(command, flags, error):
    command(f"design {flags} -n 4", error=error)


def test_effects_on_the_reaction_table_agree_with_statsmodels(command):
    reactions = pd.read_csv(path := reference.shared("data/buchwald_hartwig.csv")).rename(columns={"yield": "y"})
    peer = smf.ols("y ~ " + " + ".join(f"C({name}, Sum)" for name in reactions.columns[:4]), reactions).fit()
    name = "C(base, Sum)[S.MTBD]"
    found = effect(command(f"fit {path} --target yield --basis linear")[0], "base = MTBD")
    np.testing.assert_allclose(found[:4], [peer.params[name], peer.bse[name], *peer.conf_int().loc[name]], rtol=2e-3)
    assert found[4] == pytest.approx(peer.pvalues[name], rel=5e-3, abs=0)


def test_effects_blocks_and_lack_of_fit_agree_with_statsmodels(command, rng):
    runs = pd.DataFrame(
        list(itertools.product([60, 70, 80, 90, 100], "ab", [1, 2])) * 2, columns=["T", "kind", "block"]
    )
    runs["y"] = 50 - np.square(runs["T"] - 80) / 20 + runs.block + rng.normal(size=40)
    runs.to_csv("runs.csv", index=False)
    summary = command("fit runs.csv --target y --basis interactions")[0]
    peer = smf.ols("y ~ I(T - 80) * C(kind, Sum) + C(block, Sum)", runs).fit()
    for ours, theirs in (
        ("T", "I(T - 80)"),
        ("kind = a × T", "I(T - 80):C(kind, Sum)[S.a]"),
        ("block = 1", "C(block, Sum)[S.1]"),
    ):
        np.testing.assert_allclose(effect(summary, ours)[:2], [peer.params[theirs], peer.bse[theirs]], rtol=5e-3)
    test = anova_lm(peer, smf.ols("y ~ C(T):C(kind):C(block)", runs).fit()).iloc[1]
    assert f"F = {test.F:.4g} on 15 and 20 degrees of freedom, p = {test['Pr(>F)']:.3g}: the model misses" in summary
    assert "none is evident" in command("fit runs.csv --target y --basis quadratic")[0]


def test_a_saturated_design_a_mixture_and_replicates(command, rng):
    cube = np.array(list(itertools.product([-1, 1], repeat=3)))
    seven = np.column_stack([cube, cube * np.roll(cube, 1, 1), cube.prod(1)])
    pd.DataFrame(seven, columns=list("abcdefg")).assign(y=rng.normal(size=8)).to_csv("seven.csv", index=False)
    summary = command("fit seven.csv --target y --basis linear")[0]
    assert "nothing is left to estimate the noise" in summary and len(effect(summary, "a")) == 1

    blends = pd.DataFrame(rng.multinomial(100, [1 / 3] * 3, 12), columns=list("abc"))
    blends.assign(y=blends @ [0.1, 0.2, 0.5] + 0.01 * rng.normal(size=12)).to_csv("blends.csv", index=False)
    summary, messages = command("fit blends.csv --target y --basis linear")
    assert "taken as a mixture" in messages and effect(summary, "c")[0] == pytest.approx(50, abs=0.3)

    pd.DataFrame({"x": [1, 2, 4, 7, 8] * 2, "y": np.tile([0, 9, -7, 8, -3], 2) + 0.1 * rng.normal(size=10)}).to_csv(
        "twice.csv", index=False
    )
    # At a new setting the model explains under 30% of the labels' variance, which is 38.6.
    assert float(command("fit twice.csv --target y")[0].partition("At a new setting")[2].split()[0]) ** 2 > 0.7 * 38.6


def test_several_targets_logs_constant_columns_and_digits_reach_a_saved_model(command, rng):
    dose = 10 ** rng.uniform(-3, 4, 20)
    runs = pd.DataFrame(
        {"dose": dose, "fixed": [0.3, 0.1 + 0.2] * 10, "rate": 3 * dose**0.5 * np.exp(0.05 * rng.normal(size=20))}
    )
    runs.assign(mass=1e7 + 0.01 * np.log(dose) + 1e-3 * rng.normal(size=20)).to_csv("runs.csv", index=False)
    Path("new.csv").write_text("dose,fixed\n100,0.31\n")
    for basis in ("linear", "smooth"):
        summary = command(f"fit runs.csv --target rate --target mass --log dose,rate --basis {basis} -o model.npz")[0]
        assert summary.count("Inputs                log(dose), fixed\n") == 2
        new = frame(command("predict model.npz new.csv")[0]).iloc[0]
        assert 24 < new.low < 30 < new.high < 37 and new.prediction == pytest.approx(30, rel=0.06)
        assert new.prediction_mass - 1e7 == pytest.approx(0.046, abs=2e-3)
    command("fit runs.csv --target rate --log speed", error="no column 'speed'")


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


def test_the_report_stands_alone_and_keeps_text_as_text(command, rng):
    name, level = "<script>alert(1)</script>", '"><img src=x>'
    runs = pd.DataFrame({name: rng.random(16), "kind": [level, "b"] * 8})
    runs.assign(y=5 * runs[name] + 0.1 * rng.normal(size=16)).to_csv("runs.csv", index=False)
    for basis in ("smooth", "linear"):
        summary = command(f"fit runs.csv --target y --basis {basis} --report page.html")[0]
        tags, texts, parser = [], [], HTMLParser()
        parser.handle_starttag, parser.handle_data = (
            lambda tag, pairs, tags=tags: tags.extend([tag, *dict(pairs)]),
            texts.append,
        )
        parser.feed(Path("page.html").read_text("utf-8"))
        assert tags.count("svg") == 4 and not {"script", "img", "src", "href"} & set(tags)
        assert name in texts and level in texts
        assert effect(summary, name)[0] > 1


def test_backtest_replays_a_search(command, rng):
    x = rng.random(120)
    pd.DataFrame({"x": x, "y": np.square(x - 0.6) + 1e-3 * rng.normal(size=120)}).to_csv("runs.csv", index=False)
    line = "backtest runs.csv --minimize y --rounds 2 --trials 2 --initial 6 --batch-size 4 --plot search.png"
    last = frame(command(line)[0]).groupby("criterion").last()
    assert last.best["improvement"] < last.best["random"]
