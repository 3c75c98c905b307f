"""A Process against dense formulas, scikit-learn's process, and the same model over weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
