"""The `jaxlinreg` command. Nothing heavy is imported until the arguments are parsed, so --help is quick."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import jaxlinreg as jlr

from .arguments import make_parser
from .messages import UserError, say

_EXTRAS = {"pandas", "openpyxl", "pyarrow", "matplotlib"}


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        import jax

        command = importlib.import_module(f".commands.{options.command}", __name__)
        with warnings.catch_warnings(), jax.enable_x64(not options.float32):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            for category in (jlr.ConvergenceWarning, jlr.PrecisionWarning):
                warnings.simplefilter("default", category)
            command.run(options)
        return 0
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _EXTRAS:
            raise
        say(f"error: The command needs {error.name}. Install jaxlinreg with its cli extra: pip install '.[cli]'")
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, ValueError, jlr.NumericalError) as error:
        named = isinstance(error, OSError) and error.filename is not None
        say(f"error: {error.filename}: {error.strerror}." if named else f"error: {error}")  # type: ignore[union-attr]
    except MemoryError:
        say("error: Out of memory. Use fewer rows or columns, or store the pool as .npy, which is streamed.")
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    return 1
