"""Offer `suggest` as an Optuna sampler. This package needs the `optuna` extra.

Like every adapter, it uses only jaxlinreg's public API.
"""

from ._sampler import Sampler

__all__ = ["Sampler"]
