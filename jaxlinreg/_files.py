"""Write a regular file atomically, by way of a scratch file beside it that is renamed when it is complete."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# These are the scratch files that are being written now.
_unfinished: set[Path] = set()


@contextlib.contextmanager
def written_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a scratch file that takes the place of `path` if the block ends without an error.

    An existing file keeps its permissions, and a symbolic link is followed. If `path` is a pipe or a device, it is
    opened and written directly, so that write is not atomic.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
        with open(path, "wb") as file:
            yield file
        return
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {destination.parent} does not exist.")
    scratch = destination.with_name(f".jaxlinreg-{secrets.token_hex(6)}.tmp")
    _unfinished.add(scratch)
    try:
        with open(scratch, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, scratch)
        os.replace(scratch, destination)
    except OSError as error:
        if error.filename is None or Path(error.filename) != scratch:
            raise
        # The error should name the user's path, and not the scratch file.
        advice = ". If another program has it open, close it there" if isinstance(error, PermissionError) else ""
        raise type(error)(error.errno, f"{error.strerror}{advice}", os.fspath(path)) from None
    finally:
        scratch.unlink(missing_ok=True)
        _unfinished.discard(scratch)


def discard_unfinished() -> None:
    """Delete the scratch files that are being written. Call this if the process is to end without unwinding."""
    for scratch in list(_unfinished):
        scratch.unlink(missing_ok=True)
