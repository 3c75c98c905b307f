"""The monotone warp that is applied to an optimisation's labels before they are modelled (Snelson and others, 2004).

A label's *share* u is its position in the labels' range, from 0 to 1. It becomes log(1 + (eᵇ − 1)u) / b, where b is the
warp's *strength*. A positive strength stretches the low end of the range, a negative one stretches the high end, and 0
changes nothing.
"""

import dataclasses

import numpy as np

# The formula is 0 / 0 at a strength of 0, so this stands in for any strength nearer to 0.
_LEAST_STRENGTH = 1e-9
# No bound on the strength is larger than this in size, however closely the labels cluster. It is empirical.
_GREATEST_STRENGTH = 30


def warp_shares(shares: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the warped shares, and the warp's slope at each. It maps 0 to 0 and 1 to 1.

    The slope at 0 is e^strength times that at 1. Past both ends the warp continues linearly, so it has no pole, and its
    inverse does not explode.
    """
    magnitude = max(abs(strength), _LEAST_STRENGTH)
    is_steep_at_zero = strength > -_LEAST_STRENGTH
    # Measuring from the steep end keeps the digits that tell the labels there apart.
    distance = shares if is_steep_at_zero else 1 - shares
    # With b = magnitude and u = clipped, this is the module's formula, plus its tangent for the distance past an end.
    rise = np.expm1(magnitude)  # eᵇ − 1
    clipped = distance.clip(0, 1)
    scaled = clipped * rise
    value = (np.log1p(scaled) + (distance - clipped) * rise / (1 + scaled)) / magnitude
    slope = rise / (1 + scaled) / magnitude
    return (value if is_steep_at_zero else 1 - value), slope


@dataclasses.dataclass(frozen=True)
class LabelWarp:
    """A warp that maps the range from `low` to `low + span` onto itself, so that warped labels keep their units."""

    low: float = 0.0
    span: float = 1.0
    strength: float = 0.0

    def forward(self, labels: np.ndarray) -> np.ndarray:
        """Return the warped labels."""
        if self.strength == 0:
            return labels
        warped_shares, _ = warp_shares(np.asarray((labels - self.low) / self.span), self.strength)
        return self.low + self.span * warped_shares

    def slope(self, labels: np.ndarray) -> np.ndarray:
        """Return the derivative of `forward` at these labels."""
        _, slopes = warp_shares((labels - self.low) / self.span, self.strength)
        return slopes

    def inverse(self, warped: np.ndarray) -> np.ndarray:
        """Return the labels that `forward` maps to these values."""
        if self.strength == 0:
            return warped
        magnitude = max(abs(self.strength), _LEAST_STRENGTH)
        is_steep_at_zero = self.strength > -_LEAST_STRENGTH
        shares = (warped - self.low) / self.span
        # Measured from the steep end, a warped share w comes from u = (eᵇʷ − 1) / (eᵇ − 1), where b = magnitude.
        # Past an end, u follows that curve's tangent.
        exponent = magnitude * (shares if is_steep_at_zero else 1 - shares)
        clipped = exponent.clip(0, magnitude)
        distance = (np.expm1(clipped) + (exponent - clipped) * np.exp(clipped)) / np.expm1(magnitude)
        return self.low + self.span * (distance if is_steep_at_zero else 1 - distance)


def widest_warp_bounds(labels: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest strength that a warp of these labels, (n,), may have.

    Each bound has |b| = log(1 + range / q), where q is the span of the quarter of the distinct labels at the steep end,
    so the warp's slope only halves over that quarter. The bounds thus widen as an optimisation's labels cluster near
    the best, but the marginal likelihood cannot grow without end from one extreme label. With fewer than three distinct
    labels, both bounds are 0.
    """
    distinct = np.unique(labels)
    if len(distinct) < 3:
        return 0.0, 0.0
    quarter = max(len(distinct) // 4, 1)
    quarter_spans = np.array([distinct[-1] - distinct[-1 - quarter], distinct[quarter] - distinct[0]])
    at_top, at_bottom = np.log1p((distinct[-1] - distinct[0]) / quarter_spans).clip(max=_GREATEST_STRENGTH)
    return -at_top, at_bottom
