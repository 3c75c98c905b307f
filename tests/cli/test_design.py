"""jaxlinreg design."""

import itertools
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest

from .helpers import frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def test_levels_may_hold_commas_and_colons(command):
    output = command("""design --factor 'solvent=THF,"1,4-dioxane"' --factor 'ratio="1:1","1:2"' -n 4""")[0]
    assert set(frame(output).solvent) == {"THF", "1,4-dioxane"} and set(frame(output).ratio) == {"1:1", "1:2"}
    command("design --factor solvent=THF,1,4-dioxane -n 3", error="would split '1,4-dioxane' at its comma")
    command("design --factor ratio=1:1,1:2 -n 2", error="double quotes")


def test_design_reaches_the_known_optimum_and_fills_in_around_existing_runs(command):
    assert sorted(frame(command("design --factor heat=60:100 -n 9")[0]).heat) == [60] * 3 + [80] * 3 + [100] * 3
    Path("grid.csv").write_text("heat,solvent\n60,water\n80,water\n100,water\n60,ethanol\n80,ethanol\n100,ethanol\n")
    Path("made.csv").write_text("Solvent,heat,yield\nwater,60,1\nethanol,100,2\n")
    output = command("design --candidates grid.csv --existing made.csv -n 2 --basis interactions --plot d.png")[0]
    assert sorted(frame(output).row) == [3, 4]
    command("design --factor a=0:1 --factor b=x,y,z -n 3", error="3 runs cannot determine the 4 terms")
    command("design --factor a=1:10:LOG -n 3", error="LOW < HIGH")
    command("design --factor a=5:1 -n 3", error="LOW < HIGH")
    command("design --factor a=1e-1:1e-3 -n 3", error="LOW < HIGH")


@pytest.mark.parametrize("verb", ["design -n 14", "select -k 14"])
@pytest.mark.slow
def test_no_run_breaks_a_limit_or_a_sum_as_it_is_written(command, verb):
    flags = "--mixture a,b,c=1 --factor a=0.1:0.7 --factor base=NaH,KOH --factor solvent=water,oil --where 3*a+7*b<=3.1"
    runs = frame(command(f"{verb} {flags} --forbid solvent=water,base=NaH")[0], dtype=str)
    a, b, c = (runs[name].map(Fraction) for name in "abc")
    assert len(runs) == 14 and (a + b + c == 1).all() and (3 * a + 7 * b <= Fraction("3.1")).all()
    assert (a >= Fraction("0.1")).all() and (a <= Fraction("0.7")).all() and (b >= 0).all() and (c >= 0).all()
    assert not ((runs.solvent == "water") & (runs.base == "NaH")).any()


@pytest.mark.slow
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
        ("--factor u=0:1 --log u", "log range cannot reach zero"),
        ("--factor u=0:1 --where w<=2", "'w' is an unknown name"),
        ("--factor u=a,b --forbid u=c", "no level 'c'"),
        ("--factor u=a,b --forbid w=a", "with names from 'u'"),
        ("--mixture a,b=100 --factor a=0:10 --factor b=0:10", "region is empty"),
        ("--factor u=a,b --center-points 1", "no centre"),
    ],
)
def test_a_wrong_region_names_its_cause(command, flags, error):
    command(f"design {flags} -n 4", error=error)


@pytest.mark.long
def test_a_split_plot_holds_the_hard_factor_and_fit_says_what_that_means(command, rng):
    output = command("design --factor oven=150:250 --factor u=0:1 --factor v=0:1 --hard-to-change oven -n 20")[0]
    plots = (table := frame(output)).groupby("whole_plot").oven
    assert (
        table.whole_plot.is_monotonic_increasing and (plots.nunique() == 1).all() and plots.size().tolist() == [4] * 5
    )
    table.assign(y=table.oven / 50 + rng.normal(size=20)).to_csv("runs.csv", index=False)
    summary = command("fit runs.csv --target y --basis linear")[0]
    assert "Inputs                oven, u, v\n" in summary and "tests allow for them" in summary
    command("design --factor a=0:1 --factor b=0:1 --hard-to-change a --whole-plots 2 -n 8", error="cannot determine")


def test_rules_judge_the_rows_of_a_table_as_they_are_written(command):
    rows = [(u, v, f"lot{number}") for number, (u, v) in enumerate(itertools.product([0, 100, 200], repeat=2))]
    pd.DataFrame(rows, columns=["u", "v", "lot"]).to_csv("grid.csv", index=False)
    for rules, count in (
        ("--where u<v", 3),
        ("--nonzero u,v=1", 5),
        ("--forbid u=0,v=100 --forbid lot=LOT8", 7),
        ("--nonzero u,v=1 --forbid u=0,v=0", 4),
    ):
        assert f"these {count} candidates" in command(f"design --candidates grid.csv --columns u,v -n 3 {rules}")[1]
