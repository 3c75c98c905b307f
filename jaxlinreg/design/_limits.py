"""Read linear limits from text. It is parsed, and never evaluated as code."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_MAX_LENGTH = 10_000
_MAX_BRACKETS = 100


def _tokens(text: str, names: Sequence[str]) -> list[str]:
    """Split a limit into names, numbers and signs, as they are written. Names are recognised in any letter case."""
    text = text.replace("≤", "<=").replace("≥", ">=")
    folded_names = sorted((name.casefold() for name in names if name), key=len, reverse=True)
    known = "".join(rf"{re.escape(name)}(?!\w)|" for name in folded_names)
    # Folding may lengthen the text, as from ß to ss, so this leads back from each folded letter to the written one.
    origins = [position for position, letter in enumerate(text) for _ in letter.casefold()]
    matches = re.finditer(rf"{known}{_NUMBER}|[<>=]=?|\w+|\S", text.casefold())
    return [text[origins[match.start()] : origins[match.end() - 1] + 1] for match in matches]


class _Parser:
    """A linear form is a vector: one coefficient for each name, and then the constant."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text = text
        self.names = list(names)
        self.tokens = _tokens(text, names)[::-1]

    def failure(self, cause: str) -> ValueError:
        return ValueError(f"Cannot read the limit {self.text[:200]!r}: {cause}.")

    def take(self, *wanted: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in wanted else ""

    def position_of(self, token: str) -> int | None:
        """Find the name that is spelt exactly so, or else the only one that differs from it just in letter case."""
        if token in self.names:
            return self.names.index(token)
        alike = [name for name in self.names if name.casefold() == token.casefold()]
        if len(alike) > 1:
            raise self.failure(f"{token!r} could be any of {alike}; write one of them exactly")
        return self.names.index(alike[0]) if alike else None

    def atom(self) -> np.ndarray:
        sign = 1
        while mark := self.take("+", "-"):
            sign *= -1 if mark == "-" else 1
        token = self.tokens.pop() if self.tokens else ""
        form = np.zeros(len(self.names) + 1)
        if (position := self.position_of(token)) is not None:
            form[position] = 1
        elif re.fullmatch(_NUMBER, token):
            form[-1] = float(token)
        elif token == "(":
            form = self.sum()
            if not self.take(")"):
                raise self.failure("a bracket is not closed")
        elif re.fullmatch(r"\w+", token):
            raise self.failure(f"{token!r} is an unknown name; the known ones are {self.names[:20]}")
        else:
            raise self.failure(f"expected a name or a number, and got {token or 'nothing'!r}")
        return sign * form

    def product(self) -> np.ndarray:
        form = self.atom()
        while mark := self.take("*", "/"):
            other = self.atom()
            if mark == "*" and not form[:-1].any():
                form, other = other, form
            if other[:-1].any() or (mark == "/" and other[-1] == 0):
                raise self.failure("it must be linear, so multiply and divide only by numbers other than zero")
            form = form * other[-1] if mark == "*" else form / other[-1]
        return form

    def sum(self) -> np.ndarray:
        form = self.product()
        while self.tokens and self.tokens[-1] in "+-":
            form = form + self.product()
        return form

    def limits(self) -> list[np.ndarray]:
        """Forms that must be at most zero."""
        if len(self.text) > _MAX_LENGTH or self.text.count("(") > _MAX_BRACKETS:
            raise self.failure(f"the most is {_MAX_LENGTH:,} characters and {_MAX_BRACKETS} brackets")
        left = self.sum()
        forms: list[np.ndarray] = []
        while mark := self.take("<", "<=", ">", ">=", "=", "=="):
            right = self.sum()
            form = left - right if mark[0] == "<" else right - left
            form[-1] += 0 if mark.endswith("=") else 1e-7 * (abs(form[-1]) or np.abs(form).max())
            forms += [form, -form] if mark[0] == "=" else [form]
            left = right
        if self.tokens or not forms:
            raise self.failure(
                f"expected +, -, *, /, <=, >= or =, and got {self.tokens[-1] if self.tokens else 'nothing'!r}"
            )
        if not np.isfinite(np.array(forms)).all():
            raise self.failure("a number is too large")
        return forms


def linear_limits(texts: Iterable[str], names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Turn text into the `limits` of a Region: (a, b), with shapes (l, d) and (l,), for a·x ≤ b.

    Args:
        texts: comparisons of linear expressions, such as "2*u + v <= 4" or "1 < u - v < 3". A strict one keeps a
            margin of one part in ten million, and an equality becomes two limits.
        names: the d inputs' names. Letter case counts only between names that differ in nothing else, such as T and t.

    >>> [part.tolist() for part in jlr.design.linear_limits(["2*(u - 1) >= v"], ["u", "v"])]
    [[[-2.0, 1.0]], [-2.0]]
    """
    found = [form for text in ([texts] if isinstance(texts, str) else texts) for form in _Parser(text, names).limits()]
    forms = np.array(found).reshape(len(found), len(names) + 1)
    return forms[:, :-1], -forms[:, -1]
