"""Lay out the findings of a fit, as plain text or as one HTML page.

The page has no script and nothing to fetch. Its figures are inline SVG, drawn here, so it needs no plotting library.
Every name that comes from the caller's data is escaped. A *response* is one output, a *run* is one row of data, and a
*level* is one value of a categorical input.
"""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from ._findings import Findings
from ._sensitivity import Curve

# These are a figure's size and the margins around its frame, in SVG units.
_WIDTH = 340
_HEIGHT = 246
_LEFT_MARGIN = 76
_BOTTOM_MARGIN = 42
_TOP_AND_RIGHT_MARGIN = 10
_FRAME_WIDTH = _WIDTH - _LEFT_MARGIN - _TOP_AND_RIGHT_MARGIN
_FRAME_HEIGHT = _HEIGHT - _BOTTOM_MARGIN - _TOP_AND_RIGHT_MARGIN
_FRAME_BOTTOM = _HEIGHT - _BOTTOM_MARGIN
_MAX_DOTS = 1000
# A level's box is this wide on each side of its position, and the axis leaves a little more room. Levels are 1 apart.
_BOX_HALF_WIDTH = 0.3
_BOX_ROOM = 0.4
# An axis has room for the names of this many levels, with this many characters in all. Otherwise they are numbered.
_MAX_NAMED_LEVELS = 5
_MAX_LEVEL_CHARACTERS = 40
_MAX_NUMBERED_TICKS = 12
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff }
body { max-width: 68em; margin: 2em auto; padding: 0 1em }
h1, h2, th, td, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse; margin: .6em 0 }
th, td { text-align: left; vertical-align: top; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #e2e6ec }
th { min-width: 11em } tbody th { font-weight: normal }
.numbers td, .numbers thead th + th { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(19em, 1fr)); gap: 1.2em }
figure { margin: 0 } figcaption { text-align: center; font-size: .9em } small { color: #566070 }
svg { width: 100% } text { font-size: 11px; fill: #566070 }
circle { fill: #1d2430; opacity: .45 } .frame { fill: none; stroke: #c4cad4 }
.line { fill: none; stroke: #1f66b5; stroke-width: 2 } .band { fill: #1f66b5; opacity: .18 }
"""


def report(responses: Sequence[Findings], *, title: str = "Fit") -> str:
    """Return one self-contained HTML page about some fits. All names in it are escaped, so they stay text.

    Args:
        responses: what `findings` returned for each response.
        title: the page's heading.
    """
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>{''.join(map(_html_section, responses))}</body></html>\n"
    )


def as_text(found: Findings) -> str:
    """Return the summary and the table of a report as plain text, for a terminal.

    Args:
        found: what `findings` returned.
    """
    lines = [f"{heading:<21} {text}" for heading, text in found.summary.items()]
    table = _table_of_inputs(found)
    if table.rows:
        lines += ["", table.title, *(f"  {line}" for line in _aligned_lines(table.header, table.rows))]
    return "\n".join(lines)


def _aligned_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out a table as lines of text, with its first column aligned to the left, and the others to the right."""
    name_length, *lengths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    lines = []
    for name, *cells in (header, *rows):
        numbers = "".join(cell.rjust(length + 2) for cell, length in zip(cells, lengths, strict=True))
        lines.append(f"{name:<{name_length}}{numbers}".rstrip())
    return lines


class _InputTable(NamedTuple):
    """A table of what each input does, whose cells are already text."""

    title: str
    header: list[str]
    rows: list[list[str]]


def _table_of_inputs(findings: Findings) -> _InputTable:
    """Return the table of the effects, or if there are none, that of the inputs' importance."""
    effects = findings.effects
    if effects is None:
        title = "Inputs, by how far the prediction moves with each (standard deviation)"
        return _InputTable(title, ["Input", "Movement"], [[name, f"{size:.3g}"] for name, size in findings.ranking])
    rows = []
    for name, estimate, error, interval, p_value in zip(
        effects.names, effects.estimates, effects.standard_errors, effects.intervals, effects.p_values, strict=True
    ):
        effect = "not determined" if math.isnan(estimate) else _format_number(estimate, spread=error)
        low, high = (_format_number(end, spread=error) for end in interval)
        rows.append([name, effect, _format_number(error, digits=3), low, high, _format_number(p_value, digits=3)])
    title = "Effects by least squares: per unit about the middle of the range, or against the mean of the levels"
    return _InputTable(title, ["Term", "Effect", "Std. error", "95% low", "95% high", "p"], rows)


def _format_number(value: float, spread: float = math.nan, digits: int = 4) -> str:
    """Write a number with `digits` significant digits, or more if needed to resolve a hundredth of `spread`.

    `spread` is the number's uncertainty, such as its standard error. NaN is written as a blank.
    """
    if math.isnan(value):
        return ""
    if 0 < spread < abs(value) < math.inf:
        digits = max(digits, math.ceil(math.log10(abs(value) / spread)) + 3)
    return f"{value:.{min(digits, 16)}g}"  # float64 holds about 16 digits.


def _html_section(findings: Findings) -> str:
    """Return the part of the page about one response: its summary, its table, its checks and its curves.

    For classes there is only the summary.
    """
    name, y = findings.name, findings.y
    parts = [f"<h2>{escape(name)}</h2>", _html_table(findings.summary.items())]
    if findings.has_classes:
        return "".join(parts)
    table = _table_of_inputs(findings)
    if table.rows:
        parts += [f"<h3>{table.title}</h3>", _html_table(table.rows, table.header)]
    parts.append('<h3>Checks</h3><div class="figures">')
    if np.isfinite(findings.left_out).all():
        parts.append(_left_out_figure(findings))
    parts += [
        _residual_figure(findings),
        "</div><h3>The response against each input</h3><p>Dots are the runs. The line is the prediction with the other "
        "inputs at their means or commonest levels, and the band is its 95% interval.</p>",
        f'<div class="figures">{"".join(_curve_figure(curve, y, name) for curve in findings.curves)}</div>',
    ]
    return "".join(parts)


def _html_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    """Return a table in which each row's first cell is its heading. One with a header is styled for numbers."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = ""
    for heading, *cells in rows:
        data = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        body += f"<tr><th>{escape(heading)}</th>{data}</tr>"
    style = "numbers" if header else ""
    return f'<table class="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _left_out_figure(findings: Findings) -> str:
    """Draw each run's leave-one-out prediction against its label, with the line on which they would be equal."""
    measured, predicted = findings.y, findings.left_out
    ends = np.array([min(measured.min(), predicted.min()), max(measured.max(), predicted.max())])
    plot = _SvgPlot(ends, ends, f"measured {findings.name}", "predicted")
    plot.add_path("line", ends, ends)
    plot.add_dots(measured, predicted)
    return plot.as_html("Each run left out in turn")


def _residual_figure(findings: Findings) -> str:
    """Draw each run's residual against its fitted value, with a line at zero."""
    fitted, residuals = findings.fitted, findings.y - findings.fitted
    ends = np.array([fitted.min(), fitted.max()])
    plot = _SvgPlot(ends, np.append(residuals, 0), f"fitted {findings.name}", "residual")
    plot.add_path("line", ends, [0, 0])
    plot.add_dots(fitted, residuals)
    return plot.as_html("Residuals")


def _curve_figure(curve: Curve, y: np.ndarray, response_name: str) -> str:
    """Draw the labels y against one input, with the prediction and its 95% interval."""
    low, high = curve.interval
    # A level is drawn as a box around its position, which needs room on either side.
    x_values = np.concatenate([curve.grid - _BOX_ROOM, curve.grid + _BOX_ROOM]) if curve.levels else curve.grid
    plot = _SvgPlot(x_values, np.concatenate([y, low, high]), curve.name, response_name)
    has_value = ~np.isnan(curve.x)
    plot.add_dots(curve.x[has_value], y[has_value])
    if not curve.levels:
        plot.add_path("band", [*curve.grid, *curve.grid[::-1]], [*low, *high[::-1]])
        plot.add_path("line", curve.grid, curve.mean)
        return plot.as_html(curve.name)

    for position, mean, bottom, top in zip(curve.grid, curve.mean, low, high, strict=True):
        left, right = position - _BOX_HALF_WIDTH, position + _BOX_HALF_WIDTH
        plot.add_path("band", [left, right, right, left], [bottom, bottom, top, top])
        plot.add_path("line", [left, right], [mean, mean])
    named_ticks = [(position, curve.levels[int(position)]) for position in curve.grid]
    n_levels = len(named_ticks)
    if n_levels <= _MAX_NAMED_LEVELS and all(len(text) <= _MAX_LEVEL_CHARACTERS // n_levels for _, text in named_ticks):
        return plot.as_html(curve.name, named_ticks)
    stride = math.ceil(n_levels / _MAX_NUMBERED_TICKS)
    numbered_ticks = [(position, f"{position + 1:.0f}") for position in curve.grid[::stride]]
    legend = "; ".join(f"{position + 1:.0f}: {text}" for position, text in named_ticks)
    return plot.as_html(curve.name, numbered_ticks, legend)


class _SvgPlot:
    """One figure, to which marks are added in the data's units. Its axes cover `x_values` and `y_values`."""

    def __init__(self, x_values: np.ndarray, y_values: np.ndarray, x_name: str, y_name: str) -> None:
        self.x_range = _axis_range(x_values)
        self.y_range = _axis_range(y_values)
        # The axes' names are cut to the lengths that fit.
        x_name, y_name = escape(x_name[:45]), escape(y_name[:36])
        self.marks = [
            f'<text x="{(_LEFT_MARGIN + _WIDTH) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_name}</text>',
            f'<text transform="translate(11 {_FRAME_BOTTOM / 2}) rotate(-90)" text-anchor="middle">{y_name}</text>',
        ]

    def _svg_x(self, x: float) -> float:
        """Return the SVG coordinate of a value on the horizontal axis."""
        low, high = self.x_range
        return round(_LEFT_MARGIN + (x - low) / (high - low) * _FRAME_WIDTH, 1)

    def _svg_y(self, y: float) -> float:
        """Return the SVG coordinate of a height. SVG's y increases downwards from the top."""
        low, high = self.y_range
        return round(_FRAME_BOTTOM - (y - low) / (high - low) * _FRAME_HEIGHT, 1)

    def add_dots(self, xs: np.ndarray, ys: np.ndarray) -> None:
        """Add a dot for each point, or for only every k-th point if there are more than `_MAX_DOTS`."""
        stride = math.ceil(len(xs) / _MAX_DOTS)
        for x, y in zip(xs[::stride], ys[::stride], strict=True):
            self.marks.append(f'<circle cx="{self._svg_x(x)}" cy="{self._svg_y(y)}" r="2.2"/>')

    def add_path(self, style: str, xs: Iterable[float], ys: Iterable[float]) -> None:
        """Join some points. The style is "line", or "band" to fill the shape that they enclose."""
        points = " ".join(f"{self._svg_x(x)},{self._svg_y(y)}" for x, y in zip(xs, ys, strict=True))
        self.marks.append(f'<polyline class="{style}" points="{points}"/>')

    def as_html(self, caption: str, x_ticks: list[tuple[float, str]] | None = None, note: str = "") -> str:
        """Return the finished figure. `x_ticks` holds positions and their text, in place of round numbers.

        The `note` goes under the caption, in small print.
        """
        if x_ticks is None:
            x_ticks = _round_ticks(*self.x_range)
        size = f'width="{_FRAME_WIDTH}" height="{_FRAME_HEIGHT}"'
        frame = f'<rect class="frame" x="{_LEFT_MARGIN}" y="{_TOP_AND_RIGHT_MARGIN}" {size}/>'
        ticks = [
            f'<text x="{self._svg_x(x)}" y="{_FRAME_BOTTOM + 16}" text-anchor="middle">{escape(text)}</text>'
            for x, text in x_ticks
        ]
        ticks += [
            f'<text x="{_LEFT_MARGIN - 4}" y="{self._svg_y(y) + 4}" text-anchor="end">{text}</text>'
            for y, text in _round_ticks(*self.y_range)
        ]
        drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join([frame, *self.marks, *ticks])}</svg>'
        return f"<figure>{drawing}<figcaption>{escape(caption)}<br><small>{escape(note)}</small></figcaption></figure>"


def _axis_range(values: np.ndarray) -> tuple[float, float]:
    """Return the ends of an axis that covers these values with a margin, even if they are all equal."""
    length = np.ptp(values)
    if length == 0:
        length = 1 if values[0] == 0 else abs(values[0])
    margin = 0.05 * length
    return values.min() - margin, values.max() + margin


def _round_ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Return about five ticks along an axis and their text, in steps of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if (high - low) / (power * multiple) <= 5)
    values = step * np.arange(math.ceil(low / step), high / step)
    # Adding zero turns −0.0 into 0.0, which prints with no sign. A spread of 100 steps gives the digits for one step.
    return [(value, _format_number(value + 0, spread=100 * step)) for value in values]
