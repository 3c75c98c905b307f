"""Real labelling jobs: classes, gaps, known noise, corrupt rows, and checks with the user's own model."""

import functools
import io
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxlinreg as jlr
from jaxlinreg.tables import Schema, already_run, fingerprints

from .test_suggest import FREE, POOL, Y, bowl, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")
CENTRES = np.array([[0.2, 0.2], [0.8, 0.3], [0.5, 0.85]])
NAMES = np.array(["ant", "bee", "cat"])
DISTANCES = cdist(POOL, CENTRES)
CLASSES = NAMES[DISTANCES.argmin(1)]


def frame(text):
    return pd.read_csv(io.StringIO(text))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (CLASSES.tolist(), None),
        (pd.Series(pd.Categorical(7 * DISTANCES.argmin(1))), None),
        (DISTANCES.argmin(1), True),
        (pd.array(CLASSES == "ant", "boolean"), True),
    ],
    ids=["text", "categorical", "integers", "booleans"],
)
def test_every_kind_of_label_is_classified_in_its_own_terms(labels, classes):
    found = jlr.classify(jlr.fit(POOL[:60], labels[:60], classes=classes), POOL)
    assert np.mean(found.label == np.asarray(labels)) > 0.88 and set(found.classes) == set(labels)
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-5)


def test_probabilities_are_calibrated_on_noisy_classes(rng):
    labels = NAMES[(DISTANCES + 0.15 * rng.normal(size=(1000, 3))).argmin(1)]
    found = jlr.classify(jlr.fit(POOL[:500], labels[:500]), POOL[500:])
    assert found.probabilities.max(1).mean() == pytest.approx(np.mean(found.label == labels[500:]), abs=0.05)


def test_a_classifier_can_be_saved_conditioned_and_differentiated(tmp_path):
    jlr.save(tmp_path / "classes", jlr.fit(POOL[:60], CLASSES[:60]))
    first = jlr.load(tmp_path / "classes")
    more = jlr.condition(first, POOL[60:250], CLASSES[60:250])
    before, after = (np.mean(jlr.classify(own, POOL).label == CLASSES) for own in (first, more))
    assert before < after
    slope = jax.grad(lambda x: jlr.classify(more, x).probabilities[0, 1])(np.array([[0.5, 0.25]]))
    assert slope[0, 0] > 1
    with pytest.raises(ValueError, match="Row 1 of y has the class 'dog'.*fit again"):
        jlr.condition(first, POOL[:2], ["ant", "dog"])


def test_picks_are_unsure_and_apart_and_keep_their_limits():
    new = suggested(30, CLASSES, aim="classify")
    margins = np.diff(np.sort(DISTANCES)[:, :2]).ravel()
    assert np.median(margins[new.indices]) < 0.4 * np.median(margins)
    assert np.median(np.sort(cdist(new.x, new.x))[:, 1]) > 0.03
    assert (new.prediction == jlr.classify(new.belief, new.x).label).mean() > 0.9
    groups, cost = np.arange(1000) % 7, np.where(POOL[:, 0] > 0.6, 100, 1)
    limited = suggested(14, CLASSES, groups=groups, per_group=2, cost=cost, budget=20, pending=new.x)
    assert np.bincount(groups[limited.indices]).tolist() == [2] * 7 and cost[limited.indices].sum() == 14


def test_one_class_or_none_gives_picks_that_spread_and_a_lone_label_is_kept():
    at_random = np.mean([cdist(POOL, rows).min(1).mean() for rows in np.split(POOL[:800], 50)])
    for x, y in ((POOL[:3], ["ant"] * 3), ([], [])):
        assert cdist(POOL, jlr.suggest(x, y, POOL, 16, aim="classify").x).min(1).mean() < 0.85 * at_random
    labels = pd.Categorical([*CLASSES[:59], "rare"], [*NAMES, "rare", "unseen"])
    found = jlr.classify(jlr.fit(np.vstack([POOL[:59], [2, 2]]), labels), [[2, 2], [0.2, 0.2]])
    assert found.label.tolist() == ["rare", "ant"] and found.probabilities[:, -1].max() < 0.1


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (["a", None, "b"], {}, "Row 1 of y has no class.*pending"),
        ([1, 2, 2.5], {"classes": True}, "Row 2 of y is 2.5, which is a quantity"),
        (["1.5", "n/a", "2.25"], {}, "Row 1 of y is the text 'n/a'"),
        (["a", "b", "a"], {"noise": 1}, "these are classes"),
        ([1, 2, 3], {"noise": [1, -1, 1]}, "Row 1 of noise"),
        ([1, 2, 3], {"missing": "drop"}, '"refuse" or "fill"'),
    ],
)
def test_bad_labels_name_the_row_and_the_way_forward(y, options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit([1.0, 2.0, 3.0], y, **options)


def test_gaps_are_filled_on_request_and_their_absence_is_learnt_from(rng, tmp_path):
    table = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "kind": rng.choice(["a", "b", None], 1000)})
    table.loc[::4, "v"] = np.nan
    y = np.sin(3 * table.u) + 2 * table.v.isna() - 3 * table.kind.isna() + 0.05 * rng.normal(size=1000)
    with pytest.raises(ValueError, match='Row 0 of x has a missing value.*missing="fill"'):
        jlr.fit(table[:60], y[:60])
    jlr.save(tmp_path / "gaps", jlr.fit(table[:60], y[:60], missing="fill"))
    assert np.std(jlr.predict(jlr.load(tmp_path / "gaps"), table).mean - y) < 0.1
    new = jlr.suggest(table[:60], y[:60], table[60:], 5, aim="maximize", missing="fill")
    assert new.x.v.isna().all() and new.x.kind.notna().all()
    with pytest.raises(ValueError, match="Row 0 of x"):
        jlr.predict(new.belief, [[np.inf, 0, 0]])


