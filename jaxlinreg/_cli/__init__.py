"""The `jaxlinreg` command reads tables, calls the library's public API, and writes tables.

`commands/` has the subcommands, `files/` reads and writes their files, and `data/` decides what the columns mean.
Throughout, `options` holds the parsed flags. It has only those of the subcommand that is running, so shared functions
read some of them with `getattr`. Nothing heavy is imported until the flags are parsed, so that --help is quick.
"""

import argparse
import gc
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence

import jaxlinreg as jlr

from .arguments import make_parser
from .cache import keeping_compiled_programs
from .interrupts import run_interruptibly
from .messages import UserError, say

# These are the optional packages that the command may need. If one is missing, the user is told to install its group.
_CLI_PACKAGES = ("pandas", "openpyxl", "pyarrow", "matplotlib")
_CHEMISTRY_PACKAGES = ("rdkit", "joblib")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with the process's, and return its exit status.

    Only when `argv` is None does it use the compilation cache, handle Ctrl-C, and tune the garbage collector.
    """
    options = make_parser().parse_args(argv)
    if argv is not None:  # The caller is a program, whose process is not ours to set up.
        return _run_and_report_errors(options, use_cache=False)
    # JAX would take three quarters of a GPU's memory at once, however little is needed. It reads this on first use.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Importing and tracing make many objects that last, and garbage collection would take a fifth of a short command.
    # So collect only after this many allocations.
    gc.set_threshold(1_000_000)
    status = run_interruptibly(lambda: _run_and_report_errors(options, use_cache=not options.no_cache))
    gc.freeze()  # This spares the collection that Python would make at exit.
    return status


def _run_and_report_errors(options: argparse.Namespace, use_cache: bool) -> int:
    """Return the exit status. An error that the user can put right becomes a message, and any other is raised.

    A closed pipe gives the status 1 with no message.
    """
    try:
        _run_subcommand(options, use_cache)
        return 0
    except ModuleNotFoundError as error:
        package = str(error.name).split(".")[0]
        if package not in _CLI_PACKAGES + _CHEMISTRY_PACKAGES:
            raise
        wanted = " ".join(_CHEMISTRY_PACKAGES if package in _CHEMISTRY_PACKAGES else _CLI_PACKAGES)
        say(f"error: The command needs {error.name}. Install it with: python -m pip install {wanted}")
    except BrokenPipeError:
        # The reader, such as head, has seen enough. Python would complain again when it flushes the output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, ValueError, jlr.NumericalError) as error:
        if isinstance(error, OSError) and error.filename:
            say(f"error: {error.filename}: {error.strerror}.")
        else:
            say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
            raise
        cause = f" ({str(error).splitlines()[0]})" if str(error) else ""
        say(f"error: Out of memory{cause}. Use fewer rows or columns, or store the pool as .npy, which is streamed.")
    return 1


def _run_subcommand(options: argparse.Namespace, use_cache: bool) -> None:
    """Run the subcommand in float64, unless --float32 is given, with the library's warnings shown as plain lines."""
    import jax

    from .files.outputs import Outputs

    subcommand = importlib.import_module(f".commands.{options.command}", __name__)
    with warnings.catch_warnings(), jax.enable_x64(not options.float32):
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        for category in (jlr.AssumptionWarning, jlr.ConvergenceWarning, jlr.PrecisionWarning):
            warnings.simplefilter("default", category)
        # The library knows columns by their positions, so its ColumnWarnings are muted. The command gives its own
        # warnings, which name the columns.
        without_column_warnings = jlr.diagnostics.collecting(jlr.diagnostics.ColumnWarning)
        # `Outputs` holds the files that are written, and puts them in place if the subcommand succeeds.
        with keeping_compiled_programs(use_cache), without_column_warnings, Outputs(options) as outputs:
            subcommand.run(options, outputs)
