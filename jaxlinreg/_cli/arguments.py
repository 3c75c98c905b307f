"""Define the command's subcommands and their flags, which docs/command-line.md explains."""

import argparse
from collections.abc import Callable

import jaxlinreg as jlr

from .parser import CommandParser

CRITERIA = ("i-optimal", "variance", "d-optimal", "a-optimal", "coverage")
# The values of --basis are POLYNOMIALS for `design`, and BASES for the other subcommands.
POLYNOMIALS = ("quadratic", "interactions", "linear")
BASES = ("smooth", "linear", "quadratic", "interactions")
_TABLE_OUTPUT_HELP = "a .csv, .tsv or .xlsx file (default: standard output)"


def make_parser() -> argparse.ArgumentParser:
    """Build the parser of the command and its five subcommands. Flags are added in the order that --help shows."""
    parser = CommandParser(
        "jaxlinreg",
        description="Choose the next experiments. Tables are CSV or TSV (also compressed), xlsx, Parquet or .npy.",
    )
    parser.add_argument("--version", action="version", version=f"jaxlinreg {jlr.__version__}")
    subcommands = parser.add_subparsers(dest="command", required=True)

    def add_subcommand(name: str, summary: str, output_help: str = _TABLE_OUTPUT_HELP) -> argparse.ArgumentParser:
        subparser = subcommands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        subparser.add_argument("-o", "--output", metavar="FILE", help=output_help)
        subparser.add_argument("--plot", metavar="FILE", help="also draw a picture: .png, .svg or .pdf")
        subparser.add_argument("--force", action="store_true", help="replace files that exist, whatever they hold")
        return subparser

    _define_select(add_subcommand("select", "say which candidates to run next"))
    _define_fit(
        add_subcommand(
            "fit", "fit a model to past runs and summarise it", output_help="save the model here, for predict"
        )
    )
    _define_predict(add_subcommand("predict", "predict new rows with a saved model"))
    _define_design(add_subcommand("design", "plan a set of runs that best determines a polynomial model"))
    _define_backtest(add_subcommand("backtest", "check on past runs whether selection beats random sampling"))
    return parser


def _define_select(select: argparse.ArgumentParser) -> None:
    _add_candidate_flags(select, "--pool", "a table of the candidates")
    select.add_argument(
        "--labelled",
        action="append",
        default=[],
        metavar="FILE",
        help="past runs, pending where the result is empty; repeat it",
    )
    select.add_argument(
        "--earlier", action="append", default=[], metavar="FILE", help="the runs of another task; repeat it"
    )
    _add_aim_flags(select)
    select.add_argument("--aim", action="append", default=[], metavar="NAME=VALUE", help="a value to hit; repeat it")
    select.add_argument(
        "--require", action="append", default=[], metavar="LIMIT", help='on another response, such as "impurity<0.5"'
    )
    select.add_argument("--find", metavar="CLASS", help="with --classify, pick the rows likeliest to be of this class")
    select.add_argument("--cost", metavar="NAME", help="the candidates' column of costs; picks go by score per cost")
    select.add_argument("--budget", type=float, help="the most to spend; -k is then the most picks")
    select.add_argument("--at-most", type=_integer(1), metavar="N", help="the most picks from one group of --per")
    select.add_argument("--per", metavar="NAME", help="the candidates' column of groups")
    select.add_argument("-k", type=_integer(1), required=True, help="how many to pick")
    select.add_argument(
        "--criterion", choices=CRITERIA, help="for --target; default: i-optimal among a sample of the pool"
    )
    select.add_argument("--repeats", action="store_true", help="allow candidates that are already run or picked")
    select.add_argument("--skip-outliers", action="store_true", help="never pick a candidate far from all the others")
    _add_report_and_label_flags(select)
    _add_model_flags(select)
    _add_column_flags(select)
    _add_reading_flags(select)


def _define_fit(fit: argparse.ArgumentParser) -> None:
    fit.add_argument("--target", action="append", default=[], metavar="NAME", help="a measured column; repeat it")
    _add_report_and_label_flags(fit)
    fit.add_argument("table", nargs="+", help="past runs, in one file or several")
    _add_model_flags(fit)
    _add_column_flags(fit)
    _add_reading_flags(fit)


def _define_predict(predict: argparse.ArgumentParser) -> None:
    predict.add_argument("model", help="a file written by fit -o")
    predict.add_argument("table", help="the rows to predict")
    _add_reading_flags(predict)


def _define_design(design: argparse.ArgumentParser) -> None:
    _add_candidate_flags(design, "--candidates", "a table of the possible runs")
    design.add_argument("-n", type=_integer(1, 10_000), required=True, help="how many new runs, centre points included")
    design.add_argument("--blocks", type=_integer(1, 100), default=1, metavar="N", help="split the runs into N blocks")
    design.add_argument(
        "--center-points", type=_integer(0), default=0, metavar="N", help="make N of them centre points"
    )
    design.add_argument(
        "--hard-to-change", action="append", default=[], metavar="NAMES", help="factors to set once for each whole plot"
    )
    design.add_argument("--whole-plots", type=_integer(2, 1000), metavar="N", help="default: about one for four runs")
    design.add_argument("--existing", metavar="FILE", help="runs already made")
    design.add_argument("--basis", choices=POLYNOMIALS, help="default: the first of these that the runs can determine")
    design.add_argument("--criterion", choices=("d-optimal", "a-optimal", "i-optimal"), default="d-optimal")
    design.add_argument("--no-repeats", action="store_true", help="use each candidate once at most")
    _add_column_flags(design)
    _add_reading_flags(design)


