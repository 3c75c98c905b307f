"""jaxlinreg backtest."""

import numpy as np
import pandas as pd
import pytest

from .helpers import frame


def test_backtest_reports_each_round(command, tables):
    output, messages = command("backtest runs.csv --target yield --basis linear --rounds 2 --trials 3 --plot b.png")
    result = frame(output).set_index(["criterion", "labels"])
    assert result.index.tolist() == [(name, n) for name in ("random", "i-optimal") for n in (6, 9, 12)]
    assert result.error["i-optimal", 6] == result.error["random", 6]
    assert 0.5 < result.error["i-optimal", 12] < 2.5  # the noise is 1
    assert "95% interval" in messages


@pytest.mark.long
def test_backtest_replays_a_search(command, rng):
    x = rng.random(120)
    pd.DataFrame({"x": x, "y": np.square(x - 0.6) + 1e-3 * rng.normal(size=120)}).to_csv("runs.csv", index=False)
    line = "backtest runs.csv --minimize y --rounds 2 --trials 2 --initial 6 --batch-size 4 --plot search.png"
    last = frame(command(line)[0]).groupby("criterion").last()
    assert last.best["improvement"] < last.best["random"]
