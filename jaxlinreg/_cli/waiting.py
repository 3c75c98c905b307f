"""Show that long work is going on, and let Ctrl-C stop it.

Compiled code cannot be interrupted, so the work runs in a thread while the main one waits.
"""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable

from .._files import discard_unfinished
from .messages import say, show_status

_QUIET_SECONDS = 2
_doing = ["Working"]


def note_progress(stage: str, done: int = 0, total: int | None = None) -> None:
    _doing[0] = stage + (f", step {done:,}" * bool(done)) + (f" of {total:,}" if total else "")


def wait_for(work: Callable[[], int], alone: bool) -> int:
    """Return work's status. If the process is ours `alone`, Ctrl-C ends it at once; otherwise when Python next can."""
    outcome, began = concurrent.futures.Future[int](), time.monotonic()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        if not alone:
            return work()
        threading.Thread(target=run, daemon=True).start()
        while not concurrent.futures.wait([outcome], timeout=0.25).done:
            if (seconds := time.monotonic() - began) > _QUIET_SECONDS:
                show_status(f"{_doing[0]} ({seconds:.0f} s)")
        show_status("")
        return outcome.result()
    except KeyboardInterrupt:
        if not alone:
            say("Interrupted.")
            return 130
        discard_unfinished()
        os.write(2, b"\r\x1b[K" * os.isatty(2) + b"Interrupted.\n")  # the work may be holding the screen
        os._exit(130)
