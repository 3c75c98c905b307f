"""Adapt argparse so that it drops no repeated flag, and takes values that start with a minus sign."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any


class _StoreOnce(argparse.Action):
    """An action that stores a flag's value, and refuses a second, different value. argparse would keep the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        """Store the value, or raise if this flag was typed earlier with another."""
        # The namespace already holds the defaults, so what was typed is recorded apart.
        typed = vars(namespace).setdefault("_typed", {})
        if self.dest in typed and typed[self.dest] != value:
            raise argparse.ArgumentError(self, f"takes one value; got {typed[self.dest]!r} and {value!r}. Remove one.")
        typed[self.dest] = value
        setattr(namespace, self.dest, value)


class CommandParser(argparse.ArgumentParser):
    """The parser of the command and of each subcommand."""

    def __init__(self, prog: str, **settings: Any) -> None:
        # With no abbreviations, a new flag can never break a script.
        super().__init__(prog, allow_abbrev=False, **settings)
        self.register("action", None, _StoreOnce)  # This is the action of any flag that names none.

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Join a flag to a value such as -10:82 or -u+v<=1, which argparse would take for an unknown flag."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            if words and self._takes_a_value(words[-1]) and word.startswith("-") and not self._is_a_flag(word):
                words[-1] += f"={word}"
            else:
                words.append(word)
        return super().parse_known_args(words, namespace)

    def _takes_a_value(self, word: str) -> bool:
        """Say whether a word is a flag that takes exactly one value, which argparse marks by an `nargs` of None."""
        return word in self._option_string_actions and self._option_string_actions[word].nargs is None

    def _is_a_flag(self, word: str) -> bool:
        """Say whether a word is a flag. A bare "--" counts, and so does "--" before a letter, even if misspelt."""
        return word in self._option_string_actions or re.match("--([A-Za-z]|$)", word) is not None
