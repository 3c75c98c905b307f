"""Let Ctrl-C stop long work. Compiled code cannot be interrupted, so it runs in a thread while the main one waits."""

import concurrent.futures
import os
from collections.abc import Callable

from .._files import discard_unfinished
from .messages import CLEAR


def interruptibly(work: Callable[[], int]) -> int:
    """Return work's status, or end the process at once."""
    try:
        outcome = concurrent.futures.ThreadPoolExecutor(1).submit(work)
        while not concurrent.futures.wait([outcome], timeout=0.25).done:
            pass  # on Windows, a wait with no end is deaf to Ctrl-C
        return outcome.result()
    except KeyboardInterrupt:
        discard_unfinished()
        os.write(2, f"{CLEAR * os.isatty(2)}Interrupted.\n".encode())  # the work may be holding sys.stderr
        os._exit(130)
