"""A parser of linear limits on inputs, such as "1 < u - v < 3". The text is parsed, and is never run as Python.

The grammar is

    limits  = sum comparison sum {comparison sum}
    sum     = product {("+" | "-") product}
    product = atom {("*" | "/") atom}
    atom    = {"+" | "-"} (name | number | "(" sum ")")

A *limit* here is always a linear limit. Each expression becomes a *linear form*: a vector with a coefficient for each
name, and last the constant. With the names u and v, "2*u - 3" is [2, 0, −3].
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

# This matches an unsigned decimal number, such as 2, 2.5, .5 or 1e-3.
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# These cap a text's characters and opening brackets. Each nested bracket takes the parser deeper into Python's stack.
_MAX_LENGTH = 10_000
_MAX_BRACKETS = 100
# A strict comparison is tightened by this share of its constant, or of its largest coefficient if the constant is 0.
_STRICT_MARGIN = 1e-7


def _tokens(text: str, names: Sequence[str]) -> list[str]:
    """Split a limit into names, numbers and signs, as they are written. Names are recognised in any letter case."""
    text = text.replace("≤", "<=").replace("≥", ">=")
    # Longer names are tried first, since one name may begin with another.
    folded_names = sorted((name.casefold() for name in names if name), key=len, reverse=True)
    name_patterns = "".join(rf"{re.escape(name)}(?!\w)|" for name in folded_names)
    # Case folding may lengthen the text, as from ß to ss, so this maps each folded letter to its original position.
    origins = [position for position, letter in enumerate(text) for _ in letter.casefold()]
    # A token is a known name, a number, a comparison, an unknown word, or any other single character.
    matches = re.finditer(rf"{name_patterns}{_NUMBER}|[<>=]=?|\w+|\S", text.casefold())
    return [text[origins[match.start()] : origins[match.end() - 1] + 1] for match in matches]


class _LimitParser:
    """A recursive-descent parser for one text. Each rule of the grammar is a method, which consumes its tokens."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text = text
        self.names = list(names)
        self.tokens = _tokens(text, names)[::-1]  # reversed, so that the next one is popped from the end

    def failure(self, cause: str) -> ValueError:
        """Return the error that quotes the text and gives this cause."""
        return ValueError(f"Cannot read the limit {self.text[:200]!r}: {cause}.")

    def take(self, *wanted: str) -> str:
        """Consume and return the next token if it is one of these, and otherwise return the empty string."""
        if self.tokens and self.tokens[-1] in wanted:
            return self.tokens.pop()
        return ""

    def position_of(self, token: str) -> int | None:
        """Return the position of the name that a token spells, or None if it is not a name.

        An exact match wins. Otherwise letter case is ignored, and it is an error if several names then match.
        """
        if token in self.names:
            return self.names.index(token)
        alike = [name for name in self.names if name.casefold() == token.casefold()]
        if len(alike) > 1:
            raise self.failure(f"{token!r} could be any of {alike}; write one of them exactly")
        return self.names.index(alike[0]) if alike else None

    def atom(self) -> np.ndarray:
        """Read a name, a number or a sum in brackets, with any signs before it, and return its form."""
        sign = 1
        while operator := self.take("+", "-"):
            if operator == "-":
                sign = -sign
        token = self.tokens.pop() if self.tokens else ""
        form = np.zeros(len(self.names) + 1)
        position = self.position_of(token)
        if position is not None:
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
        """Read atoms that are multiplied or divided, and return their form. Raise if it would not be linear."""
        form = self.atom()
        while operator := self.take("*", "/"):
            factor = self.atom()
            if operator == "*" and _is_constant(form):
                form, factor = factor, form
            if not _is_constant(factor) or (operator == "/" and factor[-1] == 0):
                raise self.failure("it must be linear, so multiply and divide only by numbers other than zero")
            form = form * factor[-1] if operator == "*" else form / factor[-1]
        return form

    def sum(self) -> np.ndarray:
        """Read products that are added or subtracted, and return their form."""
        form = self.product()
        # The operator is left for `atom`, which reads it as the next product's sign.
        while self.tokens and self.tokens[-1] in "+-":
            form = form + self.product()
        return form

    def limits(self) -> list[np.ndarray]:
        """Read the whole text, and return the forms that must be at most zero."""
        if len(self.text) > _MAX_LENGTH or self.text.count("(") > _MAX_BRACKETS:
            raise self.failure(f"the most is {_MAX_LENGTH:,} characters and {_MAX_BRACKETS} brackets")
        left = self.sum()
        forms: list[np.ndarray] = []
        while comparison := self.take("<", "<=", ">", ">=", "=", "=="):
            right = self.sum()
            forms += _comparison_forms(left, comparison, right)
            left = right
        if self.tokens or not forms:
            unexpected = self.tokens[-1] if self.tokens else "nothing"
            raise self.failure(f"expected +, -, *, /, <=, >= or =, and got {unexpected!r}")
        if not np.isfinite(np.array(forms)).all():
            raise self.failure("a number is too large")
        return forms


def _is_constant(form: np.ndarray) -> bool:
    """Say whether a form is a plain number, with no name in it."""
    return not form[:-1].any()


def _comparison_forms(left: np.ndarray, comparison: str, right: np.ndarray) -> list[np.ndarray]:
    """Return the forms that must be at most zero for a comparison to hold: two for an equality, and otherwise one."""
    form = left - right if comparison.startswith("<") else right - left
    margin = 0.0
    if comparison in ("<", ">"):
        scale = abs(form[-1]) if form[-1] else np.abs(form).max()
        margin = _STRICT_MARGIN * scale
    form[-1] += margin
    return [form, -form] if comparison.startswith("=") else [form]


def linear_limits(texts: Iterable[str], names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Turn text into the `limits` of a Region: (a, b), with shapes (l, d) and (l,), for a·x ≤ b.

    Args:
        texts: comparisons of linear expressions, such as "2*u + v <= 4" or "1 < u - v < 3". A strict one is tightened
            by one part in ten million, and an equality becomes two limits. A single string is taken as one text.
        names: the d inputs' names. Letter case counts only between names that differ in nothing else, such as T and t.

    >>> [part.tolist() for part in jlr.design.linear_limits(["2*(u - 1) >= v"], ["u", "v"])]
    [[[-2.0, 1.0]], [-2.0]]
    """
    if isinstance(texts, str):
        texts = [texts]
    forms = [form for text in texts for form in _LimitParser(text, names).limits()]
    matrix = np.array(forms).reshape(len(forms), len(names) + 1)
    return matrix[:, :-1], -matrix[:, -1]
