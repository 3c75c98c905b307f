"""Print the benchmark tables for the devices that JAX finds."""

import argparse
import importlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax

import jaxlinreg as jlr

from . import measure
from .measure import Unavailable

SECTIONS = ("scorecard", "rounds", "interfaces", "gpu", "raw", "selection", "fitting", "design", "scale", "accuracy")
SECTIONS += ("search", "spaces", "promises", "earlier", "scans", "importance")


def hardware():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{jax.device_count()} × {jax.devices()[0].device_kind}; {named[1] if named else platform.machine()}, "
        f"{cores} cores; Python {platform.python_version()}, JAX {jax.__version__}"
    )


def main():
    # Some sections start other processes, which need their share of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, to try the code; no targets")
    parser.add_argument("--data", metavar="FOLDER", help="the real tables and docking.npz")
    parser.add_argument("--seeds", type=int, nargs="+", default=measure.seeds, help="of the sweeps (default: 0 1 2)")
    options = parser.parse_args()
    measure.seeds = options.seeds
    measure.data_folder = options.data
    warnings.simplefilter("ignore", jlr.AssumptionWarning)  # real tables have copied rows
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()!r}")
    print(hardware())
    for name in options.sections or SECTIONS:
        section = importlib.import_module(f".{name}", __package__)
        print(f"\n{section.__doc__.splitlines()[0]}\n")
        print("| Workload | Time | Compile | Against | Result | Target |\n|---|---|---|---|---|---|", flush=True)
        try:
            for row in section.rows(options.shrink):
                print(row.line(judged=options.shrink == 1), flush=True)
        except Unavailable as reason:
            print(f"\nThe rest is skipped: {reason}.")
        jax.clear_caches()


if __name__ == "__main__":
    main()
