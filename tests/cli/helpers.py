"""For reading what the command writes."""

import io
import re

import pandas as pd


def frame(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def effect(summary, name):
    return [float(cell) for cell in re.search(rf"^  {re.escape(name)}  +(-?\d.*)", summary, re.MULTILINE)[1].split()]
