"""Findings as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from ._findings import Curve, Findings

_WIDTH = 340
_HEIGHT = 246
_LEFT = 76
_BOTTOM = 42
_EDGE = 10
_MAX_DOTS = 1000
_MAX_NAMED_LEVELS = 5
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


def precise(value: float, spread: float, least: int = 4) -> str:
    """A number with at least this many digits, and enough to show its spread."""
    if math.isnan(value):
        return ""
    extra = math.ceil(math.log10(abs(value) / spread)) + 3 if 0 < spread < abs(value) < math.inf else 0
    return f"{value:.{min(max(least, extra), 16)}g}"


class _Plot:
    def __init__(self, across: np.ndarray, up: np.ndarray, names: tuple[str, str]) -> None:
        self.ranges = []
        self.marks = [
            f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(names[0][:45])}</text>',
            f'<text transform="translate(11 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)" text-anchor="middle">'
            f"{escape(names[1][:36])}</text>",
        ]
        for values in (across, up):
            margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
            self.ranges.append((values.min() - margin, values.max() + margin))

    def at(self, x: float, y: float) -> tuple[float, float]:
        (left, right), (low, high) = self.ranges
        across, up = (x - left) / (right - left), (y - low) / (high - low)
        return round(_LEFT + across * (_WIDTH - _LEFT - _EDGE), 1), round(
            _HEIGHT - _BOTTOM - up * (_HEIGHT - _BOTTOM - _EDGE), 1
        )

    def dots(self, x: np.ndarray, y: np.ndarray) -> None:
        every = -(-len(x) // _MAX_DOTS)
        self.marks += [
            '<circle cx="{}" cy="{}" r="2.2"/>'.format(*self.at(a, b))
            for a, b in zip(x[::every], y[::every], strict=True)
        ]

    def path(self, kind: str, x: Iterable[float], y: Iterable[float]) -> None:
        points = " ".join("{},{}".format(*self.at(a, b)) for a, b in zip(x, y, strict=True))
        self.marks.append(f'<polyline class="{kind}" points="{points}"/>')

    def ticks(self, axis: int) -> list[tuple[float, str]]:
        low, high = self.ranges[axis]
        power = 10.0 ** math.floor(math.log10((high - low) / 4))
        step = next(power * size for size in (1, 2, 5, 10) if (high - low) / (power * size) <= 5)
        return [
            (value, precise(value + 0, 100 * step, 4)) for value in step * np.arange(math.ceil(low / step), high / step)
        ]

    def figure(self, caption: str, ticks: list[tuple[float, str]] | None = None, note: str = "") -> str:
        size = f'width="{_WIDTH - _LEFT - _EDGE}" height="{_HEIGHT - _BOTTOM - _EDGE}"'
        frame = f'<rect class="frame" x="{_LEFT}" y="{_EDGE}" {size}/>'
        labels = [
            f'<text x="{self.at(x, 0)[0]}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{escape(text)}</text>'
            for x, text in (self.ticks(0) if ticks is None else ticks)
        ]
        labels += [
            f'<text x="{_LEFT - 4}" y="{self.at(0, y)[1] + 4}" text-anchor="end">{text}</text>'
            for y, text in self.ticks(1)
        ]
        drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join([frame, *self.marks, *labels])}</svg>'
        return f"<figure>{drawing}<figcaption>{escape(caption)}<br><small>{escape(note)}</small></figcaption></figure>"


def _scatter(x: np.ndarray, y: np.ndarray, slope: int, caption: str, names: tuple[str, str]) -> str:
    ends = np.array([min(x.min(), y.min()), max(x.max(), y.max())] if slope else [x.min(), x.max()])
    plot = _Plot(ends, np.append(y, slope * ends), names)
    plot.path("line", ends, slope * ends)
    plot.dots(x, y)
    return plot.figure(caption)


def _response(curve: Curve, y: np.ndarray, name: str) -> str:
    low = curve.mean - 2 * curve.deviation
    high = curve.mean + 2 * curve.deviation
    plot = _Plot(
        np.concatenate([curve.grid - 0.4, curve.grid + 0.4]) if curve.levels else curve.grid,
        np.concatenate([y, low, high]),
        (curve.name, name),
    )
    has_value = ~np.isnan(curve.x)
    plot.dots(curve.x[has_value], y[has_value])
    if not curve.levels:
        plot.path("band", [*curve.grid, *curve.grid[::-1]], [*low, *high[::-1]])
        plot.path("line", curve.grid, curve.mean)
        return plot.figure(curve.name)
    for code, mean, bottom, top in zip(curve.grid, curve.mean, low, high, strict=True):
        plot.path("band", code + np.array([-0.3, 0.3, 0.3, -0.3]), [bottom, bottom, top, top])
        plot.path("line", [code - 0.3, code + 0.3], [mean, mean])
    named = [(code, curve.levels[int(code)]) for code in curve.grid]
    if len(named) <= _MAX_NAMED_LEVELS and all(len(text) <= 40 // len(named) for _, text in named):
        return plot.figure(curve.name, named)
    numbers = [(code, f"{code + 1:.0f}") for code in curve.grid[:: -(-len(named) // 12)]]
    return plot.figure(curve.name, numbers, "; ".join(f"{code + 1:.0f}: {text}" for code, text in named))


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{escape(first)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in rest)}</tr>"
        for first, *rest in rows
    )
    return f'<table class="{"numbers" * bool(header)}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def table_of(found: Findings) -> tuple[str, list[str], list[list[str]]]:
    """The title, the header and the rows of the effects, or of the ranking."""
    if (effects := found.effects) is None:
        title = "Inputs, by how far the prediction moves with each (standard deviation)"
        return title, ["Input", "Movement"], [[name, f"{size:.3g}"] for name, size in found.ranking]
    rows = [
        [
            name,
            precise(value, error) or "not determined",
            precise(error, math.nan, 3),
            *(precise(end, error) for end in ends),
            precise(p_value, math.nan, 3),
        ]
        for name, value, error, ends, p_value in zip(
            effects.names, effects.estimates, effects.standard_errors, effects.intervals, effects.p_values, strict=True
        )
    ]
    title = "Effects by least squares: per unit about the middle of the range, or against the mean of the levels"
    return title, ["Term", "Effect", "Std. error", "95% low", "95% high", "p"], rows


def _section(found: Findings) -> str:
    heading = f"<h2>{escape(found.name)}</h2>{_table(found.summary.items())}"
    if found.has_classes:
        return heading
    title, header, rows = table_of(found)
    checks = [_scatter(found.fitted, found.y - found.fitted, 0, "Residuals", (f"fitted {found.name}", "residual"))]
    if np.isfinite(found.left_out).all():
        checks.insert(
            0,
            _scatter(found.y, found.left_out, 1, "Each run left out in turn", (f"measured {found.name}", "predicted")),
        )
    return (
        heading
        + (f"<h3>{title}</h3>{_table(rows, header)}" if rows else "")
        + f'<h3>Checks</h3><div class="figures">{"".join(checks)}</div>'
        + "<h3>The response against each input</h3><p>Dots are the runs. The line is the prediction with the other "
        + "inputs at their means or commonest levels, and the band is two standard deviations of it.</p>"
        + f'<div class="figures">{"".join(_response(curve, found.y, found.name) for curve in found.curves)}</div>'
    )


def report(responses: Sequence[Findings], *, title: str = "Fit") -> str:
    """One self-contained HTML page. All names in it are escaped, so they stay text.

    Args:
        responses: what `findings` returned for each response.
        title: the page's heading.
    """
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>{''.join(map(_section, responses))}</body></html>\n"
    )


def as_text(found: Findings) -> str:
    """The summary and the table of a report, for a terminal.

    Args:
        found: what `findings` returned.
    """
    lines = [f"{label:<21} {value}" for label, value in found.summary.items()]
    title, header, rows = table_of(found)
    if rows:
        first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
        lines += ["", title]
        for name, *cells in (header, *rows):
            lines.append(f"  {name:<{first}}{''.join(map(str.rjust, cells, (width + 2 for width in rest)))}".rstrip())
    return "\n".join(lines)
