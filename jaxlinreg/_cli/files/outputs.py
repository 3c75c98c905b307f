"""The files that a command writes. They all appear when it ends well, and none takes the place of someone's work."""

import argparse
import contextlib
import filecmp
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

import jaxlinreg as jlr

from ..._files import written_atomically
from ..messages import UserError

_UNWRITTEN = (".parquet", ".npy", ".npz", ".xls", ".ods", ".gz", ".bz2", ".xz")
_SOURCES = ("labelled", "earlier", "pool", "table", "model", "candidates", "existing")
_REPORT_START = b'<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport"'


def is_model(saved: object) -> bool:
    """Whether this is what `fit -o` saves."""
    return isinstance(saved, dict) and {"posterior", "target", "offset", "inputs"} <= set(saved)


def _holds_a_model(path: Path) -> bool:
    try:
        with jlr.diagnostics.collecting(jlr.PrecisionWarning):
            return is_model(jlr.load(path))
    except ValueError:
        return False


def _holds_a_report(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(2**16)
    return start.startswith(_REPORT_START) and any(
        line in start for line in (b"Spread of the target", b"Commonest class")
    )


def _parts_of_workbook(path: Path) -> dict[str, int]:
    """The checksum of each, but for the one that says when it was written."""
    with zipfile.ZipFile(path) as archive:
        return {member.filename: member.CRC for member in archive.infolist() if member.filename != "docProps/core.xml"}


def _are_alike(old: Path, new: Path) -> bool:
    if zipfile.is_zipfile(old) and zipfile.is_zipfile(new):
        return _parts_of_workbook(old) == _parts_of_workbook(new)
    return filecmp.cmp(old, new, shallow=False)


def _refusal(path: Path) -> UserError:
    return UserError(f"{path} exists, and what it holds would be lost. Write to another file, or pass --force.")


class Outputs:
    """A context for one command. Whatever can be refused before the work starts is refused as it is made."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._force = options.force
        self._unfinished = contextlib.ExitStack()
        model = options.output if options.command == "fit" else None
        report = getattr(options, "report", None)
        if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError(f"Expected a .png, .svg or .pdf file after --plot; got {options.plot!r}.")
        if options.output and not model and Path(options.output).suffix.lower() in _UNWRITTEN:
            raise UserError(f"Expected a .csv, .tsv or .xlsx file after -o; got {options.output!r}.")
        given = [getattr(options, name, None) for name in _SOURCES]
        sources = [path for own in given for path in (own if isinstance(own, list) else [own])]
        _check_places([Path(path) for path in (options.output, options.plot, report) if path], sources)
        kinds: list[tuple[str | None, Callable[[Path], bool]]] = [(model, _holds_a_model), (report, _holds_a_report)]
        self._ours = {path for path, _ in kinds}
        for path, is_ours in kinds:
            if path and self._is_guarded(Path(path)) and not is_ours(Path(path)):
                raise _refusal(Path(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._unfinished.__exit__(*error)  # type: ignore[arg-type]

    def _is_guarded(self, path: Path) -> bool:
        return not self._force and path.is_file() and path.stat().st_size > 0

    @contextlib.contextmanager
    def file(self, path: str) -> Iterator[IO[bytes]]:
        file = self._unfinished.enter_context(written_atomically(path))
        yield file
        file.flush()
        if path not in self._ours and self._is_guarded(Path(path)) and not _are_alike(Path(path), Path(file.name)):
            raise _refusal(Path(path))


def _check_places(written: list[Path], sources: list[str | None]) -> None:
    for path in written:
        if path.is_dir():
            raise UserError(f"Cannot write {path}: it is a folder.")
        if not path.parent.is_dir():
            raise UserError(f"Cannot write {path}: its folder does not exist.")
        if path.exists() and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
            raise UserError(f"{path} is one of the inputs. Write to another file.")
    if len({path.resolve() for path in written}) < len(written):
        raise UserError("Two of -o, --plot and --report name the same file.")
