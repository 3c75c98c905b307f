"""Let Ctrl-C stop long work. Compiled code cannot be interrupted, so the main thread waits while another works."""

import concurrent.futures
import os
from collections.abc import Callable

from .._files import discard_unfinished
from .messages import CLEAR_LINE

# Shells give this status to a process that Ctrl-C ended.
_INTERRUPTED_STATUS = 130
_STDERR_DESCRIPTOR = 2


def run_interruptibly(work: Callable[[], int]) -> int:
    """Return the exit status that `work` returns. On Ctrl-C, remove unfinished files and end the process at once."""
    try:
        outcome = concurrent.futures.ThreadPoolExecutor(max_workers=1).submit(work)
        while not concurrent.futures.wait([outcome], timeout=0.25).done:
            pass  # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
        return outcome.result()
    except KeyboardInterrupt:
        discard_unfinished()
        clear = CLEAR_LINE if os.isatty(_STDERR_DESCRIPTOR) else ""
        # The work may be holding the lock of sys.stderr.
        os.write(_STDERR_DESCRIPTOR, f"{clear}Interrupted.\n".encode())
        os._exit(_INTERRUPTED_STATUS)  # sys.exit would wait for the work's thread.
