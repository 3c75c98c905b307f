"""Flags that are repeated, and values that look like something else."""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxlinreg._cli.arguments import make_parser

from .helpers import frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")

REQUIRED = {
    "select": ["-k", "3"],
    "fit": ["runs.csv"],
    "predict": ["model.npz", "new.csv"],
    "design": ["-n", "3"],
    "backtest": ["runs.csv"],
}
FIT = "fit runs.csv --target y --basis linear"


def flags_with_values():
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield from ((name, action) for action in parser._actions if action.option_strings and action.nargs != 0)


def test_every_flag_keeps_both_of_two_values_or_refuses_them(capsys):
    parser = make_parser()
    for name, action in flags_with_values():
        first, second = (action.choices or ["3", "4"])[:2]
        line = [name, *REQUIRED[name], action.option_strings[0], first, action.option_strings[-1]]
        if isinstance(action, argparse._AppendAction):
            assert getattr(parser.parse_args([*line, second]), action.dest) == [first, second]
            continue
        parser.parse_args([*line, first])
        with pytest.raises(SystemExit, match="2"):
            parser.parse_args([*line, second])
        assert f"{action.option_strings[-1]}: takes one value" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--skip-rows 1 --skip-rows 0",
        "--decimal runs.csv=, --decimal ./runs.csv=.",
        "--label-range 0:9 --label-range y=-9:9",
        "--noise u --noise v",
        "--read-as nd=0 --read-as ND=1",
        "--failed nd --read-as nd=0",
        "--smiles u --sequence u",
    ],
)
def test_repeated_flags_that_disagree_are_refused(command, runs, flags):
    command(f"{FIT} {flags}", error=f"two different values from .*{flags.split()[0]}")


def test_one_forbid_cannot_name_two_levels_of_a_factor(command):
    command("design --factor a=p,q,r --factor b=0:1 --forbid a=p,a=q -n 4", error="'a' has two different values")


def test_any_value_may_start_with_a_minus_sign(capsys):
    parser = make_parser()
    for (name, action), value in itertools.product(flags_with_values(), ["-10:82", "-u+v<=1", "-ve", "---"]):
        if action.type is None and action.choices is None:
            options = parser.parse_args([name, action.option_strings[0], value, *REQUIRED[name]])
            assert getattr(options, action.dest) in (value, [value])
    for flag in ("-o", "--force", "--froce"):
        with pytest.raises(SystemExit):
            parser.parse_args(["select", "-k3", "--find", flag])
        assert "--find: expected one argument" in capsys.readouterr().err


@pytest.mark.slow
def test_every_mixture_and_every_limit_on_ingredients_holds(command):
    rules = "--mixture a,b,c=100 --mixture d,e,f=10 --nonzero a,b,c=2 --nonzero d,e,f=1"
    levels = [[0, 50, 100]] * 3 + [[0, 5, 10]] * 3
    pd.DataFrame(itertools.product(*levels), columns=list("abcdef")).to_csv("pool.csv", index=False)
    design = "design --basis linear -n 6"
    for line in ("select -k 6", "select -k 6 --pool pool.csv", design, f"{design} --candidates pool.csv"):
        output, messages = command(f"{line} {rules}")
        solids, liquids = (frame(output)[list(names)].to_numpy() for names in ("abc", "def"))
        assert np.allclose(solids.sum(1), 100) and np.allclose(liquids.sum(1), 10)
        assert np.count_nonzero(solids, axis=1).max() <= 2 and np.count_nonzero(liquids, axis=1).max() == 1
        if line.startswith("design"):  # two sums of three leave four directions, and a constant
            assert "(5 terms)" in messages and "warning" not in messages
            assert np.linalg.matrix_rank(np.column_stack([solids, liquids])) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hit", "miss", "asked"),
    [("learn", "rest", "learn"), ("maximize", "classify", "maximize"), ("TRUE", "FALSE", "True"), ("-ve", "ok", "-ve")],
)
def test_a_class_is_found_and_written_as_typed_whatever_it_is_called(command, runs, hit, miss, asked):
    runs.assign(y=np.where(runs.u > 0.6, hit, miss)).to_csv("runs.csv", index=False)
    output = command(f"select --labelled runs.csv --pool pool.csv --classify y -k 5 --find {asked}")[0]
    picks = frame(output, dtype={"prediction": str})
    assert (picks.u > 0.6).all() and set(picks.prediction.str.lstrip("'")) == {hit}
    command("fit runs.csv --classify y -o model.npz")
    predicted = frame(command("predict model.npz pool.csv")[0], dtype={"prediction": str})
    assert set(predicted.prediction.str.lstrip("'")) == {hit, miss}


@pytest.mark.slow
def test_truth_values_from_a_sheet_and_from_text_are_one_level_and_shown_as_typed(command, runs):
    table = runs.assign(dry=runs.index % 2 == 0, good=runs.u > 0.6)
    table[:10].to_excel("first.xlsx", index=False)
    table[10:].to_csv("second.csv", index=False)
    summary = command("fit first.xlsx second.csv --target y --ignore good --basis linear")[0]
    assert "dry (2 levels)" in summary and "dry = TRUE" in summary
    command("fit first.xlsx second.csv --classify good --columns u,v -o model.npz")
    assert set(frame(command("predict model.npz pool.csv")[0], dtype=str).prediction) == {"TRUE", "FALSE"}


@pytest.mark.long
@pytest.mark.parametrize("blocked", [False, True])
def test_predictions_and_intervals_of_a_logarithm_stay_in_the_range(command, runs, rng, blocked):
    days = {"block": runs.index % 2 + 1} if blocked else {}
    shift = 0.5 * (runs.index % 2) * blocked
    runs.assign(y=np.exp(runs.y + shift + 0.2 * rng.normal(size=20)).clip(3, 16), **days).to_csv(
        "runs.csv", index=False
    )
    pd.read_csv("pool.csv").assign(**dict.fromkeys(days, 2)).to_csv("pool.csv", index=False)
    command("fit runs.csv --target y --log y --label-range 3:16 -o model.npz")
    select = "select --labelled runs.csv --pool pool.csv --maximize y --log y -k 4"
    for line in ("predict model.npz pool.csv", f"{select} --label-range 3:16"):
        table = frame(command(line)[0])
        assert table.eval("3 <= low <= prediction <= high <= 16").all() and table.high.max() == 16
        assert table["std"].max() <= (16 - 3) / 2
    # A logarithm is above zero anyway, so these ranges rule nothing out.
    assert command(f"{select} --label-range 0:")[0] == command(f"{select} --label-range -10:")[0] == command(select)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("given", "expected"), [(None, "false"), ("true", "true")])
def test_the_command_takes_a_gpus_memory_as_it_needs_it_unless_told_otherwise(tmp_path, given, expected):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    # The hook prints the setting as JAX is imported, which is before JAX can read it.
    code = f"""
import os, sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == "jax" and print(os.environ.get({name!r})))
from jaxlinreg._cli import main
sys.argv = ["jaxlinreg", "fit", {str(Path(tmp_path, "absent.csv"))!r}]
main()
"""
    environment = {key: value for key, value in (os.environ | {name: given}).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == [expected]
