"""Let Ctrl-C stop long work. A program cannot be interrupted, so the work runs in a thread and the main one waits."""

import concurrent.futures
import os
from collections.abc import Callable

from .._files import discard_unfinished
from .messages import CLEAR_LINE

# Shells give this status to a process that Ctrl-C ended.
_INTERRUPTED_STATUS = 130
_STDERR = 2


def run_interruptibly(work: Callable[[], int]) -> int:
    """Return the exit status that `work` returns. On Ctrl-C, remove unfinished files and end the process at once."""
    try:
        outcome = concurrent.futures.ThreadPoolExecutor(1).submit(work)
        while not concurrent.futures.wait([outcome], timeout=0.25).done:
            pass  # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
        return outcome.result()
    except KeyboardInterrupt:
        discard_unfinished()
        clear = CLEAR_LINE if os.isatty(_STDERR) else ""
        os.write(_STDERR, f"{clear}Interrupted.\n".encode())  # The work may be holding the lock of sys.stderr.
        os._exit(_INTERRUPTED_STATUS)
