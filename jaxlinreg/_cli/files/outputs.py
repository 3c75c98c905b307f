"""Guard the files that a command writes, so that a failure leaves no partial output and no user's file is lost.

Tables, pictures and reports go to scratch files, which are renamed when the command succeeds. A pipe or a device is
written directly. A model's path is checked here, but `jlr.save` puts the file in place at once, atomically. So the
model is kept even if its summary then cannot be printed, as when a pipe closes early.

Without --force, a file is replaced only if it is empty, if it would not change, or if a model replaces a model or a
report replaces a report. An *output* or an *input* here is a file. `options.output` is only the one that -o names.
"""

import argparse
import contextlib
import filecmp
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import jaxlinreg as jlr

from ..._files import written_atomically
from ..messages import UserError

# A file with one of these endings would mislead, since what is written to it would be plain CSV.
_UNWRITABLE_SUFFIXES = (".parquet", ".npy", ".npz", ".xls", ".ods", ".gz", ".bz2", ".xz")
# These attributes of `options` name the files that a subcommand reads.
_INPUT_FILE_OPTIONS = ("labelled", "earlier", "pool", "table", "model", "candidates", "existing")
# A page from --report is recognised by how it starts, and by having one of these lines in its first summary.
_REPORT_START = b'<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport"'
_REPORT_LINES = (b"Spread of the target", b"Commonest class")


class Outputs:
    """A context that holds one command's unfinished files, and puts them in place if it ends without an error.

    The constructor checks the paths, so that a mistake in one is refused before the work starts.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._force = options.force
        self._unfinished = contextlib.ExitStack()
        model_path = options.output if options.command == "fit" else None
        report_path = getattr(options, "report", None)
        if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError(f"Expected a .png, .svg or .pdf file after --plot; got {options.plot!r}.")
        if options.output and not model_path and Path(options.output).suffix.lower() in _UNWRITABLE_SUFFIXES:
            raise UserError(f"Expected a .csv, .tsv or .xlsx file after -o; got {options.output!r}.")
        output_paths = [Path(path) for path in (options.output, options.plot, report_path) if path]
        _check_destinations(output_paths, _input_paths(options))
        for path, holds_same_kind in ((model_path, _holds_a_model), (report_path, _holds_a_report)):
            if path and self._is_guarded(Path(path)) and not holds_same_kind(Path(path)):
                raise _overwrite_error(Path(path))
        # These two have just been checked, so `file` need not compare their contents.
        self._replaceable = {model_path, report_path}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._unfinished.__exit__(error_type, error, traceback)

    @contextlib.contextmanager
    def file(self, path: str) -> Iterator[IO[bytes]]:
        """Yield a scratch file that will become `path`. Afterwards, raise if `path` may not be replaced.

        For a pipe or a device, what is yielded writes to it directly.
        """
        scratch = self._unfinished.enter_context(written_atomically(path))
        yield scratch
        scratch.flush()
        is_at_risk = path not in self._replaceable and self._is_guarded(Path(path))
        if is_at_risk and not _have_same_content(Path(path), Path(scratch.name)):
            raise _overwrite_error(Path(path))

    def _is_guarded(self, path: Path) -> bool:
        """Say whether a file is protected from replacement: it exists and is not empty, and --force was not given."""
        return not self._force and path.is_file() and path.stat().st_size > 0


def is_model(saved: object) -> bool:
    """Say whether a loaded object is what `fit -o` saves, in this release or an earlier one."""
    if not isinstance(saved, dict) or not {"posterior", "target", "offset"} <= set(saved):
        return False
    return "columns" in saved or "inputs" in saved


def _holds_a_model(path: Path) -> bool:
    try:
        with jlr.diagnostics.collecting(jlr.PrecisionWarning):  # The model is not used, so mute these.
            return is_model(jlr.load(path))
    except ValueError:
        return False


def _holds_a_report(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(2**16)  # This reaches past the first summary.
    return start.startswith(_REPORT_START) and any(line in start for line in _REPORT_LINES)


def _workbook_checksums(path: Path) -> dict[str, int]:
    """Return the CRC of each part of a workbook, except the part that says when it was written."""
    with zipfile.ZipFile(path) as archive:
        return {member.filename: member.CRC for member in archive.infolist() if member.filename != "docProps/core.xml"}


def _have_same_content(old: Path, new: Path) -> bool:
    if zipfile.is_zipfile(old) and zipfile.is_zipfile(new):
        return _workbook_checksums(old) == _workbook_checksums(new)
    return filecmp.cmp(old, new, shallow=False)


def _overwrite_error(path: Path) -> UserError:
    return UserError(f"{path} exists, and what it holds would be lost. Write to another file, or pass --force.")


def _input_paths(options: argparse.Namespace) -> list[str]:
    """Return the paths of all the files that the subcommand will read."""
    paths: list[str] = []
    for name in _INPUT_FILE_OPTIONS:
        value = getattr(options, name, None)
        if isinstance(value, list):
            paths += value
        elif value is not None:
            paths.append(value)
    return paths


def _check_destinations(output_paths: list[Path], input_paths: list[str]) -> None:
    """Raise if an output cannot be written where it is asked for, or is the same file as an input or another output."""
    for path in output_paths:
        if path.is_dir():
            raise UserError(f"Cannot write {path}: it is a folder.")
        if not path.parent.is_dir():
            raise UserError(f"Cannot write {path}: its folder does not exist.")
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in input_paths):
            raise UserError(f"{path} is one of the inputs. Write to another file.")
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise UserError("Two of -o, --plot and --report name the same file.")
