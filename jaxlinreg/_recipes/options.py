"""What the caller, or `suggest`, has fixed about a model before any label is seen."""

import dataclasses

from ..design._terms import MODELS

MAX_CENTERS = 4096
# Normal priors on the logarithms of two variances, as (mean, deviation).
SIGNAL = 0.0, 1.5
NOISE = -3.0, 2.0


@dataclasses.dataclass(frozen=True)
class Prior:
    """Normal priors on the smooth model's logarithms, as (mean, deviation). Widths are in the rows' typical length.

    `width` is for the part that all the widths share, and each has a part of its own with the deviation `own_spread`.
    `least_width` is then added to each.
    """

    width: tuple[float, float] = (0.2, 0.7)
    own_spread: float = 0.8
    least_width: float = 0.0
    linear: tuple[float, float] = (-0.5, 1.5)
    noise: tuple[float, float] = NOISE


#: Where a search may go anywhere, a line or a long width would send it to the corners.
LOCAL = Prior(width=(-0.4, 0.7), own_spread=0.5, linear=(-6.0, 1.0))
#: Left to itself, the evidence explains a rare good combination of levels as noise or as a spike. A large batch gains
#: more by trusting that label, and recombining its levels.
BROAD = Prior(least_width=1.0, noise=(-6.0, 1.0))


@dataclasses.dataclass(frozen=True)
class Options:
    """As for `fit`. `additive` holds positions, and the widths are tuned on `n_tuned` rows at most.

    With `needs_kernel`, as with `n_centers`, the model is never a line alone.
    """

    seed: int
    model: str = "smooth"
    additive: tuple[int, ...] = ()
    n_centers: int | None = None
    n_tuned: int = 1024
    prior: Prior = Prior()
    needs_kernel: bool = False

    def __post_init__(self) -> None:
        if self.model not in ("smooth", *MODELS):
            raise ValueError(f"Expected one of {('smooth', *MODELS)} for model; got {self.model!r}.")
        if self.n_centers is not None and self.n_centers > MAX_CENTERS:
            raise ValueError(f"Asked for {self.n_centers:,} centres; the limit is {MAX_CENTERS:,}.")
