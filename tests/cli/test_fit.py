"""jaxlinreg fit and predict, and their summaries and reports."""

import itertools
import re
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

import jaxlinreg as jlr

from .. import reference
from ..problems import POOL
from ..reference import ROOT
from .helpers import effect, frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_every_summary_report_and_picture_takes_gaps_in_numbers_and_in_categories(command):
    table = pd.DataFrame({"u": POOL[:200, 0], "v": POOL[:200, 1], "base": ["NaH", "KOH"] * 100})
    y = 10 * table.u + table.v + 2 * (table.base == "KOH")
    table.loc[::9, "u"] = np.nan
    table.loc[::13, "base"] = None
    table.assign(y=y)[:40].to_csv("runs.csv", index=False)
    table.to_csv("pool.csv", index=False)
    summary, messages = command("fit runs.csv --target y --fill-missing --report fit.html --plot fit.png")
    assert "highest with KOH" in summary and "warning" not in messages
    assert summary.splitlines()[-3].split()[0] == "u"  # the input that matters most
    line = "select --labelled runs.csv --pool pool.csv --maximize y -k 3 --fill-missing --skip-outliers"
    picks, messages = command(f"{line} --report picks.html --plot picks.png")
    picked = frame(picks)
    assert len(picked) == 3 and (np.abs(picked.prediction - y[picked.row - 1].to_numpy()) < 3 * picked["std"]).all()
    command("fit runs.csv --target y --fill-missing --basis linear", error="Leave --basis out")
    for text in (summary, messages, Path("fit.html").read_text("utf-8"), Path("picks.html").read_text("utf-8")):
        assert not re.search(r"\bnan\b", text)


def test_fit_reports_the_leave_one_out_error_and_predict_uses_its_file(command, tables):
    runs, pool = tables
    summary = command("fit runs.csv --target yield --basis linear -o model.npz --plot fit.svg")[0]
    with jax.enable_x64(True):
        model = jlr.load("model.npz")["posterior"].model
        phi, y = np.asarray(model.basis(pool[:30])), (runs["yield"] - runs["yield"].mean()).to_numpy()
        prior, beta = float(model.alpha) * np.eye(3), float(model.beta)
    without = [reference.posterior(np.delete(phi, i, 0), np.delete(y, i), prior, beta)[0] for i in range(30)]
    assert f"Leave-one-out error   {np.sqrt(np.mean(np.square(y - (phi * without).sum(1)))):.4g} " in summary
    pool[["time", "heat"]].to_csv("new.csv", index=False)
    predicted = frame(command("predict model.npz new.csv --plot predicted.pdf")[0])
    np.testing.assert_allclose(predicted.prediction, 500 + 2 * pool.heat - 8 * pool.time, atol=1.5)


def test_a_model_file_of_version_1_still_predicts(command):
    Path("new.csv").write_text("heat,solvent\n70,water\n90,ethanol\n")
    predicted = frame(command(f"predict {ROOT / 'tests/fixtures/command_format_1.npz'} new.csv")[0])
    # It was fitted to yield = heat / 2, plus 10 in ethanol.
    np.testing.assert_allclose(predicted.prediction, [35, 55], atol=0.3)


def test_copied_rows_do_not_hide_the_noise(command, tables):
    pd.concat([tables[0], tables[0][:10]]).to_csv("runs.csv", index=False)
    summary, messages = command("fit runs.csv --target yield")
    assert "10 exact copies" in messages
    assert 0.5 < float(summary.partition("Noise")[2].split()[0]) < 1.5


@pytest.mark.slow
def test_effects_on_the_reaction_table_agree_with_statsmodels(command):
    reactions = pd.read_csv(path := reference.shared("data/buchwald_hartwig.csv")).rename(columns={"yield": "y"})
    peer = smf.ols("y ~ " + " + ".join(f"C({name}, Sum)" for name in reactions.columns[:4]), reactions).fit()
    name = "C(base, Sum)[S.MTBD]"
    found = effect(command(f"fit {path} --target yield --basis linear")[0], "base = MTBD")
    np.testing.assert_allclose(found[:4], [peer.params[name], peer.bse[name], *peer.conf_int().loc[name]], rtol=2e-3)
    assert found[4] == pytest.approx(peer.pvalues[name], rel=5e-3, abs=0)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_several_files_are_one_table_and_a_wild_result_is_named_by_its_own(command, runs):
    runs[:12].to_csv("first.csv", index=False)
    runs[12:][["y", "u", "v"]].to_csv("second.csv", index=False)
    whole, parts = (command(f"fit {files} --target y")[0] for files in ("runs.csv", "first.csv second.csv"))
    assert whole == parts
    runs[12:].assign(y=runs.y.mask(runs.index == 14, -999)).to_csv("second.csv", index=False)
    _, messages = command("fit first.csv second.csv --target y --report fit.html")
    assert "cannot explain the result in row 3 of second.csv" in messages
    for text in (messages, Path("fit.html").read_text("utf-8")):
        assert re.search(r"Labels to check[^,]*row 3 of second.csv", text)


@pytest.mark.slow
def test_a_result_within_its_stated_error_is_not_the_most_doubtful(command, rng):
    u = np.linspace(0, 1, 40)
    table = pd.DataFrame({"u": u, "y": np.sin(3 * u) + 0.02 * rng.normal(size=40), "sd": 0.02})
    table.loc[10, ["y", "sd"]] += np.array([1.0, 2.0])
    table.loc[30, "y"] += 0.2
    table.to_csv("runs.csv", index=False)
    _, messages = command("fit runs.csv --target y --noise sd")
    assert re.search(r"Labels to check in 'y': rows? 31\b", messages)


@pytest.mark.slow
def test_a_split_plot_of_our_own_design_is_tested_against_its_plots(command, rng):
    design = "design --factor oven=100,200 --factor time=1,3 --hard-to-change oven --basis interactions -n 24"
    runs = frame(command(design)[0])
    runs["y"] = runs.time + 3 * rng.normal(size=7)[runs.whole_plot] + rng.normal(size=24)
    runs.to_csv("runs.csv", index=False)
    summary = command("fit runs.csv --target y --basis interactions")[0]
    # In a balanced design, a hard-to-change factor is tested by a regression on the plots' means.
    peer = smf.ols("y ~ oven", runs.groupby("whole_plot").mean()).fit()
    expected = [peer.params.oven, peer.bse.oven, *peer.conf_int().loc["oven"], peer.pvalues.oven]
    np.testing.assert_allclose(effect(summary, "oven"), expected, rtol=5e-3)
    assert "tests allow for them" in summary
    runs[:12].to_csv("first.csv", index=False)
    runs[12:].assign(whole_plot=runs.whole_plot - 3).to_csv("second.csv", index=False)
    assert command("fit first.csv second.csv --target y --basis interactions")[0] == summary
