"""How an activation is named to the kernels, and the quadrature that they share with `ops/activations.py`."""

import math
from typing import NamedTuple

from numpy.polynomial.hermite_e import hermegauss

NAMES = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")

TAYLOR_REACH = 2e-3
"""Where s < TAYLOR_REACH (1 + |m|), float32 cannot tell the values at the Gauss-Hermite nodes apart well enough."""
GELU_CUBIC = 0.044715
GELU_GAIN = math.sqrt(8 / math.pi)
"""Torch's tanh approximation of the GELU is x σ(GELU_GAIN (x + GELU_CUBIC x³))."""

HERMITE = tuple((float(z), float(weight) / math.sqrt(2 * math.pi)) for z, weight in zip(*hermegauss(10), strict=True))
"""Nodes z and weights w such that E g(Z) ≈ Σ w g(z) for a standard normal Z."""


class Activation(NamedTuple):
    name: str
    """One of `NAMES`."""
    leak: float = 0.0
    """A "relu"'s slope below zero."""


class Outline(NamedTuple):
    """A smooth activation f seen from afar, as b(x) = low + rise [x > 0] + gain max(x, 0), and what that leaves out."""

    low: float
    rise: float
    gain: float
    wide_std: float
    """The standard deviation from which a Gaussian is smooth on the scale of the nodes."""
    nodes: tuple[tuple[float, float, float], ...]
    """For Gauss-Legendre nodes x and weights w on each side of zero: x, w (f − b) and w (f² − b²)."""
