"""Show a small table as aligned text in a terminal, or as HTML in a notebook. Both have the same cells."""

import html
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

#: This stands for rows, columns or characters that are left out.
GAP = "..."
_MAX_CELL_CHARACTERS = 40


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
    """A caption of one line, above some columns of equal length. Any of their text may come from users."""

    caption: str
    columns: Sequence[DisplayColumn]

    def as_text(self) -> str:
        """Return the table as lines of plain text, whose columns align in a font of fixed width."""
        rows = zip(*map(_padded_lines, self.columns), strict=True)
        return "\n".join([self.caption, *("  ".join(row).rstrip() for row in rows)])

    def as_html(self) -> str:
        """Return the table as HTML, with all its text escaped."""
        headings, *rows = ("".join(row) for row in zip(*map(_html_cells, self.columns), strict=True))
        body = "".join(f"<tr>{row}</tr>\n" for row in rows)
        # Without these classes, a notebook would set the text between two dollar signs as mathematics.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">\n'
            f"<caption>{html.escape(self.caption)}</caption>\n"
            f"<thead><tr>{headings}</tr></thead>\n<tbody>\n{body}</tbody>\n</table>"
        )


def first_and_last(items: Sequence[T], most: int) -> list[T | None]:
    """Return the items if they are `most` or fewer, and otherwise half that many from each end, with None between."""
    if len(items) <= most:
        return list(items)
    return [*items[: most // 2], None, *items[-(most // 2) :]]


def _one_short_line(text: str) -> str:
    """Return the text with its line breaks and other control characters spelt out, and cut short if it is long."""
    line = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    if len(line) > _MAX_CELL_CHARACTERS:
        return line[: _MAX_CELL_CHARACTERS - len(GAP)] + GAP
    return line


def _width(line: str) -> int:
    """Return how many places a line takes in a terminal, where a Chinese character takes two and an accent none."""
    spacing = [character for character in line if not unicodedata.combining(character)]
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)


def _padded_lines(column: DisplayColumn) -> list[str]:
    lines = column.lines
    width = max(map(_width, lines))
    if column.has_numbers:
        return [" " * (width - _width(line)) + line for line in lines]
    return [line + " " * (width - _width(line)) for line in lines]


def _html_cells(column: DisplayColumn) -> list[str]:
    style = f'style="text-align: {"right" if column.has_numbers else "left"}"'
    heading, *cells = map(html.escape, column.lines)
    return [f"<th {style}>{heading}</th>", *(f"<td {style}>{cell}</td>" for cell in cells)]