@pytest.mark.parametrize("model", ["smooth", "quadratic"])
def test_known_noise_keeps_rough_labels_from_spoiling_good_ones(rng, model):
    noise = np.where(np.arange(60) % 2, 1.0, 0.02)
    y = bowl(POOL[:60]) + noise * rng.normal(size=60)
    told, untold = (jlr.fit(POOL[:60], y, model=model, noise=own) for own in (noise, None))
    assert np.std(jlr.predict(told, POOL).mean - bowl(POOL)) < 0.4 * np.std(jlr.predict(untold, POOL).mean - bowl(POOL))
    assert np.median(bowl(jlr.suggest(POOL[:60], y, POOL, 3, aim="maximize", noise=noise, model=model).x)) > 2.95


def test_corrupt_rows_among_the_picks_are_named():
    pool = 4 + POOL
    pool[[100, 700], 0] = 0, 45
    with pytest.warns(jlr.diagnostics.OutlierWarning, match="2 of the 5 picks are outliers") as caught:
        jlr.suggest(pool[:40], Y[:40], pool, 5, mask=FREE)
    assert sorted(caught[0].message.rows) == [100, 700]


def test_picks_to_learn_go_where_the_function_is_hard():
    y = np.where(POOL[:, 0] > 0.7, np.sin(25 * POOL[:, 1]), 0) + 0.01 * Y
    assert np.mean(jlr.suggest(POOL[:200], y[:200], POOL[200:], 60).x[:, 0] > 0.6) > 0.65


def test_a_backtest_judges_suggest_by_the_users_estimator():
    backtest = functools.partial(jlr.diagnostics.backtest, jax.random.key(0), jlr.fit, POOL, rounds=2, repeats=3)
    found = backtest(CLASSES, initial=20, batch_size=20, criteria=["classify"], estimator=KNeighborsClassifier(1))
    assert found.accuracy["classify"][:, -1].mean() > found.accuracy["random"][:, -1].mean() > 0.8
    flat = backtest(Y, initial=20, batch_size=5, criteria=["maximize"], estimator=KNeighborsRegressor(20))
    assert flat.errors["random"].min() > 0.4 and (flat.hits["maximize"][:, -1] > flat.hits["random"][:, -1]).all()


def test_gaps_and_dates_are_the_same_in_every_form():
    codes = Schema.of(table := pa.table({"a": pa.array(["x", None, "y"]).dictionary_encode()})).encode(table)
    np.testing.assert_array_equal(codes.ravel(), [0, np.nan, 1])
    days = pd.Series(pd.to_datetime(["2020-01-01", None, "2020-01-02 03:00"], format="mixed"))
    schema = Schema.of(days.astype("datetime64[s]").to_frame("day"), categorical=["day"])
    for form in (days.astype("datetime64[us]"), days.astype(object)):
        np.testing.assert_array_equal(schema.encode(form.to_frame("day")).ravel(), [0, np.nan, 1])


def test_odd_columns_are_read_or_refused_by_name():
    with pytest.raises(TypeError, match="Column 'v' of x holds vectors"):
        jlr.fit(pd.DataFrame({"v": [[1.0, 2.0], [3.0, 4.0]]}), [1, 2])
    assert Schema.of(pd.Series([3, 5, 3], dtype="category")).levels == (("3", "5"),)
    assert suggested(pool=sparse.dok_array(POOL)).indices.tolist() == suggested().indices.tolist()
    flags = pd.Series(pd.array([None, *(Y[1:] > 2.5)], "boolean"))
    assert np.median(bowl(suggested(y=flags, aim="maximize").x)) > 2.5