def _define_backtest(backtest: argparse.ArgumentParser) -> None:
    backtest.add_argument("--criterion", choices=CRITERIA, action="append", help="repeat it (default: i-optimal)")
    backtest.add_argument("--initial", type=_integer(2), help="random labels at the start (default: up to 30)")
    backtest.add_argument("--batch-size", type=_integer(1), help="labels in each round (default: up to 25)")
    backtest.add_argument("--rounds", type=_integer(1), default=4, help="default: 4")
    backtest.add_argument("--trials", type=_integer(2), default=10, help="paired repeats (default: 10)")
    backtest.add_argument("table", nargs="+", help="past runs, in one file or several")
    _add_aim_flags(backtest)
    _add_model_flags(backtest)
    _add_column_flags(backtest)
    _add_reading_flags(backtest)


def _integer(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    """Return an argparse `type` for whole numbers within these bounds. Its name, `integer`, appears in errors."""

    def integer(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected {minimum} to {maximum:,}; got {text}")
        return int(text)

    return integer


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that every subcommand has: how to read tables, --float32 and --no-cache."""
    group = parser.add_argument_group("reading tables", "Each applies to every table, or to one as FILE=VALUE.")
    for flag, metavar, help_text in (
        ("--skip-rows", "N", "lines above the header"),
        ("--unit-rows", "N", "rows of units below the header"),
        ("--delimiter", "CHAR", "default: whichever of comma, semicolon, tab and | fits"),
        ("--decimal", "CHAR", "the decimal mark (default: .)"),
        ("--thousands", "CHAR", "the thousands separator (default: none)"),
        ("--encoding", "NAME", "such as cp1252 or utf-16 (default: utf-8)"),
        ("--sheet", "NAME", "the worksheet, if there are several"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=help_text)
    parser.add_argument("--float32", action="store_true", help="compute in float32, not float64")
    parser.add_argument("--no-cache", action="store_true", help="do not keep compiled programs between runs")


def _add_column_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose the inputs and say what they hold, and --seed."""
    group = parser.add_argument_group("choosing columns", "Each takes names separated by commas, and may be repeated.")
    for flag, help_text in (
        ("--columns", "the inputs (default: all but the target, identifiers and notes)"),
        ("--ignore", "columns that are not inputs"),
        ("--categorical", "inputs whose values are levels, even if they look like numbers or identifiers"),
        ("--smiles", "inputs that hold molecules; it needs the chem extra"),
        ("--sequence", "inputs that hold aligned sequences"),
        ("--log", "inputs or responses to model by their logarithms"),
    ):
        group.add_argument(flag, action="append", default=[], metavar="NAMES", help=help_text)
    group.add_argument(
        "--fingerprint", choices=("atom-pair", "morgan"), default="atom-pair", help="for --smiles (default: atom-pair)"
    )
    parser.add_argument("--seed", type=_integer(0), default=0, help="the same seed gives the same output (default: 0)")


def _add_candidate_flags(parser: argparse.ArgumentParser, table_flag: str, table_help: str) -> None:
    """Add the flags for the possible runs: a table or factors, and the rules among them."""
    group = parser.add_argument_group("the possible runs")
    table_or_factors = group.add_mutually_exclusive_group()
    table_or_factors.add_argument(table_flag, metavar="FILE", help=table_help)
    for section, flag, metavar, help_text in (
        (
            table_or_factors,
            "--factor",
            "NAME=VALUES",
            'LOW:HIGH, LOW:HIGH:STEP, LOW:HIGH:log, levels A,B,"C,D", or one value; repeat it',
        ),
        (group, "--where", "LIMIT", 'a linear limit, such as "2*u+v<=4" or "u+v=1"; repeat it'),
        (group, "--forbid", "NAME=LEVEL,...", "a combination of levels that cannot be run; repeat it"),
        (group, "--mixture", "A,B,C=TOTAL", "components that sum to a total; --factor bounds one; repeat it"),
        (group, "--nonzero", "A,B,C=K", "ingredients of which at most K are not 0 in any run; repeat it"),
    ):
        section.add_argument(flag, action="append", default=[], metavar=metavar, help=help_text)


def _add_aim_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name a measured column, and say whether to learn, maximise or minimise it."""
    for flag, help_text in (
        ("--target", "a measured column to learn about"),
        ("--maximize", "a measured column to make as high as possible"),
        ("--minimize", "a measured column to make as low as possible"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar="NAME", help=help_text)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add --basis, and the flags that say how to read the results of past runs."""
    parser.add_argument("--basis", choices=BASES, default="smooth", help="default: smooth, which is jaxlinreg.fit")
    group = parser.add_argument_group("reading results")
    for flag, metavar, help_text in (
        ("--failed", "WORD", 'marks a run that gave no result, or "" for an empty cell; repeat it'),
        ("--read-as", "TEXT=NUMBER", 'the number that a text stands for, such as "<0.5=0.25"; repeat it'),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=help_text)
    group.add_argument(
        "--block",
        metavar="NAME",
        help="a column of days or batches that shift results (default: the column named block)",
    )
    group.add_argument("--classify", metavar="NAME", help="a column of class labels to learn, in place of a target")
    group.add_argument("--fill-missing", action="store_true", help="accept empty cells among the inputs")


def _add_report_and_label_flags(parser: argparse.ArgumentParser) -> None:
    """Add --report, and the flags that give the known noise and possible range of the measured results (labels)."""
    parser.add_argument("--report", metavar="FILE", help="also write an HTML page of the effects and checks")
    parser.add_argument(
        "--noise",
        action="append",
        default=[],
        metavar="[RESULT=]NAME",
        help="a column of known standard deviations",
    )
    parser.add_argument(
        "--label-range",
        action="append",
        default=[],
        metavar="[RESULT=]LOW:HIGH",
        help="the results that are possible, such as 0:100 for a yield",
    )
