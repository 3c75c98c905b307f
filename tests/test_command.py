import io
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge

import jaxlinreg as jlr
from jaxlinreg._greedy.disk import DiskPool
from jaxlinreg._runtime import passes

from . import reference
from .reference import ROOT

SELECT = "select --labelled runs.csv --pool pool.csv --target yield --basis linear"


def frame(text):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def tables(command, rng):
    """30 past runs and 200 candidates, with a yield that is linear in the inputs."""
    pool = pd.DataFrame({"heat": rng.uniform(60, 100, 200).round(2), "time": rng.uniform(1, 5, 200).round(2)})
    runs = pool[:30].assign(**{"yield": lambda t: 500 + 2 * t.heat - 8 * t.time + rng.normal(size=30)})
    pool.to_csv("pool.csv", index=False)
    runs.to_csv("runs.csv", index=False)
    return runs, pool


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
    pool.loc[77] = [900, 3]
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


def test_design_reaches_the_known_optimum_and_fills_in_around_existing_runs(command):
    assert sorted(frame(command("design --factor heat=60:100 -n 9")[0]).heat) == [60] * 3 + [80] * 3 + [100] * 3
    Path("grid.csv").write_text("heat,solvent\n60,water\n80,water\n100,water\n60,ethanol\n80,ethanol\n100,ethanol\n")
    Path("made.csv").write_text("Solvent,heat,yield\nwater,60,1\nethanol,100,2\n")
    output = command("design --candidates grid.csv --existing made.csv -n 2 --basis interactions --plot d.png")[0]
    assert sorted(frame(output).row) == [3, 4]
    command("design --factor a=0:1 --factor b=x,y,z -n 3", error="3 runs cannot determine the 4 terms")
    command("design --factor a=5:1 -n 3", error="LOW < HIGH")


def test_backtest_reports_each_round(command, tables):
    output, messages = command("backtest runs.csv --target yield --basis linear --rounds 2 --trials 3 --plot b.png")
    result = frame(output).set_index(["criterion", "labels"])
    assert result.index.tolist() == [(name, n) for name in ("random", "i-optimal") for n in (6, 9, 12)]
    assert result.error["i-optimal", 6] == result.error["random", 6]
    assert 0.5 < result.error["i-optimal", 12] < 2.5  # the noise is 1
    assert "95% interval" in messages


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


def test_copied_rows_do_not_hide_the_noise(command, tables):
    pd.concat([tables[0], tables[0][:10]]).to_csv("runs.csv", index=False)
    summary, messages = command("fit runs.csv --target yield")
    assert "10 exact copies" in messages
    assert 0.5 < float(summary.partition("Noise")[2].split()[0]) < 1.5