def test_runs_are_found_despite_gaps_and_the_order_of_columns():
    pool = pd.DataFrame({"u": [1.0, np.nan, 3.0, 3.0], "v": [4.0, 5.0, 6.0, 6.0], "kind": list("aabc")})
    assert already_run(pool, pool[1:3][["kind", "v", "u"]]).tolist() == [False, True, True, False]
    assert already_run(pool[["u", "v"]].to_numpy(), [[1, 4], [np.nan, 9]]).tolist() == [True, False, False, False]


TWINS = [
    ("[K+].[K+].[O-]C([O-])=O", "[Cs+].[Cs+].[O-]C([O-])=O"),
    ("CC(C)(C)[O-].[Na+]", "CC(C)(C)[O-].[K+]"),
    ("Cl[Pd]Cl", "Cl[Ni]Cl"),
    ("C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O"),
    ("C/C=C/C", "C/C=C\\C"),
    ("C" * 15 + "C(=O)O", "C" * 17 + "C(=O)O"),
]


@pytest.mark.parametrize("pair", TWINS)
def test_molecules_that_differ_are_told_apart_or_warned_of(pair):
    with pytest.warns(jlr.AssumptionWarning, match="same bits.*Leave distinct out"):
        fingerprints(pair, distinct=False)
    assert not np.array_equal(*fingerprints(pair))


def test_text_that_rdkit_would_cut_short_is_refused_in_every_row():
    with pytest.raises(jlr.diagnostics.RowError, match=r"Row 0 .* rows \[2, 3\]") as caught:
        fingerprints(["CC\tO", "CCO", "CCé", "C(C"])
    assert caught.value.rows == [0, 2, 3]


def test_the_command_tells_molecules_apart_and_knows_two_spellings_of_one(command):
    runs = pd.DataFrame({"base": [*TWINS[0] * 3, "C[C@H](N)C(=O)O"], "y": [15, 85, 16, 84, 14, 86, 50]})
    runs.assign(name=["K", "Cs"] * 3 + ["Ala"]).to_csv("runs.csv", index=False)
    assert "say the same" in command("fit runs.csv --target y --smiles base")[1]
    command("fit runs.csv --target y --smiles base --ignore name --fingerprint morgan -o model.npz")
    np.testing.assert_allclose(frame(command("predict model.npz runs.csv")[0]).prediction[:2], [15, 85], atol=5)
    Path("pool.csv").write_text("base\nN[C@@H](C)C(=O)O\nCCO\n")
    output, messages = command("select --labelled runs.csv --pool pool.csv --target y --smiles base --ignore name -k 1")
    assert frame(output).base[0] == "CCO" and "Skipping 1 " in messages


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


@pytest.mark.parametrize("column", ["u", "base"])
def test_a_row_with_a_gap_is_as_uncertain_as_that_input_matters(dtype, column):
    table = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "base": ["NaH", "KOH"] * 500})
    y = (10 * table.u + table.v + 5 * (table.base == "KOH") + 0.05 * np.sin(1e4 * table.u)).to_numpy()
    has_gap = np.arange(1000) % 7 == 0
    table.loc[has_gap, column] = None
    found = jlr.predict(jlr.fit(table[:100], y[:100], pool=table, missing="fill"), table)
    misses, deviations = np.abs(found.mean - y), np.sqrt(found.variance)
    for rows, most in ((has_gap, 4.5), (~has_gap, 0.15)):
        assert np.mean(misses[rows] < 1.96 * deviations[rows]) > 0.88 and np.median(deviations[rows]) < most
    new = jlr.suggest(table[:100], y[:100], table, 30, aim="maximize", mask=has_gap, missing="fill")
    assert np.mean((new.low < y[new.indices]) & (y[new.indices] < new.high)) > 0.8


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


def test_the_command_takes_known_noise_and_hints_at_logarithms(command):
    Path("runs.csv").write_text("x,y,sd\n1,1,0.1\n2,2.1,0.1\n3,900,900\n4,3.9,0.1\n5,5.1,0.1\n6,6,\n")
    summary, messages = command("fit runs.csv --target y --noise sd -o model.npz")
    assert "Inputs                x\n" in summary and "pass --log 'y'" in messages
    assert frame(command("predict model.npz runs.csv")[0]).prediction[2] < 30
    assert len(frame(command("select --labelled runs.csv --factor x=0:9 --minimize y --noise y=sd -k 2")[0])) == 2
    command("fit runs.csv --target y --noise z=sd", error="RESULT=COLUMN")


def test_levels_may_hold_commas_and_colons(command):
    output = command("""design --factor 'solvent=THF,"1,4-dioxane"' --factor 'ratio="1:1","1:2"' -n 4""")[0]
    assert set(frame(output).solvent) == {"THF", "1,4-dioxane"} and set(frame(output).ratio) == {"1:1", "1:2"}
    command("design --factor solvent=THF,1,4-dioxane -n 3", error="would split '1,4-dioxane' at its comma")
    command("design --factor ratio=1:1,1:2 -n 2", error="double quotes")
