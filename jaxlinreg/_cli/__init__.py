"""The `jaxlinreg` command. Nothing heavy is imported until the arguments are parsed, so --help is quick."""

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
from .interrupts import interruptibly
from .messages import UserError, say

_EXTRAS = ("pandas", "openpyxl", "pyarrow", "matplotlib")
_CHEMISTRY = ("rdkit", "joblib")


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    if argv is not None:  # called from a program, whose process is not ours to set up
        return _run(options, cached=False)
    # JAX would take three quarters of a GPU's memory at once, whatever the job needs. It reads this on first use.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Importing and tracing make many objects that last, and looking for cycles among them is a fifth of a short run.
    gc.set_threshold(1_000_000)
    status = interruptibly(lambda: _run(options, cached=not options.no_cache))
    gc.freeze()
    return status


def _run(options: argparse.Namespace, cached: bool) -> int:
    try:
        import jax

        from .files.outputs import Outputs

        command = importlib.import_module(f".commands.{options.command}", __name__)
        with warnings.catch_warnings(), jax.enable_x64(not options.float32):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            for category in (jlr.AssumptionWarning, jlr.ConvergenceWarning, jlr.PrecisionWarning):
                warnings.simplefilter("default", category)
            # The command says these in the table's own terms.
            quietly = jlr.diagnostics.collecting(jlr.diagnostics.ColumnWarning)
            with keeping_compiled_programs(cached), quietly, Outputs(options) as outputs:
                command.run(options, outputs)
        return 0
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        if package not in _EXTRAS + _CHEMISTRY:
            raise
        wanted = " ".join(_CHEMISTRY if package in _CHEMISTRY else _EXTRAS)
        say(f"error: The command needs {error.name}. Install it with: python -m pip install {wanted}")
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, ValueError, jlr.NumericalError) as error:
        say(
            f"error: {error.filename}: {error.strerror}."
            if isinstance(error, OSError) and error.filename
            else f"error: {error}"
        )
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
            raise
        cause = f" ({str(error).splitlines()[0]})" if str(error) else ""
        say(f"error: Out of memory{cause}. Use fewer rows or columns, or store the pool as .npy, which is streamed.")
    return 1
