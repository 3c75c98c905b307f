"""Regions of continuous inputs, which `propose` and `design.continuous` search."""

from .geometry import MOVES_PER_INPUT, SPREAD_POINTS
from .region import Region, as_region

__all__ = ["MOVES_PER_INPUT", "SPREAD_POINTS", "Region", "as_region"]
