"""What ADF's step is given, by the definition in `ops/layers/adf_step.py` and by its kernels."""

from typing import NamedTuple

from torch import Tensor

AGREEMENT = 0.05
"""How far the summed gradient may be from the rows' own. Products in bfloat16 are well within it."""

NOT_SUMMED, NOT_FINITE, NOT_THE_ROWS, SKIPPED_WEIGHTS, ROWS, COUNTERS = range(6)
"""Places in the tally: three reasons to leave a step out, in the order in which they are tried, the weights that the
one-row update left alone, and the rows absorbed since the last forgetting."""


class Posterior(NamedTuple):
    """A weight or a bias, with the loss's derivatives by it."""

    mean: Tensor
    log_var: Tensor
    d_mean: Tensor
    d_log_var: Tensor


class Rows(NamedTuple):
    """A layer's input and its output's variance, and the loss's derivatives by that output before any activation."""

    mean: Tensor
    var: Tensor | None
    out_var: Tensor
    d_mean: Tensor
    d_var: Tensor


class Noise(NamedTuple):
    """The posteriors of the noise levels, the loss's derivatives by them, and the number of targets that each saw."""

    a: Tensor
    log_noise_var: Tensor
    d_log_noise: Tensor
    targets: int
