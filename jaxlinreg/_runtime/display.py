"""Show a small table as aligned text in a terminal, or as HTML in a notebook. Both have the same cells."""

import html
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

#: This stands for rows, columns or characters that are left out.
GAP = "..."
_MAX_CELL_CHARACTERS = 40
# Without these classes, a notebook would set the text between two dollar signs as mathematics.
_NOT_MATHEMATICS = 'class="tex2jax_ignore mathjax_ignore"'


class DisplayColumn(NamedTuple):
    """A column of a `DisplayTable`. Numbers are aligned on the right, and anything else on the left."""

    heading: str
    cells: Sequence[str]
    has_numbers: bool = False

    @property
    def lines(self) -> list[str]:
        """Return the heading and then the cells, each as one short line."""
        return [_one_short_line(text) for text in (self.heading, *self.cells)]


class DisplayTable(NamedTuple):
    """Columns of equal length, under a caption that may be empty, and above any notes. Any text may be a user's."""

    caption: str
    columns: Sequence[DisplayColumn]
    notes: Sequence[str] = ()

    def as_text(self) -> str:
        """Return the table as lines of plain text, whose columns align in a font of fixed width."""
        rows = zip(*map(_padded_lines, self.columns), strict=True)
        lines = [self.caption] if self.caption else []
        return "\n".join([*lines, *("  ".join(row).rstrip() for row in rows), *self.notes])

    def as_html(self) -> str:
        """Return the table as HTML, with all its text escaped."""
        headings, *rows = ("".join(row) for row in zip(*map(_html_cells, self.columns), strict=True))
        body = "".join(f"<tr>{row}</tr>\n" for row in rows)
        notes = "".join(f"\n<p {_NOT_MATHEMATICS}>{html.escape(note)}</p>" for note in self.notes)
        return (
            f"<table {_NOT_MATHEMATICS}>\n<caption>{html.escape(self.caption)}</caption>\n"
            f"<thead><tr>{headings}</tr></thead>\n<tbody>\n{body}</tbody>\n</table>{notes}"
        )


def first_and_last(items: Sequence[T], most: int) -> list[T | None]:
    """Return the items if they are `most` or fewer, and otherwise half that many from each end, with None between."""
    if len(items) <= most:
        return list(items)
    return [*items[: most // 2], None, *items[-(most // 2) :]]


def _one_short_line(text: str) -> str:
    """Return the text with its line breaks and other control characters spelt out, and cut short if it is long."""
    # The slice takes the quotation marks off the repr.
    line = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    if len(line) > _MAX_CELL_CHARACTERS:
        return line[: _MAX_CELL_CHARACTERS - len(GAP)] + GAP
    return line


def _terminal_width(line: str) -> int:
    """Return how many places a line takes in a terminal, where a Chinese character takes two and an accent none."""
    spacing = [character for character in line if not unicodedata.combining(character)]
    # "W" and "F" are Unicode's wide and full-width classes.
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)


def _padded_lines(column: DisplayColumn) -> list[str]:
    """Return a column's heading and cells, padded with spaces to the same width."""
    lines = column.lines
    width = max(map(_terminal_width, lines))
    if column.has_numbers:
        return [" " * (width - _terminal_width(line)) + line for line in lines]
    return [line + " " * (width - _terminal_width(line)) for line in lines]


def _html_cells(column: DisplayColumn) -> list[str]:
    """Return a column's heading and cells as HTML elements."""
    style = f'style="text-align: {"right" if column.has_numbers else "left"}"'
    heading, *cells = map(html.escape, column.lines)
    return [f"<th {style}>{heading}</th>", *(f"<td {style}>{cell}</td>" for cell in cells)]
